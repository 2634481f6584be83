"""The lines that runs start: tasks of named agents, and runs that a model asks for."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
from collections import deque
from collections.abc import Sequence

from onceward.agents.named.members import Members
from onceward.agents.sessions.endings import unlock_all
from onceward.agents.waiting import ChildRuns
from onceward.engine import cancelling
from onceward.engine.feeds import is_settled
from onceward.engine.launcher import Launcher
from onceward.engine.revisions import Revision
from onceward.engine.runtime import Runtime
from onceward.engine.slots import SLOT, Slot, beside, slot_on
from onceward.errors import OncewardError, clamp
from onceward.journal.leases import is_available
from onceward.journal.runs import RunRow, newest_run
from onceward.records import ENDED, UNFINISHED
from onceward.stores.protocol import Wake, Write

log = logging.getLogger("onceward")
_Errand = tuple[str, str, Slot | None]
"""A scope, a line, and the slot of the run that wants it executed."""


class Children:
    """Executes, in this process, the lines that its runs start."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        runtime.endings.append(self.ending)
        runtime.child_runs = lambda scope: _OfRun(self, scope, slot_on(runtime))
        self.following: dict[_Errand, asyncio.Task[None]] = {}
        self.left: deque[tuple[str, str]] = deque(maxlen=1000)
        """The latest lines that were parked or diverged when last seen."""
        self.detached = False
        """Whether closing the engine hands the lines back, instead of waiting for them."""
        self._again: set[_Errand] = set()

    def attend(
        self, scope: str, line: str, slot: Slot | None, unfinished: set[str] | None = None
    ) -> None:
        """`unfinished` gets the line and those that it leads to, each until it is seen to end."""
        key, unfinished = (scope, line, slot), set() if unfinished is None else unfinished
        unfinished.add(line)
        self._again.add(key)
        if key not in self.following:
            # An empty context, so that the line inherits nothing from the task that started it.
            # Not through the task factory: an eager one could finish the task before it is listed.
            following = self._follow(key, unfinished)
            self.following[key] = asyncio.Task(following, context=contextvars.Context())

    async def finish(self, wait: bool) -> None:
        """Before the engine closes: wait for the lines that no worker of its own is executing."""
        runtime = self._runtime
        if self.detached:
            return
        runtime.stop_workers()
        try:
            while wait and (tasks := [t for (*_, slot), t in self.following.items() if not slot]):
                await asyncio.wait(tasks)
        finally:
            if lines := sorted(line for _, line, slot in self.following if not slot):
                log.warning(
                    "The engine is closing while spawned agents work. They are queued for a "
                    "worker, or can be resumed: %s",
                    ", ".join(map(clamp, lines[:20])) + ", ..." * (len(lines) > 20),
                )

    async def retry(self, scope: str, line: str) -> None:
        run = await newest_run(self._runtime.store, scope, line)
        if run and run.status == "failed" and self._runtime.programs.find(run):
            with contextlib.suppress(OncewardError):  # someone else has just resumed it
                resuming = Launcher(self._runtime, scope).resume(line, Revision())
                await asyncio.shield(beside(slot_on(self._runtime), resuming))

    async def ending(self, scope: str, run: RunRow) -> Sequence[Write]:
        store = self._runtime.store
        if run.status == "cancelled":
            self.attend(scope, run.line, slot_on(self._runtime))
        wakes = map(Wake, run.wakes)
        freed = await unlock_all(store, scope, run, run.agent_task.agent if run.agent_task else "")
        return [*wakes, *freed, *await Members(store, scope).ending(run)]

    async def _follow(self, key: _Errand, unfinished: set[str]) -> None:
        runtime, (scope, line, slot) = self._runtime, key
        SLOT.set(slot)
        try:
            while key in self._again and runtime.is_open and not runtime.closing:
                self._again.discard(key)
                async with slot.loan if slot else contextlib.nullcontext():
                    if await self._advance(Launcher(runtime, scope), line, slot, unfinished):
                        self._again.add(key)
        except OncewardError as error:
            log.info("Line %s is left to a worker: %s", line, error)
        finally:
            self._again.discard(key)
            del self.following[key]

    async def _advance(
        self, launcher: Launcher, line: str, slot: Slot | None, unfinished: set[str]
    ) -> bool:
        """Execute the line here if it is due, or wait for it. Returns whether to look again."""
        runtime, scope = self._runtime, launcher.scope
        lease, run = await launcher.lease(line), await newest_run(runtime.store, scope, line)
        if run and run.status in ENDED:
            unfinished.discard(line)
            await self._pass_on(launcher, run, unfinished)
        elif run and run.status in ("parked", "diverged") and (scope, line) not in self.left:
            self.left.append((scope, line))
        if not run or not lease or run.status not in UNFINISHED:
            return False
        if slot and not (slot.is_held and is_available(lease)):
            return False  # The lending run has ended, or the line is being executed already.
        task = None
        if not is_available(lease):
            held = (t for t, own in runtime.tasks.items() if (own.scope, own.line) == (scope, line))
            task = next(held, None)
        elif (
            (lease.holder or not is_settled(run, lease))
            and self._runtime.programs.find(run)
            and not runtime.closing
        ):
            task = await beside(slot, launcher.recover(line))
        if task:
            await asyncio.wait([task])
        return task is not None and not task.cancelled() and task.result().status != "queued"

    async def _pass_on(self, launcher: Launcher, run: RunRow, unfinished: set[str]) -> None:
        """After `run` has ended, stop the tasks it started if need be, and run those it queued."""
        members = Members(self._runtime.store, launcher.scope)
        if run.status == "cancelled":
            for child in await members.started_by(run.line):
                if child.stopped:
                    await cancelling.cancel(launcher, child.line, f"run.{run.id}")
        member = await members.of_run(run)
        for found in (member, member and await members.get(member.entry.parent_session)):
            if found and found.busy and found.line != run.line:
                self.attend(launcher.scope, found.line, slot_on(self._runtime), unfinished)


class _OfRun(ChildRuns):
    def __init__(self, children: Children, scope: str, slot: Slot | None) -> None:
        self._children, self._scope, self._slot = children, scope, slot
        self._loop, self._unfinished = asyncio.get_running_loop(), set[str]()

    def attend(self, line: str) -> None:
        # The caller may be on the workflow's loop, where no task of the host's can be made.
        self._loop.call_soon(self._children.attend, self._scope, line, self._slot, self._unfinished)

    def attend_again(self) -> None:
        for line in sorted(self._unfinished):
            self.attend(line)

    async def retry(self, line: str) -> None:
        await self._children.retry(self._scope, line)
