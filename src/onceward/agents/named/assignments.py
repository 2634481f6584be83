"""The calls that set a named agent working, and the gate that stands before a repeated one."""

from __future__ import annotations

import logging
from typing import Any

import msgspec
from msgspec.structs import replace

from onceward.agents.definition import Agent, Prompt, find_agent, parts_of
from onceward.agents.named.base import AgentCall, roster_of
from onceward.agents.named.members import Member, Members
from onceward.agents.named.repeats import may_have_effects
from onceward.agents.roster import (
    RosterEntry,
)
from onceward.agents.services import SERVICES
from onceward.agents.sessions.rows import SessionRow
from onceward.agents.tools import Tool
from onceward.calls.forked import may_act, take_recorded
from onceward.calls.repeats import Unrepeatable, deny
from onceward.definitions.registry import DEFINITIONS
from onceward.errors import OncewardError
from onceward.execution.context import CallContext
from onceward.journal.entries import IndexedIntent, Record
from onceward.models.protocol import Model, Text
from onceward.values.keys import new_id

log = logging.getLogger("onceward")


def _shown(parts: list[Any]) -> str:
    return "\n".join(part.text for part in parts if isinstance(part, Text))[:2000]


class Assignment(AgentCall, Unrepeatable):
    """Sets an agent working in a line of its own, where no gate could know of earlier effects."""

    target: str
    """Its name among the line's executions."""
    _agent: Agent[Any] | None = None

    def concerns(self, intent: IndexedIntent) -> bool:
        return intent.name == self.target

    def stray_tools(self) -> list[str]:
        return [self.target]

    async def is_harmless(self, context: CallContext, intent: IndexedIntent) -> bool:
        if not (intent.delegated and intent.record):
            return False
        tools = await context.tools_run_by(intent.record)
        if tools is None:
            # What it did is not known, but an agent with no `once` tool repeats none.
            return self.concerns(intent) and not may_have_effects(self._agent)
        return not tools

    async def may_proceed(self, context: CallContext, what: str) -> bool:
        """If a person decides that it may not, the record holds their decision."""
        proceeds = not take_recorded(context) and await self._passes_gate(context, what)
        if proceeds and self.is_cleanup and may_have_effects(self._agent, ("once", "idempotent")):
            context.before_effects("cleanup", self.as_cleanup())
        return proceeds

    async def _passes_gate(self, context: CallContext, what: str) -> bool:
        await self.search(context)
        if (earlier := self.earlier) is None:
            return await may_act(context)
        shown = self.shown(earlier)
        if earlier.delegated:
            message = (
                f"{what} before in this line, and may have acted. {self.explain_repeat(shown)}"
            )
        else:
            shown = replace(shown, differs=["tool"])
            message = f"{earlier.name} already ran in this line, and this agent may repeat it."
        decision = await context.ask(self.new_gate("repeat", message, earlier=shown))
        if decision.verdict == "deny":
            deny(context.record, decision)
        elif decision.verdict == "reuse" and earlier.record:
            context.record.value = earlier.record.value
        return decision.verdict == "approve"


class Spawn(Assignment):
    """Stale when what came before it changed, since the agent may have looked at the world."""

    _agent: Agent[Any]
    name = "spawn"
    effect = "fact"
    is_narrow = True

    def __init__(
        self, agent: Agent[Any], prompt: Prompt, name: str | None, model: str | Model | None
    ) -> None:
        self._agent, self._parts, self._model = agent, parts_of(prompt), model
        word = model if model is None or isinstance(model, str) else model.id
        shown = {"agent": agent.name, "name": name, "model": word, "prompt": _shown(self._parts)}
        super().__init__(shown, self._parts)
        self.target = f"spawn {agent.name}"

    def keep_model(self, id: str) -> None:
        """Let this engine's tasks of the agent `id` use the very object that it was given."""
        if self._model is not None and not isinstance(self._model, str):
            SERVICES.get().models.catalog.of_agents[id] = self._model

    def concerns_in_branch(self, intent: IndexedIntent) -> bool:
        """Its agent may have been renamed, or have worked inside the run before."""
        kind, _, name = intent.name.partition(" ")
        if intent.delegated:
            gone = kind == "spawn" and not any(x.name == name for x in DEFINITIONS.all("agent"))
            return gone or self.concerns(intent)
        has_it = any(not isinstance(x, Tool) or x.name == intent.name for x in self._agent.tools)
        by_agent = intent.record is None or intent.record.kind == "tool"
        return has_it and by_agent and self.site.execution.index.executions.is_unaccounted(intent)

    async def perform(self, context: CallContext) -> Any:
        if not await self.may_proceed(context, f"{self._agent.name} was spawned"):
            return context.record.value
        frame, id = self.frame, new_id()
        self.keep_model(id)  # A worker may start the task before the workflow has the receipt.
        own = self._agent.model
        assert self._agent.definition
        entry = RosterEntry(
            name=self.arguments["name"] or f"{self._agent.name[:100]}-{id[:6]}",
            agent_id=id,
            owner=context.run.owner,
            scope=context.scope,
            created_at=context.clock.now(),
            session_scoped=frame is not None,
            root_session=frame.root_session if frame else "",
            parent_session=frame.session if frame else "",
            parent_call=self.key,
            model=self.arguments["model"] or getattr(own, "id", own) or "",
        )
        member = Member(
            entry=entry,
            definition=self._agent.name,
            reference=DEFINITIONS.remember(self._agent.definition),
            tags=context.run.tags,
            override=bool(self.arguments["model"]),
            inherited=context.run.model,
            file=context.run.file,
            cwd=context.run.cwd,
            depth=frame.depth + 1 if frame else 0,
        )
        context.writes = member.deliver(await self.letter(context, self._parts), entry.created_at)
        if member.tags:
            context.writes += SessionRow(id, tags=member.tags).put()
        return msgspec.to_builtins(member.receipt())


class Enrol(AgentCall):
    """Apart from the spawn, so that a fault of the roster cannot fail it."""

    name = "record a name"
    shape = str

    def __init__(self, agent: str) -> None:
        super().__init__({"agent": agent})

    async def perform(self, context: CallContext) -> str:
        context.protected = True
        try:
            if member := await self.ask(context, lambda known: known.get(self.arguments["agent"])):
                members = Members(context.store, context.scope)
                await roster_of(context).record(member.entry, members.unname)
        except OncewardError as error:
            log.warning("The name of agent %s was not recorded: %s", self.arguments["agent"], error)
            return str(error)
        return ""

    def token(self, record: Record) -> int:
        return 0


class Send(Assignment):
    name = "send"

    def __init__(self, who: str, text: Prompt) -> None:
        self.who, self._parts = who, parts_of(text)
        self._is_own_spawn = who in SERVICES.get().spawned.values()
        super().__init__({"to": who, "text": _shown(self._parts)}, self._parts)

    def concerns_in_branch(self, intent: IndexedIntent) -> bool:
        """The message may have gone to another agent of the same definition before."""
        record, member = intent.record, self._member
        if self.concerns(intent) or not (intent.delegated and record):
            return self.concerns(intent)
        # If this run spawned the agent in place of that one, its spawn has had the gate.
        respawned = self._is_own_spawn and member.entry.created_at >= intent.at
        alike = record.name == self.name and record.value["definition"] == member.definition
        return (
            alike and not respawned and self.site.execution.index.executions.is_unaccounted(intent)
        )

    async def perform(self, context: CallContext) -> Any:
        member = self._member = await self.find(context, self.who)
        self.target, self._agent = f"send {member.id}", find_agent(member.reference)
        if not await self.may_proceed(context, f"{member.entry.name} was sent a message"):
            return context.record.value
        letter = await self.letter(context, self._parts)
        if context.index.executions.all:  # Its row may have changed while the call waited.
            member = await self.find(context, member.id)
        now = context.clock.now()
        context.writes = await self.ask(context, lambda known: known.send(member, letter, now))
        return msgspec.to_builtins(member.receipt())
