"""A run's events, costs and transcripts, derived from its line's journal."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from onceward.agents.messages import readable, turns_of
from onceward.errors import OncewardError, clamp
from onceward.execution.events import record_event
from onceward.journal.attempts import Attempts
from onceward.journal.entries import Note, Record, Sent, read
from onceward.journal.runs import RunRow
from onceward.models.protocol import Message, ProviderBlock, Reasoning, Reply, Text, ToolCall
from onceward.records import Cost, Event, Report, Turn, Usage
from onceward.records.usage import total_of
from onceward.stores.protocol import Entry

Position = tuple[int, int]
_FREE = Cost()


def position(cursor: str) -> Position:
    """A cursor is an entry's position, and for reused records an index within the entry."""
    found = re.fullmatch(r"(\d{1,15})(?:\.(\d{1,15}))?", cursor or "0")
    if not found:
        raise OncewardError("events.bad_cursor", f"'{clamp(cursor)}' is not an event's cursor.")
    return int(found[1]), int(found[2] or 0)


class EventLog:
    """Turns a line's entries, fed in order from the first, into one run's events.

    A `brief` one drops arguments and results, so its size does not depend on theirs.
    """

    def __init__(self, run: RunRow, brief: bool = False) -> None:
        self._run, self._brief = run, brief
        self._earlier: dict[int, Record] = {}
        self._time = run.created_at
        self._tasks: set[str] = set()
        self._last_reply: dict[str, Event] = {}
        self._passed_up: set[tuple[str, str]] = set()
        self._attempts = Attempts()
        self._costs, self._costed = Costs(), 0
        self.events: list[Event] = []
        self.sources: dict[str, int] = {}
        """By cursor, the position of the record that a "reused" event stands for."""
        self.last = 0
        self.is_complete = False
        """Whether a later run has begun, after which no entry concerns this one."""

    @property
    def size(self) -> int:
        return len(self.events) + len(self._earlier)

    def feed(self, entries: Sequence[Entry]) -> None:
        run, events = self._run, self.events
        for entry, kind, item in read(entries):
            self.last, mine = entry.seq, entry.part == run.id
            self.is_complete |= kind == "begin" and item.created_at > run.created_at
            if self.is_complete:
                break
            if kind == "sent":
                self._attempts.add(entry.part, item)
                if mine and item.ended == "paid":
                    self._costs = self._costs.plus("paid", [item])
            elif kind == "result":
                self._attempts.answer(entry.part, item.key)
                if self._brief:
                    item.arguments = item.edited = item.value = None
                if mine:
                    self._time = item.at
                    event = record_event("result", run.id, item, item.at, str(entry.seq))
                    events.append(self._under_its_task(event))
                else:
                    self._earlier[entry.seq] = item
            elif kind == "reused" and mine:
                for index, seq in enumerate(item.records, 1):
                    if record := self._earlier.get(seq):
                        self.sources[cursor := f"{entry.seq}.{index}"] = seq
                        event = record_event("reused", run.id, record, self._time, cursor)
                        events.append(self._under_its_task(event))
            elif kind == "note" and mine and item.type == "failed":
                events += self._failure(item, str(entry.seq))
            elif kind == "note" and mine:
                note = Event(type=item.type, run_id=run.id, at=item.at, text=item.text)
                events.append(replace(note, phase=item.phase, cursor=str(entry.seq)))

    def _failure(self, note: Note, cursor: str) -> list[Event]:
        """An error that passes up through several branches is shown at the innermost."""
        is_repeat = (note.branch, note.text) in self._passed_up
        if note.branch:
            self._passed_up.add((note.branch.rpartition("/")[0], note.text))
        if is_repeat:
            return []
        event = Event(type="failed", run_id=self._run.id, at=note.at, phase=note.phase)
        if note.cut_short:
            event = record_event("failed", self._run.id, note.cut_short, note.at)
            event = replace(event, phase=note.phase)
        elif reply := self._last_reply.get(note.branch):
            event = replace(event, task=reply.task, label=reply.label, phase=reply.phase)
        return [replace(event, cursor=cursor, branch=note.branch, item=note.item, error=note.text)]

    def _under_its_task(self, event: Event) -> Event:
        if event.kind == "model":
            self._tasks.add(event.task)
            self._last_reply[event.branch] = event
        elif event.task and event.task not in self._tasks and event.branch in self._last_reply:
            # After a prompt is edited, a reused tool record still names the old task.
            # Show it under the task that last replied in its branch.
            reply = self._last_reply[event.branch]
            if event.type == "reused":
                return replace(event, task=reply.task, label=reply.label)
        return event

    def index_past(self, start: Position) -> int:
        return bisect_right(self.events, start, key=lambda event: position(event.cursor))

    def in_flight(self) -> list[Event]:
        """The run's requests with no reply yet, which are lost unless it is executing."""
        return [_started(self._run, sent) for sent in self._attempts.in_flight(self._run.id)]

    def report(self, executing: bool, start: Position = (0, 0)) -> Report:
        """The events past `start`, and the whole run's costs."""
        run, fresh = self._run, self.events[self._costed :]
        self._costs = self._costs.plus("paid", [e for e in fresh if e.type == "result"])
        self._costs = self._costs.plus("reused", [e for e in fresh if e.type == "reused"])
        self._costed = len(self.events)
        costs = self._costs.plus("lost", self._attempts.lost(run.id if executing else None))
        return Report(
            run_id=run.id,
            events=self.events[self.index_past(start) :] + (self.in_flight() if executing else []),
            total=costs.total,
            by_agent=costs.by_agent,
            by_phase=costs.by_phase,
            by_model=costs.by_model,
            cursor=self.events[-1].cursor if self.events else "",
        )


def _started(run: RunRow, sent: Sent) -> Event:
    record = Record(sent.key, sent.name, sent.at, "model", task=sent.task, label=sent.label)
    return replace(record_event("started", run.id, record, sent.at), phase=sent.phase)


class Costs(msgspec.Struct, frozen=True):
    total: Cost = Cost()
    by_agent: dict[str, Cost] = {}
    by_phase: dict[str, Cost] = {}
    by_model: dict[str, Cost] = {}

    def plus(self, column: str, calls: Sequence[Event | Sent]) -> Costs:
        """These costs, with what `calls` spent added to one field of each `Cost`."""

        def add(cost: Cost, usages: list[Usage]) -> Cost:
            return replace(cost, **{column: total_of([getattr(cost, column), *usages])})

        def grouped(costs: dict[str, Cost], field: str) -> dict[str, Cost]:
            groups = defaultdict[str, list[Usage]](list)
            for call in calls:
                if call.usage:
                    groups[getattr(call, field)].append(call.usage)
            return costs | {name: add(costs.get(name, _FREE), us) for name, us in groups.items()}

        return Costs(
            add(self.total, [call.usage for call in calls if call.usage]),
            grouped(self.by_agent, "label"),
            grouped(self.by_phase, "phase"),
            grouped(self.by_model, "name"),
        )


def events_of(task: str, events: Sequence[Event]) -> list[Event]:
    """`task` is a task's id, the start of one, or a label that only one task has."""
    tasks = {e.task for e in events if e.label == task and e.task and task} or {
        e.task for e in events if task and e.task.startswith(task)
    }
    if len(tasks) != 1:
        raise OncewardError(
            "task.ambiguous" if tasks else "task.not_found",
            f"{len(tasks) or 'No'} tasks of this run match '{clamp(task)}'. Give a task's id.",
        )
    return [event for event in events if event.task in tasks]


def transcript(events: Sequence[Event]) -> list[Turn]:
    return [turn for event in events for turn in _turns(event)]


def _turns(event: Event) -> list[Turn]:
    reused = event.type == "reused"
    if event.kind == "steer" and event.value:
        return [*turns_of([msgspec.convert({"role": "user", "parts": []} | event.value, Message)])]
    if event.type == "failed" and event.kind != "model":
        return [Turn(role="result", text=event.error, name=event.name or "the item", is_error=True)]
    if event.type == "started" or event.kind not in ("model", "tool"):
        return []
    outcome = Turn(
        role="result" if event.kind == "tool" else "assistant",
        text=event.error or readable(event.value)[0],
        name=event.name,
        is_error=bool(event.error),
        reused=reused,
    )
    if event.kind == "tool":
        return [outcome]
    asked = event.arguments or {}
    turns = [Turn(role="system", text=asked["instructions"])] if "instructions" in asked else []
    turns += [Turn(role="user", text=asked["prompt"])] if "prompt" in asked else []
    if event.error:
        return [*turns, outcome]
    for part in msgspec.convert(event.value, Reply).parts:
        if isinstance(part, ToolCall):
            turns.append(Turn(role="call", text=part.arguments, name=part.name, reused=reused))
        elif isinstance(part, Text):
            turns.append(replace(outcome, text=part.text))
        elif isinstance(part, ProviderBlock) and part.text:
            turns.append(replace(outcome, role="call", text=part.text))
        elif isinstance(part, Reasoning) and part.text:
            turns.append(replace(outcome, role="reasoning", text=part.text))
    return [*turns[:-1], *(replace(turn, usage=event.usage) for turn in turns[-1:])]
