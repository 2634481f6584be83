"""Gates: their rows, a live run's view of them, and the one way to decide one."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Collection, Container, Iterable, Mapping, Sequence
from itertools import starmap
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from onceward.errors import OncewardError, clamp, suggest
from onceward.journal.rows import pack, unpack
from onceward.journal.runs import find_row
from onceward.journal.writer import commit, is_store_failure, retry_conflicts
from onceward.jsontext import dumps
from onceward.records import Decided, Decision, Gate, Skipped
from onceward.stores.protocol import (
    MAX_ENTRY_BYTES,
    Batch,
    Put,
    Query,
    Remove,
    Row,
    Store,
    Wake,
    Write,
    oversize,
)
from onceward.values.codecs import codec_for, plain, plain_arguments
from onceward.values.keys import new_id
from onceward.values.schemas import schema_problem

GATE = "gate"
GATE_NEWS = "gate_news"
"""A row that names the gates which someone other than the line's owner has just changed."""
BATCH = 1000
READ_SINGLY = 100


def gate_of(row: Row) -> Gate:
    return unpack(row, Gate)


def put_gate(gate: Gate, rev: int) -> Put:
    data = pack(gate)
    if len(data) > MAX_ENTRY_BYTES:
        raise oversize(f"The gate for {gate.tool}", len(data))
    return Put(Row(GATE, gate.id, data, rev, gate.line, gate.state, at=gate.opened_at))


def changed_from_outside(puts: Sequence[Put]) -> list[Write]:
    """The writes that change gates without their lines' leases, and tell those lines' owners."""
    changed: dict[str, list[str]] = {}
    for put in puts:
        changed.setdefault(put.row.parent, []).append(put.row.key)
    writes: list[Write] = [*puts]
    for line, ids in changed.items():
        writes += Put(Row(GATE_NEWS, new_id(), pack(_News(ids)), parent=line)), Wake(line)
    return writes


class _News(Struct):
    gates: list[str]


class Gates:
    """A line's gates as this process last saw them."""

    def __init__(self) -> None:
        self.known: dict[str, tuple[Gate, int]] = {}
        self.size = 0
        """About how many bytes the known gates take in the store."""
        self._waiters: dict[str, list[asyncio.Future[None]]] = {}
        self._standing: dict[tuple[str, str, str], list[Gate]] = {}
        """Gates that were decided for their whole tool, by tool, kind and stamp."""
        self._open: dict[str, Gate] = {}
        self.fetched: list[Row] = []
        """Stored changes that are not `known` yet, since the calls that wait must not go on yet."""
        self.news: set[str] = set()
        """The keys of the `GATE_NEWS` rows that have been read, and can be removed."""

    async def fetch_changes(self, store: Store, scope: str, line: str) -> None:
        """Read only the gates that others have changed. `catch_up` then learns them."""
        news = await store.find(scope, Query(GATE_NEWS, parent=line))
        ids = {id for row in news if row.key not in self.news for id in unpack(row, _News).gates}
        if len(ids) > READ_SINGLY:
            self.fetched += await store.find(scope, Query(GATE, parent=line))
        else:
            rows = [row for id in ids if (row := await store.get(scope, GATE, id))]
            self.fetched += sorted(rows, key=attrgetter("at", "key"))
        self.news.update(row.key for row in news)

    def catch_up(self) -> list[asyncio.Future[None]]:
        """Learn what was fetched. The caller must resolve the waits that this returns."""
        fetched, self.fetched = self.fetched, []
        ids = {id for row in fetched for id in self._learn(row)}
        return [future for id in sorted(ids) for future in self._waiters.get(id, ())]

    def learn(self, row: Row) -> None:
        self._wake(*self._learn(row))

    def _learn(self, row: Row) -> Collection[str]:
        """Returns the gates that the change may have settled."""
        if row.rev <= self.revision(row.key):
            return ()
        gate = gate_of(row)
        self.size += 0 if gate.id in self.known else len(row.data)
        self.known[gate.id] = gate, row.rev
        if gate.state == "open":
            self._open[gate.id] = gate
            return ()
        self._open.pop(gate.id, None)
        if gate.decision and gate.decision.whole_tool:
            self._standing.setdefault((gate.tool, gate.kind, gate.stamp), []).append(gate)
            return self._waiters
        return (gate.id,)

    def wrote(self, put: Put) -> None:
        self.learn(stored_by(put))

    def wait(self, id: str, signal: asyncio.Future[None] | None) -> asyncio.Future[None]:
        """Resolves when the gate may have been decided, or when `signal` does."""
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(id, []).append(future)
        if signal:
            signal.add_done_callback(lambda _: self._wake(id))
        return future

    def leave(self, id: str) -> None:
        if not (waiters := [future for future in self._waiters.pop(id, ()) if not future.done()]):
            return
        self._waiters[id] = waiters

    def is_awaited(self, id: str) -> bool:
        return id in self._waiters

    def _wake(self, *ids: str) -> None:
        for id in ids:
            resolve(self._waiters.get(id, ()))

    def get(self, id: str) -> Gate | None:
        return self.known[id][0] if id in self.known else None

    def revision(self, id: str) -> int:
        return self.known[id][1] if id in self.known else 0

    def open(self) -> list[Gate]:
        return list(self._open.values())

    def unawaited(self) -> list[Gate]:
        """The open gates at which no call waits."""
        return [self._open[id] for id in sorted(self._open.keys() - self._waiters.keys())]

    def take_news(self) -> list[Write]:
        """The writes that remove the news that has been read. If they are lost, it is reread."""
        news, self.news = self.news, set()
        return [Remove(GATE_NEWS, key) for key in sorted(news)]

    def standing(self, gate: Gate, stamp: str, spent: Container[str]) -> Gate | None:
        """The gate whose decision for the whole tool covers `gate`, if one does.

        Such a decision holds for one run, so gates that earlier runs have `spent` cover nothing.
        """
        for decided in reversed(self._standing.get((gate.tool, gate.kind, stamp), [])):
            assert decided.decision
            reuses = decided.decision.verdict == "reuse"
            if decided.id not in spent and (not reuses or can_reuse_unseen(gate)):
                return decided
        return None

    def decision(self, id: str, decision: Decision) -> Put:
        gate, rev = self.known[id]
        return put_gate(_decided(gate, decision), rev)

    def withdrawal(self, gate: Gate) -> Put:
        return put_gate(replace(gate, state="withdrawn"), self.revision(gate.id))


def resolve(futures: Iterable[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


def stored_by(put: Put) -> Row:
    return replace(put.row, rev=put.row.rev + 1)


def can_reuse_unseen(gate: Gate) -> bool:
    """Without a person looking, a result may only go to the call that it plainly belongs to."""
    is_counterpart = gate.earlier is not None and gate.earlier.counterpart
    return is_counterpart and gate.unchanged and "reuse" in gate.verdicts


async def decide(
    store: Store,
    scope: str,
    decisions: Mapping[str, Decision],
    check: Callable[[Gate], Awaitable[None]] | None = None,
    *,
    skipping: bool = False,
) -> Decided:
    """Decide gates and wake their lines, with one compare-and-set for each `BATCH` of them.

    `check` gets each gate with its decision, before that is stored, and raises to refuse it.
    A refusal is raised, or with `skipping` it is reported and the other gates are decided.
    """
    ids, result = list(decisions), Decided([], [])
    # One query is quicker than many reads. Each row is used once, so a retry reads it afresh.
    rows = await store.find(scope, Query(GATE, state="open")) if len(ids) > READ_SINGLY else []
    prefetched = {row.key: row for row in rows}

    @retry_conflicts
    async def attempt(batch: list[str]) -> None:
        gates, skipped = dict[str, tuple[Gate, int]](), []
        for id in batch:
            try:
                row = prefetched.pop(id, None) or await find_row(store, scope, GATE, id)
                gate = _decided(gate_of(row), decisions[id])
                if check:
                    await check(gate)
                gates[gate.id] = gate, row.rev
            except OncewardError as error:
                if not skipping or is_store_failure(error):
                    raise
                skipped.append(Skipped(id, error.code, error.message))
        if puts := list(starmap(put_gate, gates.values())):
            await commit(store, Batch(scope, changed_from_outside(puts)))
        result.decided.extend(gate for gate, _ in gates.values())
        result.skipped.extend(skipped)

    for start in range(0, len(ids), BATCH):
        await attempt(ids[start : start + BATCH])
    return result


def reopened(gate: Gate, problem: str) -> Gate:
    """A decided gate, open again because the call could not use the decision's values."""
    assert gate.decision
    given = gate.decision.value if gate.decision.verdict == "answer" else gate.decision.arguments
    refusal = f"{gate.decision.by} gave {dumps(given).decode():.300}, which was refused: {problem}"
    question = gate.message.removesuffix(f" ({gate.refusal})")
    return replace(
        gate, state="open", decision=None, refusal=refusal, message=f"{question} ({refusal})"
    )


def _decided(gate: Gate, decision: Decision) -> Gate:
    _check_open(gate, decision.at)
    return replace(gate, state="decided", decision=_validated(gate, decision))


def _check_open(gate: Gate, now: float) -> None:
    if gate.decision:
        raise OncewardError(
            "gate.already_decided",
            f"Gate {gate.id} was already decided by {clamp(gate.decision.by)}: "
            f"{gate.decision.verdict}.",
        )
    if gate.state == "withdrawn":
        raise OncewardError(
            "gate.withdrawn", f"Gate {gate.id} was withdrawn: its run no longer waits for it."
        )
    if gate.expires_at is not None and now > gate.expires_at:
        raise OncewardError("gate.expired", f"Gate {gate.id} timed out before this answer came.")


def _validated(gate: Gate, decision: Decision) -> Decision:
    if decision.verdict not in gate.verdicts:
        raise OncewardError(
            "gate.wrong_decision",
            f"This {gate.kind} gate takes {' or '.join(gate.verdicts)}, not {decision.verdict}.",
        )
    if decision.whole_tool and gate.kind not in ("approval", "repeat"):
        raise OncewardError(
            "gate.wrong_decision", f"A {gate.kind} gate can only be decided for its own call."
        )
    if decision.verdict == "answer":
        value = codec_for(type(decision.value)).encode(decision.value, "The answer")
        _conform(plain(value), gate.answer_schema or {}, "gate.invalid_answer", "The answer")
        return replace(decision, value=value)
    if decision.arguments is None:
        return decision
    if gate.kind == "in_doubt":
        raise OncewardError(
            "gate.wrong_decision", "An interrupted call runs again only with its own arguments."
        )
    edits: Any = decision.arguments
    if isinstance(edits, Mapping):
        edits = {n: codec_for(type(x)).encode(x, f"Argument {n!r}") for n, x in edits.items()}
    else:
        edits = plain(codec_for(type(edits)).encode(edits, "The arguments"))
    schema = {**(gate.arguments_schema or {"type": "object"}), "required": []}
    if isinstance(edits, dict) and schema.get("additionalProperties") is False:
        for name in edits.keys() - schema["properties"].keys():
            raise OncewardError(
                "gate.invalid_arguments",
                f"{gate.tool} has no argument {name!r}.{suggest(name, schema['properties'])}",
            )
    shown = plain_arguments(edits) if isinstance(edits, dict) else edits
    _conform(shown, schema, "gate.invalid_arguments", "The arguments")
    return replace(decision, arguments=edits)


def _conform(value: Any, schema: dict[str, Any], code: str, what: str) -> None:
    if problem := schema_problem(value, schema, formats=True):
        raise OncewardError(code, f"{what} cannot be used: {problem}. The gate is still open.")
