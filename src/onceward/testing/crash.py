"""A crash at a chosen call, without leaving the test's process."""

from __future__ import annotations

from collections.abc import Awaitable, Sequence
from typing import Any

from onceward.errors import OncewardError
from onceward.journal.entries import read
from onceward.stores.protocol import Append, Batch, Store


class Crashed(OncewardError):
    """What `Engine.run` raises when its `CrashingStore` cuts it off."""

    def __init__(self, name: str) -> None:
        super().__init__("testing.crashed", f"Crashed before recording the result of {name}.")


class CrashingStore:
    """Wraps a store, and cuts its owner off just before the `nth` result of `at` is recorded.

    `at` is a step's or tool's name, or an agent's label. The call has run by then, so the journal
    is as after `kill -9` at the worst moment. The lease expires at once, and the store then works
    again, so that the same engine can recover or resume the run.
    """

    def __init__(self, store: Store, at: str, nth: int = 1) -> None:
        self._store, self._at, self._left = store, at, nth
        self._dead: set[tuple[str, str, int]] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def commit(self, batch: Batch) -> Awaitable[None]:
        if batch.fence and self._left > 0:
            self._left -= sum(
                kind == "result" and self._at in (item.name, item.kind == "model" and item.label)
                for write in batch.writes
                if isinstance(write, Append)
                for _, kind, item in read(write.entries)
            )
            if self._left <= 0:
                self._dead.add((batch.scope, *batch.fence))
        if batch.fence and (batch.scope, *batch.fence) in self._dead:
            return self._crash()
        return self._store.commit(batch)

    async def renew(self, leases: Sequence[tuple[str, str, int]], ttl: float) -> None:
        await self._store.renew([lease for lease in leases if lease not in self._dead], ttl)

    async def _crash(self) -> None:
        await self._store.renew(list(self._dead), -1)
        raise Crashed(self._at)
