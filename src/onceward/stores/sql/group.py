"""Commits a group of batches in a number of statements that does not grow with the group.

The leases and rows that the group names are locked and read, each batch is judged against them
in memory, and the net change is written. Every transaction takes its locks in one order (leases,
rows, then inserts, each sorted by key), so groups from several processes do not deadlock.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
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
from onceward.stores.sql.connection import Connection, Table, Values
from onceward.stores.sql.packing import Packer, stream_key
from onceward.stores.sql.queries import Change
from onceward.stores.sql.schema import ENTRIES, LEASES, ROWS
from onceward.stores.state import Draft, LineId, RowId, State

Outcome = tuple[dict[int, OncewardError], bool]
"""Why batches were refused, by their position in the group, and whether to hint to listeners."""

Seen = Callable[[Mapping[LineId, Lease | None]], None]

_Record = tuple[Any, ...]
_POSITION = itemgetter(0, 1)
NOW = 0.0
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


async def commit(db: Connection, group: Sequence[Packed], seen: Seen | None = None) -> Outcome:
    """`seen` is told of the leases that the group leaves behind."""
    plain = db.appends_in_one_statement and _plain_appends(group)
    if plain and await queries.append_fenced(db, *plain):
        return {}, False
    return await db.atomically(lambda: _judge_and_write(db, group, seen))


def _plain_appends(group: Sequence[Packed]) -> tuple[Values, Values] | None:
    """The entries and the fences of a group that does nothing but append."""
    entries: list[_Record] = []
    fences: set[tuple[str, str, int]] = set()
    for packed in group:
        if not packed.only_appends:
            return None
        if fence := packed.batch.fence:
            fences.add((packed.batch.scope, *fence))
        for records in packed.appends:
            entries += records
    entries.sort(key=_POSITION)
    return entries, sorted(fences)


def named(group: Sequence[Packed]) -> tuple[set[LineId], dict[RowId, int | None]]:
    """The leases that a group touches, and its rows with the revision first expected of each."""
    lines: set[LineId] = set()
    rows: dict[RowId, int | None] = {}
    for packed in group:
        scope = packed.batch.scope
        if packed.batch.fence:
            lines.add((scope, packed.batch.fence[0]))
        for write in packed.batch.writes:
            if isinstance(write, Put):
                rows.setdefault((scope, write.row.kind, write.row.key), write.row.rev)
            elif isinstance(write, Remove):
                rows.setdefault((scope, write.kind, write.key), write.rev)
            elif isinstance(write, (Acquire, Wake)):
                lines.add((scope, write.line))
    return lines, rows


async def _judge_and_write(db: Connection, group: Sequence[Packed], seen: Seen | None) -> Outcome:
    lines, rows = named(group)
    state = state_of(await queries.leases(db, lines, lock=True))
    state.rows = await queries.lock_revisions(db, rows)
    net = Draft(state, NOW)
    refusals: dict[int, OncewardError] = {}
    accepted = []
    for index, packed in enumerate(group):
        draft = Draft(net, NOW)
        try:
            draft.write(packed.batch)
        except OncewardError as refusal:
            refusals[index] = refusal
        else:
            net.absorb(draft)
            accepted.append(packed)
    await _store(db, net, state)
    await _store_entries(db, accepted)
    if net.hint:
        await db.execute(db.announce)
    if seen:
        seen(state.leases | net.leases)
    return refusals, net.hint


def changes(draft: Draft, before: State) -> list[Change]:
    """What turns the leases and rows of `before` into the draft's, in the order of the locks."""
    leases = {
        key: (*key, x.topic, x.epoch, x.holder, x.run, x.signals, x.due_in) if x else None
        for key, x in draft.leases.items()
    }
    rows = {
        key: (*key, x.data, x.rev, x.parent, x.state, x.topic, x.at) if x else None
        for key, x in draft.rows.items()
    }
    return _changes(LEASES, leases, before.leases) + _changes(ROWS, rows, before.rows)


def _changes(table: Table, records: dict[Any, _Record | None], old: Container[Any]) -> list[Change]:
    new, changed, gone = [], [], []
    for key, record in sorted(records.items()):
        if record is None:
            if key in old:
                gone.append(key)
        elif key in old:
            changed.append(record)
        else:
            new.append(record)
    # A missing row cannot be locked. If a rival has made it since, its insert fails as a
    # duplicate and the group is judged again.
    found = [Change("insert", table, new)] if new else []
    found += [Change("replace", table, changed)] if changed else []
    return [*found, Change("delete", table, gone)] if gone else found


async def _store(db: Connection, draft: Draft, locked: State) -> None:
    for change in changes(draft, locked):
        await queries.apply(db, change)


def appending(entries: Iterable[_Record]) -> Change:
    return Change("offer", ENTRIES, sorted(entries, key=_POSITION))


async def _store_entries(db: Connection, accepted: list[Packed]) -> None:
    entries: list[_Record] = []
    for packed in accepted:
        appends = iter(packed.appends)
        for write in packed.batch.writes:
            if isinstance(write, Append):
                entries += next(appends)
            elif isinstance(write, Drop):
                await queries.apply(db, appending(entries))
                entries.clear()
                await queries.drop(db, stream_key(packed.batch.scope, write.stream), write)
    if entries:
        await queries.apply(db, appending(entries))


async def renew(db: Connection, grants: Sequence[tuple[str, str, int]], ttl: float) -> None:
    async def extend() -> None:
        state = state_of(await queries.leases(db, [grant[:2] for grant in grants], lock=True))
        draft = Draft(state, NOW)
        draft.renew(grants, ttl)
        await _store(db, draft, state)

    await db.atomically(extend)


async def claim(db: Connection, wanted: queries.Wanted, holder: str, ttl: float) -> list[Lease]:
    async def take() -> list[Lease]:
        state = State()
        for lease in await queries.due(db, wanted, lock=True):
            state.set_lease((lease.scope, lease.line), lease)
        draft = Draft(state, NOW)
        granted = draft.claim(holder, wanted.topics, ttl, wanted.limit, wanted.scope, wanted.skip)
        await _store(db, draft, state)
        return granted

    return await db.atomically(take)


def state_of(leases: Iterable[Lease]) -> State:
    state = State()
    state.leases = {(lease.scope, lease.line): lease for lease in leases}
    return state
