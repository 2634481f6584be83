"""What one process shares among its scopes: the store, the models and the runs it is executing."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
from typing import Any

from onceward.agents.runtime import Runtime
from onceward.clock import Clock
from onceward.errors import OncewardError
from onceward.journal.execution import Execution
from onceward.journal.gates import GATE, Gates
from onceward.journal.keys import digest
from onceward.journal.leases import Keeper, new_holder
from onceward.journal.ledger import Ledger
from onceward.journal.live import LIVE
from onceward.journal.owner import Observer, Owner, Timing
from onceward.journal.runs import CANCEL, RunRow
from onceward.journal.supervisor import RELEASE_SECONDS, Supervisor
from onceward.journal.thrown import failure_of
from onceward.journal.writer import commit, patiently
from onceward.jsontext import dumps, loads
from onceward.models.catalog import Catalog
from onceward.models.config import Config
from onceward.models.protocol import Model
from onceward.records import Failure, Status, Usage
from onceward.stores.protocol import (
    Batch,
    Conflict,
    Lease,
    LeaseLost,
    Query,
    Release,
    Remove,
    Store,
    Write,
)
from onceward.workflows.programs import Program

log = logging.getLogger("onceward")
MAX_STALLS = 5
CLOSING_GRACE = 3.0


class Host:
    def __init__(
        self, store: Store, config: Config, model: str | Model | None, clock: Clock, timing: Timing
    ) -> None:
        self.store, self.config, self.model = store, config, model
        self.clock, self.timing = clock, timing
        self.catalog = Catalog(config, clock)
        self.holder = new_holder()
        self.observers: list[Observer] = []
        self.tasks: dict[asyncio.Task[RunRow], Lease] = {}
        """The runs that this process is executing."""
        self.is_open = False
        self.closing = False
        self._supervisors: set[Supervisor] = set()

    async def open(self) -> None:
        if not self.is_open:
            await self.store.open()
            self.keeper = Keeper(self.store, self.timing.lease)
            self.is_open, self.closing = True, False

    async def close(self) -> None:
        if not self.is_open or self.closing:
            return
        self.closing = True
        try:
            await self.hand_back(CLOSING_GRACE)
        finally:
            self.is_open = False
            await self.keeper.close()
            await self.catalog.aclose()
            await self.store.close()

    async def hand_back(self, grace: float) -> None:
        """Queue the runs in hand for another worker. Only `once` effects get `grace` to finish."""
        for supervisor in self._supervisors:
            supervisor.hand_back(grace)
        if tasks := list(self.tasks):
            _, late = await asyncio.wait(tasks, timeout=grace + 1)
            for task in late:
                task.cancel()
            if late:
                await asyncio.wait(late, timeout=1)

    def model_word(self) -> str:
        """The default model, as a run's record keeps it."""
        model = self.model or self.config.model or ""
        return model if isinstance(model, str) else model.id

    def equip(self, execution: Execution) -> None:
        """Give a run its default model: a model object in hand, or else the one it recorded."""
        word = execution.run.model or self.model_word()
        given = self.model is not None and not isinstance(self.model, str)
        execution.memo[Runtime] = Runtime(self.catalog, self.model if given else word)

    async def commit(self, scope: str, *writes: Write, fence: Lease | None = None) -> None:
        batch = Batch(scope, writes, (fence.line, fence.epoch) if fence else None)
        await commit(self.store, batch, self.timing.append_timeout)

    def launch(
        self, lease: Lease, run: RunRow, program: Program[Any], *, fresh: bool = False
    ) -> asyncio.Task[RunRow]:
        """Execute a run whose lease was just granted. It goes on if nobody awaits the task."""
        context = contextvars.copy_context()
        context.run(LIVE.set, None)
        task = asyncio.create_task(self._execute(lease, run, program, fresh), context=context)
        self.tasks[task] = lease
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[RunRow]) -> None:
        lease = self.tasks.pop(task)
        self.keeper.drop(lease)
        if not task.cancelled() and (error := task.exception()):
            log.info("Run %s stopped here: %s", lease.run, error)

    async def _execute(
        self, lease: Lease, run: RunRow, program: Program[Any], fresh: bool
    ) -> RunRow:
        self.keeper.hold(lease, lambda _: None)
        try:
            ledger = Ledger([], run) if fresh else await self.read_ledger(lease.scope, run)
            if run.epoch != lease.epoch and not await self._take_over(lease, run, ledger):
                return run
            version = version_of(program, run)
            # Its own copy, since a workflow may change its arguments in place.
            arguments: Any = loads(dumps(run.arguments))
        except LeaseLost:
            raise
        except Exception as error:
            with contextlib.suppress(OncewardError):
                async with asyncio.timeout(RELEASE_SECONDS):
                    await self.end(lease, run, "failed", failure_of(error))
            raise
        owner = Owner(
            self.store,
            lease,
            run,
            ledger,
            Gates(),
            self.clock,
            version,
            self.timing,
            self.observers,
        )
        self.equip(owner)
        supervisor = Supervisor(owner, lease, fresh)
        self.keeper.hold(lease, supervisor.observe)
        self._supervisors.add(supervisor)
        if self.closing:
            supervisor.hand_back(0)
        try:
            await supervisor.supervise(lambda: program.execute(arguments))
        finally:
            self._supervisors.discard(supervisor)
        return supervisor.run

    async def read_ledger(self, scope: str, run: RunRow) -> Ledger:
        timeout = self.timing.append_timeout
        return Ledger(await patiently(lambda: self.store.load(scope, run.line), timeout), run)

    async def _take_over(self, lease: Lease, run: RunRow, ledger: Ledger) -> bool:
        """Mark a recovered run as running, unless it keeps killing its owners."""
        stalled = run.status == "running" and run.progress == len(ledger.records)
        run.progress, run.stalls = len(ledger.records), run.stalls + 1 if stalled else 0
        run.usage = ledger.paid.get(run.id, Usage())
        if run.stalls >= MAX_STALLS:
            failure = Failure(
                "workflow.too_many_attempts",
                f"{run.stalls} workers in a row died on this run with no progress. "
                "Find what kills them, then resume it.",
            )
            await self.end(lease, run, "failed", failure)
            return False
        run.status, run.epoch, run.waiting, run.wakes_at = "running", lease.epoch, "", None
        await self.commit(lease.scope, *run.put(), fence=lease)
        run.rev += 1
        return True

    async def end(self, lease: Lease, run: RunRow, status: Status, error: Failure) -> None:
        """End a run without executing it, and free its lease."""
        run.status, run.error, run.ended_at = status, error, self.clock.now()
        run.waiting, run.wakes_at, run.epoch = "", None, lease.epoch
        while True:
            gates = await self.open_gates(lease.scope, run.line)
            writes = [*map(gates.withdrawal, gates.open()), *run.put(), Remove(CANCEL, run.id)]
            with contextlib.suppress(Conflict):
                await self.commit(lease.scope, *writes, Release(), fence=lease)
                run.rev += 1
                return
            row = await self.store.get(lease.scope, "run", run.id)
            run.rev = row.rev if row else 0

    async def open_gates(self, scope: str, line: str) -> Gates:
        gates = Gates()
        for row in await self.store.find(scope, Query(GATE, parent=line, state="open")):
            gates.learn(row)
        return gates


def version_of(program: Program[Any], run: RunRow) -> str:
    return digest(program.code, run.arguments)[:12]
