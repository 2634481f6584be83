"""The two decorators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from onceward.calls.plain_steps import Approval
from onceward.durable.definition import Durable
from onceward.durable.libraries import declare_all
from onceward.durable.tool_steps import as_tool
from onceward.records import Effect

P = ParamSpec("P")
T = TypeVar("T")
A = TypeVar("A")
F = TypeVar("F", bound=Callable[..., Any])


class DurableDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, T]], /) -> Durable[P, T]: ...
    @overload
    def __call__(self, function: Callable[P, T], /) -> Durable[P, T]: ...


class _Decorators:
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, T]], /) -> Durable[P, T]: ...
    @overload
    def __call__(self, function: Callable[P, T], /) -> Durable[P, T]: ...
    @overload
    def __call__(
        self, /, *, name: str | None = None, key: str | None = None, allow: Iterable[str] = ()
    ) -> DurableDecorator: ...
    def __call__(self, /, function: Any = None, **options: Any) -> Any:
        """Journal the model requests and the tools of a function, whichever library makes them.

        `allow` names the tools, and the starts of the URLs, that are safe to repeat on a resume.
        """
        if function is None:
            return functools.partial(Durable, **options)
        return Durable(function, **options)

    @overload
    def tool(self, function: F, /) -> F: ...
    @overload
    def tool(
        self,
        /,
        *,
        effect: Effect = "once",
        approval: Approval = False,
        once_per: Callable[..., Any] | None = None,
        retries: int = 0,
        timeout: float | None = None,
        name: str | None = None,
    ) -> Callable[[F], F]: ...
    def tool(self, /, function: Any = None, **options: Any) -> Any:
        """Make a function a step whenever a `@durable` function calls it."""
        if function is None:
            return functools.partial(as_tool, **options)
        return as_tool(function, **options)

    def tools(
        self,
        agent: A,
        /,
        *,
        effect: Effect = "once",
        approval: Approval = False,
        timeout: float | None = None,
    ) -> A:
        """Declare all the tools of a Pydantic AI, OpenAI Agents or LangChain agent, and return it.

        The options go to each tool that has no `@durable.tool` of its own.
        """
        return declare_all(agent, {"effect": effect, "approval": approval, "timeout": timeout})


durable = _Decorators()
