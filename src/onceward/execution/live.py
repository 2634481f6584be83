"""The execution that holds a line's lease: it performs the calls that cannot be replayed."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from functools import partial
from inspect import CORO_CREATED, getcoroutinestate
from typing import Any, Literal, cast

from msgspec.structs import replace

from onceward.execution.branch_failures import BranchFailures
from onceward.execution.context import AROUND_CALLS, CURRENT_CALL, Call, CallContext
from onceward.execution.events import call_event, record_event
from onceward.execution.reuse_log import ReuseLog, is_unchanged
from onceward.execution.state import RunState
from onceward.journal.entries import (
    MAX_VALUE_BYTES,
    Begin,
    IndexedRecord,
    Kept,
    Marked,
    Note,
    Record,
    Timer,
)
from onceward.journal.rows import FORMAT
from onceward.journal.runs import RunRow
from onceward.journal.writer import Item
from onceward.jsontext import dumps
from onceward.records import Event, Failure
from onceward.replay.branches import Branch
from onceward.replay.calls import CallSite, ReplayedCall
from onceward.replay.loop import call_outside
from onceward.replay.replayer import Replayer, Workload
from onceward.replay.stopping import cleanup_failure, must_clean_up
from onceward.stores.protocol import Conflict, Lease, oversize
from onceward.values.stored_errors import freeze


class LiveExecution(Replayer):
    def __init__(self, state: RunState, workload: Workload) -> None:
        super().__init__(state.run, state.index, state.gates, state.environment.clock, workload)
        self.state, self._writer = state, state.writer
        self._observers = state.environment.observers
        self.diverged: Failure | None = None
        self.stops_elsewhere = False
        """Whether edited code is stopping a run that has no effect to undo, at another place."""
        self.recovered = not self.run.deaths
        """Whether it has finished the calls during which the run's last owner died."""
        self.is_woken = False
        """Whether it has stayed in memory through a park."""
        # A body that is not deterministic should show at its first park, and not at a crash.
        self.can_stay_warm = bool(self.index.last or self.gates.known)
        self.between_calls: Callable[[], None] | None = None
        """Called when calls are about to start and none is under way. It may `drain`."""
        self._finishing: list[ReplayedCall] = []
        """The effects that a cancel found under way. Cleanup that may undo them waits for them."""
        self._first_calls: list[ReplayedCall] = []
        self._live: dict[ReplayedCall, CallContext] = {}
        self.live_calls = self._live.keys()
        """In the order in which the body made them."""
        self._follows = self._cancel_due = self._draining = False
        self.branch_failures = BranchFailures(state)
        self._committing: set[ReplayedCall] = set()
        self._reuses = ReuseLog(state)
        state.on_rest, state.writer.on_commit = self.settled, self._release_committed
        if self.index.own_format != FORMAT:
            begin = Begin(FORMAT, self.run.created_at, self.version)
            self._writer.prefix(Item("begin", dumps(begin)))

    @property
    def finished(self) -> bool:
        """Whether the body has returned or raised."""
        return self.main.done() and self.idle

    @property
    def quiet(self) -> bool:
        """Whether nothing can move without a person, a signal or a timer."""
        resting = self.state.resting
        return (
            self.idle
            and not self.is_busy_elsewhere
            and not (self._committing or self.state.errands)
            and len(self._live) == len(resting)
            and not any(wait.woken.done() for wait in resting.values())
        )

    @property
    def has_calls(self) -> bool:
        """Whether a call is at work, so that handing the run back would drop it."""
        if self.state.errands or self.is_busy_elsewhere:
            return True
        tasks = [x.task for call, x in list(self._live.items()) if call not in self.state.resting]
        return any(getcoroutinestate(cast(Any, t.get_coro())) != CORO_CREATED for t in tasks)

    @property
    def has_begun(self) -> bool:
        """Whether any call is at work, or has given a result."""
        return bool(self.releases or self._committing or self.committed) or self.has_calls

    @property
    def has_effects_under_way(self) -> bool:
        return any(context.protected for context in self._live.values())

    @property
    def is_cleaning_up(self) -> bool:
        """Whether a call of an `except` or `finally` block is under way, or is waiting."""
        calls = [*self._live, *self._committing, *(call for call, _, _ in self.committed)]
        return any(call.is_cleanup for call in (*calls, *self.unstarted))

    def replies_so_far(self) -> Iterator[Event]:
        """For an observer that comes late: the model requests under way, and their text."""
        for call, context in self._live.items():
            if call.kind == "model":
                yield call_event("started", call)
                if context.written:
                    yield call_event("text", call, "".join(context.written))

    def cancel(self) -> None:
        """Cancel the workflow, once it has replayed to where it stood. Call this only once."""
        self._cancel_due, self.state.hold = True, self.state.hold or asyncio.Future()
        if self.index.cancelled_at:
            self.due = self.index.cancelled_at, self.cancel_body
        self.schedule()

    def cancel_body(self) -> None:
        self._cancel_due = False
        if not self.index.cancelled_at:
            self.state.write_before_effects("cancelled", {})
            for gate in self.gates.open():
                if not self.gates.is_awaited(gate.id):  # Otherwise its call withdraws it.
                    self.state.store_gate(replace(gate, state="withdrawn"))
        super().cancel_body()
        if self.has_effects_under_way:
            self._finishing = [call for call, x in self._live.items() if x.protected]
            grace = self.state.environment.timing.cancel_grace
            self.host_loop.call_later(grace, self._stop_waiting_for_effects)

    def _stop_waiting_for_effects(self) -> None:
        self._finishing = []
        self.schedule()

    def drain(self) -> None:
        """Start no more calls."""
        self._draining, self.state.hold = True, self.state.hold or asyncio.Future()

    def stop_calls(self, *, protected: bool) -> None:
        """Cancel the calls under way: the unprotected ones, or else all that are not resting."""
        for call, context in list(self._live.items()):
            if call not in self.state.resting if protected else not context.protected:
                self._stop(context)

    def suspend(self, parking: bool) -> None:
        for context in map(self._live.__getitem__, self.state.resting):
            context.call.suspend(context, parking)
        if parking and self.is_woken:
            self._mark_timers("parked")

    def _mark_timers(self, state: Literal["set", "parked"]) -> None:
        """One entry stands for all the timers that a warm run has parked with."""
        if self.state.alarms.next() is not None:
            self._writer.defer(Item("timer", dumps(Timer("", 0, 0.0, 0.0, state))))

    def stay_warm(self) -> bool:
        """The run has parked. Keep still until `wake`, or return False if that is not possible."""
        state = self.state
        if not (self.can_stay_warm and self.quiet and self._writer.is_empty) or state.failure:
            return False
        is_leaving = self._draining or self.halted
        if is_leaving or not all(x.call.rests_empty_handed for x in self._live.values()):
            return False
        self._writer.close()
        state.alarms.pause()
        state.parking_alarms.pause()
        return True

    def call_at(self, gate_id: str) -> Call | None:
        return next((x.call for x in self._live.values() if x.record.gate == gate_id), None)

    def wake(self, lease: Lease, run: RunRow) -> None:
        """Take up a warm run under a new lease. Its calls go on at `begin`."""
        state, seen = self.state, self.state.signals_seen
        state.take_over(lease, run, self._writer.extent)
        self.run, self._writer, state.signals_seen = run, state.writer, seen
        self._writer.on_commit, self._context = self._release_committed, contextvars.copy_context()
        self.is_woken = True

    def begin(self) -> None:
        if not self.is_woken:
            return super().begin()
        self._mark_timers("set")
        self.state.alarms.resume()
        self.state.parking_alarms.resume()
        self.schedule()

    def flush_reused(self) -> None:
        self._reuses.flush(bool(self.committed or self._committing))

    def close(self) -> None:
        self._writer.close()
        self.state.on_rest = self.state.attention.set
        for task in [*self.state.expendable, *(context.task for context in self._live.values())]:
            task.cancel()
        super().close()

    def note(self, type: Literal["phase", "log"], text: str, site: CallSite) -> None:
        if self.closed:
            return
        now = self.clock.now()
        if self.index.notes:
            self.index.notes -= 1
        else:
            self._writer.defer(Item("note", dumps(Note(type, text, now, site.phase))))
        if self._observers:
            event = Event(type=type, run_id=self.run.id, at=now, text=text, phase=site.phase)
            call_outside(self.host_loop, partial(self.state.emit, event))

    def blame(self, branch: Branch, error: BaseException) -> None:
        super().blame(branch, error)
        if isinstance(error, Exception) and not self.closed:
            self.branch_failures.note(branch, error)

    def close_branch(self, path: str) -> None:
        super().close_branch(path)
        self.branch_failures.forget(path)

    def abandon(self, call: ReplayedCall) -> None:
        super().abandon(call)
        context = self._live.get(call)
        self.branch_failures.gave_up(call, context.record.gate if context else "")
        if context and not context.protected:
            self._stop(context)

    def replayed(self, call: ReplayedCall, record: IndexedRecord, first_use: bool) -> None:
        if record.run.format == 1 and record.basis is None and (upgrade := call.upgrade(record)):
            self._reuses.upgrades.append(upgrade)
            self._declare(call)
        if first_use:
            self._reuses.records.append(record.seq)
            self._reuses.has_confirmed |= call.is_recheck
            if record.key != call.key:  # It was kept through an edit that has since been undone.
                record.key = call.key
                self._writer.prefix(Item("kept", dumps(Kept({record.seq: call.key}))))
            if record.usage:
                self.state.saved += record.usage
        elif record.run.created_at == self.run.created_at:
            self._reuses.last_own = record.seq
        if self._observers:
            self.state.emit(record_event("reused", self.run.id, record, self.clock.now()))

    def released(self, seq: int) -> None:
        self._reuses.last_own = seq

    def expired(self, seq: int) -> None:
        self._writer.defer(Item("expired", dumps(Marked([seq]))))

    def cleaned_up(self, call: ReplayedCall) -> None:
        self._writer.defer(Item("cleanup", dumps(call.as_cleanup())))

    def check_again(self) -> None:
        self._follows = False

    def exhausted(self) -> bool:
        state = self.state
        if not (self._follows or self._check_path()):
            return False  # Nothing is written, since other code may yet follow the run.
        # While only reads are being rechecked, one entry can list all that came out the same.
        if (reuses := self._reuses).records or reuses.upgrades:
            rechecking = reuses.has_confirmed and all(call.is_recheck for call in self.unstarted)
            if not rechecking or self.committed or self._committing or self._cancel_due:
                self.flush_reused()
        if left := self.index.left_behind():
            state.write_before_effects("left", Marked(left))
        if self._cancel_due:
            # Results that are on their way come first, as they will on a replay.
            if deliverable := not (self.committed or self._committing):
                self.cancel_body()
            return deliverable
        if state.hold and not self._draining:
            state.hold.set_result(None)
            state.hold = None
        if self.after_replay and not self._draining:
            self.loop.call_soon(self._hold_for, self.after_replay.popitem()[1])
            return True
        if self.between_calls and self.unstarted and not self.has_calls:
            self.between_calls()
        if self._finishing and any(
            x in self._live or x in self._committing for x in self._finishing
        ):
            return False
        if self.unstarted and not self._draining:
            calls, self.unstarted = self.unstarted, []
            if not self.recovered:
                self._first_calls = self._first_calls or calls
            for call in calls:
                if not call.future.done():
                    self.start(cast(Call, call))
        return False

    def _check_path(self) -> bool:
        """Whether this code may go on with the run. If it may not, `diverged` says why."""
        run, stopping = self.run, self._cancel_due or self.cancelled
        if not (departure := self.departure(stopping=stopping)):
            run.version, run.refusal = self.code_version, None
            run.has_no_handlers = not self.body.may_handle_errors
        elif not stopping:
            self.diverged = departure.failure(run.id)
        elif must_clean_up(self.index):
            self.diverged, run.unwinding = cleanup_failure(departure, run.id), True
        else:
            self.stops_elsewhere = True
        self._follows = not self.diverged
        return self._follows

    def _hold_for(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Keep the workflow still until `work` is done. The run stops if that fails."""

        async def do() -> None:
            try:
                await work()
            except Exception as error:
                self.drain()
                self.fault(error)

        self.loop.held = asyncio.run_coroutine_threadsafe(do(), self.host_loop)

    def settled(self) -> None:
        if len(self._live) <= len(self.state.resting) or self.main.done() or self._draining:
            self.state.attention.set()

    def fault(self, error: BaseException) -> None:
        self.state.fault(error)

    def start(self, call: Call) -> CallContext:
        """Perform a call that has its key and its future."""
        self.explainer.explain(call)
        self._declare(call)
        context = self._live[call] = CallContext(self.state, call)
        self.state.performing += 1
        # Not through the loop's task factory, which may run the task before it is assigned.
        context.task = asyncio.Task(
            self._perform(context), loop=self.host_loop, context=call.variables.copy()
        )
        return context

    def _declare(self, call: ReplayedCall) -> None:
        """Journal the call's function, the first time that the line sees it."""
        if call.function and call.function.id not in self.index.functions:
            self.index.functions[call.function.id] = call.function
            self._writer.prefix(Item("function", dumps(call.function)))

    def _stop(self, context: CallContext) -> None:
        context.task.cancel()
        # A task that is cancelled before its first step never reaches its own handler.
        context.task.add_done_callback(lambda _: self._leave(context.call))
        self.state.resting.pop(context.call, None)

    def _leave(self, call: Call) -> None:
        self.state.performing -= self._live.pop(call, None) is not None
        self.settled()

    async def _perform(self, context: CallContext) -> None:
        call, record = context.call, context.record
        if self.halted:
            return self._leave(call)
        CURRENT_CALL.set(context)
        started = self.clock.now()
        try:
            if self._observers:
                self.state.emit(call_event("started", call))
            record.code = call.code()
            if around := AROUND_CALLS.get():
                record.value = await around(context, partial(self._work, context))
            else:
                record.value = await self._work(context)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if context.abandoned or self.state.failure:
                return self._leave(call)
            failure = call.failure_from(error)
            call.raised, record.error, context.writes = type(failure), freeze(failure), []
        try:
            record.at = self.clock.now()
            record.seconds = round(record.at - max(started, self.state.taken_at), 3)
            self._commit(context)
        except Exception as error:
            self.fault(error)

    def _work(self, context: CallContext) -> Awaitable[object]:
        call = context.call
        in_slot = call.site.branch.slots and call.needs_slot
        return self._perform_in_slot(context) if in_slot else call.perform(context)

    async def _perform_in_slot(self, context: CallContext) -> object:
        context.count_as(1)
        try:
            await context.take_slots()
            return await context.call.perform(context)
        finally:
            context.count_as(-1)

    def _commit(self, context: CallContext) -> None:
        call, record = context.call, context.record
        if record.error and not record.handled:
            record.token = 0
        elif not record.token:
            record.token = call.token(record)
        del self._live[call]
        # The task refers to the context, and a cycle would wait for the collector.
        del context.task
        self.state.performing -= 1
        if call.is_recheck and call.previous and is_unchanged(record, call.previous):
            return self.confirm(call, call.previous)
        if self._reuses.has_confirmed:
            self.flush_reused()
        data = dumps(record)
        if len(data) > MAX_VALUE_BYTES:
            error = oversize(f"The record of {call.name}", len(data), MAX_VALUE_BYTES)
            record.error, record.value, record.arguments = freeze(error), None, {}
            record.edited, record.lost, record.handled, record.token = None, True, False, 0
            data = dumps(record)
        self._committing.add(call)
        item = Item("result", data, context.writes, partial(self._committed, call, record))
        self._writer.submit(item, alone=not self._live)

    def _committed(self, call: Call, record: Record, item: Item, conflict: Conflict | None) -> None:
        self._committing.remove(call)
        if conflict:
            self.unstarted.append(call)
            return self.schedule()
        if not self.recovered:
            self._check_recovery()
        self.committed.append((call, record, item.seq))
        if record.usage:
            self.state.add_usage(record.usage)
        if self._observers:
            self.state.emit(record_event("result", self.run.id, record, record.at, str(item.seq)))

    def _check_recovery(self) -> None:
        calls, resting = self._first_calls, self.state.resting
        while calls and (calls[-1] not in self._live or calls[-1] in resting):
            calls.pop()
        if not calls:
            self.recovered = True
            self.state.attention.set()

    def _release_committed(self) -> None:
        """Release what a commit made durable, without waiting for another turn of the loop."""
        if self.committed and self.idle:
            self.drive_now()
