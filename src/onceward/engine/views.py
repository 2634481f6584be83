"""Runs as callers see them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from onceward.engine.presence import offered
from onceward.engine.runtime import Runtime
from onceward.errors import OncewardError
from onceward.journal.endings import open_gates
from onceward.journal.leases import is_available
from onceward.journal.runs import RunRow, newest_run
from onceward.records import OPEN, UNFINISHED, Gate, Run
from onceward.stores.protocol import Lease, Store
from onceward.values.codecs import plain, plain_arguments
from onceward.workflows.programs import Program


async def views(
    runtime: Runtime,
    scope: str,
    runs: Sequence[RunRow],
    *,
    raw: bool = False,
    program: Program[Any] | None = None,
) -> list[Run[Any]]:
    """With `raw`, an output stays JSON data. So does one whose workflow is not loaded."""
    store = runtime.store
    unsettled = [(scope, run.line) for run in runs if run.status in UNFINISHED]
    leases = {lease.line: lease for lease in await store.leases(unsettled)} if unsettled else {}
    due = [run for run in runs if _needs_worker(run, leases.get(run.line))]
    topics = await offered(store, scope) if due else set()
    waits = {run.id: _waiting(run, leases.get(run.line), topics) for run in due}
    found = []
    for run in runs:
        gates: list[Gate] = []
        if run.status in OPEN and run.epoch:
            shown = await _open_gates(runtime, scope, run, leases.get(run.line))
            gates = [gate for gate in shown if gate.run_id == run.id]
        gates += await _awaited_gates(store, scope, run)
        output = plain(run.output)
        if (
            run.status == "completed"
            and not raw
            and (typed := program or runtime.programs.find(run))
        ):
            with contextlib.suppress(ValueError, OncewardError):
                output = typed.output_of(run.output)
        waiting, lease = waits.get(run.id, run.waiting), leases.get(run.line)
        if run.status == "parked" and lease and not is_available(lease):  # It is being taken.
            waiting = "waiting for a worker to take it"
        found.append(replace(bare_view(run), output=output, gates=gates, waiting=waiting))
    return found


def bare_view(run: RunRow) -> Run[Any]:
    """What its row says, without its output and its gates."""
    return Run(
        id=run.id,
        line=run.line,
        workflow=run.workflow,
        status=run.status,
        output=None,
        error=run.error,
        usage=run.usage,
        saved=run.saved,
        resumed_from=run.resumed_from,
        resumed_as=run.resumed_as,
        forked_from=run.fork.source if run.fork else None,
        key=run.definition.key if run.definition else "",
        arguments=plain_arguments(run.arguments or {}),
        owner=run.owner,
        started_by=run.started_by or run.owner,
        tags=run.tags,
        batch=run.batch,
        created_at=run.created_at,
        ended_at=run.ended_at,
        wakes_at=run.wakes_at,
        waiting=run.waiting,
        signals=run.signals if run.status == "parked" else [],
        restarts=run.restarts,
        file=run.file,
        cwd=run.cwd,
        version=run.version,
    )


async def _open_gates(runtime: Runtime, scope: str, run: RunRow, lease: Lease | None) -> list[Gate]:
    """A warm run knows them, unless its line has been woken since it parked."""
    warm = runtime.warm.find(lease, run)
    if warm and lease and lease.signals == warm.state.signals_seen:
        return warm.gates.open()
    return (await open_gates(runtime.store, scope, run.line)).open()


async def _awaited_gates(store: Store, scope: str, run: RunRow) -> list[Gate]:
    """The open gates of the lines that a parked run waits for, at any depth."""
    gates: list[Gate] = []
    lines = list(run.awaits) if run.status == "parked" else []
    for line in lines:  # The list grows as children are found.
        gates += (await open_gates(store, scope, line)).open()
        child = await newest_run(store, scope, line)
        if child and child.status == "parked":
            lines += [other for other in child.awaits if other not in lines]
    return gates


def _needs_worker(run: RunRow, lease: Lease | None) -> bool:
    """The lease was read after the row, so it may show that the run has moved on."""
    due = lease is not None and lease.due_in is not None and lease.due_in <= 0
    if run.status == "running" and lease:
        return is_available(lease) if lease.holder else due and lease.epoch != run.epoch
    return run.status == "queued" or (run.status == "parked" and due)


def _waiting(run: RunRow, lease: Lease | None, topics: set[str]) -> str:
    """Why a run that needs a worker has none."""
    topic = lease.topic if lease else run.workflow
    # A worker that looked at a queued run and left it has said why.
    reason = run.waiting if run.status == "queued" else ""
    if topic != run.workflow:
        # The run was set aside for the workers that have its very definition.
        if topic in topics:
            return "waiting for a worker to take it"
        if reason:
            return reason
    if topic in topics:
        needs = reason or "waiting for a worker to take it"
    else:
        needs = (
            f"no worker has this workflow; start a worker that has {run.workflow} and serves this "
            "scope (--scope, or --all-scopes), or resume it"
        )
        needs = f"{reason.rstrip('.')}; now {needs}" if reason else needs
    needs = f"stopped, and its cleanup has yet to run; {needs}" if run.unwinding else needs
    return f"its owner is gone; {needs}" if run.status == "running" else needs
