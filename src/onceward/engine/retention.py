"""Deleting finished runs, one by one or by age, and never what their line still needs."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence

from msgspec import Struct

from onceward.agents.budget_rows import BUDGET
from onceward.agents.mail import MAIL
from onceward.agents.named.members import Members
from onceward.agents.named.repeats import sets_working
from onceward.agents.sessions import rows as sessions
from onceward.engine.launcher import Launcher
from onceward.engine.row_kinds import FINISHED, is_needed, lines_of, pages, rows_of, streams_of
from onceward.engine.schedule_rows import is_refreshed
from onceward.engine.shared_budgets import hand_on_budgets
from onceward.engine.worktrees import erase_worktrees, worktrees_in
from onceward.errors import OncewardError
from onceward.journal.entries import Marked, read
from onceward.journal.leases import is_available
from onceward.journal.runs import RUN, RunRow, newest_run, run_of
from onceward.journal.signals import SIGNAL
from onceward.journal.writer import retry_conflicts
from onceward.jsontext import dumps
from onceward.stores.protocol import (
    Append,
    Conflict,
    Drop,
    Entry,
    Forget,
    Query,
    Release,
    Remove,
    Row,
    Write,
)

_PASSING = ("result", "reused", "timer", "sent", "note", "overwriting")
"""Every other kind of entry stays as long as its line: it dates, voids or proves something."""
Choice = Callable[[Sequence[RunRow], Sequence[Row]], Awaitable[set[str]]]


class Collected(Struct, frozen=True):
    """What `gc` deleted, or would delete."""

    runs: int = 0
    entries: int = 0
    notices: int = 0


async def delete(launcher: Launcher, run: RunRow) -> int:
    if run.status not in FINISHED:
        raise OncewardError(
            "run.unfinished",
            f"Run {run.id} is {run.status}, and only a finished run can be deleted. "
            "Cancel it first.",
        )

    async def only(*_: object) -> set[str]:
        return {run.id}

    own = await launcher.store.find(launcher.scope, Query(BUDGET, parent=run.line))
    gone = await _prune(launcher, run.line, only)
    await hand_on_budgets(launcher, [row.key for row in own])
    await launcher.runtime.tidy()
    return gone.entries


async def delete_line(launcher: Launcher, line: str) -> bool:
    """Delete all of a line's runs, unless the newest is unfinished. Its budgets are left."""

    async def every(runs: Sequence[RunRow], _: object) -> set[str]:
        return {run.id for run in runs} if runs[-1].status in FINISHED else set()

    return (await _prune(launcher, line, every)).runs > 0


async def collect(launcher: Launcher, older_than: float, dry_run: bool) -> Collected:
    if not isinstance(older_than, int | float) or not 0 <= older_than < math.inf:
        raise OncewardError(
            "run.invalid", f"An age is a number of seconds, 0 or more, not {older_than!r:.40}."
        )
    cutoff = launcher.runtime.clock.now() - older_than

    async def aged(runs: Sequence[RunRow], rows: Sequence[Row]) -> set[str]:
        old = {run.id for run in runs if run.status in FINISHED and (run.ended_at or 0) <= cutoff}
        if runs[-1].id in old and await is_refreshed(launcher.store, launcher.scope, runs[0].line):
            old.remove(runs[-1].id)  # A schedule's next tick goes on from it.
        # Only a completed run has reached all that it needs of the runs before it.
        if not old or not (runs[-1].status == "completed" or runs[-1].id in old):
            return set()
        return set() if await is_needed(launcher.store, launcher.scope, runs[0].line, rows) else old

    if not dry_run:
        await launcher.runtime.limits.collect(launcher.scope)
    runs = entries = 0
    async for page in lines_of(launcher.store, launcher.scope, cutoff):
        for gone in await asyncio.gather(*(_prune(launcher, line, aged, dry_run) for line in page)):
            runs += gone.runs
            entries += gone.entries
    if not dry_run:
        budgets = pages(launcher.store, launcher.scope, BUDGET)
        await hand_on_budgets(launcher, [row.key async for page in budgets for row in page])
    notices = await _collect_notices(launcher, cutoff, dry_run)
    if not dry_run and (runs or notices):
        await launcher.runtime.tidy()
    return Collected(runs, entries, notices)


async def _collect_notices(launcher: Launcher, cutoff: float, dry_run: bool) -> int:
    """Only notices go to a session that is not an agent's, and each is dated by its task's end."""
    store, scope, count = launcher.store, launcher.scope, 0

    async def is_abandoned(id: str) -> bool:
        if await Members(store, scope).get(id):
            return False
        session, (origin, _) = (
            await sessions.fetch(store, scope, id),
            sessions.origin(id) or ("", ""),
        )
        # A run that has used the session may come back to it.
        for line in {origin, session.head.line, session.holder} - {""}:
            run = await newest_run(store, scope, line)
            if run and (run.status not in FINISHED or (run.ended_at or 0) > cutoff):
                return False
        return True

    async for page in pages(store, scope, MAIL):
        old = [row for row in page if row.at <= cutoff]
        abandoned = {id for id in {row.parent for row in old} if await is_abandoned(id)}
        writes = [Remove(MAIL, row.key) for row in old if row.parent in abandoned]
        if writes and not dry_run:
            await launcher.runtime.commit(scope, *writes)
        count += len(writes)
    return count


@retry_conflicts
async def _prune(launcher: Launcher, line: str, choose: Choice, dry_run: bool = False) -> Collected:
    """Delete the runs that `choose` picks from a line's, which come oldest first."""
    runtime, store, scope = launcher.runtime, launcher.store, launcher.scope
    seen, rows = await launcher.lease(line), await rows_of(store, scope, line)
    runs = [run_of(row) for row in rows if row.kind == RUN]
    chosen = await choose(runs, rows) if runs else set()
    if not (gone := [run for run in runs if run.id in chosen]):
        return Collected()
    live, whole = runs[-1].status not in FINISHED, len(gone) == len(runs)
    if not live and seen and not is_available(seen):
        await asyncio.sleep(0.005)  # Nobody holds a finished line for long.
        raise Conflict(f"Line {line}")
    journal = await store.load(scope, line)
    if whole:
        kept: list[Entry] = []
        writes: list[Write] = [Drop(line), Forget()]
    else:
        rows = [row for row in rows if row.kind == RUN and row.key in chosen]
        keep = _needed(journal, {run.id for run in runs} - chosen, live)
        kept = [entry for entry in journal if entry.seq in keep]
        writes = [*_thin(line, journal, keep), *([] if live else [Release()])]
    writes += [Remove(row.kind, row.key) for row in rows if row.kind != BUDGET]
    writes += map(Drop, streams_of(rows))
    if not dry_run:
        # The grant proves that no resume has come since the line was read.
        lease = None if live else await launcher.acquire(seen, runs[-1])
        # Before their records go, so that a deletion which is cut off finds them again.
        await erase_worktrees(worktrees_in(line, journal) - worktrees_in(line, kept))
        await runtime.commit(scope, *writes, fence=lease)
    return Collected(len(gone), len(journal) - len(kept))


def _thin(line: str, journal: Sequence[Entry], keep: set[int]) -> list[Write]:
    """The writes that drop every entry whose position is not in `keep`."""
    spare = [entry for entry in journal if entry.seq not in keep]
    kept: dict[str, set[int]] = {entry.part: set() for entry in spare}
    for entry in journal:
        if entry.part in kept and entry.seq in keep:
            kept[entry.part].add(entry.seq)
    writes: list[Write] = [Drop(line, part, frozenset(seqs)) for part, seqs in kept.items()]
    if spare and (last := journal[-1]).seq not in keep:
        # Gate ids and cursors are made from positions, so an empty entry holds the place.
        writes.append(Append(line, [Entry(last.seq + 1, last.part, "void", dumps(Marked([])))]))
    return writes


def _needed(journal: Sequence[Entry], survivors: set[str], live: bool) -> set[int]:
    """The positions that stay. A live line may yet reuse any record, and owns the last position."""
    items = list(read(journal))
    reused: set[int] = set()
    void: set[int] = set()
    for entry, kind, item in items:
        if kind == "reused" and entry.part in survivors:
            reused.update(item.records)
        elif kind in ("void", "left"):
            void.update(item.records)
    keep: set[int] = set()
    first = 1
    for entry, kind, item in items:
        stays = entry.part in survivors or entry.seq in reused or kind not in _PASSING
        if live:
            stays = stays or kind != "note" or entry is journal[-1]
        elif kind == "result":
            # Each of these is why a later gate id or idempotency key differs from a used one.
            undone = item.effect == "idempotent" and entry.seq in void
            stays = stays or bool(item.intent or item.gate or undone)
            stays = stays or (item.kind == SIGNAL and not item.error)  # it may yet be received
            stays = stays or sets_working(item)  # a later spawn's repeat check follows it
        if stays:
            keep.update(range(first, entry.seq + 1))  # with its chunks
        first = entry.seq + 1
    return keep
