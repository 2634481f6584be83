"""Keeping Python's cycle collector from scanning a wide run over and over.

It starts after every 700 new objects, and thousands of open branches hold far more than that, none
of it garbage. So its threshold is raised while the body of such a run has the event loop. Steps run
under the program's own threshold, since their garbage may be large.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

THRESHOLD = 20_000


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """A threshold of 0, which turns the collector off, and a higher one are left alone."""
    before = gc.get_threshold()[0]
    if is_raised := 0 < before < THRESHOLD:
        gc.set_threshold(THRESHOLD)
    try:
        yield
    finally:
        if is_raised:
            gc.set_threshold(before)
