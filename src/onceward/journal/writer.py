"""A run's writes: in order, fenced by its lease, and grouped into few commits."""

from __future__ import annotations

import asyncio
import contextvars
import functools
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, ParamSpec, TypeVar

from msgspec import Struct

from onceward.clock import TIMEOUT_TICKS, loop_timeout
from onceward.errors import OncewardError
from onceward.journal.entries import split
from onceward.journal.runs import RUN
from onceward.jsontext import loads
from onceward.records import ENDED
from onceward.stores.protocol import (
    Acquire,
    Append,
    Batch,
    Conflict,
    Entry,
    Forget,
    Lease,
    LeaseLost,
    Put,
    Release,
    Remove,
    Store,
    Unavailable,
    Write,
)

P = ParamSpec("P")
T = TypeVar("T")
LAZY_SECONDS = 0.2
MAX_BATCH_BYTES = 16 * 1024 * 1024
TIMED_OUT = "workflow.journal_append_timeout"


async def patiently(attempt: Callable[[], Awaitable[T]], timeout: float | None = 30.0) -> T:
    """Keep trying while the store is away."""
    if timeout is not None:
        try:
            async with loop_timeout(timeout):
                return await patiently(attempt, None)
        except TimeoutError:
            raise _timed_out(timeout) from None
    pause = 0.02
    while True:
        try:
            return await attempt()
        except Unavailable:
            await asyncio.sleep(pause)
            pause = min(pause * 2, 1.0)


def _timed_out(timeout: float) -> OncewardError:
    return OncewardError(
        TIMED_OUT,
        f"The store did not answer within {timeout:g} s, or was out of space for that long. "
        "Check it, then resume the run.",
    )


def is_outage(error: BaseException) -> bool:
    return isinstance(error, OncewardError) and error.code == TIMED_OUT


def is_store_failure(error: BaseException) -> bool:
    return is_outage(error) or (isinstance(error, OncewardError) and error.code[:6] == "store.")


def retry_conflicts(attempt: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """For a function that reads rows and then writes them: run it again if a rival came between."""

    @functools.wraps(attempt)
    async def retrying(*args: P.args, **kwargs: P.kwargs) -> T:
        while True:
            try:
                return await attempt(*args, **kwargs)
            except Conflict:
                continue

    return retrying


async def unless_conflict(write: Awaitable[object]) -> bool:
    """Await a write that a rival may beat, and say whether it was made."""
    try:
        await write
    except Conflict:
        return False
    return True


async def commit(
    store: Store, batch: Batch, timeout: float | None = 30.0, sent: bool = False
) -> None:
    """Commit, riding out a store that is away and an acknowledgement that is lost.

    With `sent`, one attempt has been made already, and may have landed.
    """
    attempts = int(sent)

    async def attempt() -> None:
        nonlocal attempts
        attempts += 1
        try:
            await store.commit(batch)
        except (Conflict, LeaseLost) as refusal:
            # The rival may be our own first attempt, but only a release spoils its own fence.
            maybe_ours = attempts > 1 and _frees(batch) == isinstance(refusal, LeaseLost)
            if not maybe_ours or not await _landed(store, batch):
                raise

    await patiently(attempt, timeout)


async def _landed(store: Store, batch: Batch) -> bool:
    """A batch is atomic, so one write that only this batch can have made proves all of them."""
    scope, fence = batch.scope, batch.fence
    for write in batch.writes:
        if isinstance(write, Acquire):
            # Rivals for a lease can write identical rows, and differ only in their holder.
            held = [(x.epoch, x.holder) for x in await store.leases([(scope, write.line)])]
            return held == [(write.epoch + 1, write.holder)]
        if isinstance(write, Append) and fence and write.stream == fence[0]:
            last = write.entries[-1]
            found = await store.load(scope, write.stream, last.seq - 1, 1)
            return bool(found) and loads(found[0].data) == loads(last.data)
    rows = [write.row for write in batch.writes if isinstance(write, Put)]
    for written in rows:
        row = await store.get(scope, written.kind, written.key)
        if row and row.rev == written.rev + 1 and row.data == written.data:
            return True
        # The next owner has written the run's row again. That hides a park, which then no longer
        # matters, but an ending counts only if the row still shows it.
        moved_on = row and written.kind == RUN and _frees(batch) and row.rev > written.rev + 1
        if row and moved_on and (written.state not in ENDED or row.state == written.state):
            return True
    # With no row to show it, a release has done its work if the lease is no longer ours.
    return not rows and _frees(batch)


def _frees(batch: Batch) -> bool:
    return any(isinstance(write, Release | Forget) for write in batch.writes)


class Item:
    """An entry, some row writes, or both at once."""

    __slots__ = ("data", "done", "kind", "last", "seq", "writes")

    def __init__(
        self,
        kind: str = "",
        data: bytes = b"",
        writes: Sequence[Write] = (),
        done: Callable[[Item, Conflict | None], None] | None = None,
        last: bool = False,
    ) -> None:
        self.last = last
        """It frees the lease, so nothing may share its batch from behind."""
        self.kind, self.data, self.writes, self.done = kind, data, writes, done
        self.seq = 0

    def withdraw(self) -> bool:
        """Drop the entry if it has not been sent to the store yet."""
        if not self.seq:
            self.kind = ""
        return not self.seq


class Extent(Struct, gc=False):
    """How far a journal goes. The writers of one execution hand it on."""

    last: int = 0
    """The position of its last entry."""
    size: int = 0
    """About how many bytes it holds."""


class Writer:
    """One batch is in flight at a time, and whatever arrives meanwhile goes in the next.

    It runs on callbacks: a task for each commit would cost a fifth of a step.
    """

    def __init__(
        self,
        store: Store,
        lease: Lease,
        part: str,
        extent: Extent,
        timeout: float,
        on_fault: Callable[[BaseException], None],
        on_durable: Callable[[Batch], None],
    ) -> None:
        self._store, self._part, self._on_fault = store, part, on_fault
        self._lease, self._on_durable = lease, on_durable
        self.extent, self._timeout = extent, timeout
        self.on_commit: Callable[[], None] = _ignore
        """Called after the `done` of a batch's items, and never inside a task."""
        self._loop = asyncio.get_running_loop()
        self._queue: list[Item] = []
        self._halves: list[list[Item]] = []
        """What is left of a batch that had to be split, the next part last."""
        self._wanted = self._busy = False
        self._flight: tuple[asyncio.Future[None], Batch, list[Item], int] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self._ticks = 0
        """How long the batch in flight has taken, counted as `loop_timeout` does."""
        # Not a live call's context, which a cancelled timer would keep alive with its whole run.
        self._context = contextvars.Context()
        self.closed = False

    def submit(self, item: Item, alone: bool = False) -> None:
        """Unless `alone`, it waits for one turn of the loop, in which others may join it."""
        self._queue.append(item)
        self._start(alone)

    def prefix(self, item: Item) -> None:
        """Write it only when something else is written, and before that."""
        self._queue.append(item)

    def defer(self, item: Item) -> Item:
        """Write it soon, and before anything submitted later, at no commit of its own."""
        self._queue.append(item)
        if self._timer is None and not self.closed:
            self._timer = self._loop.call_later(LAZY_SECONDS, self._expire, context=self._context)
        return item

    def write(
        self, kind: str = "", data: bytes = b"", writes: Sequence[Write] = (), alone: bool = False
    ) -> asyncio.Future[int]:
        """Resolves to the entry's position once durable, and never if the writer faults."""
        future: asyncio.Future[int] = self._loop.create_future()

        def done(item: Item, conflict: Conflict | None) -> None:
            if not future.done():
                future.set_exception(conflict) if conflict else future.set_result(item.seq)

        self.submit(Item(kind, data, writes, done), alone)
        return future

    @property
    def is_empty(self) -> bool:
        return not (self._queue or self._halves or self._flight)

    def close(self) -> None:
        self.closed = True
        self.on_commit = self._on_fault = _ignore  # They would keep the run in memory.
        for pending in (self._timer, self._watchdog, self._flight and self._flight[0]):
            if pending:
                pending.cancel()

    def _fail(self, error: BaseException) -> None:
        on_fault = self._on_fault
        self.close()
        on_fault(error)

    def _expire(self) -> None:
        self._timer = None
        if self._queue:
            self._start(True)

    def _start(self, now: bool) -> None:
        self._wanted = True
        if not self._busy:
            self._busy = True
            self._send() if now else self._loop.call_soon(self._send, context=self._context)

    def _watch(self) -> None:
        """One timer bounds all commits, since a timer each would cost a tenth of a step."""
        self._watchdog, self._ticks = None, self._ticks + 1
        if self._flight and self._ticks > TIMEOUT_TICKS:
            self._fail(_timed_out(self._timeout))
        elif self._flight:
            tick = self._timeout / TIMEOUT_TICKS
            self._watchdog = self._loop.call_later(tick, self._watch, context=self._context)

    def _send(self) -> None:
        """Put the next batch in flight, or fall idle."""
        try:
            while not self.closed and (self._halves or self._wanted):
                if self._halves:
                    items = self._halves.pop()
                else:
                    items, self._queue, self._wanted = self._queue, [], False
                if len(items) > 1 and not _fit_together(items):
                    self._halve(items)
                elif self._depart(items):
                    return
                else:
                    _tell(items, None)
        except Exception as error:
            self._fail(error)
        self._busy = False

    def _halve(self, items: list[Item]) -> None:
        self._halves += items[len(items) // 2 :], items[: len(items) // 2]

    def _depart(self, items: list[Item]) -> bool:
        """False if they hold nothing to write."""
        entries: list[Entry] = []
        writes: list[Write] = []
        extent = self.extent
        for item in items:
            if item.kind:
                entries += split(extent.last + len(entries) + 1, self._part, item.kind, item.data)
                extent.size += len(item.data)
                item.seq = entries[-1].seq
            writes += item.writes
        if entries:
            writes.insert(0, Append(self._lease.line, entries))
        elif not writes:
            return False
        batch, self._ticks = self._lease.batch(writes), 0
        try:
            attempt = self._store.commit(batch)
        except (Conflict, Unavailable) as error:
            attempt = _refused(error)
        self._await(attempt, batch, items, len(entries))
        if self._watchdog is None:
            self._watch()
        return True

    def _await(self, attempt: Awaitable[None], batch: Batch, items: list[Item], count: int) -> None:
        future = attempt if type(attempt) is asyncio.Future else asyncio.ensure_future(attempt)
        self._flight = future, batch, items, count
        future.add_done_callback(self._land, context=self._context)

    def _land(self, future: asyncio.Future[None]) -> None:
        assert self._flight
        (_, batch, items, count), self._flight = self._flight, None
        error = (
            Unavailable("The write was interrupted.") if future.cancelled() else future.exception()
        )
        if self.closed:
            return
        if error is None:
            self.extent.last += count
            self._on_durable(batch)
        elif isinstance(error, Unavailable):
            return self._await(commit(self._store, batch, None, sent=True), batch, items, count)
        elif not isinstance(error, Conflict):
            return self._fail(error)
        elif len(items) > 1:
            # Halving finds the item that conflicts, and commits the others in their order.
            self._halve(items)
            return self._send()
        try:
            _tell(items, error)
        except Exception as fault:
            return self._fail(fault)
        self._send()
        self.on_commit()


def _ignore(*_: object) -> None:
    pass


def _tell(items: list[Item], conflict: Conflict | None) -> None:
    for item in items:
        if item.done:
            item.done(item, conflict)


async def _refused(error: Exception) -> None:
    raise error


def _fit_together(items: list[Item]) -> bool:
    size, rows = 0, []
    for item in items:
        if item.last and item is not items[-1]:
            return False
        size += len(item.data)
        for write in item.writes:
            if isinstance(write, Put):
                rows.append((write.row.kind, write.row.key))
            elif isinstance(write, Remove):
                rows.append((write.kind, write.key))
    return size <= MAX_BATCH_BYTES and len(rows) == len(set(rows))
