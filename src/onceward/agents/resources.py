"""What tools keep open between calls, such as a connection, until the engine closes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Protocol, TypeVar, cast


class Closable(Protocol):
    async def aclose(self) -> None: ...


T = TypeVar("T", bound=Closable)


class Resources:
    def __init__(self) -> None:
        self._open: dict[object, Closable] = {}

    def get(self, key: object, make: Callable[[], T]) -> T:
        if key not in self._open:
            self._open[key] = make()
        return cast(T, self._open[key])

    async def aclose(self) -> None:
        closing, self._open = self._open.values(), {}
        await asyncio.gather(*(item.aclose() for item in closing), return_exceptions=True)
