"""What the watchdog does for an engine whose loop is blocked, over a connection of its own."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import threading
from collections.abc import Awaitable, Callable

from onceward.engine.children import Children
from onceward.engine.presence import live_offers
from onceward.engine.runtime import Runtime
from onceward.errors import OncewardError
from onceward.journal.runs import newest_run
from onceward.replay.calls import Execution
from onceward.stores.protocol import Conflict, LeaseLost, Release, Reopenable, Store
from onceward.values.stored_errors import failure_of

Errand = Callable[[Runtime], Awaitable[None]]
"""It is given a copy of the engine's runtime, with a store for the errand's own thread."""


class StandIn:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._thread: threading.Thread | None = None

    def send(self, errand: Errand) -> bool:
        """Run `errand` on another thread. Returns False if the last one is not over."""
        store = self._runtime.store
        if not isinstance(store, Reopenable) or (self._thread and self._thread.is_alive()):
            return False

        async def run() -> None:
            with contextlib.suppress(OncewardError):  # The heartbeat reports a store that is away.
                another = await store.open_another()
                try:
                    await errand(self._runtime_on(another))
                finally:
                    await another.close()

        self._thread = threading.Thread(
            target=lambda: asyncio.run(run()), name="onceward-stand-in", daemon=True
        )
        self._thread.start()
        return True

    def _runtime_on(self, store: Store) -> Runtime:
        spare = copy.copy(self._runtime)
        spare.store, spare.endings = store, []
        Children(spare)
        return spare


async def fail_blocker(execution: Execution | None, error: OncewardError, runtime: Runtime) -> None:
    """Fail a run whose code cannot be interrupted, so that no other worker takes it up."""
    for task, supervisor in list(runtime.supervisors.items()):
        if supervisor.execution is execution:
            run = supervisor.run.changed()
            await runtime.end(runtime.tasks[task], run, "failed", failure_of(error))
            supervisor.run = run


async def give_up_unbegun(
    blocker: tuple[str, str] | None, is_blocked: Callable[[], bool], runtime: Runtime
) -> None:
    """Leave to other workers the runs that this process has claimed and not begun.

    `blocker` is the scope and the workflow of the run that blocks. Runs of that workflow stay,
    since they might block those workers too.
    """
    store = runtime.store
    if len(await live_offers(store)) <= len(runtime.workers):
        return
    tasks = {(x.scope, x.line, x.epoch): task for task, x in list(runtime.tasks.items())}
    for lease in [x for holder in list(runtime.claimants) for x in await store.held(holder)]:
        task = tasks.get((lease.scope, lease.line, lease.epoch))
        supervisor = runtime.supervisors.get(task) if task else None
        if supervisor and supervisor.execution.has_begun:
            continue
        run = await newest_run(store, lease.scope, lease.line)
        if not is_blocked():
            return
        if not run or (lease.scope, run.workflow) == blocker:
            continue
        with contextlib.suppress(Conflict, LeaseLost):
            if run.epoch != lease.epoch:
                # If the loop wakes and marks the run as running first, the row's write conflicts.
                await runtime.commit(lease.scope, *run.put(), Release(0), fence=lease)
            elif task and runtime.halt(task):
                await runtime.put_off(lease, run, 0.0, "")
