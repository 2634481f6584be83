"""`@tool`: a step that a model can call too."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any, ParamSpec, Protocol, Self, TypeVar, overload, runtime_checkable

from onceward.agents.format1 import Format1Arguments
from onceward.agents.messages import NOT_RUN, UNANSWERED, readable
from onceward.agents.specs import spec_of
from onceward.calls.effects import ASKED_AT
from onceward.calls.plain_steps import Approval
from onceward.calls.step_calls import StepCall
from onceward.calls.steps import Step
from onceward.definitions.registry import DEFINITIONS, Definition, origin_of
from onceward.errors import OncewardError
from onceward.execution.context import CallContext
from onceward.journal.entries import Record
from onceward.jsontext import dumps
from onceward.models.protocol import Media, ToolSpec
from onceward.records import Effect
from onceward.values.codecs import Codec, codec_for, patched, plain
from onceward.values.stored_errors import freeze

P = ParamSpec("P")
T = TypeVar("T")
Outcome = tuple[str, bool] | tuple[str, bool, tuple[Media, ...]]
"""The text for the model, whether it is an error, and any images or documents."""


class BadArguments(Exception):
    """The model's arguments do not fit. Nothing ran, and the model is told why."""


@runtime_checkable
class Usable(Protocol):
    """What the agent loop needs of a tool."""

    @property
    def spec(self) -> ToolSpec: ...

    async def use(self, arguments: Any, slots: asyncio.Semaphore) -> Outcome:
        """On the workflow's loop: the text for the model, and whether it is an error."""


@runtime_checkable
class Toolset(Protocol):
    async def tools(self) -> Sequence[Usable]:
        """Called on the workflow's loop as each task starts, so it may make journaled calls."""


class Tool(Step[P, T]):
    """A step with a `spec`, which tells a model what its signature and its docstring say."""

    definition: Definition[Any] | None = None
    """Set by `tool`, so that another process can go on with a task that was given this tool."""

    _format1: Format1Arguments | None = None

    def _check_types(self) -> None:
        """Any result will do, since a model may be its only reader."""
        self.signature.check_early(arguments=True, result=False)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        bound = super().__get__(instance, owner)
        if bound is not self:
            vars(bound).pop("_spec", None)
            bound.definition = None  # Another process cannot know which object it was bound to.
        return bound

    # Pyright does not take a `cached_property` for a protocol's property.
    @property
    def spec(self) -> ToolSpec:
        return self._spec

    @functools.cached_property
    def _spec(self) -> ToolSpec:
        return spec_of(self.signature)

    def in_format_1(self) -> Self:
        """This tool with the spec, and the way of reading arguments, that it had in format 1."""
        old = self._with_format1_name()
        with contextlib.suppress(OncewardError, NameError):  # it could not be a tool then
            arguments = Format1Arguments(self.function, self.signature)
            old._spec, old._format1 = arguments.spec(old.name), arguments
        return old

    def decode_arguments(self, data: Any) -> dict[str, Any]:
        return (self._format1 or self.signature).decode(data)

    async def use(
        self, arguments: Any, slots: asyncio.Semaphore, reply: str | None = None
    ) -> Outcome:
        """`reply` is a hash of the reply that asks for it, which generated defaults belong to."""
        try:
            call = self.use_of(await self._arguments_of(arguments, reply), slots)
        except (ValueError, OncewardError) as error:
            raise BadArguments(str(error)) from None
        outcome: Outcome = await call.run()
        return outcome

    def use_of(self, values: dict[str, Any], slots: asyncio.Semaphore) -> ToolUse:
        return ToolUse(self, values, slots)


def in_format_1(tools: dict[str, Usable]) -> dict[str, Usable]:
    old = [tool.in_format_1() if isinstance(tool, Tool) else tool for tool in tools.values()]
    return {tool.spec.name: tool for tool in old}


class ToolUse(StepCall):
    """A model's call of a tool. An exception is a result, for the model to read."""

    kind = "tool"
    hands_over_errors = True

    def __init__(self, tool: Step[..., Any], values: dict[str, Any], slots: asyncio.Semaphore):
        super().__init__(tool, values)
        self._slots, self._has_slot = slots, False
        if tool.effect == "read" or tool.may_look:
            self.asked_at = ASKED_AT.get()
        self._reply_at = ASKED_AT.get()
        self._past_gates: CallContext | None = None
        self._was_started: bool | None = None
        if (uses := USES.get()) is not None:
            uses.append(self)

    @property
    def may_have_run(self) -> bool:
        """For a call with no result: False if it is certain that its function never started."""
        execution = self.site.execution
        if self.key in execution.index.latest:
            return True
        if self._past_gates:
            return self.effect != "once" or self._past_gates.protected
        if self._was_started is not None:
            return self._was_started
        if self.effect == "once" or self._reply_at > execution.index.last:
            return False
        # It records no intent, so an earlier execution may have started it, unless it had to wait.
        gate = execution.gates.get(self.gate_id("approval"))
        return gate is None or (gate.decision is not None and gate.decision.verdict == "approve")

    def cut_short(self, context: CallContext, reason: Exception) -> None:
        told = InterruptedError(UNANSWERED if self.may_have_run else NOT_RUN)
        context.record.error, context.record.handled = freeze(told), True
        context.record.intent = self.doubt.seq if self.doubt else 0

    async def prepare(self, context: CallContext) -> None:
        self._past_gates = context
        self._has_slot = await self._slots.acquire()
        await super().prepare(context)

    def finish(self) -> None:
        super().finish()
        # The context refers back to this call, and a cycle would wait for the collector.
        self._was_started, self._past_gates = self.may_have_run, None
        if self._has_slot:
            self._has_slot = False
            self._slots.release()

    def check_result_type(self) -> None:
        """Only the model reads the result, so it need not come back as the same value."""

    def encode(self, value: Any) -> Any:
        try:
            return patched(self._result_codec().show(value))
        except Exception as error:  # it contains itself, or the user's serializer raised
            return f"The tool ran, but its result cannot be shown. {freeze(error)}"

    def accept_answer(self, value: Any) -> Any:
        return self._result_codec().accept(value)

    def _result_codec(self) -> Codec:
        try:
            self.step.signature.result.check()
        except OncewardError:
            return codec_for(Any)
        return self.step.signature.result

    def decode(self, record: Record) -> Outcome:
        text, media = result_of(record)
        return text, False, media

    def throw(self, record: Record) -> Any:
        return (result_of(record)[0], True) if record.handled else super().throw(record)


USES: ContextVar[list[ToolUse] | None] = ContextVar("onceward.uses", default=None)
"""While an agent answers one of a model's calls: the journaled calls that were made for it."""


def result_of(record: Record) -> tuple[str, tuple[Media, ...]]:
    """What the model reads and sees."""
    text, media = readable(str(record.error) if record.error else plain(record.value))
    if record.edited is not None:
        text = f"[By a person's decision, this ran with: {dumps(record.edited).decode()}]\n{text}"
    return text, media


class ToolDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Awaitable[T]], /) -> Tool[P, T]: ...
    @overload
    def __call__(self, function: Callable[P, T], /) -> Tool[P, T]: ...


@overload
def tool(function: Callable[P, Awaitable[T]], /) -> Tool[P, T]: ...
@overload
def tool(function: Callable[P, T], /) -> Tool[P, T]: ...
@overload
def tool(
    *,
    effect: Effect = "once",
    approval: Approval = False,
    once_per: Callable[..., Any] | None = None,
    retries: int = 0,
    timeout: float | None = None,
    concurrency: int | None = None,
    rate: float | None = None,
    name: str | None = None,
) -> ToolDecorator: ...
def tool(function: Any = None, /, **options: Any) -> Any:
    """Make a function a step that can also be given to an agent."""
    if function is None:
        return functools.partial(tool, **options)
    made: Tool[..., Any] = Tool(function, **options)
    if not made.is_closure:
        origin = origin_of(function, "name" in options)
        made.definition = DEFINITIONS.add(Definition(made, "tool", made.name, origin))
    return made
