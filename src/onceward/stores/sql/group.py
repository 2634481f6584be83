"""Commits a group of batches in a number of statements that does not grow with the group.

The leases and rows that the group names are locked and read, each batch is judged against them
in memory, and the net change is written. Every transaction takes its locks in one order (leases,
rows, then inserts, each sorted by key), so groups from several processes do not deadlock.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from msgspec.structs import replace

from onceward.errors import OncewardError, clamp
from onceward.stores.protocol import (
    Acquire,
    Append,
    Batch,
    Conflict,
    Drop,
    Forget,
    Lease,
    LeaseLost,
    Put,
    Release,
    Remove,
    Wake,
)
from onceward.stores.sql import queries
from onceward.stores.sql.connection import Connection, Table
from onceward.stores.sql.packing import Packer, stream_key
from onceward.stores.sql.schema import ENTRIES, LEASES, ROWS

Refusals = dict[int, OncewardError]
"""Why batches were refused, by their position in the group."""
_Record = tuple[Any, ...]
_POSITION = itemgetter(0, 1)


class Packed:
    """A batch with its entries ready to insert: one list for each of its `Append`s."""

    __slots__ = ("appends", "batch", "only_appends", "wakes")

    def __init__(self, batch: Batch, packer: Packer) -> None:
        self.batch = batch
        self.appends: list[list[_Record]] = []
        self.wakes = False
        for write in batch.writes:
            if isinstance(write, Append):
                key, pack = stream_key(batch.scope, write.stream), packer.pack
                self.appends.append(
                    [(key, e.seq, e.part, e.kind, pack(e.data)) for e in write.entries]
                )
            elif isinstance(write, Wake) or (
                isinstance(write, Release) and write.due_in is not None
            ):
                self.wakes = True
        self.only_appends = len(self.appends) == len(batch.writes)


async def commit(db: Connection, group: Sequence[Packed]) -> Refusals:
    if db.appends_in_one_statement and await _append_only(db, group):
        return {}
    return await db.atomically(lambda: _judge_and_write(db, group))


async def _append_only(db: Connection, group: Sequence[Packed]) -> bool:
    entries: list[_Record] = []
    epochs: dict[tuple[str, str], int] = {}
    for packed in group:
        if not packed.only_appends:
            return False
        if fence := packed.batch.fence:
            line, epoch = fence
            if epochs.setdefault((packed.batch.scope, line), epoch) != epoch:
                return False
        for records in packed.appends:
            entries += records
    entries.sort(key=_POSITION)
    return await queries.append_fenced(db, entries, epochs)


async def _judge_and_write(db: Connection, group: Sequence[Packed]) -> Refusals:
    lines: set[tuple[str, str]] = set()
    keys: set[tuple[str, str, str]] = set()
    for packed in group:
        scope = packed.batch.scope
        if packed.batch.fence:
            lines.add((scope, packed.batch.fence[0]))
        for write in packed.batch.writes:
            if isinstance(write, Put):
                keys.add((scope, write.row.kind, write.row.key))
            elif isinstance(write, Remove):
                keys.add((scope, write.kind, write.key))
            elif isinstance(write, Acquire | Wake):
                lines.add((scope, write.line))
    leases = {(x.scope, x.line): x for x in await queries.leases(db, lines, lock=True)}
    plan = _Plan(leases, await queries.lock_revisions(db, keys))
    refusals: Refusals = {}
    accepted = []
    for index, packed in enumerate(group):
        try:
            plan.accept(packed.batch)
        except OncewardError as refusal:
            refusals[index] = refusal
        else:
            accepted.append(packed)
    changed = {key: x and queries.lease_values(x) for key, x in plan.leases.items()}
    await _store(db, LEASES, changed, leases)
    await _store(db, ROWS, plan.rows, plan.stored_revisions)
    await _store_entries(db, accepted)
    if any(packed.wakes for packed in accepted):
        await db.execute(db.announce)
    return refusals


async def _store(
    db: Connection, table: Table, changes: dict[Any, _Record | None], locked: dict[Any, Any]
) -> None:
    new, changed, gone = [], [], []
    for key, record in sorted(changes.items()):
        if record is None:
            if key in locked:
                gone.append(key)
        elif key in locked:
            changed.append(record)
        else:
            new.append(record)
    # A missing row cannot be locked. If a rival has made it since, this insert fails as a
    # duplicate and the group is judged again.
    if new:
        await queries.insert(db, table, new)
    if changed:
        await queries.insert(db, table, changed, db.on_conflict(table, replace=True))
    if gone:
        await queries.delete(db, table, gone)


async def _store_entries(db: Connection, accepted: list[Packed]) -> None:
    async def flush() -> None:
        entries.sort(key=_POSITION)
        await queries.insert(db, ENTRIES, entries, db.on_conflict(ENTRIES, replace=False))
        entries.clear()

    entries: list[_Record] = []
    for packed in accepted:
        appends = iter(packed.appends)
        for write in packed.batch.writes:
            if isinstance(write, Append):
                entries += next(appends)
            elif isinstance(write, Drop):
                await flush()
                await queries.drop(db, stream_key(packed.batch.scope, write.stream), write)
    if entries:
        await flush()


class _Plan:
    """What the accepted batches have changed so far. `None` stands for a deletion."""

    def __init__(self, leases: dict[tuple[str, str], Lease], revisions: dict[Any, int]) -> None:
        self.stored_leases, self.stored_revisions = leases, revisions
        self.leases: dict[tuple[str, str], Lease | None] = {}
        self.rows: dict[tuple[str, str, str], _Record | None] = {}

    def accept(self, batch: Batch) -> None:
        """Add `batch` to the plan, or raise and leave the plan as it was."""
        scope = batch.scope
        leases: dict[tuple[str, str], Lease | None] = {}
        rows: dict[tuple[str, str, str], _Record | None] = {}

        def lease_of(line: str) -> Lease | None:
            key = scope, line
            return leases.get(key, self.leases.get(key, self.stored_leases.get(key)))

        if batch.fence:
            lease = lease_of(batch.fence[0])
            if lease is None or not lease.holder or lease.epoch != batch.fence[1]:
                raise LeaseLost(clamp(batch.fence[0]))
        for write in batch.writes:
            if isinstance(write, Put):
                x = write.row
                key = self._expect((scope, x.kind, x.key), x.rev)
                rows[key] = (*key, x.data, x.rev + 1, x.parent, x.state, x.topic, x.at)
            elif isinstance(write, Remove):
                rows[self._expect((scope, write.kind, write.key), write.rev)] = None
            elif isinstance(write, Acquire | Wake):
                leases[scope, write.line] = _after(write, scope, write.line, lease_of(write.line))
            elif isinstance(write, Release | Forget):
                if batch.fence is None:
                    raise OncewardError("store.batch_invalid", "Only a fenced batch ends a lease.")
                line = batch.fence[0]
                leases[scope, line] = _after(write, scope, line, lease_of(line))
        self.leases.update(leases)
        self.rows.update(rows)

    def _expect(self, key: tuple[str, str, str], rev: int | None) -> tuple[str, str, str]:
        if key in self.rows:
            record = self.rows[key]
            found = record[4] if record else 0
        else:
            found = self.stored_revisions.get(key, 0)
        if rev is not None and rev != found:
            raise Conflict(f"{clamp(key[1])} {clamp(key[2])}")
        return key


def _after(
    write: Acquire | Wake | Release | Forget, scope: str, line: str, lease: Lease | None
) -> Lease | None:
    if isinstance(write, Acquire):
        lease = lease or Lease(scope, line, write.topic)
        live = lease.holder and (lease.due_in or 0) > 0
        if lease.epoch != write.epoch or (live and not write.steal):
            raise Conflict(f"The lease on {clamp(line)}")
        return Lease(
            *(scope, line, write.topic, write.epoch + 1, write.holder, write.run),
            *(write.ttl, lease.signals, write.attempts),
        )
    if isinstance(write, Wake):
        if lease is None and not write.topic:
            return None
        lease = lease or Lease(scope, line, write.topic)
        # A lease that is already overdue keeps its place in the queue.
        due_in = lease.due_in if lease.holder else min(lease.due_in or 0.0, 0.0)
        return replace(lease, signals=lease.signals + 1, due_in=due_in)
    if isinstance(write, Forget) or lease is None:
        return None
    if write.signals is not None and write.signals != lease.signals:
        raise Conflict(f"The lease on {clamp(line)}")
    return replace(lease, holder="", attempts=0, due_in=write.due_in)
