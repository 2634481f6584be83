"""`asyncio.sleep`, `timeout` and `wait_for`, as journaled calls."""

from __future__ import annotations

import asyncio
from typing import Any, Literal

from onceward.execution.context import Call, CallContext
from onceward.journal.entries import IndexedRecord, Record, Timer
from onceward.journal.signals import SIGNAL, next_unread
from onceward.journal.writer import Item
from onceward.replay.calls import CALL_SITE, TIMEOUTS, ReplayedCall, Timeout
from onceward.replay.loop import Alarm


class TimerCall(Call, Timeout):
    """The delay is no part of its key, so that jitter is not a divergence."""

    kind = "timer"
    rests_empty_handed = True

    def __init__(self, name: str, delay: float) -> None:
        self.name = self.spec = name
        self.delay, self.needs_slot = delay, name == "sleep"
        self.arguments = {"seconds": delay}
        self.started, self._has_parked = 0.0, False
        self._covered: list[ReplayedCall] = []
        self._only_for: set[str] = set()
        """If set, it runs again only if a signal with one of these names is unread."""

    def outdates(self, record: IndexedRecord) -> str:
        if self.name != "timeout":
            return ""
        execution = self.site.execution
        if not execution.has_version_of(record.run) and self.delay > record.arguments["seconds"]:
            return "it was made longer"
        later = execution.index.timers.get(self.key)
        return "it was restarted" if later and later[0].history == self.history else ""

    def cover(self, call: ReplayedCall) -> None:
        if not self.future.done():
            while self._covered and self._covered[-1].future.done():
                self._covered.pop()
            self._covered.append(call)

    def _waiting(self) -> list[str]:
        return [call.key for call in self._covered if not call.future.done()]

    def restarts(self, record: IndexedRecord) -> bool:
        """Whether an earlier run's expiry would cut short a call that must have its chance."""
        if self.future.done() or self.key in self.site.execution.index.own:
            return False
        if why := self._why_revised(record) or self._why_rechecked(record):
            self.previous, self.why = record, why
        return bool(why)

    def _why_revised(self, record: IndexedRecord) -> str:
        if set(self._waiting()).issubset(record.value or ()):
            return ""
        execution = self.site.execution
        run = execution.run
        revised_at = max([run.recheck_from, *run.redo_from.values()])
        revised = not execution.has_version_of(record.run) or record.run.created_at < revised_at
        return "what it waits for changed" if revised else ""

    def _why_rechecked(self, record: IndexedRecord) -> str:
        """A recheck repeats a read that this cut short, and a receive that lost a race with it."""
        execution = self.site.execution
        if not execution.index.is_unchecked(record):
            return ""
        cut = [call for call in self._covered if not call.future.done()]
        if any(call.effect == "read" for call in cut):
            return "reads are being rechecked"
        names = {call.arguments["signal"] for call in cut if call.kind == SIGNAL}
        names.update(+execution.signals.awaited[self.site.branch.path])
        names = {name for name in names if execution.signals.needs_recheck(name, record)}
        if record.run.created_at >= execution.run.tick_at:
            self._only_for = names
        return "signals are being rechecked" if names else ""

    def token(self, record: Record) -> int:
        return 0

    def suspend(self, context: CallContext, parking: bool) -> None:
        if not (parking and self._has_parked):  # At a later park, one entry stands for all.
            self._record_state(context, "parked" if parking else "set")
        self._has_parked = parking

    def _record_state(
        self, context: CallContext, state: Literal["set", "parked", "stopped"]
    ) -> Item:
        timer = Timer(self.key, self.history, self.started, self.delay, state)
        return context.append_later("timer", timer)

    async def perform(self, context: CallContext) -> list[str] | None:
        """Its value is the keys of the calls that it cuts short."""
        line = context.run.line
        unread = [await context.read(next_unread, line, name, None) for name in self._only_for]
        if unread and not any(unread):
            return self._waiting() or None
        self._inherit(context)
        entry = self._record_state(context, "set")
        try:
            await context.sleep_until(self.started + self.delay)
            if await self._has_signal_from_before(context):
                await context.until_idle()
        except asyncio.CancelledError:
            if not entry.withdraw():
                self._record_state(context, "stopped")
            raise
        entry.withdraw()
        return self._waiting() or None

    async def _has_signal_from_before(self, context: CallContext) -> bool:
        """Whether a receive inside it has yet to read a signal that came in time."""
        for call in [x for x in self._covered if x.kind == SIGNAL and not x.future.done()]:
            signal = await context.read(
                next_unread, context.run.line, call.arguments["signal"], None
            )
            if signal and signal.sent_at <= self.started + self.delay:
                return True
        return False

    def _inherit(self, context: CallContext) -> None:
        """Go on with the time already served, where this same timer was running before."""
        run = context.run
        self.started = context.clock.now()
        if self.key not in context.index.timers:
            return
        timer, begin = context.index.timers[self.key]
        if timer.history != self.history or timer.state == "stopped":
            return
        own = begin.created_at == run.created_at
        waited = timer.state == "parked" and begin.created_at >= run.retry_from
        # A timeout around work that a crash or an ending cut short starts again with that work.
        if own or waited or self.name == "sleep":
            self.started = timer.started
            if own or self.site.execution.has_version_of(begin):
                self.delay = timer.delay


def set_timer(alarm: Alarm, name: str, delay: float) -> None:
    site = CALL_SITE.get()
    call = TimerCall(name, delay)
    future = site.execution.request(call, site)
    if name == "timeout":
        TIMEOUTS.set((*(outer for outer in TIMEOUTS.get() if not outer.future.done()), call))

    def ring(_: Any) -> None:
        if not future.cancelled() and not alarm.cancelled():
            if name == "timeout" or site.branch.waiting:
                site.branch.expiry = call.seq, site.execution.releases
            alarm.ring()

    def cancel() -> None:
        if future.cancel():
            site.execution.abandon(call)

    alarm.on_cancel = cancel
    future.add_done_callback(ring)
