"""Starting a `@durable` function's own code: as a task of the host's loop, or on a thread."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context
from functools import partial
from typing import Any

from onceward.agents.services import SERVICES
from onceward.durable.crossing import copy_outcome
from onceward.replay.calls import here

UNWIND_SECONDS = 5.0


def start_task(
    name: str, function: Callable[[], Any], variables: Context, done: Future[Any]
) -> asyncio.Task[Any]:
    """`done` gets what the function returns or raises."""

    async def call() -> Any:
        try:
            return await function()
        except SystemExit as error:
            raise _storable(error, name) from error

    task = asyncio.Task(call(), loop=here().execution.host_loop, context=variables)
    task.add_done_callback(partial(copy_outcome, target=done))
    SERVICES.get().resources.get(_Tasks, _Tasks).add(task)
    return task


def start_thread(
    name: str, function: Callable[[], Any], variables: Context, done: Future[Any]
) -> None:
    """It gets a thread of its own, because its tools need the steps' threads."""

    def call() -> None:
        try:
            done.set_result(function())
        except asyncio.CancelledError:
            done.cancel()
        except BaseException as error:
            done.set_exception(_storable(error, name))

    job = partial(variables.run, call)
    threading.Thread(target=job, name=f"onceward-{name}", daemon=True).start()


class _Tasks(set[asyncio.Task[Any]]):
    """The async functions of an engine. It lets them unwind before it closes."""

    def add(self, task: asyncio.Task[Any]) -> None:
        super().add(task)
        task.add_done_callback(self.discard)

    async def aclose(self) -> None:
        if self:
            await asyncio.wait(self, timeout=UNWIND_SECONDS)


def _storable(error: BaseException, name: str) -> Exception:
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    return RuntimeError(f"{name} raised {error!r}")
