"""Every statement that the SQL stores run, once for all dialects."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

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
_INSERT = {
    table.name: f"INSERT INTO {table.name} ({', '.join(table.key + table.rest)}) "
    for table in (ENTRIES, ROWS, LEASES)
}


def _chunks(rows: Values, blob: int | None = None) -> Iterator[Values]:
    start = size = 0
    for index, row in enumerate(rows):
        more = 0 if blob is None else len(row[blob])
        if index - start == _MAX_ROWS or (size and size + more > _MAX_BYTES):
            yield rows[start:index]
            start, size = index, 0
        size += more
    if rows:
        yield rows[start:]


def _bound(number: int) -> int:
    return max(0, min(number, _LARGEST))


def _list(db: Connection, args: Args, values: Iterable[str]) -> str:
    return f"({', '.join(db.bind(args, value) for value in values)})"


def _starts(db: Connection, args: Args, column: str, prefix: str) -> str:
    """Names sort by code point, so those with a prefix lie in one range of an index."""
    last = prefix + "\U0010ffff" * max(MAX_NAME - len(prefix), 1)
    return f"{column} BETWEEN {db.bind(args, prefix)} AND {db.bind(args, last)}"


async def insert(db: Connection, table: Table, rows: Values, on_conflict: str = "") -> None:
    columns = table.key + table.rest
    for chunk in _chunks(rows, columns.index("data") if "data" in columns else None):
        args: Args = []
        source = db.values(args, table.types, chunk)
        await db.execute(_INSERT[table.name] + source + on_conflict, args)


async def delete(db: Connection, table: Table, keys: Values) -> None:
    for chunk in _chunks(keys):
        args: Args = []
        await db.execute(f"DELETE FROM {table.name} WHERE {db.among(args, table, chunk)}", args)


async def append_fenced(db: Connection, entries: Values, epochs: dict[Any, int]) -> bool:
    """Insert entries in one statement if every `(scope, line)` is held at its epoch.

    Returns False, with nothing written, when the slower path has to sort out the outcome.
    """
    if not 0 < len(entries) <= _MAX_ROWS or sum(len(row[4]) for row in entries) > _MAX_BYTES:
        return False
    args: Args = []
    source = db.values(args, ENTRIES.types, entries)
    fences = [(*key, epoch) for key, epoch in sorted(epochs.items())]
    sql = f"{_INSERT[ENTRIES.name]}SELECT * FROM ({source}) AS fresh"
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
    return [Row(*row) for row in await db.fetch(sql, args)]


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
