"""Replaying runs against the code that this process has, with nothing live and nothing written."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from onceward.agents.waiting import ChildRuns
from onceward.engine.launcher import Launcher
from onceward.engine.revisions import Revision
from onceward.engine.snapshots import LineSnapshot, snapshot_of
from onceward.errors import OncewardError
from onceward.execution.preview import Recovery
from onceward.journal.runs import RunRow
from onceward.journal.writer import is_store_failure
from onceward.records import Checked, Divergence, SkippedRun
from onceward.replay.explain import Departure, unified
from onceward.workflows.programs import Program

AT_ONCE = 50
Progress = Callable[[int], object]


async def check(
    launcher: Launcher,
    lines: Sequence[str],
    workflows: Sequence[Program[Any]],
    progress: Progress | None,
) -> Checked:
    groups: dict[object, Divergence] = {}
    skipped: list[SkippedRun] = []

    async def one(line: str) -> None:
        snapshot = await snapshot_of(launcher.store, launcher.scope, line)
        if not snapshot.run:  # It has just been deleted.
            return
        run = await snapshot.run.fill(launcher.store, launcher.scope)
        try:
            program = _program_for(launcher, run, workflows)
            if departure := await _departure(launcher, run, snapshot, program):
                found = await _priced(launcher, run, snapshot, program)
                key = run.workflow, run.version, departure.call, departure.cause
                groups[key] = _sum(groups.get(key) or _described(run, departure), found)
        except OncewardError as error:
            if is_store_failure(error):
                raise
            skipped.append(SkippedRun(run.id, error.code, error.message))

    for start in range(0, len(lines), AT_ONCE):
        await asyncio.gather(*map(one, batch := lines[start : start + AT_ONCE]))
        if progress:
            progress(len(batch))
    ordered = sorted(groups.values(), key=lambda group: -len(group.runs))
    diverging = sum(len(group.runs) for group in ordered)
    return Checked(len(lines) - len(skipped), diverging, ordered, skipped)


def _program_for(launcher: Launcher, run: RunRow, given: Sequence[Program[Any]]) -> Program[Any]:
    key = run.definition.key if run.definition else ""
    named = [x for x in dict.fromkeys(given) if x.name == run.workflow]
    chosen = [x for x in named if x.definition and x.definition.key == key]
    return chosen[0] if len(chosen) == 1 else launcher.runtime.programs.require(run)


async def _departure(
    launcher: Launcher, run: RunRow, snapshot: LineSnapshot, program: Program[Any]
) -> Departure | None:
    runtime, known = launcher.runtime, await snapshot.copy().known_to(run)
    workload = runtime.workload(program, run, ChildRuns())
    return await Recovery(run, known.index, known.gates, runtime.clock, workload).rehearse()


def _described(run: RunRow, departure: Departure) -> Divergence:
    return Divergence(
        workflow=run.workflow,
        version=run.version,
        call=departure.call,
        change=departure.detail,
        diff=unified(departure.before, departure.after),
    )


async def _priced(
    launcher: Launcher, run: RunRow, snapshot: LineSnapshot, program: Program[Any]
) -> Divergence:
    """What going on would cost this one run."""
    found = Divergence(runs=[run.id])
    with contextlib.suppress(OncewardError):
        plan = await launcher.preview_from(run, snapshot.copy(), Revision(program=program))
        repeats = sum(call.gate == "repeat" for call in (*plan.live, *plan.unseen))
        found = replace(found, likely=plan.likely, repeats=repeats)
        await launcher.preview_from(run, snapshot.copy(), Revision(program=program, keep=True))
        found = replace(found, keepable=1)
    return found


def _sum(group: Divergence, one: Divergence) -> Divergence:
    group.runs.extend(one.runs)
    counts = {x: getattr(group, x) + getattr(one, x) for x in ("likely", "repeats", "keepable")}
    return replace(group, **counts)
