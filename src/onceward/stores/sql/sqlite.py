"""SQLite. Reads run on the event loop, since WAL readers never wait.

A thread writes, unless one of the last two writes was quicker than a few hand-offs to it. The next
then runs on the loop, and goes to the thread if it would have to wait for another process.
"""

from __future__ import annotations

import os
import sqlite3
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from errno import EACCES, EDQUOT, ENOSPC, EPERM, EROFS
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any, ClassVar

from onceward.errors import OncewardError
from onceward.stores.protocol import Unavailable
from onceward.stores.sql import schema
from onceward.stores.sql.connection import Args, Connection, Operation, T, Table, Values
from onceward.stores.sql.store import Done, SqlStore

BUSY_SECONDS = 60.0
QUICK_SECONDS = 0.0005
_BUSY = sqlite3.SQLITE_BUSY
_CREATING = threading.Lock()
_SQLITE_TROUBLES = {
    sqlite3.SQLITE_BUSY: "unavailable",
    sqlite3.SQLITE_PROTOCOL: "unavailable",
    sqlite3.SQLITE_FULL: "full",
    sqlite3.SQLITE_READONLY: "read_only",
    sqlite3.SQLITE_PERM: "read_only",
    sqlite3.SQLITE_CANTOPEN: "read_only",
    sqlite3.SQLITE_CORRUPT: "damaged",
    sqlite3.SQLITE_NOTADB: "damaged",
}
_OS_TROUBLES = dict.fromkeys((ENOSPC, EDQUOT), "full") | dict.fromkeys(
    (EACCES, EPERM, EROFS), "read_only"
)


@cache
def _matched(table: Table) -> str:
    match = " AND ".join(f"{name} = column{n}" for n, name in enumerate(table.key, 1))
    return f"{table.name} ON {match}"


class SqliteConnection(Connection):
    """Its coroutines never suspend, so a thread can run them without an event loop."""

    column_types: ClassVar = schema.PARTIAL_INDEXES | {
        "name": "TEXT NOT NULL",
        "digest": "BLOB NOT NULL",
        "blob": "BLOB NOT NULL",
        "table": "",
    }
    has_meta = "SELECT 1 FROM sqlite_master WHERE name = 'onceward_meta'"
    skip_locked = ""
    patience = BUSY_SECONDS

    def __init__(self, path: Path | str) -> None:
        self.raw = sqlite3.connect(
            path, timeout=0, isolation_level=None, check_same_thread=False, cached_statements=64
        )

    def _run(self, sql: str, args: Sequence[Any]) -> sqlite3.Cursor:
        # SQLite's own busy handler backs off to 100 ms, which starves a writer among busy ones,
        # and it is not called at all when two processes switch a new file to WAL.
        waited, pause = 0.0, 0.0001
        while True:
            try:
                return self.raw.execute(sql, args)
            except sqlite3.OperationalError as error:
                if _code(error) != _BUSY or waited >= self.patience:
                    raise
            time.sleep(pause)
            waited, pause = waited + pause, min(pause * 1.5, 0.002)

    async def fetch(self, sql: str, args: Sequence[Any] = ()) -> Values:
        return self._run(sql, args).fetchall()

    async def execute(self, sql: str, args: Sequence[Any] = ()) -> int:
        return self._run(sql, args).rowcount

    async def begin(self) -> None:
        self._run("BEGIN IMMEDIATE", ())
        self.clock = time.time()

    async def lock_schema(self) -> None:
        """A write transaction already excludes every other."""

    def lost_race(self, error: Exception) -> bool:
        # A transaction has no rivals, so a duplicate inside one would only recur.
        return isinstance(error, sqlite3.IntegrityError) and not self.raw.in_transaction

    def bind(self, args: Args, value: Any) -> str:
        args.append(value)
        return "?"

    def now(self, args: Args) -> str:
        return self.bind(args, self.clock if self.raw.in_transaction else time.time())

    def values(self, args: Args, types: Sequence[str], rows: Values) -> str:
        self._flatten(args, types, rows)
        marks = "(?" + ",?" * (len(types) - 1) + ")"
        return f"VALUES {marks}" + f",{marks}" * (len(rows) - 1)

    def lookup(self, args: Args, table: Table, keys: Values, lock: bool) -> str:
        source = self.values(args, table.types[: len(table.key)], keys)
        return f"({source}) CROSS JOIN {_matched(table)}"


class SqliteStore(SqlStore):
    poll_seconds = 0.02

    def __init__(self, path: str | os.PathLike[str], *, read_only: bool = False) -> None:
        self.path = Path(path).absolute()
        escaped = str(self.path).replace("%", "%25").replace("?", "%3F")
        super().__init__(f"sqlite:///{escaped}")
        self._read_only = read_only
        self._reader: SqliteConnection | None = None
        self._thread: threading.Thread | None = None
        self._jobs: SimpleQueue[tuple[Operation[Any], Done] | None] = SimpleQueue()

    async def _connect(self) -> None:
        try:
            if self._read_only and not self.path.exists():
                self._reader = SqliteConnection(":memory:")
                await schema.migrate(self._reader)
                return
            self._create()
            self._writer, self._queued = SqliteConnection(self.path), 0
            self._slow_in_a_row = 2
            self._thread = threading.Thread(target=self._serve, name="onceward-sqlite", daemon=True)
            self._thread.start()
            await self._run_write(_prepare)
            self._reader = SqliteConnection(self.path)
        except (OSError, sqlite3.Error) as error:
            raise self._explain(error) from error

    def _create(self) -> None:
        """Make the file private before SQLite sees it. Its WAL takes the same mode."""
        if self.path.is_dir():
            raise OncewardError(
                "store.url_invalid",
                f"{self.path} is a folder. Name a file in it, or use file:// for the file store.",
            )
        # Closing any descriptor of a file drops the process's locks on it, so no other thread
        # may connect between this open and its close.
        with _CREATING:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self.path.exists():
                os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))

    async def _disconnect(self) -> None:
        if self._reader:
            self._reader.raw.close()
        if thread := self._thread:
            self._jobs.put(None)
            thread.join()
        self._reader = self._thread = None

    async def _run_read(self, operation: Operation[T]) -> T:
        assert self._reader
        try:
            return await operation(self._reader)
        except (sqlite3.Error, UnicodeError) as error:
            raise self._explain(error) from error

    def _start_write(self, operation: Operation[Any], done: Done) -> None:
        if not self._thread:
            self._loop.call_soon(done, None, self._trouble("read_only", "opened only to read"))
            return
        if self._slow_in_a_row < 2 and not self._queued:
            self._writer.patience = 0.0
            result, failure = self._perform(operation)
            if not isinstance(failure, Unavailable) or _code(failure.__cause__) != _BUSY:
                return done(result, failure)
        self._queued += 1
        self._jobs.put((operation, done))

    def _serve(self) -> None:
        while job := self._jobs.get():
            self._writer.patience = BUSY_SECONDS
            outcome = self._perform(job[0])
            with suppress(RuntimeError):  # The loop has closed, and nobody is left to tell.
                self._loop.call_soon_threadsafe(self._served, job[1], *outcome)
            del job, outcome
        self._writer.raw.close()

    def _served(self, done: Done, result: Any, failure: OncewardError | None) -> None:
        self._queued -= 1
        done(result, failure)

    def _perform(self, operation: Operation[Any]) -> tuple[Any, OncewardError | None]:
        started, result, failure = time.monotonic(), None, None
        try:
            next(operation(self._writer).__await__())
        except StopIteration as finished:
            result = finished.value
        except Exception as error:
            failure = self._explain(error)
            if failure is not error:
                failure.__cause__ = error
            with suppress(sqlite3.Error):
                self._writer.raw.rollback()
        quick = time.monotonic() - started < QUICK_SECONDS
        self._slow_in_a_row = 0 if quick else self._slow_in_a_row + 1
        return result, failure

    def _explain(self, error: Exception) -> OncewardError:
        if isinstance(error, OncewardError):
            return error
        if isinstance(error, OSError):
            return self._trouble(_OS_TROUBLES.get(error.errno or 0, "failed"), error)
        if _code(error) == _BUSY:
            return self._trouble("unavailable", "another process is stuck while writing to it")
        if _code(error) == sqlite3.SQLITE_IOERR:
            return self._trouble("unavailable", f"{error}: check the disk and its free space")
        return self._trouble(_SQLITE_TROUBLES.get(_code(error), "failed"), error)


async def _prepare(db: Connection) -> None:
    await schema.stored_format(db)
    await db.fetch("PRAGMA journal_mode = WAL")
    await db.execute("PRAGMA synchronous = FULL")
    await db.execute("PRAGMA fullfsync = ON")  # On macOS, a plain fsync stops at the drive's cache.
    # A sync costs more while the log still grows, so start it over sooner than the default 1,000.
    await db.fetch("PRAGMA wal_autocheckpoint = 128")
    await db.fetch(f"PRAGMA journal_size_limit = {64 * 1024 * 1024}")
    await schema.migrate(db)


def _code(error: BaseException | None) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
