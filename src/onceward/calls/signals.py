"""`ctx.receive`: waiting for an event from outside the run."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from onceward.errors import OncewardError
from onceward.execution.context import Call, CallContext
from onceward.journal.entries import IndexedRecord, Record, Timer
from onceward.journal.signals import SIGNAL, StoredSignal, check_name, next_unread
from onceward.journal.writer import unless_conflict
from onceward.replay.branches import branch_of
from onceward.replay.calls import here
from onceward.replay.signals import signal_in
from onceward.stores.protocol import Remove
from onceward.values.codecs import Codec, patched, summarise
from onceward.values.keys import digest

log = logging.getLogger("onceward")
MAX_REFUSAL = 300


class Receive(Call):
    """Pure, because what came from outside does not depend on what the run did before it."""

    kind = SIGNAL
    effect = "pure"
    influence = "effect"
    name = "receive"
    rests_empty_handed = True

    def __init__(self, name: str, codec: Codec, timeout: float | None) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout < math.inf):
            raise OncewardError(
                "signal.invalid", f"A timeout is a number of seconds or None, not {timeout!r:.80}."
            )
        codec.check()
        self._signal_name, self._codec, self._timeout = check_name(name), codec, timeout
        self.spec, self.arguments = digest(self.kind, name), {"signal": name, "timeout": timeout}
        self._taken: StoredSignal | None = None
        self._last_seen: StoredSignal | None = None
        self._refusal = ""
        self._only_looks = False

    async def run(self) -> Any:
        site = here()
        awaited = site.execution.signals.awaited[site.branch.path]
        awaited[self._signal_name] += 1
        try:
            return await super().run()
        except asyncio.CancelledError:
            if self._taken:
                self.site.execution.signals.take_back(self._taken)
            raise
        finally:
            awaited[self._signal_name] -= 1

    def outdates(self, record: IndexedRecord) -> str:
        if not record.error:
            return ""
        execution, before, now = self.site.execution, record.arguments["timeout"], self._timeout
        is_longer = before is not None and (now is None or now > before)
        if is_longer and not execution.has_version_of(record.run):
            return "it waits longer"
        if execution.signals.needs_recheck(self._signal_name, record):
            # The time has been served, unless that was in an earlier tick of a schedule.
            self._only_looks = record.run.created_at >= execution.run.tick_at
            return "signals are being rechecked"
        return ""

    def restarts(self, record: IndexedRecord) -> bool:
        if record.error or self.future.done():
            return False
        execution, signal = self.site.execution, signal_in(record)
        if self.key not in execution.index.own:
            oldest = next(filter(self._fits, self._spare()), signal)
            if signal.id in execution.signals.given or oldest.number < signal.number:
                self.previous, self.why = record, "another signal is next in order"
                return True
        self._take(signal)
        return False

    async def perform(self, context: CallContext) -> Any:
        deadline, waiting = self._deadline(context), self.site.execution.signals.waiting
        while True:
            woken = context.next_signal()
            waiting.add(woken)
            try:
                async with context.turn_at(self.spec, long=False):
                    if signal := await self._next(context):
                        return self._receipt(context, signal)
                if deadline is not None and deadline <= context.clock.now():
                    context.record.handled = True
                    raise TimeoutError(f"No signal {self._awaited()} came in time.")
                reason = f"the signal {self._awaited()}"
                await context.await_sender(woken, self._signal_name, reason, deadline)
            finally:
                waiting.discard(woken)

    def decode(self, record: Record) -> Any:
        return self._codec.decode(record.value)

    def throw(self, record: Record) -> Any:
        # As with a timer, a resume waits again only if this timeout went on to fail its branch.
        self.site.branch.expiry = self.seq, self.site.execution.releases
        return super().throw(record)

    def _deadline(self, context: CallContext) -> float | None:
        """The time counts from when the wait first began, through parks and crashes."""
        if self._timeout is None:
            return None
        if self._only_looks:
            return context.clock.now()
        timer, begin = context.index.timers.get(self.key, (None, None))
        if not (timer and begin and begin.created_at >= context.run.retry_from):
            timer = Timer(self.key, self.history, context.clock.now(), self._timeout, "set")
            context.append_later("timer", timer)
        return timer.started + self._timeout

    def _spare(self) -> Iterator[StoredSignal]:
        return self.site.execution.signals.spare_for(self._signal_name, branch_of(self.key))

    async def _next(self, context: CallContext) -> StoredSignal | None:
        """The oldest signal that fits. One that does not stays in the store, with the reason."""
        line, signals = context.run.line, self.site.execution.signals
        while True:
            stored = await context.read(next_unread, line, self._signal_name, self._last_seen)
            # After the read, since a receive that was cancelled meanwhile may have left one.
            if spare := next(filter(self._fits, self._spare()), None):
                return spare
            if stored is None:
                return None
            self._last_seen = stored
            if signals.is_known(stored):  # The commit that removes its row is under way.
                continue
            if self._fits(stored):
                context.writes = [Remove(SIGNAL, stored.id)]
                return stored
            if stored.refusal != self._refusal:
                log.warning("Run %s set signal %r aside: it does not fit.", line, stored.name)
                refused = stored.changed(refusal=self._refusal)
                await unless_conflict(context.commit(refused.put(line)))

    def _fits(self, signal: StoredSignal) -> bool:
        try:
            self._codec.parse(signal.value)
        except ValueError as error:
            self._refusal = f"it is not a {self._codec.name}: {summarise(error)}"[:MAX_REFUSAL]
            return False
        return True

    def _receipt(self, context: CallContext, signal: StoredSignal) -> Any:
        """Nothing may be awaited from here to the record, or a cancellation could lose it."""
        value = self._codec.accept(patched(signal.value))
        facts = {"id": signal.id, "number": signal.number, "sent_at": signal.sent_at}
        context.record.arguments = self.arguments | facts
        self._take(signal_in(replace(context.record, value=value)))
        return value

    def _take(self, signal: StoredSignal) -> None:
        self._taken = signal
        self.site.execution.signals.give(signal)

    def _awaited(self) -> str:
        refused = f" (one was set aside, since {self._refusal})" if self._refusal else ""
        return f"{self._signal_name!r}{refused}"
