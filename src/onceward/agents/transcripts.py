"""A task's conversation, put together again from its line's journal.

Each model record has `heard`: the message that it answered, with a short reference in place of
any text that another record holds. So a task outside a session stores nothing twice.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from onceward.agents.messages import NOT_RUN, UNANSWERED, append
from onceward.agents.paging import clip, name_of
from onceward.agents.tools import result_of
from onceward.journal.entries import Record, read
from onceward.journal.gates import GATE, Gates
from onceward.models.protocol import Media, Message, Part, Reply, Text, ToolCall, ToolResult
from onceward.models.wire import arguments_object
from onceward.stores.protocol import Entry, Query, Store
from onceward.values.keys import digest

PROMPT = ""
"""Stands for the text in the record's own `prompt` argument."""
MISSING = "[This result is no longer in the journal.]"


class History(Struct):
    messages: list[Message] = []
    wholes: dict[str, str] = {}
    """The results that were clipped in `messages`, by id."""


def reference(result: ToolResult, limit: int) -> str:
    clipped = f":{limit}" if len(result.text) > limit else ""
    return f"{'!' * result.is_error}{_id_of(result.text, result.media)}{clipped}"


def _id_of(text: str, media: Sequence[Media]) -> str:
    return name_of(text + digest(media) if media else text)


class Transcripts:
    """Fed a line's entries in order, it knows each task as the last run to reach it saw it."""

    def __init__(self) -> None:
        self.last = 0
        self._turns: dict[int, Record] = {}
        self._tasks: dict[str, tuple[str, list[Record]]] = {}
        self._results: dict[str, tuple[str, tuple[Media, ...]]] = {}
        self._since_reply: dict[str, list[Record]] = {}
        """By task: the tool results and the steering that no reply has answered yet."""
        self.heard: dict[str, list[str]] = defaultdict(list)
        """By task, the ids of the other lines' prompts that have joined it."""
        self._intents: dict[str, float] = {}
        """By tool, when it was last about to start."""

    def feed(self, entries: Sequence[Entry]) -> None:
        for entry, kind, item in read(entries):
            if entry.seq <= self.last:
                continue
            self.last = entry.seq
            if kind == "result" and item.kind == "tool":
                text, media = result_of(item)
                self._results[_id_of(text, media)] = text, media
                self._since_reply.setdefault(item.task, []).append(item)
            elif kind == "result" and item.kind == "steer":
                self._since_reply.setdefault(item.task, []).append(item)
                self.heard[item.task] += item.value.get("prompts", ()) if item.value else ()
            elif kind == "intent":
                self._intents[item.name] = item.at
            elif kind == "result" and item.kind == "model":
                self._turns[entry.seq] = item
                self._reach(entry.part, item)
            elif kind == "reused":
                for record in filter(None, map(self._turns.get, item.records)):
                    self._reach(entry.part, record)

    def _reach(self, run: str, record: Record) -> None:
        if self._tasks.get(record.task, ("",))[0] != run:
            self._tasks[record.task] = run, []
        if record.value and "heard" in record.value:
            self._tasks[record.task][1].append(record)
            self._since_reply.pop(record.task, None)

    async def read(self, store: Store, scope: str, line: str, task: str) -> History | None:
        """The conversation of a task that has ended, with what became of its last calls."""
        self.feed(await store.load(scope, line, self.last))
        if (history := self.of(task)) and (calls := _open_calls(history.messages)):
            results = await self._last_results(store, scope, line, task, calls)
            # Without these, a later task is told of each call only that it may have run.
            if any(result.text == NOT_RUN for result in results):
                history.messages.append(Message("user", tuple(results)))
        return history

    async def cut_off(self, store: Store, scope: str, line: str, task: str, prompt: str) -> History:
        """The conversation of a task that was ended before it could add that to its session."""
        self.feed(await store.load(scope, line, self.last))
        history = self.of(task) or History()
        messages = history.messages
        parts: list[Part] = [Text(prompt)] if prompt and not messages else []
        if calls := _open_calls(messages):
            parts += await self._last_results(store, scope, line, task, calls)
        if parts := parts + self._steering(task):
            messages.append(Message("user", tuple(parts)))
        return history

    async def _last_results(
        self, store: Store, scope: str, line: str, task: str, calls: list[ToolCall]
    ) -> list[ToolResult]:
        """For each of an ended task's last calls: its result, or whether it may have run."""
        gates, asked_at = Gates(), self._tasks[task][1][-1].at
        for row in await store.find(scope, Query(GATE, parent=line)):
            gates.learn(row)
        # An approval was still open when the task ended, and no such tool has started since.
        held_up = {
            gate.tool
            for gate, _ in gates.known.values()
            if gate.kind == "approval" and not gate.decision and gate.opened_at >= asked_at
            if self._intents.get(gate.tool, 0) < asked_at
        }
        told = {call.id: NOT_RUN if call.name in held_up else UNANSWERED for call in calls}
        results = {id: ToolResult(id, text, True) for id, text in told.items()}
        results |= {result.call_id: result for result in self._finished(task, calls)}
        return [*results.values()]

    def under_way(self, task: str, prompt: str) -> list[Message]:
        """All that a task has said and been told so far."""
        history = self.of(task)
        messages = (history and history.messages) or [Message("user", (Text(prompt),))]
        parts = *self._finished(task, _open_calls(messages)), *self._steering(task)
        return [*messages, Message("user", parts)]

    def _steering(self, task: str) -> list[Part]:
        """The prompts that have joined it since its last reply."""
        records = (x for x in self._since_reply.get(task, ()) if x.kind == "steer" and x.value)
        return msgspec.convert(
            [part for x in records for part in x.value.get("parts", [])], list[Part]
        )

    def _finished(self, task: str, calls: list[ToolCall]) -> list[ToolResult]:
        """The results of those of a task's last calls that have one."""
        records, results = [*self._since_reply.get(task, ())], []
        for call in calls:
            is_only = sum(other.name == call.name for other in calls) == 1
            for record in records:
                if record.name == call.name and (is_only or _asked_for(call, record)):
                    records.remove(record)
                    text, media = result_of(record)
                    results.append(ToolResult(call.id, text, bool(record.error), media))
                    break
        return results

    def of(self, task: str) -> History | None:
        if task not in self._tasks:
            return None
        history, calls = History(), list[ToolCall]()
        for record in self._tasks[task][1]:
            heard = [
                self._part(item, record, calls[index] if index < len(calls) else None, history)
                for index, item in enumerate(record.value["heard"])
            ]
            reply = msgspec.convert(record.value, Reply)
            history.messages += [Message("user", tuple(heard))] if heard else []
            append(history.messages, Message("assistant", reply.parts))
            calls = reply.calls
        return history

    def _part(self, item: Any, record: Record, call: ToolCall | None, history: History) -> Part:
        if not isinstance(item, str):
            part: Part = msgspec.convert(item, Part)
            return part
        if call is None:
            return Text(record.arguments.get("prompt", ""))
        id, _, limit = item.lstrip("!").partition(":")
        text, media = self._results.get(id, (MISSING, ()))
        if limit and id in self._results:
            history.wholes[name_of(text)], text = text, clip(text, int(limit))
        return ToolResult(call.id, text, item.startswith("!"), media)


def _open_calls(messages: Sequence[Message]) -> list[ToolCall]:
    return [part for last in messages[-1:] for part in last.parts if isinstance(part, ToolCall)]


def _asked_for(call: ToolCall, record: Record) -> bool:
    asked = arguments_object(call.arguments)
    return asked is not None and all(record.arguments.get(name) == x for name, x in asked.items())
