"""Compare-and-sets in one PostgreSQL statement, where a transaction takes seven round trips.

The batches are judged against a guess: their rows stand where expected, and their leases are as
this process last saw them. The statement locks both, and writes only if the guess holds. A wrong
guess costs one round trip, and the transaction then gives the verdict.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from onceward.errors import OncewardError
from onceward.stores.protocol import Drop, Lease, Row
from onceward.stores.sql import group, queries
from onceward.stores.sql.connection import Args, Connection, Table, Values
from onceward.stores.sql.queries import Change
from onceward.stores.sql.schema import LEASES, ROWS
from onceward.stores.state import Draft, LineId

MAX_REMEMBERED = 2048
# A row that is wanted at revision 0 may stand at any or be missing: it is locked, and not counted.
# A bare `rev` would also admit the partial indexes, which suit no lookup by key.
_REVISION, _COUNTED = "CASE WHEN c3 = 0 THEN 0 ELSE rev END", "nullif(c3, 0)"
_AT_REVISION = Table(ROWS.name, (*ROWS.key, _REVISION), (), ("text", "text", "text", "int"))
_SEEN = (*LEASES.key, "topic", "epoch", "holder", "run", "signals")
_SEEN_TYPES = (*LEASES.types[:-1], "int")
_HOLDS = "(SELECT holds FROM guess)"


class _Guard(NamedTuple):
    """Among these keys, exactly this many must be found."""

    table: Table
    keys: Values
    found: int = 0
    lock: bool = False
    counted: str = "*"


class Guesser:
    def __init__(self, now: str, announce: str) -> None:
        """`announce` is an update that hints to listeners, with `{}` for its condition."""
        due = f"CASE WHEN due IS NULL THEN 0 WHEN due > {now} THEN 1 ELSE -1 END"
        self._as_seen = Table(LEASES.name, (*_SEEN, due), (), _SEEN_TYPES)
        self._announce = announce.format(_HOLDS)
        self._leases: OrderedDict[LineId, Lease | None] = OrderedDict()

    def remember(self, leases: Mapping[LineId, Lease | None]) -> None:
        self._leases.update(leases)
        while len(self._leases) > MAX_REMEMBERED:
            self._leases.popitem(last=False)

    async def commit(self, db: Connection, batches: Sequence[group.Packed]) -> group.Outcome | None:
        """`None`, with nothing written, when it takes a transaction."""
        lines, rows = group.named(batches)
        state = group.state_of(filter(None, map(self._leases.get, lines)))
        state.rows = {key: Row(*key[1:], b"", rev or 1) for key, rev in rows.items() if rev != 0}
        draft = Draft(state, group.NOW)
        try:
            for packed in batches:
                draft.write(packed.batch)
        except OncewardError:
            return None
        changes = group.changes(draft, state)
        if entries := [e for packed in batches for e in chain(*packed.appends)]:
            changes.append(group.appending(entries))
        if not _expressible(draft, changes):
            return None
        seen = sorted(map(_as_seen, state.leases.values()))
        standing = sorted((*key, rev or 0) for key, rev in rows.items() if rev != 0)
        # A row that is inserted needs no guard, since a duplicate fails the statement.
        absent = sorted(key for key, rev in rows.items() if rev == 0 and not draft.rows[key])
        # What is guessed missing is only looked for: if it is there, its lock would be out of turn.
        guards = [
            _Guard(LEASES, sorted(lines - state.leases.keys())),
            _Guard(ROWS, absent),
            _Guard(self._as_seen, seen, len(seen), True),
            _Guard(_AT_REVISION, standing, sum(map(bool, rows.values())), True, _COUNTED),
        ]
        if not await self._write(db, guards, changes, draft.hint):
            return None
        self.remember(draft.leases)
        return {}, draft.hint

    async def _write(
        self, db: Connection, guards: list[_Guard], changes: list[Change], hint: bool
    ) -> bool:
        args: Args = []
        holds = " AND ".join(
            f"(SELECT count({counted}) FROM {db.lookup(args, table, keys, lock)}) "
            f"= {db.bind(args, found)}"
            for table, keys, found, lock, counted in guards
            if keys
        )
        writes = [f"{queries.statement(db, args, c, c.rows, _HOLDS)} RETURNING 1" for c in changes]
        writes += [self._announce] if hint else []
        steps = "".join(f", write{n} AS ({sql})" for n, sql in enumerate(writes))
        # Counting each write makes them run in this order, which is the order of the locks.
        counts = "".join(f", (SELECT count(*) FROM write{n})" for n in range(len(writes)))
        sql = f"WITH guess AS (SELECT {holds or 'true'} AS holds){steps} SELECT {_HOLDS}{counts}"
        try:
            return bool((await db.fetch(sql, args))[0][0])
        except Exception as error:
            if db.lost_race(error):
                return False
            raise


def _as_seen(x: Lease) -> tuple[str | int, ...]:
    due = 0 if x.due_in is None else 1 if x.due_in > 0 else -1
    return x.scope, x.line, x.topic, x.epoch, x.holder, x.run, x.signals, due


def _expressible(draft: Draft, changes: list[Change]) -> bool:
    for name, new in draft.leases.items():
        old = draft.base.lease(name)
        # A due time that a batch leaves alone is not known exactly, so it cannot be rewritten.
        if old and new and old.due_in is not None and new.due_in == old.due_in:
            return False
        # A statement that waits for a holder's last write does not see the rows that it made.
        if old and new and old.holder and new.epoch != old.epoch:
            return False
    dropping = any(isinstance(write, Drop) for _, write in draft.edits)
    return not dropping and all(len(change.chunks()) == 1 for change in changes)
