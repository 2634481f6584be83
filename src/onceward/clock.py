"""Injectable time."""

from __future__ import annotations

import asyncio
import time


class Clock:
    """The wall clock. Tests substitute `onceward.testing.FakeClock`."""

    def now(self) -> float:
        """Seconds since the Unix epoch."""
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
