"""What a line has recorded, indexed for replay."""

from __future__ import annotations

import asyncio
import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from msgspec import Struct

from onceward.journal.attempts import Attempts
from onceward.journal.entries import (
    Begin,
    IndexedIntent,
    IndexedRecord,
    Sent,
    StepFunction,
    Timer,
    read,
)
from onceward.journal.rows import FORMAT
from onceward.journal.runs import RunRow
from onceward.records import Usage
from onceward.replay.branches import spec_of
from onceward.replay.cleanups import Cleanups
from onceward.replay.executions import Executions
from onceward.replay.format1 import Format1Failures
from onceward.replay.step_tree import StepTree
from onceward.stores.protocol import GAP, Entry

PART_OF_STEP = "part"
"""The effect in the record of a request that a step made. It holds a cost, and is never reused."""
LOAD_SLICE_SECONDS = 0.005
_FREE = Usage()
Rank = tuple[int, int, int]


class _Reuse(Struct):
    age: int
    mine: bool
    at: float
    after: int
    records: Sequence[int]


class ReplayIndex:
    """A line's journal as one run sees it when it starts. What it then writes is not added."""

    def __init__(self, run: RunRow) -> None:
        """The index of an empty journal."""
        self.run = run
        self.last = self.size = 0
        """The journal's last position, and its bytes."""
        self.own_format = 0
        """The format in which this run last began to write, or 0 if it has written nothing."""
        self.format_1_until = 0
        """The position of the last entry that was written in format 1."""
        self.began_at = run.created_at
        """When the line's first run was created."""
        self.damaged = False
        self.root = ""
        """The path of the body's own branch. Each restart gives it a new one."""
        self.carried = Usage()
        """What counts against the budget from before the last restart."""
        self.carried_sessions: Any = None
        """What a fork added to sessions before the last restart."""
        self.queued_before: set[str] = set()
        """The ids of the steering prompts and sessions for which earlier runs stood in a queue."""
        self.has_batches = False
        """Whether the line has ever submitted a batch."""
        self.notes = 0
        """How many notes this run has already written."""
        self.noted_failures: set[tuple[str, str]] = set()
        self.cancelled_at: Rank | None = None
        """If this run's body has been cancelled: when, in the order of release."""
        self.records: dict[int, IndexedRecord] = {}
        self.own: dict[str, IndexedRecord] = {}
        """What this run recorded or reused, and must reach again before anything is live."""
        self.own_doubts: dict[str, IndexedIntent] = {}
        self.earlier: dict[str, list[IndexedRecord]] = {}
        self.steps = StepTree(self.earlier)
        self.has_overwritten = False
        """Whether this run has begun an effect beside earlier runs' records."""
        self._overwritten_at = 0.0
        """When the last run that did so was created."""
        self._passed_by: list[IndexedRecord] = []
        """Those that it has left behind, and that wait for its first effect."""
        self.functions: dict[str, StepFunction] = {}
        self.kept_tasks: dict[str, str] = {}
        self.executions = Executions(run.retry_from)
        self.cleanups = Cleanups(self.records, self.earlier, self.executions)
        self.used_gates: set[str] = set()
        """The gates whose decisions an earlier run has acted on."""
        self._awake: set[float] = set()
        """By creation time, the runs that were woken warm and did not park again."""
        self.timers: dict[str, tuple[Timer, Begin]] = {}
        self.paid: dict[str, Usage] = {}
        """By run."""
        self.saved = Usage()
        self.lost: list[Sent] = []
        """Attempts at model requests whose cost is unknown, each at the most that it can cost."""
        self.failed_attempts: list[Sent] = []
        """Attempts that were billed and gave no reply. `paid` includes them."""
        self.latest: dict[str, int] = {}
        """For a key, the position of its last intent."""
        self.doubts: dict[str, list[IndexedIntent]] = {}
        """By key, the intents whose results were never recorded."""

    @classmethod
    async def of(cls, entries: list[Entry], run: RunRow) -> ReplayIndex:
        """Empties `entries` as it reads, so that no payload is in memory twice."""
        index = cls(run)
        if entries:
            index.last, index.size = entries[-1].seq, sum([len(x.data) for x in entries])
            entries.reverse()
            await index._load(entries.pop() for _ in range(len(entries)))
        return index

    async def _load(self, entries: Iterable[Entry]) -> None:
        attempts, reuses, intents = Attempts(), list[_Reuse](), dict[int, IndexedIntent]()
        left_at: dict[int, float] = {}
        part, begin, age, mine = "", Begin(FORMAT, 0.0, ""), 0, False
        pause_at = time.monotonic() + LOAD_SLICE_SECONDS
        for entry, kind, item in read(entries):
            if (kind != "result" or entry.seq % 64 == 0) and time.monotonic() > pause_at:
                await asyncio.sleep(0)  # The process's other runs go on meanwhile.
                pause_at = time.monotonic() + LOAD_SLICE_SECONDS
            if kind == GAP:
                self.damaged = True
                continue
            if entry.part != part:
                # Newer runs rank first: the last run to see a race decides it.
                part, age, mine = entry.part, age - 1, entry.part == self.run.id
            if kind == "result":
                item.seq, item.run, item.rank = entry.seq, begin, (age, entry.seq, 0)
                self._add_record(item, part, mine)
                attempts.answer(part, item.key)
            elif kind == "reused":
                records = array("q", item.records)
                reuses.append(_Reuse(age, mine, begin.created_at, item.after, records))
            elif kind == "intent":
                item.seq, item.run_id, item.run = entry.seq, part, begin
                intents.pop(item.repeats, None)
                intents[entry.seq], self.latest[item.key] = item, entry.seq
                self.executions.add(item)
            elif kind == "sent":
                attempts.add(part, item)
                if item.ended == "paid":
                    self.paid[part] = self.paid.get(part, Usage()) + item.usage
                    self.failed_attempts.append(item)
            elif kind == "begin":
                begin, self.own_format = item, item.format if mine else self.own_format
                self.began_at = min(self.began_at, item.created_at)
            elif kind == "left" and not mine:
                left_at |= dict.fromkeys(item.records, begin.created_at)
            elif kind == "cancelled" and mine:
                self.cancelled_at = age, entry.seq, 0
            else:
                self._add_remark(entry.seq, kind, item, begin, mine)
            if begin.format == 1:
                self.format_1_until = entry.seq
        for timer, begin in self.timers.values() if self._awake else ():
            if timer.state == "parked" and begin.created_at in self._awake:
                timer.state = "set"
        self.lost = attempts.lost()
        if reuses:
            await self._rank(reuses)
        for record in filter(None, map(self.records.get, left_at)):
            record.void |= record.used_at < left_at[record.seq]
        for intent in intents.values():
            if intent.record is None:
                self.doubts.setdefault(intent.key, []).append(intent)
                if intent.run_id == self.run.id:
                    self.own_doubts[intent.key] = intent

    def _add_record(self, record: IndexedRecord, part: str, mine: bool) -> None:
        record.failed = record.error is not None and not record.handled
        self.records[record.seq] = record
        if record.effect == PART_OF_STEP:
            record.taken = True
        elif mine:
            self.own[record.key] = record
        else:
            self.earlier.setdefault(record.key, []).append(record)
            if record.gate:
                self.used_gates.add(record.gate)
        if record.intent and (intent := self.executions.all.get(record.intent)):
            intent.record, intent.last_taken = intent.record or record, record
        if record.usage:
            self.paid[part] = self.paid.get(part, _FREE) + record.usage
        if record.kind == "timer":
            self.timers.pop(record.key, None)
        elif record.replaces or record.kind == "agent":
            self._add_execution(record, part)

    def _add_execution(self, record: IndexedRecord, part: str) -> None:
        """A record may settle an execution. One that set an agent working is an execution too."""
        if intent := record.as_execution(part):
            self.executions.add(intent)
        elif not record.intent or record.intent == record.replaces:
            self.executions.replace(record.replaces, record.key, None, is_replayed=False)

    def _add_remark(self, seq: int, kind: str, item: Any, begin: Begin, mine: bool) -> None:
        """An entry that says something about other entries."""
        if kind in ("void", "expired"):
            for record in filter(None, map(self.records.get, item.records)):
                record.void |= kind == "void"
                record.failed |= kind == "expired"
        elif kind == "timer":
            if item.key:
                self.timers[item.key] = item, begin
            if item.state == "parked":
                self._awake.discard(begin.created_at)
            elif not item.key:
                self._awake.add(begin.created_at)
        elif kind == "note" and item.type == "failed":
            self.noted_failures.update([item.failure] if mine else [])
        elif kind == "note":
            self.notes += mine
        elif kind == "queued" and not mine:
            self.queued_before.add(item)
        elif kind == "overwriting":
            self._overwritten_at, self.has_overwritten = begin.created_at, mine
        elif kind == "batch":
            self.has_batches = True
        elif kind == "restarted":
            self.root, self.paid, self.carried_sessions = item.root, item.paid, item.sessions
            self.carried = item.spent if item.at >= self.run.budget_from else Usage()
        elif kind == "function":
            self.functions[item.id] = item
        elif kind == "cleanup" and begin.created_at >= self.run.retry_from:
            self.cleanups.standing.add(item.key)
        elif kind == "cleanup":
            self.cleanups.add_retried(item, seq)
        elif kind == "kept":
            self.kept_tasks |= item.tasks
            for kept in item.keys.keys() & self.records.keys():
                self.rekey(self.records[kept], item.keys[kept])
        elif kind == "upgraded":
            for upgrade in item:
                if found := self.records.get(upgrade.seq):
                    found.basis, found.code, found.inputs = (
                        upgrade.basis,
                        upgrade.code,
                        upgrade.inputs,
                    )

    async def _rank(self, reuses: list[_Reuse]) -> None:
        """Place each reused record where the last run to reuse it released it."""
        unplaced, released = set(self.records), sum(len(x.records) for x in reuses) + 1
        own: list[IndexedRecord] = []
        for reuse in reversed(reuses):
            placed = unplaced.intersection(reuse.records)
            unplaced -= placed
            for seq in filter(placed.__contains__, reversed(reuse.records)) if placed else ():
                released -= 1
                record = self.records[seq]
                record.rank, record.reused_at = (reuse.age, reuse.after, released), reuse.at
                own += [record] if reuse.mine else ()
            if len(reuse.records) > 1000:
                await asyncio.sleep(0)
        for record in reversed(own):
            self.own[record.key] = record
            self.saved += record.usage or Usage()

    def rekey(self, record: IndexedRecord, key: str) -> None:
        """Let an earlier run's record stand under another key too, and prefer it there."""
        record.key = key
        self.earlier.setdefault(key, []).append(record)

    def is_unchecked(self, record: IndexedRecord) -> bool:
        """Whether a recheck was asked for after the last run that recorded or reused it."""
        return record.used_at < self.run.recheck_from

    def take_doubt(self, doubt: IndexedIntent) -> None:
        self.doubts[doubt.key].remove(doubt)
        self.own_doubts.pop(doubt.key, None)
        self.executions.close(doubt.seq)

    def take(self, record: IndexedRecord) -> bool:
        """Mark a matched record as used. Returns True if this run has not used it before."""
        record.taken = True
        if record.intent or record.kind == "agent":
            self.executions.close(record.intent or record.seq)
        if record.replaces and record.error and not record.intent:
            self.executions.replace(record.replaces, record.key, None)
        return self.own.pop(record.key, None) is None

    def generation(self, key: str) -> int:
        """Changes each time this key is carried out, so that no decision is used twice."""
        records = self.earlier.get(key)
        return max(records[-1].seq if records else 0, self.latest.get(key, 0))

    @cached_property
    def format_1_failures(self) -> Format1Failures:
        return Format1Failures(self.records.values())

    def overtake(self, path: str, restored: IndexedRecord | None = None) -> list[int]:
        """Void the unused step records in a branch, and in the branches around and inside it.

        The cleanups that may have undone them are voided too, wherever they are. An effect that
        only puts back what `restored` did spares all else, but for the steps that ran after such a
        cleanup, since those saw the world without it.
        """
        if not self.earlier:
            return []
        if restored:
            return _void(self.cleanups.overtaken_by_restoring(path, restored))
        related = self.steps.take_related(path)
        return _void(related + self.cleanups.overtaken_with(related))

    def overwrite(self, path: str) -> list[int]:
        """Void the unused step records beside `path`, except in branches that may yet use theirs.

        An item that has changed or gone has left its branch, and this effect may be what replaces
        or removes that item's work.
        """
        self._overwritten_at, self.has_overwritten = self.run.created_at, True
        return _void(self.steps.take_beside(path))

    def left_behind(self) -> list[int]:
        """The step records that this run has just passed by, if an effect followed their last use.

        That effect may be of an earlier run, which stopped before it knew what it had left behind.
        """
        if not self._overwritten_at:
            return []
        passed, found = self._passed_by, self.steps.left_behind()
        if self.has_overwritten:
            found += passed
            passed.clear()
        passed += (x for x in found if x.used_at >= self._overwritten_at)
        unused = (x for x in found if not (x.taken or x.void))
        return sorted(x.seq for x in unused if x.used_at < self._overwritten_at)

    @cached_property
    def earlier_by_spec(self) -> dict[str, list[IndexedRecord]]:
        """Earlier runs' records, by what their calls asked for."""
        found: dict[str, list[IndexedRecord]] = {}
        for key, records in self.earlier.items():
            found.setdefault(spec_of(key), []).extend(records)
        return found

    def unused(self) -> Iterator[IndexedRecord]:
        """Earlier runs' records that this run has not reused so far."""
        return (r for records in self.earlier.values() for r in records if not r.taken)


def _void(records: Iterable[IndexedRecord]) -> list[int]:
    """Void those that are still unused, and give their positions."""
    fresh = {record.seq: record for record in records if not (record.taken or record.void)}
    for record in fresh.values():
        record.void = True
    return sorted(fresh)
