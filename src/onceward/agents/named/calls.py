"""Background agents from inside a run: spawning, sending and handles, all journaled."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

import msgspec

from onceward.agents.definition import Agent, Prompt, TaskFailed, TaskResult, find_agent
from onceward.agents.mail import MAIL
from onceward.agents.named.assignments import Enrol, Send, Spawn
from onceward.agents.named.base import AgentCall
from onceward.agents.named.members import AgentInfo, Receipt, notice_key
from onceward.agents.roster import (
    check_name,
    normalise,
)
from onceward.agents.services import SERVICES
from onceward.agents.waiting import ending_of
from onceward.calls.forked import may_act
from onceward.errors import OncewardError
from onceward.execution.context import CallContext
from onceward.journal.entries import Record
from onceward.journal.runs import Reference, RunRow, newest_run
from onceward.journal.writer import unless_conflict
from onceward.models.protocol import Model
from onceward.records import ENDED, Failure
from onceward.replay.calls import here
from onceward.stores.protocol import Remove
from onceward.values.codecs import plain
from onceward.values.keys import token

T_co = TypeVar("T_co", covariant=True)


class Handle(Generic[T_co]):
    """A background agent, and the message that was just given to it."""

    def __init__(self, receipt: Receipt) -> None:
        self.id, self.name, self._receipt = receipt.agent, receipt.name, receipt

    async def result(self) -> TaskResult[T_co]:
        """Wait for the task that answers the message. Raises `TaskFailed`."""
        info: AgentInfo = await Outcome(self._receipt, raises=True).run()
        agent = find_agent(self._receipt.reference or Reference(info.definition))
        output = agent.codec.decode(info.output) if agent else plain(info.output)
        return TaskResult(output, info.run_id, info.id, info.usage)

    async def poll(self) -> AgentInfo:
        """The agent and its latest task, as they are now."""
        return (await look_up(self.id))[0]

    async def stop(self) -> AgentInfo:
        """Cancel its task, and wait until that has ended. A later message wakes it again."""
        return await stop(self.id)

    def __repr__(self) -> str:
        return f"Handle({self.name!r}, {self.id})"


def _target(who: Any) -> str:
    """The id of an agent that this run spawned under that name, or else the name or id as given."""
    name = normalise(check_name(who.id if isinstance(who, Handle | AgentInfo) else who))
    return SERVICES.get().spawned.get(name, name)


async def spawn(
    agent: Agent[Any], prompt: Prompt, name: str | None = None, model: str | Model | None = None
) -> Handle[Any]:
    site, services = here(), SERVICES.get()
    loaded = agent.definition.value if isinstance(agent, Agent) and agent.definition else None
    if loaded is None or vars(loaded) | {"model": 0} != vars(agent) | {"model": 0}:
        raise OncewardError(
            "agent.not_revivable",
            f"{agent!r:.80} cannot be spawned, because another process could not find it by name. "
            "Define it as Agent(name, ...) outside any workflow, or with key=. "
            "Only model= may differ.",
        )
    model = model or (agent.model if agent.model != loaded.model else None)
    if model is not None and not isinstance(model, str):
        services.models.bind(model)  # It refuses an object that is not a model.
    call = Spawn(agent, prompt, name if name is None else check_name(name), model)
    receipt: Receipt = await call.run()
    call.keep_model(receipt.agent)
    services.spawned[normalise(receipt.name)] = receipt.agent
    if problem := await Enrol(receipt.agent).run():
        site.execution.note("log", f"{receipt.name} is known only by its id: {problem}", site)
    services.child_runs.attend(receipt.line)
    return Handle(receipt)


async def send(who: Any, text: Prompt) -> Handle[Any]:
    services = SERVICES.get()
    call = Send(_target(who), text)
    async with services.send_turns[call.who]:
        receipt: Receipt = await call.run()
    services.child_runs.attend(receipt.line)
    return Handle(receipt)


async def look_up(who: str) -> tuple[AgentInfo, Receipt]:
    """An agent, and its last message."""
    found: tuple[AgentInfo, Receipt] = await Poll(_target(who)).run()
    return found


async def outcome(receipt: Receipt) -> AgentInfo:
    info: AgentInfo = await Outcome(receipt, raises=False).run()
    return info


async def stop(who: str) -> AgentInfo:
    return await outcome(await Stop(_target(who)).run())


class Poll(AgentCall):
    name = "poll"
    influence = "read"
    effect = "fact"
    shape = tuple[AgentInfo, Receipt]

    def __init__(self, who: str) -> None:
        super().__init__({"agent": who})

    async def perform(self, context: CallContext) -> Any:
        member = await self.find(context, self.arguments["agent"])
        info = await self.ask(context, lambda known: known.info(member))
        return msgspec.to_builtins([info, member.receipt()])


class Stop(AgentCall):
    name = "stop"

    def __init__(self, who: str) -> None:
        super().__init__({"agent": who})

    async def perform(self, context: CallContext) -> Any:
        if not await may_act(context):
            return None
        member = await self.find(context, self.arguments["agent"])
        failure = Failure("run.cancelled", f"Stopped by run {context.run.id}.")
        context.writes = await self.ask(context, lambda known: known.stop(member, failure))
        return msgspec.to_builtins(member.receipt())


class Outcome(AgentCall):
    """If it `raises`, a failed task is this call's failure, and a resume retries both."""

    name = "an agent"
    rests_empty_handed = True
    shape = AgentInfo

    def __init__(self, receipt: Receipt, raises: bool) -> None:
        super().__init__({"agent": receipt.name}, receipt, raises)
        self._receipt, self._raises = receipt, raises

    async def perform(self, context: CallContext) -> Any:
        receipt, run = self._receipt, None
        while (line := await self.ask(context, lambda known: known.answering(receipt))) != (
            run and run.line
        ):
            if self.is_retry and run is None and not context.run.fork:
                await SERVICES.get().child_runs.retry(line)
            run = await self._wait(context, line)
        member = await self.find(context, receipt.agent)
        info: AgentInfo = await self.ask(context, lambda known: known.info(member, line))
        context.record.value = msgspec.to_builtins(info)
        if self._raises and info.error:
            raise OncewardError(info.error.code, info.error.message)
        is_parent = self.frame and self.frame.session == member.entry.parent_session
        if is_parent and not context.run.fork:
            context.writes = [Remove(MAIL, notice_key(info.run_id))]  # this says all that it would
        return context.record.value

    async def _wait(self, context: CallContext, line: str) -> RunRow:
        own = context.run.line
        while True:
            member = await self.find(context, self._receipt.agent)
            run = await context.read(newest_run, line)
            if run is None or run.status in ENDED:
                return await ending_of(context, SERVICES.get().child_runs, line)
            if own in member.watchers.get(line, ()):
                # Looked for after enlisting, so that of two who wait at once, one sees the other.
                if line in await self.ask(context, lambda known: known.waiting_for(own)):
                    raise OncewardError(
                        "agent.deadlock", f"{member.entry.name!r} is itself waiting for this task."
                    )
                return await ending_of(context, SERVICES.get().child_runs, line)
            member.watchers.setdefault(line, []).append(own)
            await unless_conflict(context.commit(member.put()))

    def throw(self, record: Record) -> Any:
        if record.value is None:
            return super().throw(record)
        info = self.decode(record)
        return TaskFailed(TaskResult(None, info.run_id, info.id, info.usage, info.error))

    def token(self, record: Record) -> int:
        return token(self.key, record.value["status"], record.value["output"])
