"""Erasing all that carries some tags, and then its remains in the store's files.

Whatever could start new runs is stopped first. Runs are deleted last, since other rows are found
through them, and so an erasure that is cut off can simply be made again.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from onceward.agents.batches.rows import batches_of
from onceward.agents.budget_rows import BUDGET
from onceward.agents.mail import MAIL
from onceward.agents.named.members import AGENT, Members
from onceward.agents.sessions.rows import SESSION, fetch
from onceward.engine import cancelling
from onceward.engine.batches import WIND_UP_SECONDS
from onceward.engine.launcher import Launcher
from onceward.engine.retention import delete_line
from onceward.engine.row_kinds import FINISHED, rows_of, streams_of
from onceward.engine.schedule_rows import ALARM, SCHEDULE, ring, schedule_of
from onceward.engine.shared_budgets import hand_on_budgets
from onceward.engine.traces import BELONGS, Traces
from onceward.errors import OncewardError
from onceward.journal.entries import read
from onceward.journal.gates import GATE, changed_from_outside, gate_of, put_gate
from onceward.journal.keyed_effects import KEYED_EFFECT, KeyedEffect, erased_message
from onceward.journal.rows import unpack
from onceward.journal.runs import RunRow, newest_run
from onceward.journal.signals import SIGNAL_KINDS
from onceward.journal.writer import retry_conflicts, unless_conflict
from onceward.records import Erased, Failure
from onceward.stores.protocol import (
    Conflict,
    Drop,
    Forget,
    LeaseLost,
    Query,
    Remove,
    Row,
    Scrubbable,
    Write,
)
from onceward.tags import check_tags

T = TypeVar("T")
AT_ONCE = 200
MAX_PASSES = 10


class Erasure:
    def __init__(self, launcher: Launcher, tags: Mapping[str, str] | None, by: str) -> None:
        wanted = check_tags(tags)
        if not wanted or not all(wanted.values()):
            raise OncewardError(
                "run.invalid_tags",
                "Erasing takes at least one tag, and none with an empty value, as in user=ada.",
            )
        self._launcher, self._by = launcher, by
        self._store, self._scope = launcher.store, launcher.scope
        self._traces = Traces(self._store, self._scope, wanted)
        self._runs: set[str] = set()
        self._rows: dict[str, set[str]] = {kind: set() for kind in BELONGS}
        self._used_sessions: set[str] = set()
        self._open_batches: set[str] = set()

    async def preview(self) -> Erased:
        runs = await self._traces.runs()
        await _each(self._note_leftovers, {run.line for run in runs})
        self._runs.update(run.id for run in runs)
        for kind in BELONGS:
            self._rows[kind].update(row.key for row in await self._traces.rows(kind))
        return await self._outcome(scrubbed=False)

    async def erase(self) -> Erased:
        for _ in range(MAX_PASSES):
            if not await self._pass():
                break
        else:
            raise OncewardError(
                "run.still_running",
                "Runs with these tags keep being started. Stop what starts them, and erase again.",
            )
        if isinstance(self._store, Scrubbable):
            await self._store.scrub()
        return await self._outcome(scrubbed=isinstance(self._store, Scrubbable))

    async def _pass(self) -> bool:
        """Returns whether it found anything, in which case more may have come meanwhile."""
        traces = self._traces
        await _each(self._remove, schedules := await traces.rows(SCHEDULE))
        await _each(self._retire, await traces.rows(AGENT))
        runs = await traces.runs()
        lines = {run.line for run in runs}
        await _each(self._stop, lines)
        await _each(self._await_batches, lines)
        # All are found before any is removed, and those that others are found by are removed last.
        found = [await traces.rows(kind) for kind in BELONGS]
        effects = (row for rows in found for row in rows if row.kind == KEYED_EFFECT)
        makers = {run.id for run in runs} | {unpack(x, KeyedEffect).run_id for x in effects}
        await _each(self._blank, await traces.gates_about(makers))
        for rows in reversed(found):
            await _each(self._remove, rows)
        await _each(self._note_leftovers, lines)
        budgets: list[str] = []
        await _each(lambda line: self._delete(line, budgets), lines)
        await hand_on_budgets(self._launcher, budgets)
        await _each(self._forget, _pieces([f"run.ended.{run.id}" for run in runs]))
        self._runs.update(run.id for run in runs)
        return bool(runs or schedules or any(found))

    @retry_conflicts
    async def _retire(self, row: Row) -> None:
        """Keep an agent from taking mail, and from starting another task when this one ends."""
        if member := await Members(self._store, self._scope).get(row.key):
            member.released = member.stopped = True
            await self._commit(member.put())

    async def _stop(self, line: str) -> None:
        """Cancel a run. If it does not end in the time that a cancel allows, take its lease."""
        if await self._unfinished(line):
            await cancelling.cancel_and_wait(self._launcher, line, self._by)
            await self._end(line)

    @retry_conflicts
    async def _end(self, line: str) -> None:
        launcher = self._launcher
        seen = await launcher.lease(line)
        if run := await self._unfinished(line):
            lease = await launcher.acquire(seen, run.changed(), run.changed().put)
            failure = Failure("run.cancelled", "It was erased.")
            with contextlib.suppress(LeaseLost):  # The next pass finds it again.
                await launcher.runtime.end(lease, run, "cancelled", failure)

    async def _await_batches(self, line: str) -> None:
        """Whoever ended the run needs its batches' rows to remove them at the provider."""
        give_up_at = time.monotonic() + WIND_UP_SECONDS
        while await self._unclosed_batches(line) and time.monotonic() < give_up_at:
            await asyncio.sleep(0.05)

    async def _unclosed_batches(self, line: str) -> list[str]:
        batches = await batches_of(self._store, self._scope, line)
        return [row.id or row.name for row in batches if row.state != "closed"]

    async def _unfinished(self, line: str) -> RunRow | None:
        run = await newest_run(self._store, self._scope, line)
        return run if run and run.status not in FINISHED else None

    async def _remove(self, row: Row) -> None:
        """A row that has changed since it was read is left to the next pass."""
        writes: list[Write] = [Remove(row.kind, row.key, row.rev), *map(Drop, streams_of([row]))]
        if row.kind == KEYED_EFFECT:
            writes[0] = unpack(row, KeyedEffect).erased().put()
        if await unless_conflict(self._commit(*writes)):
            self._rows[row.kind].add(row.key)
            if row.kind == SCHEDULE:
                await self._forget([ALARM + row.key])
                if await schedule_of(self._store, self._scope, row.key):  # It was put again.
                    await self._commit(ring(row.key))

    @retry_conflicts
    async def _blank(self, id: str) -> None:
        """Take an erased run's arguments and result out of another run's gate."""
        row = await self._store.get(self._scope, GATE, id)
        if row and (earlier := (gate := gate_of(row)).earlier):
            earlier = replace(earlier, run_id="", arguments={}, result=None)
            blank = replace(gate, earlier=earlier, message=erased_message(gate.tool))
            await self._commit(*changed_from_outside([put_gate(blank, row.rev)]))

    async def _note_leftovers(self, line: str) -> None:
        """Note where the line's text may also be, beyond the reach of its tags."""
        entries = await self._store.load(self._scope, line)
        likely = (x for x in entries if x.kind == "result" and b'"session"' in x.data)
        self._used_sessions.update(
            record.arguments["session"] for _, _, record in read(likely) if record.kind == SESSION
        )
        self._open_batches.update(await self._unclosed_batches(line))

    async def _delete(self, line: str, budgets: list[str]) -> None:
        gates = await self._store.find(self._scope, Query(GATE, line))
        if not await delete_line(self._launcher, line):
            return
        rows = await rows_of(self._store, self._scope, line)
        budgets += (row.key for row in rows if row.kind == BUDGET)
        # A signal that was on its way as the run ended may have landed since the line was read.
        if late := [Remove(row.kind, row.key) for row in rows if row.kind in SIGNAL_KINDS]:
            await self._commit(*late)
        await _each(self._forget, _pieces([f"gate.opened.{row.key}" for row in gates]))

    async def _forget(self, names: Sequence[str]) -> None:
        """Delete the leases that stand for unsent webhooks, or for a schedule's alarm."""
        for seen in await self._store.leases([(self._scope, name) for name in names]):
            with contextlib.suppress(Conflict, LeaseLost):  # Its new holder will drop it.
                lease = await self._launcher.grant(seen, self._launcher.runtime.holder)
                await self._launcher.runtime.commit(self._scope, Forget(), fence=lease)

    def _commit(self, *writes: Write) -> Awaitable[None]:
        return self._launcher.runtime.commit(self._scope, *writes)

    async def _outcome(self, scrubbed: bool) -> Erased:
        others = sorted(id for id in self._used_sessions if not self._traces.has_session(id))
        return Erased(
            runs=len(self._runs),
            sessions=len(self._rows[SESSION]),
            agents=len(self._rows[AGENT]),
            mail=len(self._rows[MAIL]),
            schedules=len(self._rows[SCHEDULE]),
            effects=len(self._rows[KEYED_EFFECT]),
            shared_sessions=[
                id for id in others if (await fetch(self._store, self._scope, id)).rev
            ],
            open_batches=sorted(self._open_batches),
            scrubbed=scrubbed,
        )


def _pieces(items: list[T]) -> list[list[T]]:
    return [items[start : start + AT_ONCE] for start in range(0, len(items), AT_ONCE)]


async def _each(act: Callable[[T], Awaitable[None]], items: Iterable[T]) -> None:
    """Act on several at a time, so that their commits are grouped and their waits overlap."""
    for piece in _pieces(list(items)):
        for error in await asyncio.gather(*map(act, piece), return_exceptions=True):
            if error:
                raise error
