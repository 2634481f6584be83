"""What a resume changes, and the rows that hand a line from one run to the next."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from onceward.engine.runtime import Runtime
from onceward.engine.snapshots import Known, LineSnapshot
from onceward.engine.versions import version_of
from onceward.errors import OncewardError, suggest
from onceward.journal.gates import Gates, put_gate
from onceward.journal.runs import (
    CANCEL,
    RunRow,
)
from onceward.records import ENDED, OPEN, Budget, Usage
from onceward.stores.protocol import (
    Remove,
    Write,
)
from onceward.values.keys import new_id
from onceward.workflows.programs import Program

_BLANK: dict[str, Any] = {
    "output": None,
    "spilled": [],
    "error": None,
    "usage": Usage(),
    "saved": Usage(),
    "ended_at": None,
    "wakes_at": None,
    "waiting": "",
    "unwinding": False,
    "parked_by": "",
    "has_no_handlers": False,
    "awaits": [],
    "stalls": 0,
    "deaths": 0,
    "refusal": None,
    "resumed_as": None,
    "started_by": "",
}


class Revision(Struct, frozen=True):
    """What a resume changes."""

    arguments: dict[str, Any] | None = None
    recheck: bool = False
    redo: Sequence[str] = ()
    budget: Budget | None = None
    program: Program[Any] | None = None
    fields: dict[str, Any] = {}
    """Other fields of the new run's row."""
    keep: bool = False
    only: str | None = None
    """A run that must still be its line's newest."""


def successor(runtime: Runtime, source: RunRow, program: Program[Any], asked: Revision) -> RunRow:
    now = max(runtime.clock.now(), math.nextafter(source.created_at, math.inf))
    ended = source.status in ENDED
    arguments = source.arguments
    if asked.arguments is not None:
        arguments = program.revise_arguments(arguments, asked.arguments)
        if asked.keep and any(arguments.get(n) != old for n, old in source.arguments.items()):
            raise OncewardError(
                "run.cannot_keep",
                "The recorded turns were made for other arguments, so they cannot stand. "
                "Resume with new arguments or with keep, but not with both.",
            )
    takes_model = (runtime.model and not source.fork) or not source.model
    revised = ended or asked.recheck or asked.redo
    run = replace(
        source,
        id=new_id(),
        workflow=program.name,
        version=version_of(program),
        file=program.file_for(source),
        created_at=now,
        resumed_from=source.id,
        arguments=arguments,
        model=runtime.model_name() if takes_model else source.model,
        budget=asked.budget or source.budget,
        deadline=now + source.timeout if ended and source.timeout else source.deadline,
        retry_from=now if ended else source.retry_from,
        recheck_from=now if asked.recheck else source.recheck_from,
        redo_from=source.redo_from | dict.fromkeys(asked.redo, now),
        revised_at=now if revised else source.revised_at,
        **_BLANK | asked.fields,
    )
    program.identify(run)
    return run


def supersede(source: RunRow, run: RunRow, gates: Gates) -> list[Write]:
    """The writes that hand the line to `run`. `gates` becomes what they will make it."""
    writes: list[Write] = []
    for gate in gates.open():
        writes.append(put := put_gate(replace(gate, run_id=run.id), gates.revision(gate.id)))
        gates.wrote(put)
    source.resumed_as = run.id
    if source.status in OPEN:
        source.error = None
        source.status, source.ended_at = "superseded", run.created_at
        source.waiting, source.wakes_at = "", None
        writes.append(Remove(CANCEL, source.id))
    # Written even when unchanged, so that a run which moved on meanwhile is a conflict.
    return [*writes, *source.put()]


def with_labels_checked(known: Known, asked: Revision) -> Known:
    if asked.redo:
        records = known.index.records.values()
        labels = {name for record in records for name in (record.label, record.name) if name}
        for label in set(asked.redo) - labels:
            raise OncewardError(
                "run.unknown_label",
                f"No agent, step or tool of this line is called {label!r}."
                + suggest(label, labels),
            )
    return known


def is_unwinding(run: RunRow, snapshot: LineSnapshot, asked: Revision) -> bool:
    """Whether it was stopped and its cleanup is unfinished. That takes no revision but `keep`."""
    own = (entry for entry in snapshot.entries if entry.part == run.id)
    found = run.status in OPEN and (run.unwinding or any(x.kind == "cancelled" for x in own))
    if found and (asked.arguments or asked.recheck or asked.redo or asked.budget):
        raise refusal_while_cancelling(run)
    return found


def refusal_while_cancelling(run: RunRow) -> OncewardError:
    return OncewardError(
        "run.cancelling",
        f"Run {run.id} was stopped, and its cleanup is unfinished. Resume it as it is, "
        "or give the cleanup up with: onceward cancel --force",
    )
