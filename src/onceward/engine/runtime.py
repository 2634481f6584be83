"""What one engine shares among its scopes: the store, the models and the runs it is executing."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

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
from onceward.engine.slots import SLOT, slot_on
from onceward.engine.suspects import (
    Loopers,
)
from onceward.engine.versions import version_of
from onceward.engine.warm import WarmRuns
from onceward.execution.dependencies import Provider
from onceward.execution.limits import SharedLimits
from onceward.execution.restarts import Restart, Restarting, restart_in
from onceward.execution.state import Observer, Timing
from onceward.execution.supervisor import Supervisor
from onceward.execution.threads import Threads
from onceward.journal.endings import Ending, Endings
from onceward.journal.leases import Heartbeat, new_holder
from onceward.journal.notices import Notices
from onceward.journal.runs import RunRow
from onceward.journal.writer import commit
from onceward.jsontext import dumps, loads
from onceward.models.catalog import Catalog
from onceward.models.config import Config
from onceward.models.protocol import Model
from onceward.records import Failure, Status
from onceward.replay.calls import here
from onceward.replay.replayer import Workload
from onceward.stores.protocol import (
    Batch,
    Lease,
    Release,
    Store,
    Tidyable,
    Write,
)
from onceward.values.stored_errors import failure_of
from onceward.workflows.programs import Program

log = logging.getLogger("onceward")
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
        self.executions: dict[str, asyncio.Task[Any]] = {}
        """The same tasks, by the ids of their executions."""
        self.leaving: set[asyncio.Task[Any]] = set()
        """The runs that are to be handed back."""
        self.suspect: asyncio.Task[Any] | None = None
        """The one run here that has kept killing its workers."""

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
        self.leaving.update(tasks)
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
        self.leaving.add(task)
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
            providing = SERVICES.set(services)
            RUNTIME.set(self)
            SLOT.set(slot)
            try:
                output = await program.execute(arguments)
            except* Restarting as group:
                output = restart_in(group)
            SERVICES.reset(providing)  # Otherwise the run would be a cycle, and be freed late.
            if isinstance(output, Restart) and run.fork:
                return output._replace(sessions=services.sessions.forked.to_carry())
            return output

        code = program.fingerprint()
        return Workload(body, program, code, set_timer, version_of(program, code))

    def _model_of(self, run: RunRow) -> str | Model:
        """A model object in hand comes before the run's own model, except in a fork."""
        given = self.fork_models.get(run.line, self.model)
        if given is None or isinstance(given, str) or (run.fork and given.id != run.model):
            return run.model or self.model_name()
        return given

    async def commit(self, scope: str, *writes: Write, fence: Lease | None = None) -> None:
        batch = fence.batch(writes) if fence else Batch(scope, writes)
        await commit(self.store, batch, self.timing.append_timeout)
        self.heartbeat.committed(batch)

    async def tidy(self) -> None:
        """After a person has deleted something."""
        if isinstance(self.store, Tidyable):
            await self.store.tidy()

    def hold(self, task: asyncio.Task[RunRow], lease: Lease) -> None:
        """Keep `lease` for as long as `task` executes its run."""
        self.heartbeat.hold(lease)
        self.tasks[task] = lease
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[RunRow]) -> None:
        lease = self.tasks.pop(task)
        self.heartbeat.drop(lease)
        self.supervisors.pop(task, None)
        self.leaving.discard(task)
        if self.suspect is task:
            self.suspect = None
        if not task.cancelled() and (error := task.exception()):
            log.info("Line %s stopped here: %s", lease.line, error)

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
