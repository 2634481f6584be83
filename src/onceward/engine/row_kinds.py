"""What a scope holds in its store, as export, import and deletion see it."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Callable, Iterable
from functools import reduce
from operator import getitem
from typing import NamedTuple

from msgspec.structs import replace

from onceward.agents.batches import rows as batches
from onceward.agents.budget_rows import BUDGET, SHARE, BudgetRow, lines_drawing_on
from onceward.agents.mail import MAIL
from onceward.agents.named.members import AGENT
from onceward.agents.roster import NAME
from onceward.agents.sessions import rows as sessions
from onceward.agents.sessions.tickets import TICKET
from onceward.engine.schedule_rows import SCHEDULE
from onceward.journal.gates import GATE, GATE_NEWS
from onceward.journal.keyed_effects import KEYED_EFFECT, stream_of
from onceward.journal.rows import unpack
from onceward.journal.runs import CANCEL, RUN, newest_run, run_of
from onceward.journal.signals import SIGNAL_KINDS
from onceward.jsontext import dumps, loads
from onceward.records import ENDED
from onceward.stores.protocol import Query, Row, Store

PAGE = 50
FINISHED = ENDED | {"superseded"}


class Kind(NamedTuple):
    of_line: bool
    """Its rows have a line as their parent, and move and go with that line. Any other row
    moves with its scope, and is never collected."""
    streams: Callable[[Row], Iterable[str]] = lambda row: ()
    """The streams that a row owns."""
    readers: Callable[[Row], Iterable[str]] = lambda row: ()
    """Other lines that may read a row. Its own line is not collected until they have finished."""
    scope_at: tuple[str, ...] = ()
    """Where a row's data names its scope, which an import rewrites."""


def _callers(row: Row) -> list[str]:
    run = run_of(row)
    return [*run.wakes, *filter(None, [run.agent_task.starter if run.agent_task else ""])]


KINDS: dict[str, Kind] = {
    RUN: Kind(True, lambda row: [f"{row.key}.{field}" for field in run_of(row).spilled], _callers),
    GATE: Kind(True),
    GATE_NEWS: Kind(True),
    CANCEL: Kind(True),
    **dict.fromkeys(SIGNAL_KINDS, Kind(True)),
    batches.BATCH: Kind(True, lambda row: batches.streams_of(row.key)),
    BUDGET: Kind(True),
    SHARE: Kind(True),
    TICKET: Kind(True),
    sessions.SESSION: Kind(False, sessions.streams_of),
    AGENT: Kind(False, scope_at=("entry", "scope")),
    NAME: Kind(False, scope_at=("scope",)),
    MAIL: Kind(False),
    SCHEDULE: Kind(False),
    KEYED_EFFECT: Kind(False, lambda row: [stream_of(row.key)]),
}
"""A kind that is not listed, such as a token, never leaves its store.

Erasure finds a kind that does not go with a line through `traces.BELONGS`.
"""


def streams_of(rows: Iterable[Row]) -> list[str]:
    return [stream for row in rows for stream in KINDS[row.kind].streams(row)]


def rehomed(row: Row, scope: str) -> Row:
    if not (path := KINDS[row.kind].scope_at):
        return row
    data = loads(row.data)
    reduce(getitem, path[:-1], data)[path[-1]] = scope
    return replace(row, data=dumps(data))


async def rows_of(store: Store, scope: str, line: str) -> list[Row]:
    """A line's rows, each kind's oldest first."""
    kinds = [name for name, kind in KINDS.items() if kind.of_line]
    return [row for kind in kinds for row in await store.find(scope, Query(kind, parent=line))]


async def is_needed(store: Store, scope: str, line: str, rows: Iterable[Row]) -> bool:
    """Whether an unfinished line waits for this one's result, or spends from its budget."""
    readers = set[str]()
    for row in rows:
        readers.update(KINDS[row.kind].readers(row))
        if row.kind == BUDGET:
            readers.update(await lines_drawing_on(store, scope, row.key, unpack(row, BudgetRow)))
    for reader in readers - {line}:
        if (run := await newest_run(store, scope, reader)) and run.status not in FINISHED:
            return True
    return bool(await store.find(scope, Query(AGENT, parent=line, limit=1)))


async def pages(store: Store, scope: str, kind: str, size: int = PAGE) -> AsyncIterator[list[Row]]:
    past = None
    while rows := await store.find(scope, Query(kind, past=past, limit=size)):
        yield rows
        past = rows[-1].at, rows[-1].key


async def lines_of(store: Store, scope: str, before: float = math.inf) -> AsyncIterator[list[str]]:
    """The lines whose oldest run was created by `before`, a page at a time."""

    async def is_oldest(run: Row) -> bool:
        oldest = Query(RUN, parent=run.parent, limit=1)
        return run.key == run.parent or [run.key] == [
            x.key for x in await store.find(scope, oldest)
        ]

    async for runs in pages(store, scope, RUN):
        yield [run.parent for run in runs if run.at <= before and await is_oldest(run)]
        if runs[-1].at > before:
            return
