"""Executing a run under a lease that was just granted: from memory, or from its journal."""

from __future__ import annotations

import asyncio
import contextlib
from functools import partial
from typing import Any

from onceward.agents.named.repeats import tools_run_by
from onceward.engine.restarts import start_afresh
from onceward.engine.runtime import WAITS_FOR_BATCHES, Runtime, why_not_taken
from onceward.engine.slots import slot_on
from onceward.engine.snapshots import Known, snapshot_of
from onceward.engine.suspects import (
    ISOLATED_STALLS,
    LOOPED,
    conviction,
    is_suspect,
    why_kept_apart,
)
from onceward.engine.versions import note_version
from onceward.engine.warm import Launch
from onceward.errors import OncewardError
from onceward.execution.live import LiveExecution
from onceward.execution.state import Environment, RunState
from onceward.execution.supervisor import RELEASE_SECONDS, Supervisor
from onceward.journal.endings import Endings
from onceward.journal.runs import RunRow
from onceward.journal.writer import is_outage, patiently
from onceward.records import Usage
from onceward.stores.protocol import (
    Lease,
    LeaseLost,
)
from onceward.values.stored_errors import failure_of
from onceward.workflows.programs import Program

SUSPECT_PAUSE = 1.0
PARKING_SECONDS = 0.1


def launch(
    runtime: Runtime,
    lease: Lease,
    run: RunRow,
    program: Program[Any],
    *,
    claimed: bool = False,
    known: Known | None = None,
) -> asyncio.Task[RunRow]:
    """The run goes on if nobody awaits the task.

    With `claimed`, the run came from the queue, and its row does not say "running" yet.
    `known` saves reading the journal. It must have been read with the lease or after it.
    """
    task = asyncio.create_task(_Grant(runtime, lease, program, claimed).execute(run, known))
    runtime.hold(task, lease)
    return task


class _Grant:
    def __init__(
        self, runtime: Runtime, lease: Lease, program: Program[Any], claimed: bool
    ) -> None:
        self._runtime, self._lease, self._program, self._claimed = runtime, lease, program, claimed
        self._slot = slot_on(runtime)

    async def execute(self, run: RunRow, known: Known | None) -> RunRow:
        runtime, lease = self._runtime, self._lease
        by_worker = self._claimed and self._slot
        if by_worker and (pause := runtime.loopers.pause(lease.scope, run.workflow)):
            await runtime.put_off(lease, run, pause, LOOPED)
            return run
        if parking := runtime.executions.get(run.parked_by):  # It is about to become warm.
            await asyncio.wait([parking], timeout=PARKING_SECONDS)
        warm = None
        if known:  # It may hold decisions that came with the grant, and that nothing else tells of.
            runtime.warm.drop(lease.scope, lease.line)
        else:
            warm = runtime.warm.take(lease, run, self._program, self._launch())
        done = await (self._wake(*warm, run) if warm else self._replay(run, known))
        del known, warm  # Its index may be large, and a run that restarts may never end.
        while isinstance(done, Supervisor) and done.restart:
            done = await self._replay(done.run, None, done)
        return done.run if isinstance(done, Supervisor) else done

    def _launch(self) -> Launch:
        child_runs = self._runtime.child_runs(self._lease.scope)
        return Launch(self._program.definition, self._slot, WAITS_FOR_BATCHES.get(), child_runs)

    async def _replay(
        self, run: RunRow, known: Known | None, last: Supervisor | None = None
    ) -> Supervisor | RunRow:
        """One pass of the body. `last` supervised the pass before, which asked to restart."""
        runtime, lease, slot = self._runtime, self._lease, self._slot
        try:
            if last and last.restart:
                spare, timeout = last.execution.signals.spare(), runtime.timing.append_timeout
                store, now = runtime.store, runtime.clock.now()
                run = await start_afresh(store, lease, run, last.restart, spare, now, timeout)
                if self._claimed and slot and slot.pool.finish_only:
                    # Any code can follow an empty journal, so the newer workers take it from here.
                    await runtime.put_off(lease, run, 0.0, "")
                    return run
                known = await self._recall(run)
            elif self._claimed:
                if not (known := await self._take_over(run)):
                    return run
            elif known is None:
                known = await self._recall(run)
            launch = self._launch()
            workload = runtime.workload(self._program, run, launch.child_runs)
            stopping = known.cancelling or run.is_overdue(runtime.clock.now())
            version = workload.version
            is_foreign = run.version not in ("", version)
            if stopping and is_foreign and await runtime.leave_cleanup(lease, run, version):
                return run
        except Exception as error:
            await self._give_up(run, error)
            raise
        if not known.index.last and not known.gates.known:
            note_version(run, workload.fingerprint, version)
        state = RunState(self._environment(), lease, run, known.index, known.gates)
        execution = LiveExecution(state, workload)
        execution.can_stay_warm &= runtime.warm.limit > 0
        if slot and run.stalls >= ISOLATED_STALLS:
            state.before_step = partial(slot.pool.isolate, execution)
        return await self._supervise(execution, launch, known.cancelling)

    async def _give_up(self, run: RunRow, error: Exception) -> None:
        """Free the lease of a run that could not be loaded, if the store allows."""
        runtime, lease = self._runtime, self._lease
        with contextlib.suppress(OncewardError, TimeoutError):
            async with asyncio.timeout(RELEASE_SECONDS):
                if failure_of(error).code == "workflow.journal_incompatible":
                    # During a deploy, a newer worker may be there to read it.
                    await runtime.put_off(lease, run, runtime.timing.lease, why_not_taken(error))
                elif not isinstance(error, LeaseLost) and not is_outage(error):
                    await runtime.end(lease, run, "failed", failure_of(error))

    def _environment(self) -> Environment:
        runtime = self._runtime
        return Environment(
            runtime.store,
            runtime.heartbeat,
            runtime.clock,
            runtime.timing,
            Endings(runtime.endings, runtime.notices),
            [],
            runtime.threads,
            runtime.limits,
            runtime.overrides,
            tools_run_by,
            runtime.refuse,
        )

    async def _wake(self, execution: LiveExecution, launch: Launch, run: RunRow) -> Supervisor:
        """Go on with a run that has stayed in memory."""
        try:
            if self._claimed:
                await self._mark_running(run)
        except BaseException:
            execution.close()
            raise
        if launch.slot and self._slot:
            launch.slot.stand_in_for(self._slot, asyncio.current_task())
        execution.wake(self._lease, run)
        launch.child_runs.attend_again()
        return await self._supervise(execution, launch, cancelling=False)

    async def _supervise(
        self, execution: LiveExecution, launch: Launch, cancelling: bool
    ) -> Supervisor:
        runtime, lease, task = self._runtime, self._lease, asyncio.current_task()
        assert task
        observers = execution.state.environment.observers
        observers[:] = runtime.observers
        supervisor = Supervisor(execution, cancelling=cancelling, attended=not self._claimed)
        runtime.heartbeat.hold(lease, supervisor.observe)
        runtime.supervisors[task] = supervisor
        runtime.executions[execution.state.execution_id] = task
        if runtime.closing or task in runtime.leaving:
            execution.halted = True
            supervisor.hand_back(0)
        try:
            with runtime.broadcasts.open(lease, execution, observers):
                await supervisor.supervise()
        except OncewardError:
            if supervisor.run.status != "failed":  # If it is, the watchdog took the lease away.
                raise
        finally:
            del runtime.executions[execution.state.execution_id]
            if supervisor.is_warm:
                runtime.warm.keep(execution, launch)
        return supervisor

    async def _recall(self, run: RunRow) -> Known:
        runtime = self._runtime
        read = partial(snapshot_of, runtime.store, self._lease.scope, run.line)
        snapshot = await patiently(read, runtime.timing.append_timeout)
        return await snapshot.known_to(run)

    async def _take_over(self, run: RunRow) -> Known | None:
        """Mark a claimed run as running. Returns None if it was failed or put off instead."""
        runtime, known = self._runtime, None
        if run.status == "running":  # Its last owner died.
            run.stalls, run.deaths = run.stalls + 1, run.deaths + 1
        if run.status == "running" or self._admits(run):
            known = await self._recall(run)
            run.usage = known.index.paid.get(run.id, Usage())
        if failure := conviction(run):
            await runtime.end(self._lease, run, "failed", failure)
        elif not known or not self._admits(run):
            pause = min(SUSPECT_PAUSE, runtime.timing.lease)
            await runtime.put_off(self._lease, run, pause, why_kept_apart(run))
        else:
            if is_suspect(run):
                runtime.suspect = asyncio.current_task()
            await self._mark_running(run)
            return known
        return None

    async def _mark_running(self, run: RunRow) -> None:
        lease = self._lease
        run.status, run.epoch, run.waiting, run.wakes_at = "running", lease.epoch, "", None
        run.error = run.ended_at = None
        await self._runtime.commit(lease.scope, *run.put(), fence=lease)
        run.rev += 1

    def _admits(self, run: RunRow) -> bool:
        runtime = self._runtime
        if runtime.suspect is None or not is_suspect(run):
            return True
        rival = runtime.supervisors.get(runtime.suspect)
        return rival is not None and not is_suspect(rival.run)
