"""The store protocol on any SQL database. A subclass connects and runs the operations."""

from __future__ import annotations

import asyncio
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from onceward.errors import OncewardError
from onceward.stores.errors import closed, store_error
from onceward.stores.notify import Listeners, settle
from onceward.stores.protocol import Batch, Entry, Lease, Query, Row, Snapshot, check_sizes
from onceward.stores.sql import queries, transactions
from onceward.stores.sql.committer import Committer
from onceward.stores.sql.compression import Compressor, stream_key
from onceward.stores.sql.connection import Operation, T
from onceward.stores.sql.transactions import EncodedBatch

PAGE = 2500
SNAPSHOT_PAGE = 200
"""A snapshot's own statement reads entries more slowly, so it takes only a short stream whole."""
_SAFE_ID = re.compile(r"\w[\w.:-]*", re.ASCII)


class SqlStore(ABC):
    poll_seconds: float
    """How often to look for wake-ups, where the database does not send them."""

    def __init__(self, url: str) -> None:
        self.url = url
        """Safe to print: it holds no password."""
        self._is_open = False
        self._opening_or_closing = asyncio.Lock()
        self._compressor = Compressor()
        self._committer = Committer(self._commit_group)
        self._listeners = Listeners()
        self._watcher: asyncio.Task[None] | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.url}>"

    @abstractmethod
    def _unopened_copy(self) -> SqlStore: ...

    @abstractmethod
    async def _connect(self) -> None: ...

    @abstractmethod
    async def _disconnect(self) -> None: ...

    @abstractmethod
    async def _run_read(self, operation: Operation[T]) -> T: ...

    @abstractmethod
    async def _run_write(self, operation: Operation[T]) -> T: ...

    async def open(self) -> None:
        async with self._opening_or_closing:
            if self._is_open:
                return
            self._loop = asyncio.get_running_loop()
            try:
                await self._connect()
            except BaseException:
                await self._disconnect()
                raise
            self._is_open = True

    async def open_another(self) -> SqlStore:
        another = self._unopened_copy()
        await another.open()
        return another

    async def close(self) -> None:
        async with self._opening_or_closing:
            if not self._is_open:
                return
            self._is_open = False
            unfinished = [task for task in (self._watcher, self._committer.task) if task]
            self._stop_watching()
            if unfinished:
                await asyncio.wait(unfinished)
            await self._disconnect()

    def commit(self, batch: Batch) -> Awaitable[None]:
        self._check_open()
        committed: asyncio.Future[None] = asyncio.Future(loop=self._loop)
        try:
            check_sizes(batch)
            self._committer.add(batch, committed)
        except OncewardError as error:
            settle(committed, None, error)
        return committed

    async def _commit_group(self, batches: list[Batch]) -> dict[int, OncewardError]:
        try:
            # Compressing a whole group at once takes half as long as compressing between steps.
            group = [EncodedBatch(batch, self._compressor) for batch in batches]
        except Exception as error:  # Halving the group then finds the batch that caused it.
            raise store_error(self.url, "failed", error) from error
        refusals, hint = await self._run_write(lambda db: transactions.commit(db, group))
        if hint:
            self._listeners.hint()
        return refusals

    def _read(self, operation: Operation[T]) -> Awaitable[T]:
        self._check_open()
        return self._run_read(operation)

    def _write(self, operation: Operation[T]) -> Awaitable[T]:
        self._check_open()
        return self._run_write(operation)

    async def load(
        self, scope: str, stream: str, after: int = 0, limit: int | None = None
    ) -> list[Entry]:
        key = stream_key(scope, stream)
        rows = await self._read(partial(queries.load, stream=key, after=after, limit=limit))
        return self._compressor.entries(rows)

    async def get(self, scope: str, kind: str, key: str) -> Row | None:
        return await self._read(lambda db: queries.get(db, scope, kind, key))

    async def find(self, scope: str, query: Query) -> list[Row]:
        return await self._read(lambda db: queries.find(db, scope, query))

    async def leases(self, lines: Sequence[tuple[str, str]]) -> list[Lease]:
        return await self._read(lambda db: queries.leases(db, lines, lock=False))

    async def snapshot(self, scope: str, line: str, wanted: Sequence[Query]) -> Snapshot:
        """A long stream comes in pages, so that the process's other runs go on meanwhile."""
        entries: list[Entry] = []
        while True:
            after = entries[-1].seq if entries else 0
            moment = await self._read(
                partial(
                    queries.snapshot,
                    scope=scope,
                    line=line,
                    wanted=wanted,
                    after=after,
                    limit=SNAPSHOT_PAGE,
                )
            )
            if moment.earlier_entries != len(entries):  # Some were dropped between two pages.
                entries = []
                continue
            entries += (page := self._compressor.entries(moment.entries))
            if len(page) < SNAPSHOT_PAGE:
                return Snapshot(moment.lease, entries, moment.rows)
            while True:
                await asyncio.sleep(0)
                entries += (page := await self.load(scope, line, entries[-1].seq, PAGE))
                if len(page) < PAGE:
                    break

    async def held(self, prefix: str) -> list[Lease]:
        return await self._read(lambda db: queries.held(db, prefix))

    async def renew(self, leases: Sequence[tuple[str, str, int]], ttl: float) -> None:
        if grants := list(leases):
            await self._write(lambda db: db.atomically(transactions.renew, grants, ttl))

    async def claim(
        self,
        holder: str,
        topics: Sequence[str],
        ttl: float,
        limit: int,
        scope: str | None = None,
        skip: Sequence[str] = (),
    ) -> list[Lease]:
        if not topics or limit <= 0:
            return []
        wanted = queries.Claim(tuple(topics), scope, tuple(skip), limit)
        # An idle worker only reads, so it never holds up a writer.
        if not await self._read(lambda db: queries.due(db, wanted._replace(limit=1), lock=False)):
            return []
        return await self._write(lambda db: db.atomically(transactions.claim, wanted, holder, ttl))

    def listen(self, hint: Callable[[], None]) -> Callable[[], None]:
        def stop() -> None:
            remove()
            if not self._listeners:
                self._stop_watching()

        self._check_open()
        remove = self._listeners.add(hint)
        self._watcher = self._watcher or self._loop.create_task(self._keep_watching())
        return stop

    def _stop_watching(self) -> None:
        self._listeners.clear()
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None

    async def _keep_watching(self) -> None:
        while True:
            with suppress(OncewardError):
                await self._watch()
            await asyncio.sleep(0.25)

    async def _watch(self) -> None:
        """Tell the listeners of every wake-up, and once at the start in case one was missed."""
        seen = None
        while True:
            latest = await self._run_read(queries.wake_count)
            if latest != seen:
                seen = latest
                self._listeners.hint()
            await asyncio.sleep(self.poll_seconds)

    def locate(self, scope: str, stream: str, part: str) -> str | None:
        if ".." in stream + part or not all(map(_SAFE_ID.fullmatch, (stream, part))):
            return None
        return shlex.join(["onceward", "export", part, f"--store={self.url}", f"--scope={scope}"])

    def _check_open(self) -> None:
        if not self._is_open:
            raise closed(self.url)
