"""A script's interpreter: a pydantic-monty process, driven a turn at a time from a thread.

A turn gives the script some results and runs it until all its tasks wait again. Results go in one
at a time, so whatever the script asks next belongs to the branch that received the last one.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.resources import files
from typing import Any, NamedTuple

from onceward.errors import OncewardError, require
from onceward.workflows.scripts.allow import Limits
from onceward.workflows.scripts.crossing import Customs, Errors, OverLimit

BranchId = tuple[int, int]
"""The request that forked it, and its position."""
ROOT: BranchId = (-1, 0)
Result = tuple[int, Any]
"""A request's id, and its value or exception."""

_PENDING = {"future": ...}
_PASSED: deque[str] = deque(maxlen=64)
"""The sources that last passed the type check, which takes longer than most scripts do."""
_OS_POLICY = {"datetime": "call_host", "sleep": "call_host"}


class Request(NamedTuple):
    id: int
    branch: BranchId
    phase: str
    operation: str
    values: list[Any]


class Turn(NamedTuple):
    requests: Sequence[Request] = ()
    finished: bool = False
    output: Any = None
    error: Exception | None = None


@functools.cache
def _text(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


class Sandbox:
    def __init__(self, source: str, limits: Limits) -> None:
        self._monty = require("pydantic_monty", "sandbox")
        self._source, self._limits = source, limits
        self._customs, self._errors = Customs(limits.memory_bytes), Errors(source, limits)
        self._thread = ThreadPoolExecutor(1, "onceward-script")
        self._opened = contextlib.ExitStack()
        self._work: Future[Turn] | None = None
        self._pid: int | None = None
        self._closed = False
        self._snapshot: Any = None
        self._calls = 0
        self._place: tuple[BranchId, str] = (ROOT, "")
        self._waiting: dict[int, tuple[BranchId, str]] = {}
        self._forks: dict[int, tuple[BranchId, str]] = {}
        self._results: deque[Result] = deque()
        self._requests: list[Request] = []

    def start(self, args: Any, seed: str, phase: str, type_check: bool) -> Future[Turn]:
        self._place = (ROOT, phase)
        return self._submit(lambda: self._start(args, seed, type_check))

    def check(self) -> Future[Turn]:
        """Parse and type-check the script, and run none of it."""
        return self._submit(self._check)

    def resume(self, results: Sequence[Result]) -> Future[Turn]:
        self._results += results
        return self._submit(self._advance)

    def close(self) -> None:
        self._closed = True
        if self._pid and self._work and not self._work.done():
            with contextlib.suppress(OSError):
                os.kill(self._pid, signal.SIGTERM)
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting, and the pipe closes
            self._thread.submit(self._opened.close)
        self._thread.shutdown(wait=False)

    def _submit(self, work: Callable[[], Turn]) -> Future[Turn]:
        self._work = self._thread.submit(self._turn, work)
        return self._work

    def _turn(self, work: Callable[[], Turn]) -> Turn:
        self._requests = []
        try:
            return work()
        except self._monty.MontyError as error:
            return Turn(self._requests, error=self._errors.outward(error))
        except Exception as error:
            return Turn(error=error)

    def _session(self, seed: str) -> Any:
        limits = self._limits
        # A process for each script, so that none waits for another or sees what it left behind.
        pool = self._monty.Monty(
            min_processes=0,
            max_processes=1,
            execution_clock="cpu" if sys.platform == "linux" else "wall",
            request_timeout=30 + 10 * limits.cpu_seconds,
        )
        session = self._opened.enter_context(pool).checkout(
            script_name="script.py",
            limits={
                "max_feed_duration_secs": limits.cpu_seconds,
                "max_memory": limits.memory_bytes,
                "max_suspensions": 2 * limits.calls + 100,
            },
            type_check=True,
            type_check_stubs=_text("stubs.pyi"),
            type_check_format="concise",
            os_policy={**_OS_POLICY, "random_start": {"seed": seed}},
        )
        self._pid = self._opened.enter_context(session).worker_pid
        return session

    def _feed(self, session: Any, source: str, type_check: bool) -> Any:
        snapshot = session.feed_start(
            source, print_callback=lambda *_: None, skip_type_check=not type_check
        )
        while getattr(snapshot, "function_name", "") == "import_stubs":
            snapshot = snapshot.resume_auto()
        return snapshot

    def _prepare(self, args: Any, seed: str) -> Any:
        session = self._session(seed)
        prelude = f"{_text('prelude.py')}\n_has_tasks = {'asyncio' in self._source}"
        session.feed_run(prelude, inputs={"args": args}, skip_type_check=True)
        return session

    def _check(self) -> Turn:
        # It stops at the request in front, which moves every line down by one.
        if self._source not in _PASSED:
            self._errors = Errors(self._source, self._limits, shift=1)
            self._feed(self._prepare({}, ""), f"ctx.log('')\n{self._source}", True)
            _PASSED.append(self._source)
        return Turn(finished=True)

    def _start(self, args: Any, seed: str, type_check: bool) -> Turn:
        session = self._prepare(args, seed)
        if not self._closed:
            checks = type_check and self._source not in _PASSED
            self._snapshot = self._feed(session, self._source, checks)
            if checks:
                _PASSED.append(self._source)
        return self._advance()

    def _advance(self) -> Turn:
        monty, snapshot = self._monty, self._snapshot
        while not self._closed:
            kind = type(snapshot)
            if kind is monty.FutureSnapshot:
                if not self._results:
                    break
                id, value = self._results.popleft()
                self._place = self._waiting.pop(id)
                snapshot = snapshot.resume({id: self._answer(value)})
            elif kind is monty.MontyComplete:
                return Turn(self._requests, True, self._output(snapshot.output))
            else:
                snapshot = self._serve(snapshot)
        self._snapshot = snapshot
        return Turn(self._requests)

    def _answer(self, value: Any) -> dict[str, Any]:
        failed = isinstance(value, BaseException)
        return self._errors.inward(value) if failed else {"return_value": value}

    def _output(self, value: Any) -> Any:
        try:
            return self._customs.plain(value)
        except ValueError as error:
            raise OncewardError("value.refused", f"In the script's output, {error}.") from None

    def _serve(self, snapshot: Any) -> Any:
        self._calls += 1
        if self._calls > self._limits.calls:
            raise OverLimit(
                "script.too_many_calls",
                f"The script made over {self._limits.calls:,} calls. Is a loop endless?",
            )
        name = getattr(snapshot, "function_name", None)
        if name is None:
            return snapshot.resume()
        if name == "import":
            return snapshot.resume_auto()
        if not snapshot.is_os_function and name != "_onceward":
            message = f"name '{name}' is not defined"
            return snapshot.resume({"exc_type": "NameError", "message": message})
        try:
            if name == "asyncio.sleep":
                answer = self._request(snapshot.call_id, "sleep", None, snapshot.args[:1])
            elif snapshot.is_os_function:
                raise OncewardError(
                    "script.not_allowed",
                    f"A script has no files, network, environment or clock, so no {name}. "
                    "Use a tool, args, await ctx.now() or await asyncio.sleep().",
                )
            else:
                answer = self._request(snapshot.call_id, *snapshot.args)
        except OverLimit:
            raise
        except (OncewardError, ValueError, TypeError, LookupError) as error:
            answer = self._answer(error)
        return snapshot.resume(answer)

    def _request(self, id: int, operation: str, entered: Any, raw: Any) -> dict[str, Any]:
        operation, values = self._customs.plain(operation), self._customs.plain(raw)
        if entered is not None:
            fork, index = self._customs.plain(entered)
            self._place = ((int(fork), int(index)), self._forks[fork][1])
        if operation == "join":
            self._place = self._forks.pop(values[0])
        branch, phase = self._place
        if operation == "enter":
            self._results.append((id, None))
        elif operation != "end_phase":
            self._requests.append(Request(id, branch, phase, str(operation), values))
        if operation in ("phase", "end_phase"):
            self._place = (branch, str(values[0])[:200])
        if operation in ("phase", "end_phase", "log"):
            return {"return_value": phase}
        if operation == "fork":
            self._forks[id] = self._place
        self._waiting[id] = self._place
        return _PENDING
