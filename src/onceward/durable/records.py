"""What the line has recorded under one function's branch, and how much of it has been reached."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from typing import Any

from onceward.durable.conversations import CALLS_EACH, Conversation, number_of
from onceward.durable.requests import RecordedCall
from onceward.durable.setbacks import is_giving_up, key_of, standing_setbacks
from onceward.journal.entries import IndexedIntent, IndexedRecord
from onceward.replay.branches import branch_of
from onceward.replay.calls import Execution
from onceward.replay.index import PART_OF_STEP, ReplayIndex
from onceward.replay.step_tree import STEP_EFFECTS

RETURNED = "returned"
"""The spec of the call that records what a function returned."""
Stored = IndexedRecord | IndexedIntent


def by_branch(index: ReplayIndex) -> dict[str, list[Stored]]:
    found = defaultdict[str, list[Stored]](list)
    records = index.records.values()
    every: list[Stored] = [x for x in records if x.effect != PART_OF_STEP or is_giving_up(x)]
    every += [intent for intent in index.executions.all.values() if intent.record is None]
    for stored in every:
        found[branch_of(stored.key)].append(stored)
    return found


CURE = (
    "The code is the same, so a clock, a file or the library's own session may have changed it. "
    "Get such a value from a @durable.tool, or pass it to the function. "
    "To pay for the request as it is now: onceward resume {run} --recheck"
)


class FunctionRecords:
    """A function reaches its records in no fixed order, and takes time over it.

    So those that this run must reach again are kept out of the index until they are asked for.
    """

    def __init__(self, execution: Execution, path: str, stored: list[Stored]) -> None:
        self._execution, self._index, self._path = execution, execution.index, path
        self._records = [x for x in stored if isinstance(x, IndexedRecord)]
        self.all = [x for x in stored if not (isinstance(x, IndexedRecord) and is_giving_up(x))]
        self._setbacks = standing_setbacks(self._records, execution)
        self.unreached: dict[str, Stored] = {}
        self.drifted: dict[str, IndexedRecord] = {}
        """Earlier runs' replies that a new request would pay for again, unless they are reached."""
        self.set_aside()
        self.alive = {number_of(key) for key in self.unreached}
        """The conversations that this run is known to have."""

    @property
    def is_behind(self) -> bool:
        """Whether it has to reach more records before anything may start live."""
        return bool(self.unreached or self.drifted)

    def must_reach(self, turn: str) -> bool:
        """`turn` is one of `in_order`."""
        return turn in self.unreached or turn.isdecimal()

    def set_aside(self) -> None:
        for key in {stored.key for stored in self.all}:
            record = self._index.own.pop(key, None)
            stored = record or self._index.own_doubts.pop(key, None)
            if stored and not (record and _is_failed_request(record)):
                self.unreached[key] = stored

    def in_order(self) -> list[str]:
        """Its results as the latest run was given them: by key, or by position for a failure."""
        setbacks = [x for each in self._setbacks.values() for x in each]
        abandoned = {key_of(x) for x in setbacks if is_giving_up(x)}
        failures = sorted((x.seq for x in setbacks if not is_giving_up(x)), reverse=True)
        turns = []
        for record in sorted(self._records, key=lambda x: x.rank):
            if record.void or is_giving_up(record) or _is_failed_request(record):
                continue
            while failures and failures[-1] < record.seq:
                turns.append(str(failures.pop()))
            turns += [] if record.key in abandoned else [record.key]
        return turns + [str(seq) for seq in reversed(failures)]

    def next_setback(self, key: str) -> IndexedRecord | None:
        if not (setbacks := self._setbacks.get(key)):
            return None
        setbacks[0].taken = True
        return setbacks.popleft()

    def take_abandoned(self, note: IndexedRecord) -> None:
        """A call that the function gave up on may have finished. Its record is not waited for."""
        stored = self.unreached.get(key_of(note))
        if isinstance(stored, IndexedRecord):
            if stored.kind == "model" and stored.seq > note.seq:
                return  # It answers a later attempt.
            self._index.take(stored)
        self.unreached.pop(key_of(note), None)

    def look_for_drift(self, call: RecordedCall) -> None:
        """`call` has no record. Find the requests in its place that the same code made before."""
        if not self._replies_by_place or call.key in self._attempted:
            return
        alike = self._replies_by_place.get(_place(call.facts), ())
        if unused := {x.key: x for x in alike if not x.taken}:
            self.drifted |= unused
            call.cure = CURE

    @cached_property
    def _attempted(self) -> set[str]:
        return set(map(key_of, self._records))

    @cached_property
    def _replies_by_place(self) -> dict[tuple[Any, ...], list[IndexedRecord]]:
        """Those that this very code was given, since the line last ended or was rechecked."""
        execution, run = self._execution, self._execution.run
        since = max(run.retry_from, run.recheck_from, *run.redo_from.values())
        since = max(since, run.fork.at) if run.fork else since
        found = defaultdict[tuple[Any, ...], list[IndexedRecord]](list)
        for record in self._records:
            is_reply = record.kind == "model" and not record.error
            is_recent = record.used_at >= since
            if is_reply and is_recent and execution.has_version_of(record.run):
                found[_place(record.value)].append(record)
        return found

    def put_back(self, key: str) -> Stored | None:
        self.drifted.pop(key, None)
        stored = self.unreached.pop(key, None)
        if isinstance(stored, IndexedRecord):
            self._index.own[key] = stored
        elif stored:
            self._index.own_doubts[key] = stored
        return stored

    def require_all(self) -> None:
        """Put back all that it has not reached, so that the run diverges."""
        self.unreached |= self.drifted
        for key in list(self.unreached):
            self.put_back(key)

    def take_all(self) -> None:
        """The function has returned, so nothing else that it recorded is waited for."""
        for stored in self.unreached.values():
            if isinstance(stored, IndexedRecord):
                self._index.take(stored)
        self.unreached.clear()

    @property
    def has_unused_steps(self) -> bool:
        return any(
            x.effect in STEP_EFFECTS and not (x.taken or x.void)
            for x in self.all
            if isinstance(x, IndexedRecord)
        )

    @cached_property
    def answered(self) -> set[str]:
        """The keys of the replies whose tools' results a model has been sent."""
        records = (x for x in self.all if isinstance(x, IndexedRecord) and x.kind == "model")
        return {record.value["follows"] for record in records if record.value}

    @cached_property
    def _by_spec(self) -> dict[str, dict[int, Stored]]:
        found = defaultdict[str, dict[int, Stored]](dict)
        for stored in self.all:
            _, spec, occurrence = stored.key.split(":")
            found[spec][int(occurrence)] = stored
        return found

    def codes_of(self, spec: str) -> set[str]:
        """The ids of the functions that have made this call."""
        return {stored.code for stored in self._by_spec.get(spec, {}).values()}

    def occurrence(self, spec: str, conversation: Conversation) -> int:
        """Of the conversation's next call with this spec.

        An edited prompt begins a new conversation. Its call takes the place of the same call in
        an earlier run's conversation, if only one can be meant. Otherwise it meets a gate.
        """
        count = conversation.counts[spec]
        conversation.counts[spec] += 1
        own, recorded = conversation.number * CALLS_EACH + count, self._by_spec.get(spec, {})
        if own in recorded:
            return own
        others = [
            occurrence
            for occurrence, stored in recorded.items()
            if occurrence % CALLS_EACH == count
            and occurrence // CALLS_EACH not in self.alive | {0}
            and stored.run.created_at < conversation.began_in
        ]
        if len(others) != 1:
            return own
        del recorded[others[0]]
        return others[0]


def _is_failed_request(record: IndexedRecord) -> bool:
    return record.kind == "model" and record.error is not None


def _place(facts: dict[str, Any]) -> tuple[Any, ...]:
    """A request's model and settings, and the reply that it follows."""
    return facts.get("settings"), facts["follows"]
