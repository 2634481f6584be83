"""Answering the tool calls of one reply."""

from __future__ import annotations

import asyncio
from typing import Any

from onceward.agents.messages import NOT_RUN, UNANSWERED
from onceward.agents.tools import USES, BadArguments, Tool, ToolUse, Usable
from onceward.errors import suggest
from onceward.jsontext import loads
from onceward.models.protocol import ToolCall, ToolResult

MAX_CALLS_PER_TURN = 128


class Answer:
    """One call, and how far its tool has come."""

    def __init__(self, call: ToolCall) -> None:
        self._call = call
        self._result: ToolResult | None = None
        self._tool: Usable | None = None
        self._uses: list[ToolUse] = []

    def so_far(self) -> ToolResult:
        """What a later task is told of the call, if its own task stops now."""
        if self._result:
            return self._result
        is_opaque = self._tool is not None and not isinstance(self._tool, Tool)
        may_have_run = is_opaque or any(use.may_have_run for use in self._uses)
        return ToolResult(self._call.id, UNANSWERED if may_have_run else NOT_RUN, True)

    async def get(
        self, index: int, tools: dict[str, Usable], slots: asyncio.Semaphore, source: str | None
    ) -> tuple[ToolResult, bool]:
        call, collecting = self._call, USES.set(self._uses)
        try:
            if index >= MAX_CALLS_PER_TURN:
                raise BadArguments(f"a turn may make at most {MAX_CALLS_PER_TURN} calls")
            if not (tool := tools.get(call.name)):
                raise BadArguments(f"there is no such tool.{suggest(call.name, tools)}")
            arguments, self._tool = _arguments(call), tool
            used = (
                tool.use(arguments, slots, source)
                if isinstance(tool, Tool)
                else tool.use(arguments, slots)
            )
            self._result = ToolResult(call.id, *await used)
            self._uses.clear()  # They refer back to this list, and would wait for the collector.
            return self._result, getattr(tool, "recorded", isinstance(tool, Tool))
        except BadArguments as error:
            self._result = ToolResult(call.id, f"{call.name} was not run: {error}", True)
            return self._result, False
        finally:
            USES.reset(collecting)


async def use_tools(
    answers: list[Answer], tools: dict[str, Usable], slots: asyncio.Semaphore, source: str | None
) -> list[tuple[ToolResult, bool]]:
    """Every call's result, in order, each with whether a tool's record holds its text."""
    uses = [answer.get(index, tools, slots, source) for index, answer in enumerate(answers)]
    if len(uses) == 1:
        return [await uses[0]]
    results = []
    for outcome in await asyncio.gather(*uses, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        results.append(outcome)
    return results


def _arguments(call: ToolCall) -> Any:
    try:
        return loads(call.arguments.encode("utf-8", "surrogatepass").strip() or b"{}", Any)
    except (ValueError, RecursionError):
        raise BadArguments("its arguments are not valid JSON") from None
