"""`asyncio.sleep`, `timeout` and `wait_for`, as journaled calls."""

from __future__ import annotations

import asyncio
from typing import Any, Literal

from onceward.journal.calls import PLACE, Call, Place
from onceward.journal.entries import Record, Timer
from onceward.journal.live import Live
from onceward.journal.loop import Alarm
from onceward.journal.writer import Item
from onceward.jsontext import dumps


class TimerCall(Call):
    """The delay is no part of its key, so that jitter is not a divergence."""

    kind = "timer"

    def __init__(self, name: str, delay: float) -> None:
        self.name = self.spec = name
        self.delay = delay
        self.arguments = {"seconds": delay}
        self.started = 0.0

    def outdates(self, record: Record) -> str:
        edited = record.run.version != self.place.execution.version
        longer = self.delay > record.arguments["seconds"]
        return "it was made longer" if self.name == "timeout" and edited and longer else ""

    def token(self, record: Record) -> int:
        return 0

    def decode(self, record: Record) -> Record:
        return record

    def entry(self, state: Literal["set", "parked", "stopped"]) -> Item:
        return Item("timer", dumps(Timer(self.key, self.history, self.started, self.delay, state)))

    async def perform(self, live: Live) -> None:
        self._inherit(live)
        entry = live.owner.writer.defer(self.entry("set"))
        try:
            await live.rest(self.started + self.delay)
        except asyncio.CancelledError:
            if not entry.withdraw():
                live.owner.writer.defer(self.entry("stopped"))
            raise
        entry.withdraw()

    def _inherit(self, live: Live) -> None:
        """Go on with the time already served, where this same timer was running before."""
        run = live.owner.run
        self.started = live.owner.clock.now()
        if self.key not in live.owner.ledger.timers:
            return
        timer, begin = live.owner.ledger.timers[self.key]
        if timer.history != self.history or timer.state == "stopped":
            return
        own = begin.created_at == run.created_at
        waited = timer.state == "parked" and begin.created_at >= run.retry_from
        # A timeout around work that a crash or an ending cut short starts again with that work.
        if own or waited or self.name == "sleep":
            self.started = timer.started
            if own or begin.version == self.place.execution.version:
                self.delay = timer.delay


def set_timer(alarm: Alarm, name: str, delay: float) -> None:
    place = PLACE.get()
    call = TimerCall(name, delay)
    future = place.execution.request(call, place)

    def ring(_: Any) -> None:
        if not future.cancelled() and not alarm.cancelled():
            _note_expiry(place, name, future.result())
            alarm._run()

    def cancel() -> None:
        if future.cancel():
            place.execution.abandon(call)

    alarm.on_cancel = cancel
    future.add_done_callback(ring)


def _note_expiry(place: Place, name: str, record: Record) -> None:
    if name == "timeout" or place.branch.waiting:
        place.branch.expiry = record.seq, place.execution.releases
