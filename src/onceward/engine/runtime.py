"""What one engine shares among its scopes: the store, the models and the runs it is executing."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from onceward.agents.named.repeats import tools_run_by
from onceward.agents.resources import Resources
from onceward.agents.roster import Retention
from onceward.agents.services import SERVICES, Models, Services
from onceward.agents.waiting import ChildRuns
from onceward.calls.timers import set_timer
from onceward.clock import Clock
from onceward.durable.patches import watch_clients
from onceward.engine.broadcasts import Broadcasts
from onceward.engine.feeds import Feeds
from onceward.engine.programs import Programs
from onceward.engine.reading import Readers
from onceward.engine.restarts import start_afresh
from onceward.engine.slots import SLOT, slot_on
from onceward.engine.snapshots import Known, snapshot_of
from onceward.engine.suspects import (
    ISOLATED_STALLS,
    LOOPED,
    Loopers,
    conviction,
    is_suspect,
    why_kept_apart,
)
from onceward.engine.versions import note_version, version_of
from onceward.engine.warm import Launch, WarmRuns
from onceward.errors import OncewardError
from onceward.execution.dependencies import Provider
from onceward.execution.limits import SharedLimits
from onceward.execution.live import LiveExecution
from onceward.execution.restarts import Restart, output_or_restart
from onceward.execution.state import Environment, Observer, RunState, Timing
from onceward.execution.supervisor import RELEASE_SECONDS, Supervisor
from onceward.execution.threads import Threads
from onceward.journal.endings import Ending, Endings
from onceward.journal.leases import Heartbeat, new_holder
from onceward.journal.notices import Notices
from onceward.journal.runs import RunRow
from onceward.journal.writer import commit, is_outage, patiently
from onceward.jsontext import dumps, loads
from onceward.models.catalog import Catalog
from onceward.models.config import Config
from onceward.models.protocol import Model
from onceward.records import Failure, Status, Usage
from onceward.replay.calls import here
from onceward.replay.replayer import Workload
from onceward.stores.protocol import (
    Batch,
    Lease,
    LeaseLost,
    Release,
    Store,
    Tidyable,
    Write,
)
from onceward.values.stored_errors import failure_of
from onceward.workflows.programs import Program

log = logging.getLogger("onceward")
SUSPECT_PAUSE = 1.0
CLOSING_GRACE = 3.0


class Runtime:
    def __init__(
        self,
        store: Store,
        config: Config,
        model: str | Model | None,
        clock: Clock,
        timing: Timing,
        retention: Retention,
    ) -> None:
        self.store, self.config, self.model = store, config, model
        self.clock, self.timing, self.retention = clock, timing, retention
        self.limits = SharedLimits(store, clock)
        self.catalog = Catalog(config, clock, self.limits.pacer)
        self.programs, self.threads, self.warm = Programs(), Threads(), WarmRuns()
        self.overrides: dict[Provider, Provider] = {}
        self.observers: list[Observer] = []
        self.readers, self.broadcasts = Readers(store), Broadcasts(store)
        self.feeds = Feeds(store, self.readers, self.broadcasts)
        self.tasks: dict[asyncio.Task[RunRow], Lease] = {}
        """The runs that this process is executing."""
        self.workers: dict[asyncio.Task[None], asyncio.Event] = {}
        """Each worker's task, and the event that stops it."""
        self.claimants: set[str] = set()
        """For each worker, what the holders of its claims start with."""
        self.loopers = Loopers()
        self.grace_ends = 0.0
        """When, on the loop's clock, the grace of the last worker to stop ends."""
        self.endings: list[Ending] = []
        """Hooks that add writes to the commit that ends a run."""
        self.signal_turns = WeakValueDictionary[tuple[str, str], asyncio.Lock]()
        """By scope and line. Senders here take turns, which keeps their order."""
        self.notices, self.resources = Notices(), Resources()
        self.child_runs: Callable[[str], ChildRuns] = lambda scope: ChildRuns()
        """Given a scope, the object through which a run there executes the lines it starts."""
        self.refuse: Callable[[Lease, RunRow, Failure], Awaitable[None]]
        """Leaves a run that has diverged here to other code. The engine sets it."""
        self.leave_cleanup: Callable[[Lease, RunRow, str], Awaitable[bool]]
        """Leaves a stopped run to a worker of its own version, if one lives. The engine sets it."""
        self.fork_models: dict[str, Model] = {}
        """By line, the model objects that forks were given."""
        self.is_open = False
        self.closing = False
        self.supervisors: dict[asyncio.Task[Any], Supervisor] = {}
        self._leaving: set[asyncio.Task[Any]] = set()
        self._suspect: asyncio.Task[Any] | None = None

    async def open(self) -> None:
        if not self.is_open:
            await self.store.open()
            # The name has the process id in it, and the process may have forked since `__init__`.
            self.holder = new_holder()
            self.heartbeat = self.limits.heartbeat = Heartbeat(self.store, self.timing.lease)
            self.is_open, self.closing = True, False

    async def close(self) -> None:
        if not self.is_open or self.closing:
            return
        self.closing = True
        try:
            self.stop_workers()
            left = self.grace_ends - asyncio.get_running_loop().time()
            await self.hand_back(max(CLOSING_GRACE, left))
            if self.workers:
                await asyncio.wait(self.workers)
            await self.warm.close()
        finally:
            self.is_open = False
            self.threads.close()
            self.broadcasts.close()
            async with contextlib.AsyncExitStack() as stack:
                for close in (self.store.close, self.resources.aclose, self.catalog.aclose):
                    stack.push_async_callback(close)
                stack.push_async_callback(self.heartbeat.close)
                await self.limits.close()

    def stop_workers(self) -> None:
        for stopping in self.workers.values():
            stopping.set()

    async def hand_back(
        self, grace: float, only: Iterable[asyncio.Task[RunRow]] | None = None
    ) -> None:
        """Queue the runs in hand for another worker. Only `once` effects get `grace` to finish."""
        tasks = [task for task in (self.tasks if only is None else only) if task in self.tasks]
        self._leaving.update(tasks)
        for supervisor in filter(None, map(self.supervisors.get, tasks)):
            supervisor.hand_back(grace)
        if tasks:
            _, late = await asyncio.wait(tasks, timeout=grace + 1)
            for task in late:
                task.cancel()
            if late:
                await asyncio.wait(late, timeout=1)

    def halt(self, task: asyncio.Task[RunRow]) -> bool:
        """Stop a run's body where it stands and queue the run again, unless it has calls.

        Another thread may call this while the loop is blocked.
        """
        if supervisor := self.supervisors.get(task):
            if supervisor.is_warm or supervisor.execution.has_calls:
                return False
            supervisor.execution.halted = True
            task.get_loop().call_soon_threadsafe(supervisor.hand_back, 0)
        self._leaving.add(task)
        return True

    def model_name(self) -> str:
        """The default model, as a run's record keeps it."""
        model = self.model or self.config.model or ""
        return model if isinstance(model, str) else model.id

    def workload(self, program: Program[Any], run: RunRow, child_runs: ChildRuns) -> Workload:
        """The body of `run`, with everything that its calls need from this engine."""
        models = Models(self.catalog, self._model_of(run))
        # Its own copy, since a workflow may change its arguments in place.
        arguments, slot = loads(dumps(run.arguments)), slot_on(self)
        waits = WAITS_FOR_BATCHES.get()
        watch_clients()

        async def body() -> Any:
            execution = here().execution
            services = Services(execution, models, child_runs, self.retention, self.resources)
            services.waits_for_batches = waits
            SERVICES.set(services)
            RUNTIME.set(self)
            SLOT.set(slot)
            output = await output_or_restart(program.execute(arguments))
            if isinstance(output, Restart) and run.fork:
                return output._replace(sessions=services.sessions.forked.to_carry())
            return output

        return Workload(body, program, set_timer, version_of(program))

    def _model_of(self, run: RunRow) -> str | Model:
        """A model object in hand comes before the run's own model, except in a fork."""
        given = self.fork_models.get(run.line, self.model)
        if given is None or isinstance(given, str) or (run.fork and given.id != run.model):
            return run.model or self.model_name()
        return given

    async def commit(self, scope: str, *writes: Write, fence: Lease | None = None) -> None:
        batch = fence.batch(writes) if fence else Batch(scope, writes)
        await commit(self.store, batch, self.timing.append_timeout)

    async def tidy(self) -> None:
        """After a person has deleted something."""
        if isinstance(self.store, Tidyable):
            await self.store.tidy()

    def launch(
        self,
        lease: Lease,
        run: RunRow,
        program: Program[Any],
        *,
        claimed: bool = False,
        known: Known | None = None,
    ) -> asyncio.Task[RunRow]:
        """Execute a run whose lease was just granted. It goes on if nobody awaits the task.

        With `claimed`, the run came from the queue, and its row does not say "running" yet.
        `known` saves reading the journal. It must have been read with the lease or after it.
        """
        self.heartbeat.hold(lease)
        task = asyncio.create_task(self._execute(lease, run, program, claimed, known))
        self.tasks[task] = lease
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[RunRow]) -> None:
        lease = self.tasks.pop(task)
        self.heartbeat.drop(lease)
        self.supervisors.pop(task, None)
        self._leaving.discard(task)
        if self._suspect is task:
            self._suspect = None
        if not task.cancelled() and (error := task.exception()):
            log.info("Line %s stopped here: %s", lease.line, error)

    async def _execute(
        self,
        lease: Lease,
        run: RunRow,
        program: Program[Any],
        claimed: bool,
        known: Known | None,
    ) -> RunRow:
        if claimed and slot_on(self) and (pause := self.loopers.pause(lease.scope, run.workflow)):
            await self.put_off(lease, run, pause, LOOPED)
            return run
        if known:  # It may hold decisions that came with the grant, and that nothing else tells of.
            self.warm.drop(lease.scope, lease.line)
        done: Supervisor | RunRow
        if warm := self.warm.take(lease, run, program, self._launch_of(lease, program)):
            done = await self._wake(*warm, lease, run, claimed)
        else:
            done = await self._execute_once(lease, run, program, claimed, known)
        del known, warm  # Its index may be large, and a run that restarts may never end.
        while isinstance(done, Supervisor) and done.restart:
            done = await self._execute_once(lease, done.run, program, claimed, None, done)
        return done.run if isinstance(done, Supervisor) else done

    def _launch_of(self, lease: Lease, program: Program[Any]) -> Launch:
        child_runs = self.child_runs(lease.scope)
        return Launch(program.definition, slot_on(self), WAITS_FOR_BATCHES.get(), child_runs)

    async def _execute_once(
        self,
        lease: Lease,
        run: RunRow,
        program: Program[Any],
        claimed: bool,
        known: Known | None,
        last: Supervisor | None = None,
    ) -> Supervisor | RunRow:
        """One pass of the body. `last` supervised the pass before, which asked to restart."""
        try:
            if last and last.restart:
                spare, timeout = last.execution.signals.spare(), self.timing.append_timeout
                now = self.clock.now()
                run = await start_afresh(self.store, lease, run, last.restart, spare, now, timeout)
                if claimed and (slot := slot_on(self)) and slot.pool.finish_only:
                    # Any code can follow an empty journal, so the newer workers take it from here.
                    await self.put_off(lease, run, 0.0, "")
                    return run
                known = await self._recall(lease.scope, run)
            elif claimed:
                if not (known := await self._take_over(lease, run)):
                    return run
            elif known is None:
                known = await self._recall(lease.scope, run)
            launch = self._launch_of(lease, program)
            workload = self.workload(program, run, launch.child_runs)
            stopping = known.cancelling or run.is_overdue(self.clock.now())
            is_foreign = run.version not in ("", workload.version)
            if stopping and is_foreign and await self.leave_cleanup(lease, run, workload.version):
                return run
        except Exception as error:
            with contextlib.suppress(OncewardError, TimeoutError):
                async with asyncio.timeout(RELEASE_SECONDS):
                    if failure_of(error).code == "workflow.journal_incompatible":
                        # During a deploy, a newer worker may be there to read it.
                        await self.put_off(lease, run, self.timing.lease, why_not_taken(error))
                    elif not isinstance(error, LeaseLost) and not is_outage(error):
                        await self.end(lease, run, "failed", failure_of(error))
            raise
        if not known.index.last and not known.gates.known:
            note_version(run, program)
        environment = Environment(
            self.store,
            self.clock,
            self.timing,
            Endings(self.endings, self.notices),
            [],
            self.threads,
            self.limits,
            self.overrides,
            tools_run_by,
            self.refuse,
        )
        state = RunState(environment, lease, run, known.index, known.gates)
        execution = LiveExecution(state, workload)
        execution.can_stay_warm &= self.warm.limit > 0
        if launch.slot and run.stalls >= ISOLATED_STALLS:
            state.before_step = partial(launch.slot.pool.isolate, execution)
        return await self._supervise(execution, launch, known.cancelling, claimed)

    async def _wake(
        self, execution: LiveExecution, launch: Launch, lease: Lease, run: RunRow, claimed: bool
    ) -> Supervisor:
        """Go on with a run that has stayed in memory."""
        try:
            if claimed:
                await self._mark_running(lease, run)
        except BaseException:
            execution.close()
            raise
        if launch.slot and (slot := slot_on(self)):
            launch.slot.stand_in_for(slot, asyncio.current_task())
        execution.wake(lease, run)
        launch.child_runs.attend_again()
        return await self._supervise(execution, launch, False, claimed)

    async def _supervise(
        self, execution: LiveExecution, launch: Launch, cancelling: bool, claimed: bool
    ) -> Supervisor:
        task, lease = asyncio.current_task(), execution.state.lease
        assert task
        observers = execution.state.environment.observers
        observers[:] = self.observers
        supervisor = Supervisor(execution, cancelling=cancelling, attended=not claimed)
        self.heartbeat.hold(lease, supervisor.observe)
        self.supervisors[task] = supervisor
        if self.closing or task in self._leaving:
            execution.halted = True
            supervisor.hand_back(0)
        try:
            with self.broadcasts.open(lease, execution, observers):
                await supervisor.supervise()
        except OncewardError:
            if supervisor.run.status != "failed":  # If it is, the watchdog took the lease away.
                raise
        finally:
            if supervisor.is_warm:
                self.warm.keep(execution, launch)
        return supervisor

    async def _recall(self, scope: str, run: RunRow) -> Known:
        read = partial(snapshot_of, self.store, scope, run.line)
        return await (await patiently(read, self.timing.append_timeout)).known_to(run)

    async def _take_over(self, lease: Lease, run: RunRow) -> Known | None:
        """Mark a claimed run as running. Returns None if it was failed or put off instead."""
        known = None
        if run.status == "running":  # Its last owner died.
            run.stalls, run.deaths = run.stalls + 1, run.deaths + 1
        if run.status == "running" or self._admits(run):
            known = await self._recall(lease.scope, run)
            run.usage = known.index.paid.get(run.id, Usage())
        if failure := conviction(run):
            await self.end(lease, run, "failed", failure)
        elif not known or not self._admits(run):
            pause = min(SUSPECT_PAUSE, self.timing.lease)
            await self.put_off(lease, run, pause, why_kept_apart(run))
        else:
            if is_suspect(run):
                self._suspect = asyncio.current_task()
            await self._mark_running(lease, run)
            return known
        return None

    async def _mark_running(self, lease: Lease, run: RunRow) -> None:
        run.status, run.epoch, run.waiting, run.wakes_at = "running", lease.epoch, "", None
        run.error = run.ended_at = None
        await self.commit(lease.scope, *run.put(), fence=lease)
        run.rev += 1

    def _admits(self, run: RunRow) -> bool:
        if self._suspect is None or not is_suspect(run):
            return True
        rival = self.supervisors.get(self._suspect)
        return rival is not None and not is_suspect(rival.run)

    async def put_off(self, lease: Lease, run: RunRow, seconds: float, why: str) -> None:
        """Free the lease of a run that this process cannot execute now, and say why."""
        run.status, run.waiting, run.epoch = "queued", why, lease.epoch
        run.error = run.ended_at = None
        await self.commit(lease.scope, *run.put(), Release(seconds), fence=lease)
        run.rev += 1

    async def end(self, lease: Lease, run: RunRow, status: Status, error: Failure) -> None:
        """End a run without executing it, and free its lease."""
        self.warm.drop(lease.scope, lease.line)
        run.status, run.error, run.ended_at = status, error, self.clock.now()
        run.waiting, run.wakes_at, run.epoch = "", None, lease.epoch
        endings = Endings(self.endings, self.notices)
        await endings.commit(self.store, lease, run, self.timing.append_timeout)


def why_not_taken(error: Exception) -> str:
    """The `waiting` of a run that a worker claimed, and then left because of `error`."""
    return f"a worker could not take it: {failure_of(error).message}"


WAITS_FOR_BATCHES = contextvars.ContextVar("onceward.waits_for_batches", default=False)
"""Set by a caller who launches a run, and wants it not to park for its batches."""
RUNTIME: contextvars.ContextVar[Runtime] = contextvars.ContextVar("onceward.runtime")
"""In a workflow's body and its live calls: the runtime that executes the run."""
