"""Everything that going on with a line needs, from one read of the store."""

from __future__ import annotations

import asyncio
from typing import NamedTuple

from msgspec import Struct

from onceward.journal.gates import GATE, GATE_NEWS, Gates
from onceward.journal.runs import CANCEL, RUN, RunRow, run_of
from onceward.replay.index import ReplayIndex
from onceward.stores.protocol import Entry, Lease, Query, Store


class Known(Struct):
    """What an execution starts from."""

    index: ReplayIndex
    gates: Gates
    cancelling: bool = False


class LineSnapshot(NamedTuple):
    lease: Lease | None
    run: RunRow | None
    """The newest, without the fields that are stored apart."""
    gates: Gates
    cancelling: list[str]
    """The runs that were asked to stop."""
    entries: list[Entry]

    def copy(self) -> LineSnapshot:
        """For another `known_to`. The gates are shared."""
        return self._replace(entries=list(self.entries))

    async def known_to(self, run: RunRow) -> Known:
        """The line as `run` sees it. This empties `entries`, so it can be called only once."""
        return Known(await ReplayIndex.of(self.entries, run), self.gates, run.id in self.cancelling)


async def snapshot_of(store: Store, scope: str, line: str) -> LineSnapshot:
    newest = Query(RUN, line, newest_first=True, limit=1)
    wanted = newest, Query(GATE, line), Query(GATE_NEWS, line), Query(CANCEL, line)
    found = await store.snapshot(scope, line, wanted)
    (runs, decisions, news, requests), gates = found.rows, Gates()
    gates.news.update(row.key for row in news)
    for count, row in enumerate(decisions, 1):
        gates.learn(row)
        if count % 1000 == 0:
            await asyncio.sleep(0)
    run = run_of(runs[0]) if runs else None
    return LineSnapshot(found.lease, run, gates, [row.key for row in requests], found.entries)
