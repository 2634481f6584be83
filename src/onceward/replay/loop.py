"""The small event loop that a workflow's body runs on.

It has no selector and no clock of its own, so when its queue is empty nothing can move until the
journal releases a result. That is what makes order exact.

Every use of a private part of asyncio is in this file. tests/replay/test_asyncio_internals.py fails
if CPython changes one of them.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import sys
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextvars import Context, ContextVar, copy_context
from traceback import StackSummary
from types import FrameType
from typing import Any, NamedTuple, NoReturn, cast

from onceward.errors import OncewardError
from onceward.values.stored_errors import error_at, line_of

log = logging.getLogger("onceward")

MAX_ROUNDS = 2_000_000
_set_running, _get_running = asyncio._set_running_loop, asyncio._get_running_loop
_WAKE_SLEEPER = asyncio.futures._set_result_unless_cancelled  # type: ignore[attr-defined]


HANDLING: ContextVar[BaseException | None] = ContextVar("onceward.handling", default=None)
"""The exception that was being handled where the running task was created."""


class Interrupted(BaseException):
    """Raised in code that has kept an event loop for too long. Its run has failed already."""


class Callback(NamedTuple):
    """What an event loop is running."""

    frame: FrameType
    loop: asyncio.AbstractEventLoop
    variables: Context


def callback_of(frame: FrameType | None) -> Callback | None:
    """The innermost callback that `frame` runs under. The frame may be another thread's."""
    while frame and frame.f_code is not asyncio.Handle._run.__code__:
        frame = frame.f_back
    handle = frame and frame.f_locals.get("self")
    return Callback(frame, handle._loop, handle._context) if frame and handle else None


class Alarm(asyncio.TimerHandle):
    __slots__ = ("on_cancel",)
    on_cancel: Callable[[], None]

    def ring(self) -> None:
        if not self.cancelled():
            self._run()


SetTimer = Callable[[Alarm, str, float], None]
"""Given an alarm, "sleep" or "timeout", and the delay in seconds."""


class NumberedTask(asyncio.Task[Any]):
    """Hashed by number and not by address, so that a set of tasks has the same order on replay.

    `asyncio.wait` returns sets, and a `TaskGroup` cancels its tasks in the order of one.
    """

    __slots__ = ("number",)
    number: int

    def __hash__(self) -> int:
        return self.number

    def cancel(self, msg: Any = None) -> bool:
        is_cancelling = super().cancel(msg)
        if self._must_cancel:  # type: ignore[attr-defined]
            cast(WorkflowLoop, self.get_loop()).has_thrown = True
        return is_cancelling


class _Succeeded:
    """Shown to a task in place of the failed future that wakes it.

    A task throws a future's exception into its coroutine, and until the next wait Python then hides
    the exceptions that the outer coroutines are handling. A refund would not be known as cleanup.
    If the task just goes on, the `await` raises that exception itself, and nothing is hidden.
    """

    def __init__(self, future: asyncio.Future[Any]) -> None:
        self._future = future

    def result(self) -> None:
        if not self._future.cancelled():
            self._future.exception()  # Otherwise asyncio may log that nobody has looked at it.


class WorkflowLoop(asyncio.AbstractEventLoop):
    def __init__(self, line: str, now: float, set_timer: SetTimer) -> None:
        self.now = now
        """The time of the latest result released, so that `loop.time()` replays."""
        self.ready: deque[asyncio.Handle] = deque()
        self.held: Future[Any] | None = None
        """Set by a task that is about to yield: nothing else moves until this is done."""
        self.stuck: OncewardError | None = None
        """Why the run was failed while its code was running. The body must not go on."""
        self.has_thrown = False
        """Whether a task was cancelled while it waited for no future. See `_Succeeded`."""
        self._set_timer = set_timer
        self._tasks: list[asyncio.Task[Any]] = []
        # asyncio keeps all of a process's tasks in one set, so lines start at different numbers.
        self._numbers = itertools.count(zlib.crc32(line.encode()) + 1)
        self._prune_at = 64
        self._rounds = 0
        self._closed = False

    def advance(self, until: float) -> bool:
        """Run callbacks, and say whether it fell idle before the `time.monotonic()` deadline."""
        if self.stuck and not self._closed:
            raise self.stuck
        if not (ready := self.ready):
            self._rounds = 0
            return True
        host = _get_running()
        _set_running(self)
        try:
            while ready:
                self._rounds += 1
                if self._rounds > MAX_ROUNDS:
                    raise _never_idle(ready[0])
                for _ in range(len(ready)):
                    handle = ready.popleft()
                    if not handle._cancelled:
                        try:  # noqa: SIM105
                            handle._run()
                        except SystemExit:  # it stays on its task, and fails only this run
                            pass
                    if self.held or (ready and time.monotonic() > until):
                        return False
        finally:
            _set_running(host)
        self._rounds = 0
        return True

    @property
    def is_wide(self) -> bool:
        """Whether it had many unfinished tasks when they were last counted."""
        return self._prune_at > 256

    def unfinished(self) -> list[asyncio.Task[Any]]:
        self._tasks = [task for task in self._tasks if not task.done()]
        return list(self._tasks)

    def discard(self) -> None:
        """Unwind what is still waiting. The caller answers no further call."""
        self._closed = True
        self._rounds = 0
        for _ in range(8):
            self.held = None
            if not (tasks := self.unfinished()):
                return
            for task in tasks:
                task.cancel()
            self.advance(time.monotonic() + 5)
        for task in self.unfinished():
            task._log_destroy_pending = False  # type: ignore[attr-defined]

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        if getattr(callback, "__name__", "") == "task_wakeup" and _has_failed(args[0]):
            args = (_Succeeded(args[0]),)
        handle = asyncio.Handle(callback, args, self, context)
        self.ready.append(handle)
        return handle

    def call_later(  # type: ignore[override]
        self, delay: float, callback: Callable[..., object], *args: Any, context: Any = None
    ) -> asyncio.TimerHandle:
        return self.call_at(self.now + delay, callback, *args, context=context)

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., object], *args: Any, context: Any = None
    ) -> asyncio.TimerHandle:
        alarm = Alarm(when, callback, args, self, context)
        name = "sleep" if callback is _WAKE_SLEEPER else "timeout"
        self._set_timer(alarm, name, round(min(max(when - self.now, 0), 1e12), 6))
        return alarm

    def _timer_handle_cancelled(self, alarm: Alarm) -> None:
        alarm.on_cancel()

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        options.pop("eager_start", None)
        task = NumberedTask.__new__(NumberedTask)
        if options.get("context") is None:
            options["context"] = self.variables_for_task()
        task.number = next(self._numbers)
        asyncio.Task.__init__(task, coro, loop=self, **options)
        if len(self._tasks) >= self._prune_at:
            self._prune_at = 2 * len(self.unfinished()) + 64
        self._tasks.append(task)
        return task

    def variables_for_task(self) -> Context:
        """A task that is created in an `except` or `finally` block belongs to that block."""
        variables = copy_context()
        if error := sys.exception():
            variables.run(HANDLING.set, error)
        return variables

    def time(self) -> float:
        return self.now

    get_debug = staticmethod(bool)  # It gives False, and asyncio asks for each future and callback.

    def get_task_factory(self) -> None:
        return None

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not (self._closed or self.stuck):
            log.error("In a workflow: %s", context["message"], exc_info=context.get("exception"))


def _has_failed(future: Any) -> bool:
    return future._exception is not None or future.cancelled()


def _never_idle(spinning: asyncio.Handle) -> OncewardError:
    task = getattr(spinning._callback, "__self__", None)  # type: ignore[attr-defined]
    coroutine: Any = task.get_coro() if isinstance(task, asyncio.Task) else None
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        coroutine = coroutine.cr_await
    stack = StackSummary.extract(frames)
    message = (
        f"The workflow spins without waiting, at {line_of(stack)}, so no call can start. "
        "Wait on an asyncio.Event instead of looping over sleep(0)."
    )
    return error_at(stack, "workflow.never_idle", message)


def in_workflow() -> bool:
    return type(_get_running()) is WorkflowLoop


def call_outside(host: asyncio.AbstractEventLoop, action: Callable[[], object]) -> None:
    """Call it from a workflow's body, so that the tasks which it starts are no part of the run."""
    inside = _get_running()
    _set_running(host)
    try:
        action()
    finally:
        _set_running(inside)


def in_event_loop() -> bool:
    return _get_running() is not None


def _ordered_set(items: Iterable[Any] = ()) -> Any:
    """`set`, except that in a workflow it keeps coroutines in the order given."""
    if not in_workflow():
        return set(items)
    ordered = dict.fromkeys(items)
    return set(ordered) if all(map(asyncio.isfuture, ordered)) else ordered.keys()


# `as_completed` starts coroutines in the order of `set(them)`, which is by address, so a replay
# would hand identical calls each other's results. It gives a loop no say in that order, and
# wrapping it would miss `from asyncio import as_completed`.
vars(asyncio.tasks)["set"] = _ordered_set


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise OncewardError(
        "workflow.io_in_body",
        "A workflow's body cannot do I/O or use threads, because a replay would repeat it. "
        "Move this into a function decorated with @step.",
    )


for _name, _member in vars(asyncio.AbstractEventLoop).items():
    if callable(_member) and not _name.startswith("_") and _name not in vars(WorkflowLoop):
        setattr(WorkflowLoop, _name, _refuse)
