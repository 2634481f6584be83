"""A `@durable` function's call of one of its tools."""

from __future__ import annotations

import asyncio
from typing import Any

from msgspec.structs import replace

from onceward.agents.tools import result_of
from onceward.calls.functions import with_passed
from onceward.calls.plain_steps import PlainStep
from onceward.calls.repeats import is_denial
from onceward.calls.step_calls import StepCall
from onceward.durable.contexts import hash_of
from onceward.durable.crossing import await_on
from onceward.durable.records import FunctionRecords
from onceward.execution.context import CallContext
from onceward.journal.entries import IndexedIntent, IndexedRecord, Record
from onceward.records import Difference
from onceward.replay.branches import Branch
from onceward.replay.calls import here
from onceward.values.keys import digest
from onceward.values.sources import package_of


class ToolCall(StepCall):
    kind = "tool"
    is_from_elsewhere = True
    received: Branch | None = None
    """If no model asked for it: what its caller has received, with this result."""
    _model_has_read = False
    _functions_arguments = ""
    _has_own_record = False
    """Whether the line has recorded this call with this very context."""

    def __init__(
        self,
        step: PlainStep,
        values: dict[str, Any],
        context_values: dict[str, Any],
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        """`context_values` are passed and not journaled. An async tool runs on `loop`."""
        super().__init__(step, values)
        self._context_values, self._loop = context_values, loop

    def depend_on(self, context: list[Any], arguments: str, records: FunctionRecords) -> None:
        """`context` is what the program passes in context parameters, such as a user's id.

        It may hold a value that is new each time, so it is no part of the key. A difference counts
        after an edit, or if it shows that the record is another call's.
        """
        assert self.function
        execution = here().execution
        data = hash_of(context, package_of(self.step.function), arguments)
        source = digest(arguments, execution.body.code, execution.body.constants)[:12]
        function = replace(self.function, context=data, context_source=source)
        self.function = replace(function, id=digest(function)[:12])
        known = map(execution.index.functions.get, records.codes_of(self.spec))
        self._has_own_record = any(x and x.context == data for x in known)
        self._functions_arguments = arguments
        self._reach = with_passed(self.step, self._reach, context)

    @property
    def identity(self) -> str:
        """An approval for one user's call must not pass to another's."""
        return super().identity + self._functions_arguments

    def _has_other_context(self, stored: IndexedRecord | IndexedIntent) -> bool:
        old, new = self._function_of(stored), self.function
        if not (old and new) or old.context == new.context:
            return False
        is_own_run = stored.run.created_at == self.site.execution.run.created_at
        return self._has_own_record or (old.context_source != new.context_source and not is_own_run)

    def mismatch(self, stored: IndexedRecord | IndexedIntent) -> str:
        why = super().mismatch(stored)
        return why or "the data in its context parameter changed" * self._has_other_context(stored)

    def differences(self, intent: IndexedIntent) -> list[Difference]:
        found = super().differences(intent)
        is_new = "data" not in found and self._has_other_context(intent)
        return [*found, "data"] if is_new else found

    def is_named(self, name: str) -> bool:
        """Whether a model would call it by this name."""
        return name == self.name

    def answer(self, reply_seq: int, model_has_read: bool) -> None:
        """A reply asks for it. With `model_has_read`, an earlier outcome was sent to the model."""
        self.hands_over_errors, self._model_has_read = True, model_has_read
        self.asked_at = reply_seq if self.effect == "read" else 0

    async def prepare(self, context: CallContext) -> None:
        await super().prepare(context)
        self._provided |= self._context_values

    async def attempt(self) -> Any:
        return await (await_on(self._loop, self._attempt()) if self._loop else self._attempt())

    async def _attempt(self) -> Any:
        """A coroutine, so that none of the function runs before it is on its own loop."""
        return await super().attempt()

    def outdates(self, record: IndexedRecord) -> str:
        # A library either shows an exception to the model or raises it. Only the second is retried.
        is_retried = record.run.created_at < self.site.execution.run.retry_from
        if record.error and is_retried and not (self._model_has_read or is_denial(record)):
            self.is_retry = True
            return "it failed before"
        return super().outdates(record)

    def decode(self, record: Record) -> Any:
        value = super().decode(record)
        if self.hands_over_errors and record.edited is not None and isinstance(value, str):
            return result_of(record)[0]  # It says which arguments a person chose.
        return value

    def throw(self, record: Record) -> Any:
        """A denial is a result, since an exception would fail some libraries' runs."""
        if self.hands_over_errors and is_denial(record):
            return self.as_result(str(record.error))
        return super().throw(record)

    def as_result(self, denial: str) -> Any:
        return denial
