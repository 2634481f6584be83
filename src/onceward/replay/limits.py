"""The `limit` of a fork. A branch that waits for a person lends its slot to another."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable


class Limit:
    """Slots hold back only live calls, so who has one never changes the order of a replay."""

    def __init__(self, width: int, on_lending: Callable[[], None]) -> None:
        self.free, self.on_lending = width, on_lending
        self.lenders: set[Slot] = set()
        """The branches that are doing nothing but wait for a person."""
        self.queue: deque[Slot] = deque()
        """The branches that need a slot before their next live call."""

    def pass_on(self) -> None:
        """A slot has become free."""
        while self.queue:
            if self.queue.popleft().grant():
                return
        self.free += 1


class Slot:
    """One branch's place under a limit. It is held from the branch's first live call."""

    def __init__(self, limit: Limit) -> None:
        self._limit, self._held, self._ended = limit, False, False
        self._turns: list[asyncio.Future[None]] = []
        self._working = self._blocked = 0
        """How many live calls under the branch are at work, and how many wait for a person."""

    def claim(self) -> asyncio.Future[None] | None:
        """None if a live call may go on now, and otherwise a future for when it may."""
        if self._held or self._ended:
            return None
        if self._limit.free:
            self._limit.free -= 1
            self._held = True
            return None
        if not self._turns:
            self._limit.queue.append(self)
        self._turns.append(turn := asyncio.Future[None]())
        return turn

    def grant(self) -> bool:
        """Wake the calls that wait for the slot. Returns whether the branch has taken it."""
        turns, self._turns = [turn for turn in self._turns if not turn.done()], []
        for turn in turns:
            turn.set_result(None)
        taken = bool(turns) and not (self._held or self._ended)
        self._held |= taken
        return taken

    def change(self, working: int, blocked: int) -> None:
        self._working += working
        self._blocked += blocked
        if self._blocked and not self._working and not self._ended:
            self._give_up()
            self._limit.lenders.add(self)
            self._limit.on_lending()
        else:
            self._limit.lenders.discard(self)

    def end(self) -> None:
        """The branch has ended. A task that it left behind needs no slot."""
        self._ended = True
        self._limit.lenders.discard(self)
        self._give_up()

    def _give_up(self) -> None:
        if self._held:
            self._held = False
            self._limit.pass_on()
