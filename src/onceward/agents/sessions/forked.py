"""A session as a fork sees it: what the fork adds stays in the fork, and nothing is locked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from onceward.agents.sessions import histories
from onceward.agents.sessions import rows as sessions
from onceward.agents.sessions.lock import Add, Open, SessionCache, SessionLock
from onceward.agents.sessions.rows import Addition, Head, Segment
from onceward.agents.sessions.tickets import OnBusy
from onceward.agents.transcripts import History
from onceward.execution.context import CallContext
from onceward.journal.runs import RunRow
from onceward.models.protocol import Part
from onceward.values.keys import token


def lock_for(
    run: RunRow, id: str, cache: SessionCache, prompt: Sequence[Part], on_busy: OnBusy
) -> SessionLock:
    """The session of one of a fork's own tasks is the fork's alone, so it is used as usual."""
    is_shared = run.fork and not sessions.check_id(id).startswith(f"{run.line}.")
    return (ForkedLock if is_shared else SessionLock)(id, cache, prompt, on_busy)


class ForkedLock(SessionLock):
    async def _open(self) -> Any:
        return await _Look(self).run()

    async def _add(self, addition: Addition) -> Head | None:
        if self.head is None:
            return None
        head: Head = await _Pretend(self, addition).run()
        base = Head() if addition.compacted else self.head
        self.cache.forked.added[head.position] = head, Segment(base, addition.said)
        self.cache.forked.heads[self.id] = head
        return head

    async def hold(self, context: CallContext) -> None:
        """A fork keeps nobody waiting."""

    async def history(self, context: CallContext) -> History:
        return await self.history_at(context, self.head or Head())

    async def history_at(self, context: CallContext, head: Head) -> History:
        cache = self.cache
        known, before = cache.forked_histories.get(self.id, (None, History()))
        base, added = cache.forked.chain(head, known)
        if base != known:
            before = await context.read(cache.memory.histories.get, base)
        whole = histories.joined(before, added)
        cache.forked_histories[self.id] = head, whole
        return whole


class _Look(Open):
    async def perform(self, context: CallContext) -> Any:
        id = self._lock.id
        row = await context.read(sessions.fetch, id)
        if not (head := self._lock.cache.forked.heads.get(id)):
            await context.read(sessions.admit, row, context.run)
            if row.deleted or (sessions.origin(id) and not row.head.position):
                raise sessions.not_found(id, context.scope)
            head = row.head
        return await self._at(context, row, head)


class _Pretend(Add):
    async def perform(self, context: CallContext) -> Any:
        head = self._addition.head_after(self._lock.head or Head())
        # A negative position stands for a segment that is not stored, and depends on what it says.
        position = -1 - token(self._lock.id, head.hash) % 2**52
        return msgspec.to_builtins(replace(head, position=position))
