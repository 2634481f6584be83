"""Starting a new line from a copy of a run's journal, which is why it outlives its source."""

from __future__ import annotations

import asyncio
import math
from typing import Any

from msgspec import Struct

from onceward.agents.budget_rows import BudgetRow
from onceward.engine.archive import Unit
from onceward.engine.executing import launch
from onceward.engine.launcher import Launcher
from onceward.engine.transfer import appends_of
from onceward.engine.versions import version_of
from onceward.errors import OncewardError
from onceward.journal.entries import read
from onceward.journal.runs import Fork, RunRow
from onceward.journal.writer import unless_conflict
from onceward.models.protocol import Model
from onceward.records import Budget
from onceward.stores.protocol import Entry
from onceward.values.keys import new_id
from onceward.workflows.programs import Invocation, Program

_LEFT_OUT = ("sent", "batch", "note")
"""The source's lost requests, its batches and its log are not the fork's."""


class SharedBudget:
    """One budget for many forks. Its row is made with the first of them."""

    def __init__(self, limit: Budget) -> None:
        self.id, self.limit = new_id(), limit
        self._lock, self._stored = asyncio.Lock(), False

    async def open(self, launcher: Launcher, line: str) -> str:
        async with self._lock:
            if not self._stored:
                row = BudgetRow(line, "these forks", self.limit, self.limit)
                await unless_conflict(launcher.runtime.commit(launcher.scope, row.put(self.id)))
                self._stored = True
        return self.id


class Variation(Struct, frozen=True):
    """What a fork changes."""

    arguments: dict[str, Any] | None
    model: str | Model | None
    program: Program[Any] | None
    budget: Budget | None = None
    shared: SharedBudget | None = None


async def fork(launcher: Launcher, source: RunRow, asked: Variation) -> asyncio.Task[RunRow]:
    runtime, scope = launcher.runtime, launcher.scope
    if source.agent_task:
        raise OncewardError(
            "run.cannot_fork",
            f"Run {source.id} is a task of a named agent, which has one conversation. "
            "Fork the run that spawned it.",
        )
    program = asked.program or runtime.programs.require(source)
    run = _first_run(launcher, await source.fill(launcher.store, scope), program, asked)
    entries = _journal_of(source, await launcher.store.load(scope, source.line))
    # The row comes last. If this process dies before it, a worker drops what was copied.
    lease = await launcher.acquire(None, run)
    runtime.heartbeat.hold(lease)
    try:
        for append in appends_of(Unit(None, streams={run.line: entries})):
            await runtime.commit(scope, append, fence=lease)
        if asked.shared:
            run.payers = [await asked.shared.open(launcher, run.line)]
        run.status, run.epoch = "running", lease.epoch
        await runtime.commit(scope, *run.put("arguments"), fence=lease)
        run.rev += 1
    finally:
        runtime.heartbeat.drop(lease)
    if asked.model and not isinstance(asked.model, str):
        runtime.fork_models[run.line] = asked.model
    elif not asked.model and source.line in runtime.fork_models:
        runtime.fork_models[run.line] = runtime.fork_models[source.line]
    return launch(runtime, lease, run, program)


def _first_run(
    launcher: Launcher, source: RunRow, program: Program[Any], asked: Variation
) -> RunRow:
    arguments = source.arguments
    if asked.arguments is not None:
        arguments = program.revise_arguments(arguments, asked.arguments)
    budget, invocation = asked.budget or source.budget, Invocation(program, arguments)
    run = launcher.new_run(invocation, source.owner, budget, source.timeout, None, source.tags)
    now = max(run.created_at, math.nextafter(source.created_at, math.inf))
    model = asked.model or source.model or run.model
    return run.changed(
        created_at=now,
        version=version_of(program),
        model=model if isinstance(model, str) else model.id,
        cwd=source.cwd,
        file=run.file or source.file,
        tools=run.tools or source.tools,
        fork=Fork(source.id, source.first_line, now),
        retry_from=now,
        budget_from=now,
        recheck_from=source.recheck_from,
        redo_from=source.redo_from,
    )


def _journal_of(source: RunRow, entries: list[Entry]) -> list[Entry]:
    """The line's entries up to the end of `source`."""
    begins = read(entry for entry in entries if entry.kind == "begin")
    later = {entry.part for entry, _, begin in begins if begin.created_at > source.created_at}
    return [x for x in entries if x.part not in later and x.kind not in _LEFT_OUT]
