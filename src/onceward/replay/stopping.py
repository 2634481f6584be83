"""Whether the code at hand can clean up after a run that is being stopped."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onceward.journal.entries import IndexedRecord
from onceward.journal.gates import Gates
from onceward.journal.signals import SIGNAL
from onceward.records import Failure
from onceward.replay.calls import ReplayedCall
from onceward.replay.explain import Departure
from onceward.replay.index import ReplayIndex


def must_clean_up(index: ReplayIndex) -> bool:
    """Whether the run has `finally` blocks of a user's, and an effect that they may undo."""
    if not index.run.has_users_body or index.run.has_no_handlers:
        return False
    effects = (record.effect in ("once", "idempotent") for record in index.records.values())
    return bool(index.executions.all) or any(effects)


def without_cleanup(failure: Failure, why: str) -> Failure:
    message = f"{failure.message} Its `finally` blocks may not have run: {why}."
    return Failure(failure.code, message)


def cleanup_failure(departure: Departure, run_id: str) -> Failure:
    """The error of a stopped run whose cleanup waits for code that matches."""
    return Failure(
        "workflow.diverged",
        "The run was stopped, but its cleanup has not run, since the code no longer matches the "
        f"recorded {departure.call}: {departure.detail}. A worker with the earlier code would "
        f"finish it. If only a prompt was edited, so would: onceward resume {run_id} --keep. "
        f"To end it without its cleanup: onceward cancel {run_id} --force",
    )


def missed_wait(
    index: ReplayIndex, gates: Gates, requested: Sequence[ReplayedCall]
) -> Departure | None:
    """Something that the run waits for, and that the code has not come to.

    A call that was inserted before it would run in a recovery, but not after a cancel.
    """
    for wait in _missed_waits(index, gates, requested):
        return Departure(wait, "the workflow does not come to it")
    return None


def _missed_waits(
    index: ReplayIndex, gates: Gates, requested: Sequence[ReplayedCall]
) -> Iterator[str]:
    run, records = index.run, index.records.values()
    asked = {call.gate_id(kind) for call in requested for kind in ("approval", "question")}
    passed = {record.name: record.at for record in records}
    for gate, _ in gates.known.values():
        is_used = gate.decision and passed.get(gate.tool, 0) >= gate.opened_at
        if gate.run_id != run.id or gate.state == "withdrawn" or is_used or gate.kind == "budget":
            continue
        # The ids of the other kinds depend on what the call finds once it is live.
        by_id = gate.kind in ("approval", "question")
        calls = (call for call in requested if call.doubt or not by_id)
        if gate.id not in asked and not any(call.name == gate.tool for call in calls):
            yield f"{gate.kind} gate of {gate.tool}"
    keys = {call.key for call in requested}
    for key, (timer, begin) in index.timers.items():
        if begin.created_at == run.created_at and timer.state == "parked" and key not in keys:
            yield "timer"
    receipts: list[ReplayedCall | IndexedRecord] = [*requested, *records]
    heard = {call.arguments["signal"] for call in receipts if call.kind == SIGNAL}
    yield from (f"wait for the signal {name}" for name in run.signals if name not in heard)
