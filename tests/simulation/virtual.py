"""Time that passes only when everything waits."""

import asyncio
import logging
import selectors
import warnings
from concurrent.futures import Future
from random import Random
from unittest import mock

from onceward.clock import Clock

EPOCH = 1_800_000_000.0


class FastClock(Clock):
    """The running loop's time, `speed` times as fast."""

    def __init__(self, speed):
        self.speed, self._time = speed, asyncio.get_running_loop().time
        self._offset = EPOCH - self._time() * speed

    def now(self):
        return self._offset + self._time() * self.speed

    async def sleep(self, seconds):
        await asyncio.sleep(seconds / self.speed)

    def skip_to(self, time):
        self._offset += max(time - self.now(), 0)


class _Jumping(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "Every task waits, and no timer is set."
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jumping = _Jumping()
        super().__init__(self._jumping)

    def time(self):
        return self._jumping.now


def _run_inline(pool, function):
    """In place of a thread, whose timing no seed could fix."""
    future = Future()
    future.set_result(function())
    return future


def run_virtually(main, seed=0):
    """Run `main()` with seeded ids and no real time, so that it goes the same way every time."""
    with (
        mock.patch("os.urandom", Random(seed).randbytes),
        mock.patch("onceward.replay.replayer.SLICE_SECONDS", 60),
        mock.patch("onceward.replay.index.LOAD_SLICE_SECONDS", 60),
        # These are drawn once in a process, so they would shift the ids of its first seed.
        mock.patch("onceward.values.contents.new_id", lambda: f"{Random().random()}"),
        mock.patch("onceward.execution.threads._Pool.submit", _run_inline),
        mock.patch("onceward.execution.threads.PER_SCOPE", 1),
        mock.patch("onceward.engine.engine.Watchdog", lambda _: None),  # It goes by real time.
        asyncio.Runner(loop_factory=VirtualLoop) as runner,
    ):
        return runner.run(main())


def ignore_litter():
    """Generated programs drop coroutines and failed tasks, and Python says so each time."""
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    logging.disable(logging.ERROR)
