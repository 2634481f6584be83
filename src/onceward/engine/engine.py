"""The `Engine`'s public methods."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import os
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from onceward.agents.budget import check_budget, check_priced
from onceward.agents.definition import Agent, Prompt
from onceward.agents.roster import Retention, RosterEntry
from onceward.clock import Clock
from onceward.engine import retention, transfer
from onceward.engine.agents import Agents, install
from onceward.engine.archive import Source
from onceward.engine.following import follow_run, is_settled
from onceward.engine.host import Host
from onceward.engine.lines import Lines, Revision
from onceward.engine.reading import read_report, read_transcript
from onceward.engine.sessions import Sessions
from onceward.engine.telemetry import Telemetry, configured_observer
from onceward.engine.views import views
from onceward.engine.worker import Worker
from onceward.errors import OncewardError, suggest
from onceward.journal.gates import GATE, decide, gate_of
from onceward.journal.owner import Observer, Timing
from onceward.journal.runs import RUN, RunRow, find_row, run_of
from onceward.models.config import Config, load_config
from onceward.models.protocol import Model
from onceward.records import (
    STATUSES,
    UNFINISHED,
    Budget,
    Decision,
    Event,
    Gate,
    Preview,
    Report,
    Run,
    Status,
    Turn,
    Verdict,
)
from onceward.stores import store_from
from onceward.stores.protocol import MAX_NAME, Query, Store
from onceward.workflows.context import TaskOptions, split_task
from onceward.workflows.programs import Invocation, Program, as_invocation
from onceward.workflows.task import task_invocation

T = TypeVar("T")
RunRef = Run[Any] | str
GateRef = Gate | str


class Engine:
    """Runs workflows on a store, within one scope. Use it with `async with`.

    `store` and `model` default to `ONCEWARD_STORE` and `ONCEWARD_MODEL`, and then to
    `onceward.toml`. `lease`, `append_timeout` and `park_after` are seconds. `max_age` (seconds),
    `max_entries` and `on_evicted` bound the roster of named agents.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Store | None = None,
        *,
        model: str | Model | None = None,
        scope: str = "default",
        owner: str = "default",
        on_event: Observer | None = None,
        config: Config | None = None,
        clock: Clock | None = None,
        lease: float = 30.0,
        append_timeout: float = 30.0,
        park_after: float = 60.0,
        max_age: float | None = None,
        max_entries: int | None = None,
        on_evicted: Callable[[RosterEntry], object] | None = None,
    ) -> None:
        config = config or load_config()
        if store is None or isinstance(store, str | os.PathLike):
            store = store_from(store or os.environ.get("ONCEWARD_STORE") or config.store)
        model = model or os.environ.get("ONCEWARD_MODEL") or None
        timing = Timing(lease, append_timeout, park_after)
        self.host = Host(store, config, model, clock or Clock(), timing)
        self.scope, self.owner = _name("scope", scope), _name("owner", owner)
        install(self.host, Retention(max_age, max_entries, on_evicted))
        if on_event:
            self.host.observers.append(on_event)

    async def __aenter__(self) -> Self:
        known = any(isinstance(observer, Telemetry) for observer in self.host.observers)
        if not known and (telemetry := configured_observer()):
            self.host.observers.append(telemetry)
        await self.host.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        """Runs still in hand go back to the queue, with everything that they recorded."""
        await self.host.close()

    def scoped(self, scope: str, owner: str | None = None) -> Self:
        """This engine as another tenant sees it. It shares the connections, and needs no `with`."""
        view = copy.copy(self)
        view.scope, view.owner = _name("scope", scope), _name("owner", owner or self.owner)
        return view

    @property
    def store(self) -> Store:
        if not self.host.is_open:
            raise OncewardError("engine.closed", "Use the engine inside: async with Engine(...)")
        return self.host.store

    @property
    def lines(self) -> Lines:
        self.store  # noqa: B018
        return Lines(self.host, self.scope)

    @property
    def agents(self) -> Agents:
        return Agents(self.lines, self.owner)

    @property
    def sessions(self) -> Sessions:
        return Sessions(self.lines)

    async def run(
        self,
        invocation: Invocation[T],
        *,
        budget: Budget | None = None,
        timeout: float | None = None,
        idempotency_key: str | None = None,
    ) -> Run[T]:
        """Execute a workflow here, and return when it ends or parks."""
        lines, program = self.lines, as_invocation(invocation).program
        if model := self.host.model or self.host.config.model:
            self.host.catalog.resolve(model).check()
        model = getattr(program, "model", None) or model
        if (budget := check_budget(budget)) and model:
            check_priced(budget, self.host.catalog.resolve(model))
        run = lines.new_run(invocation, self.owner, budget, timeout, idempotency_key)
        keyed = idempotency_key is not None
        begun = await asyncio.shield(lines.create(run, keyed, lambda: lines.begin(run, program)))
        if isinstance(begun, RunRow):
            return await self.recover(begun.id)
        return await self._view(await asyncio.shield(begun), program)

    async def start(
        self,
        invocation: Invocation[T],
        *,
        budget: Budget | None = None,
        timeout: float | None = None,
        idempotency_key: str | None = None,
    ) -> Run[T]:
        """Commit a run for any worker to execute, and return at once."""
        lines = self.lines
        check_budget(budget)
        run = lines.new_run(as_invocation(invocation), self.owner, budget, timeout, idempotency_key)
        if run.model:
            self.host.catalog.resolve(self.host.model or run.model)
        known = await lines.create(run, idempotency_key is not None, lambda: lines.enqueue(run))
        return await self._view(known or run)

    @overload
    async def task(self, prompt: Prompt, /, **options: Unpack[TaskOptions]) -> Run[str]: ...
    @overload
    async def task(
        self, prompt: Prompt, /, *, output: type[T], **options: Unpack[TaskOptions]
    ) -> Run[T]: ...
    @overload
    async def task(
        self, agent: Agent[T], prompt: Prompt, /, **options: Unpack[TaskOptions]
    ) -> Run[T]: ...
    @overload
    async def task(self, first: Any, second: Any = None, /, **options: Any) -> Run[Any]: ...
    async def task(self, first: Any, second: Any = None, /, **options: Any) -> Run[Any]:
        """Run one agent, with the options of `ctx.agent`. The run's output is the agent's."""
        key, budget = options.pop("idempotency_key", None), options.pop("budget", None)
        invocation = task_invocation(*split_task(first, second, options))
        return await self.run(invocation, budget=budget, idempotency_key=key)

    @overload
    async def resume(
        self,
        run: Run[T] | str,
        *,
        dry_run: Literal[False] = False,
        recheck: bool = False,
        redo: str | Sequence[str] = (),
        args: dict[str, Any] | None = None,
        budget: Budget | None = None,
        workflow: Program[Any] | None = None,
    ) -> Run[T]: ...
    @overload
    async def resume(
        self,
        run: RunRef,
        *,
        dry_run: Literal[True],
        recheck: bool = False,
        redo: str | Sequence[str] = (),
        args: dict[str, Any] | None = None,
        budget: Budget | None = None,
        workflow: Program[Any] | None = None,
    ) -> Preview: ...
    async def resume(
        self,
        run: RunRef,
        *,
        dry_run: bool = False,
        recheck: bool = False,
        redo: str | Sequence[str] = (),
        args: dict[str, Any] | None = None,
        budget: Budget | None = None,
        workflow: Program[Any] | None = None,
    ) -> Run[Any] | Preview:
        """Go on from the newest run of `run`'s line, as a new run, following any edits.

        `args` replaces the arguments that it names, as JSON data. `workflow` stands in for the
        loaded workflow of the run's name.
        """
        labels = [redo] if isinstance(redo, str) else list(redo)
        check_budget(budget)
        revision = Revision(args, recheck, labels, budget, workflow)
        line = (await self._row(run)).line
        if self.host.model:
            self.host.catalog.resolve(self.host.model)
        if dry_run:
            return await self.lines.preview(line, revision)
        return await self._outcome(self.lines.resume(line, revision), workflow)

    async def recover(self, run: Run[T] | str) -> Run[T]:
        """Go on with an unfinished run under its own id, as a worker would, until it ends or parks.

        If another process has it, this waits for that one.
        """
        line = run.line if isinstance(run, Run) else (await self._row(run)).line
        while True:
            if task := await asyncio.shield(self.lines.recover(line)):
                return await self._view(await asyncio.shield(task))
            found = await self._newest(line)
            if found.status not in UNFINISHED:
                return await self._view(found)
            await asyncio.sleep(0.05)

    async def wait(self, run: Run[T] | str, timeout: float | None = None) -> Run[T]:
        """Wait until the newest run of the line has ended, or has parked with nothing due."""
        line, pause = (await self._row(run)).line, 0.002
        async with asyncio.timeout(timeout):
            while True:
                lease, found = await self.lines.lease(line), await self._newest(line)
                if is_settled(found, lease):
                    return await self._view(found)
                await asyncio.sleep(pause)
                pause = min(pause * 1.5, 0.25)

    async def cancel(self, run: Run[T] | str) -> Run[T]:
        """Stop the newest run of the line, and wait for its `finally` blocks."""
        line = (await self._row(run)).line
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.host.timing.cancel_grace + 5):
                while True:
                    await self.lines.cancel(line, self.owner)
                    if (await self._newest(line)).status not in UNFINISHED:
                        break
                    await asyncio.sleep(0.05)
        return await self._view(await self._newest(line))

    async def get(self, run: Run[T] | str, *, raw: bool = False) -> Run[T]:
        """A run, by its id or the start of it. With `raw`, its output stays JSON data."""
        row = await (await self._row(run)).fill(self.store, self.scope)
        return (await views(self.store, self.scope, [row], raw=raw))[0]

    async def runs(
        self,
        *,
        status: Status | None = None,
        workflow: str | None = None,
        line: str | None = None,
        before: RunRef | None = None,
        limit: int | None = 100,
        raw: bool = False,
    ) -> list[Run[Any]]:
        """Runs, newest first. For the next page, pass the last one as `before`."""
        if status is not None and status not in STATUSES:
            raise OncewardError(
                "run.invalid", f"There is no status {status!r}.{suggest(status, STATUSES)}"
            )
        last = await self._row(before) if before else None
        past = (last.created_at, last.id) if last else None
        query = Query(RUN, line, status, workflow, newest_first=True, past=past, limit=limit)
        rows = [run_of(row) for row in await self.store.find(self.scope, query)]
        for row in rows:
            await row.fill(self.store, self.scope)
        return await views(self.store, self.scope, rows, raw=raw)

    async def events(
        self, run: RunRef, after: str = "", *, follow: bool = True
    ) -> AsyncIterator[Event]:
        """A run's events past the cursor `after`, until it ends or parks.

        "started" and "text" events come only from the process that executes the run.
        """
        events = follow_run(self.host, self.scope, await self._row(run), after, follow)
        async with contextlib.aclosing(events):
            async for event in events:
                yield event

    async def report(self, run: RunRef, *, after: str = "", brief: bool = False) -> Report:
        """A run's calls past the cursor `after`, and its whole cost. `brief` leaves out values."""
        return await read_report(self.host, self.scope, await self._row(run), after, brief)

    async def transcript(self, run: RunRef, task: str) -> list[Turn]:
        """What one agent was asked, said and did. `task` is its id or its label."""
        return await read_transcript(self.host, self.scope, await self._row(run), task)

    async def locate(self, run: RunRef) -> str | None:
        """Where a person can read the run's journal: a path or a command."""
        row = await self._row(run)
        return self.store.locate(self.scope, row.line, row.id)

    async def gates(self, run: RunRef | None = None, *, limit: int | None = None) -> list[Gate]:
        """The open gates of the scope, or of one run's line, oldest first."""
        line = (await self._row(run)).line if run else None
        query = Query(GATE, parent=line, state="open", limit=limit)
        return [gate_of(row) for row in await self.store.find(self.scope, query)]

    async def gate(self, gate: GateRef) -> Gate:
        """A gate in any state, with its decision."""
        return gate_of(await find_row(self.store, self.scope, GATE, _id(gate)))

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

    async def work(
        self,
        *,
        scope: str | None = None,
        concurrency: int = 100,
        per_scope: int | None = None,
        until_idle: bool = False,
        stop: asyncio.Event | None = None,
        grace: float = 25.0,
    ) -> None:
        """Execute queued, woken and abandoned runs of the workflows that this process has loaded.

        It serves every scope, unless it or the engine was given one. Setting `stop`, or cancelling
        it, hands its runs back; a `once` effect under way gets `grace` seconds to finish.
        """
        self.store  # noqa: B018
        scope = scope or (None if self.scope == "default" else self.scope)
        scope = scope and _name("scope", scope)
        await Worker(self.host, scope, concurrency, per_scope, grace).work(until_idle, stop)

    async def delete(self, run: RunRef) -> int:
        """Delete a finished run, and return how many journal entries went with it.

        What its line's other runs need stays, as does the evidence of `once` effects.
        """
        return await retention.delete(self.lines, await self._row(run))

    async def gc(self, *, older_than: float, dry_run: bool = False) -> retention.Collected:
        """Delete the scope's runs that finished over `older_than` seconds ago."""
        return await retention.collect(self.lines, older_than, dry_run)

    async def export(self, run: RunRef | None = None) -> AsyncIterator[str]:
        """A run's line, or the whole scope, as lines of JSON with no line ends."""
        line = None if run is None else (await self._row(run)).line
        async for text in transfer.export(self.lines, line):
            yield text

    async def import_(self, lines: Source, *, skip_existing: bool = False) -> transfer.Imported:
        """Add an export to this scope. A clash or damage is refused before anything is written."""
        return await transfer.import_(self.lines, lines, skip_existing)

    async def _decide(self, gate: GateRef, verdict: Verdict, by: str | None, **fields: Any) -> Gate:
        decision = Decision(verdict, by or self.owner, self.host.clock.now(), **fields)
        return await decide(self.store, self.scope, _id(gate), decision)

    async def _row(self, run: RunRef) -> RunRow:
        return run_of(await find_row(self.store, self.scope, RUN, _id(run)))

    async def _newest(self, line: str) -> RunRow:
        return await self.lines.head(line) or await self._row(line)

    async def _view(self, run: RunRow, program: Program[Any] | None = None) -> Run[Any]:
        return (await views(self.host.store, self.scope, [run], program=program))[0]

    async def _outcome(self, launching: Any, program: Program[Any] | None) -> Run[Any]:
        # Shielded, so that a caller who goes away leaves the run going.
        task = await asyncio.shield(launching)
        return await self._view(await asyncio.shield(task), program)


def _id(item: Any) -> str:
    return str(getattr(item, "id", item)).strip()


def _name(what: str, value: str) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_NAME or not value.isprintable():
        raise OncewardError(
            f"{what}.invalid", f"A {what} is 1 to {MAX_NAME} printable characters: {value!r:.80}."
        )
    return value
