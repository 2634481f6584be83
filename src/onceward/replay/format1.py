"""What the order of format 1's records says about the effects that followed a failure."""

from __future__ import annotations

import math
from collections.abc import Iterable

from onceward.journal.entries import IndexedRecord
from onceward.replay.branches import branch_of, lineage


def is_effect(record: IndexedRecord) -> bool:
    """Whether its call may have changed the world. One that was denied did not."""
    if record.effect in ("once", "idempotent"):
        return bool(record.intent) or not record.handled
    return record.as_execution("") is not None


class Format1Failures:
    """Format 1 did not store whether a branch had received a failure when it made an effect."""

    def __init__(self, records: Iterable[IndexedRecord]) -> None:
        self._first_effect = math.inf
        self._in: dict[tuple[float, str], int] = {}
        """By run and branch, the position of its first failure."""
        self._within: dict[tuple[float, str], int] = {}
        """The same, with the branches inside it."""
        for record in (record for record in records if record.run.format == 1):
            if record.failed:
                run, path = record.run.created_at, branch_of(record.key)
                self._in.setdefault((run, path), record.seq)
                for around in lineage(path):
                    self._within.setdefault((run, around), record.seq)
            elif is_effect(record):
                self._first_effect = min(self._first_effect, record.seq)

    def __bool__(self) -> bool:
        return bool(self._in)

    def precede(self, record: IndexedRecord) -> bool:
        """Whether it follows an effect, and a failure in, around or inside its branch."""
        run, path = record.run.created_at, branch_of(record.key)
        failures = [self._within.get((run, path)), *(self._in.get((run, x)) for x in lineage(path))]
        return self._first_effect < record.seq and any(x and x < record.seq for x in failures)
