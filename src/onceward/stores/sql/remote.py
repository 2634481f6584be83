"""What the stores on a database server share: a few connections, and a deadline for each answer."""

from __future__ import annotations

import asyncio
import time
from abc import abstractmethod
from contextlib import nullcontext, suppress
from typing import Any, NoReturn

from onceward.clock import loop_timeout
from onceward.errors import OncewardError
from onceward.stores.errors import store_error
from onceward.stores.protocol import Unavailable
from onceward.stores.sql import schema
from onceward.stores.sql.connection import Connection, Operation, T
from onceward.stores.sql.store import SqlStore
from onceward.stores.sql.urls import CONNECT_SECONDS, without_password

ANSWER_SECONDS = (5, 10, 20, 60)
"""How long an operation may take before its connection is given up as silent. A slow operation
looks the same, so those that start within `RETRY_SECONDS` of a timeout get the next limit."""
RETRY_SECONDS = 5
STALL_SECONDS = 5
"""The server ends a transaction left idle this long, so a frozen process cannot hold its locks."""
_CONNECTIONS = 3
"""This many for reads and as many for writes, so that neither waits behind the other."""


class RemoteConnection(Connection):
    raw: Any
    """The driver's connection."""
    idle_since = 0.0

    @abstractmethod
    async def prepare_session(self) -> None: ...

    @abstractmethod
    def usable(self) -> bool: ...

    @abstractmethod
    def abort(self) -> None:
        """Drop the connection at once. The server rolls back its open transaction."""

    @abstractmethod
    async def close(self) -> None: ...


class RemoteStore(SqlStore):
    """Idle connections are kept in a list, since asyncpg's pool makes a step 15% slower."""

    poll_seconds = 0.05
    connect_seconds: float = CONNECT_SECONDS

    def __init__(self, url: str) -> None:
        super().__init__(without_password(url))
        self._full_url = url
        self._idle: list[RemoteConnection] = []
        self._connected = False
        self._level, self._level_until = 0, 0.0
        """Which of `ANSWER_SECONDS` applies to operations that start before that time."""

    @abstractmethod
    async def _log_in(self) -> RemoteConnection: ...

    @abstractmethod
    def _kind_of(self, error: Exception) -> str:
        """The last part of the code for a driver's error, such as "full" for `store.full`."""

    def _unopened_copy(self) -> RemoteStore:
        return type(self)(self._full_url)

    async def _connect(self) -> None:
        self._readers = asyncio.Semaphore(_CONNECTIONS)
        self._writers = asyncio.Semaphore(_CONNECTIONS)
        self._connected = True
        if not await self._run_read(schema.is_current):
            db = await self._connection()
            await self._run(db, lambda db: db.atomically(schema.migrate), limited=False)

    async def _disconnect(self) -> None:
        idle, self._idle, self._connected = self._idle, [], False
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await asyncio.gather(*(db.close() for db in idle), return_exceptions=True)
        for db in idle:
            db.abort()

    async def _run_read(self, operation: Operation[T]) -> T:
        async with self._readers:
            for _ in ANSWER_SECONDS[1:]:
                db = await self._connection()
                with suppress(Unavailable):
                    return await self._run(db, operation)
            return await self._run(await self._connection(), operation)

    async def _run_write(self, operation: Operation[T]) -> T:
        """The caller retries a write, because only it can tell whether the first attempt landed."""
        async with self._writers:
            return await self._run(await self._connection(), operation)

    async def _connection(self) -> RemoteConnection:
        while self._idle:
            if (db := self._idle.pop()).usable():
                return db
            db.abort()
        return await self._new_connection()

    async def _new_connection(self) -> RemoteConnection:
        db = None
        try:
            async with asyncio.timeout(self.connect_seconds):
                db = await self._log_in()
                await db.prepare_session()
                return db
        except BaseException as error:
            self._abandon(db, error)

    async def _run(self, db: RemoteConnection, operation: Operation[T], limited: bool = True) -> T:
        """Run `operation`, then keep the connection for the next one, or drop it if that failed."""
        level = self._level if time.monotonic() < self._level_until else 0
        try:
            async with loop_timeout(ANSWER_SECONDS[level]) if limited else nullcontext():
                result = await operation(db)
        except BaseException as error:
            if isinstance(error, TimeoutError):
                self._level = min(level + 1, len(ANSWER_SECONDS) - 1)
                self._level_until = time.monotonic() + RETRY_SECONDS
            self._abandon(db, error)
        db.idle_since = time.monotonic()
        self._idle.append(db) if self._connected else db.abort()
        return result

    def _abandon(self, db: RemoteConnection | None, error: BaseException) -> NoReturn:
        """Drop a connection after `error`, and raise the store's error for it."""
        if db:
            db.abort()
        if isinstance(error, OncewardError) or not isinstance(error, Exception):
            raise error
        kind = "unavailable" if isinstance(error, OSError | EOFError) else self._kind_of(error)
        # A restart, a failover or a firewall that forgot this connection hits the idle ones too.
        while self._idle and kind in ("unavailable", "read_only"):
            self._idle.pop().abort()
        raise store_error(self.url, kind, error) from error

    def _insecure(self, detail: object, advice: str) -> OncewardError:
        message = f"The store {self.url} cannot be reached securely ({detail}). {advice}"
        return OncewardError("store.refused", message)
