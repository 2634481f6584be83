"""A run's life under one lease: watch for signals, then park it, end it or hand it back."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from onceward.errors import OncewardError
from onceward.execution.live import LiveExecution
from onceward.execution.restarts import Restart
from onceward.journal.runs import CANCEL, RunRow, cancel_reason
from onceward.journal.writer import Item, is_outage, patiently
from onceward.records import ENDED, Event, Failure, Status
from onceward.replay.stopping import without_cleanup
from onceward.stores.protocol import Conflict, Lease, LeaseLost, Release, Remove, Write
from onceward.values.stored_errors import failure_of

PROGRESS_SECONDS = 1.0
RELEASE_SECONDS = 5.0
MAX_NEWS = 20
"""Rows that tell of decisions are removed as the run leaves, or once it has read this many."""
CLEANUP_SECONDS = 600.0
"""How long the steps of a cancelled run's cleanup may take in all."""
EARLY_SECONDS = 0.5
"""A parked run is due this long before its timer, so that a polling worker has it in time."""


class Supervisor:
    """Refreshing and parking take turns here, so a decision is never acted on without the lease."""

    def __init__(self, execution: LiveExecution, *, cancelling: bool, attended: bool) -> None:
        """With `cancelling`, a request to stop the run is known to be in the store.

        With `attended`, a caller waits for the run, and is told if the store stays away.
        """
        self.execution, self.run, state = execution, execution.run, execution.state
        self._state, self._lease, self._attended = state, state.lease, attended
        self._store, self._clock = state.environment.store, state.environment.clock
        self._timing, self._endings = state.environment.timing, state.environment.endings
        self._loop = asyncio.get_running_loop()
        self._stale = cancelling or state.signals_seen != state.lease.signals
        state.signals_seen = state.lease.signals
        self.is_warm = False
        """Whether the run has parked and stays in memory. Nothing may disturb it from then on."""
        self._stopping: tuple[Status, Failure] | None = None
        self._leave_at = self._cleanup_ends = math.inf
        self._handing_back, self._looked_at = False, -math.inf
        self.restart: Restart | None = None
        """Set if the body asked to restart. The lease is then still held."""
        self._outlives_lease_at = self._loop.time() + self._timing.lease
        if self.run.deaths:  # They are forgotten as soon as this owner has outlived a lease.
            self._loop.call_at(self._outlives_lease_at + 0.001, state.attention.set)
        state.report_at = self._loop.time() + PROGRESS_SECONDS

    def observe(self, lease: Lease | None) -> None:
        """Take note of the lease as the store has it now."""
        if self.is_warm:
            return
        if lease is None or not self._is_ours(lease):
            self._state.fault(LeaseLost(self._lease.line))
        elif lease.signals != self._state.signals_seen:
            self._stale = True
        elif self._loop.time() < self._looked_at + PROGRESS_SECONDS:
            return  # Any other run's wake-up brings every lease here.
        self._looked_at = self._loop.time()
        self._state.attention.set()

    def _is_ours(self, lease: Lease) -> bool:
        """A line that is deleted and started again repeats its epochs, so the holder counts too."""
        return lease.epoch == self._lease.epoch and lease.holder in ("", self._lease.holder)

    def hand_back(self, grace: float) -> None:
        """Start nothing new, give `once` effects `grace` seconds, and queue the run again."""
        if self.is_warm:
            return
        self._handing_back = True
        self.execution.drain()
        self._leave_within(grace)
        self._state.attention.set()

    async def supervise(self) -> None:
        """Return once the run's row says what became of it, and the lease is free."""
        self._announce()
        try:
            try:
                await self._watch()
            except Exception as error:
                # An outage is no fault of the run's: whoever gets the lease next recovers it.
                if isinstance(error, LeaseLost) or (is_outage(error) and not self._attended):
                    raise
                await self._abort(error)
        except BaseException as error:
            self._announce(error.code if isinstance(error, OncewardError) else type(error).__name__)
            raise
        self._announce(self.run.error.code if self.run.error else "")

    async def _watch(self) -> None:
        state, deadline = self._state, None
        try:
            if self._stale:
                self._stale = False
                await self._read_news()
            if self.run.deadline is not None:
                deadline = asyncio.create_task(self._expire(self.run.deadline))
                await asyncio.sleep(0)
            await state.pass_on_news(self.execution.live_calls)
            self.execution.begin()
            while True:
                await state.attention.wait()
                state.attention.clear()
                if state.failure:
                    raise state.failure
                try:
                    if await self._attend():
                        return
                except Conflict:  # A decision came in while the run was being parked.
                    self._stale = True
                    state.attention.set()
        finally:
            if not self.is_warm:
                self.execution.close()
            if deadline:
                deadline.cancel()
            await state.dependencies.close()

    async def _attend(self) -> bool:
        """Act on the run's state. Returns True once the lease has been freed."""
        execution = self.execution
        if self._stale:
            await self._refresh()
            # A call that a decision has woken must leave its rest before the run is judged.
            await asyncio.sleep(0)
        now = self._loop.time()
        cleaning = self._stopping is not None and execution.is_cleaning_up
        if cleaning and not self._handing_back and self._leave_at - 1 < now < self._cleanup_ends:
            self._leave_at = math.inf
            self._leave_within(self._timing.cancel_grace + 1)
        overdue = now >= self._leave_at
        if execution.diverged:
            if execution.has_effects_under_way and not overdue:
                return False
            execution.close()
            await self._state.environment.refuse(self._lease, self.run, execution.diverged)
            return True
        if execution.finished:
            execution.stop_calls(protected=False)
            if overdue or not execution.has_effects_under_way:
                return await self._finish()
        elif self._handing_back:
            if overdue or not execution.has_effects_under_way:
                return await self._leave("queued")
        elif self._wake_a_call():
            pass
        elif self._stopping and (overdue or (not cleaning and self._can_park())):
            status, failure = self._stopping
            late = overdue and cleaning
            return await self._leave(
                status, without_cleanup(failure, "they took too long") if late else failure
            )
        elif self._can_park():
            if not self._state.resting:
                raise OncewardError(
                    "workflow.deadlock",
                    "The workflow waits for something that nothing in it will ever provide.",
                )
            return await self._leave("parked")
        await self._report_progress()
        return False

    def _wake_a_call(self) -> bool:
        """Wake what waits for the run to be idle, or else one call of a stalemate."""
        if self._state.idlers and self.execution.quiet and self._state.wake_idlers():
            return True
        return self._can_park() and self._state.break_stalemate()

    def _can_park(self) -> bool:
        due, now = self._state.alarms.next(), self._clock.now()
        waits_briefly = due is not None and (due <= now or due - now < self._timing.park_after)
        if waits_briefly or not self.execution.quiet:
            return False
        return not any(wait.parks is False for wait in self._state.resting.values())

    async def _refresh(self) -> None:
        state, line = self._state, (self._lease.scope, self._lease.line)
        # Signals are read first, so that a decision which the next reads miss still fails the park.
        self._stale = False
        leases = await state.read(lambda: self._store.leases([line]))
        if not leases or not self._is_ours(leases[0]):
            raise LeaseLost(self._lease.line)
        state.signals_seen = leases[0].signals
        await self._read_news()
        await state.pass_on_news(self.execution.live_calls)

    async def _read_news(self) -> None:
        """A request to stop takes effect here, before any call hears of its decision."""
        state, store, scope = self._state, self._store, self._lease.scope
        if len(state.gates.news) > MAX_NEWS:
            state.writer.defer(Item(writes=state.gates.take_news()))
        await state.read(lambda: state.gates.fetch_changes(store, scope, self._lease.line))
        if reason := await state.read(lambda: cancel_reason(store, scope, self.run.id)):
            self._stop("cancelled", reason)

    async def _expire(self, deadline: float) -> None:
        if (left := deadline - self._clock.now()) > 0:
            await self._clock.sleep(left)
        message = f"The run did not finish within its timeout of {self.run.timeout:g} s."
        self._stop("failed", Failure("workflow.timeout", message))

    def _stop(self, status: Status, failure: Failure) -> None:
        if not (self._stopping or self.is_warm):
            self._stopping = status, failure
            self._cleanup_ends = self._loop.time() + CLEANUP_SECONDS
            self.execution.cancel()
            if not self._handing_back:
                self._leave_within(self._timing.cancel_grace)

    def _leave_within(self, seconds: float) -> None:
        self._leave_at = min(self._leave_at, self._loop.time() + seconds)
        self._loop.call_later(seconds + 0.01, self._state.attention.set)

    async def _report_progress(self) -> None:
        state, run, now = self._state, self.run, self._loop.time()
        counts = run.stalls, run.deaths
        if run.deaths and self.execution.recovered:
            run.stalls, run.deaths = 0, run.deaths if now < self._outlives_lease_at else 0
        spent = now > state.report_at and (state.usage, state.saved) != (run.usage, run.saved)
        if spent or counts != (run.stalls, run.deaths):
            state.report_at = now + PROGRESS_SECONDS
            run.usage, run.saved = state.usage, state.saved
            await self._write(run.put())
            run.rev += 1

    async def _finish(self) -> bool:
        if self._stopping:
            return await self._leave(*self._stopping)
        if error := self.execution.error:
            return await self._leave("failed", self.execution.branch_failures.failure_of(error))
        if not isinstance(output := self.execution.main.result(), Restart):
            return await self._leave("completed", output=output)
        self.execution.drain()
        self.execution.stop_calls(protected=True)
        await self._write([], last=True)
        self.restart = output
        return True

    async def _leave(
        self, status: Status, error: Failure | None = None, output: Any = None
    ) -> bool:
        """Store the run's status and free the lease, in one batch."""
        execution, gates = self.execution, self._state.gates
        execution.flush_reused()
        if status != "parked":
            execution.drain()
            execution.stop_calls(protected=True)
        if not execution.quiet:
            await self._write([])  # Results on their way to the store count toward the usage.
        if error and execution.stops_elsewhere and self.run.has_users_body:
            why = "the code no longer matches, and nothing was known to need undoing"
            error = without_cleanup(error, why)
        run = self._row(status, error, output)
        writes: list[Write] = []
        release = Release(0.0 if status == "queued" else None)
        if status in ("parked", "queued"):
            execution.suspend(parking=status == "parked")
        else:
            run.ended_at = self._clock.now()
            closing = partial(self._endings.writes, self._lease.scope, run)
            writes += await patiently(closing, self._timing.append_timeout)
        if status == "parked":
            release = self._park(run)
            writes += (withdrawn := list(map(gates.withdrawal, gates.unawaited())))
        elif status in ENDED:
            writes += map(gates.withdrawal, gates.open())
            writes += [Remove(CANCEL, run.id)] if self._stopping else []
        writes += run.put("output") if status == "completed" else run.put()
        await self._write(
            [*writes, *gates.take_news(), release], last=True, parks=status == "parked"
        )
        for put in withdrawn if self.is_warm else ():
            gates.wrote(put)
        run.rev += 1
        self.run = run
        return True

    def _row(self, status: Status, error: Failure | None, output: Any = None) -> RunRow:
        spent = {"usage": self._state.usage, "saved": self._state.saved}
        return self.run.changed(
            status=status, error=error, output=output, waiting="", stalls=0, deaths=0, **spent
        )

    def _park(self, run: RunRow) -> Release:
        """Say in `run` what it waits for, and give the release that wakes it in time."""
        waits, timer = self._state.resting.values(), self._state.alarms.next()
        run.unwinding = self._stopping is not None
        run.parked_by = self._state.execution_id if self.execution.can_stay_warm else ""
        deadline = None if run.unwinding else run.deadline
        reasons = " and ".join(sorted({wait.reason for wait in waits} - {""}))
        later = _first(self._state.parking_alarms.next(), deadline)
        run.wakes_at = _first(timer, later)
        run.waiting = f"{'stopped, and its cleanup is ' * run.unwinding}waiting for {reasons}"
        run.awaits = sorted({wait.line for wait in waits if wait.line})
        run.signals = sorted({wait.signal for wait in waits if wait.signal})
        early = min(EARLY_SECONDS, self._timing.park_after / 2)
        due = _first(None if timer is None else timer - early, later)
        return Release(
            None if due is None else max(due - self._clock.now(), 0), self._state.signals_seen
        )

    async def _write(
        self, writes: Sequence[Write], last: bool = False, parks: bool = False
    ) -> None:
        state, outcome = self._state, list[Conflict | None]()

        def done(_: Item, conflict: Conflict | None) -> None:
            outcome.append(conflict)
            if last and not conflict:
                if isinstance(state.failure, LeaseLost):  # It moved on only after this write.
                    state.failure = None
                self.is_warm = parks and not self._stopping and self.execution.stay_warm()
                if not self.is_warm:
                    self.execution.close()
            state.attention.set()

        state.writer.submit(Item(writes=writes, done=done, last=last), alone=last)
        while not outcome:
            # A lease that is seen to have moved on may have been freed by this very write.
            if state.failure and (state.writer.closed or not last):
                raise state.failure
            await state.attention.wait()
            state.attention.clear()
        state.attention.set()
        if outcome[0]:
            raise outcome[0]

    def _announce(self, code: str = "") -> None:
        if self._state.environment.observers:
            run, now = self.run, self._clock.now()
            self._state.emit(
                Event(
                    type="status",
                    run_id=run.id,
                    at=now,
                    name=run.workflow,
                    text=run.status,
                    error=code,
                )
            )

    async def _abort(self, error: Exception) -> None:
        """Fail the run without its writer. If the store cannot take even that, raise `error`."""
        run = self._row("failed", failure_of(error))
        run.ended_at = self._clock.now()
        timeout = min(RELEASE_SECONDS, self._timing.append_timeout)
        try:
            # Code that had to be interrupted never let the request to cancel it be seen.
            if (stuck := self.execution.loop.stuck) and (
                reason := await cancel_reason(self._store, self._lease.scope, run.id)
            ):
                message = f"{reason.message} {stuck.message}"
                run.status, run.error = "cancelled", Failure(reason.code, message)
            await self._endings.commit(self._store, self._lease, run, timeout)
        except OncewardError:
            raise error from None
        self.run = run


def _first(*times: float | None) -> float | None:
    return min((at for at in times if at is not None), default=None)
