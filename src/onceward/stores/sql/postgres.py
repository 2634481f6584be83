"""PostgreSQL through asyncpg, directly or behind a pooler in transaction mode."""

from __future__ import annotations

import asyncio
import itertools
import re
import ssl
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, ClassVar

from onceward.errors import require
from onceward.stores.errors import store_error
from onceward.stores.sql import schema
from onceward.stores.sql.connection import Args, Statement, Table, Values
from onceward.stores.sql.notifications import NotifyRelay
from onceward.stores.sql.remote import ANSWER_SECONDS, STALL_SECONDS, RemoteConnection, RemoteStore
from onceward.stores.sql.urls import invalid_url, parse_postgres

_CHANNEL = "onceward"
_SCHEMA_LOCK = int.from_bytes(b"onceward")
_NOW = "date_part('epoch', now())"
_TYPES = {"text": "text", "bytes": "bytea", "int": "bigint", "float": "float8", "due": "float8"}
# A prepared plan is kept while its table grows, so it must not be one that suits a small table.
_PLANNER_SETTINGS = "SET jit = off; SET plan_cache_mode = force_generic_plan" + "".join(
    f"; SET enable_{plan} = off"
    for plan in ("seqscan", "bitmapscan", "hashjoin", "mergejoin", "sort")
)
_MAX_JOINED = 8
"""More writes than this come only from a group that is too large for one statement."""
_RACES = ("23505", "40001", "40P01")  # Duplicate key, serialization failure, deadlock.
# By SQLSTATE, or by its first two characters.
_ERROR_KINDS = {
    "53100": "full",
    "25006": "read_only",
    "42501": "read_only",
    "XX001": "damaged",
    "XX002": "damaged",
    "42P01": "damaged",
    "3D000": "refused",
    "28": "refused",
    "42704": "url_invalid",
} | dict.fromkeys(("08", "53", "57", "58", "25P03", "55P03"), "unavailable")


@lru_cache(256)
def _numbered(sql: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)


@cache
def _select_parameters(types: tuple[str, ...], single: bool) -> str:
    """A SELECT of one row of parameters, or of one array for each column."""
    casts = [f"?::{_TYPES[kind]}" for kind in types]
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
def _select_by_key(table: Table, lock: bool) -> str:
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
    announce_wake = f"{RemoteConnection.announce_wake}; NOTIFY {_CHANNEL}"

    def __init__(self, raw: Any, pooled: bool) -> None:
        self.raw, self._pooled = raw, pooled

    async def prepare_session(self) -> None:
        if not self._pooled:
            await self.execute(_PLANNER_SETTINGS)

    async def fetch(self, sql: str, args: Sequence[Any] = ()) -> Values:
        rows: Values = await self.raw.fetch(_numbered(sql), *args)
        return rows

    async def execute(self, sql: str, args: Sequence[Any] = ()) -> int:
        count = (await self.raw.execute(_numbered(sql), *args)).rpartition(" ")[2]
        return int(count) if count.isdigit() else 0

    async def execute_all(self, writes: Sequence[Statement]) -> None:
        """In one statement, and so in one round trip."""
        if not 1 < len(writes) <= _MAX_JOINED:
            return await super().execute_all(writes)
        writes = writes[
            ::-1
        ]  # The server runs them last to first, and locks must keep their order.
        joined = ", ".join([f"w{n} AS ({sql})" for n, (sql, _) in enumerate(writes)])
        await self.execute(f"WITH {joined} SELECT", [x for _, args in writes for x in args])

    async def begin(self) -> None:
        await self.raw.execute(
            "BEGIN ISOLATION LEVEL READ COMMITTED; "
            f"SET LOCAL idle_in_transaction_session_timeout = '{STALL_SECONDS}s'"
        )

    async def lock_schema(self) -> None:
        await self.raw.execute(f"SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})")

    def lost_race(self, error: Exception) -> bool:
        return getattr(error, "sqlstate", None) in _RACES

    def now(self, args: Args) -> str:
        return _NOW

    def values(self, args: Args, types: Sequence[str], rows: Values) -> str:
        args += rows[0] if len(rows) == 1 else zip(*rows, strict=True)
        return _select_parameters(types, len(rows) == 1)

    def lookup(self, args: Args, table: Table, keys: Values, lock: bool) -> str:
        # A lateral subquery probes the index key by key, which fixes the order of the locks.
        source = self.values(args, table.types[: len(table.key)], keys)
        return f"({source}) AS wanted, LATERAL ({_select_by_key(table, lock)}) AS found"

    def usable(self) -> bool:
        return not self.raw.is_closed()

    def abort(self) -> None:
        self.raw.terminate()

    async def close(self) -> None:
        await self.raw.close()


class PostgresStore(RemoteStore):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._driver = require("asyncpg", "postgres")
        self._dsn, self.connect_seconds, self._tls_advice = parse_postgres(url)
        self._pooled: bool | None = None
        """Behind a pooler, a session keeps neither its prepared statements nor its LISTEN."""
        self.relay = NotifyRelay(lambda: self.listen(lambda: None))

    async def _log_in(self) -> PostgresConnection:
        if self._pooled is None:
            # A pooler makes up the process id that it sends at login.
            probe = await self._connect_driver(cached_statements=0)
            try:
                backend = await probe.fetchval("SELECT pg_backend_pid()")
                self._pooled = bool(backend != probe.get_server_pid())
            finally:
                probe.terminate()
        raw = await self._connect_driver(cached_statements=0 if self._pooled else 200)
        return PostgresConnection(raw, self._pooled)

    async def _connect_driver(self, cached_statements: int) -> Any:
        try:
            return await self._driver.connect(
                self._dsn,
                timeout=self.connect_seconds,
                statement_cache_size=cached_statements,
                max_cached_statement_lifetime=0,
            )
        except OSError as error:
            cut_off = isinstance(error, ssl.SSLEOFError)
            if (isinstance(error, ssl.SSLError) and not cut_off) or "rejected SSL" in str(error):
                raise self._insecure(error, self._tls_advice) from error
            raise
        except self._driver.ClientConfigurationError as error:
            raise store_error(self.url, "url_invalid", error) from None
        except (ValueError, OverflowError):
            # These messages can quote the password.
            raise invalid_url("has a port or an option that PostgreSQL's driver refuses") from None

    async def _watch(self) -> None:
        if self._pooled:
            return await super()._watch()
        db = await self._new_connection()
        try:
            async with asyncio.timeout(ANSWER_SECONDS[0]):
                await db.raw.add_listener(_CHANNEL, lambda *_: self._listeners.hint())
            self._listeners.hint()
            await self.relay.serve(db.raw, ANSWER_SECONDS[0])
        except BaseException as error:
            self._abandon(db, error)

    def _kind_of(self, error: Exception) -> str:
        if state := getattr(error, "sqlstate", None):
            return _ERROR_KINDS.get(state) or _ERROR_KINDS.get(state[:2], "failed")
        # The driver reports a connection that died between two statements as a client error.
        lost = self._driver.InterfaceError | self._driver.InternalClientError
        return "unavailable" if isinstance(error, lost) else "failed"
