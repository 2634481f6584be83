"""The effects that ran because of a failure, and the records that they may have undone."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

from onceward.journal.entries import Cleanup, IndexedRecord
from onceward.replay.branches import branch_of, lineage
from onceward.replay.executions import Executions
from onceward.replay.step_tree import STEP_EFFECTS


class Cleanups:
    def __init__(
        self,
        records: Mapping[int, IndexedRecord],
        earlier: Mapping[str, Sequence[IndexedRecord]],
        executions: Executions,
    ) -> None:
        self._records, self._earlier, self._executions = records, earlier, executions
        self.retried: dict[str, Cleanup] = {}
        """By key, those that ran because of a failure which this run retries."""
        self.standing: set[str] = set()
        """The keys of those that ran because of a failure which this run would replay."""
        self._starts: dict[str, list[int]] = {}
        """By key, each position at which one began. After a crash it begins again."""
        self._undone_elsewhere: dict[int, Cleanup] = {}

    def add_retried(self, cleanup: Cleanup, seq: int) -> None:
        cleanup.before = cleanup.before or seq
        self.retried[cleanup.key] = cleanup
        self._starts.setdefault(cleanup.key, []).append(cleanup.before)
        self._undone_elsewhere |= dict.fromkeys(cleanup.earlier_forks, cleanup)

    def undoing(self, record: IndexedRecord) -> Cleanup | None:
        """A cleanup that may have undone it: any later one, except in its own fork's siblings."""
        if not self.retried or record.error:
            return None
        sharing = self.sharing(record.token)
        records = sharing if sharing and sharing[0].seq <= record.seq else [record]
        if records[0].key in self.retried:
            return None
        return next(filter(None, map(self._after, records)), None)

    def sharing(self, token: int) -> Sequence[IndexedRecord]:
        """The records that took one `once` result, since it was made or a person chose it."""
        return self._by_token.get(token, ())

    def overtaken_with(self, records: Sequence[IndexedRecord]) -> list[IndexedRecord]:
        """The records of the cleanups that may have undone these from an unrelated branch."""
        is_undone = any(record.seq in self._undone_elsewhere for record in records)
        return self._records_of([*self.retried] if is_undone else [])

    def overtaken_by_restoring(self, path: str, restored: IndexedRecord) -> list[IndexedRecord]:
        """The cleanups that may have undone it, and the steps that saw the world without it."""
        anywhere = restored.seq in self._undone_elsewhere
        keys = [key for key in self.retried if anywhere or _are_related(path, branch_of(key))]
        starts = [seq for key in keys for seq in self._starts[key] if seq > restored.seq]
        first = min(starts, default=math.inf)
        later = (record for record in self._steps_after_the_first if record.seq > first)
        return self._records_of(keys) + [x for x in later if _are_related(path, branch_of(x.key))]

    def _records_of(self, keys: Sequence[str]) -> list[IndexedRecord]:
        return [record for key in keys for record in self._earlier.get(key, ())]

    @cached_property
    def _by_token(self) -> dict[int, list[IndexedRecord]]:
        found: dict[int, list[IndexedRecord]] = {}
        for record in self._records.values():
            if record.effect == "once" and not record.error:
                if record.intent or record.gate:
                    found.pop(record.token, None)
                found.setdefault(record.token, []).append(record)
        return found

    def _after(self, record: IndexedRecord) -> Cleanup | None:
        path, (at, within) = branch_of(record.key), self._last
        related = [within.get(path), *map(at.get, lineage(path))]
        intent = self._executions.all.get(record.intent)
        # An effect that its branch stopped waiting for may have been recorded after its cleanup.
        began = intent.seq if intent and intent.run is record.run else record.seq
        later = (x for x in related if x and x.before > began)
        return next(later, self._undone_elsewhere.get(record.seq))

    @cached_property
    def _last(self) -> tuple[dict[str, Cleanup], dict[str, Cleanup]]:
        """By branch: the last cleanup in it, and the last one in it or in a branch inside it."""
        at, within = {}, dict[str, Cleanup]()
        for cleanup in sorted(self.retried.values(), key=lambda cleanup: cleanup.before):
            at[branch_of(cleanup.key)] = cleanup
            within |= dict.fromkeys(lineage(branch_of(cleanup.key)), cleanup)
        return at, within

    @cached_property
    def _steps_after_the_first(self) -> list[IndexedRecord]:
        """Earlier runs' step records that follow the first cleanup, without the cleanups."""
        first = min(map(min, self._starts.values()))
        others = self._records_of([key for key in self._earlier if key not in self.retried])
        return [x for x in others if x.seq > first and x.effect in STEP_EFFECTS]


def _are_related(one: str, other: str) -> bool:
    return one.startswith(other) or other.startswith(one)
