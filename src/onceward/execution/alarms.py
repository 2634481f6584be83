"""Waking a run's resting calls in the order that they are due."""

from __future__ import annotations

import asyncio
import itertools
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
        self._ringers: dict[asyncio.Future[Any], asyncio.Task[None]] = {}

    def set(self, until: float, woken: asyncio.Future[Any]) -> None:
        """Resolve `woken` at `until`. Call `clear` once `woken` is done."""
        if len(self._due) >= self._prune_at:
            self._due = [alarm for alarm in self._due if not alarm[2].done()]
            heapify(self._due)
            self._prune_at = 2 * len(self._due) + 64
        heappush(self._due, (until, next(self._order), woken))
        self._ringers[woken] = asyncio.create_task(self._ring(until))

    def clear(self, woken: asyncio.Future[Any]) -> None:
        if ringer := self._ringers.pop(woken, None):
            ringer.cancel()

    def pause(self) -> None:
        for woken in list(self._ringers):
            self.clear(woken)

    def resume(self) -> None:
        for until, _, woken in sorted(self._due):
            if not woken.done() and woken not in self._ringers:
                self._ringers[woken] = asyncio.create_task(self._ring(until))

    def next(self) -> float | None:
        while self._due and self._due[0][2].done():
            heappop(self._due)
        return self._due[0][0] if self._due else None

    async def _ring(self, until: float) -> None:
        await self._clock.sleep(max(until - self._clock.now(), 0))
        while (due := self.next()) is not None and due <= until:
            heappop(self._due)[2].set_result(None)
