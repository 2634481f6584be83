"""Commits a group of batches in a number of statements that does not grow with the group.

The leases and rows that the group names are locked and read, each batch is judged against them
in memory, and the net change is written. Every transaction takes its locks in one order (leases,
rows, then inserts, each sorted by key), so groups from several processes do not deadlock.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from onceward.errors import OncewardError
from onceward.stores.protocol import (
    Acquire,
    Append,
    Batch,
    Drop,
    Lease,
    Put,
    Remove,
    Wake,
)
from onceward.stores.sql import queries
from onceward.stores.sql.connection import Connection, Table
from onceward.stores.sql.packing import Packer, stream_key
from onceward.stores.sql.schema import ENTRIES, LEASES, ROWS
from onceward.stores.state import Draft, State

Outcome = tuple[dict[int, OncewardError], bool]
"""Why batches were refused, by their position in the group, and whether to hint to listeners."""

_Record = tuple[Any, ...]
_POSITION = itemgetter(0, 1)
_NOW = 0.0
"""Leases are read and written relative to the transaction's time, so drafts stand at zero."""


class Packed:
    """A batch with its entries ready to insert: one list for each of its `Append`s."""

    __slots__ = ("appends", "batch", "only_appends")

    def __init__(self, batch: Batch, packer: Packer) -> None:
        self.batch = batch
        self.appends: list[list[_Record]] = []
        for write in batch.writes:
            if isinstance(write, Append):
                key, pack = stream_key(batch.scope, write.stream), packer.pack
                self.appends.append(
                    [(key, e.seq, e.part, e.kind, pack(e.data)) for e in write.entries]
                )
        self.only_appends = len(self.appends) == len(batch.writes)


async def commit(db: Connection, group: Sequence[Packed]) -> Outcome:
    if db.appends_in_one_statement and await _append_only(db, group):
        return {}, False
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


async def _judge_and_write(db: Connection, group: Sequence[Packed]) -> Outcome:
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
    state = _state(await queries.leases(db, lines, lock=True))
    state.rows = await queries.lock_revisions(db, keys)
    net = Draft(state, _NOW)
    refusals: dict[int, OncewardError] = {}
    accepted = []
    for index, packed in enumerate(group):
        draft = Draft(net, _NOW)
        try:
            draft.write(packed.batch)
        except OncewardError as refusal:
            refusals[index] = refusal
        else:
            net.absorb(draft)
            accepted.append(packed)
    await _store_leases(db, net, state)
    rows = {
        key: (*key, x.data, x.rev, x.parent, x.state, x.topic, x.at) if x else None
        for key, x in net.rows.items()
    }
    await _store(db, ROWS, rows, state.rows)
    await _store_entries(db, accepted)
    if net.hint:
        await db.execute(db.announce)
    return refusals, net.hint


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


async def renew(db: Connection, grants: Sequence[tuple[str, str, int]], ttl: float) -> None:
    async def extend() -> None:
        state = _state(await queries.leases(db, [grant[:2] for grant in grants], lock=True))
        draft = Draft(state, _NOW)
        draft.renew(grants, ttl)
        await _store_leases(db, draft, state)

    await db.atomically(extend)


async def claim(db: Connection, wanted: queries.Wanted, holder: str, ttl: float) -> list[Lease]:
    async def take() -> list[Lease]:
        state = State()
        for lease in await queries.due(db, wanted, lock=True):
            state.set_lease((lease.scope, lease.line), lease)
        draft = Draft(state, _NOW)
        granted = draft.claim(holder, wanted.topics, ttl, wanted.limit, wanted.scope, wanted.skip)
        await _store_leases(db, draft, state)
        return granted

    return await db.atomically(take)


def _state(leases: list[Lease]) -> State:
    state = State()
    state.leases = {(lease.scope, lease.line): lease for lease in leases}
    return state


async def _store_leases(db: Connection, draft: Draft, locked: State) -> None:
    records = {
        key: (*key, x.topic, x.epoch, x.holder, x.run, x.signals, x.due_in) if x else None
        for key, x in draft.leases.items()
    }
    await _store(db, LEASES, records, locked.leases)
