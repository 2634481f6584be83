"""Compare-and-sets in one PostgreSQL statement, where a transaction takes seven round trips.

The batches are judged against a guess: their rows stand where expected, and their leases are as
this process last saw them. The statement locks both, and writes only if the guess holds. A wrong
guess costs one round trip, and the transaction then gives the verdict.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import chain

from onceward.errors import OncewardError
from onceward.stores.protocol import Drop, Lease, Row
from onceward.stores.sql import group, queries
from onceward.stores.sql.connection import Args, Connection, Table, Values
from onceward.stores.sql.queries import Change
from onceward.stores.sql.schema import LEASES, ROWS
from onceward.stores.state import Draft, LineId

MAX_REMEMBERED = 2048
# Without the sum, the revision would admit the partial indexes, which suit no lookup by key.
_AT_REVISION = Table(ROWS.name, (*ROWS.key, "rev + 0"), (), ("text", "text", "text", "int"))
_SEEN = (*LEASES.key, "topic", "epoch", "holder", "run", "signals")
_SEEN_TYPES = (*LEASES.types[:-1], "int")
_HOLDS = "(SELECT holds FROM guess)"

_Guard = tuple[Table, Values, int]
"""Among these keys, exactly this many must be found."""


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
        standing = sorted((*key, rev) for key, rev in rows.items() if rev)
        # A row that is inserted needs no guard, since a duplicate fails the statement.
        absent = sorted(key for key, rev in rows.items() if rev == 0 and not draft.rows[key])
        guards: list[_Guard] = [
            (self._as_seen, seen, len(seen)),
            (LEASES, sorted(lines - state.leases.keys()), 0),
            (_AT_REVISION, standing, len(standing)),
            (ROWS, absent, 0),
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
            f"(SELECT count(*) FROM {db.lookup(args, table, keys, True)}) = {db.bind(args, count)}"
            for table, keys, count in guards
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
    dropping = any(isinstance(write, Drop) for _, write in draft.edits)
    return not dropping and all(len(change.chunks()) == 1 for change in changes)
