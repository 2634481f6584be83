"""Waiting for another line: in memory while it moves, and parked while it does not."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Collection
from functools import cached_property

from onceward.clock import growing_pauses
from onceward.errors import OncewardError, clamp
from onceward.execution.context import CallContext
from onceward.journal.leases import PAUSE_PER_LINE, is_available, lease_of
from onceward.journal.runs import RunRow, newest_run
from onceward.records import ENDED
from onceward.stores.protocol import Lease, Store

FIRST_PAUSE, LONGEST_PAUSE = 0.02, 0.5
CLAIM_SECONDS = 1.5
"""How long a line that is due counts as moving, so that this process or a worker takes it."""


def _is_held(lease: Lease | None) -> bool:
    return lease is not None and not is_available(lease)


def is_due(lease: Lease | None) -> bool:
    return lease is not None and not lease.holder and lease.due_in is not None and lease.due_in <= 0


class Pollers:
    """The waiters for one thing. While a line holds it, only the first of them polls the store."""

    def __init__(self) -> None:
        self._turns: dict[object, asyncio.Future[None]] = {}

    def turn_of(self, waiter: object) -> asyncio.Future[None]:
        """Resolves once `waiter` is the first."""
        if waiter not in self._turns:
            self._turns[waiter] = asyncio.Future()
            self._tell_first()
        return self._turns[waiter]

    def remove(self, waiter: object) -> None:
        self._turns.pop(waiter, None)
        self._tell_first()

    def _tell_first(self) -> None:
        if (first := next(iter(self._turns.values()), None)) and not first.done():
            first.set_result(None)


class LineWaiter:
    """Waits for something that other lines hold in turn, and that they free with a `Wake`.

    Make one before reading the thing, call `watch` after each read that finds it taken, and close
    it at the end. The polling only finds out whether the holder has stopped moving.
    """

    def __init__(self, context: CallContext, pollers: Pollers) -> None:
        self._context, self._pollers = context, pollers
        self._signal, self._still = context.next_signal(), False
        self._pauses = growing_pauses(FIRST_PAUSE, LONGEST_PAUSE)
        self._line, self._claim_by = "", math.inf

    def close(self) -> None:
        self._pollers.remove(self)

    async def watch(self, line: str) -> None:
        context, lease = self._context, await self._context.read(lease_of, line)
        self._still, self._line = self._still and line == self._line, line
        now, held = asyncio.get_running_loop().time(), _is_held(lease)
        self._claim_by = min(self._claim_by, now + CLAIM_SECONDS) if is_due(lease) else math.inf
        moving = held or (is_due(lease) and now < self._claim_by)
        if not held:
            self._pollers.remove(self)
        if held and not (turn := self._pollers.turn_of(self)).done():
            await asyncio.wait([self._signal, turn], return_when=asyncio.FIRST_COMPLETED)
        elif moving:
            await asyncio.wait([self._signal], timeout=next(self._pauses))
        elif self._still:
            await context.step_aside(self._signal)
        # It looks once more before resting, since a line that has just ended is not moving either.
        self._still = not moving and not self._still
        if self._signal.done():
            self._signal = context.next_signal()


class AwaitedLines:
    """The lines whose ends one run waits for. One read looks at them all."""

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Future[None], str] = {}
        self._polling: asyncio.Task[None] | None = None
        self._look_now = asyncio.Event()
        self._claim_by = 0.0

    async def until_still(self, context: CallContext, line: str) -> None:
        """Return once `line` has ended or parked, or is due and no worker seems to be coming."""
        self._waiting[still := asyncio.Future[None]()] = line
        self._allow_for_claim()
        self._look_now.set()
        self._polling = self._polling or asyncio.create_task(self._poll(context))
        try:
            await still
        finally:
            del self._waiting[still]
            if not self._waiting:
                self._polling.cancel()
                self._polling = None

    def _allow_for_claim(self) -> None:
        self._claim_by = asyncio.get_running_loop().time() + CLAIM_SECONDS

    async def _poll(self, context: CallContext) -> None:
        pauses, signal = growing_pauses(FIRST_PAUSE, LONGEST_PAUSE), None
        while True:
            if signal is None or signal.done():
                signal = context.next_signal()
                signal.add_done_callback(lambda _: self._look_now.set())
            self._look_now.clear()
            waiting, moving = self._waiting.copy(), set[str]()
            with contextlib.suppress(OncewardError):  # Each waiter meets it in its own next read.
                moving = await context.read(self._moving, set(waiting.values()))
            for still, line in waiting.items():
                if line not in moving and not still.done():
                    still.set_result(None)
            await asyncio.sleep(PAUSE_PER_LINE * (len(waiting) - 1))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(next(pauses)):
                    await self._look_now.wait()

    async def _moving(self, store: Store, scope: str, lines: Collection[str]) -> set[str]:
        """While one of them is executed the run cannot park, so those that are due count too."""
        leases = await store.leases([(scope, line) for line in lines])
        if any(map(_is_held, leases)):
            self._allow_for_claim()
        if asyncio.get_running_loop().time() >= self._claim_by:
            return set()
        return {lease.line for lease in leases if is_due(lease) or _is_held(lease)}


class ChildRuns:
    """The lines that a run starts. This class starts nothing, as a dry run must not."""

    @cached_property
    def awaited(self) -> AwaitedLines:
        return AwaitedLines()

    def attend(self, line: str) -> None:
        """Execute `line` in this process if nobody has it, and whatever work it leads to."""

    def attend_again(self) -> None:
        """A warm run goes on. `attend` to its unfinished lines, as a replay of it would."""

    async def retry(self, line: str) -> None:
        """Resume a line that failed, if this process can."""


async def ending_of(context: CallContext, child_runs: ChildRuns, line: str) -> RunRow:
    """Wait until a line ends. That line must know to wake the waiting one.

    While the run is parked for it, the line's gates are listed with the run's own.
    """
    signal, is_still = context.next_signal(), False
    while run := await context.read(newest_run, line):
        if run.status in ENDED:
            return await context.read(run.fill)
        if is_still:
            await context.step_aside(signal, line=line)
        else:
            child_runs.attend(line)
            await child_runs.awaited.until_still(context, line)
            signal = context.next_signal()
        is_still = not is_still
    raise OncewardError("run.not_found", f"Run {clamp(line)} was deleted before it was read.")
