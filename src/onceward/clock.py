"""Injectable time."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator


class Clock:
    """The wall clock. Tests substitute `onceward.testing.FakeClock`."""

    def now(self) -> float:
        """Seconds since the Unix epoch."""
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


def growing_pauses(first: float, longest: float) -> Iterator[float]:
    """Seconds between looks at something that is often ready soon."""
    pause = first
    while True:
        yield pause
        pause = min(pause * 1.5, longest)
