"""Every statement that the SQL stores run, once for all dialects."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import attrgetter, itemgetter
from typing import NamedTuple

from onceward.stores.protocol import MAX_NAME, Drop, Lease, Query, Row
from onceward.stores.sql.compression import stream_key
from onceward.stores.sql.connection import Args, Connection, Statement, Table, Values
from onceward.stores.sql.schema import BY_PARENT, BY_STATE, ENTRIES, LEASES, LISTED, ROWS
from onceward.stores.state import RowId

# These keep a statement under SQLite's 32,766 parameters and MariaDB's 16 MiB packet.
_MAX_ROWS = 2500
_MAX_BYTES = 4 * 1024 * 1024
_LARGEST = 2**63 - 1
_LISTING_ORDER = attrgetter("at", "key")
_ROW = "kind, name, data, rev, parent, state, topic, sort_at"
_FENCES = Table(LEASES.name, (*LEASES.key, "epoch", "holder"), (), ("text", "text", "int", "text"))
_DATA_COLUMN = {table.name: (table.key + table.rest).index("data") for table in (ENTRIES, ROWS)}
_INSERT = {
    table.name: f"INSERT INTO {table.name} ({', '.join(table.key + table.rest)}) "
    for table in (ENTRIES, ROWS, LEASES)
}


def _chunks(rows: Values, data_column: int | None = None) -> list[Values]:
    """`rows`, split into as many as fit in one statement."""
    if len(rows) < 2:
        return [rows] if rows else []
    chunks, start, size = [], 0, 0
    for index, row in enumerate(rows):
        more = 0 if data_column is None else len(row[data_column])
        if index - start == _MAX_ROWS or (size and size + more > _MAX_BYTES):
            chunks.append(rows[start:index])
            start, size = index, 0
        size += more
    return [*chunks, rows[start:]]


def _as_bigint(number: int) -> int:
    return max(0, min(number, _LARGEST))


def _list(args: Args, values: Sequence[str]) -> str:
    args += values
    return f"({', '.join('?' * len(values))})"


def _starts_with(args: Args, column: str, prefix: str) -> str:
    """Names sort by code point, so those with a prefix lie in one range of an index."""
    args += prefix, prefix + "\U0010ffff" * max(MAX_NAME - len(prefix), 1)
    return f"{column} BETWEEN ? AND ?"


def _limit(args: Args, limit: int | None) -> str:
    args.append(_LARGEST if limit is None else _as_bigint(limit))
    return "LIMIT ?"


def insert(db: Connection, table: Table, rows: Values, on_conflict: str = "") -> list[Statement]:
    statements: list[Statement] = []
    for chunk in _chunks(rows, _DATA_COLUMN.get(table.name)):
        args: Args = []
        source = db.values(args, table.types, chunk)
        statements.append((_INSERT[table.name] + source + on_conflict, args))
    return statements


def delete(db: Connection, table: Table, keys: Values) -> list[Statement]:
    statements: list[Statement] = []
    for chunk in _chunks(keys):
        args: Args = []
        statements.append((f"DELETE FROM {table.name} WHERE {db.among(args, table, chunk)}", args))
    return statements


async def append_fenced(db: Connection, entries: Values, fences: Values) -> bool:
    """Insert entries in one statement if every `(scope, line, epoch, holder)` is held.

    Returns False and writes nothing if one is not, if a position is taken, or if they do not fit.
    """
    if len(_chunks(entries, _DATA_COLUMN[ENTRIES.name])) != 1:
        return False
    args: Args = []
    source = db.values(args, ENTRIES.types, entries)
    sql = f"{_INSERT[ENTRIES.name]}SELECT * FROM ({source}) AS fresh"
    if fences:
        held = db.lookup(args, _FENCES, fences, lock=True)
        sql += f" WHERE (SELECT count(*) FROM {held} WHERE holder <> '') = ?"
        args.append(len(fences))
    try:
        return await db.execute(sql, args) > 0
    except Exception as error:
        if db.lost_race(error):
            return False
        raise


async def drop(db: Connection, stream: bytes, what: Drop) -> None:
    args: Args = [stream]
    sql = "DELETE FROM onceward_entries WHERE stream = ?"
    if what.part is not None:
        sql += f" AND part IN {_list(args, [what.part])}"
    if what.keep:
        sql += f" AND seq NOT IN ({', '.join(f'{seq:d}' for seq in what.keep)})"
    await db.execute(sql, args)


async def load(db: Connection, stream: bytes, after: int, limit: int | None) -> Values:
    args: Args = []
    return await db.fetch(_select_entries(args, stream, after, limit), args)


def _select_entries(args: Args, stream: bytes, after: int, limit: int | None) -> str:
    args += stream, _as_bigint(after)
    sql = "SELECT seq, part, kind, data FROM onceward_entries WHERE stream = ? AND seq > ?"
    return f"{sql} ORDER BY seq {_limit(args, limit)}"


async def get(db: Connection, scope: str, kind: str, key: str) -> Row | None:
    sql = f"SELECT {_ROW} FROM onceward_rows WHERE scope = ? AND kind = ? AND name = ?"
    rows = await db.fetch(sql, (scope, kind, key))
    return Row(*rows[0]) if rows else None


async def find(db: Connection, scope: str, query: Query) -> list[Row]:
    args: Args = []
    return [Row(*row) for row in await db.fetch(_select_rows(db, args, scope, query), args)]


def _select_rows(db: Connection, args: Args, scope: str, query: Query) -> str:
    terms = ["scope = ? AND kind = ?"]
    args += scope, query.kind
    for name, value in ("parent", query.parent), ("state", query.state), ("topic", query.topic):
        if value is not None:
            terms.append(f"{name} = ?")
            args.append(value)
    if query.past is not None:
        terms.append(db.past(args, "<" if query.newest_first else ">", *query.past))
    order = "sort_at DESC, name DESC" if query.newest_first else "sort_at, name"
    # The last term chooses the index. A parent has fewer rows than a state, so it is preferred.
    if query.prefix is not None:
        terms.append(_starts_with(args, "name", query.prefix))
        order = "name"
    elif query.parent is not None:
        terms.append(BY_PARENT)
    else:
        terms.append(LISTED if query.state is None else BY_STATE)
    sql = f"SELECT {_ROW} FROM onceward_rows WHERE {' AND '.join(terms)}"
    return f"{sql} ORDER BY {order} {_limit(args, query.limit)}"


class Moment(NamedTuple):
    lease: Lease | None
    rows: list[list[Row]]
    entries: Values
    earlier_entries: int


async def snapshot(
    db: Connection,
    scope: str,
    line: str,
    wanted: Sequence[Query],
    after: int = 0,
    limit: int | None = None,
) -> Moment:
    """Read in one statement, so that it is all from one moment. Entries up to `after` are counted.

    The first column says what a result is: n a row of query n, -1 the lease, -2 an entry, and -3
    that count.
    """
    stream = stream_key(scope, line)
    args: Args = []
    parts = [
        "SELECT -1, topic, holder, NULL AS data, epoch, run, line, scope, "
        f"due - {db.now(args)}, signals FROM {db.lookup(args, LEASES, [(scope, line)], False)}"
    ]
    parts += [
        f"SELECT {n}, {_ROW}, NULL FROM ({_select_rows(db, args, scope, query)}) AS found"
        for n, query in enumerate(wanted)
    ]
    blanks = ", ".join(["NULL"] * 5)
    page = _select_entries(args, stream, after, limit)
    parts.append(f"SELECT -2, part, kind, data, seq, {blanks} FROM ({page}) AS page")
    if after:
        args += stream, after
        parts.append(
            f"SELECT -3, NULL, NULL, NULL, count(*), {blanks} "
            "FROM onceward_entries WHERE stream = ? AND seq <= ?"
        )
    lease, entries, earlier, rows = None, [], 0, [list[Row]() for _ in wanted]
    for found in await db.fetch(" UNION ALL ".join(parts), args):
        if (source := found[0]) == -2:
            entries.append((found[4], found[1], found[2], found[3]))
        elif source == -3:
            earlier = found[4]
        elif source == -1:
            _, topic, holder, _, epoch, run, _, _, due_in, signals = found
            lease = Lease(scope, line, topic, epoch, holder, run, due_in, signals)
        else:
            rows[source].append(Row(*found[1:9]))
    entries.sort(key=itemgetter(0))
    for query, listed in zip(wanted, rows, strict=True):
        listed.sort(key=_LISTING_ORDER, reverse=query.newest_first)
    return Moment(lease, rows, entries, earlier)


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
        sql += f" AND {_starts_with(args, 'holder', prefix)}"
    return [Lease(*row) for row in await db.fetch(sql, args)]


class Claim(NamedTuple):
    """The leases that a claim asks for."""

    topics: Sequence[str]
    scope: str | None
    skip: Sequence[str]
    limit: int


async def due(db: Connection, wanted: Claim, lock: bool) -> list[Lease]:
    topics, scope, skip, limit = wanted
    args: Args = []
    sql = f"{_select_leases(db, args)} onceward_leases WHERE due <= {db.now(args)}"
    sql += f" AND topic IN {_list(args, topics)}"
    if scope is not None:
        # Written as an expression so that no planner walks the scope's parked leases instead.
        sql += f" AND COALESCE(scope, '') IN {_list(args, [scope])}"
    if skip:
        sql += f" AND scope NOT IN {_list(args, skip)}"
    sql += f" ORDER BY due {_limit(args, limit)}{db.skip_locked if lock else ''}"
    return [Lease(*row) for row in await db.fetch(sql, args)]


async def wake_count(db: Connection) -> Values:
    """A counter that every commit raises if it wakes a line or gives it a due time."""
    return await db.fetch("SELECT wakes FROM onceward_meta")
