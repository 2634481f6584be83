"""A run's story, derived from its line's journal: events, costs and transcripts."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import replace

from onceward.errors import OncewardError, clamp
from onceward.journal.entries import Record, Sent, read
from onceward.journal.events import record_event
from onceward.journal.runs import RunRow
from onceward.jsontext import dumps
from onceward.models.protocol import Reasoning, Reply, Text, ToolCall
from onceward.records import Cost, Event, Report, Turn
from onceward.stores.protocol import Entry

Position = tuple[int, int]


def position(cursor: str) -> Position:
    """A cursor is an entry's position, and for reused records an index within the entry."""
    found = re.fullmatch(r"(\d{1,15})(?:\.(\d{1,15}))?", cursor or "0")
    if not found:
        raise OncewardError("events.bad_cursor", f"'{clamp(cursor)}' is not an event's cursor.")
    return int(found[1]), int(found[2] or 0)


class Story:
    """Turns a line's entries, fed in order from the first, into one run's events."""

    def __init__(self, run: RunRow) -> None:
        self._run = run
        self._earlier: dict[int, Record] = {}
        self._time = run.created_at
        self._tasks: set[str] = set()
        self._speaker: dict[str, Event] = {}
        self._past = False
        self.last = 0
        self.unanswered: dict[tuple[str, str], Sent] = {}
        self.lost: list[Sent] = []

    def tell(self, entries: Sequence[Entry]) -> list[Event]:
        events: list[Event] = []
        run = self._run
        for entry, kind, item in read(entries):
            self.last, mine = entry.seq, entry.part == run.id
            self._past |= kind == "begin" and item.created_at > run.created_at
            if self._past:
                continue
            if kind == "sent" and not item.usage.requests:  # it takes back the one before
                self.unanswered.pop((entry.part, item.key), None)
            elif kind == "sent":
                if earlier := self.unanswered.get((entry.part, item.key)):
                    self.lost.append(earlier)
                self.unanswered[entry.part, item.key] = item
            elif kind == "result":
                self.unanswered.pop((entry.part, item.key), None)
                if mine:
                    self._time = item.at
                    events.append(
                        self._placed(record_event("result", run.id, item, item.at), entry)
                    )
                else:
                    self._earlier[entry.seq] = item
            elif kind == "reused" and mine:
                for index, seq in enumerate(item.records, 1):
                    if record := self._earlier.get(seq):
                        event = record_event("reused", run.id, record, self._time)
                        events.append(self._placed(event, entry, f".{index}"))
            elif kind == "note" and mine:
                note = Event(type=item.type, run_id=run.id, at=item.at, text=item.text)
                events.append(replace(note, phase=item.phase, cursor=str(entry.seq)))
        return events

    def _placed(self, event: Event, entry: Entry, index: str = "") -> Event:
        cursor = f"{entry.seq}{index}"
        if event.kind == "model":
            self._tasks.add(event.task)
            self._speaker[event.branch] = event
        elif event.task and event.task not in self._tasks and event.branch in self._speaker:
            # A tool's record that outlived an edit of the prompt names the task that it had then.
            speaker = self._speaker[event.branch]
            if event.type == "reused":
                return replace(event, cursor=cursor, task=speaker.task, label=speaker.label)
        return replace(event, cursor=cursor)


def report(run: RunRow, entries: Sequence[Entry], executing: bool) -> Report:
    story = Story(run)
    events, lost = story.tell(entries), story.lost
    for (part, _), sent in story.unanswered.items():
        if executing and part == run.id:
            events.append(_in_flight(run, sent))
        else:
            lost.append(sent)
    spends: list[tuple[Event | Sent, str]] = [(sent, "lost") for sent in lost]
    spends += [(e, "paid" if e.type == "result" else "reused") for e in events if e.usage]
    return Report(
        run_id=run.id,
        events=events,
        total=_costs(spends, "").get("", Cost()),
        by_agent=_costs(spends, "label"),
        by_phase=_costs(spends, "phase"),
        by_model=_costs(spends, "name"),
        cursor=max((e.cursor for e in events if e.cursor), key=position, default=""),
    )


def _in_flight(run: RunRow, sent: Sent) -> Event:
    record = Record(sent.key, sent.name, sent.at, "model", task=sent.task, label=sent.label)
    return replace(record_event("started", run.id, record, sent.at), phase=sent.phase)


def _costs(spends: Iterable[tuple[Event | Sent, str]], field: str) -> dict[str, Cost]:
    costs: dict[str, Cost] = {}
    for spend, column in spends:
        group = getattr(spend, field, "")
        cost = costs.get(group, Cost())
        costs[group] = replace(cost, **{column: getattr(cost, column) + spend.usage})
    return costs


def transcript(events: Sequence[Event], task: str) -> list[Turn]:
    """`task` is a task's id, the start of one, or a label that only one task has."""
    tasks = Counter(e.task for e in events if e.task and task and e.label == task) or Counter(
        e.task for e in events if task and e.task.startswith(task)
    )
    if len(tasks) != 1:
        raise OncewardError(
            "task.ambiguous" if tasks else "task.not_found",
            f"{len(tasks) or 'No'} tasks of this run match '{clamp(task)}'. Give a task's id.",
        )
    return [turn for event in events if event.task in tasks for turn in _turns(event)]


def _turns(event: Event) -> list[Turn]:
    reused = event.type == "reused"
    if event.type == "started" or event.kind not in ("model", "tool"):
        return []
    outcome = Turn(
        role="result" if event.kind == "tool" else "assistant",
        text=event.error or (event.value if isinstance(event.value, str) else _json(event.value)),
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
        elif isinstance(part, Reasoning) and part.text:
            turns.append(replace(outcome, role="reasoning", text=part.text))
    return [*turns[:-1], *(replace(turn, usage=event.usage) for turn in turns[-1:])]


def _json(value: object) -> str:
    return dumps(value).decode()
