"""Cancelling a run: its body is unwound where its code is, unless it has nothing to undo."""

from __future__ import annotations

import asyncio

from onceward.clock import growing_pauses
from onceward.engine.launcher import Launcher
from onceward.engine.presence import offered
from onceward.engine.programs import is_offered
from onceward.engine.revisions import (
    Revision,
    is_unwinding,
)
from onceward.engine.snapshots import snapshot_of
from onceward.errors import clamp
from onceward.journal.leases import is_available
from onceward.journal.runs import (
    RunRow,
    cancel_reason,
    cancel_request,
    newest_run,
)
from onceward.journal.writer import retry_conflicts
from onceward.records import OPEN, Failure
from onceward.replay.stopping import must_clean_up, without_cleanup
from onceward.stores.protocol import (
    Conflict,
    Lease,
    Release,
    Write,
)


async def cancel_and_wait(launcher: Launcher, line: str, by: str, force: bool = False) -> None:
    """Return once the newest run has ended or its cleanup is waiting, or after a while."""
    pauses, loop = growing_pauses(0.002, 0.05), asyncio.get_running_loop()
    give_up_at = loop.time() + launcher.runtime.timing.cancel_grace + 5
    while loop.time() < give_up_at:
        await asyncio.shield(cancel(launcher, line, by, force))
        run = await newest_run(launcher.store, launcher.scope, line)
        if not run or run.status not in OPEN:
            return
        if run.unwinding and run.status in ("parked", "diverged") and not force:
            return
        await asyncio.sleep(next(pauses))


@retry_conflicts
async def cancel(launcher: Launcher, line: str, by: str, force: bool = False) -> None:
    """Ask the line's newest run to stop. If nothing can unwind it, end it here.

    A run that may have an effect to undo waits for a process with its code, unless forced.
    """
    store, scope = launcher.store, launcher.scope
    failure = Failure("run.cancelled", f"Cancelled by {clamp(by)}.")
    seen, run = await launcher.lease(line), await launcher.head(line)
    if run is None or run.status not in OPEN:
        return
    free, has_code = seen is None or is_available(seen), launcher.runtime.programs.find(run)
    if free and (force or not run.epoch):
        return await _end_here(launcher, seen, run, failure, "the cancel was forced")
    if free and not has_code:
        is_served = is_offered(run, await offered(store, scope))
        if not (is_served or await _owes_cleanup(launcher, run)):
            why = "no process had its code, and nothing was known to need undoing"
            return await _end_here(launcher, seen, run, failure, why)
        if run.status == "diverged" or not (is_served or run.unwinding):
            return await _leave_to_code(launcher, seen, run, failure, is_served)
    if not await cancel_reason(store, scope, run.id):
        # An ending removes the request, so the run may just have obeyed an earlier one.
        now = await newest_run(store, scope, line)
        if not now or now.id != run.id or now.status not in OPEN:
            raise Conflict(f"Run {run.id}")
        await launcher.runtime.commit(scope, *await cancel_request(store, scope, run, failure))
    if free and has_code and (task := await launcher.recover(line)):
        await asyncio.wait([task])


async def _owes_cleanup(launcher: Launcher, run: RunRow) -> bool:
    if run.unwinding:
        return True
    snapshot = await snapshot_of(launcher.store, launcher.scope, run.line)
    if is_unwinding(run, snapshot, Revision()):
        return True
    return must_clean_up((await snapshot.known_to(run)).index)


async def _hold(launcher: Launcher, seen: Lease | None, run: RunRow, *writes: Write) -> Lease:
    """Writing the row with the grant shows that it is still as it was read."""
    lease = await launcher.acquire(seen, run.changed(), lambda: [*writes, *run.put()])
    run.rev += 1
    return lease


async def _end_here(
    launcher: Launcher, seen: Lease | None, run: RunRow, failure: Failure, why: str
) -> None:
    if run.epoch and run.has_users_body:
        failure = without_cleanup(failure, why)
    await launcher.runtime.end(await _hold(launcher, seen, run), run, "cancelled", failure)


async def _leave_to_code(
    launcher: Launcher, seen: Lease | None, run: RunRow, failure: Failure, is_served: bool
) -> None:
    """Make a cancelled run due for any worker that has its workflow, now or later."""
    request = await cancel_request(launcher.store, launcher.scope, run, failure)
    lease = await _hold(launcher, seen, run, *request)
    run.status, run.unwinding = "queued" if is_served else "parked", not is_served
    run.waiting = "stopped, and its cleanup is waiting for a process that has its code"
    run.epoch, run.error, run.ended_at, run.wakes_at = lease.epoch, None, None, None
    await launcher.runtime.commit(launcher.scope, *run.put(), Release(0.0), fence=lease)
