"""Checks an answer or edited arguments against their real types, before the decision is stored."""

from __future__ import annotations

import copy
from typing import Any

from onceward.agents.waiting import ChildRuns
from onceward.engine.runtime import Runtime
from onceward.engine.snapshots import snapshot_of
from onceward.engine.warm import runs_code_of
from onceward.errors import OncewardError
from onceward.execution.preview import DryRun
from onceward.journal.leases import lease_of
from onceward.journal.runs import newest_run
from onceward.records import Gate
from onceward.values.codecs import summarise
from onceward.workflows.programs import Program


async def check_values(
    runtime: Runtime, scope: str, gate: Gate, program: Program[Any] | None = None
) -> None:
    """`gate` holds its decision. Without the code it passes, and the run reopens it if need be."""
    assert gate.decision
    is_answer = gate.decision.verdict == "answer" and gate.kind != "budget"
    if gate.plain_answer or not (is_answer or gate.decision.arguments):
        return
    try:
        if not await _check_in_memory(runtime, scope, gate, program):
            await _check_by_replay(runtime, scope, gate, program)
    except ValueError as error:
        problem = f"cannot be used, so the gate is still open: {summarise(error)}"
        if is_answer:
            raise OncewardError("gate.invalid_answer", f"The answer {problem}") from None
        raise OncewardError("gate.invalid_arguments", f"The arguments {problem}") from None


async def _check_in_memory(
    runtime: Runtime, scope: str, gate: Gate, program: Program[Any] | None
) -> bool:
    """Returns False unless the call that waits at the gate is warm."""
    if not runtime.warm.has(scope, gate.line):
        return False
    store = runtime.store
    lease, run = await lease_of(store, scope, gate.line), await newest_run(store, scope, gate.line)
    if not run or not (execution := runtime.warm.find(lease, run)):
        return False
    program, call = program or runtime.programs.find(run), execution.call_at(gate.id)
    if not (program and call and gate.decision and runs_code_of(execution, program)):
        return False
    copy.copy(call).accept(gate.decision)  # A call keeps the edits that it accepts.
    return True


async def _check_by_replay(
    runtime: Runtime, scope: str, gate: Gate, program: Program[Any] | None
) -> None:
    snapshot = await snapshot_of(runtime.store, scope, gate.line)
    run = await snapshot.run.fill(runtime.store, scope) if snapshot.run else None
    if run and (program := program or runtime.programs.find(run)):
        known, workload = await snapshot.known_to(run), runtime.workload(program, run, ChildRuns())
        await DryRun(run, known.index, known.gates, runtime.clock, workload).check(gate)
