"""A thread that looks after an engine's runs while some code blocks their event loop.

It renews their leases over a connection of its own, says which line is blocking, and stops that
code once it has used up its time. A process that is frozen or dead has no watchdog either, so it
loses its leases.
"""

from __future__ import annotations

import asyncio
import contextvars
import logging
import sys
import threading
import time
import traceback
from functools import partial
from itertools import takewhile
from types import FrameType

from onceward.engine.interrupts import allow_waking, interrupt
from onceward.engine.runtime import RUNTIME, Runtime
from onceward.engine.stand_in import StandIn, fail_blocker, give_up_unbegun
from onceward.engine.thread_time import ThreadTimer
from onceward.errors import OncewardError
from onceward.execution.context import CURRENT_CALL
from onceward.execution.live import LiveExecution
from onceward.replay.calls import CALL_SITE
from onceward.replay.loop import Callback, WorkflowLoop, callback_of
from onceward.values.stored_errors import error_at, line_of

log = logging.getLogger("onceward")
TICK_SECONDS = 0.1
BODY_LEASES, MIN_BODY_SECONDS = 1 / 3, 2.0
"""How long a workflow's body may go on without waiting: a part of a lease, but at least this."""
STEP_LEASES, MIN_STEP_SECONDS = 4, 10.0
"""How long any other code may block the loop before the leases are given up."""
WARNING_LEASES = 1 / 6
SHED_SECONDS = 0.5
"""After this long, a blocked worker gives up the runs that it has claimed and not begun."""
UNWIND_SECONDS = 1.0
"""How long interrupted code has for its cleanup before it is interrupted again."""
MAX_INTERRUPTS = 3
"""Code that outlasts this many is in a call that Python cannot interrupt."""
_DEBUGGERS = ("bdb", "pydevd")


class _Blockage:
    """One callback that has kept the loop from turning since the watchdog's last look."""

    def __init__(self, callback: Callback | None, runtime: Runtime) -> None:
        self.callback, self.seconds = callback, 0.0
        self.warned = self.shed = self.given_up = False
        self.error: OncewardError | None = None
        self.interrupts, self.interrupt_at = 0, 0.0
        variables = callback.variables if callback else contextvars.Context()
        site, call = variables.get(CALL_SITE), variables.get(CURRENT_CALL)
        # Engines may share a loop, and each answers only for its own runs.
        ours = site and variables.get(RUNTIME) is runtime
        self.execution = site.execution if site and ours else None
        self.workflow: tuple[str, str] | None = None
        """The scope and the workflow of the run at fault."""
        if isinstance(self.execution, LiveExecution):
            self.workflow = self.execution.state.lease.scope, self.execution.run.workflow
        self.in_body = callback is not None and isinstance(callback.loop, WorkflowLoop)
        self.name = f"The step {call.call.name}" if call else "Some code"
        if site:
            self.name = "The body" if self.in_body else self.name
            self.name += f" of run {site.execution.run.id}"


class Watchdog:
    def __init__(self, runtime: Runtime) -> None:
        """Starts watching the running loop."""
        self._runtime, lease = runtime, runtime.timing.lease
        self._body_limit = max(BODY_LEASES * lease, MIN_BODY_SECONDS)
        self._step_limit = max(STEP_LEASES * lease, MIN_STEP_SECONDS)
        self._tick = min(TICK_SECONDS, max(lease / 8, 0.01))
        self._loop, self._timer = asyncio.get_running_loop(), ThreadTimer()
        self._stopping = threading.Event()
        self._answered = True
        self._blockage: _Blockage | None = None
        self._stand_in = StandIn(runtime)
        self._renewal, self._renewed_at = 0.0, time.monotonic()
        """The time of the heartbeat's latest renewal, and when anybody last renewed."""
        allow_waking()
        self._thread = threading.Thread(target=self._watch, name="onceward-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._stopping.wait(self._tick) and self._runtime.is_open:
            if (renewal := self._runtime.heartbeat.renewed_at) != self._renewal:
                self._renewal, self._renewed_at = renewal, time.monotonic()
            if self._answered:
                self._answered, self._blockage = False, None
                try:
                    self._loop.call_soon_threadsafe(self._answer)
                except RuntimeError:  # The loop was closed, and the engine never was.
                    return
            elif self._loop.is_running():
                self._attend()
            elif self._loop.is_closed():
                return

    def _answer(self) -> None:
        self._answered = True

    def _attend(self) -> None:
        seconds = self._timer.lap(self._tick)
        frame = sys._current_frames().get(self._timer.thread)
        callback, blockage = callback_of(frame), self._blockage
        if blockage is None or blockage.callback != callback:
            blockage = self._blockage = _Blockage(callback, self._runtime)
        elif frame and not _is_debugged(frame):
            blockage.seconds += seconds
            if not blockage.error:
                self._judge(blockage, frame)
            if blockage.error:
                self._dislodge(blockage, blockage.error)
        overdue = time.monotonic() - self._renewed_at >= self._runtime.timing.lease / 3
        if overdue and blockage.seconds < self._step_limit and self._runtime.heartbeat.grants():
            self._stand_in.send(self._renew)
        elif self._runtime.claimants and blockage.seconds >= SHED_SECONDS and not blockage.shed:
            blockage.shed = self._give_up_unbegun(blockage)

    def _judge(self, blockage: _Blockage, frame: FrameType) -> None:
        runtime, execution, seconds = self._runtime, blockage.execution, blockage.seconds
        limit = self._body_limit if blockage.in_body else self._step_limit
        if execution and execution.loop.stuck and seconds >= UNWIND_SECONDS:
            blockage.error = execution.loop.stuck  # More code of a run that has failed already.
        # Where no worker is serving, a step that blocks holds up only the program that called it.
        elif execution and seconds >= limit and (blockage.in_body or runtime.workers):
            blockage.error = execution.loop.stuck = _verdict(blockage, frame, limit)
            self._loop.call_soon_threadsafe(execution.fault, blockage.error)
            log.error("%s", blockage.error.message)
            if blockage.workflow:
                self._put_off_its_like(*blockage.workflow, limit)
        elif blockage.in_body or not runtime.heartbeat.grants():
            return
        elif seconds >= limit and not blockage.given_up:
            blockage.given_up = True
            log.error("%s. This process's leases are left to expire.", _describe(blockage, frame))
        elif seconds >= WARNING_LEASES * runtime.timing.lease and not blockage.warned:
            blockage.warned = True
            log.warning(
                "%s. Every run in this process waits for it. Write a step that blocks as a plain "
                "`def`, which runs in a thread.",
                _describe(blockage, frame),
            )

    def _dislodge(self, blockage: _Blockage, error: OncewardError) -> None:
        """Interrupt the code of a failed run. If it does not stop, store the failure from here."""
        if blockage.seconds >= blockage.interrupt_at:
            blockage.interrupt_at = blockage.seconds + UNWIND_SECONDS
            blockage.interrupts += 1
            interrupt(self._timer.thread, blockage.callback)
        if blockage.interrupts > MAX_INTERRUPTS and not blockage.given_up:
            blockage.given_up = self._stand_in.send(
                partial(fail_blocker, blockage.execution, error)
            )

    async def _renew(self, runtime: Runtime) -> None:
        started = time.monotonic()
        await runtime.store.renew(runtime.heartbeat.grants(), runtime.timing.lease)
        self._renewed_at = started

    def _give_up_unbegun(self, blockage: _Blockage) -> bool:
        def is_blocked() -> bool:
            return self._blockage is blockage and not self._answered

        return self._stand_in.send(partial(give_up_unbegun, blockage.workflow, is_blocked))

    def _put_off_its_like(self, scope: str, workflow: str, blocked: float) -> None:
        """A run has failed for blocking. Others of its workflow may be about to do the same."""
        runtime = self._runtime
        runtime.loopers.note(scope, workflow, blocked)
        if not runtime.loopers.pause(scope, workflow):
            return
        for task, lease in list(runtime.tasks.items()):
            if lease.scope == scope and lease.holder.startswith(tuple(runtime.claimants)):
                supervisor = runtime.supervisors.get(task)
                name = supervisor.run.workflow if supervisor else lease.topic
                if name == workflow and not (supervisor and supervisor.execution.loop.stuck):
                    runtime.halt(task)


def _describe(blockage: _Blockage, frame: FrameType) -> str:
    line = line_of(_stack(blockage, frame))
    return f"{blockage.name} has blocked the event loop for {blockage.seconds:.1f} s, at {line}"


def _verdict(blockage: _Blockage, frame: FrameType, limit: float) -> OncewardError:
    stack = _stack(blockage, frame)
    if blockage.in_body:
        code, did = "workflow.never_yields", "went on without waiting"
        advice = "End the loop there, or move long work into a @step"
    else:
        code, did = "step.blocks_loop", "blocked the event loop"
        advice = "Write it as a plain `def`, which runs in a thread"
    message = f"{blockage.name} {did} for {round(limit, 1):g} s, at {line_of(stack)}. {advice}."
    return error_at(stack, code, message)


def _stack(blockage: _Blockage, frame: FrameType) -> traceback.StackSummary:
    """The frames of the callback that is running, outermost first."""
    first = blockage.callback and blockage.callback.frame
    frames = takewhile(lambda entry: entry[0] is not first, traceback.walk_stack(frame))
    return traceback.StackSummary.extract(reversed(list(frames)))


def _is_debugged(frame: FrameType) -> bool:
    """Whether a person is at a breakpoint."""
    modules = (f.f_globals.get("__name__") for f, _ in traceback.walk_stack(frame))
    return any(module in _DEBUGGERS for module in modules)
