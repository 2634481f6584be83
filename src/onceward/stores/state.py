"""A store's contents in memory, shared by the memory store and the file store.

A write is first worked out in a `Draft`, which changes nothing, and then applied to the `State`.
The file store syncs the draft to disk in between. In a `State`, a lease's `due_in` is not a
duration but the clock's time at which it falls due.
"""

from __future__ import annotations

import heapq
import threading
from bisect import bisect_left, bisect_right, insort
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from onceward.errors import OncewardError, clamp
from onceward.stores.protocol import (
    Acquire,
    Append,
    Batch,
    Conflict,
    Drop,
    Entry,
    Forget,
    Lease,
    LeaseLost,
    Put,
    Query,
    Release,
    Remove,
    Row,
    Wake,
)

RowId = tuple[str, str, str]
"""Scope, kind and key."""
LineId = tuple[str, str]
"""Scope and line."""

_seq = attrgetter("seq")


def drops(drop: Drop, entry: Entry) -> bool:
    return drop.part in (None, entry.part) and entry.seq not in drop.keep


def seen_at(now: float, lease: Lease) -> Lease:
    return lease if lease.due_in is None else replace(lease, due_in=lease.due_in - now)


class _Index(dict[Hashable, list[Any]]):
    """Sorted lists by name. An empty list is not kept."""

    def add(self, names: Iterable[Hashable], item: Any) -> None:
        for name in names:
            insort(self.setdefault(name, []), item)

    def discard(self, names: Iterable[Hashable], item: Any) -> None:
        for name in names:
            items = self[name]
            del items[bisect_left(items, item)]
            if not items:
                del self[name]


def _listings(scope: str, row: Row) -> list[Hashable]:
    return [(scope, row.kind, p, s) for p in (None, row.parent) for s in (None, row.state)]


def _queues(lease: Lease) -> list[Hashable]:
    return [] if lease.due_in is None else [(lease.topic, None), (lease.topic, lease.scope)]


class State:
    """Streams, rows and leases. A thread holds `lock` to change them, or to read another's."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.streams: dict[LineId, list[Entry]] = {}
        self.rows: dict[RowId, Row] = {}
        self.leases: dict[LineId, Lease] = {}
        self.held: dict[LineId, Lease] = {}
        self._listed = _Index()
        self._keys = _Index()
        self._queued = _Index()

    def row(self, name: RowId) -> Row | None:
        return self.rows.get(name)

    def lease(self, name: LineId) -> Lease | None:
        return self.leases.get(name)

    def load(self, scope: str, stream: str, after: int, limit: int | None) -> list[Entry]:
        entries = self.streams.get((scope, stream), [])
        start = bisect_right(entries, after, key=_seq)
        return entries[start : None if limit is None else start + limit]

    def find(self, scope: str, query: Query) -> list[Row]:
        if query.prefix is None:
            listed = self._listed.get((scope, query.kind, query.parent, query.state), [])
        else:
            listed = sorted(
                (row.at, row.key)
                for row in self._starting(scope, query.kind, query.prefix)
                if query.parent in (None, row.parent) and query.state in (None, row.state)
            )
        past = query.past and tuple(query.past)
        if query.newest_first:
            places = range((bisect_left(listed, past) if past else len(listed)) - 1, -1, -1)
        else:
            places = range(bisect_right(listed, past) if past else 0, len(listed))
        rows = (self.rows[scope, query.kind, listed[place][1]] for place in places)
        return list(islice((row for row in rows if query.topic in (None, row.topic)), query.limit))

    def _starting(self, scope: str, kind: str, prefix: str) -> Iterator[Row]:
        keys = self._keys.get((scope, kind), [])
        for place in range(bisect_left(keys, prefix), len(keys)):
            if not keys[place].startswith(prefix):
                return
            yield self.rows[scope, kind, keys[place]]

    def due(self, now: float, topics: Iterable[str], scope: str | None) -> Iterator[LineId]:
        """The lines that are due or expired, longest overdue first."""
        queues = [self._queued.get((topic, scope), []) for topic in set(topics)]
        for moment, name in heapq.merge(*queues):
            if moment > now:
                return
            yield name

    def apply(self, draft: Draft) -> list[tuple[str, Append | Drop, list[Entry]]]:
        """Make a draft real. Returns each stream write with the entries it added or removed."""
        for row_id, row in draft.rows.items():
            self.set_row(row_id, row)
        for line_id, lease in draft.leases.items():
            self.set_lease(line_id, lease)
        return [(scope, write, self.edit(scope, write)) for scope, write in draft.edits]

    def edit(self, scope: str, write: Append | Drop) -> list[Entry]:
        name = (scope, write.stream)
        if isinstance(write, Append):
            return [entry for entry in write.entries if self.add(name, entry)]
        entries = self.streams.pop(name, [])
        if kept := [entry for entry in entries if not drops(write, entry)]:
            self.streams[name] = kept
        return [entry for entry in entries if drops(write, entry)]

    def add(self, name: LineId, entry: Entry) -> bool:
        """Put an entry in a stream, unless its position is taken."""
        entries = self.streams.setdefault(name, [])
        if not entries or entries[-1].seq < entry.seq:
            entries.append(entry)
            return True
        place = bisect_left(entries, entry.seq, key=_seq)
        if entries[place].seq == entry.seq:
            return False
        entries.insert(place, entry)
        return True

    def set_row(self, name: RowId, row: Row | None) -> None:
        if old := self.rows.pop(name, None):
            self._listed.discard(_listings(name[0], old), (old.at, old.key))
        if row:
            self.rows[name] = row
            self._listed.add(_listings(name[0], row), (row.at, row.key))
        if old and not row:
            self._keys.discard([name[:2]], old.key)
        elif row and not old:
            self._keys.add([name[:2]], row.key)

    def set_lease(self, name: LineId, lease: Lease | None) -> None:
        if old := self.leases.pop(name, None):
            self.held.pop(name, None)
            self._queued.discard(_queues(old), (old.due_in, name))
        if lease:
            self.leases[name] = lease
            self._queued.add(_queues(lease), (lease.due_in, name))
            if lease.holder:
                self.held[name] = lease


class Draft:
    """Changes on top of a state, or of another draft. `None` stands for a deletion."""

    __slots__ = ("base", "edits", "hint", "leases", "now", "rows")

    def __init__(self, base: State | Draft, now: float) -> None:
        self.base = base
        self.now = now
        self.edits: list[tuple[str, Append | Drop]] = []
        self.rows: dict[RowId, Row | None] = {}
        self.leases: dict[LineId, Lease | None] = {}
        self.hint = False

    def row(self, name: RowId) -> Row | None:
        return self.rows[name] if name in self.rows else self.base.row(name)

    def lease(self, name: LineId) -> Lease | None:
        return self.leases[name] if name in self.leases else self.base.lease(name)

    def due(self, now: float, topics: Iterable[str], scope: str | None) -> Iterator[LineId]:
        # A lease that this draft changes waits for the next claim; its hint follows the commit.
        return (name for name in self.base.due(now, topics, scope) if name not in self.leases)

    def absorb(self, other: Draft) -> None:
        self.edits += other.edits
        self.rows.update(other.rows)
        self.leases.update(other.leases)
        self.hint |= other.hint

    def write(self, batch: Batch) -> None:
        """Work out a batch. A draft in which this raises is to be thrown away."""
        scope = batch.scope
        if batch.fence:
            lease = self._held_at(scope, *batch.fence)
            if not lease or batch.holder not in ("", lease.holder):
                raise LeaseLost(clamp(batch.fence[0]))
        for write in batch.writes:
            if isinstance(write, (Append, Drop)):
                self.edits.append((scope, write))
            elif isinstance(write, Put):
                row = write.row
                self._compare_and_set(
                    (scope, row.kind, row.key), row.rev, replace(row, rev=row.rev + 1)
                )
            elif isinstance(write, Remove):
                self._compare_and_set((scope, write.kind, write.key), write.rev, None)
            elif isinstance(write, Acquire):
                self._acquire(scope, write)
            elif isinstance(write, Wake):
                self._wake(scope, write)
            else:
                self._release_or_forget(batch, write)

    def renew(self, leases: Sequence[tuple[str, str, int]], ttl: float) -> None:
        for scope, line, epoch in leases:
            if lease := self._held_at(scope, line, epoch):
                self.leases[scope, line] = replace(lease, due_in=self.now + ttl)

    def claim(
        self,
        holder: str,
        topics: Sequence[str],
        ttl: float,
        limit: int,
        scope: str | None,
        skip: Sequence[str],
    ) -> list[Lease]:
        skipped = set(skip)
        names = (name for name in self.due(self.now, topics, scope) if name[0] not in skipped)
        granted = []
        for old in filter(None, map(self.lease, islice(names, max(limit, 0)))):
            new = replace(old, holder=holder, epoch=old.epoch + 1)
            self.leases[old.scope, old.line] = replace(new, due_in=self.now + ttl)
            granted.append(replace(new, due_in=ttl))
        return granted

    def _held_at(self, scope: str, line: str, epoch: int) -> Lease | None:
        lease = self.lease((scope, line))
        return lease if lease and lease.holder and lease.epoch == epoch else None

    def _compare_and_set(self, name: RowId, expected: int | None, row: Row | None) -> None:
        old = self.row(name)
        if expected not in (None, old.rev if old else 0):
            raise Conflict(f"{clamp(name[1])} {clamp(name[2])}")
        self.rows[name] = row

    def _acquire(self, scope: str, write: Acquire) -> None:
        old = self.lease((scope, write.line)) or Lease(scope, write.line, write.topic)
        live = old.holder and old.due_in is not None and old.due_in > self.now
        if old.epoch != write.epoch or (live and not write.steal):
            raise Conflict(f"The lease on {clamp(write.line)}")
        self.leases[scope, write.line] = replace(
            old,
            topic=write.topic,
            epoch=old.epoch + 1,
            holder=write.holder,
            run=write.run,
            due_in=self.now + write.ttl,
        )

    def _wake(self, scope: str, write: Wake) -> None:
        old = self.lease((scope, write.line))
        if old is None and not write.topic:
            return
        old = old or Lease(scope, write.line, write.topic)
        due = old.due_in
        if not old.holder and (due is None or due > self.now):
            due = self.now
        self.leases[scope, write.line] = replace(old, signals=old.signals + 1, due_in=due)
        self.hint = True

    def _release_or_forget(self, batch: Batch, write: Release | Forget) -> None:
        if batch.fence is None:
            raise OncewardError(
                "store.batch_invalid", f"{type(write).__name__} needs a fence. Give the batch one."
            )
        name = (batch.scope, batch.fence[0])
        old = self.lease(name)
        if old is None or isinstance(write, Forget):
            self.leases[name] = None
            return
        if write.signals not in (None, old.signals):
            raise Conflict(f"The lease on {clamp(old.line)}")
        due = None if write.due_in is None else self.now + write.due_in
        self.leases[name] = replace(old, holder="", due_in=due)
        self.hint |= due is not None
