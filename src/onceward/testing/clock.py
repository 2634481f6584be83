"""Time that moves only when a test says so."""

from __future__ import annotations

import asyncio

from onceward.clock import Clock


class FakeClock(Clock):
    """Give it to `Engine(clock=)`, and to `MemoryStore(clock)` for leases and due timers."""

    def __init__(self, start: float = 1_800_000_000.0) -> None:
        self._now = start
        self._sleepers: dict[asyncio.Future[None], float] = {}

    def now(self) -> float:
        return self._now

    async def sleep(self, seconds: float) -> None:
        if seconds <= 0:
            return await asyncio.sleep(0)
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._sleepers[future] = self._now + seconds
        try:
            await future
        finally:
            del self._sleepers[future]

    def advance(self, seconds: float) -> None:
        """Move time on, and wake the sleepers that are due, earliest first."""
        self._now += seconds
        for future, due in sorted(self._sleepers.items(), key=lambda sleeper: sleeper[1]):
            if due <= self._now and not future.done():
                future.set_result(None)
