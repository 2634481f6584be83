"""The writes of the SQL stores: committing a group of batches, renewing and claiming.

A transaction locks and reads the leases and rows that it needs, checks each batch against them in
memory, and writes the net change. The number of statements does not grow with the group. Every
transaction locks in the same order (leases, then rows, then inserts, each sorted by key), so
transactions from several processes do not deadlock.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from operator import itemgetter
from typing import Any

from onceward.errors import OncewardError
from onceward.stores.protocol import Acquire, Append, Batch, Drop, Lease, Put, Remove, Wake
from onceward.stores.sql import queries
from onceward.stores.sql.compression import Compressor, stream_key
from onceward.stores.sql.connection import Connection, Statement, Table
from onceward.stores.sql.schema import ENTRIES, LEASES, ROWS
from onceward.stores.state import Draft, LineId, RowId, State

Outcome = tuple[dict[int, OncewardError], bool]
"""The errors of the refused batches by their position in the group, and whether to wake workers."""

_Record = tuple[Any, ...]
_POSITION = itemgetter(0, 1)
_NOW = 0.0
"""Due times are read and written as seconds from the start of the transaction."""


class EncodedBatch:
    """A batch, with a list of records ready to insert for each of its `Append`s."""

    __slots__ = ("appends", "batch", "only_appends")

    def __init__(self, batch: Batch, compressor: Compressor) -> None:
        self.batch = batch
        self.appends: list[list[_Record]] = []
        for write in batch.writes:
            if isinstance(write, Append):
                key, compress = stream_key(batch.scope, write.stream), compressor.compress
                self.appends.append(
                    [(key, e.seq, e.part, e.kind, compress(e.data)) for e in write.entries]
                )
        self.only_appends = len(self.appends) == len(batch.writes)


async def commit(db: Connection, group: Sequence[EncodedBatch]) -> Outcome:
    # Appends have no revision to compare, so one insert that checks the fences is enough. If it
    # is refused, as it also is when a batch names no holder, the transaction checks each batch.
    if db.appends_in_one_statement and all(x.only_appends for x in group):
        entries: list[_Record] = []
        fences = set()
        for encoded in group:
            for records in encoded.appends:
                entries += records
            if fence := (batch := encoded.batch).fence:
                fences.add((batch.scope, *fence, batch.holder))
        if await queries.append_fenced(db, sorted(entries, key=_POSITION), sorted(fences)):
            return {}, False
    return await db.atomically(_check_and_write, group)


async def renew(db: Connection, grants: Sequence[tuple[str, str, int]], ttl: float) -> None:
    state = _state_of(await queries.leases(db, [grant[:2] for grant in grants], lock=True))
    draft = Draft(state, _NOW)
    draft.renew(grants, ttl)
    await db.execute_all(_draft_writes(db, draft, state))


async def claim(db: Connection, wanted: queries.Claim, holder: str, ttl: float) -> list[Lease]:
    state = State()
    for lease in await queries.due(db, wanted, lock=True):
        state.set_lease((lease.scope, lease.line), lease)
    draft = Draft(state, _NOW)
    granted = draft.claim(holder, wanted.topics, ttl, wanted.limit, wanted.scope, wanted.skip)
    await db.execute_all(_draft_writes(db, draft, state))
    return granted


async def _check_and_write(db: Connection, group: Sequence[EncodedBatch]) -> Outcome:
    state = await _lock(db, [encoded.batch for encoded in group])
    net_change = Draft(state, _NOW)
    refusals: dict[int, OncewardError] = {}
    for index, encoded in enumerate(group):
        draft = Draft(net_change, _NOW)
        try:
            draft.write(encoded.batch)
        except OncewardError as refusal:
            refusals[index] = refusal
        else:
            net_change.absorb(draft)
    accepted = [x for index, x in enumerate(group) if index not in refusals]
    await _write(db, _draft_writes(db, net_change, state), accepted)
    if net_change.hint:
        await db.execute(db.announce_wake)
    return refusals, net_change.hint


async def _lock(db: Connection, batches: Iterable[Batch]) -> State:
    """Lock and read the leases and the rows that the batches name."""
    lines: set[LineId] = set()
    rows: set[RowId] = set()
    for batch in batches:
        if batch.fence:
            lines.add((batch.scope, batch.fence[0]))
        for write in batch.writes:
            if isinstance(write, Put):
                rows.add((batch.scope, write.row.kind, write.row.key))
            elif isinstance(write, Remove):
                rows.add((batch.scope, write.kind, write.key))
            elif isinstance(write, (Acquire, Wake)):
                lines.add((batch.scope, write.line))
    state = _state_of(await queries.leases(db, lines, lock=True))
    # A statement of its own, since only that sees the rows made while the first waited for a lock.
    state.rows = await queries.lock_revisions(db, rows)
    return state


def _state_of(leases: Iterable[Lease]) -> State:
    state = State()
    state.leases = {(lease.scope, lease.line): lease for lease in leases}
    return state


def _draft_writes(db: Connection, draft: Draft, locked: State) -> list[Statement]:
    leases = {
        key: (*key, x.topic, x.epoch, x.holder, x.run, x.signals, x.due_in) if x else None
        for key, x in draft.leases.items()
    }
    rows = {
        key: (*key, x.data, x.rev, x.parent, x.state, x.topic, x.at) if x else None
        for key, x in draft.rows.items()
    }
    return _writes(db, LEASES, leases, locked.leases) + _writes(db, ROWS, rows, locked.rows)


def _writes(
    db: Connection, table: Table, changes: dict[Any, _Record | None], existing: Container[Any]
) -> list[Statement]:
    """Store each record under its key. `None` deletes the key."""
    new, changed, deleted = list[_Record](), list[_Record](), list[Any]()
    for key, record in sorted(changes.items()):
        if key not in existing:
            new += [record] if record else []
        else:
            changed.append(record) if record else deleted.append(key)
    # A missing row cannot be locked. If another process has made it since, its insert fails as a
    # duplicate and the transaction starts again.
    statements = queries.insert(db, table, new) if new else []
    if changed:
        statements += queries.insert(db, table, changed, db.on_conflict(table, True))
    return statements + queries.delete(db, table, deleted) if deleted else statements


async def _write(db: Connection, writes: list[Statement], accepted: list[EncodedBatch]) -> None:
    """Run `writes`, and the batches' appends and drops in their order."""
    entries: list[_Record] = []

    async def flush() -> None:
        if entries:
            ordered, keep_existing = sorted(entries, key=_POSITION), db.on_conflict(ENTRIES, False)
            writes.extend(queries.insert(db, ENTRIES, ordered, keep_existing))
        await db.execute_all(writes)
        writes.clear()
        entries.clear()

    for encoded in accepted:
        appends = iter(encoded.appends)
        for write in encoded.batch.writes:
            if isinstance(write, Append):
                entries += next(appends)
            elif isinstance(write, Drop):
                await flush()
                await queries.drop(db, stream_key(encoded.batch.scope, write.stream), write)
    await flush()
