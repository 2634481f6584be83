"""How the agents and runs that a worker's run starts come under that worker's limits.

They wait in the queue like any run. But a parent that waits for its children may be holding the
worker's last slot, so each run also lends its own slot to one child at a time.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import NamedTuple

from onceward.execution.live import LiveExecution
from onceward.journal.runs import RunRow

SLOT: ContextVar[Slot | None] = ContextVar("onceward.slot", default=None)
"""The slot of the current run, if a worker is executing it."""


class Pool(NamedTuple):
    """What one worker's slots share."""

    runtime: object
    hold: Callable[[asyncio.Task[RunRow]], None]
    """Tells the worker of a run that it now has."""
    stopping: asyncio.Event
    filling: set[asyncio.Future[None]]
    """Launches under way. A stopping worker waits for them, so as to hand their runs back too."""
    finish_only: bool
    isolate: Callable[[LiveExecution], Awaitable[None]]
    """Awaited before the steps of a run that may kill the worker."""


class Slot:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._task: asyncio.Task[RunRow] | None = None
        self.loan = asyncio.Lock()

    @property
    def is_held(self) -> bool:
        return not (self.pool.stopping.is_set() or (self._task and self._task.done()))

    def stand_in_for(self, later: Slot, task: asyncio.Task[RunRow] | None) -> None:
        """A warm run keeps the slot that its body knows, although it was claimed for `later`."""
        self.pool, self._task = later.pool, task

    async def fill(
        self, launching: Awaitable[asyncio.Task[RunRow] | None]
    ) -> asyncio.Task[RunRow] | None:
        token, filled = SLOT.set(self), asyncio.Future[None]()
        self.pool.filling.add(filled)
        try:
            self._task = await launching
        finally:
            SLOT.reset(token)
            self.pool.filling.remove(filled)
            filled.set_result(None)
        if self._task:
            self.pool.hold(self._task)
        return self._task


def slot_on(runtime: object) -> Slot | None:
    """The current run's slot, if it is of this runtime. A step may open an engine of its own."""
    slot = SLOT.get()
    return slot if slot and slot.pool.runtime is runtime else None


async def beside(
    slot: Slot | None, launching: Awaitable[asyncio.Task[RunRow] | None]
) -> asyncio.Task[RunRow] | None:
    """Launch a run that counts toward the limits of the worker that has `slot`, if any does."""
    return await (Slot(slot.pool).fill(launching) if slot else launching)
