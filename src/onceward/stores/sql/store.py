"""The store protocol on any SQL database: the group committer, the reads and the hints."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from onceward.errors import OncewardError
from onceward.stores.callbacks import settle
from onceward.stores.protocol import (
    Batch,
    Entry,
    Lease,
    Query,
    Row,
    Snapshot,
    Unavailable,
    check_sizes,
)
from onceward.stores.sql import group, queries
from onceward.stores.sql.connection import Connection, Operation, T
from onceward.stores.sql.packing import Packer, stream_key

Done = Callable[[Any, OncewardError | None], None]
_Waiting = list[tuple[group.Packed, asyncio.Future[None]]]
_MAX_GROUP = 1000
_LARGE_GROUP = 100
"""More than this many are split, so that one part commits while the other's callers work."""
_SAFE_ID = re.compile(r"\w[\w.:-]*", re.ASCII)
_TROUBLES = {
    "full": "is out of space ({}). What was committed is safe. Free some space and resume.",
    "read_only": "cannot be written to ({}). Check its permissions, and that it is no replica.",
    "damaged": "is damaged or is not a store ({}). Check the URL, or restore it from a backup.",
    "refused": "refused the connection ({}). Check the user, password and database in the URL.",
    "failed": "failed ({}).",
}


class SqlStore(ABC):
    poll_seconds: float
    """How often a listener looks for wake-ups that nothing pushes to it."""

    def __init__(self, url: str) -> None:
        self.url = url
        """Safe to print: it holds no password."""
        self._is_open = False
        self._changing = asyncio.Lock()
        self._packer = Packer()
        self._waiting: _Waiting = []
        self._committing = False
        self._crowded = False
        """Whether the last commit had company. If not, the next does not wait for any."""
        self._context = contextvars.Context()
        self._writes = 0
        self._drained: asyncio.Future[None] | None = None
        self._hints: dict[object, Callable[[], None]] = {}
        self._watcher: asyncio.Task[None] | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.url}>"

    @abstractmethod
    async def _connect(self) -> None: ...

    @abstractmethod
    async def _disconnect(self) -> None: ...

    @abstractmethod
    async def _run_read(self, operation: Operation[T]) -> T: ...

    @abstractmethod
    def _start_write(self, operation: Operation[Any], done: Done) -> None:
        """Run `operation` to its end, then call `done` on the loop with its result or error."""

    async def open(self) -> None:
        async with self._changing:
            if self._is_open:
                return
            self._loop = asyncio.get_running_loop()
            try:
                await self._connect()
            except BaseException:
                await self._disconnect()
                raise
            self._is_open = True

    async def close(self) -> None:
        async with self._changing:
            if not self._is_open:
                return
            self._is_open = False
            watcher = self._watcher
            self._stop_watching()
            if self._committing or self._writes:
                self._drained = self._loop.create_future()
                await self._drained
            if watcher:
                await asyncio.wait([watcher])
            await self._disconnect()

    def commit(self, batch: Batch) -> Awaitable[None]:
        self._check_open()
        committed = self._loop.create_future()
        try:
            check_sizes(batch)
            self._waiting.append((group.Packed(batch, self._packer), committed))
        except OncewardError as error:
            settle(committed, None, error)
        except UnicodeError as error:
            settle(committed, None, self._trouble("failed", error))
        else:
            if self._committing:
                self._crowded = True
            elif self._crowded:
                self._committing, self._crowded = True, False
                self._flush_soon()
            else:
                self._committing = True
                self._flush()
        return committed

    def _flush_soon(self) -> None:
        """Batches that come in this turn of the loop get to join the next group."""
        self._loop.call_soon(self._flush, context=self._context)

    def _flush(self) -> None:
        if self._waiting:
            size = min(max(len(self._waiting) // 2, _LARGE_GROUP), _MAX_GROUP)
            waiting, self._waiting = self._waiting[:size], self._waiting[size:]
            self._commit_group(waiting, [])
        else:
            self._committing = False
            self._note_drained()

    def _commit_group(self, waiting: _Waiting, later: list[_Waiting]) -> None:
        packed = [item for item, _ in waiting]
        done = partial(self._committed, waiting, later)
        self._start_write(lambda db: self._commit_on(db, packed), done)

    def _commit_on(self, db: Connection, packed: list[group.Packed]) -> Awaitable[group.Outcome]:
        return group.commit(db, packed)

    def _committed(
        self,
        waiting: _Waiting,
        later: list[_Waiting],
        outcome: group.Outcome | None,
        error: OncewardError | None,
    ) -> None:
        if error and len(waiting) > 1 and not isinstance(error, Unavailable):
            # The database rejected something, and only the batch at fault should fail.
            half = len(waiting) // 2
            return self._commit_group(waiting[:half], [*later, waiting[half:]])
        # A large group goes first, so that the database works while these callers do.
        ahead = not later and len(self._waiting) >= _LARGE_GROUP // 2
        if ahead:
            self._flush()
        refusals, hint = outcome or ({}, False)
        for index, (_, committed) in enumerate(waiting):
            settle(committed, None, error or refusals.get(index))
        if hint:
            self._hint()
        if later:
            # Not from here: where writes end at once, the stack would grow with every part.
            self._loop.call_soon(self._commit_group, later.pop(), later, context=self._context)
        elif not ahead:
            # A small one waits the two turns that a woken run takes to bring its next batch.
            next_turn = self._flush_soon if self._waiting else self._flush
            self._loop.call_soon(next_turn, context=self._context)

    def _write(self, operation: Operation[T]) -> Awaitable[T]:
        self._check_open()
        return self._run_write(operation)

    def _run_write(self, operation: Operation[T]) -> Awaitable[T]:
        def done(result: T, error: OncewardError | None) -> None:
            settle(finished, result, error)
            self._writes -= 1
            self._note_drained()

        finished: asyncio.Future[T] = self._loop.create_future()
        self._writes += 1
        self._start_write(operation, done)
        return finished

    def _note_drained(self) -> None:
        if self._drained and not self._committing and not self._writes:
            settle(self._drained, None, None)

    def _read(self, operation: Operation[T]) -> Awaitable[T]:
        self._check_open()
        return self._run_read(operation)

    async def load(
        self, scope: str, stream: str, after: int = 0, limit: int | None = None
    ) -> list[Entry]:
        rows = await self._read(
            lambda db: queries.load(db, stream_key(scope, stream), after, limit)
        )
        return self._packer.unpack(rows)

    async def get(self, scope: str, kind: str, key: str) -> Row | None:
        return await self._read(lambda db: queries.get(db, scope, kind, key))

    async def find(self, scope: str, query: Query) -> list[Row]:
        return await self._read(lambda db: queries.find(db, scope, query))

    async def leases(self, lines: Sequence[tuple[str, str]]) -> list[Lease]:
        return await self._read(lambda db: queries.leases(db, lines, lock=False))

    async def snapshot(self, scope: str, line: str, wanted: Sequence[Query]) -> Snapshot:
        key = stream_key(scope, line)
        lease, entries, rows = await self._read(
            lambda db: queries.snapshot(db, scope, line, key, wanted)
        )
        return Snapshot(lease, self._packer.unpack(entries), rows)

    async def held(self, prefix: str) -> list[Lease]:
        return await self._read(lambda db: queries.held(db, prefix))

    async def renew(self, leases: Sequence[tuple[str, str, int]], ttl: float) -> None:
        if leases:
            grants = list(leases)
            await self._write(lambda db: group.renew(db, grants, ttl))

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
        wanted = queries.Wanted(tuple(topics), scope, tuple(skip), limit)
        # An idle worker only reads, so it never holds up a writer.
        if not await self._read(lambda db: queries.due(db, wanted._replace(limit=1), lock=False)):
            return []
        return await self._write(lambda db: group.claim(db, wanted, holder, ttl))

    def listen(self, hint: Callable[[], None]) -> Callable[[], None]:
        def stop() -> None:
            self._hints.pop(token, None)
            if not self._hints:
                self._stop_watching()

        self._check_open()
        token = object()
        self._hints[token] = hint
        self._watcher = self._watcher or self._loop.create_task(self._keep_watching())
        return stop

    def _hint(self) -> None:
        for hint in list(self._hints.values()):
            try:
                hint()
            except Exception:
                logging.getLogger("onceward").exception("A store listener failed.")

    def _stop_watching(self) -> None:
        self._hints.clear()
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None

    async def _keep_watching(self) -> None:
        while True:
            with suppress(OncewardError):
                await self._watch()
            await asyncio.sleep(0.25)

    async def _watch(self) -> None:
        """Hint at every wake-up, and once at the start for any that came before it."""
        seen = None
        while True:
            latest = await self._run_read(queries.wakes)
            if latest != seen:
                seen = latest
                self._hint()
            await asyncio.sleep(self.poll_seconds)

    def locate(self, scope: str, stream: str, part: str) -> str | None:
        if ".." in stream + part or not all(map(_SAFE_ID.fullmatch, (stream, part))):
            return None
        return shlex.join(["onceward", "export", part, f"--store={self.url}", f"--scope={scope}"])

    def _check_open(self) -> None:
        if not self._is_open:
            raise OncewardError(
                "store.closed", f"The store {self.url} is not open. Use it inside `async with`."
            )

    def _trouble(self, kind: str, detail: object) -> OncewardError:
        """The error for one of `_TROUBLES`, or for "unavailable"."""
        detail = str(detail).partition("\n")[0].rstrip(".") or type(detail).__name__
        if kind == "unavailable":
            return Unavailable(f"The store {self.url} is not answering ({detail}). Try again.")
        advice = _TROUBLES[kind].format(detail)
        return OncewardError(f"store.{kind}", f"The store {self.url} {advice}")
