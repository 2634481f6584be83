"""Which of the signals in a line's journal one execution has been given.

A signal leaves the store when its receipt is journaled. If an edit removes that `receive`, or the
workflow cancels it before it returns, the signal is spare, and the next `receive` takes it. So
every execution gets each signal once.
"""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property

from onceward.journal.entries import IndexedRecord, Record
from onceward.journal.signals import SIGNAL, StoredSignal
from onceward.replay.branches import branch_of, lineage
from onceward.replay.index import Rank, ReplayIndex
from onceward.values.codecs import plain


def signal_in(record: Record) -> StoredSignal:
    facts = record.arguments
    return StoredSignal(
        id=facts["id"],
        name=facts["signal"],
        number=facts["number"],
        sent_at=facts["sent_at"],
        value=plain(record.value),
    )


class JournaledSignals:
    def __init__(self, index: ReplayIndex, open_branches: Collection[str]) -> None:
        self._index, self._open_branches = index, open_branches
        self.given: set[str] = set()
        self.waiting: set[asyncio.Future[None]] = set()
        """To wake when a signal may have become spare."""
        self.awaited = defaultdict[str, Counter[str]](Counter)
        """By branch and name: how many receives are under way."""

    @cached_property
    def _spare(self) -> dict[str, dict[str, tuple[StoredSignal, str]]]:
        """By name and id, oldest first: each signal, and the branch that received it last."""
        spare: dict[str, dict[str, tuple[StoredSignal, str]]] = defaultdict(dict)
        for record in self._index.records.values():
            if record.kind == SIGNAL and not record.error:
                signal = signal_in(record)
                spare[signal.name][signal.id] = signal, branch_of(record.key)
        return spare

    @cached_property
    def _last_receipts(self) -> dict[tuple[str, int], Rank]:
        """By a signal's name, and by the age of the last run that was given it."""
        receipts = (r for r in self._index.records.values() if r.kind == SIGNAL and not r.error)
        ordered = sorted(receipts, key=lambda record: record.rank)
        return {(r.arguments["signal"], r.rank[0]): r.rank for r in ordered}

    def needs_recheck(self, name: str, expiry: IndexedRecord) -> bool:
        """Whether to look again for a signal, although `expiry` ended the wait for it.

        If the run went on to receive one of that name, any newer signal belongs after that.
        """
        last = self._last_receipts.get((name, expiry.rank[0]), expiry.rank)
        return self._index.is_unchecked(expiry) and last <= expiry.rank

    def spare(self) -> list[StoredSignal]:
        return [signal for named in self._spare.values() for signal, _ in named.values()]

    def spare_for(self, name: str, path: str) -> Iterator[StoredSignal]:
        """Those that a branch may take. One that an unfinished sibling may yet replay is left."""
        around = set(lineage(path))
        for signal, branch in self._spare[name].values():
            if not any(x in self._open_branches and x not in around for x in lineage(branch)):
                yield signal

    def is_known(self, signal: StoredSignal) -> bool:
        return signal.id in self.given or signal.id in self._spare[signal.name]

    def give(self, signal: StoredSignal) -> None:
        self._spare[signal.name].pop(signal.id, None)
        self.given.add(signal.id)

    def take_back(self, signal: StoredSignal) -> None:
        self.given.discard(signal.id)
        spare = [(signal, ""), *self._spare[signal.name].values()]
        spare.sort(key=lambda item: item[0].number)
        self._spare[signal.name] = {item[0].id: item for item in spare}
        self.wake()

    def wake(self) -> None:
        if self.waiting and any(self._spare.values()):
            for future in self.waiting:
                if not future.done():
                    future.set_result(None)
