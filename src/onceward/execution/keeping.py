"""`resume(keep=True)`: which recorded turns stand for the edited tasks.

A dry run pairs each task with a recorded one, and gives the recorded turns the keys that the edited
code asks for. The new run's journal starts with those keys and with all that the dry run reused. So
from then on it is an ordinary run of the new code, which any worker with that code can recover.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from typing import Any

from msgspec import Struct

from onceward.errors import OncewardError
from onceward.execution.preview import DryRun
from onceward.journal.entries import Begin, IndexedRecord, Kept, Reused, split
from onceward.journal.rows import FORMAT
from onceward.jsontext import dumps
from onceward.records import Preview
from onceward.replay.branches import branch_of, spec_of
from onceward.replay.calls import CallSite, ReplayedCall
from onceward.stores.protocol import Entry

TURNS = ("model", "overflow", "steer", "interrupt")
OWN_KEYS = ("step", "tool", "agent")
"""Kinds of call whose keys do not depend on a conversation."""


class _Task(Struct, eq=False):
    id: str
    turns: list[IndexedRecord]
    matched: bool = False
    edited: bool = False

    @property
    def prompt(self) -> str:
        return str(self.turns[0].arguments.get("prompt", ""))


class _Group(Struct):
    """The recorded tasks of one branch that have the same label, in order."""

    tasks: list[_Task] = []
    by_order: bool = False
    """Whether one was matched by its place alone."""
    last: _Task | None = None


class Keeping(DryRun):
    _doubt = ""

    async def preview(self, source: str) -> Preview:
        """Raises unless it is certain which recorded task each edited one stands for."""
        self._kept, self._released = Kept(), list[int]()
        preview = await super().preview(source)
        missed = (r for r in self._standing if not (r.taken or r.failed) and r.task)
        stranded = next((r for r in missed if r.kind in (*TURNS, "tool")), None)
        redoing = self._is_revised or any(call.is_retry for call in self.unstarted)
        sent = (x for x in self.unstarted if x.is_from_elsewhere and x.kind == "model")
        if edited := next((x for x in sent if x.previous and x.previous.key != x.key), None):
            self._doubt = (
                f"the @durable function {edited.site.label} sends another request ({edited.why}), "
                "and only its library knows its conversation"
            )
        if stranded and not redoing and not self._doubt:
            first = next((f", but first runs {x.name} ({x.why})" for x in preview.live), "")
            first = f", and fails: {preview.error}" if preview.error else first
            self._doubt = f"the code does not reach every turn of {_named(stranded.label)}{first}"
        if self._doubt:
            raise OncewardError(
                "run.cannot_keep",
                f"The turns of run {source} cannot be kept: {self._doubt}. Nothing was changed. "
                "Resume it without keep, or let a worker with the earlier code finish it.",
            )
        return preview

    def entries(self) -> list[Entry]:
        """What the new run's journal starts with."""
        entries: list[Entry] = []
        for kind, item in (
            ("begin", Begin(FORMAT, self.run.created_at, self.version)),
            ("kept", self._kept),
            ("reused", Reused(0, self._released)),
        ):
            entries += split(self.index.last + len(entries) + 1, self.run.id, kind, dumps(item))
        return entries

    @cached_property
    def _standing(self) -> list[IndexedRecord]:
        return sorted(self.last_used(), key=lambda record: record.rank)

    @cached_property
    def _is_revised(self) -> bool:
        """Whether the resume asks for recorded calls to run again."""
        run = self.run
        return max([run.recheck_from, *run.redo_from.values()]) == run.created_at

    @cached_property
    def _tasks(self) -> dict[str, _Task]:
        tasks: dict[str, _Task] = {}
        for record in self._standing:
            if record.kind in TURNS:
                tasks.setdefault(record.task, _Task(record.task, [])).turns.append(record)
        return tasks

    @cached_property
    def _groups(self) -> dict[tuple[str, str], _Group]:
        groups = defaultdict[tuple[str, str], _Group](_Group)
        for task in self._tasks.values():
            groups[branch_of(task.turns[0].key), task.turns[0].label].tasks.append(task)
        return groups

    def task_id(self, id: str, site: CallSite, label: str, prompt: str) -> str:
        group = self._groups[site.branch.path, label]
        known = self._tasks.get(super().task_id(id, site, label, prompt))
        task, overlaps = known or self._counterpart(group, prompt), self._is_busy(group.last)
        if (task and task.matched) or (group.by_order and (overlaps or not task)):
            self._doubt = self._doubt or (
                f"it is not certain which recorded task of {_named(label)} each edited one stands "
                "for, since some were added, moved or run at once (labels would tell them apart)"
            )
        if not task or task.matched:
            return super().task_id(id, site, label, prompt)
        task.matched, task.edited, group.last = True, task is not known, task
        if task.edited:
            self._kept.tasks[id] = task.id
        return task.id

    def _counterpart(self, group: _Group, prompt: str) -> _Task | None:
        alike = [task for task in group.tasks if task.prompt == prompt]
        if len({spec_of(task.turns[0].key) for task in alike}) == 1:
            # Identical tasks are samples, and their keys say in which order they began.
            alike.sort(key=lambda task: int(task.turns[0].key.split(":")[2]))
            free = next((task for task in alike if not task.matched), None)
            return free or next((task for task in alike if task.edited), None)
        free = next((task for task in alike or group.tasks if not task.matched), None)
        group.by_order |= free is not None
        return free

    def _is_busy(self, task: _Task | None) -> bool:
        return task is not None and not task.turns[-1].taken

    @cached_property
    def _unkeyed(self) -> dict[tuple[Any, ...], list[IndexedRecord]]:
        """For each task, the records whose keys follow from its conversation, the last first."""
        queues = defaultdict[tuple[Any, ...], list[IndexedRecord]](list)
        for record in reversed(self._standing):
            if record.effect == "pure" and record.kind not in OWN_KEYS:
                queues[_place(record, record.task)].append(record)
        return queues

    @cached_property
    def _steps(self) -> dict[str, IndexedRecord]:
        if self._is_revised or self.index.cleanups.retried:
            return {}
        steps = (r for r in self._standing if r.kind in OWN_KEYS and not (r.void or r.lost))
        return {r.key: r for r in steps if not r.failed or r.run.created_at >= self.run.retry_from}

    def find(self, call: ReplayedCall) -> IndexedRecord | None:
        task = "" if call.is_from_elsewhere else call.site.task  # Those come in no fixed order.
        if task and call.effect == "pure" and (queue := self._unkeyed.get(_place(call, task))):
            if (record := queue.pop()).key != call.key:
                self._kept.keys[record.seq] = call.key
                self.index.rekey(record, call.key)
        elif (step := self._steps.get(call.key)) and self._same_arguments(step):
            # As in a recovery, what a step gave stands although its body was edited.
            self.index.own[call.key] = step
        return super().find(call)

    def _same_arguments(self, record: IndexedRecord) -> bool:
        function = self.index.functions.get(record.code)
        return not function or function.arguments in ("", self.arguments_hash)

    def replayed(self, call: ReplayedCall, record: IndexedRecord, first_use: bool) -> None:
        super().replayed(call, record, first_use)
        self._released.append(record.seq)
        if record.key != call.key:
            self._kept.keys[record.seq] = call.key


def _place(item: ReplayedCall | IndexedRecord, task: str) -> tuple[Any, ...]:
    return (task,) if item.kind in TURNS else (task, item.name, dumps(item.arguments))


def _named(label: str) -> str:
    return f"agent {label}" if label else "an agent with no label"
