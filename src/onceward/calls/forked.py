"""A fork never acts on the world unasked: an effect takes its source's result, or is gated."""

from __future__ import annotations

from collections.abc import Iterable

from onceward.calls.repeats import deny
from onceward.execution.context import Call, CallContext
from onceward.journal.entries import IndexedRecord


def take_recorded(context: CallContext) -> bool:
    """In a fork, give the call the result of an identical effect of the source, if there is one."""
    call, fork, index = context.call, context.run.fork, context.index
    if fork is None or call.doubt:
        return False
    # Once the fork has run this call itself, the usual rules for a repeat apply.
    latest = index.executions.all.get(index.latest.get(call.key, 0))
    if latest and latest.run.created_at >= fork.at:
        return False
    found = next((x for x in _candidates(context) if _is_identical(call, x, fork.at)), None)
    if found is None:
        return False
    record, found.taken = context.record, True
    record.value, record.token, record.edited = found.value, found.token, found.edited
    record.error, record.handled, record.changed = found.error, found.handled, found.changed
    record.drift = found.drift
    record.why = "the fork took the result of its source"
    if found.intent:
        record.intent = found.intent
        index.executions.close(found.intent)
    return True


def _candidates(context: CallContext) -> Iterable[IndexedRecord]:
    """The call's own records, then those of other branches. Each execution goes to one call."""
    call, index = context.call, context.index
    yield from reversed(index.earlier.get(call.key, ()))
    for record in index.earlier_by_spec.get(call.spec, ()):
        intent = index.executions.all.get(record.intent)
        if not record.taken and (not intent or index.executions.is_open(intent)):
            yield record


def _is_identical(call: Call, record: IndexedRecord, forked_at: float) -> bool:
    has_result = not record.lost and (record.error is None or record.handled)
    if record.run.created_at >= forked_at or not has_result or call.mismatch(record):
        return False
    try:
        if not record.error:
            call.decode(record)
    except ValueError:
        return False
    return True


def fork_message(call: Call) -> str:
    """Why the call needs approval, if it is made in a fork."""
    fork = call.site.execution.run.fork
    if fork is None:
        return ""
    return (
        f"This is a fork of run {fork.source}, and no recorded result stands for this call of "
        f"{call.name}. If it is approved, it really runs."
    )


async def may_act(context: CallContext) -> bool:
    """For a call that has no approval gate of its own. If it may not, its record holds a denial."""
    if not (message := fork_message(context.call)):
        return True
    gate = context.call.new_gate("approval", message)
    if (decision := await context.ask(gate)).verdict != "approve":
        deny(context.record, decision)
    return decision.verdict == "approve"
