"""Making a schedule's ticks. A tick only queues a run, so it needs none of the workflow's code."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
from itertools import islice, takewhile

from msgspec.structs import replace

from onceward.engine.cron import times_after
from onceward.engine.launcher import Launcher
from onceward.engine.row_kinds import FINISHED
from onceward.engine.runtime import Runtime
from onceward.engine.schedule_rows import ALARM, SCHEDULE, ScheduleRow, schedule_of
from onceward.errors import OncewardError
from onceward.journal.leases import is_available
from onceward.journal.runs import RunRow, newest_run
from onceward.journal.writer import retry_conflicts
from onceward.records import Tick
from onceward.stores.protocol import Conflict, Forget, Lease, LeaseLost, Release, Remove, Wake
from onceward.values.keys import new_id

log = logging.getLogger("onceward")
TICKS_KEPT = 20
MOST_MISSED = 1000
"""Missed ticks are counted up to this many."""
LOOK_SECONDS = 1.0
ALARMS_AT_ONCE = 50
ALARM_TTL = 5.0
"""How long a worker that dies amid a tick delays it."""


async def tick(launcher: Launcher, schedule: ScheduleRow, due: Tick) -> RunRow:
    """Queue the tick's run, or skip it, in one commit with the schedule's row. Raises `Conflict`.

    It returns the new run, or else the unfinished one that was in the way.
    """
    runtime, scope = launcher.runtime, launcher.scope
    seen = last = None
    if schedule.line:
        seen = await launcher.lease(schedule.line)
        last = await newest_run(launcher.store, scope, schedule.line)
    if last and last.status not in FINISHED:
        if due.manual:
            raise OncewardError(
                "schedule.busy",
                f"The last run of schedule {schedule.name!r}, {last.id}, is {last.status}. "
                "Wait for it to end, or cancel it.",
            )
        _note(schedule, replace(due, run_id=last.id, skipped=f"the last run is {last.status}"))
        await runtime.commit(scope, schedule.put())
        log.warning(
            "Schedule %r skipped a tick: run %s is %s.", schedule.name, last.id, last.status
        )
        return last
    source = last if last and schedule.refresh and _is_same_job(last, schedule.template) else None
    run = _run_from(schedule.template, source, runtime.clock.now())
    schedule.line, run.budget_from = run.line, run.created_at if schedule.refresh else 0.0
    _note(schedule, replace(due, run_id=run.id))
    writes = [schedule.put(), *run.put("arguments")]
    if source is None:
        await runtime.commit(scope, *writes, Wake(run.line, run.workflow))
    elif seen and not is_available(seen):
        await asyncio.sleep(0.005)  # Nobody holds a finished line for long.
        raise Conflict(f"Line {run.line}")
    else:
        # The grant proves that the line has been neither resumed nor deleted since it was read.
        line = replace(seen or Lease(scope, run.line, ""), topic=run.workflow, run=run.id)
        source.resumed_as = run.id
        lease = await launcher.grant(line, runtime.holder, *writes, *source.put())
        await runtime.commit(scope, Release(0), fence=lease)
    return run


def _note(schedule: ScheduleRow, tick: Tick) -> None:
    schedule.ticks = [tick, *schedule.ticks][:TICKS_KEPT]
    schedule.skipped += bool(tick.skipped)


def _is_same_job(last: RunRow, template: RunRow) -> bool:
    """A line keeps its workflow and its tags, so a change to either needs a new line."""
    keys = {run.definition and run.definition.key for run in (last, template)}
    return (last.workflow, last.tags) == (template.workflow, template.tags) and len(keys) == 1


def _run_from(template: RunRow, source: RunRow | None, now: float) -> RunRow:
    """The first run of a new line, or a `recheck` resume of `source`."""
    id, deadline = new_id(), now + template.timeout if template.timeout else None
    run = replace(template, id=id, line=id, created_at=now, deadline=deadline)
    if source:
        now = max(now, math.nextafter(source.created_at, math.inf))
        run.line, run.resumed_from, run.owner = source.line, source.id, source.owner
        run.created_at = run.retry_from = run.recheck_from = run.revised_at = now
        run.redo_from, run.has_batches = source.redo_from, source.has_batches
        run.restarts = source.restarts
    return run


class Ticker:
    """A worker's part: it answers the alarms that are due, even when it has no room for a run."""

    def __init__(self, runtime: Runtime, scope: str | None, holder: str) -> None:
        self._runtime, self._scope, self._holder = runtime, scope, holder
        self._look_at = 0.0
        self._soonest = math.inf
        """The earliest tick for which this worker has set an alarm."""

    async def look(self, thorough: bool) -> None:
        runtime, now = self._runtime, asyncio.get_running_loop().time()
        if runtime.clock.now() >= self._soonest:
            self._soonest = math.inf
        elif not thorough and now < self._look_at:
            return
        self._look_at = now + LOOK_SECONDS
        while alarms := await runtime.store.claim(
            self._holder, [ALARM], ALARM_TTL, ALARMS_AT_ONCE, self._scope
        ):
            await asyncio.gather(*map(self._answer, alarms))
            if len(alarms) < ALARMS_AT_ONCE:
                break

    async def _answer(self, alarm: Lease) -> None:
        runtime, name = self._runtime, alarm.line.removeprefix(ALARM)
        try:
            schedule = await self._tick_if_due(Launcher(runtime, alarm.scope), name)
        except Exception as error:
            # One bad schedule must not stop the worker. Its alarm expires, and so rings again.
            log.error("Schedule %r could not make its tick: %r", name, error)
            return
        with contextlib.suppress(LeaseLost):
            try:
                if schedule is None:
                    absent = Remove(SCHEDULE, name, 0)
                    return await runtime.commit(alarm.scope, absent, Forget(), fence=alarm)
                at = schedule.next_at
                due_in = None if at is None else max(at - runtime.clock.now(), 0)
                await runtime.commit(alarm.scope, Release(due_in, alarm.signals), fence=alarm)
                self._soonest = min(self._soonest, at or math.inf)
            except Conflict:  # The schedule was changed meanwhile.
                await runtime.commit(alarm.scope, Release(0), fence=alarm)

    @retry_conflicts
    async def _tick_if_due(self, launcher: Launcher, name: str) -> ScheduleRow | None:
        schedule = await schedule_of(launcher.store, launcher.scope, name)
        now = self._runtime.clock.now()
        if schedule and schedule.next_at is not None and (at := schedule.next_at) <= now:
            later = times_after(schedule.cron, schedule.timezone, at)
            missed = islice(takewhile(lambda time: time <= now, later), MOST_MISSED)
            due = Tick(at=at, missed=len(list(missed)))
            schedule.plan(now)
            await tick(launcher, schedule, due)
        return schedule
