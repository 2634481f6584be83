"""Which of earlier runs' records a live run has released, on their way to its journal."""

from __future__ import annotations

from typing import Any

from onceward.execution.state import RunState
from onceward.journal.entries import IndexedRecord, Record, Reused, Upgrade
from onceward.journal.writer import Item
from onceward.jsontext import dumps


class ReuseLog:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self.records: list[int] = []
        """Their positions, in the order of release."""
        self.has_confirmed = False
        """Whether a read among those has just run again, and come out the same."""
        self.upgrades: list[Upgrade] = []
        self.last_own = 0
        """The position of the last of this run's own records that the body received."""

    def flush(self, results_are_waiting: bool) -> None:
        """Journal what has been added since the last time."""
        state = self._state
        if self.upgrades:
            state.writer.defer(Item("upgraded", dumps(self.upgrades)))
            self.upgrades = []
        if self.records:
            entry, self.records = Reused(self.last_own, self.records), []
            confirmed, self.has_confirmed = self.has_confirmed, False
            if confirmed or results_are_waiting:
                # Without it, a recovery would read again, or release those results before these.
                state.write_before_effects("reused", entry)
            else:
                state.writer.defer(Item("reused", dumps(entry)))


def is_unchanged(new: Record, old: IndexedRecord) -> bool:
    """Whether storing `new` would only add a second copy of `old`."""
    if old.void or old.error or new.error or new.gate or new.usage or new.token != old.token:
        return False
    return new.worktree == old.worktree and _is_same_json(new.value, old.value)


def _is_same_json(one: Any, other: Any) -> bool:
    """Unlike `==`, this tells 1 from true, and one order of keys from another."""
    return bool(one == other) and (type(one) is str or dumps(one) == dumps(other))
