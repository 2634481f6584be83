"""One pass of a workflow over its line's journal: the order in which results are released.

Results go to the workflow one at a time, each when its loop is idle: recorded ones first, in
recorded order, and live ones in the order committed. Nothing starts live while anything can replay.
"""

from __future__ import annotations

import asyncio
import contextvars
import sys
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable
from functools import cached_property
from heapq import heappop, heappush
from typing import Any, NamedTuple

from onceward.clock import Clock
from onceward.errors import OncewardError
from onceward.journal.entries import IndexedRecord, Record
from onceward.journal.gates import Gates
from onceward.journal.runs import RunRow
from onceward.replay.branches import Branch
from onceward.replay.calls import CALL_SITE, TIMEOUTS, CallSite, Code, Execution, ReplayedCall
from onceward.replay.collector import collecting_rarely
from onceward.replay.explain import Departure, Explainer, missed_gate, missed_record
from onceward.replay.index import Rank, ReplayIndex
from onceward.replay.loop import HANDLING, SetTimer, WorkflowLoop
from onceward.replay.matching import match
from onceward.replay.stopping import missed_wait
from onceward.values.codecs import summarise
from onceward.values.fingerprints import Fingerprint

SLICE_SECONDS = 0.005
"""How long a workflow may keep the host's loop from heartbeats and other runs."""


class Workload(NamedTuple):
    """What the layers above give an execution to run."""

    body: Callable[[], Awaitable[Any]]
    program: Code
    fingerprint: Fingerprint
    set_timer: SetTimer
    version: str = ""
    """Of the code, as a run's row keeps it."""


class Replayer(Execution):
    """Replays. A subclass says what happens to the calls that cannot be replayed."""

    def __init__(
        self, run: RunRow, index: ReplayIndex, gates: Gates, clock: Clock, workload: Workload
    ) -> None:
        self.run, self.index, self.gates, self.clock = run, index, gates, clock
        self.program, self._body = workload.program, workload.body
        self.body, self.code_version = workload.fingerprint, workload.version
        self.after_replay, self.held_bytes, self.comparisons = {}, {}, {}
        self.open_branches, self.positional, self.tools = set(), set(), set()
        self.functions, self.tool_objects, self.fingerprints = {}, {}, set()
        self.loop = WorkflowLoop(run.line, index.began_at, workload.set_timer)  # type: ignore[abstract]
        self.host_loop = asyncio.get_running_loop()
        self.unstarted: list[ReplayedCall] = []
        self.committed: deque[tuple[ReplayedCall, Record, int]] = deque()
        """Live results that are durable and not yet released, each with its position."""
        self._replayable: list[tuple[int, int, int, ReplayedCall, IndexedRecord, Any]] = []
        """A heap of matched calls, each after its record's rank."""
        self.due: tuple[Rank, Callable[[], object]] | None = None
        """Something to do at its recorded place: before any record from that rank on."""
        self._failures: dict[int, BaseException] = {}
        """By id, the exceptions of failed calls that the body has been given."""
        self._handled: list[ReplayedCall] = []
        """Effects that were made while some other exception was being handled."""
        self.cancelled = False
        """Whether the body has been cancelled from outside."""
        self.halted = False
        """Set when the run is to be queued again. The body stays where it is, and is never idle."""
        self._begun = self._scheduled = False
        self._context = contextvars.copy_context()

    @cached_property
    def explainer(self) -> Explainer:
        return Explainer(self.index)

    @property
    def idle(self) -> bool:
        return not self._scheduled

    @property
    def error(self) -> BaseException | None:
        """What the body raised, if it has."""
        if not self.main.done():
            return None
        return asyncio.CancelledError() if self.main.cancelled() else self.main.exception()

    def begin(self) -> None:
        # The body starts with no context variables, so it behaves alike whoever executes it.
        self.main = self.loop.create_task(self._root(), context=contextvars.Context())
        self._begun = True
        self.schedule()

    async def _root(self) -> Any:
        branch = Branch(self.index.root)
        entered = CALL_SITE.set(CallSite(self, branch))
        try:
            output = await self._body()
        except Exception as error:
            self.blame(branch, error)
            self._note_cleanups(error)
            raise
        finally:
            strays = [task for task in self.loop.unfinished() if task is not self.main]
            for task in strays:
                task.cancel()
            if strays:
                await asyncio.gather(*strays, return_exceptions=True)
        CALL_SITE.reset(entered)  # Otherwise the run would be a cycle, and be freed late.
        return output

    def cancel_body(self) -> None:
        self.cancelled = True
        self.main.cancel()

    def request(self, call: ReplayedCall, site: CallSite) -> asyncio.Future[Any]:
        branch = site.branch
        call.site, call.history, call.basis = site, branch.history, branch.basis
        call.key = f"{branch.path}:{call.spec}:{branch.occurrence(call.spec)}"
        call.variables = contextvars.copy_context()
        future: asyncio.Future[Any] = asyncio.Future(loop=self.loop)
        call.future = future
        branch.waiting += 1
        if self.closed:
            future.cancel()
            return future
        if call.influence == "effect" or self.cancelled:
            self.classify(call)
        record = self.find(call)
        if record is not None:
            try:
                value = None if record.error else call.decode(record)
            except ValueError as error:
                call.previous = record
                call.why = f"its stored result no longer fits its type ({summarise(error)})"
            else:
                if call.is_from_elsewhere:
                    self._reuse(call, record, value)
                else:
                    heappush(self._replayable, (*record.rank, call, record, value))
                return future
        self.unstarted.append(call)
        for timeout in TIMEOUTS.get():
            timeout.cover(call)
        return future

    def find(self, call: ReplayedCall) -> IndexedRecord | None:
        return match(self.index, call)

    def confirm(self, call: ReplayedCall, record: IndexedRecord) -> None:
        """A live call came out exactly as `record`, which is released in its place."""
        record.taken = True
        heappush(self._replayable, (*record.rank, call, record, call.decode(record)))
        self.schedule()

    def classify(self, call: ReplayedCall) -> None:
        is_effect = call.influence == "effect"
        if not (is_effect or self.cancelled) or not (cause := sys.exception() or HANDLING.get()):
            return
        call.cause = cause
        call.is_cleanup = self.cancelled or any(
            id(error) in self._failures
            or (call.site.branch.failures and type(error) is asyncio.CancelledError)
            for error in causes_of(cause)
        )
        if not call.is_cleanup:
            self._handled.append(call)

    def _note_cleanups(self, error: BaseException) -> None:
        """`error` is one that a resume retries, so the effects that it caused were cleanup."""
        causes = set(map(id, causes_of(error)))
        for call in self._handled if not self.closed else ():
            if id(call.cause) in causes and call.seq:
                self.cleaned_up(call)
        self._handled = [call for call in self._handled if id(call.cause) not in causes]

    def abandon(self, call: ReplayedCall) -> None:
        if call.future.cancelled():
            call.site.branch.waiting -= 1

    def schedule(self) -> None:
        if self._begun and not self._scheduled:
            self._scheduled = True
            self.host_loop.call_soon(self._drive, context=self._context)

    def drive_now(self) -> None:
        self._context.run(self._drive)

    def _drive(self) -> None:
        if self.closed:
            self._scheduled = False
            return
        self._scheduled = True  # What the body does meanwhile needs no further turn.
        if self.halted:
            return
        if self.loop.is_wide:
            with collecting_rarely():
                return self._drive_for_a_slice()
        self._drive_for_a_slice()

    def _drive_for_a_slice(self) -> None:
        until, loop = time.monotonic() + SLICE_SECONDS, self.loop
        try:
            while loop.advance(until) and time.monotonic() < until:
                if self.is_replaying_elsewhere or self.closed:
                    self._scheduled = False
                    return
                replayable = self._replayable
                if (due := self.due) and (not replayable or due[0] <= replayable[0][:3]):
                    self.due = None
                    due[1]()
                elif replayable:
                    self._release_replayed()
                elif self.exhausted():
                    continue
                elif self.committed:
                    self._release_live(*self.committed.popleft())
                else:
                    self._scheduled = False
                    return self.settled()
            if work := loop.held:
                # It stays scheduled, and so not idle, which keeps the run from parking.
                loop.held = None
                done = asyncio.wrap_future(work, loop=self.host_loop)
                done.add_done_callback(lambda _: self._drive(), context=self._context)
            else:
                self.host_loop.call_soon(self._drive, context=self._context)
        except Exception as error:
            self._scheduled = False
            self.fault(error)

    def _release_replayed(self) -> None:
        _, _, _, call, record, value = heappop(self._replayable)
        if call.restarts(record):
            self.unstarted.append(call)
        else:
            self._reuse(call, record, value)

    def _reuse(self, call: ReplayedCall, record: IndexedRecord, value: Any) -> None:
        self.replayed(call, record, self.index.take(record))
        self._release(call, record, record.seq, value)

    def _release_live(self, call: ReplayedCall, record: Record, seq: int) -> None:
        self.released(seq)
        try:
            value = None if record.error or call.future.done() else call.decode(record)
        except ValueError as error:
            raise OncewardError(
                "value.refused", f"The result of {call.name} does not fit: {summarise(error)}"
            ) from None
        self._release(call, record, seq, value)

    def _release(self, call: ReplayedCall, record: Record, seq: int, value: Any) -> None:
        if record.changed:
            try:
                call.check_changes(record)
            except OncewardError as error:  # The body must not be able to catch it and go on.
                self.fault(error)
                return self.close()
        if call.future.done():
            return
        self.releases += 1
        call.seq, branch = seq, call.site.branch
        branch.waiting -= 1
        branch.receive(record.token, call.influence)
        if call.influence == "effect":
            branch.records.append(seq)
            if record.drift:
                branch.receive(record.drift, "none")
        if record.at > self.loop.now:
            self.loop.now = record.at
        if record.error:
            value = call.throw(record)
            if isinstance(value, StopIteration):  # A future cannot hold one.
                value = RuntimeError(f"{call.name} raised StopIteration")
            if isinstance(value, BaseException):
                if not record.handled:
                    self._failures[id(value)] = value
                    branch.failures += 1
                return call.future.set_exception(value)
        call.future.set_result(value)

    def departure(self, *, stopping: bool = False) -> Departure | None:
        """Once nothing is left to replay: where the code has left the run's own path, if it has.

        A body that is `stopping` must stand where the run stood, inside the same `try` blocks.
        What its cleanup then does may have been edited.
        """
        index = self.index
        if self.cancelled:
            at = index.cancelled_at
            missed = at and any(record.rank < at for record in index.own.values())
            return missed_record(index, self.unstarted, self.error) if missed else None
        if index.own or index.own_doubts:
            return missed_record(index, self.unstarted, self.error)
        if self.run.version in ("", self.code_version):
            return None
        found = missed_gate(index, self.gates, self.unstarted)
        if stopping and not (found or self.is_busy_elsewhere):
            return missed_wait(index, self.gates, self.unstarted)
        return found

    def blame(self, branch: Branch, error: BaseException) -> None:
        if branch.expiry and not self.closed:
            record, releases = branch.expiry
            if releases == self.releases or any(
                isinstance(cause, TimeoutError) for cause in causes_of(error)
            ):
                self.expired(record)
                self._note_cleanups(error)

    def close(self) -> None:
        self.closed = True
        if self._begun and not self.main.done():
            # From a callback, since a task cannot be stepped from inside another.
            self.host_loop.call_soon(self._discard, context=self._context)
        elif self._begun:
            self.error  # noqa: B018  (asyncio logs an exception that nobody has looked at)
            self.loop.unfinished()  # It lets go of the body's task, which refers back to it.

    def _discard(self) -> None:
        self.loop.discard()
        self.error  # noqa: B018  (asyncio logs an exception that nobody has looked at)

    def released(self, seq: int) -> None:
        """The live result at `seq` is about to be released."""

    def expired(self, seq: int) -> None:
        """The timer recorded at `seq` failed a branch."""

    def cleaned_up(self, call: ReplayedCall) -> None:
        """An effect that has run turns out to have been caused by a failure."""

    def exhausted(self) -> bool:
        """Nothing is left to replay. Returns True if this gave the body something to do."""
        return False

    @abstractmethod
    def replayed(self, call: ReplayedCall, record: IndexedRecord, first_use: bool) -> None:
        """A record is about to be released."""

    @abstractmethod
    def settled(self) -> None:
        """Nothing can move until a live call does."""


def causes_of(error: BaseException) -> list[BaseException]:
    """`error`, and every exception that led to it or is grouped in it."""
    found, seen = [error], {id(error)}
    for item in found:
        members = item.exceptions if isinstance(item, BaseExceptionGroup) else ()
        for cause in (item.__cause__, item.__context__, *members):
            if cause is not None and id(cause) not in seen:
                seen.add(id(cause))
                found.append(cause)
    return found
