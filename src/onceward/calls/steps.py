"""`@step`: a function whose calls are journaled."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from typing import (
    Any,
    Generic,
    NamedTuple,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    overload,
)

from onceward.calls.defaults import Defaults
from onceward.calls.plain_steps import Approval, PlainStep
from onceward.calls.step_calls import StepCall
from onceward.errors import OncewardError
from onceward.execution.context import CURRENT_CALL
from onceward.records import Effect
from onceward.replay.calls import began_in_format_1
from onceward.replay.loop import in_workflow
from onceward.values.keys import describe, digest, identifier

P = ParamSpec("P")
T = TypeVar("T")


class Step(PlainStep, Generic[P, T]):
    """Await it in a workflow. `function` is the plain function, for unit tests."""

    function: Callable[P, Any]
    _unbound: Step[..., T] | None = None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        arguments = self.signature.bind(args, kwargs)
        self.signature.check_bounds(arguments)
        if in_workflow():
            return self._journaled(arguments)
        return self._run_nested(self.nest(arguments), arguments)

    def nest(self, arguments: dict[str, Any]) -> Nested:
        """Admit a call of it from inside the step that is running, or refuse that."""
        if (enclosing := _enclosing()) is None:
            raise OncewardError(
                "step.outside",
                f"{self.name} was called outside a workflow's body, where nothing would journal "
                f"or approve it. To call the plain function, use {self.name}.function.",
            )
        problem, remedy = "", "Call it from the workflow's body"
        if self.approval or self.once_per:
            problem = "its approval or its once_per key would not be checked"
        elif self.concurrency or self.rate:
            problem = "its concurrency or its rate would not be applied"
        elif self.effect == "once" and enclosing.effect != "once":
            problem = f"it would be repeated whenever {enclosing.name} runs again"
            remedy += ", or give it an effect that says it is safe to repeat"
        if problem:
            raise OncewardError(
                "step.nested",
                f"{self.name} was not run: inside the step {enclosing.name}, {problem}. {remedy}.",
            )
        spec = self.name
        with contextlib.suppress(OncewardError):  # Its arguments need not be data here.
            spec = digest(self.name, describe(arguments, [], self.name))
        enclosing.nested[spec] = enclosing.nested.get(spec, 0) + 1
        key = identifier(enclosing.idempotency_key, spec, enclosing.nested[spec])
        return Nested(self.name, self.effect, key, {})

    async def _run_nested(self, nested: Nested, arguments: dict[str, Any]) -> T:
        context = CURRENT_CALL.get()
        provided = await self.provide(context)
        thread = None if self.signature.is_async else await context.take_thread()
        token = NESTED.set(nested)
        try:
            value: T = await self.invoke(arguments | provided, thread)
            return value
        finally:
            NESTED.reset(token)
            if thread:
                thread.release()

    def _journaled(self, arguments: dict[str, Any]) -> Coroutine[Any, Any, T]:
        if self.signature.omits_generated(arguments):
            return self._with_generated(StepCall(self, arguments))
        if (self._unbound or self.name != self._format1_name) and began_in_format_1():
            return self._format1_call(arguments).run()
        return StepCall(self, arguments).run()

    async def _with_generated(self, given: StepCall) -> T:
        stored = self.signature.generate(given.values)
        read = functools.partial(self.signature.restore, partial=True)
        value: T = await self._journaled(
            await Defaults(given.spec, stored, read).run() | given.values
        )
        return value

    def _format1_call(self, arguments: dict[str, Any]) -> StepCall:
        """Format 1 called every partial "partial", and took a method's `self` for an argument."""
        if self._unbound and inspect.ismethod(self.function):
            first = next(iter(self._unbound.signature.parameters), "")
            with contextlib.suppress(OncewardError):  # it refused a `self` that is not data
                return StepCall(self._unbound, {first: self.function.__self__, **arguments})
        return StepCall(self._with_format1_name(), arguments)

    def _with_format1_name(self) -> Self:
        renamed = copy.copy(self)
        renamed.name = self._format1_name
        return renamed

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """On a class it binds as its function would, and gives a step with no `self` to pass."""
        function: Any = self.function
        method = function.__get__(instance, owner) if hasattr(function, "__get__") else function
        if not inspect.ismethod(method) or method is function:
            return self
        bound = copy.copy(self)
        vars(bound).update(function=method, __wrapped__=method)
        vars(bound).pop("format_1_code", None)
        bound.signature, bound._unbound = self.signature.of_method(method), self
        return bound

    async def call_with_json(self, data: Any, source: Any) -> T:
        """Call it from a workflow with JSON arguments. `source` is as for `Defaults`."""
        return await self._journaled(await self._arguments_of(data, source))

    async def _arguments_of(self, data: Any, source: Any) -> dict[str, Any]:
        if source is None or not self.signature.generates:
            return self.decode_arguments(data)
        stored, read = self.signature.pin(data), self.signature.restore
        values: dict[str, Any] = await Defaults([source, self.name, data], stored, read).run()
        return values


class Nested(NamedTuple):
    """A step that another step has called. It is part of that step, and has no record."""

    name: str
    effect: str
    idempotency_key: str
    nested: dict[str, int]


NESTED: ContextVar[Nested] = ContextVar("onceward.nested")


def _enclosing() -> Nested | StepCall | None:
    """The step whose function is running, if any is."""
    context = CURRENT_CALL.get(None)
    call = context.call if context and isinstance(context.call, StepCall) else None
    return NESTED.get(call)


def idempotency_key() -> str:
    """Inside a step or tool: a key for an outside service, the same on each retry of the call."""
    if (enclosing := _enclosing()) is None:
        raise OncewardError("step.outside", "idempotency_key() only works inside a step or tool.")
    return enclosing.idempotency_key


class StepDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Awaitable[T]], /) -> Step[P, T]: ...
    @overload
    def __call__(self, function: Callable[P, T], /) -> Step[P, T]: ...


@overload
def step(function: Callable[P, Awaitable[T]], /) -> Step[P, T]: ...
@overload
def step(function: Callable[P, T], /) -> Step[P, T]: ...
@overload
def step(
    *,
    effect: Effect = "once",
    approval: Approval = False,
    once_per: Callable[..., Any] | None = None,
    retries: int = 0,
    timeout: float | None = None,
    concurrency: int | None = None,
    rate: float | None = None,
    name: str | None = None,
) -> StepDecorator: ...
def step(function: Any = None, /, **options: Any) -> Any:
    """Make a sync or async function a journaled step. Its return annotation types the value."""
    return functools.partial(Step, **options) if function is None else Step(function, **options)
