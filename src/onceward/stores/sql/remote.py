"""What the stores on a database server share: their URLs, and a few connections."""

from __future__ import annotations

import asyncio
import re
import time
from abc import abstractmethod
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from onceward.errors import OncewardError
from onceward.stores.protocol import Unavailable
from onceward.stores.sql import schema
from onceward.stores.sql.connection import Connection, Operation, T
from onceward.stores.sql.store import Done, SqlStore

CONNECT_SECONDS = 10
ANSWER_SECONDS = 60
STALL_SECONDS = 5
"""The server ends a transaction left idle this long, so a frozen process cannot hold its locks."""
_LANES = 3
"""Connections for reads, and as many again for writes, so that neither waits behind the other."""
_HOST = r"(\[[\w:.%]+\]|[^:@,\[\]]*)(:\d{1,5})?"
_AUTHORITY = re.compile(rf"([^@]*@)?{_HOST}(,{_HOST})*")


def invalid_url(problem: str) -> OncewardError:
    return OncewardError(
        "store.url_invalid",
        f"The store's URL {problem}. Write scheme://user:password@host:port/database, and "
        "percent-encode any of @ / ? # [ ] in the user or the password.",
    )


def without_password(url: str) -> str:
    """`url`, safe to print. One in which the password cannot be told apart is refused."""
    try:
        parts = urlsplit(url)
    except ValueError:
        raise invalid_url("is malformed") from None
    stray = "@" in parts.path + parts.query or "#" in url
    if stray or not url.startswith(f"{parts.scheme}://") or not _AUTHORITY.fullmatch(parts.netloc):
        raise invalid_url("is malformed")
    user, at, hosts = parts.netloc.rpartition("@")
    query = urlencode([(k, v) for k, v in parse_qsl(parts.query) if "pass" not in k.lower()])
    return f"{parts.scheme}://{user.partition(':')[0]}{at}{hosts}{parts.path}{query and '?'}{query}"


class RemoteConnection(Connection):
    idle_since = 0.0

    @abstractmethod
    def usable(self) -> bool: ...

    @abstractmethod
    def abort(self) -> None:
        """Drop the connection at once. The server rolls back what is open."""

    @abstractmethod
    async def close(self) -> None: ...


class RemoteStore(SqlStore):
    """The drivers' pools reset a connection at each release, which costs a round trip."""

    poll_seconds = 0.05

    def __init__(self, url: str) -> None:
        super().__init__(without_password(url))
        self._idle: list[RemoteConnection] = []
        self._tasks: dict[asyncio.Task[Any], Done] = {}

    @abstractmethod
    async def _dial(self) -> RemoteConnection: ...

    @abstractmethod
    def _kind_of(self, error: Exception) -> str:
        """Which of the troubles a driver's error is."""

    async def _connect(self) -> None:
        self._readers = asyncio.Semaphore(_LANES)
        self._writers = asyncio.Semaphore(_LANES)
        await self._use(schema.migrate, seconds=None)

    async def _disconnect(self) -> None:
        idle, self._idle = self._idle, []
        await asyncio.gather(*(db.close() for db in idle), return_exceptions=True)

    async def _run_read(self, operation: Operation[T]) -> T:
        async with self._readers:
            reused = bool(self._idle)
            try:
                return await self._use(operation)
            except Unavailable as error:
                if not reused or isinstance(error.__cause__, TimeoutError):
                    raise
                return await self._use(operation)  # The connection predated a restart.
            finally:
                if not self._is_open and not self._tasks:
                    await self._disconnect()

    def _start_write(self, operation: Operation[Any], done: Done) -> None:
        # Not through the loop's task factory: an eager one would enter the context twice.
        task = asyncio.Task(self._perform(operation), loop=self._loop, context=self._context)
        self._tasks[task] = done
        task.add_done_callback(self._interrupted, context=self._context)

    async def _perform(self, operation: Operation[Any]) -> None:
        result, failure = None, None
        try:
            async with self._writers:
                result = await self._use(operation)
        except OncewardError as error:
            failure = error
        task = asyncio.current_task()
        assert task
        task.remove_done_callback(self._interrupted)
        self._tasks.pop(task)(result, failure)

    def _interrupted(self, task: asyncio.Task[None]) -> None:
        """A loop that shuts down cancels every task."""
        self._tasks.pop(task)(None, self._trouble("unavailable", "the write was interrupted"))

    async def _use(self, operation: Operation[T], seconds: float | None = ANSWER_SECONDS) -> T:
        db = self._take()
        try:
            if db is None:
                async with asyncio.timeout(CONNECT_SECONDS):
                    db = await self._dial()
            async with asyncio.timeout(seconds):
                result = await operation(db)
        except BaseException as error:
            if db:
                db.abort()
            if isinstance(error, OncewardError) or not isinstance(error, Exception):
                raise
            raise self._explain(error) from error
        db.idle_since = time.monotonic()
        self._idle.append(db)
        return result

    def _take(self) -> RemoteConnection | None:
        while self._idle:
            db = self._idle.pop()
            if db.usable():
                return db
            db.abort()
        return None

    def _explain(self, error: Exception) -> OncewardError:
        kind = "unavailable" if isinstance(error, OSError | EOFError) else self._kind_of(error)
        if kind in ("unavailable", "read_only"):
            # After a restart or a failover, the other connections are as stale as this one.
            while self._idle:
                self._idle.pop().abort()
        return self._trouble(kind, error)
