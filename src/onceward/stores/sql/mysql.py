"""MySQL, MariaDB and TiDB through asyncmy.

Names are stored as VARBINARY, since the three share no collation that compares exactly.
"""

from __future__ import annotations

import ssl
import time
from collections.abc import Sequence
from typing import Any, ClassVar
from urllib.parse import parse_qsl, unquote, urlsplit

from onceward.errors import require
from onceward.stores.protocol import MAX_NAME
from onceward.stores.sql.connection import Args, Table, Values
from onceward.stores.sql.remote import STALL_SECONDS, RemoteConnection, RemoteStore, invalid_url
from onceward.stores.sql.schema import PARTIAL_INDEXES

_NOW = "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6)"
_SCHEMA_LOCK = "CONCAT('onceward ', MD5(DATABASE()))"
_INDEX_EXISTS = 1061
_RACES = (1062, 1213, 9007)  # Duplicate key, deadlock, and TiDB's write conflict.
_TROUBLES = {
    code: kind
    for kind, codes in {
        "full": (1021, 1114),
        "read_only": (1036, 1142, 1290, 1792, 1836),
        "damaged": (1034, 1146, 1194, 1712, 1877, 1932),
        "refused": (1044, 1045, 1049, 1698),
        "unavailable": (0, 1040, 1053, 1205, 1317, 1927, 2002, 2003, 2006, 2013, 2014, 2055, 4031),
    }.items()
    for code in codes
}


def _code(error: Exception) -> int | None:
    return error.args[0] if error.args and isinstance(error.args[0], int) else None


class MysqlConnection(RemoteConnection):
    column_types: ClassVar = dict.fromkeys(PARTIAL_INDEXES, "") | {
        "name": f"VARBINARY({4 * MAX_NAME}) NOT NULL",
        "digest": "BINARY(16) NOT NULL",
        "blob": "MEDIUMBLOB NOT NULL",
        "table": " ENGINE = InnoDB ROW_FORMAT = DYNAMIC",
    }
    has_meta = (
        "SELECT 1 FROM information_schema.tables "
        "WHERE table_name = 'onceward_meta' AND table_schema = DATABASE()"
    )
    appends_in_one_statement = False

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        self._in_transaction = self._locks_schema = False
        if "TiDB" in raw.server_version:
            self.skip_locked = " FOR UPDATE"  # It has no SKIP LOCKED, so claimers take turns.

    async def fetch(self, sql: str, args: Sequence[Any] = ()) -> Values:
        cursor = self.raw.cursor()
        await cursor.execute(sql, tuple(args) or None)
        names = [column[0] != "data" for column in cursor.description]
        return [
            [
                value.decode() if is_name and isinstance(value, bytes) else value
                for is_name, value in zip(names, row, strict=True)
            ]
            for row in await cursor.fetchall()
        ]

    async def execute(self, sql: str, args: Sequence[Any] = ()) -> int:
        # A cursor would fetch and log warnings, such as MySQL 8's on each use of VALUES().
        try:
            count: int = await self.raw.query(self.raw.cursor().mogrify(sql, tuple(args) or None))
        except Exception as error:
            if _code(error) == _INDEX_EXISTS:  # MySQL has no CREATE INDEX IF NOT EXISTS.
                return 0
            raise
        return count

    async def begin(self) -> None:
        await self.execute("BEGIN /*T! PESSIMISTIC */")  # Only TiDB reads the comment.
        self.clock = (await self.fetch(f"SELECT {_NOW}"))[0][0]
        self._in_transaction = True

    async def end(self, how: str) -> None:
        self._in_transaction = False
        await self.execute(how)
        if self._locks_schema:
            self._locks_schema = False
            await self.fetch(f"SELECT RELEASE_LOCK({_SCHEMA_LOCK})")

    async def lock_schema(self) -> None:
        while not self._locks_schema:
            self._locks_schema = (await self.fetch(f"SELECT GET_LOCK({_SCHEMA_LOCK}, 60)"))[0][0]

    def lost_race(self, error: Exception) -> bool:
        return _code(error) in _RACES

    def bind(self, args: Args, value: Any) -> str:
        args.append(value)
        return "%s"

    def now(self, args: Args) -> str:
        return self.bind(args, self.clock) if self._in_transaction else _NOW

    def _tuples(self, args: Args, types: Sequence[str], rows: Values) -> str:
        self._flatten(args, types, rows)
        return ",".join([f"({','.join(['%s'] * len(types))})"] * len(rows))

    def values(self, args: Args, types: Sequence[str], rows: Values) -> str:
        return "VALUES " + self._tuples(args, types, rows)

    def among(self, args: Args, table: Table, keys: Values) -> str:
        # MariaDB scans the table for a one-element list of tuples, and joins a long one.
        self._flatten(args, table.types[: len(table.key)], keys)
        return " OR ".join([" AND ".join(f"{name} = %s" for name in table.key)] * len(keys))

    def lookup(self, args: Args, table: Table, keys: Values, lock: bool) -> str:
        found = f"{table.name} FORCE INDEX (PRIMARY) WHERE {self.among(args, table, keys)}"
        return f"{found} FOR UPDATE" if lock else found

    def past(self, args: Args, sign: str, at: float, key: str) -> str:
        args += at, at, key
        return f"(sort_at {sign} %s OR sort_at = %s AND name {sign} %s)"

    def on_conflict(self, table: Table, replace: bool) -> str:
        changes = [f"{column} = VALUES({column})" for column in table.rest]
        unchanged = f"{table.key[-1]} = {table.key[-1]}"
        return f" ON DUPLICATE KEY UPDATE {', '.join(changes) if replace else unchanged}"

    def usable(self) -> bool:
        return self.raw.connected and time.monotonic() - self.idle_since < STALL_SECONDS / 2

    def abort(self) -> None:
        self.raw.close()

    async def close(self) -> None:
        await self.raw.ensure_closed()


class MysqlStore(RemoteStore):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._driver = require("asyncmy", "mysql")
        parts = urlsplit(url)
        self._options = dict(parse_qsl(parts.query, keep_blank_values=True))
        if set(self._options) - {"ssl", "ssl_ca", "unix_socket"} or self._options.get(
            "ssl", "on"
        ) not in ("on", "off"):
            raise invalid_url("has an option other than ssl=on, ssl_ca=FILE and unix_socket=FILE")
        if not parts.path.strip("/"):
            raise invalid_url("names no database")
        try:
            port = parts.port
        except ValueError:
            raise invalid_url("has no valid port") from None
        self._address = {
            "host": parts.hostname,
            "port": port or 3306,
            "user": unquote(parts.username or ""),
            "password": unquote(parts.password or "").encode(),
            "database": unquote(parts.path.strip("/")),
            "unix_socket": self._options.get("unix_socket"),
        }

    async def _dial(self) -> MysqlConnection:
        authority = self._options.get("ssl_ca")
        secure = authority or self._options.get("ssl") == "on"
        raw = await self._driver.connect(
            **self._address,
            ssl=ssl.create_default_context(cafile=authority) if secure else None,
            charset="utf8mb4",
            autocommit=True,
            sql_mode="STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION",
            # The one idle timeout that all three servers have also ends idle connections.
            init_command=f"SET SESSION wait_timeout = {STALL_SECONDS}",
        )
        db = MysqlConnection(raw)
        try:
            await db.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        except BaseException:
            db.abort()
            raise
        return db

    def _kind_of(self, error: Exception) -> str:
        code = _code(error)
        return "failed" if code is None else _TROUBLES.get(code, "failed")
