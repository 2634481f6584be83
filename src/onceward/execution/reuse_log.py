"""Which of earlier runs' records a live run has released, on their way to its journal."""

from __future__ import annotations

from onceward.execution.state import RunState
from onceward.journal.entries import Reused, Upgrade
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
