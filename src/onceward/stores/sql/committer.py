"""Group commit: the batches that arrive while one group is being written form the next."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable

from onceward.errors import OncewardError
from onceward.stores.notify import settle
from onceward.stores.protocol import Batch, Unavailable

_Waiting = list[tuple[Batch, asyncio.Future[None]]]
_MAX_GROUP = 1000
_LARGE_GROUP = 100
"""A longer queue is halved, so that the database writes one half while the other's callers work."""


class Committer:
    def __init__(self, write: Callable[[list[Batch]], Awaitable[dict[int, OncewardError]]]) -> None:
        """`write` commits a group, and returns the errors of the refused batches by position."""
        self._write = write
        self._waiting: _Waiting = []
        self.task: asyncio.Task[None] | None = None
        """Runs for as long as any batch is waiting."""

    def add(self, batch: Batch, committed: asyncio.Future[None]) -> None:
        self._waiting.append((batch, committed))
        if self.task is None:
            # The loop's task factory may be eager, and would start before other batches can join.
            loop, context = committed.get_loop(), contextvars.Context()
            self.task = asyncio.Task(self._commit_all(), loop=loop, context=context)
            self.task.add_done_callback(self._interrupted, context=context)

    async def _commit_all(self) -> None:
        while self._waiting:
            group = self._waiting[: min(max(len(self._waiting) // 2, _LARGE_GROUP), _MAX_GROUP)]
            await self._commit(group)
            del self._waiting[: len(group)]
            if len(self._waiting) < _LARGE_GROUP // 2:
                # A run that was just answered brings its next batch two turns of the loop later.
                await asyncio.sleep(0)
                await asyncio.sleep(0)
        assert self.task
        self.task.remove_done_callback(self._interrupted)
        self.task = None

    async def _commit(self, group: _Waiting) -> None:
        try:
            errors = await self._write([batch for batch, _ in group])
        except OncewardError as error:
            if len(group) > 1 and not isinstance(error, Unavailable):
                # The database rejected something. Halving finds the batch that should fail.
                await self._commit(group[: len(group) // 2])
                return await self._commit(group[len(group) // 2 :])
            errors = dict.fromkeys(range(len(group)), error)
        for index, (_, committed) in enumerate(group):
            settle(committed, None, errors.get(index))

    def _interrupted(self, _: asyncio.Task[None]) -> None:
        """A loop that shuts down cancels every task, and its callers must not wait for ever."""
        waiting, self._waiting, self.task = self._waiting, [], None
        for _batch, committed in waiting:
            settle(committed, None, Unavailable("The write was interrupted. Try again."))
