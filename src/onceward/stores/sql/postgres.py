"""PostgreSQL through asyncpg, directly or behind a pooler in transaction mode."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar

from onceward.errors import require
from onceward.stores.protocol import Lease, Query, Snapshot
from onceward.stores.sql import group, schema
from onceward.stores.sql.connection import Args, Connection, Table, Values
from onceward.stores.sql.guess import Guesser
from onceward.stores.sql.remote import (
    CONNECT_SECONDS,
    STALL_SECONDS,
    RemoteConnection,
    RemoteStore,
    invalid_url,
)

_CHANNEL = "onceward"
_ANNOUNCE_IF = f"{Connection.announce} WHERE {{}} RETURNING pg_notify('{_CHANNEL}', '')"
_SCHEMA_LOCK = int.from_bytes(b"onceward")
_NOW = "date_part('epoch', now())"
_TYPES = {"text": "text", "bytes": "bytea", "int": "bigint", "float": "float8", "due": "float8"}
# A prepared plan is kept while its table grows, so it must not be one that suits a small table.
_LASTING_PLANS = "SET jit = off; SET plan_cache_mode = force_generic_plan" + "".join(
    f"; SET enable_{plan} = off"
    for plan in ("seqscan", "bitmapscan", "hashjoin", "mergejoin", "sort")
)
_RACES = ("23505", "40001", "40P01")
# By SQLSTATE, or by its first two characters.
_TROUBLES = {
    "53100": "full",
    "25006": "read_only",
    "42501": "read_only",
    "XX001": "damaged",
    "XX002": "damaged",
    "42P01": "damaged",
    "3D000": "refused",
    "28": "refused",
} | dict.fromkeys(("08", "53", "57", "58", "25P03", "55P03"), "unavailable")


@cache
def _source(first: int, types: tuple[str, ...], single: bool) -> str:
    casts = [f"${n}::{_TYPES[kind]}" for n, kind in enumerate(types, first)]
    names = [f"c{n}" for n in range(len(types))]
    columns = ", ".join(
        f"{f'{_NOW} + ' if kind == 'due' else ''}{cast if single else name} AS {name}"
        for kind, cast, name in zip(types, casts, names, strict=True)
    )
    if single:
        return f"SELECT {columns}"
    # The subqueries hide the arrays' lengths, so the server keeps one plan and stops replanning.
    arrays = ", ".join(f"(SELECT {cast}[])" for cast in casts)
    return f"SELECT {columns} FROM unnest({arrays}) AS batch ({', '.join(names)})"


@cache
def _probe(table: Table, lock: bool) -> str:
    match = " AND ".join(f"{name} = c{n}" for n, name in enumerate(table.key))
    return f"SELECT * FROM {table.name} WHERE {match} {'FOR UPDATE' if lock else 'OFFSET 0'}"


class PostgresConnection(RemoteConnection):
    column_types: ClassVar = schema.PARTIAL_INDEXES | {
        "name": 'TEXT COLLATE "C" NOT NULL',
        "digest": "BYTEA NOT NULL",
        "blob": "BYTEA NOT NULL",
        "table": "",
    }
    has_meta = (
        "SELECT 1 FROM pg_tables "
        "WHERE tablename = 'onceward_meta' AND schemaname = current_schema()"
    )
    announce = f"{RemoteConnection.announce}; NOTIFY {_CHANNEL}"

    def __init__(self, raw: Any) -> None:
        self.raw = raw

    async def fetch(self, sql: str, args: Sequence[Any] = ()) -> Values:
        rows: Values = await self.raw.fetch(sql, *args)
        return rows

    async def execute(self, sql: str, args: Sequence[Any] = ()) -> int:
        count = (await self.raw.execute(sql, *args)).rpartition(" ")[2]
        return int(count) if count.isdigit() else 0

    async def begin(self) -> None:
        await self.raw.execute(
            "BEGIN ISOLATION LEVEL READ COMMITTED; "
            f"SET LOCAL idle_in_transaction_session_timeout = '{STALL_SECONDS}s'"
        )

    async def lock_schema(self) -> None:
        await self.raw.execute(f"SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})")

    def lost_race(self, error: Exception) -> bool:
        return getattr(error, "sqlstate", None) in _RACES

    def bind(self, args: Args, value: Any) -> str:
        args.append(value)
        return f"${len(args)}"

    def now(self, args: Args) -> str:
        return _NOW

    def values(self, args: Args, types: Sequence[str], rows: Values) -> str:
        source = _source(len(args) + 1, types, len(rows) == 1)
        args += rows[0] if len(rows) == 1 else zip(*rows, strict=True)
        return source

    def lookup(self, args: Args, table: Table, keys: Values, lock: bool) -> str:
        # A lateral subquery probes the index key by key, which fixes the order of the locks.
        source = self.values(args, table.types[: len(table.key)], keys)
        return f"({source}) AS wanted, LATERAL ({_probe(table, lock)}) AS found"

    def usable(self) -> bool:
        return not self.raw.is_closed()

    def abort(self) -> None:
        self.raw.terminate()

    async def close(self) -> None:
        await self.raw.close(timeout=1)


class PostgresStore(RemoteStore):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._driver = require("asyncpg", "postgres")
        self._dsn = url
        self._pooled: bool | None = None
        self._guesser = Guesser(_NOW, _ANNOUNCE_IF)

    async def _commit_on(self, db: Connection, packed: list[group.Packed]) -> group.Outcome:
        plain = all(batch.only_appends for batch in packed)
        if not plain and (outcome := await self._guesser.commit(db, packed)):
            return outcome
        return await group.commit(db, packed, self._guesser.remember)

    async def leases(self, lines: Sequence[tuple[str, str]]) -> list[Lease]:
        return self._noted(await super().leases(lines))

    async def snapshot(self, scope: str, line: str, wanted: Sequence[Query]) -> Snapshot:
        found = await super().snapshot(scope, line, wanted)
        self._guesser.remember({(scope, line): found.lease})
        return found

    async def claim(self, *args: Any, **options: Any) -> list[Lease]:
        return self._noted(await super().claim(*args, **options))

    def _noted(self, leases: list[Lease]) -> list[Lease]:
        self._guesser.remember({(lease.scope, lease.line): lease for lease in leases})
        return leases

    async def _dial(self) -> PostgresConnection:
        if self._pooled is None:
            # A pooler makes up the process id that it greets with. Behind one, a session keeps
            # neither its prepared statements nor its LISTEN.
            probe = await self._open_connection(prepare=False)
            try:
                backend = await probe.fetchval("SELECT pg_backend_pid()")
                self._pooled = backend != probe.get_server_pid()
            finally:
                probe.terminate()
        db = PostgresConnection(await self._open_connection(prepare=not self._pooled))
        if not self._pooled:
            try:
                await db.execute(_LASTING_PLANS)
            except BaseException:
                db.abort()
                raise
        return db

    async def _open_connection(self, prepare: bool) -> Any:
        try:
            return await self._driver.connect(
                self._dsn,
                timeout=CONNECT_SECONDS,
                statement_cache_size=200 if prepare else 0,
                max_cached_statement_lifetime=0,
            )
        except (ValueError, OverflowError):
            # The driver's message can quote the password.
            raise invalid_url("has a port or an option that PostgreSQL's driver refuses") from None

    async def _watch(self) -> None:
        if self._pooled:
            return await super()._watch()
        lost = asyncio.Event()
        db = None
        try:
            db = await self._dial()
            db.raw.add_termination_listener(lambda _: lost.set())
            await db.raw.add_listener(_CHANNEL, lambda *_: self._hint())
            self._hint()
            await lost.wait()
        except Exception as error:
            raise self._explain(error) from error
        finally:
            if db:
                db.abort()

    def _kind_of(self, error: Exception) -> str:
        if state := getattr(error, "sqlstate", None):
            return _TROUBLES.get(state) or _TROUBLES.get(state[:2], "failed")
        # The driver reports a connection that died between two statements as a client error.
        lost = self._driver.InterfaceError | self._driver.InternalClientError
        return "unavailable" if isinstance(error, lost) else "failed"
