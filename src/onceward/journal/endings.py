"""What commits together with a run's ending."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from onceward.journal.gates import GATE, Gates
from onceward.journal.notices import Notices
from onceward.journal.runs import CANCEL, RUN, RunRow
from onceward.journal.writer import commit, is_store_failure, patiently, unless_conflict
from onceward.records import ENDED
from onceward.stores.protocol import Conflict, Lease, Query, Release, Remove, Store, Write

log = logging.getLogger("onceward")
MAX_CONFLICTS = 100

Ending = Callable[[str, RunRow], Awaitable[Sequence[Write]]]
"""Given the scope and a run that has completed, failed or been cancelled: writes to commit with it.

It is asked again after a conflict, so it reads afresh and changes nothing itself.
"""


class Endings(NamedTuple):
    hooks: Sequence[Ending]
    notices: Notices

    async def writes(self, scope: str, run: RunRow) -> list[Write]:
        """For a run that has ended or diverged. A hook that raises fails a run that has not."""
        writes = self.notices.of("run.ended", run.id)
        for hook in self.hooks if run.status in ENDED else ():
            try:
                writes += await hook(scope, run)
            except Exception as error:
                if is_store_failure(error) or run.status == "completed":
                    raise
                log.exception("Run %s ends without the writes of a hook that raised", run.id)
        return writes

    async def commit(self, store: Store, lease: Lease, run: RunRow, timeout: float) -> None:
        """Store an ended run that has no writer, and free its lease."""
        scope = lease.scope

        async def prepare() -> list[Write]:
            # A write that timed out may have moved the row since.
            row = await store.get(scope, RUN, run.id)
            run.rev = row.rev if row else 0
            gates = await open_gates(store, scope, run.line)
            closing = [*map(gates.withdrawal, gates.open()), *await self.writes(scope, run)]
            return [*closing, Remove(CANCEL, run.id), *run.put(), Release()]

        for _ in range(MAX_CONFLICTS):
            batch = lease.batch(await patiently(prepare, timeout))
            if await unless_conflict(commit(store, batch, timeout)):
                run.rev += 1
                return
        raise Conflict(f"A row that run {run.id} writes as it ends")


async def open_gates(store: Store, scope: str, line: str) -> Gates:
    gates = Gates()
    for row in await store.find(scope, Query(GATE, parent=line, state="open")):
        gates.learn(row)
    return gates
