"""Keeping a worktree at the version that the run's calls have left, whether reused or live.

The record of a call holds the version that it found and the one that it left. A record is reused
only if the worktree is, so far, at the version that it found.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from onceward.agents.services import SERVICES
from onceward.checkouts.checkout import Checkout
from onceward.checkouts.versions import Versions
from onceward.execution.context import Call, CallContext
from onceward.journal.entries import IndexedRecord
from onceward.replay.calls import here
from onceward.values.keys import identifier


class WorktreeState:
    """What one execution knows of a worktree that its workflow has made."""

    def __init__(self, checkout: Checkout) -> None:
        self.versions, self.version = Versions(checkout), ""
        self.is_removed = False
        self.lock = asyncio.Lock()
        """Live calls take turns, so that each change belongs to one call."""
        self._execution = here().execution
        self._execution.can_stay_warm = False  # Only a replay puts the files back.
        self.reach("")

    def reach(self, version: str) -> None:
        """A reused call left this version. The disk follows once nothing is left to replay."""
        self.version, self.is_removed = version, False
        self._execution.after_replay[self] = self._catch_up

    async def _catch_up(self) -> None:
        async with self.lock:
            if not self.is_removed:
                await asyncio.to_thread(self.versions.catch_up, self.version)

    def admits(self, call: Call, record: IndexedRecord) -> bool:
        """Whether the record may be reused now. If so, the worktree goes to the version it left."""
        if record.worktree is None:  # The call never ran, or 0.1.0 recorded it.
            return True
        found, left = record.worktree
        is_own = self._execution.index.own.get(record.key) is record
        if not is_own and (found != self.version or self.lock.locked()):
            call.previous, call.why = record, "its worktree holds something else"
            return False
        if left != found:
            self.reach(left)
        return True


def track(checkout: Checkout) -> None:
    _states()[checkout.path] = WorktreeState(checkout)


def state_of(folder: str) -> WorktreeState | None:
    """That of the worktree in which `folder` lies. One that another line made has none."""
    states, path = _states(), PurePath(folder)
    return next((states[x] for x in map(str, (path, *path.parents)) if x in states), None)


def _states() -> dict[str, WorktreeState]:
    return SERVICES.get().run_resources.get(WorktreeState, dict)


def version_by(key: str, run_id: str) -> str:
    """The name of the version that a call makes. It is known even if the call left no record."""
    return identifier(key, run_id)


class Turn:
    """One live call's use of a worktree: `begin`, the call's work, `end`, and always `leave`."""

    def __init__(self, state: WorktreeState, context: CallContext, changes: bool) -> None:
        self._state, self._context, self._has_lock = state, context, False
        self._new = version_by(context.call.key, context.run.id) if changes else ""

    async def begin(self) -> None:
        state = self._state
        self._has_lock = await state.lock.acquire()
        state.is_removed = False
        if self._new:
            await asyncio.to_thread(state.versions.begin, state.version, self._new)
        else:
            await asyncio.to_thread(state.versions.go_to, state.version)

    async def end(self) -> None:
        """A call that is being cancelled gets no record, so the next call undoes its changes."""
        state, found = self._state, self._state.version
        if self._new and not self._context.abandoned:
            state.version = await asyncio.to_thread(state.versions.end, found, self._new)
        self._context.record.worktree = found, state.version

    def leave(self) -> None:
        if self._has_lock:
            self._has_lock = False
            self._state.lock.release()

    async def run(self, work: Callable[[], Any]) -> Any:
        """A whole turn, with `work` on a thread."""
        try:
            await self.begin()
            value = await asyncio.to_thread(work)
            await self.end()
            return value
        finally:
            self.leave()
