"""The agent loop."""

from __future__ import annotations

import asyncio
from typing import Any

from msgspec.structs import replace

from onceward.agents.conversation import Conversation
from onceward.agents.definition import Agent, Prompt, TaskFailed, TaskResult
from onceward.agents.output import Output
from onceward.agents.runtime import runtime
from onceward.agents.tools import BadArguments, Toolset, Usable
from onceward.errors import OncewardError, suggest
from onceward.journal.calls import PLACE, Call, here
from onceward.journal.keys import digest, identifier
from onceward.journal.ledger import RETRY
from onceward.journal.live import Live
from onceward.journal.thrown import failure_of
from onceward.jsontext import loads
from onceward.models.protocol import Media, Part, Reply, Text, ToolCall, ToolResult
from onceward.records import Failure

MAX_CALLS_PER_TURN = 128
CONCURRENT_TOOLS = 16
CUT_SHORT = "Your reply hit the token limit and was cut short. Nothing was run. Be briefer."


async def run_task(agent: Agent[Any], prompt: Prompt, label: str = "") -> TaskResult[Any]:
    place = here()
    opening = _parts(prompt)
    tools, output = await _gather_tools(agent), Output(agent.output)
    conversation = Conversation(
        runtime().bind(agent.model),
        agent.instructions,
        [tool.spec for tool in tools.values()],
        output.schema,
        agent.settings,
    )
    conversation.say(opening, opening)
    occurrence = place.branch.occurrence("task" + conversation.hash)
    id = identifier(place.execution.run.line, place.branch.path, conversation.hash, occurrence)
    entered = PLACE.set(replace(place, task=id, label=label or agent.name))
    try:
        async with asyncio.timeout(agent.timeout) as limit:
            value = await _converse(agent, conversation, tools, output)
        return TaskResult(value, id, id, conversation.usage)
    except Exception as error:
        failure = failure_of(error)
        if limit.expired():
            place.execution.blame(place.branch, error)
            failure = Failure("agent.timeout", f"It took over {agent.timeout:g} s.")
        name = f"Agent {label or agent.name}" if label or agent.name else "An agent"
        failure = replace(failure, message=f"{name} failed: {failure.message}")
        raise TaskFailed(TaskResult(None, id, id, conversation.usage, failure)) from error
    finally:
        PLACE.reset(entered)


async def _converse(
    agent: Agent[Any], conversation: Conversation, tools: dict[str, Usable], output: Output
) -> Any:
    slots, retries = asyncio.Semaphore(CONCURRENT_TOOLS), agent.output_retries
    for _ in range(agent.max_turns):
        reply = await conversation.reply()
        calls = reply.calls
        if calls and reply.stop == "end":
            conversation.say(*await _use_tools(calls, tools, slots))
            continue
        try:
            return _final(reply, output)
        except OncewardError as error:
            if retries == 0:
                await FreshRetries(conversation.hash, error).run()
                retries = agent.output_retries + 1
            retries -= 1
            advice = CUT_SHORT if reply.stop == "length" else f"{error.message} Try again."
            told: list[Part] = [ToolResult(call.id, advice, True) for call in calls]
            conversation.say(told or [Text(advice)], [Text(advice)])
    raise OncewardError(
        "agent.max_turns", f"It used all {agent.max_turns} turns. Raise max_turns and resume."
    )


def _final(reply: Reply, output: Output) -> Any:
    if reply.stop == "length":
        raise OncewardError("agent.truncated", "The reply hit the token limit (max_tokens).")
    if reply.stop == "refusal":
        raise OncewardError("agent.refused", f"The model refused: {reply.text[:300]}")
    try:
        return output.parse(reply.text)
    except ValueError as error:
        raise OncewardError(
            "agent.invalid_output", f"The reply does not follow the schema: {error}."
        ) from None


class FreshRetries(Call):
    """Fails the task. Resuming an ended run retries it, and that grants more attempts."""

    effect = "pure"
    name = "retries"

    def __init__(self, after: str, error: OncewardError) -> None:
        self.spec, self.arguments, self._error = digest(self.name, after), {}, error

    async def perform(self, live: Live) -> None:
        if self.why != RETRY:
            raise self._error

    def token(self, record: Any) -> int:
        return 0


async def _use_tools(
    calls: list[ToolCall], tools: dict[str, Usable], slots: asyncio.Semaphore
) -> tuple[list[Part], list[Part]]:
    """Every call's result, in order, and those among them that refuse a call."""
    refusals: list[Part] = []

    async def use(index: int, call: ToolCall) -> ToolResult:
        try:
            if index >= MAX_CALLS_PER_TURN:
                raise BadArguments(f"a turn may make at most {MAX_CALLS_PER_TURN} calls")
            if call.name not in tools:
                raise BadArguments(f"there is no such tool.{suggest(call.name, tools)}")
            return ToolResult(call.id, *await tools[call.name].use(_arguments(call), slots))
        except BadArguments as error:
            refusals.append(ToolResult(call.id, f"{call.name} was not run: {error}", True))
            return refusals[-1]  # type: ignore[return-value]

    if len(calls) == 1:
        return [await use(0, calls[0])], refusals
    outcomes = await asyncio.gather(*map(use, range(len(calls)), calls), return_exceptions=True)
    results: list[Part] = []
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
        results.append(outcome)
    return results, refusals


def _arguments(call: ToolCall) -> Any:
    try:
        return loads(call.arguments.encode("utf-8", "surrogatepass").strip() or b"{}", Any)
    except (ValueError, RecursionError):
        raise BadArguments("its arguments are not valid JSON") from None


async def _gather_tools(agent: Agent[Any]) -> dict[str, Usable]:
    tools: dict[str, Usable] = {}
    for item in agent.tools:
        # On the type, since reading `spec` builds a schema.
        if hasattr(type(item), "use"):
            members: Any = [item]
        elif isinstance(item, Toolset):
            members = await item.tools()
        else:
            name = getattr(item, "__name__", repr(item))
            raise OncewardError("tool.invalid", f"{name} is not a tool. Decorate it with @tool.")
        for tool in members:
            if tools.setdefault(tool.spec.name, tool) is not tool:
                raise OncewardError("tool.invalid", f"Two tools are named {tool.spec.name}.")
    return tools


def _parts(prompt: Prompt) -> list[Part]:
    items = prompt if isinstance(prompt, list | tuple) else [prompt]
    if not items or not all(isinstance(item, str | Media) for item in items):
        raise OncewardError(
            "agent.invalid", f"A prompt is text, or a list of text and Media; got {prompt!r:.80}."
        )
    return [item if isinstance(item, Media) else Text(str(item)) for item in items]
