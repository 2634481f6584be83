"""Journaled values and questions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from onceward.calls.repeats import deny
from onceward.execution.context import Call, CallContext
from onceward.journal.entries import IndexedRecord, Record
from onceward.records import Decision, Gate
from onceward.values.codecs import Codec
from onceward.values.keys import describe, digest


class Fact(Call):
    """A value that is read once, such as the time."""

    is_narrow = True

    def __init__(self, name: str, read: Callable[[CallContext], Any]) -> None:
        self.name, self.spec, self.arguments, self._read = name, digest(name), {}, read

    async def perform(self, context: CallContext) -> Any:
        return self._read(context)


class Now(Fact):
    """The time. A resume goes on with the same job, but each tick of a schedule has its own."""

    def __init__(self) -> None:
        super().__init__("now", lambda context: context.clock.now())

    def outdates(self, record: IndexedRecord) -> str:
        is_old = record.run.created_at < self.site.execution.run.tick_at
        return "each tick reads the clock" if is_old else super().outdates(record)


class Draw(Fact):
    """A random value. With a key it is the same wherever that key recurs."""

    def __init__(self, name: str, draw: Callable[[], Any], key: Any) -> None:
        super().__init__(name, lambda _: draw())
        if key is not None:
            types: list[str] = []
            self.arguments = {"key": describe(key, types, f"The key of {name}()")}
            self.spec, self.effect = digest(name, self.arguments, types), "pure"

    def code(self) -> str:
        return "" if self.effect == "pure" else self.site.execution.arguments_hash

    def outdates(self, record: IndexedRecord) -> str:
        return super().outdates(record) and "the workflow's arguments changed"


class Question(Call):
    kind = "question"
    name = "ask"
    rests_empty_handed = True
    influence = "effect"

    def __init__(self, question: str, answer: Codec, timeout: float | None) -> None:
        self.arguments = {"question": question}
        self.spec = digest(self.kind, question)
        self._answer, self._timeout = answer, timeout

    def gate(self) -> Gate:
        now = self.site.execution.clock.now()
        return self.new_gate(
            "question",
            self.arguments["question"],
            answer_schema=self._answer.schema,
            plain_answer=self._answer.is_plain,
            expires_at=None if self._timeout is None else now + self._timeout,
        )

    async def perform(self, context: CallContext) -> Any:
        decision = await context.ask(self.gate())
        if decision.verdict == "deny":
            deny(context.record, decision)
        return decision.value

    def accept(self, decision: Decision) -> Decision:
        if decision.verdict != "answer":
            return decision
        return replace(decision, value=self._answer.accept(decision.value))

    def decode(self, record: Record) -> Any:
        return self._answer.decode(record.value)
