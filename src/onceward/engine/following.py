"""Following a run: its stored events from a cursor, with the live ones among them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from typing import Literal

from onceward.engine.feeds import EventBatch, Inbox
from onceward.engine.reports import Position, position
from onceward.engine.runtime import Runtime
from onceward.journal.runs import RunRow
from onceward.records import Event

Until = Literal["ended", "parked", "now"]


async def follow_in_batches(
    runtime: Runtime, scope: str, run: RunRow, start: Position, until: Until, brief: bool = False
) -> AsyncGenerator[EventBatch, None]:
    """With `brief`, stored events come without their arguments and results."""
    status, announced = "", set[str]()
    while True:
        reader, inbox = await runtime.readers.of(scope, run), Inbox(start, until != "now")
        with runtime.feeds.join(scope, run, reader, inbox) as feed:
            while update := await inbox.get():
                while update.batches:
                    batch = update.batches.popleft()
                    yield batch if brief else await batch.in_full(feed.reader)
                    start = position(batch.cursor) if batch.cursor else start
                    if update.batches:
                        await asyncio.sleep(feed.pause_after(batch))
                run, state = update.run, [x for x in update.gates if x.text not in announced]
                announced.update(gate.text for gate in state)
                if run.status != status:
                    status, error, now = run.status, str(run.error or ""), runtime.clock.now()
                    state += [Event(type="status", run_id=run.id, at=now, text=status, error=error)]
                if state:
                    yield EventBatch(state)
                if until == "now" or (update.settled and (until == "parked" or status != "parked")):
                    return
