"""Waking a run's resting calls in the order that they are due."""

from __future__ import annotations

import asyncio
import itertools
from contextvars import Context
from heapq import heapify, heappop, heappush
from typing import Any

from onceward.clock import Clock


class Alarms:
    """After an outage many are overdue at once, and the one that was due first must still win."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._due: list[tuple[float, int, asyncio.Future[Any]]] = []
        self._order = itertools.count()
        self._prune_at = 64
        self._first: asyncio.Future[Any] | None = None
        """The alarm that `_ringer` sleeps for. The others cost nothing until their turn."""
        self._ringer: asyncio.Task[None] | None = None
        self._paused = False

    def set(self, until: float, woken: asyncio.Future[Any]) -> None:
        """Resolve `woken` at `until`. Call `clear` once `woken` is done."""
        if len(self._due) >= self._prune_at:
            self._due = [alarm for alarm in self._due if not alarm[2].done()]
            heapify(self._due)
            self._prune_at = 2 * len(self._due) + 64
        heappush(self._due, (until, next(self._order), woken))
        self._aim()

    def clear(self, woken: asyncio.Future[Any]) -> None:
        if woken is self._first:
            self._aim()

    def pause(self) -> None:
        self._paused = True
        self._aim()

    def resume(self) -> None:
        self._paused = False
        self._aim()

    def next(self) -> float | None:
        while self._due and self._due[0][2].done():
            heappop(self._due)
        return self._due[0][0] if self._due else None

    def _aim(self) -> None:
        until = None if self._paused else self.next()
        first = None if until is None else self._due[0][2]
        if first is not self._first:
            if self._ringer:
                self._ringer.cancel()
            self._first, self._ringer = first, None
            if until is not None:
                # Not in a call's context, which a cancelled timer would keep alive with its run.
                self._ringer = asyncio.create_task(self._ring(until), context=Context())

    async def _ring(self, until: float) -> None:
        await self._clock.sleep(max(until - self._clock.now(), 0))
        until = max(until, self._clock.now())
        while (due := self.next()) is not None and due <= until:
            heappop(self._due)[2].set_result(None)
