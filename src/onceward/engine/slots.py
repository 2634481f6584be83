"""How the agents and runs that a worker's run starts come under that worker's limits.

They wait in the queue like any run. But a run that waits for them may be holding the last slot, so
each run also lends its own to one of them at a time.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar

from onceward.journal.runs import RunRow

SLOT: ContextVar[Slot | None] = ContextVar("onceward.slot", default=None)
"""The slot of the run at hand, if a worker is executing it."""


class Slot:
    """`count` tells the worker of a run that it now has. Once `stopping`, it wants no more."""

    def __init__(
        self, count: Callable[[asyncio.Task[RunRow]], None], stopping: asyncio.Event
    ) -> None:
        self._count, self._stopping = count, stopping
        self._task: asyncio.Task[RunRow] | None = None
        self.loan = asyncio.Lock()

    @property
    def is_held(self) -> bool:
        return not (self._stopping.is_set() or (self._task and self._task.done()))

    async def fill(
        self, launching: Awaitable[asyncio.Task[RunRow] | None]
    ) -> asyncio.Task[RunRow] | None:
        token = SLOT.set(self)
        try:
            self._task = await launching
        finally:
            SLOT.reset(token)
        if self._task:
            self._count(self._task)
        return self._task


async def beside(
    slot: Slot | None, launching: Awaitable[asyncio.Task[RunRow] | None]
) -> asyncio.Task[RunRow] | None:
    """Launch a run that counts toward the limits of the worker that has `slot`, if any does."""
    return await (Slot(slot._count, slot._stopping).fill(launching) if slot else launching)
