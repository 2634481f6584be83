"""Which record, if any, may stand for a call."""

from __future__ import annotations

from onceward.journal.entries import IndexedIntent, IndexedRecord
from onceward.replay.calls import ReplayedCall
from onceward.replay.index import ReplayIndex

_HISTORY_CHANGED = "what came before it changed"


def match(index: ReplayIndex, call: ReplayedCall) -> IndexedRecord | None:
    """The record to reuse. If there is none, the call's `why`, `previous` and `doubt` are set."""
    record = index.own.get(call.key)
    if record is not None:
        # A recovery accepts an edit to a step's body, but never another step's record.
        call.why = call.mismatch(record) if follows_the_same(call, record) else _HISTORY_CHANGED
        call.previous = record if call.why else None
        return None if call.why else record
    for doubt in reversed(index.doubts.get(call.key, ())):
        if follows_the_same(call, doubt) and not call.mismatch(doubt):
            index.take_doubt(doubt)
            call.doubt, call.why = doubt, "it was started, and its result was never recorded"
            return None
    for record in reversed(index.earlier.get(call.key, ())):
        if record.key != call.key and (record.taken or record.key in index.own):
            continue  # This run has kept it for an edited call.
        comparable = follows_the_same(call, record)
        why = call.mismatch(record) if comparable else _HISTORY_CHANGED
        if not why:
            call.why = _why_stale(index, call, record)
            call.previous = record if call.why else None
            return None if call.why else record
        if call.previous is None:
            call.previous, call.why = record, why
    return None


def follows_the_same(call: ReplayedCall, stored: IndexedRecord | IndexedIntent) -> bool:
    """Whether all that came before it, as far as the call depends on that, is the same."""
    if call.effect == "pure":
        return True
    return stored.history == call.history or (call.is_narrow and stored.basis == call.basis)


def _why_stale(index: ReplayIndex, call: ReplayedCall, record: IndexedRecord) -> str:
    run, recorded_at = index.run, record.run.created_at
    if record.void:
        return "a later effect overtook it"
    if record.lost:
        return "its result was too large to store"
    if record.failed and recorded_at < run.retry_from:
        call.is_retry = True
        return "it failed before"
    if run.redo_from:
        for label in (call.site.label, call.name):
            if recorded_at < run.redo_from.get(label, 0):
                return f"{label} is being redone"
    if record.effect != call.effect:
        return f"its effect changed from {record.effect} to {call.effect}"
    why = call.outdates(record)
    if not why and call.effect == "read" and index.is_unchecked(record):
        call.is_recheck = True
        return "reads are being rechecked"
    return why
