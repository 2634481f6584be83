"""One journaled call of a step."""

from __future__ import annotations

import copy
import random
from collections.abc import Awaitable, Coroutine
from typing import Any

from onceward.calls.admission import Admission
from onceward.calls.effects import INFLUENCES, EffectCall
from onceward.calls.functions import (
    change_around,
    changed_values,
    edit_between,
    exact_arguments,
    identify,
    other_function,
)
from onceward.calls.once_per import KeyedCall
from onceward.calls.plain_steps import PlainStep
from onceward.clock import loop_timeout
from onceward.errors import OncewardError
from onceward.execution.context import CallContext
from onceward.journal.entries import IndexedIntent, IndexedRecord, Record, StepFunction, Upgrade
from onceward.records import Difference, Earlier
from onceward.replay.calls import Comparison, here
from onceward.replay.memory import Reach
from onceward.values.keys import ATOMS, describe, digest
from onceward.values.stored_errors import freeze

FIRST_BACKOFF, MAX_BACKOFF = 0.25, 30.0


class StepCall(EffectCall):
    _may_go_on = False
    """A `once` call timed out. Its error is not for a model, which would only call it again."""
    _reach: Reach | None = None
    _has_run = False

    def __init__(self, step: PlainStep, values: dict[str, Any]) -> None:
        self.step, self.name, self.effect = step, step.name, step.effect
        self.influence = INFLUENCES[step.effect]
        self.values = self.arguments = values
        types: list[str] = []
        classes: list[Any] = []
        for value in values.values():
            if type(value) not in ATOMS:
                self.arguments = {
                    name: describe(item, types, f"Argument {name!r} of {step.name}")
                    for name, item in values.items()
                }
                self.inputs, classes = exact_arguments(values, plain=not types)
                # The function gets its own copy: what was shown is what runs, and what it
                # changes in place stays out of a workflow that a replay would not change.
                self.values = copy.deepcopy(values)
                break
        self.spec = digest(self.kind, step.name, self.arguments, types)
        execution = here().execution
        execution.tools.add(step.name)
        if step.is_users:
            self.function, self._reach = identify(step, classes, execution)
        self.is_narrow = not (self.function and self.function.keeps_history)
        self._admission = Admission() if step.needs_admission else None
        self.nested: dict[str, int] = {}
        """How many times the function has called each other step, in its present attempt."""

    @property
    def identity(self) -> str:
        function = self.function
        return self.inputs + (function.data + function.variable if function else "")

    @property
    def tool_identity(self) -> object:
        function, step = self.function, self.step
        if function is None:
            return step.name, step.effect, step.approval_identity
        alike = digest(function.origin, function.code, function.data, step.approval_identity)
        # Steps that hold opaque objects can look alike, and are then told apart by number.
        objects = self.site.execution.tool_objects.setdefault(alike, {})
        return (
            alike,
            function.constants,
            objects.setdefault(step.object_id, (len(objects), step))[0],
        )

    def code(self) -> str:
        return self.function.id if self.function else ""

    def _function_of(self, stored: IndexedRecord | IndexedIntent) -> StepFunction | None:
        return self.site.execution.index.functions.get(stored.code) if self.function else None

    def mismatch(self, stored: IndexedRecord | IndexedIntent) -> str:
        if stored.inputs != self.inputs and not _is_format_1(stored):
            return "an argument changed in a way that is not shown: a secret, a type or an order"
        comparison = stored.code != self.code() and self._compared_with(stored)
        return comparison.other if comparison else ""

    def _compared_with(self, stored: IndexedRecord | IndexedIntent) -> Comparison | None:
        """Every record of a nightly job may have a function that another process described."""
        known, key = self.site.execution.comparisons, (stored.code, self.code())
        if key in known or not ((old := self._function_of(stored)) and (new := self.function)):
            return known.get(key)
        if edit_between(old, new):  # Only now, since naming the result's classes imports pydantic.
            edit = edit_between(old, new, self.step.result_classes)
            return Comparison(other_function(old, new), edit or change_around(old, new))
        known[key] = Comparison(other_function(old, new), change_around(old, new))
        return known[key]

    def outdates(self, record: IndexedRecord) -> str:
        new = self.function
        if new and record.code != new.id:
            if comparison := self._compared_with(record):
                if comparison.outdated:
                    return comparison.outdated
            elif record.code != self._format_1_code():
                return "its code changed"
        return super().outdates(record)

    def upgrade(self, record: IndexedRecord) -> Upgrade | None:
        # A recovery reuses the record of a step whose body was edited. That record stays stale.
        if self.function and record.code != self._format_1_code():
            return None
        return Upgrade(record.seq, self.basis, self.code(), self.inputs)

    def _format_1_code(self) -> str:
        code = self.step.format_1_code
        if self.step.is_closure:
            return digest(code, self.site.execution.format_1_version)[:12]
        return code

    def differences(self, intent: IndexedIntent) -> list[Difference]:
        found, old, new = super().differences(intent), self._function_of(intent), self.function
        if intent.inputs != self.inputs and not _is_format_1(intent):
            found.append("arguments")
        if old and new and intent.name == self.name:
            found += (
                ["data"] if other_function(old, new) else ["code"] * bool(edit_between(old, new))
            )
        return list(dict.fromkeys(found))

    def explain_repeat(self, earlier: Earlier) -> str:
        text = super().explain_repeat(earlier)
        old = self._function_of(self._earlier) if self._earlier else None
        return text + changed_values(old, self.function, text) if old and self.function else text

    def needs_approval(self) -> bool:
        return self.step.asks_approval(self.values)

    def schemas(self) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
        return self.step.schemas()

    def edit(self, changes: dict[str, Any]) -> dict[str, Any]:
        # What is sent back as it was shown is not parsed again: a validator may convert it twice.
        same = {n: x for n, x in changes.items() if n in self.arguments and self.arguments[n] == x}
        edits = {name: item for name, item in changes.items() if name not in same}
        try:
            stored, values = self.step.accept_edits(edits)
            shown = {
                name: describe(item, [], f"Argument {name!r}") for name, item in values.items()
            }
        except OncewardError as error:
            raise ValueError(error.message) from None
        self.values = self.values | values
        self.edited = self.arguments | shown
        return same | stored

    def decode(self, record: Record) -> Any:
        return None if record.value is None else self.step.signature.result.decode(record.value)

    def accept_answer(self, value: Any) -> Any:
        return self.step.signature.result.accept(value)

    def check_result_type(self) -> None:
        self.step.signature.result.check()

    def encode(self, value: Any) -> Any:
        return self.step.signature.result.encode(value, f"{self.name} ran, but its result")

    def perform(self, context: CallContext) -> Coroutine[Any, Any, Any]:
        self.check_result_type()
        if self.step.once_per:
            return KeyedCall(self, context, self._once_key).perform()
        return super().perform(context)

    def _once_key(self) -> str:
        return self.step.key_of(self.values)

    def check_changes(self, record: Record) -> None:
        if self._reach and not self._has_run:
            self.site.execution.memory.replay(self.name, self._reach, record.changed)

    async def prepare(self, context: CallContext) -> None:
        if context.before_step:
            await context.before_step()
        self._provided = (
            await self.step.provide(context) if self.step.signature.dependencies else {}
        )
        if self._admission:
            await self._admission.wait(self.step, context)

    def finish(self) -> None:
        if self._admission:
            self._admission.release()

    def execute(self, context: CallContext) -> Coroutine[Any, Any, Any]:
        return self._watch(context, self._reach) if self._reach else self._execute(context)

    async def _watch(self, context: CallContext, reach: Reach) -> Any:
        """Run the function, and record what it changed in memory."""
        execution = self.site.execution
        before, releases, self._has_run = reach.snapshots(), execution.releases, True
        try:
            return await self._execute(context)
        finally:
            alone = releases == execution.releases and not self.is_from_elsewhere
            context.record.changed = reach.changes(before, alone)
            # Only a replay tells whether the change is missed, and any wake must come out alike.
            execution.can_stay_warm &= not context.record.changed

    async def _execute(self, context: CallContext) -> Any:
        step, attempt = self.step, 0
        while True:
            try:
                value = await self.attempt()
                break
            except Exception as error:
                if attempt < step.retries:
                    await self._back_off(context, attempt)
                    attempt += 1
                elif self.hands_over_errors and not (self._may_go_on or context.abandoned):
                    context.record.error, context.record.handled = freeze(error), True
                    return None
                else:
                    raise
        if value is None:  # It comes back equal, whatever the annotation says.
            return None
        return self.encode(value)

    async def _back_off(self, context: CallContext, attempt: int) -> None:
        if self._admission:
            self._admission.release()
        backoff = min(FIRST_BACKOFF * 2 ** min(attempt, 10), MAX_BACKOFF)
        await context.clock.sleep(backoff * random.uniform(0.5, 1))
        if self._admission:
            await self._admission.wait(self.step, context)
        await context.may_start()
        self.nested.clear()

    def attempt(self) -> Awaitable[Any]:
        step, thread = self.step, self._admission.thread if self._admission else None
        running = step.invoke(self.values | self._provided, thread)
        return running if step.timeout is None else self._within(step.timeout, running)

    async def _within(self, seconds: float, running: Awaitable[Any]) -> Any:
        try:
            async with loop_timeout(seconds) as limit:
                return await running
        except TimeoutError:
            if limit.expired():
                self._may_go_on = self.effect == "once"
                raise TimeoutError(f"{self.step.name} took over {seconds:g} s") from None
            raise


def _is_format_1(stored: IndexedRecord | IndexedIntent) -> bool:
    return stored.run.format == 1 and stored.basis is None
