"""One call of a `@durable` function.

Its code runs on the host's loop or on a thread. Each request and tool call that it makes crosses
to the workflow's loop, and is an ordinary call there, in the function's branch.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import sys
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextvars import Context, ContextVar
from functools import partial
from typing import Any

from msgspec.structs import replace

from onceward.agents.services import SERVICES
from onceward.durable.conversations import Conversation, Conversations, number_of
from onceward.durable.crossing import call_on, copy_outcome, running_loop
from onceward.durable.exchange import Exchange
from onceward.durable.launch import start_task, start_thread
from onceward.durable.order import RecordedOrder
from onceward.durable.pace import Pace
from onceward.durable.places import FUNCTION
from onceward.durable.records import FunctionRecords
from onceward.durable.requests import RecordedCall, response_in
from onceward.durable.setbacks import GaveUp, is_giving_up
from onceward.durable.tool_calls import ToolCall
from onceward.errors import OncewardError
from onceward.execution.context import Call
from onceward.execution.live import LiveExecution
from onceward.journal.entries import IndexedRecord
from onceward.replay.branches import Branch
from onceward.replay.calls import here
from onceward.replay.loop import HANDLING
from onceward.values.keys import MASK, identifier

SLACK_SECONDS = 1.0
_Ended = Callable[[asyncio.Future[Any]], None]
DIRECT: ContextVar[Branch | None] = ContextVar("onceward.direct", default=None)
"""What this task or thread has received from the tools that it called itself."""


class FunctionRun:
    """Its methods run on the host's thread, apart from those that say otherwise."""

    def __init__(self, name: str, allowed: frozenset[str], arguments: str) -> None:
        site = here()
        self.name, self.allowed, self.branch = name, allowed, site.branch
        self.arguments = arguments
        """A hash of those that the function was called with."""
        self.execution = execution = site.execution
        execution.can_stay_warm = False
        task = identifier(execution.run.line, site.branch.path)
        self.site = replace(site, task=task, label=name)
        self._pace = SERVICES.get().run_resources.get(Pace, lambda: Pace(execution))
        path = site.branch.path
        self.records = FunctionRecords(execution, path, self._pace.stored.get(path, []))
        self._order = RecordedOrder(self.records.in_order())
        self.start = Branch("", site.branch)
        self._conversations, self._direct = Conversations(), Counter[str]()
        self._samples, self._retried = Counter[str](), dict[str, list[int]]()
        self._pending: dict[Future[Any], Call | None] = {}
        self._if_unanswered: dict[Future[Any], Callable[[], None]] = {}
        """For each pending request: what lets the next attempt take its key."""
        self._held: dict[Future[Any], Callable[[], None]] = {}
        """The calls that it is expected to give up on, each with what to do when it does."""
        self._began_at = execution.host_loop.time()
        self._clashing: deque[tuple[RecordedCall, Callable[[], None]]] = deque()
        self._is_replaying = bool(self.records.all) or name in self._pace.gated
        self._is_live = self._has_new_result = False
        self._is_cancelled = self._cancels_next = False
        self._task: asyncio.Task[Any] | None = None
        self._is_over = False
        self.refusal: OncewardError | None = None
        """Set from any thread. It is the function's outcome, even if a library swallows it."""

    async def run(self, function: Callable[[], Any], is_async: bool) -> Any:
        """On the workflow's loop: give what the function returns, or raise what it raises."""
        self._pace.running[self] = self._after_lull
        self._changed(progress=self._is_replaying)
        ended = self._launch(function, is_async)
        try:
            try:
                value = await asyncio.shield(ended)
            except asyncio.CancelledError:
                self._cancel()
                if not self.execution.closed:  # Its cleanup may call tools.
                    await asyncio.wait([ended])
                raise
            finally:
                await self._finish_streams()
        except Exception:
            if not self.refusal:
                self.records.drifted.clear()
                self._diverge()
                raise
        finally:
            self._end()
            ended.add_done_callback(lambda done: done.cancelled() or done.exception())
        if self.refusal:
            raise self.refusal
        self.records.take_all()
        return value

    def _launch(self, function: Callable[[], Any], is_async: bool) -> asyncio.Future[Any]:
        done, variables = Future[Any](), contextvars.copy_context()
        variables.run(FUNCTION.set, self)
        if is_async:
            self._task = start_task(self.name, function, variables, done)
        else:
            start_thread(self.name, function, variables, done)
        return self._watch(done)

    def _watch(self, source: Future[Any]) -> asyncio.Future[Any]:
        """A future of the workflow's loop that follows `source`."""
        target = self.execution.loop.create_future()
        source.add_done_callback(lambda _: self._soon(copy_outcome, source, target))
        return target

    def _soon(self, callback: Callable[..., object], *args: Any) -> bool:
        """From any thread: call it on the workflow's loop."""

        def enqueue() -> None:
            if self.execution.closed:
                callback(*args)
            else:
                self.execution.loop.call_soon(callback, *args, context=Context())
                self.execution.schedule()

        # With no delay there, or the run would look idle between a result and its caller's waking.
        is_there = running_loop() is self.execution.loop
        return call_on(self.execution.loop if is_there else self.execution.host_loop, enqueue)

    async def _finish_streams(self) -> None:
        """A stream that was left unread is still recorded, since it has been paid for."""
        for outcome, call in list(self._pending.items()):
            exchange = call.exchange if isinstance(call, RecordedCall) else None
            is_read = exchange and (exchange.loop is None or exchange.loop.is_running())
            if exchange and is_read and exchange.is_streaming and not self.execution.closed:
                await asyncio.wait([self._watch(outcome)])

    def _cancel(self) -> None:
        self._is_cancelled = True
        self.records.set_aside()
        index = self.execution.index
        if index.own or index.own_doubts or index.earlier or self.records.unreached:
            # What the workflow recorded after this cancellation comes once the function has ended.
            self._is_replaying, self._is_live = True, False
            self._changed(progress=True)
        if self._task:
            self._task.cancel()
        else:
            self._cancels_next = not self._pending
            for outcome in list(self._pending):
                outcome.cancel()

    def _end(self) -> None:
        self._is_over = True
        for outcome in list(self._pending):
            outcome.cancel()
        del self._pace.running[self]
        self._pace.update(self, working=False, replaying=False)

    def _changed(self, progress: bool = False) -> None:
        if self._is_over:
            return
        if progress:
            self._pace.progress()
        working = not self._pending or bool(self._clashing or self._held)
        replaying = self._is_replaying or bool(self._order.waiting or self._held)
        self._pace.update(self, working=working, replaying=replaying)

    def _after_live_call(self, future: asyncio.Future[Any]) -> None:
        self._has_new_result |= not future.cancelled()
        self._stop_ordering()

    def _stop_ordering(self) -> None:
        if not self._is_over:
            was_waiting = bool(self._order.waiting)
            self._order.give_up()
            self._changed(progress=was_waiting)

    def _after_lull(self, is_long: bool) -> None:
        if self._order.waiting:
            if is_long or not self.records.must_reach(self._order.next_key):
                self._soon(self._stop_ordering)
            return
        if is_long and self._clashing:  # What was asked for is not going to be called.
            self._conversations.unclaimed.clear()
            self._soon(self._deliver)
            return self._changed(progress=True)
        if self._held:
            return self._changed(progress=True)
        if is_long and self.records.is_behind and self._is_live:
            self._diverge()
        has_caught_up = is_long or (self._is_live and not self.records.is_behind)
        if has_caught_up and self._is_replaying:
            self._is_replaying = False
            self._changed()

    def _diverge(self) -> None:
        if self.records.is_behind and not self.execution.closed:
            self.records.require_all()
            self.execution.check_again()

    def send(self, exchange: Exchange, variables: Context) -> Future[Any]:
        """From any thread: make a model request."""
        return self._submit(partial(self._request, exchange), variables)

    def use(self, make: Callable[[], ToolCall], variables: Context) -> Future[Any]:
        """From any thread: call a tool. `make` is called on the workflow's loop."""
        if error := sys.exception():
            variables.run(HANDLING.set, error)
        return self._submit(partial(self._use, make), variables)

    def _submit(self, start: Callable[[Future[Any]], None], variables: Context) -> Future[Any]:
        outcome = Future[Any]()

        def begin() -> None:
            FUNCTION.set(None)
            if self.execution.closed or self._cancels_next or outcome.done():
                self._cancels_next = False
                outcome.cancel()
            elif self.refusal or self._is_over:
                outcome.set_exception(self.refusal or _outlived(self.name))
            else:
                self._pending[outcome] = None
                outcome.add_done_callback(lambda _: self._soon(self._forget, outcome))
                try:
                    start(outcome)
                except Exception as error:
                    outcome.set_exception(error)

        if not self._soon(variables.run, begin):
            outcome.cancel()
        return outcome

    def _forget(self, outcome: Future[Any]) -> None:
        call = self._pending.pop(outcome)
        if release := self._held.pop(outcome, None):
            release()
        if (unanswered := self._if_unanswered.pop(outcome, None)) and outcome.cancelled():
            unanswered()
        if call and call.future.cancel():
            self.execution.abandon(call)
        is_own_choice = outcome.cancelled() and not (self._is_over or self._is_cancelled)
        if call and is_own_choice and isinstance(self.execution, LiveExecution):
            note = GaveUp(call, self.execution.host_loop.time() - self._began_at)
            self.execution.request(note, replace(self.site, branch=Branch(self.branch.path)))
        self._changed()

    def _hold(self, outcome: Future[Any], note: IndexedRecord, go_on: Callable[[], None]) -> None:
        """Keep a call waiting until the function gives it up again, or until it is too late to."""

        def expire() -> None:
            if not outcome.done():
                del self._held[outcome]
                go_on()

        def release() -> None:
            timer.cancel()
            self.records.take_abandoned(note)

        seconds = note.value["seconds"] + SLACK_SECONDS
        timer = self.execution.host_loop.call_later(seconds, self._soon, expire, context=Context())
        self._held[outcome] = release

    def _fail_again(self, outcome: Future[Any], failure: IndexedRecord) -> None:
        if not outcome.done():
            self._if_unanswered.pop(outcome)()
            with contextlib.suppress(InvalidStateError):  # Another thread has cancelled it.
                outcome.set_result(response_in(failure))

    def _call(
        self, call: Call, outcome: Future[Any], occurrence: int, basis: int, ended: _Ended
    ) -> None:
        """Make the call in its turn, in a branch that gets its result and nothing else."""
        key = f"{self.branch.path}:{call.spec}:{occurrence}"

        def make() -> None:
            branch = Branch(self.branch.path, self.start)
            branch.slots, branch.counts = self.branch.slots, {call.spec: occurrence}
            branch.effects, branch.history = basis, (self.start.history + basis) & MASK
            if stored := self.records.put_back(key):
                branch.history = stored.history
                branch.effects = basis if stored.basis is None else stored.basis
            branch.inherited = branch.history, branch.effects, branch.failures
            future = self.execution.request(call, replace(self.site, branch=branch))
            future.add_done_callback(ended)
            if outcome.done():  # Its caller stopped waiting before its turn came.
                if future.cancel():
                    self.execution.abandon(call)
                return
            self._pending[outcome] = call
            if future.done():
                self._pace.progress()
            else:
                future.add_done_callback(self._after_live_call)
                if isinstance(call, RecordedCall) and not self._has_new_result:
                    self.records.look_for_drift(call)
                self._is_live = True
                expects_more = self._is_replaying and (
                    self._conversations.unclaimed or self.records.has_unused_steps
                )
                self._is_replaying = bool(self.records.is_behind or expects_more)

        def go_on() -> None:
            self._order.in_turn(key, partial(variables.run, make))
            self._changed(progress=self._is_replaying or self.records.is_behind)

        variables, setback = contextvars.copy_context(), self.records.next_setback(key)
        if setback is None:
            go_on()
        elif is_giving_up(setback):
            self._hold(outcome, setback, go_on)
        else:
            self._order.in_turn(str(setback.seq), partial(self._fail_again, outcome, setback))
        if setback or self._order.waiting:
            self._changed(progress=True)

    def _request(self, exchange: Exchange, outcome: Future[Any]) -> None:
        request, spec = exchange.request, exchange.request.spec
        self.execution.tools.update(tool["name"] for tool in request.tools)
        talk = self._conversations.of(request) or Conversation(request, DIRECT.get() or self.start)
        self._deliver()
        call = RecordedCall(exchange, talk)
        # An SDK's retry takes the key of the attempt that failed.
        if retried := self._retried.get(spec):
            occurrence = retried.pop()
        else:
            occurrence = self._samples[spec]
            self._samples[spec] += 1

        def hand_over() -> None:
            talk.said = call.said
            self._conversations.note_reply(talk, call.key, call.seq, call.reply.calls)
            copy_outcome(call.future, outcome)

        def unanswered() -> None:
            self._retried.setdefault(spec, []).append(occurrence)
            self._conversations.reopen(talk)

        def ended(future: asyncio.Future[Any]) -> None:
            if future.cancelled() or future.exception():
                if self._if_unanswered.pop(outcome, None):
                    unanswered()
                return copy_outcome(future, outcome)
            if not talk.number:
                talk.number, talk.began_in = number_of(call.key), call.run_created_at
                self.records.alive.add(talk.number)
            self._clashing.append((call, hand_over))
            self._deliver()

        self._if_unanswered[outcome] = unanswered
        self._call(call, outcome, occurrence, 0, ended)

    def _deliver(self) -> None:
        """Hand over replies. One waits while another has asked for the very same tool call."""
        if not self._clashing:
            return
        for _ in range(len(self._clashing)):
            call, hand_over = self._clashing.popleft()
            if self._conversations.would_clash(call.reply.calls):
                self._clashing.append((call, hand_over))
            else:
                hand_over()
        self._changed(progress=bool(self._clashing))

    def _use(self, make: Callable[[], ToolCall], outcome: Future[Any]) -> None:
        call = make()
        if asked := self._conversations.claim(call.is_named, call.arguments):
            call.answer(asked.reply_seq, asked.reply_key in self.records.answered)
            occurrence = self.records.occurrence(call.spec, asked.conversation)
            basis, received = asked.basis, asked.conversation.received
        else:
            occurrence, before = self._direct[call.spec], DIRECT.get() or self.start
            self._direct[call.spec] += 1
            basis, received = before.basis, Branch("", before)
            received.reads = before.reads

        def ended(future: asyncio.Future[Any]) -> None:
            self.branch.join(call.site.branch)
            received.join(call.site.branch)
            call.received = None if asked else received
            copy_outcome(future, outcome)

        self._call(call, outcome, occurrence, basis, ended)
        self._deliver()


def _outlived(name: str) -> OncewardError:
    return OncewardError(
        "durable.outlived",
        f"{name} has returned, so this call could not be journaled and was not made. "
        "Wait for the tasks and threads that it starts.",
    )
