"""`engine.agents`: reading, messaging and stopping named agents from outside a run."""

from __future__ import annotations

import asyncio
import builtins
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec.structs import replace

from onceward.agents.definition import Prompt, find_agent, parts_of
from onceward.agents.mail import MAIL, Letter, unread
from onceward.agents.named.members import (
    AGENT,
    PROGRAM,
    AgentInfo,
    Member,
    Members,
    Receipt,
)
from onceward.agents.roster import Caller, Roster
from onceward.clock import growing_pauses
from onceward.definitions.registry import DEFINITIONS
from onceward.engine import cancelling
from onceward.engine.children import Children
from onceward.engine.feeds import is_settled
from onceward.engine.launcher import Launcher
from onceward.engine.origins import Origin, origin_of
from onceward.engine.slots import slot_on
from onceward.errors import OncewardError, clamp
from onceward.journal.runs import RunRow, newest_run
from onceward.journal.writer import unless_conflict
from onceward.records import ENDED, Failure
from onceward.stores.protocol import Remove, Write
from onceward.values.codecs import plain

FIRST_PAUSE, LONGEST_PAUSE = 0.005, 0.25


class Agents:
    """The named agents that the engine's owner may reach. Each is given by its name or its id.

    `session` also reaches the agents that were spawned under that session, whoever owns them.
    """

    def __init__(self, launcher: Launcher, children: Children, owner: str) -> None:
        runtime = self._runtime = launcher.runtime
        self._launcher, self._scope, self._owner = launcher, launcher.scope, owner
        self._members = Members(runtime.store, launcher.scope)
        self._roster = Roster(runtime.store, launcher.scope, runtime.clock.now, runtime.retention)
        self._children = children

    async def list(
        self, *, everyone: bool = False, limit: int | None = None, raw: bool = False
    ) -> builtins.list[AgentInfo]:
        """The owner's agents, or with `everyone` the whole scope's, newest first."""
        entries = await self._roster.entries(None if everyone else self._owner, limit)
        members = [await self._members.get(entry.agent_id) for entry in entries]
        return [await self._info(member, raw=raw) for member in members if member]

    async def poll(self, agent: Any, *, session: str = "", raw: bool = False) -> AgentInfo:
        return await self._info(await self._find(agent, session), raw=raw)

    async def origin(self, agent: Any) -> Origin:
        """Where to find its code, and whether this process or a worker has that."""
        return await self._origin(await self._find(agent, ""))

    async def _origin(self, member: Member) -> Origin:
        task = RunRow(
            id=member.line,
            line=member.line,
            workflow=PROGRAM + member.definition,
            status="queued",
            created_at=0.0,
            file=member.file,
            cwd=member.cwd,
            definition=member.reference,
        )
        return await origin_of(self._runtime, self._scope, task)

    async def send(
        self, agent: Any, text: Prompt, *, wait: bool = False, session: str = "", raw: bool = False
    ) -> AgentInfo:
        """Store a message, for any worker to deliver.

        With `wait`, return when the task that answers it ends or parks, and execute that task here
        if this process has the agent's definition. With `raw`, the output stays JSON data.
        """
        letter, now = Letter(parts_of(text)), self._runtime.clock.now

        async def deliver(member: Member) -> Sequence[Write]:
            if wait:
                await self._check_answerable(member)
            return await self._members.send(member, letter, now())

        member = await self._change(agent, session, deliver)
        line = await self._answer(member.receipt()) if wait else ""
        return await self._info(await self._members.get(member.id) or member, line, raw)

    async def _check_answerable(self, member: Member) -> None:
        """Refuse to wait if this process has only a namesake of the agent, and no worker has it."""
        wanted = member.reference
        namesake = any(x.name == wanted.name for x in DEFINITIONS.all("agent"))
        if namesake and not find_agent(wanted) and not (await self._origin(member)).has_worker:
            raise DEFINITIONS.why_missing("agent", wanted)

    async def stop(self, agent: Any, *, session: str = "") -> AgentInfo:
        """Cancel its task. It keeps its name, its history and its unread mail."""
        return await self._stop(agent, session, False)

    async def _stop(self, agent: Any, session: str, releasing: bool) -> AgentInfo:
        failure = Failure("run.cancelled", f"Stopped by {clamp(self._owner)}.")

        def halt(member: Member) -> Awaitable[Sequence[Write]]:
            member.released |= releasing
            return self._members.stop(member, failure)

        member = await self._change(agent, session, halt)
        if member.busy:
            await cancelling.cancel_and_wait(self._launcher, member.line, self._owner)
        return await self._info(await self._members.get(member.id) or member, member.line)

    async def release(self, agent: Any, *, session: str = "") -> AgentInfo:
        """Stop it, and remove it with its name and its mail. Its session stays until deleted."""
        while True:
            agent = info = await self._stop(agent, session, True)  # A retry finds it by its id.
            member = await self._find(info.id, session)
            if member.busy and info.status not in (*ENDED, None):
                raise OncewardError(
                    "agent.busy", f"Agent {info.id} has not stopped yet. Try again shortly."
                )
            if not member.busy or info.status is None:
                removal = self._runtime.commit(self._scope, *await self._removal(member))
                if await unless_conflict(removal):
                    return info

    async def _removal(self, member: Member) -> builtins.list[Write]:
        mail = await unread(self._runtime.store, self._scope, member.id, None)
        return [
            Remove(AGENT, member.id, member.rev),
            *await self._roster.removal(member.entry),
            *(Remove(MAIL, row.key) for row in mail),
        ]

    async def settle(self) -> builtins.list[AgentInfo]:
        """Wait for the agents that this engine's runs set working, and give those that parked.

        One that another process has taken is left to it.
        """
        while tasks := [t for key, t in self._children.following.items() if key[0] == self._scope]:
            await asyncio.wait(tasks)
        parked = []
        for line in [line for scope, line in self._children.left if scope == self._scope]:
            run = await newest_run(self._runtime.store, self._scope, line)
            waits = run and run.status in ("parked", "diverged")
            if member := run and waits and await self._members.of_run(run):
                parked.append(await self._info(member))
        return parked

    def detach(self) -> None:
        """When the engine closes, queue spawned agents for a worker and do not wait for them."""
        self._children.detached = True

    async def _find(self, agent: Any, session: str) -> Member:
        caller = Caller(self._scope, self._owner, session)
        return await self._members.find(self._roster, caller, getattr(agent, "id", agent))

    async def _change(
        self, agent: Any, session: str, change: Callable[[Member], Awaitable[Sequence[Write]]]
    ) -> Member:
        tried = None
        while True:
            # A write that seemed to fail may have landed and moved the name, so look up the id.
            stored = tried and await self._members.get(tried.id)
            if tried and stored and tried.marks[0] in stored.marks:
                return tried
            member = tried = await self._find(agent, session)
            writes = await change(member)
            if not writes or await unless_conflict(self._runtime.commit(self._scope, *writes)):
                return member

    async def _answer(self, receipt: Receipt) -> str:
        store, pauses, tried = self._runtime.store, growing_pauses(FIRST_PAUSE, LONGEST_PAUSE), ""
        while True:
            line = await self._members.answering(receipt)
            lease, run = (
                await self._launcher.lease(line),
                await newest_run(store, self._scope, line),
            )
            if run and not is_settled(run, lease):
                self._children.attend(self._scope, line, slot_on(self._runtime))
                pause = next(pauses)
                if line == tried:
                    await asyncio.sleep(pause)
                else:  # If it is executed here, its end is known with no polling.
                    executing = self._children.following[self._scope, line, slot_on(self._runtime)]
                    await asyncio.wait([executing], timeout=LONGEST_PAUSE)
                tried = line
            elif line == await self._members.answering(receipt):
                return line

    async def _info(self, member: Member, line: str = "", raw: bool = False) -> AgentInfo:
        info = await self._members.info(member, line)
        typed = not raw and info.status == "completed"
        if typed and (agent := find_agent(member.reference)):
            with contextlib.suppress(ValueError, OncewardError):
                return replace(info, output=agent.codec.decode(info.output))
        return replace(info, output=plain(info.output))
