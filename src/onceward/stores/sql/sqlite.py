"""SQLite. Reads run on the event loop, since readers of a write-ahead log (WAL) never wait.

Writes run on a thread. While they are very quick, they run on the loop instead, which saves the
hand-off. One that would have to wait for another process always goes to the thread.
"""

from __future__ import annotations

import asyncio
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, cast
from weakref import WeakSet

from onceward.errors import OncewardError
from onceward.stores.errors import disk_error, store_error
from onceward.stores.pipes import PipeRelay
from onceward.stores.sql import schema
from onceward.stores.sql.connection import Args, Connection, Operation, T, Table, Values
from onceward.stores.sql.store import SqlStore
from onceward.stores.thread import WriterThread

BUSY_SECONDS = 60.0
QUICK_SECONDS = 0.0005
SCRUB_SECONDS = 10.0
"""How long a scrub waits for other connections to finish reading."""
CHECKPOINT_WRITES = 64
WAL_BYTES = 16 * 1024 * 1024
"""The WAL is checkpointed after that many writes, or sooner if it grows past this size."""
# On macOS, only a "full" fsync flushes the drive's cache.
_SETTINGS = f"""PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;
    PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = {WAL_BYTES}"""
_BUSY = sqlite3.SQLITE_BUSY
_ERROR_KINDS = {
    **dict.fromkeys((_BUSY, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_PROTOCOL), "unavailable"),
    sqlite3.SQLITE_FULL: "full",
    sqlite3.SQLITE_READONLY: "read_only",
    sqlite3.SQLITE_PERM: "read_only",
    sqlite3.SQLITE_CANTOPEN: "read_only",
    sqlite3.SQLITE_CORRUPT: "damaged",
    sqlite3.SQLITE_NOTADB: "damaged",
}
_HINTS = {
    _BUSY: ": another process is stuck while writing to it",
    sqlite3.SQLITE_IOERR: ": check the disk and its free space",
}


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

    def __init__(self, path: str) -> None:
        self.path = path
        self.in_use = threading.Lock()
        self._raw: sqlite3.Connection | None = None
        self._checkpointer: sqlite3.Connection | None = None
        self._busy_seconds = 0.0

    @property
    def raw(self) -> sqlite3.Connection:
        """Connects at first use, and again after a fork."""
        self._raw = self._raw or _connect(self.path)
        return self._raw

    def close(self) -> None:
        for raw in filter(None, (self._checkpointer, self._raw)):
            raw.close()
        self._raw = self._checkpointer = None

    def perform(self, operation: Operation[T], busy_seconds: float) -> T:
        """Run `operation` on this thread, waiting up to `busy_seconds` for other processes."""
        with self.in_use:
            self._busy_seconds = busy_seconds
            try:
                next(operation(self).__await__())
            except StopIteration as finished:
                return cast(T, finished.value)
            finally:
                if self._raw and self._raw.in_transaction:
                    self._raw.rollback()
        raise AssertionError("An operation on SQLite was suspended.")

    def checkpoint(self) -> None:
        """Copy the WAL into the database, while holding the write lock.

        Before 3.51.3, SQLite can lose a commit that restarts the WAL just as another connection
        begins a checkpoint (https://sqlite.org/wal.html#walresetbug). Automatic checkpoints run
        without the write lock, and so do FULL and TRUNCATE when they cannot get it. So this
        connection takes the lock and a second one checkpoints.
        """
        with self.in_use, self.raw:
            self._checkpointer = self._checkpointer or _connect(self.path)
            self.raw.execute("BEGIN IMMEDIATE")
            self._checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def vacuum(self) -> None:
        """Rewrite every page. Even with `secure_delete`, a page can keep rows that it gave up."""
        self.perform(lambda db: db.execute("VACUUM"), BUSY_SECONDS)

    def empty_wal(self) -> bool:
        """Cut the WAL down to one new commit. Returns False if another connection was in the way.

        A TRUNCATE checkpoint is not safe: see `checkpoint`. But the first commit after a whole
        checkpoint restarts the WAL, and cuts the file to its connection's `journal_size_limit`.
        """
        try:
            self.checkpoint()
        except sqlite3.OperationalError as error:
            if _code(error) != _BUSY:
                raise
            return False

        async def commit_one_page(db: Connection) -> bool:
            [[page_size]] = await db.fetch("PRAGMA page_size")
            await db.fetch("PRAGMA journal_size_limit = 0")
            try:
                await db.execute("UPDATE onceward_meta SET wakes = wakes + 1")
            finally:
                await db.fetch(f"PRAGMA journal_size_limit = {WAL_BYTES}")
            return bool(os.path.getsize(f"{self.path}-wal") < 2 * page_size)

        return self.perform(commit_one_page, BUSY_SECONDS)

    def _run(self, sql: str, args: Sequence[Any]) -> sqlite3.Cursor:
        # SQLite's own busy handler backs off to 100 ms, which starves a writer among busy ones,
        # and it is not called at all when two processes switch a new file to WAL.
        waited, pause = 0.0, 0.0001
        while True:
            try:
                return self.raw.execute(sql, args)
            except sqlite3.OperationalError as error:
                if _code(error) != _BUSY or waited >= self._busy_seconds:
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
        # No other process writes during a transaction, so a duplicate there is no race.
        return isinstance(error, sqlite3.IntegrityError) and not self.raw.in_transaction

    def now(self, args: Args) -> str:
        args.append(self.clock if self.raw.in_transaction else time.time())
        return "?"

    def lookup(self, args: Args, table: Table, keys: Values, lock: bool) -> str:
        source = self.values(args, table.types[: len(table.key)], keys)
        return f"({source}) CROSS JOIN {table.name} ON {_matching(table.key)}"


@cache
def _matching(key: tuple[str, ...]) -> str:
    return " AND ".join([f"{name} = column{n}" for n, name in enumerate(key, 1)])


def _connect(path: str) -> sqlite3.Connection:
    raw = sqlite3.connect(
        path, timeout=0, isolation_level=None, check_same_thread=False, cached_statements=64
    )
    with ExitStack() as on_failure:
        on_failure.callback(raw.close)
        raw.executescript(_SETTINGS)
        on_failure.pop_all()
    return raw


# A forked child inherits SQLite's record of the process's file locks, but not the locks. Even its
# new connections would then write unprotected, and lose commits when the parent closes the file.
# So every connection is closed before a fork. A fork concerns the whole process, as does this set.
_connections: WeakSet[SqliteConnection] = WeakSet()
_opening = threading.Lock()
_held_for_fork: list[threading.Lock] = []


def _close_before_fork() -> None:
    _opening.acquire()
    _held_for_fork.append(_opening)
    for db in _connections:
        db.in_use.acquire()
        _held_for_fork.append(db.in_use)
        db.close()


def _release_after_fork() -> None:
    for _ in range(len(_held_for_fork)):
        _held_for_fork.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_close_before_fork,
        after_in_parent=_release_after_fork,
        after_in_child=_release_after_fork,
    )


class SqliteStore(SqlStore):
    poll_seconds = 0.02

    def __init__(self, path: str | os.PathLike[str], *, read_only: bool = False) -> None:
        self.path = Path(path).absolute()
        escaped = str(self.path).replace("%", "%25").replace("?", "%3F")
        super().__init__(f"sqlite:///{escaped}")
        self._read_only = read_only
        self._thread: WriterThread | None = None
        if hasattr(os, "mkfifo"):
            self.relay = PipeRelay(os.path.realpath(self.path))

    def _unopened_copy(self) -> SqliteStore:
        return SqliteStore(self.path)

    async def _connect(self) -> None:
        self._reader = self._writer = SqliteConnection(":memory:")
        self._slow_in_a_row, self._since_checkpoint = 2, 0
        try:
            if self._read_only and not self.path.exists():
                return await self._run_read(schema.migrate)
            self._create()
        except OSError as error:
            raise disk_error(self.url, error) from error
        self._thread = WriterThread("onceward-sqlite")
        await self._run_write(_prepare)

    def _create(self) -> None:
        """Make the file private before SQLite sees it. Its WAL takes the same mode."""
        if self.path.is_dir():
            raise OncewardError(
                "store.url_invalid",
                f"{self.path} is a folder. Name a file in it, or use file:// for the file store.",
            )
        # Closing any descriptor of a file drops the process's locks on it, so no other thread
        # may connect between this open and its close.
        with _opening:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self.path.exists():
                os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))
            path = os.path.realpath(self.path)  # The WAL lies beside a link's target.
            self._reader, self._writer = SqliteConnection(path), SqliteConnection(path)
            _connections.update((self._reader, self._writer))

    async def _disconnect(self) -> None:
        if thread := self._thread:
            self._thread = None
            while thread.unfinished:
                await asyncio.sleep(0.001)
            thread.stop()
        for db in (self._reader, self._writer):
            with db.in_use:
                db.close()

    async def scrub(self) -> None:
        self._check_open()
        await self._on_thread(self._writer.vacuum)
        give_up_at = time.monotonic() + SCRUB_SECONDS
        while not await self._on_thread(self._writer.empty_wal):
            if time.monotonic() > give_up_at:
                problem = "deleted text is still in its WAL, which another connection keeps in use"
                raise store_error(self.url, "unavailable", problem)
            await asyncio.sleep(0.002)

    async def tidy(self) -> None:
        """`secure_delete` has zeroed the rows in their pages, whose old versions are in the WAL."""
        with suppress(OncewardError):
            await self._on_thread(self._writer.empty_wal)

    async def _on_thread(self, job: Callable[[], T]) -> T:
        if not self._thread:
            raise store_error(self.url, "read_only", "opened only to read")
        try:
            return await asyncio.wrap_future(self._thread.submit(job))
        except (sqlite3.Error, OSError) as error:
            raise self._explain(error) from error

    async def _run_read(self, operation: Operation[T]) -> T:
        try:
            return self._reader.perform(operation, BUSY_SECONDS)
        except (sqlite3.Error, UnicodeError) as error:
            raise self._explain(error) from error

    async def _run_write(self, operation: Operation[T]) -> T:
        if not self._thread:
            raise store_error(self.url, "read_only", "opened only to read")
        try:
            if self._slow_in_a_row < 2 and not self._thread.unfinished:
                try:
                    return self._perform(operation, busy_seconds=0)
                except sqlite3.OperationalError as error:
                    if _code(error) != _BUSY:
                        raise
            job = self._thread.submit(lambda: self._perform(operation, BUSY_SECONDS))
            return await asyncio.wrap_future(job)
        except OncewardError:
            raise
        except Exception as error:
            raise self._explain(error) from error

    def _perform(self, operation: Operation[T], busy_seconds: float) -> T:
        started = time.monotonic()
        try:
            return self._writer.perform(operation, busy_seconds)
        finally:
            quick = time.monotonic() - started < QUICK_SECONDS
            self._slow_in_a_row = 0 if quick else self._slow_in_a_row + 1
            self._checkpoint_if_due(check_size=not quick)

    def _checkpoint_if_due(self, check_size: bool) -> None:
        """If it fails, the WAL still holds the data, and the next write tries again."""
        self._since_checkpoint += 1
        is_due = self._since_checkpoint >= CHECKPOINT_WRITES
        if not (is_due or check_size):
            return
        with suppress(OSError, sqlite3.Error):
            if is_due or os.path.getsize(f"{self._writer.path}-wal") > WAL_BYTES:
                self._writer.checkpoint()
                self._since_checkpoint = 0

    def _explain(self, error: Exception) -> OncewardError:
        kind, hint = _ERROR_KINDS.get(_code(error), "failed"), _HINTS.get(_code(error), "")
        return store_error(self.url, kind, f"{error}{hint}")


async def _prepare(db: Connection) -> None:
    is_current = await schema.is_current(db)  # First, so that a newer format is left untouched.
    await db.fetch("PRAGMA journal_mode = WAL")
    if not is_current:
        await db.atomically(schema.migrate)


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
