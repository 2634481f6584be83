"""How a worker empties itself before it runs a step that may kill it.

A run is suspected once two owners in a row have died during the same calls. Its model requests go
ahead, since they run no code of the user's. Its steps and tools wait while the worker claims
nothing and queues its other runs again, each when it is between two calls. So no call is dropped,
and the next death harms only the suspects.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Collection
from functools import partial

from onceward.engine.presence import FLEET
from onceward.engine.runtime import Runtime
from onceward.engine.suspects import ISOLATED_STALLS
from onceward.errors import OncewardError
from onceward.execution.live import LiveExecution
from onceward.execution.supervisor import Supervisor
from onceward.journal.leases import is_available, lease_of, new_holder
from onceward.journal.runs import RunRow
from onceward.stores.protocol import Acquire, Forget, Lease

TURN = "isolation"
"""The name of a lease. Only its holder empties itself, so the rest of the fleet goes on serving."""
EMPTYING_LEASES, ALONE_LEASES = 1 / 3, 1 / 6
"""At most how long the suspects wait for the others to leave, and then have the worker."""
POLL_SECONDS = 0.02


class Isolation:
    def __init__(
        self, runtime: Runtime, runs: Collection[asyncio.Task[RunRow]], on_end: Callable[[], None]
    ) -> None:
        """`runs` are the worker's, at any moment."""
        self._runtime, self._runs, self._on_end = runtime, runs, on_end
        self._suspects: set[LiveExecution] = set()
        self._emptied = asyncio.Event()
        self.task: asyncio.Task[None] | None = None
        """Set for as long as the worker must claim nothing."""

    async def before_step(self, suspect: LiveExecution) -> None:
        if _is_suspected(suspect):
            if self.task is None:
                self._emptied.clear()
                self.task = asyncio.Task(self._isolate(), context=contextvars.Context())
            self._suspects.add(suspect)
            await self._emptied.wait()
        suspect.state.before_step = None

    async def _isolate(self) -> None:
        runtime = self._runtime
        try:
            with contextlib.suppress(OncewardError):  # A rival has the turn, or the store is away.
                if turn := await self._take_turn():
                    await self._wait(EMPTYING_LEASES, until=self._send_others_away)
                    self._emptied.set()
                    await self._wait(ALONE_LEASES, until=lambda: False)
                    await runtime.commit(FLEET, Forget(), fence=turn)
        finally:
            self._emptied.set()
            self._suspects.clear()
            self.task = None
            self._on_end()

    async def _take_turn(self) -> Lease | None:
        runtime, holder = self._runtime, new_holder()
        seen = await lease_of(runtime.store, FLEET, TURN) or Lease(FLEET, TURN, "")
        if not is_available(seen):
            return None
        # It is not renewed, so it expires before the lease of a suspect that kills this worker.
        ttl = (EMPTYING_LEASES + ALONE_LEASES) * runtime.timing.lease
        await runtime.commit(FLEET, Acquire(TURN, "", seen.epoch, holder, "", ttl, steal=True))
        return Lease(FLEET, TURN, "", seen.epoch + 1, holder)

    async def _wait(self, leases: float, until: Callable[[], bool]) -> None:
        """Wait at most that part of a lease, and only while some suspect is not cleared."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + leases * self._runtime.timing.lease
        while loop.time() < deadline and any(map(_is_suspected, self._suspects)):
            if until():
                return
            await asyncio.sleep(POLL_SECONDS)

    def _send_others_away(self) -> bool:
        """Returns whether only the suspects are left."""
        supervisors = map(self._runtime.supervisors.get, self._runs)
        others = [x for x in supervisors if x is None or x.execution not in self._suspects]
        for other in filter(None, others):
            other.execution.between_calls = partial(self._send_away, other)
            if other.execution.quiet:
                self._send_away(other)
        return not others

    def _send_away(self, other: Supervisor) -> None:
        # Leaving clears a run's counts, so a suspect that has not come to a step has to stay.
        if self.task and not _is_suspected(other.execution):
            other.hand_back(0)


def _is_suspected(execution: LiveExecution) -> bool:
    return execution.run.stalls >= ISOLATED_STALLS and not (execution.recovered or execution.closed)
