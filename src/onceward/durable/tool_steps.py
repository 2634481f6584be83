"""`@durable.tool`: a step that stays a real function, for any library to call."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context
from typing import Any

from onceward.calls.steps import NESTED, Step
from onceward.durable.contexts import UsersPart, users_part_of
from onceward.durable.crossing import await_on, result_of, running_loop
from onceward.durable.function import DIRECT, FunctionRun
from onceward.durable.places import FUNCTION, step_in, variables_here
from onceward.durable.refusals import DECLARED, blocks_loop, refuse
from onceward.durable.tool_calls import ToolCall
from onceward.errors import OncewardError
from onceward.replay.loop import in_workflow
from onceward.values.callables import signature_of


class DurableTool(Step[..., Any]):
    def _check_types(self) -> None:
        self.signature.check_early(arguments=False, result=True)

    def split(self, args: Any, kwargs: Any) -> tuple[DurableTool, dict[str, Any], dict[str, Any]]:
        """The step, bound if it is a method; its arguments; and a library's context objects."""
        step = self
        if args and next(iter(self.signature.parameters), "") in ("self", "cls"):
            step, args = self.__get__(args[0], type(args[0])), args[1:]
        values = step.signature.bind(args, kwargs)
        step.signature.check_bounds(values)
        return step, values, {n: values.pop(n) for n in self._contexts if n in values}

    @functools.cached_property
    def _contexts(self) -> dict[str, UsersPart]:
        found = {}
        for name in self.signature.parameters:
            with contextlib.suppress(OncewardError):  # An annotation need not resolve.
                if part := users_part_of(self.signature.annotation(name)):
                    found[name] = part
        return found

    def call_sync(self, args: Any, kwargs: Any) -> Any:
        variables = variables_here()
        if function := variables.get(FUNCTION):
            if running_loop() is function.execution.host_loop:
                cure = f"Make it `async def`, or await asyncio.to_thread({self.name}, ...)"
                raise refuse(function, blocks_loop(function.name, f"The tool {self.name}", cure))
            outcome, calls = self._submit(function, variables, args, kwargs)
            try:
                return result_of(outcome)
            finally:
                _receive(calls)
        if in_workflow():
            return self._in_body(args, kwargs)
        if not (enclosing := step_in(variables)):
            return self._outside(args, kwargs)
        step, values, passed = self.split(args, kwargs)
        variables.run(NESTED.set, variables.run(step.nest, values))
        if step.signature.dependencies:
            host = enclosing.call.site.execution.host_loop
            if running_loop() is host:
                raise blocks_loop(enclosing.call.name, f"The tool {self.name}", "Make it async")
            passed |= asyncio.run_coroutine_threadsafe(step.provide(enclosing), host).result()
        return variables.run(step.signature.call, values | passed)

    async def call_async(self, args: Any, kwargs: Any) -> Any:
        variables = variables_here()
        if function := variables.get(FUNCTION):
            outcome, calls = self._submit(function, variables, args, kwargs)
            try:
                return await asyncio.wrap_future(outcome)
            finally:
                _receive(calls)
        if in_workflow():
            return await self._in_body(args, kwargs)
        if not (enclosing := step_in(variables)):
            return await self._outside(args, kwargs)
        step, values, passed = self.split(args, kwargs)
        nested = variables.run(step.nest, values)
        passed |= await await_on(enclosing.call.site.execution.host_loop, step.provide(enclosing))
        token = NESTED.set(nested)
        try:
            return await step.signature.call(values | passed)
        finally:
            NESTED.reset(token)

    def _in_body(self, args: Any, kwargs: Any) -> Any:
        step, values, passed = self.split(args, kwargs)
        return step._journaled(values | passed)

    def _outside(self, args: Any, kwargs: Any) -> Any:
        for name in self.signature.dependencies.keys() - kwargs.keys():
            raise OncewardError(
                "step.outside",
                f"{self.name} takes {name} through Depends, which only a run provides. "
                f"Outside one, pass {name}= yourself.",
            )
        return self.function(*args, **kwargs)

    def _submit(
        self, function: FunctionRun, variables: Context, args: Any, kwargs: Any
    ) -> tuple[Future[Any], list[ToolCall]]:
        step, values, passed = self.split(args, kwargs)
        loop, calls = running_loop() if self.signature.is_async else None, list[ToolCall]()

        def make() -> ToolCall:
            try:
                calls.append(ToolCall(step, values, passed, loop))
            except OncewardError as error:  # A library would only show this to the model.
                raise refuse(function, error) from None
            parts = (self._contexts[name](value) for name, value in passed.items())
            if given := [part for part in parts if part is not None]:
                calls[0].depend_on(given, function.arguments, function.records)
            return calls[0]

        return function.use(make, variables), calls


def _receive(calls: list[ToolCall]) -> None:
    if calls and calls[0].received:
        DIRECT.set(calls[0].received)


def is_tool(function: Any) -> bool:
    return hasattr(function, "_onceward_step")


def as_tool(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    step = DurableTool(function, **options)
    DECLARED.add(step.name)

    def call(*args: Any, **kwargs: Any) -> Any:
        return step.call_sync(args, kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await step.call_async(args, kwargs)

    wrapper: Any = functools.wraps(function)(call_async if step.signature.is_async else call)
    wrapper._onceward_step = step.name
    if "name" in options or not inspect.isfunction(function):
        wrapper.__name__ = step.name
    if hidden := step.signature.dependencies:  # No library may offer these to a model.
        signature = signature_of(function)
        shown = [x for x in signature.parameters.values() if x.name not in hidden]
        wrapper.__signature__ = signature.replace(parameters=shown)
        annotations = inspect.get_annotations(wrapper)
        wrapper.__annotations__ = {n: x for n, x in annotations.items() if n not in hidden}
    return wrapper  # type: ignore[no-any-return]
