"""Replacing a line's journal with a fresh one, in one commit, for a run that restarts.

The run keeps its id. If its process dies before that commit, a replay comes to the restart again.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from onceward.agents.batches.rows import batches_of
from onceward.agents.budget import Meter
from onceward.engine.snapshots import snapshot_of
from onceward.engine.worktrees import erase_worktrees, worktrees_in
from onceward.execution.restarts import Restart
from onceward.journal.entries import Restarted, split
from onceward.journal.gates import GATE, Gates
from onceward.journal.runs import RunRow
from onceward.journal.signals import StoredSignal
from onceward.journal.writer import commit, patiently
from onceward.jsontext import dumps
from onceward.stores.protocol import Append, Drop, Lease, Remove, Store, Write
from onceward.values.keys import identifier


async def start_afresh(
    store: Store,
    lease: Lease,
    run: RunRow,
    restart: Restart,
    spare: Sequence[StoredSignal],
    now: float,
    timeout: float,
) -> RunRow:
    """`spare` are the signals that left the store and that the body was not given."""
    scope, line = lease.scope, lease.line
    snapshot = await patiently(partial(snapshot_of, store, scope, line), timeout)
    batches = await patiently(partial(batches_of, store, scope, line), timeout)
    worktrees, index = worktrees_in(line, snapshot.entries), (await snapshot.known_to(run)).index
    # Positions go on rising, so that cursors stay valid and no two journals share a root.
    position = index.last + 1
    root = f"/{identifier(line, position)[:16]}"
    carried = Restarted(root, now, index.paid, Meter(run, index).spent, restart.sessions)
    successor = run.changed(
        arguments=restart.arguments,
        spilled=[],
        restarts=run.restarts + 1,
        first_work=run.work(),
        usage=index.paid.get(run.id, run.usage),
        refusal=None,
        stalls=0,
        deaths=0,
    )
    writes: list[Write] = [
        Drop(line),
        Append(line, split(position, run.id, "restarted", dumps(carried))),
        *(Drop(f"{run.id}.{field}") for field in run.spilled),
        *successor.put("arguments"),
        *_gate_removals(snapshot.gates),
        *(signal.put(line) for signal in spare),
        *(write for row in batches if row.state == "closed" for write in row.removal()),
    ]
    await commit(store, lease.batch(writes), timeout)
    successor.rev += 1
    await erase_worktrees(worktrees)
    return successor


def _gate_removals(gates: Gates) -> list[Write]:
    """An answer that raised a budget stays, since the budget goes on."""
    return [
        Remove(GATE, gate.id)
        for gate, _ in gates.known.values()
        if not (gate.kind == "budget" and gate.decision)
    ]
