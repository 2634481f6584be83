"""Attempts that gave a function no result: a request failed, or the function stopped waiting.

The function may have caught that and taken another path, which a person may now be deciding on.
So until the run has ended, each such attempt comes out the same way, and is not made again.
"""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Any

from onceward.execution.context import Call, CallContext
from onceward.journal.entries import IndexedRecord
from onceward.replay.calls import Execution
from onceward.replay.index import PART_OF_STEP
from onceward.values.keys import new_id


class GaveUp(Call):
    """Records that the function cancelled a live call, as `asyncio.wait_for` does."""

    kind = "abandon"
    effect = "pure"
    name = "stopped waiting"
    needs_slot = False

    def __init__(self, call: Call, seconds: float) -> None:
        """The function had run for `seconds`, so its timeout is no longer than that."""
        self.spec, self.arguments = new_id(), {"for": call.name}
        self._value = {"key": call.key, "seconds": round(seconds, 3)}

    async def perform(self, context: CallContext) -> Any:
        # No call of a replay asks for this record, so it needs no reason for being new.
        context.record.effect, context.record.why = PART_OF_STEP, ""
        return self._value


def is_giving_up(record: IndexedRecord) -> bool:
    return record.kind == GaveUp.kind


def key_of(record: IndexedRecord) -> str:
    """The key of the call that it is about."""
    return str(record.value["key"]) if is_giving_up(record) else record.key


def standing_setbacks(
    records: list[IndexedRecord], execution: Execution
) -> dict[str, deque[IndexedRecord]]:
    """By the call's key, oldest first. `records` are one function's, in the journal's order."""
    run, found = execution.run, defaultdict[str, deque[IndexedRecord]](deque)
    answered = ""
    for record in reversed(records):
        key = key_of(record)
        if is_giving_up(record):  # An edit may have changed the timeout.
            stands = record.run.created_at == run.created_at or execution.has_version_of(record.run)
        elif record.kind == "model" and record.error:
            stands = "response" in (record.value or ())
        else:
            answered = key if record.kind == "model" else ""
            continue
        # Attempts that led straight to a reply, as an SDK's retries do, changed no path.
        answered = key if key == answered else ""
        is_retried = record.run.created_at < max(run.retry_from, run.revised_at)
        if stands and not (answered or is_retried):
            found[key].appendleft(record)
    return found
