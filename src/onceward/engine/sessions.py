"""`engine.sessions`: reading and deleting agents' conversations."""

from __future__ import annotations

from msgspec import Struct

from onceward.agents.mail import MAIL, unread
from onceward.agents.messages import show, turns_of
from onceward.agents.named.members import Members
from onceward.agents.sessions import histories
from onceward.agents.sessions import rows as sessions
from onceward.agents.sessions.rows import SESSION, SessionRow
from onceward.agents.transcripts import History, Transcripts
from onceward.engine.agents import Agents
from onceward.engine.children import Children
from onceward.engine.launcher import Launcher
from onceward.errors import OncewardError, clamp
from onceward.journal.writer import retry_conflicts
from onceward.models.protocol import Message
from onceward.records import Turn
from onceward.stores.protocol import Drop, Remove, Write


class Session(Struct, frozen=True):
    id: str
    messages: list[Message]
    """What the next task would be shown: after a compaction, they begin with its summary."""
    transcript: list[Turn]
    """All that was said: before a compaction too, and so far in the task under way."""
    waiting: list[str]
    """The prompts of the tasks that wait for it, in order."""
    run: str | None
    """The line that has the turn, or is next."""
    owner: str | None
    """For a named agent's session, whose agent it is."""


class Sessions:
    def __init__(self, launcher: Launcher, children: Children) -> None:
        self._children = children
        self._launcher, self._store, self._scope = launcher, launcher.store, launcher.scope

    async def get(self, id: str) -> Session:
        store, scope = self._store, self._scope
        row = await sessions.fetch(store, scope, sessions.check_id(id))
        in_journal = await self._only_in_journal(row)
        await row.read_queue(store, scope)
        await sessions.read_front(store, scope, row, "", spare=len(row.queue))
        messages, said, prompts = await histories.contents(store, scope, row)
        if in_journal is not None:
            messages, said = in_journal.messages, [*in_journal.messages]
        if row.task:
            known = Transcripts()
            known.feed(await store.load(scope, row.holder))
            said += known.under_way(row.task, row.prompt)
        waiting = ["\n".join(map(show, prompt.parts)) for prompt in prompts]
        owner = member.entry.owner if (member := await Members(store, scope).get(id)) else None
        turns, waiting = list(turns_of(said)), list(filter(None, waiting))
        return Session(id, messages, turns, waiting, row.first or None, owner)

    @retry_conflicts
    async def delete(self, id: str) -> None:
        """Remove a session with its mail, and release the agent whose session it is.

        The journals of its runs hold its replies too, until those runs are deleted.
        """
        store, scope = self._store, self._scope
        members = Members(store, scope)
        row = await sessions.fetch(store, scope, sessions.check_id(id))
        if member := await members.get(id):
            await Agents(self._launcher, self._children, member.entry.owner).release(id)
            row = await sessions.fetch(store, scope, id)
        elif not row.rev or row.deleted:
            await self._only_in_journal(row)  # It raises if there is no such session.
        if await sessions.is_held(store, scope, row):
            raise OncewardError(
                "session.busy",
                f"Run {clamp(row.holder)} has a task in this session. Cancel it first.",
            )
        writes: list[Write] = [Remove(MAIL, r.key) for r in await unread(store, scope, id, None)]
        await row.read_queue(store, scope)
        writes += row.clear_queue()
        writes += [Drop(row.stream)] if row.stream else []
        if sessions.origin(id):
            emptied = SessionRow(id, deleted=True, tags=row.tags)
            emptied.rev = row.rev
            writes += emptied.put()
        else:
            writes.append(Remove(SESSION, id, row.rev))
        await self._launcher.runtime.commit(scope, *writes)
        await self._launcher.runtime.tidy()

    async def _only_in_journal(self, row: SessionRow) -> History | None:
        """What a task said, if this is its own session and no other task has continued it."""
        store, scope = self._store, self._scope
        if not row.deleted and (row.rev or await Members(store, scope).get(row.id)):
            return None
        origin = None if row.deleted else sessions.origin(row.id)
        if origin and (said := await Transcripts().read(store, scope, *origin)) is not None:
            return said
        raise sessions.not_found(row.id, scope)
