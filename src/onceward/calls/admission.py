"""What an attempt at a step waits for before it starts: its limits, and a thread."""

from __future__ import annotations

from functools import partial

from onceward.calls.plain_steps import PlainStep
from onceward.execution.concurrency import Slots
from onceward.execution.context import CallContext
from onceward.execution.threads import Thread


class Admission:
    thread: Thread | None = None
    _slots: Slots | None = None

    async def wait(self, step: PlainStep, context: CallContext) -> None:
        """The caller must `release` it, even if this raises."""
        if step.concurrency:
            slots = context.limits.slots(step.name, context.scope, step.concurrency)
            await slots.take()
            self._slots = slots

        # The rate comes last, so that calls which it has spaced out do not queue up again.
        if step.rate:
            pacer = context.limits.pacer(step.name, context.scope)
            await pacer.wait(partial(self._take_thread, step, context))
        elif not step.signature.is_async:
            await self._take_thread(step, context)

    async def _take_thread(self, step: PlainStep, context: CallContext) -> float:
        """Returns the seconds until the next call may start."""
        if not step.signature.is_async:
            self.thread = await context.take_thread()
        return 1 / step.rate if step.rate else 0.0

    def release(self) -> None:
        thread, slots, self.thread, self._slots = self.thread, self._slots, None, None
        if thread:
            thread.release()
        if slots and thread:
            thread.when_done(slots.release)  # A function that timed out may still be running.
        elif slots:
            slots.release()
