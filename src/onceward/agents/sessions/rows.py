"""Sessions in the store: a row with the head and the lock, a queue, and a stream of segments.

A segment is one task's messages, and names the head that it follows. The stream only grows: a
resume that redoes a task adds a segment beside the old one, and the head moves to it. The prompt
of a task that has to wait is a segment too, and so is the outcome of a task that others steered.
No head ever names those.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from typing import get_args

from msgspec import Struct, field
from msgspec.structs import replace

from onceward.agents.messages import Size, show
from onceward.agents.sessions.tickets import OnBusy, Span, Stage, StoredTickets, Ticket
from onceward.agents.transcripts import History
from onceward.errors import OncewardError, clamp
from onceward.journal.entries import split
from onceward.journal.rows import RowData, check_key, pack, unpack
from onceward.journal.runs import RunRow, newest_run
from onceward.jsontext import dumps
from onceward.models.protocol import Citation, Message, Part
from onceward.records import ENDED, Failure, Usage
from onceward.stores.protocol import Append, Put, Row, Store, Wake, Write
from onceward.tags import check_carries
from onceward.values.keys import digest, new_id

SESSION = "session"
CANCELLED = Failure("session.interrupted", "The task that it joined was cancelled.")
MAX_SHOWN_PROMPT = 16_000


class Head(Struct, frozen=True, omit_defaults=True):
    """A session as it stood after one segment."""

    stream: str = ""
    position: int = 0
    first: int = 0
    """The segment's first entry, since a large one takes several."""
    start: int = 0
    """The first entry that is still needed: a compaction stands for everything before it."""
    base: int = 0
    hash: str = ""
    size: Size = Size()
    clipped: bool = False
    line: str = ""
    run: str = ""
    restarts: int = 0
    refusals: int = 0
    """How many tasks in a row, up to this one, ended on a message that the provider refused."""

    @property
    def span(self) -> Span:
        return Span(self.first, self.position)


class Outcome(Struct, frozen=True, omit_defaults=True):
    """How a task ended, for the tasks that steered it."""

    task: str
    text: str = ""
    usage: Usage = Usage()
    error: Failure | None = None
    citations: tuple[Citation, ...] = ()
    cancelled: bool = False
    """Its error has the same code as an interrupt's."""

    @property
    def failure(self) -> Failure | None:
        """The error, if a resume retries it. An interrupt is a result, and is not retried."""
        is_interrupt = self.error and self.error.code == CANCELLED.code and not self.cancelled
        return None if is_interrupt else self.error


class Segment(Struct, omit_defaults=True):
    base: Head = Head()
    said: History = field(default_factory=History)
    """What later tasks are shown."""
    whole: list[Message] = []
    """All that was said, if that is more."""
    outcome: Outcome | None = None
    heard: list[str] = []
    """The ids of the other lines' prompts in it. If it has any, the next segment is its outcome."""


class Addition(Struct, frozen=True):
    """What a task leaves in its session."""

    said: History
    size: Size
    """Of the session with it."""
    key: Sequence[Message] = ()
    """Its messages without what was noted as it stopped, which a replay may not know."""
    whole: list[Message] = []
    compacted: bool = False
    """Whether it starts with a summary, and so needs nothing before it."""
    refused: bool = False
    outcome: Outcome | None = None
    heard: list[str] = []
    """The ids of the other lines' prompts that joined it."""

    def after_others(self, size: Size) -> Addition:
        """The same, after turns of `size` that its task never saw."""
        return replace(self, size=self.size + size, compacted=False)

    def head_after(self, base: Head) -> Head:
        """The session's new head, apart from where it is stored."""
        refusals = base.refusals + 1 if self.refused else 0
        return Head(
            hash=digest(base.hash, self.said.messages, *[refusals] * self.refused),
            size=self.size,
            clipped=bool(self.said.wholes) or (base.clipped and not self.compacted),
            refusals=refusals,
        )


class SessionRow(RowData):
    id: str
    stream: str = ""
    head: Head = Head()
    last: int = 0
    holder: str = ""
    """The line that is writing to it."""
    task: str = ""
    prompt: str = ""
    """The holder's task, and the start of its prompt, which its journal has only after a reply."""
    queue: list[Ticket] = []
    """The tickets that have been read, in order. Only a row of format 1 stores them here."""
    stages: list[Stage] = []
    """The stages that may have tickets. A session that nobody waits for needs no further read."""
    deleted: bool = False
    """Set for a task's own session, which could otherwise be read from the journal again."""
    tags: dict[str, str] = {}
    """Those of the first tagged run that used it. A run must carry them all to use it."""

    @property
    def first(self) -> str:
        """The line that holds it, or else the one whose turn is next."""
        return self.holder or next((ticket.line for ticket in self.queue if not ticket.ended), "")

    def ticket(self, line: str) -> Ticket | None:
        return next((ticket for ticket in self.queue if ticket.line == line), None)

    @cached_property
    def _stored(self) -> StoredTickets:
        return StoredTickets()

    def enqueue(self, tickets: list[Ticket]) -> None:
        self.queue = sorted([*self.queue, *tickets], key=lambda ticket: ticket.place)

    async def read_ticket(self, store: Store, scope: str, line: str) -> None:
        if self.stages and line not in ("", self.holder):
            self.enqueue(await self._stored.of_line(store, scope, self.stream, line))

    async def read_queue(
        self, store: Store, scope: str, *stages: Stage, limit: int | None = None
    ) -> None:
        """Read the next `limit` tickets in each of `stages`. By default, read the whole queue."""
        for stage in self.stages:
            if not stages or stage in stages:
                self.enqueue(await self._stored.next_in(store, scope, self.stream, stage, limit))

    def put(self) -> list[Write]:
        """The writes that store the row, and what has changed in the queue."""
        if self.queue:
            self._open_stream()
        stages = {*self.stages} - self._stored.empty | {ticket.stage for ticket in self.queue}
        data = pack(replace(self, queue=[], stages=sorted(stages)))
        row = Row(SESSION, self.id, data, self.rev, state=self.first)
        return [Put(row), *self._stored.changes_to(self.stream, self.queue)]

    def clear_queue(self) -> list[Write]:
        """The writes that remove the tickets that have been read, and wake their lines."""
        wakes = [Wake(ticket.line) for ticket in self.queue]
        return [*self._stored.changes_to(self.stream, []), *wakes]

    def forget_answer(self, line: str) -> list[Write]:
        """The write that removes the line's ticket, if it is one that has been answered.

        Nobody waits for such a line, so all that steered one task can leave at once.
        """
        ticket = self.ticket(line)
        return [self._stored.removal_of(line)] if ticket and ticket.ended else []

    def claim(self, line: str, task: str, prompt: Sequence[Part]) -> list[Write]:
        self.queue = [ticket for ticket in self.queue if ticket.line != line]
        self.holder, self.task = line, task
        self.prompt = "\n".join(map(show, prompt))[:MAX_SHOWN_PROMPT]
        return self.put()

    def drop(self, line: str) -> None:
        """Forget a line. Prompts that joined a task which never ended wait for a turn again."""
        self.queue = [ticket for ticket in self.queue if ticket.line != line]
        if self.holder == line:
            self.holder = self.task = self.prompt = ""
            for ticket in self.queue:
                ticket.joined = False

    def leave(self, line: str) -> list[Write]:
        """Drop a line, and wake those that can now go on."""
        answered = [x.line for x in self.queue if x.joined and x.ended and self.holder == line]
        was_first = self.first in ("", line) or not self.holder
        self.drop(line)
        # The second is woken in case the first is ending at this very moment.
        waiting = [ticket.line for ticket in self.queue if not ticket.ended][: 2 * was_first]
        return [*self.put(), *map(Wake, answered + waiting)]

    def _open_stream(self) -> None:
        self.stream = self.stream or f"session.{new_id()}"

    def store(self, segment: Segment) -> tuple[Append, Span]:
        self._open_stream()
        entries = split(self.last + 1, "session", "value", dumps(segment))
        self.last = entries[-1].seq
        return Append(self.stream, entries), Span(entries[0].seq, self.last)

    def append(self, base: Head, addition: Addition, by: RunRow | None) -> Append:
        """Move the head to a new segment after `base`."""
        heard = addition.heard
        # An edit may have taken a prompt out of the task. That one waits for a turn again.
        joined = [ticket for ticket in self.queue if ticket.joined and ticket.prompt_id in heard]
        write, span = self.store(Segment(base, addition.said, addition.whole, heard=heard))
        if heard:
            # Each of them reads the outcome, so it is kept apart from all their prompts.
            answer, ended = self.store(Segment(outcome=addition.outcome))
            write = Append(self.stream, [*write.entries, *answer.entries])
            for ticket in joined:
                ticket.ended = ended
        self.head = replace(
            addition.head_after(base),
            stream=self.stream,
            position=span.last,
            first=span.first,
            start=span.first if addition.compacted or not base.position else base.start,
            base=base.position,
            line=by.line if by else "",
            run=by.id if by else "",
            restarts=by.restarts if by else 0,
        )
        return write


def check_id(id: object) -> str:
    return check_key("session", id)


def origin(id: str) -> tuple[str, str] | None:
    """The line and the task, for the id of a task that was given no session."""
    found = re.fullmatch(r"([0-9a-f]{20})\.([0-9a-f]{20})", id)
    return (found[1], found[2]) if found else None


def not_found(id: str, scope: str) -> OncewardError:
    return OncewardError(
        "session.not_found",
        f"There is no session '{clamp(id)}' in scope '{clamp(scope)}'. It may have been deleted, "
        "or have gone with its run, or at a restart, before any other task continued it.",
    )


def streams_of(row: Row) -> list[str]:
    return [stream] if (stream := unpack(row, SessionRow).stream) else []


async def fetch(store: Store, scope: str, id: str) -> SessionRow:
    row = await store.get(scope, SESSION, id)
    return unpack(row, SessionRow) if row else SessionRow(id)


async def admit(store: Store, scope: str, session: SessionRow, run: RunRow) -> None:
    """Raise unless `run` may use the session. One with no tags takes the run's, to be stored."""
    if run.agent_task and run.agent_task.agent == session.id:
        session.tags = session.tags or run.tags  # The session may outlive its agent.
        return
    if not session.tags:
        # A task's own session has no row until it is continued.
        maker = await newest_run(store, scope, task[0]) if (task := origin(session.id)) else None
        session.tags = maker.tags if maker and maker.tags else run.tags
    check_carries(run.tags, session.tags, f"The session '{clamp(session.id)}'")


async def is_held(store: Store, scope: str, session: SessionRow) -> bool:
    return bool(session.holder) and await _is_alive(store, scope, session.holder)


async def _is_alive(store: Store, scope: str, line: str) -> bool:
    """A line whose run has ended or is gone holds nothing, and waits for nothing."""
    run = await newest_run(store, scope, line)
    return run is not None and run.status not in ENDED


async def read_front(
    store: Store, scope: str, session: SessionRow, own: str, spare: int = 0
) -> None:
    """Read as much of the queue as the line `own` needs, and drop the lines there that have ended.

    That is its own ticket, the line that has the turn or is next, and `spare` more that wait.
    """
    await session.read_ticket(store, scope, own)
    alive, holder = {own}, session.holder
    has_ended = holder not in ("", own) and not await _is_alive(store, scope, holder)
    if has_ended or holder == own:
        await session.read_queue(store, scope, "joined")
    if has_ended:
        session.drop(holder)
    wanted = spare if session.holder else spare + 1
    while wanted:
        await session.read_queue(store, scope, *get_args(OnBusy), limit=wanted)
        front = [x.line for x in session.queue if x.stage in get_args(OnBusy)][:wanted]
        alive.update([x for x in front if x not in alive and await _is_alive(store, scope, x)])
        if alive.issuperset(front):
            break
        for line in set(front) - alive:
            session.drop(line)
    await session.read_queue(store, scope, "answered", limit=1)
    # A line that ended before it could read its answer would otherwise stay for ever.
    answered = next((ticket.line for ticket in session.queue if ticket.ended), own)
    if answered != own and not await _is_alive(store, scope, answered):
        session.drop(answered)


async def waiting_to(
    store: Store, scope: str, session: SessionRow, action: OnBusy, own: str
) -> list[Ticket]:
    """The tickets of the live lines that want to steer `own`, or to interrupt it."""
    if session.holder != own:
        return []
    await session.read_queue(store, scope, action)
    tickets = (x for x in session.queue if x.stage == action)
    return [x for x in tickets if await _is_alive(store, scope, x.line)]
