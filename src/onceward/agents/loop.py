"""The agent loop."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from msgspec.structs import replace

from onceward.agents.answers import Answer, use_tools
from onceward.agents.conversation import Conversation
from onceward.agents.definition import Agent, Prompt, TaskFailed, TaskResult, parts_of
from onceward.agents.mail import collect
from onceward.agents.output import Output
from onceward.agents.services import FRAME, SERVICES, TOOL_USER, Frame, payers
from onceward.agents.sessions.forked import lock_for
from onceward.agents.sessions.lock import check_on_busy
from onceward.agents.sessions.rows import CANCELLED, Outcome
from onceward.agents.sessions.tickets import OnBusy
from onceward.agents.tools import Toolset, Usable, in_format_1
from onceward.errors import OncewardError
from onceward.execution.context import AROUND_CALLS, Call, CallContext
from onceward.models.protocol import Reply, Text, ToolResult
from onceward.records import Failure
from onceward.replay.calls import CALL_SITE, here
from onceward.values.keys import digest, identifier
from onceward.values.stored_errors import failure_of

CONCURRENT_TOOLS = 16
CUT_SHORT = "Your reply hit the token limit and was cut short. Nothing was run. Be briefer."
_NO_LIMIT = contextlib.nullcontext()


async def run_task(
    agent: Agent[Any],
    prompt: Prompt,
    label: str = "",
    session: str | None = None,
    *,
    on_busy: OnBusy = "queue",
    prompt_is_mail: bool = False,
) -> TaskResult[Any]:
    """Mail arrives between its turns if a toolset `reads_mail`, or if the prompt is mail."""
    site, outer, label = here(), FRAME.get(), label or agent.name
    services, opening = SERVICES.get(), parts_of(prompt)
    run = site.execution.run
    check_on_busy(on_busy, session)
    lock = None if session is None else lock_for(run, session, services.sessions, opening, on_busy)
    tools, output = await _gather_tools(agent) if agent.tools else {}, Output(agent.output)
    model = services.models.bind(agent.model)
    conversation = Conversation(agent, model, tools, output.schema, opening, services.preambles)
    first = digest(conversation.hash, session) if session else conversation.hash
    name = f"agent {label}" if label else "an agent"
    id = identifier(run.first_line, site.branch.path, first, site.branch.occurrence("task" + first))
    id = site.execution.task_id(id, site, label, conversation.prompt)
    session = session or f"{run.line}.{id}"
    accounts = conversation.accounts = services.meter.open(id, name, agent.budget, payers())
    framed = FRAME.set(
        replace(outer, accounts=accounts, session=session)
        if outer
        else Frame(accounts, session, session, 0, 0, [])
    )
    entered = CALL_SITE.set(replace(site, task=id, label=label))
    listens = prompt_is_mail or (bool(agent.tools) and any(map(_reads_mail, agent.tools)))
    around = AROUND_CALLS.set(lock.interrupter) if lock else None
    limit = None if agent.timeout is None else asyncio.timeout(agent.timeout)
    outcome = None
    try:
        try:
            async with limit or _NO_LIMIT:
                if lock and (joined := await lock.take()):
                    return await _result_of(joined, output, session)
                if lock:
                    news = await collect(session) if listens and not prompt_is_mail else ()
                    conversation.follow(lock, news)
                mailbox = session if listens else ""
                value, text = await _converse(agent, conversation, output, mailbox)
            outcome = Outcome(id, text, conversation.usage, None, tuple(conversation.citations))
        except Exception as error:
            outcome = Outcome(id, error=_failure(error, agent, limit))
            raise
        finally:
            if lock:
                outcome = outcome or Outcome(id, error=CANCELLED, cancelled=True)
                await lock.leave(conversation.addition(outcome))
            else:
                services.sessions.finished[session] = conversation.hash
        return TaskResult(value, id, session, outcome.usage, citations=outcome.citations)
    except Exception as error:
        if limit and limit.expired():
            site.execution.blame(site.branch, error)
        failure = _failure(error, agent, limit)
        failure = replace(failure, message=f"A{name[1:]} failed: {failure.message}")
        raise TaskFailed(TaskResult(None, id, session, conversation.usage, failure)) from error
    finally:
        if around:
            AROUND_CALLS.reset(around)
        CALL_SITE.reset(entered)
        FRAME.reset(framed)


def _reads_mail(item: object) -> bool:
    return getattr(item, "reads_mail", False)


def _failure(error: Exception, agent: Agent[Any], limit: asyncio.Timeout | None) -> Failure:
    if limit and limit.expired():
        return Failure("agent.timeout", f"It took over {agent.timeout:g} s.")
    return failure_of(error)


async def _result_of(joined: Outcome, output: Output, session: str) -> TaskResult[Any]:
    """The result of the task that a prompt steered, read as the steering task's output."""
    if joined.error:
        raise OncewardError(joined.error.code, joined.error.message)
    value = await _final(Reply((Text(joined.text),)), output, digest(joined.task, joined.text))
    return TaskResult(value, joined.task, session, joined.usage, citations=joined.citations)


async def _converse(
    agent: Agent[Any], conversation: Conversation, output: Output, mailbox: str
) -> tuple[Any, str]:
    """The task's output, and the text that it was read from."""
    slots, retries = None, agent.output_retries
    for turn in range(1, agent.max_turns + 1):
        reply = await conversation.reply()
        calls, tools = reply.calls, conversation.tools
        source: str | None = conversation.hash
        if conversation.reply_is_format_1:
            tools, source = in_format_1(tools), None
        if calls and reply.stop == "end":
            conversation.answers = [Answer(call) for call in calls]
            slots = slots or asyncio.Semaphore(CONCURRENT_TOOLS)
            results = await use_tools(conversation.answers, tools, slots, source)
            # Mail is left where it is when no turn remains to answer it.
            news = await collect(mailbox) if mailbox and turn < agent.max_turns else ()
            conversation.say(results, news)
            continue
        may_hear = conversation.is_steered and not calls and turn < agent.max_turns
        if may_hear and await conversation.hear():
            continue
        try:
            return await _final(reply, output, source), reply.text
        except OncewardError as error:
            if retries == 0:
                await FreshRetries(conversation.hash, error).run()
                retries = agent.output_retries + 1
            retries -= 1
            advice = CUT_SHORT if reply.stop == "length" else f"{error.message} Try again."
            results = [(ToolResult(call.id, advice, True), False) for call in calls]
            conversation.say(results, [] if calls else [Text(advice)])
    raise OncewardError(
        "agent.max_turns", f"It used all {agent.max_turns} turns. Raise max_turns and resume."
    )


async def _final(reply: Reply, output: Output, source: str | None) -> Any:
    if reply.stop == "length":
        raise OncewardError("agent.truncated", "The reply hit the token limit (max_tokens).")
    if reply.stop == "refusal":
        raise OncewardError("agent.refused", f"The model refused: {reply.text[:300]}")
    try:
        return await output.parse(reply.text, source)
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

    async def perform(self, context: CallContext) -> None:
        if not self.is_retry:
            raise self._error

    def token(self, record: Any) -> int:
        return 0


async def _gather_tools(agent: Agent[Any]) -> dict[str, Usable]:
    tools: dict[str, Usable] = {}
    TOOL_USER.set(agent.definition)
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
    here().execution.tools.update(tools)
    return tools
