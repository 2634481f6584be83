"""The thread on which a store writes to its files."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
HANDOVER_SECONDS = 0.001


class WriterThread:
    """Runs jobs in order. Unlike a `ThreadPoolExecutor`, it still works while Python exits."""

    def __init__(self, name: str) -> None:
        self.unfinished: set[Future[Any]] = set()
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._started = threading.Event()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def submit(self, action: Callable[[], T]) -> Future[T]:
        """An idle thread starts at once. It would otherwise wait 5 ms for the caller's GIL."""
        future: Future[T] = Future()
        is_idle = not self.unfinished
        self._started.clear()
        self.unfinished.add(future)
        future.add_done_callback(self.unfinished.discard)
        self._jobs.put((action, future))
        if is_idle:
            self._started.wait(HANDOVER_SECONDS)
        return future

    def stop(self) -> None:
        """Wait for the jobs that were submitted, and end the thread."""
        self._jobs.put(None)
        self._thread.join()

    def _work(self) -> None:
        for action, future in iter(self._jobs.get, None):
            self._started.set()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(action())
                except Exception as error:
                    future.set_exception(error)
            del action, future  # A large batch must not stay in memory while the thread is idle.
