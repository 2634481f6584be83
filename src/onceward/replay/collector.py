"""Keeping Python's cycle collector from scanning a wide run over and over.

It starts after every 700 new objects. Thousands of open branches hold far more than that, none of
it garbage, and scanning them took a fifth of a wide `map`. So its threshold grows with the work
that is under way, and goes back when that ends.
"""

from __future__ import annotations

import gc
import threading

OBJECTS_PER_TASK = 100
OBJECTS_PER_RUN = 300
MAX_THRESHOLD = 300_000


class _Collector:
    """The collector serves the whole process, and so does this."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._expected: dict[int, int] = {}
        self._total = 0
        self._programs = self._ours = -1
        """The threshold that the program has chosen, and the one that was last set here."""

    def expect(self, owner: object, objects: int) -> None:
        """`owner` now keeps about this many objects alive. In the end it must say 0."""
        if not objects and id(owner) not in self._expected:
            return
        with self._lock:
            self._total += objects - self._expected.pop(id(owner), 0)
            if objects:
                self._expected[id(owner)] = objects
            if (threshold := gc.get_threshold()[0]) != self._ours:
                self._programs = threshold
            # A threshold of 0 turns the collector off.
            self._ours = self._programs and max(self._programs, min(self._total, MAX_THRESHOLD))
            gc.set_threshold(self._ours)


COLLECTOR = _Collector()
