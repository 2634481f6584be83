"""A budget that several lines draw on: one row with its limit and totals, and one for each share.

A line restates its own share, and moves the totals by the difference in the same commit. So a
request reads and writes two small rows, however many lines there are. A share belongs to its line,
and what it spent stays in the totals when that line is deleted.
"""

from __future__ import annotations

from collections.abc import AsyncIterator

from msgspec import Struct
from msgspec.structs import astuple

from onceward.journal.leases import is_available
from onceward.journal.rows import RowData, pack, unpack
from onceward.records import Budget, Usage
from onceward.stores.protocol import Put, Query, Row, Store, Wake, Write
from onceward.values.keys import identifier

BUDGET = "purse"
"""The kind of a `BudgetRow` in the store."""
SHARE = "share"
PAGE = 16


def less(total: Usage, part: Usage) -> Usage:
    """With no request left it is exactly nothing, whatever rounding has added up to."""
    if total.requests <= part.requests:
        return Usage()
    return Usage(*(max(a - b, 0) for a, b in zip(astuple(total), astuple(part), strict=True)))


class Share(Struct, frozen=True, array_like=True):
    spent: Usage = Usage()
    held: Usage = Usage()
    """Reserved for requests in flight."""

    def __add__(self, other: Share) -> Share:
        return Share(self.spent + other.spent, self.held + other.held)

    def __sub__(self, other: Share) -> Share:
        return Share(less(self.spent, other.spent), less(self.held, other.held))


class ShareRow(RowData):
    share: Share
    epoch: int = 0
    """Of its line's lease. Under a later epoch, no request is in flight for what it holds."""

    def put(self, budget: str, line: str) -> Put:
        key, holds = identifier(budget, line), float(self.share.held.requests > 0)
        return Put(Row(SHARE, key, pack(self), self.rev, parent=line, state=budget, at=holds))


class BudgetRow(RowData):
    line: str
    """The line that set it or, once that is deleted, one that draws on it."""
    name: str
    base: Budget
    limit: Budget
    total: Share = Share()
    shares: dict[str, Share] = {}
    """Only a row of format 1 has them here, by line, and in place of a total."""

    def put(self, id: str) -> Put:
        return Put(Row(BUDGET, id, pack(self), self.rev, parent=self.line))

    def move_shares_out(self, id: str) -> list[Put]:
        whole = self.changed(total=sum(self.shares.values(), self.total), shares={})
        return [whole.put(id), *(ShareRow(x).put(id, line) for line, x in self.shares.items())]


async def budget_of(store: Store, scope: str, id: str) -> BudgetRow | None:
    row = await store.get(scope, BUDGET, id)
    return unpack(row, BudgetRow) if row else None


async def share_of(store: Store, scope: str, budget: str, line: str) -> ShareRow:
    row = await store.get(scope, SHARE, identifier(budget, line))
    return unpack(row, ShareRow) if row else ShareRow(Share())


async def lines_drawing_on(store: Store, scope: str, id: str, budget: BudgetRow) -> list[str]:
    shares = await store.find(scope, Query(SHARE, state=id))
    return [*budget.shares, *(row.parent for row in shares)]


async def restated(store: Store, scope: str, line: str, budget: Budget) -> list[Write]:
    """The writes that tell the lines which draw on a run's budget that it has been set anew."""
    if not (shared := await budget_of(store, scope, line)) or shared.base == budget:
        return []
    others = set(await lines_drawing_on(store, scope, line, shared)) - {line}
    return [shared.changed(base=budget, limit=budget).put(line), *map(Wake, sorted(others))]


async def is_held_elsewhere(store: Store, scope: str, budget: str, own: str) -> bool:
    """Whether another line that is being executed has a reservation, which it will settle."""
    async for epochs in _holders(store, scope, budget):
        leases = await store.leases([(scope, line) for line in epochs if line != own])
        if any(x.epoch == epochs[x.line] and not is_available(x) for x in leases):
            return True
    return False


async def _holders(store: Store, scope: str, budget: str) -> AsyncIterator[dict[str, int]]:
    """The epochs of the lines with a reservation, by page. Their shares are listed first."""
    past = None
    while True:
        query = Query(SHARE, state=budget, newest_first=True, past=past, limit=PAGE)
        if not (rows := [row for row in await store.find(scope, query) if row.at]):
            return
        yield {row.parent: unpack(row, ShareRow).epoch for row in rows}
        past = rows[-1].at, rows[-1].key
