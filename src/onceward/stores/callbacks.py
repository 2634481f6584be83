"""How a store tells its callers: of a write's outcome, and of a wake-up."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any


def settle(future: asyncio.Future[Any], result: object, error: Exception | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
        future.exception()  # Nobody has to await a commit, so asyncio must not log this.


class Hints:
    """Listeners, each called on its own loop, from any thread."""

    def __init__(self) -> None:
        self._listeners: dict[object, tuple[asyncio.AbstractEventLoop, Callable[[], None]]] = {}

    def add(self, hint: Callable[[], None]) -> Callable[[], None]:
        token = object()
        self._listeners[token] = (asyncio.get_running_loop(), hint)

        def stop() -> None:
            self._listeners.pop(token, None)

        return stop

    def send(self) -> None:
        for loop, hint in list(self._listeners.values()):
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                loop.call_soon_threadsafe(hint)
