"""Runs as callers see them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from onceward.engine.presence import offered
from onceward.errors import OncewardError
from onceward.journal.gates import GATE, gate_of
from onceward.journal.leases import is_available
from onceward.journal.runs import RunRow
from onceward.records import Gate, Run
from onceward.stores.protocol import Lease, Query, Store
from onceward.workflows.programs import Program, program_of


async def views(
    store: Store,
    scope: str,
    runs: Sequence[RunRow],
    *,
    raw: bool = False,
    program: Program[Any] | None = None,
) -> list[Run[Any]]:
    """With `raw`, an output stays JSON data. So does one whose workflow is not loaded."""
    unsettled = [(scope, run.line) for run in runs if run.status in ("running", "parked")]
    leases = {lease.line: lease for lease in await store.leases(unsettled)} if unsettled else {}
    due = [run for run in runs if _needs_worker(run, leases.get(run.line))]
    workflows = await offered(store, scope) if due else set()
    waits = {run.id: _waiting(run, run.workflow in workflows) for run in due}
    found = []
    for run in runs:
        gates: list[Gate] = []
        if run.status in ("running", "parked", "queued", "diverged") and run.epoch:
            rows = await store.find(scope, Query(GATE, parent=run.line, state="open"))
            gates = [gate for gate in map(gate_of, rows) if gate.run_id == run.id]
        output = run.output
        if run.status == "completed" and not raw and (typed := program or program_of(run)):
            with contextlib.suppress(ValueError, OncewardError):
                output = typed.output_of(output)
        found.append(
            Run(
                id=run.id,
                line=run.line,
                workflow=run.workflow,
                status=run.status,
                output=output,
                error=run.error,
                usage=run.usage,
                saved=run.saved,
                gates=gates,
                resumed_from=run.resumed_from,
                arguments=run.arguments or {},
                owner=run.owner,
                created_at=run.created_at,
                ended_at=run.ended_at,
                wakes_at=run.wakes_at,
                waiting=waits.get(run.id, run.waiting),
                file=run.file,
                cwd=run.cwd,
            )
        )
    return found


def _needs_worker(run: RunRow, lease: Lease | None) -> bool:
    if run.status == "running":
        return lease is not None and is_available(lease)
    due = lease is not None and lease.due_in is not None and lease.due_in <= 0
    return run.status == "queued" or (run.status == "parked" and due)


def _waiting(run: RunRow, is_offered: bool) -> str:
    needs = f"no worker has this workflow; start a worker that has {run.workflow}, or resume it"
    if is_offered:
        needs = (run.status == "queued" and run.waiting) or "waiting for a worker to take it"
    return f"its owner is gone; {needs}" if run.status == "running" else needs
