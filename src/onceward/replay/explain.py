"""Why a call is live, and where a recovery left the recorded path."""

from __future__ import annotations

import os
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from onceward.journal.entries import IndexedIntent, IndexedRecord
from onceward.journal.gates import Gates
from onceward.jsontext import dumps
from onceward.records import Failure
from onceward.replay.branches import branch_of
from onceward.replay.calls import ReplayedCall
from onceward.replay.index import ReplayIndex

CONTEXT = 30


class Explainer:
    """Pairs each call that has a new key with the unused record that it probably replaces."""

    def __init__(self, index: ReplayIndex) -> None:
        self._index = index
        self._groups = defaultdict[tuple[Any, ...], deque[IndexedRecord]](deque)

    @cached_property
    def _ungrouped(self) -> dict[str, list[IndexedRecord]]:
        """By branch. Most branches of a refresh have no new call, and are never grouped."""
        found = defaultdict(list)
        for record in self._index.unused():
            found[branch_of(record.key)].append(record)
        return found

    def _unused_like(self, call: ReplayedCall) -> deque[IndexedRecord]:
        for record in sorted(self._ungrouped.pop(branch_of(call.key), ()), key=attrgetter("rank")):
            self._groups[_group(record, record.label)].append(record)
        return self._groups[_group(call, call.site.label)]

    def explain(self, call: ReplayedCall) -> None:
        """Fill in `call.why` and `call.previous`."""
        if call.why or not self._index.earlier:
            return
        records = self._unused_like(call)
        while records and records[0].taken:
            records.popleft()
        if records:
            call.previous = records.popleft()
        call.why = (
            changes(call.previous.arguments, call.arguments) if call.previous else "it is new"
        )


def _group(item: ReplayedCall | IndexedRecord, label: str) -> tuple[Any, ...]:
    name = item.arguments.get("turn", 0) if item.kind == "model" else item.name
    return branch_of(item.key), item.kind, name, label


def changes(before: Any, after: Any) -> str:
    """Name each field that differs, with the part of it that changed."""
    if not isinstance(before, dict) or not isinstance(after, dict):
        return "its arguments changed"
    found = [f"{name} changed: {_diff(*pair)}" for name, *pair in _changed_fields(before, after)]
    return "; ".join(found[:3]) or "what it was given changed"


def _changed_fields(before: dict[str, Any], after: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    fields = ((name, before.get(name), after.get(name)) for name in {**before, **after})
    return [field for field in fields if field[1] != field[2]]


def unified(before: Any, after: Any) -> str:
    """A diff by lines of each field that differs between two mappings."""
    from difflib import unified_diff

    lines: list[str] = []
    for name, *pair in _changed_fields(before or {}, after or {}):
        old, new = ([] if value is None else _text(value).split("\n") for value in pair)
        hunks = list(unified_diff(old, new, lineterm="", n=2))[3:]
        lines += [f"@@ {name}", *(f"@@ {name}" if x.startswith("@@") else x for x in hunks)]
    return "\n".join(lines)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else dumps(value).decode()


def _diff(before: Any, after: Any) -> str:
    old, new = _text(before), _text(after)
    start = max(len(os.path.commonprefix([old, new])) - CONTEXT, 0)  # noqa: RUF071

    def excerpt(text: str) -> str:
        end = start + 4 * CONTEXT
        return repr(("…" if start else "") + text[start:end] + ("…" if len(text) > end else ""))

    return f"{excerpt(old)} -> {excerpt(new)}"


class Departure(NamedTuple):
    """Where code no longer makes the call that a run recorded."""

    call: str
    detail: str
    before: Any = None
    after: Any = None
    """The arguments of the recorded call and of the new one, if it is those that differ."""
    cure: str = ""

    @property
    def cause(self) -> object:
        """What runs that depart for the same reason have in common."""
        if not isinstance(self.before, dict) or not isinstance(self.after, dict):
            return self.detail.partition("(")[0]
        return tuple(name for name, _, _ in _changed_fields(self.before, self.after))

    def failure(self, run_id: str) -> Failure:
        if self.cure:
            message = f"The {self.call} no longer matches its record: {self.detail}. "
            cure = self.cure.format(run=run_id)
            return Failure("workflow.diverged", f"{message}Nothing was run. {cure}")
        return Failure(
            "workflow.diverged",
            f"The code no longer matches the recorded {self.call}: {self.detail}. Nothing was run. "
            "A worker with the earlier code would go on with it. To go on with the new code: "
            f"onceward resume {run_id}, with --keep to let its recorded turns stand",
        )


def missed_record(
    index: ReplayIndex, requested: Iterable[ReplayedCall], raised: BaseException | None
) -> Departure:
    missed: IndexedRecord | IndexedIntent = (
        min(index.own.values(), key=lambda record: record.rank)
        if index.own
        else next(iter(index.own_doubts.values()))
    )
    kind, label = (missed.kind, missed.label) if isinstance(missed, IndexedRecord) else ("step", "")
    what = f"{kind} call {missed.name}{f' ({label})' if label else ''}"
    calls = [call for call in requested if branch_of(call.key) == branch_of(missed.key)]
    alike = [call for call in calls if call.name == missed.name or call.kind == kind == "model"]
    alike.sort(key=lambda call: (call.key != missed.key, not call.cure, call.site.label != label))
    if alike and alike[0].key == missed.key:
        return Departure(what, alike[0].why)
    if alike:
        departure = _other_arguments(what, missed.arguments, alike[0].arguments)
        return departure._replace(cure=alike[0].cure)
    if calls:
        return Departure(what, f"the workflow now calls {calls[0].name} there")
    if raised:
        return Departure(what, f"the workflow now raises {raised!r:.200}")
    return Departure(what, "the workflow no longer makes it")


def missed_gate(
    index: ReplayIndex, gates: Gates, requested: Sequence[ReplayedCall]
) -> Departure | None:
    """A gate that the run waits at, in whose place the code would ask a person something else."""
    if not gates.known:
        return None
    used = {record.gate for record in index.records.values()}
    started = {call.name for call in requested if call.doubt}
    for kind in ("approval", "question"):
        asked = {call.gate_id(kind): call for call in requested if call.name not in started}
        fresh = {call.name: call for id, call in asked.items() if id not in gates.known}
        for gate, _ in gates.known.values():
            waits = gate.run_id == index.run.id and gate.state != "withdrawn" and gate.kind == kind
            if waits and gate.id not in used and gate.id not in asked and gate.tool in fresh:
                what = f"{kind} gate of {gate.tool}"
                return _other_arguments(what, gate.arguments, fresh[gate.tool].arguments)
    return None


def _other_arguments(what: str, before: Any, after: Any) -> Departure:
    return Departure(what, changes(before, after), before, after)
