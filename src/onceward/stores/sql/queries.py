"""Every statement that the SQL stores run, once for all dialects."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import attrgetter, itemgetter
from typing import Literal, NamedTuple

from onceward.stores.protocol import MAX_NAME, Drop, Lease, Query, Row
from onceward.stores.sql.connection import Args, Connection, Table, Values
from onceward.stores.sql.schema import BY_PARENT, BY_STATE, ENTRIES, LEASES, LISTED, ROWS
from onceward.stores.state import RowId

# A statement stays under SQLite's 32,766 parameters and, escaped, MariaDB's 16 MiB packet.
_MAX_ROWS = 2500
_MAX_BYTES = 4 * 1024 * 1024
_LARGEST = 2**63 - 1
_ROW = "kind, name, data, rev, parent, state, topic, sort_at"
_FENCES = Table(LEASES.name, (*LEASES.key, "epoch"), (), ("text", "text", "int"))
_BLOB = {table.name: (table.key + table.rest).index("data") for table in (ENTRIES, ROWS)}
_INSERT = {
    table.name: f"INSERT INTO {table.name} ({', '.join(table.key + table.rest)}) "
    for table in (ENTRIES, ROWS, LEASES)
}


class Change(NamedTuple):
    """One kind of write to one table. "offer" leaves a row that exists, and "delete" takes keys."""

    how: Literal["insert", "offer", "replace", "delete"]
    table: Table
    rows: Values

    def chunks(self) -> list[Values]:
        return _chunks(self.rows, None if self.how == "delete" else _BLOB.get(self.table.name))


def _chunks(rows: Values, blob: int | None = None) -> list[Values]:
    if len(rows) == 1:
        return [rows]
    chunks, start, size = [], 0, 0
    for index, row in enumerate(rows):
        more = 0 if blob is None else len(row[blob])
        if index - start == _MAX_ROWS or (size and size + more > _MAX_BYTES):
            chunks.append(rows[start:index])
            start, size = index, 0
        size += more
    return [*chunks, rows[start:]] if rows else []


def _bound(number: int) -> int:
    return max(0, min(number, _LARGEST))


def _list(db: Connection, args: Args, values: Iterable[str]) -> str:
    return f"({', '.join(db.bind(args, value) for value in values)})"


def _starts(db: Connection, args: Args, column: str, prefix: str) -> str:
    """Names sort by code point, so those with a prefix lie in one range of an index."""
    last = prefix + "\U0010ffff" * max(MAX_NAME - len(prefix), 1)
    return f"{column} BETWEEN {db.bind(args, prefix)} AND {db.bind(args, last)}"


def statement(db: Connection, args: Args, change: Change, rows: Values, only_if: str = "") -> str:
    how, table, _ = change
    if how == "delete":
        sql = f"DELETE FROM {table.name} WHERE {db.among(args, table, rows)}"
        return f"{sql} AND {only_if}" if only_if else sql
    sql = _INSERT[table.name] + db.values(args, table.types, rows)
    if only_if:
        sql += f" WHERE {only_if}"
    return sql if how == "insert" else sql + db.on_conflict(table, how == "replace")


async def apply(db: Connection, change: Change) -> None:
    for chunk in change.chunks():
        args: Args = []
        await db.execute(statement(db, args, change, chunk), args)


async def append_fenced(db: Connection, entries: Values, fences: Values) -> bool:
    """Insert entries in one statement if every `(scope, line, epoch)` is held.

    Returns False, with nothing written, when the slower path has to sort out the outcome.
    """
    if len(_chunks(entries, _BLOB[ENTRIES.name])) != 1:
        return False
    args: Args = []
    sql = (
        f"{_INSERT[ENTRIES.name]}SELECT * FROM ({db.values(args, ENTRIES.types, entries)}) AS fresh"
    )
    if fences:
        held = db.lookup(args, _FENCES, fences, lock=True)
        count = db.bind(args, len(fences))
        sql += f" WHERE (SELECT count(*) FROM {held} WHERE holder <> '') = {count}"
    try:
        return await db.execute(sql, args) > 0
    except Exception as error:
        if db.lost_race(error):
            return False
        raise


async def drop(db: Connection, stream: bytes, what: Drop) -> None:
    args: Args = []
    sql = f"DELETE FROM onceward_entries WHERE stream = {db.bind(args, stream)}"
    if what.part is not None:
        sql += f" AND part = {db.bind(args, what.part)}"
    if what.keep:
        sql += f" AND seq NOT IN ({', '.join(f'{seq:d}' for seq in what.keep)})"
    await db.execute(sql, args)


async def load(db: Connection, stream: bytes, after: int, limit: int | None) -> Values:
    args: Args = []
    sql = (
        "SELECT seq, part, kind, data FROM onceward_entries "
        f"WHERE stream = {db.bind(args, stream)} AND seq > {db.bind(args, _bound(after))} "
        "ORDER BY seq"
    )
    if limit is not None:
        sql += f" LIMIT {db.bind(args, _bound(limit))}"
    return await db.fetch(sql, args)


async def get(db: Connection, scope: str, kind: str, key: str) -> Row | None:
    args: Args = []
    rows = await db.fetch(
        f"SELECT {_ROW} FROM onceward_rows WHERE scope = {db.bind(args, scope)} "
        f"AND kind = {db.bind(args, kind)} AND name = {db.bind(args, key)}",
        args,
    )
    return Row(*rows[0]) if rows else None


async def find(db: Connection, scope: str, query: Query) -> list[Row]:
    args: Args = []
    return [Row(*row) for row in await db.fetch(_finding(db, args, scope, query), args)]


def _finding(db: Connection, args: Args, scope: str, query: Query) -> str:
    wanted = {
        "scope": scope,
        "kind": query.kind,
        "parent": query.parent,
        "state": query.state,
        "topic": query.topic,
    }
    terms = [f"{name} = {db.bind(args, v)}" for name, v in wanted.items() if v is not None]
    if query.past is not None:
        terms.append(db.past(args, "<" if query.newest_first else ">", *query.past))
    order = "sort_at DESC, name DESC" if query.newest_first else "sort_at, name"
    # The last term chooses the index. A parent has few rows, and a state may have most.
    if query.prefix is not None:
        terms.append(_starts(db, args, "name", query.prefix))
        order = "name"
    elif query.parent is not None:
        terms.append(BY_PARENT)
    else:
        terms.append(LISTED if query.state is None else BY_STATE)
    sql = f"SELECT {_ROW} FROM onceward_rows WHERE {' AND '.join(terms)} ORDER BY {order}"
    if query.limit is not None:
        sql += f" LIMIT {db.bind(args, _bound(query.limit))}"
    return sql


async def snapshot(
    db: Connection, scope: str, line: str, stream: bytes, wanted: Sequence[Query]
) -> tuple[Lease | None, Values, list[list[Row]]]:
    """One statement sees one moment. Its results are shaped like rows, and say what they are."""
    args: Args = []
    parts = [
        "SELECT -1, topic, holder, NULL AS data, epoch, run, line, scope, "
        f"due - {db.now(args)}, signals FROM {db.lookup(args, LEASES, [(scope, line)], False)}"
    ]
    parts += [
        f"SELECT {n}, {_ROW}, NULL FROM ({_finding(db, args, scope, query)}) AS found"
        for n, query in enumerate(wanted)
    ]
    parts.append(
        "SELECT -2, part, kind, data, seq, NULL, NULL, NULL, NULL, NULL "
        f"FROM onceward_entries WHERE stream = {db.bind(args, stream)}"
    )
    lease, entries, rows = None, [], [list[Row]() for _ in wanted]
    for found in await db.fetch(" UNION ALL ".join(parts), args):
        if (source := found[0]) == -2:
            entries.append((found[4], found[1], found[2], found[3]))
        elif source == -1:
            _, topic, holder, _, epoch, run, _, _, due_in, signals = found
            lease = Lease(scope, line, topic, epoch, holder, run, due_in, signals)
        else:
            rows[source].append(Row(*found[1:9]))
    entries.sort(key=itemgetter(0))
    for query, listed in zip(wanted, rows, strict=True):
        listed.sort(key=attrgetter("at", "key"), reverse=query.newest_first)
    return lease, entries, rows


async def lock_revisions(db: Connection, keys: Iterable[RowId]) -> dict[RowId, Row]:
    """The rows that exist among `keys`, with their revisions and without their contents."""
    revisions = {}
    for chunk in _chunks(sorted(keys)):
        args: Args = []
        sql = f"SELECT scope, kind, name, rev FROM {db.lookup(args, ROWS, chunk, lock=True)}"
        for scope, kind, key, rev in await db.fetch(sql, args):
            revisions[scope, kind, key] = Row(kind, key, b"", rev)
    return revisions


def _select_leases(db: Connection, args: Args) -> str:
    return f"SELECT scope, line, topic, epoch, holder, run, due - {db.now(args)}, signals FROM"


async def leases(db: Connection, keys: Iterable[tuple[str, str]], lock: bool) -> list[Lease]:
    found: list[Lease] = []
    for chunk in _chunks(sorted(set(keys))):
        args: Args = []
        sql = f"{_select_leases(db, args)} {db.lookup(args, LEASES, chunk, lock)}"
        found += [Lease(*row) for row in await db.fetch(sql, args)]
    return found


async def held(db: Connection, prefix: str) -> list[Lease]:
    args: Args = []
    sql = f"{_select_leases(db, args)} onceward_leases WHERE holder > ''"
    if prefix:
        sql += f" AND {_starts(db, args, 'holder', prefix)}"
    return [Lease(*row) for row in await db.fetch(sql, args)]


class Wanted(NamedTuple):
    """The leases that a claim asks for."""

    topics: Sequence[str]
    scope: str | None
    skip: Sequence[str]
    limit: int


async def due(db: Connection, wanted: Wanted, lock: bool) -> list[Lease]:
    topics, scope, skip, limit = wanted
    args: Args = []
    sql = f"{_select_leases(db, args)} onceward_leases WHERE due <= {db.now(args)}"
    sql += f" AND topic IN {_list(db, args, topics)}"
    if scope is not None:
        # Written as an expression so that no planner walks the scope's parked leases instead.
        sql += f" AND COALESCE(scope, '') = {db.bind(args, scope)}"
    if skip:
        sql += f" AND scope NOT IN {_list(db, args, skip)}"
    sql += f" ORDER BY due LIMIT {db.bind(args, _bound(limit))}{db.skip_locked if lock else ''}"
    return [Lease(*row) for row in await db.fetch(sql, args)]


async def wakes(db: Connection) -> Values:
    """Something that changes whenever a commit makes a lease want attention."""
    return await db.fetch("SELECT wakes FROM onceward_meta")
