"""A task's turn at a session: read its head, hold it, and add what was said.

The head and the addition are journaled. The lock is not, since a replay needs none: it is taken
again before anything live depends on it.
"""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from onceward.agents.messages import size_of
from onceward.agents.sessions import histories, retries
from onceward.agents.sessions import rows as sessions
from onceward.agents.sessions.interrupting import Interrupter
from onceward.agents.sessions.queueing import Place, SessionMemory
from onceward.agents.sessions.rows import Addition, Head, Outcome, SessionRow
from onceward.agents.sessions.tickets import OnBusy, Ticket
from onceward.agents.sessions.unstored import ForkedSessions
from onceward.agents.transcripts import History, Transcripts
from onceward.agents.waiting import ChildRuns
from onceward.errors import OncewardError
from onceward.execution.context import Call, CallContext
from onceward.journal.entries import IndexedRecord, Record
from onceward.journal.writer import unless_conflict
from onceward.models.protocol import Part
from onceward.replay.calls import here
from onceward.replay.index import ReplayIndex
from onceward.stores.protocol import Write
from onceward.values.keys import digest, identifier, token


class SessionCache:
    """What one execution knows of sessions."""

    def __init__(self, index: ReplayIndex, memory: SessionMemory, child_runs: ChildRuns) -> None:
        self._index, self.memory, self.child_runs = index, memory, child_runs
        self.turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.under_way: dict[str, SessionLock] = {}
        self.interrupting = Counter[str]()
        """How many of the run's tasks wait to interrupt each session."""
        self.reached: dict[str, int] = {}
        """The last segment that it added to each, or replayed the adding of."""
        self.finished: dict[str, str] = {}
        """The final hash of each task that was given no session."""
        self.forked = ForkedSessions.carried(index.carried_sessions)
        self.forked_histories: dict[str, tuple[Head, History]] = {}
        """In a fork, what the last task in each session was shown."""
        self.transcripts: dict[str, Transcripts] = defaultdict(Transcripts)
        self.queued_before = index.queued_before

    @cached_property
    def replaced(self) -> set[int]:
        """The records of segments that a later run of the line set aside."""
        standing: dict[str, list[IndexedRecord]] = defaultdict(list)
        replaced = set()
        for record in self._index.records.values():
            if record.name == Add.name and record.kind == Add.kind and record.value:
                chain = standing[record.arguments["session"]]
                while chain and chain[-1].value["position"] > record.value.get("base", 0):
                    replaced.add(chain.pop().seq)
                chain.append(record)
        return replaced


class Steering(Struct, frozen=True, omit_defaults=True):
    """The prompts that join a task between two of its turns."""

    parts: list[Part] = []
    guests: list[int] = []
    """Which of the same run's tasks they come from. The rest come from other lines."""
    prompts: list[str] = []
    """The ids of those from other lines."""


class _Guest(NamedTuple):
    """A task of the same run that wants to steer this one."""

    prompt: Sequence[Part]
    outcome: asyncio.Future[Outcome | None]


def check_on_busy(on_busy: object, session: str | None) -> None:
    if on_busy == "queue":
        return
    if on_busy not in get_args(OnBusy):
        choices = "'queue', 'steer' or 'interrupt'"
        raise OncewardError("agent.invalid", f"on_busy is {choices}, not {on_busy!r:.80}.")
    if session is None:
        raise OncewardError("agent.invalid", "on_busy is for a task in a session. Give session=.")


def _claim(context: CallContext, row: SessionRow, prompt: Sequence[Part]) -> list[Write]:
    return row.claim(context.run.line, context.call.site.task, prompt)


def _prompt_id(session: str, prompt: Sequence[Part]) -> str:
    site, asked = here(), digest("steer", session, prompt)
    line, branch = site.execution.run.first_line, site.branch
    return identifier(line, branch.path, asked, branch.occurrence(asked))


class SessionLock:
    def __init__(
        self, id: str, cache: SessionCache, prompt: Sequence[Part], on_busy: OnBusy
    ) -> None:
        self.id, self.cache = sessions.check_id(id), cache
        self.on_busy, self.prompt = on_busy, prompt
        """What the task opens with. A reminder replaces a prompt that the session already has."""
        self.prompt_id = _prompt_id(self.id, prompt) if on_busy == "steer" else ""
        self.was_queued = self.prompt_id in cache.queued_before
        """Whether an earlier run of the line put its steering prompt in the queue."""
        self.joined: Outcome | None = None
        """How the task that its prompt joined has ended."""
        self.heard: list[str] = []
        """The ids of the other lines' prompts that have joined it."""
        self.head: Head | None = None
        self.interrupter = Interrupter(self.id)
        self._has_turn = self._held = False
        self._history: History | None = None
        self._guests: list[_Guest] = []
        self._heard: set[int] = set()

    @cached_property
    def place(self) -> Place:
        cache, first = self.cache, self.id not in self.cache.reached
        return Place(self.id, cache.memory, cache.child_runs, first, self.prompt_id)

    async def take(self) -> Outcome | None:
        """Wait for the session. If the prompt joins a task under way, give that task's outcome.

        Tasks of one run queue here, on the workflow's loop, and lines queue at the row.
        """
        cache, id, interrupts = self.cache, self.id, self.on_busy == "interrupt"
        while self.on_busy == "steer" and id in cache.under_way:
            cache.under_way[id]._guests.append(guest := _Guest(self.prompt, asyncio.Future()))
            if outcome := await guest.outcome:
                return outcome
        if interrupts and id in cache.under_way:
            cache.under_way[id].interrupter.request()
        cache.interrupting[id] += interrupts
        try:
            self._has_turn = await cache.turns[id].acquire()
        finally:
            cache.interrupting[id] -= interrupts
        cache.under_way[id] = self
        if cache.interrupting[id]:
            self.interrupter.request()
        opened = await self._open()
        if isinstance(opened, Outcome):
            self.joined = opened
        else:
            self.head = opened
        return self.joined

    async def leave(self, addition: Addition) -> None:
        if not self._has_turn:
            return
        self.interrupter.close()
        here().execution.held_bytes.pop(self.id, None)
        try:
            if head := await self._add(replace(addition, heard=self.heard)):
                self.cache.reached[self.id] = head.position
        finally:
            del self.cache.under_way[self.id]
            self.cache.turns[self.id].release()
            for number, guest in enumerate(self._guests):
                if not guest.outcome.done():
                    guest.outcome.set_result(addition.outcome if number in self._heard else None)

    async def _open(self) -> Head | Outcome:
        opened: Head | Outcome = await Open(self).run()
        return opened

    async def _add(self, addition: Addition) -> Head | None:
        head: Head | None = await Add(self, addition).run()
        return head

    async def hold(self, context: CallContext) -> None:
        while not self._held:
            row = await self.place.wait(context, self.prompt)
            if self.head and self.head.position and self.head.stream != row.stream:
                raise histories.gone()
            held = row.holder == context.run.line and row.task == context.call.site.task
            self._held = held or await unless_conflict(
                context.commit(*_claim(context, row, self.prompt))
            )

    async def history(self, context: CallContext) -> History:
        if self._history is None:
            known, head = self.cache.memory.histories, self.head or Head()
            self._history = await self.history_at(context, head)
            context.call.site.execution.held_bytes[self.id] = known.memory_of(context.scope, head)
        return self._history

    async def history_at(self, context: CallContext, head: Head) -> History:
        return await context.read(self.cache.memory.histories.get, head)

    async def base(self, context: CallContext, head: Head, reached: int) -> Head:
        """The session without the turns that an earlier run added and this run has not replayed."""
        run = context.run
        journal = run.line, run.restarts  # What was said before a restart is never replayed.
        while head.position > reached and (head.line, head.restarts) == journal:
            if head.run == run.id:
                break
            added = await context.read(histories.segment, head.stream, head.span)
            if not set(added.heard) <= set(self.heard):  # What another line said is never lost.
                break
            head = added.base
        return head

    def _unheard(self) -> list[int]:
        waiting = (n for n, guest in enumerate(self._guests) if not guest.outcome.done())
        return [number for number in waiting if number not in self._heard]

    async def _steering(self, context: CallContext) -> tuple[SessionRow, list[Ticket]]:
        row = await context.read(sessions.fetch, self.id)
        return row, await context.read(sessions.waiting_to, row, "steer", context.run.line)

    async def is_steered(self, context: CallContext) -> bool:
        """Whether any prompt waits to join the task."""
        return bool(self._unheard() or (await self._steering(context))[1])

    async def take_steering(self, context: CallContext) -> Steering:
        """The prompts that wait to join the task. They are taken if the call is recorded."""
        (row, tickets), guests = await self._steering(context), self._unheard()
        parts = [part for number in guests for part in self._guests[number].prompt]
        for ticket in tickets:
            stored = await context.read(histories.segment, row.stream, ticket.prompt)
            parts += stored.said.messages[0].parts
            ticket.joined = True
        context.writes = row.put() if tickets else []
        return Steering(parts, guests, [ticket.prompt_id for ticket in tickets])

    def hear(self, steering: Steering) -> None:
        self._heard.update(steering.guests)
        self.heard += steering.prompts


class SessionCall(Call):
    kind = "session"
    effect = "pure"

    def decode(self, record: Record) -> Head | Outcome | None:
        if record.value and "steered_task" in record.value:
            return msgspec.convert(record.value["steered_task"], Outcome)
        return None if record.value is None else msgspec.convert(record.value, Head)

    def token(self, record: Record) -> int:
        value = record.value or {}
        return token(value.get("steered_task", {}).get("text") or value.get("hash"))


class Open(SessionCall):
    name = "a session"

    def __init__(self, lock: SessionLock) -> None:
        self._lock, self._reached = lock, lock.cache.reached.get(lock.id, 0)
        self.arguments = {"session": lock.id}
        # What it gives may be the answer to a prompt that steers, so that prompt is in its key.
        steers = [lock.prompt] if lock.on_busy == "steer" else []
        finished = lock.cache.finished.get(lock.id)
        self.spec = digest(self.name, lock.id, self._reached, finished, *steers)

    async def perform(self, context: CallContext) -> Any:
        lock = self._lock
        # A prompt that may be in the session already must not join another task.
        on_busy = "queue" if lock.was_queued else lock.on_busy
        row = await lock.place.wait(context, lock.prompt, on_busy)
        if (ticket := row.ticket(context.run.line)) and ticket.ended:
            outcome = (await context.read(histories.segment, row.stream, ticket.ended)).outcome
            if outcome and outcome.failure:  # As a failed call, it is tried again by a resume.
                raise OncewardError(outcome.failure.code, outcome.failure.message)
            return {"steered_task": msgspec.to_builtins(outcome)}
        head = await lock.base(context, row.head, self._reached)
        if not head.position and (origin := sessions.origin(lock.id)):
            # Copied when it is first continued, and from then on independent of its run.
            said = await self._derive(context, *origin)
            size = size_of(said.messages)
            by = context.run if origin[0] == context.run.line else None
            context.writes.append(row.append(head, Addition(said, size), by))
            head = row.head
        opened = await self._at(context, row, head)
        if "steered_task" not in opened:
            context.writes += _claim(context, row, self._opening(opened))
        return opened

    def decode(self, record: Record) -> Head | Outcome | None:
        self._lock.prompt = self._opening(record.value or {})
        return super().decode(record)

    def _opening(self, opened: dict[str, Any]) -> Sequence[Part]:
        if "reminder" in opened:
            return msgspec.convert(opened["reminder"], list[Part])
        return self._lock.prompt

    async def _at(self, context: CallContext, row: SessionRow, head: Head) -> dict[str, Any]:
        """What to record once it is the task's turn. An earlier run's prompt may have joined."""
        lock, outcome = self._lock, None
        opened: dict[str, Any] = msgspec.to_builtins(head)
        if lock.was_queued:
            outcome = await context.read(retries.last_outcome, row, lock.prompt_id)
        if outcome is None:
            return opened
        is_redone = self.previous is not None and not self.previous.error
        if not (outcome.failure or is_redone):
            return {"steered_task": msgspec.to_builtins(outcome)}
        shown = (await lock.history_at(context, head)).messages
        return opened | {"reminder": msgspec.to_builtins(retries.reminder(lock.prompt, shown))}

    async def _derive(self, context: CallContext, line: str, task: str) -> History:
        known = self._lock.cache.transcripts[line]
        await context.commit()  # What this run reused may not be stored yet.
        if (said := await context.read(known.read, line, task)) is None:
            raise sessions.not_found(self._lock.id, context.scope)
        return said


class Add(SessionCall):
    name = "add to a session"

    def __init__(self, lock: SessionLock, addition: Addition) -> None:
        self._lock, self._addition = lock, addition
        self.arguments = {"session": lock.id}
        self.spec = digest(self.name, lock.id, lock.head or lock.joined, addition.key)

    def outdates(self, record: IndexedRecord) -> str:
        if self._lock.head is None and self._lock.place.was_taken:
            return "it waited for the session again"
        return "a later run replaced it" if record.seq in self._lock.cache.replaced else ""

    async def perform(self, context: CallContext) -> Any:
        lock, run, addition = self._lock, context.run, self._addition
        if lock.head is None:  # It steered another task, or was cut short while it waited.
            return await lock.place.leave(context)
        row = await lock.place.wait(context, ())
        context.protected = True
        base = await lock.base(context, row.head, lock.head.position)
        if base != lock.head:
            addition = await context.read(retries.without_repeats, addition, lock.head, base)
            addition = addition.after_others(base.size)
        await context.read(sessions.read_front, row, run.line, spare=2)
        context.writes = [row.append(base, addition, run), *row.leave(run.line)]
        return msgspec.to_builtins(row.head)
