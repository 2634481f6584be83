"""The threads that run sync steps, shared fairly among an engine's scopes and runs."""

from __future__ import annotations

import asyncio
import contextvars
import itertools
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
PER_SCOPE = 64
"""Threads that one scope's steps may use at once. A run that has none may take one more."""
MAX_ABANDONED = 256
"""For each scope: threads that are replaced although their steps, which timed out, still run."""
MAX_THREADS = 2048
IDLE_SECONDS = 60
_Job = tuple[Callable[[], Any], Future[Any]]


class Threads:
    def __init__(self) -> None:
        self._pool = _Pool()
        self._busy = 0
        self._by_scope, self._by_run = Counter[str](), Counter[tuple[str, str]]()
        self._abandoned = Counter[str]()
        self._waiting: dict[tuple[str, str], deque[asyncio.Future[Thread]]] = {}
        """By scope and line. The run that was served last is at the end."""

    async def take(self, scope: str, line: str) -> Thread:
        """Wait for a thread. The caller must `release` it."""
        run = scope, line
        if run not in self._waiting and self._has_room(run):
            return self._grant(run)
        self._waiting.setdefault(run, deque()).append(turn := asyncio.Future[Thread]())
        try:
            return await turn
        except asyncio.CancelledError:
            if turn.done() and not turn.cancelled():
                turn.result().release()
            raise

    def close(self) -> None:
        self._pool.close()
        self._pool = _Pool()

    def _has_room(self, run: tuple[str, str]) -> bool:
        stuck = max(self._abandoned[run[0]] - MAX_ABANDONED, 0)
        has_share = self._by_scope[run[0]] + stuck < PER_SCOPE
        return self._busy < MAX_THREADS and (has_share or not (self._by_run[run] or stuck))

    def _grant(self, run: tuple[str, str]) -> Thread:
        self._busy += 1
        self._by_scope[run[0]] += 1
        self._by_run[run] += 1
        return Thread(self._pool, lambda work: self._release(run, work))

    def _release(self, run: tuple[str, str], work: Future[Any] | None) -> None:
        _count_down(self._by_scope, run[0])
        _count_down(self._by_run, run)
        if work is None or work.done():
            self._busy -= 1
        else:
            self._abandoned[run[0]] += 1
            asyncio.wrap_future(work).add_done_callback(lambda late: self._ended(run[0], late))
        self._serve()

    def _ended(self, scope: str, late: asyncio.Future[Any]) -> None:
        _ = late.cancelled() or late.exception()  # asyncio logs an exception that nobody looks at.
        _count_down(self._abandoned, scope)
        self._busy -= 1
        self._serve()

    def _serve(self) -> None:
        """Give each waiting run that has room one thread, in turn."""
        for run in list(self._waiting):
            turns = self._waiting[run]
            while turns and turns[0].done():
                turns.popleft()
            if turns and self._has_room(run):
                turns.popleft().set_result(self._grant(run))
                self._waiting[run] = self._waiting.pop(run)
            if not turns:
                del self._waiting[run]


class Thread:
    """The right to run one function on a thread, at once."""

    def __init__(self, pool: _Pool, release: Callable[[Future[Any] | None], None]) -> None:
        self._pool, self._release = pool, release
        self._work: Future[Any] | None = None

    def run(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        self._work = self._pool.submit(partial(contextvars.copy_context().run, function, *args))
        return asyncio.wrap_future(self._work)

    def release(self) -> None:
        """If the function is still running, its thread is abandoned and replaced."""
        self._release(self._work)

    def when_done(self, callback: Callable[[], None]) -> None:
        """Call back on the loop once the function is not running, which may be now."""
        if self._work is None or self._work.done():
            return callback()
        loop = asyncio.get_running_loop()
        self._work.add_done_callback(
            lambda _: loop.is_closed() or loop.call_soon_threadsafe(callback)
        )


class _Pool:
    """Plain threads that are reused. Python's exit waits for those that are running a function.

    A `ThreadPoolExecutor` will not do: on Python 3.11, its exit hook fails in a `multiprocessing`
    child that one of its threads has forked, and the child's exit status becomes 1.
    """

    def __init__(self) -> None:
        self._jobs = SimpleQueue[_Job | None]()
        self._idle = threading.Semaphore(0)
        """Counts the threads that wait for a job and have not been promised one."""
        self._closed = False

    def submit(self, function: Callable[[], T]) -> Future[T]:
        if not self._idle.acquire(blocking=False):
            thread = threading.Thread(target=self._serve, name="onceward-step", daemon=False)
            contextvars.Context().run(thread.start)  # It outlives the call that needed it first.
        future: Future[T] = Future()
        self._jobs.put((function, future))
        return future

    def close(self) -> None:
        self._closed = True
        while self._idle.acquire(blocking=False):
            self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._next_job():
            report = _perform(*job)
            self._idle.release()  # Before the report, so that the next step finds this thread.
            report()
            del job, report  # An idle thread must not keep a step's values alive.

    def _next_job(self) -> _Job | None:
        for seconds in itertools.count():
            # An engine that was never closed must not keep the program from ending.
            unwanted = self._closed or not threading.main_thread().is_alive()
            if (unwanted or seconds >= IDLE_SECONDS) and self._idle.acquire(blocking=False):
                break
            with suppress(Empty):
                return self._jobs.get(timeout=1)
        return None


def _perform(function: Callable[[], T], future: Future[T]) -> Callable[[], None]:
    """Run `function` unless `future` is cancelled. Gives what passes the outcome to `future`."""
    if not future.set_running_or_notify_cancel():
        return lambda: None
    try:
        return partial(future.set_result, function())
    except BaseException as error:
        return partial(future.set_exception, error)


def _count_down(counts: Counter[Any], key: Any) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
