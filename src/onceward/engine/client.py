"""The half of the `Engine` that executes nothing: it reads runs, decides gates and moves data."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

from msgspec.structs import replace

from onceward.clock import Clock
from onceward.engine import listing, retention, signals, spending, transfer
from onceward.engine.archive import Source
from onceward.engine.batches import under_way
from onceward.engine.decided_values import check_values
from onceward.engine.feeds import EventBatch
from onceward.engine.following import Until, follow_in_batches
from onceward.engine.launcher import Launcher
from onceward.engine.listed_gates import ListedGates
from onceward.engine.origins import Origin, origin_of
from onceward.engine.reports import position
from onceward.engine.runtime import Runtime
from onceward.engine.views import bare_view, views
from onceward.errors import OncewardError
from onceward.journal.gates import GATE, decide, gate_of
from onceward.journal.runs import RUN, RunRow, find_row, keyed_id, newest_run, run_of
from onceward.records import (
    VERDICTS,
    Cost,
    Decided,
    Decision,
    Event,
    Gate,
    GateKind,
    ModelBatch,
    Report,
    Run,
    Signal,
    Status,
    Turn,
    Verdict,
    Version,
)
from onceward.stores.protocol import Query, Row, Store
from onceward.workflows.programs import Program

T = TypeVar("T")
RunRef = Run[Any] | str
GateRef = Gate | str
BY_KEY = "key:"
"""Before an idempotency key, this names the run that the key started."""
SCAN_PAGE = 500
"""Rows read at a time while a filter looks for more matches."""


class Client:
    def __init__(self, runtime: Runtime, scope: str, owner: str) -> None:
        self.runtime, self.scope, self.owner = runtime, scope, owner

    @property
    def clock(self) -> Clock:
        return self.runtime.clock

    @property
    def store(self) -> Store:
        if not self.runtime.is_open:
            raise OncewardError("engine.closed", "Use the engine inside: async with Engine(...)")
        return self.runtime.store

    @property
    def launcher(self) -> Launcher:
        self.store  # noqa: B018
        return Launcher(self.runtime, self.scope)

    async def get(self, run: Run[T] | str, *, raw: bool = False) -> Run[T]:
        """A run, by its id or the start of it. With `raw`, its output stays JSON data."""
        row = await (await self._row(run)).fill(self.store, self.scope)
        return (await views(self.runtime, self.scope, [row], raw=raw))[0]

    async def runs(
        self,
        *,
        status: Status | None = None,
        workflow: str | None = None,
        line: str | None = None,
        tags: Mapping[str, str] | None = None,
        search: str | None = None,
        since: float | None = None,
        until: float | None = None,
        before: RunRef | None = None,
        limit: int | None = 100,
        raw: bool = False,
        brief: bool = False,
    ) -> list[Run[Any]]:
        """Runs, newest first. For the next page, pass the last one as `before`.

        With `tags`, only the runs that carry all of them. `search` is text in an argument's value,
        in any case, `since` an age in seconds, and `until` a Unix time. A run that a resume has
        replaced is not among the failed or the diverged ones.
        `brief` leaves out every output, and arguments that take over 32 KiB.
        """
        wanted = listing.Filter(self.clock.now(), status, workflow, tags, search, since, line)
        last = await self._row(before) if before else None
        ends = [(last.created_at, last.id)] if last else []
        ends += [] if until is None else [(until, "")]
        rows = await listing.find(self.store, self.scope, wanted, min(ends, default=None), limit)
        for row in rows:
            if brief:
                row.output = None
            else:
                await row.fill(self.store, self.scope)
        return await views(self.runtime, self.scope, rows, raw=raw or brief)

    async def select(
        self,
        action: listing.Action,
        *,
        status: Status | None = None,
        workflow: str | None = None,
        tags: Mapping[str, str] | None = None,
        search: str | None = None,
        since: float | None = None,
        limit: int | None = None,
    ) -> list[Run[Any]]:
        """The runs that these filters choose for an action on many: each its line's newest.

        Unless `status` says otherwise, "cancel" takes unfinished and diverged runs, as "check"
        does with no filter. "resume" leaves out cancelled runs, and "fork" takes completed ones.
        """
        wanted = listing.Filter(self.clock.now(), status, workflow, tags, search, since)
        rows = await listing.select(self.store, self.scope, action, wanted, limit)
        return [bare_view(row) for row in rows]

    async def spend(
        self,
        by: spending.Grouping = "day",
        *,
        workflow: str | None = None,
        tags: Mapping[str, str] | None = None,
        since: float | None = None,
        timezone: str = "UTC",
    ) -> dict[str, Cost]:
        """What the runs that pass these filters paid and reused. A run counts on its first day."""
        wanted = listing.Filter(self.clock.now(), None, workflow, tags, None, since)
        runs = await listing.find(self.store, self.scope, wanted, None, None)
        return await spending.spend(self.store, self.scope, runs, by, timezone)

    async def events(
        self, run: RunRef, after: str = "", *, follow: bool = True
    ) -> AsyncIterator[Event]:
        """A run's events past the cursor `after`, until it ends or parks.

        A reply under way comes as "started" and then "text", from its beginning. If "started"
        comes again for the same call, the request was retried, and its text starts over.
        """
        batches = await self.event_batches(run, after, until="parked" if follow else "now")
        async with contextlib.aclosing(batches):
            async for batch in batches:
                for event in batch:
                    yield event

    async def event_batches(
        self, run: RunRef, after: str = "", *, until: Until = "ended", brief: bool = False
    ) -> AsyncGenerator[EventBatch, None]:
        """Like `events`, in lists. A bad run or cursor is refused here, before the first list.

        `brief` leaves out the arguments and results of stored events.
        """
        row = await self._row(run)
        return follow_in_batches(self.runtime, self.scope, row, position(after), until, brief)

    async def journal(
        self, run: RunRef, *, after: str = "", cursor: str | None = None, limit: int = 100
    ) -> list[Event]:
        """A page of a run's stored events past the cursor `after`, or only the one at `cursor`."""
        start = position(after)
        reader = await self.runtime.readers.of(self.scope, await self._row(run))
        if cursor is None:
            return await reader.page(start, limit)
        seq, index = position(cursor)
        return [e for e in await reader.page(max(start, (seq, index - 1)), 1) if e.cursor == cursor]

    async def report(self, run: RunRef, *, after: str = "", brief: bool = False) -> Report:
        """A run's calls past the cursor `after`, and its whole cost. `brief` leaves out values."""
        return await self.runtime.readers.report(self.scope, await self._row(run), after, brief)

    async def transcript(self, run: RunRef, task: str) -> list[Turn]:
        """What one agent was asked, said and did. `task` is its id or its label."""
        return await self.runtime.readers.transcript(self.scope, await self._row(run), task)

    async def locate(self, run: RunRef) -> str | None:
        """Where a person can read the run's journal: a path or a command."""
        row = await self._row(run)
        return self.store.locate(self.scope, row.line, row.id)

    async def origin(self, run: RunRef) -> Origin:
        """Where to find the code of the newest run of `run`'s line."""
        return await origin_of(self.runtime, self.scope, await self._newest(await self._line(run)))

    async def is_run_of(self, run: RunRef, workflow: Program[Any]) -> bool:
        """Whether resuming `run`'s line here would execute `workflow`, and not a namesake."""
        return self.runtime.programs.is_run_of(await self._newest(await self._line(run)), workflow)

    async def versions(self) -> list[Version]:
        """How many unfinished runs were last executed with each version of each workflow."""
        return await listing.versions(self.store, self.scope)

    def loaded_versions(self) -> dict[str, str]:
        """The names of the workflows that this process has loaded, by version."""
        return dict(self.runtime.programs.versions())

    async def ping(self) -> None:
        """Raise unless the store answers."""
        await self.store.get(self.scope, RUN, "ping")

    async def gates(
        self,
        run: RunRef | None = None,
        *,
        tool: str | None = None,
        kind: GateKind | None = None,
        unchanged: bool = False,
        decided: bool = False,
        after: GateRef | None = None,
        limit: int | None = None,
    ) -> list[Gate]:
        """The open gates of the scope, or of one run's line, oldest first.

        `unchanged` keeps the `repeat` gates whose call is the same as the earlier one. For the
        next page, pass the last gate as `after`. `decided` gives the decided gates instead.
        """
        if kind is not None and kind not in VERDICTS:
            kinds = ", ".join(VERDICTS)
            raise OncewardError("gate.invalid", f"A gate's kind is one of {kinds}; not {kind!r}.")

        def wanted(gate: Gate) -> bool:
            named = tool in (None, gate.tool) and kind in (None, gate.kind)
            return named and (not unchanged or gate.unchanged)

        line = None if run is None else (await self._row(run)).line
        last = await self.gate(after) if after else None
        past = (last.opened_at, last.id) if last else None
        state = "decided" if decided else "open"
        query = Query(GATE, parent=line, state=state, past=past, limit=limit)
        return await self._matching(query, gate_of, wanted)

    async def batches(self, run: RunRef | None = None) -> list[ModelBatch]:
        """The batches under way in the scope, or in one run's line, oldest first."""
        line = None if run is None else (await self._row(run)).line
        return await under_way(self.store, self.scope, line)

    async def gate(self, gate: GateRef) -> Gate:
        """A gate in any state, with its decision."""
        return gate_of(await find_row(self.store, self.scope, GATE, id_of(gate)))

    async def approve(
        self,
        gate: GateRef,
        args: dict[str, Any] | None = None,
        *,
        whole_tool: bool = False,
        by: str | None = None,
    ) -> Gate:
        """Let the call run. `args` replaces the arguments that it names."""
        return await self._decide(gate, "approve", by, arguments=args, whole_tool=whole_tool)

    async def deny(
        self, gate: GateRef, reason: str = "", *, whole_tool: bool = False, by: str | None = None
    ) -> Gate:
        """Refuse the call. A model is told the reason; a workflow gets `Denied`."""
        return await self._decide(gate, "deny", by, reason=reason, whole_tool=whole_tool)

    async def answer(self, gate: GateRef, value: Any, *, by: str | None = None) -> Gate:
        """Answer a question, supply the result of a call in doubt, or raise a budget."""
        return await self._decide(gate, "answer", by, value=value)

    async def reuse(
        self, gate: GateRef, *, whole_tool: bool = False, by: str | None = None
    ) -> Gate:
        """At a `repeat` gate: take the earlier execution's result, and run nothing."""
        return await self._decide(gate, "reuse", by, whole_tool=whole_tool)

    async def decide_all(
        self,
        gates: Iterable[GateRef],
        verdict: Literal["approve", "deny", "reuse"],
        *,
        reason: str = "",
        by: str | None = None,
        forks: bool = False,
    ) -> Decided:
        """Give the same decision at each of `gates`, and at no other. `reason` is for a denial.

        A gate that cannot take it is skipped, with the reason. "reuse" takes only `unchanged` ones,
        and "approve" takes a fork's only with `forks`.
        """
        if verdict not in ("approve", "deny", "reuse"):
            raise OncewardError(
                "gate.wrong_decision", f"Many gates take approve, deny or reuse, not {verdict!r}."
            )
        gates = [gates] if isinstance(gates, str | Gate) else list(gates)
        return await self._decide_each(gates, verdict, by, ListedGates(gates, forks), reason=reason)

    async def signal(
        self, run: RunRef, name: str, value: Any = None, *, idempotency_key: str | None = None
    ) -> Signal:
        """Keep a signal until the line's `ctx.receive` takes it, and wake the run.

        Sending it again with the same `idempotency_key` adds nothing, even once the run has ended.
        """
        return await signals.send(
            self.launcher, await self._line(run), name, value, idempotency_key
        )

    async def signals(self, run: RunRef) -> list[Signal]:
        """The signals that the line has not received, oldest first."""
        return await signals.unread(self.store, self.scope, (await self._row(run)).line)

    async def delete(self, run: RunRef) -> int:
        """Delete a finished run, and return how many journal entries went with it.

        What its line's other runs need stays, as does the evidence of `once` effects.
        """
        return await retention.delete(self.launcher, await self._row(run))

    async def gc(self, *, older_than: float, dry_run: bool = False) -> retention.Collected:
        """Delete the scope's runs that finished over `older_than` seconds ago."""
        return await retention.collect(self.launcher, older_than, dry_run)

    async def export(self, run: RunRef | None = None) -> AsyncIterator[str]:
        """A run's line, or the whole scope, as lines of JSON with no line ends."""
        line = None if run is None else (await self._row(run)).line
        async for text in transfer.export(self.launcher, line):
            yield text

    async def import_(self, lines: Source, *, skip_existing: bool = False) -> transfer.Imported:
        """Add an export to this scope. A clash or damage is refused before anything is written."""
        return await transfer.import_(self.launcher, lines, skip_existing)

    async def _decide(self, gate: GateRef, verdict: Verdict, by: str | None, **fields: Any) -> Gate:
        return (await self._decide_each([gate], verdict, by, None, **fields)).decided[0]

    async def _decide_each(
        self,
        gates: Iterable[GateRef],
        verdict: Verdict,
        by: str | None,
        listed: ListedGates | None,
        **fields: Any,
    ) -> Decided:
        """The one path for one gate and for many. Only among `listed` is a refusal skipped."""

        async def check(gate: Gate) -> None:
            if listed:
                listed.check(gate)
            await check_values(self.runtime, self.scope, gate)

        decision = Decision(verdict, by or self.owner, self.runtime.clock.now(), **fields)
        decisions = dict.fromkeys(map(id_of, gates), decision)
        return await decide(self.store, self.scope, decisions, check, skipping=listed is not None)

    async def _matching(
        self, query: Query, read: Callable[[Row], T], wanted: Callable[[T], bool]
    ) -> list[T]:
        """Up to `query.limit` rows that pass a test which the store cannot make itself."""
        found: list[T] = []
        page = query
        while True:
            rows = await self.store.find(self.scope, page)
            found += filter(wanted, map(read, rows))
            if query.limit is None or len(found) >= query.limit or len(rows) != page.limit:
                return found[: query.limit]
            page = replace(query, past=(rows[-1].at, rows[-1].key), limit=SCAN_PAGE)

    async def _row(self, run: RunRef) -> RunRow:
        if isinstance(run, str) and run.startswith(BY_KEY):
            run = keyed_id(self.scope, run.removeprefix(BY_KEY))
            # The key lasts as long as its line, whose first run `gc` may have deleted.
            is_gone = not await self.store.get(self.scope, RUN, run)
            if is_gone and (newest := await newest_run(self.store, self.scope, run)):
                return newest
        return run_of(await find_row(self.store, self.scope, RUN, id_of(run)))

    async def _line(self, run: RunRef) -> str:
        return run.line if isinstance(run, Run) else (await self._row(run)).line

    async def _newest(self, line: str) -> RunRow:
        return await self.launcher.head(line) or await self._row(line)

    async def _view(self, run: RunRow, program: Program[Any] | None = None) -> Run[Any]:
        return (await views(self.runtime, self.scope, [run], program=program))[0]


def ids_of(runs: Iterable[RunRef]) -> list[str]:
    return [id_of(run) for run in ([runs] if isinstance(runs, str | Run) else runs)]


def id_of(item: Any) -> str:
    return str(getattr(item, "id", item)).strip()
