"""A shared budget outlives the run that set it, for as long as another line may draw on it."""

from __future__ import annotations

from collections.abc import Iterable

from onceward.agents.budget_rows import BUDGET, BudgetRow, lines_drawing_on
from onceward.agents.mail import MAIL, Letter
from onceward.agents.named.members import Members
from onceward.engine.launcher import Launcher
from onceward.engine.row_kinds import pages
from onceward.journal.rows import unpack
from onceward.journal.runs import RUN, newest_run, run_of
from onceward.journal.writer import retry_conflicts
from onceward.stores.protocol import Query, Remove, Store


async def hand_on_budgets(launcher: Launcher, ids: Iterable[str]) -> None:
    """Give each of these budgets whose line is gone to a line that draws on it, or remove it."""
    store, scope = launcher.store, launcher.scope
    waiting: dict[str, list[str]] | None = None

    @retry_conflicts
    async def hand_on(id: str) -> None:
        nonlocal waiting
        row = await store.get(scope, BUDGET, id)
        if row is None or await newest_run(store, scope, row.parent):
            return
        budget = unpack(row, BudgetRow)
        if waiting is None:
            waiting = await _yet_to_draw(store, scope)
        for line in [*waiting.get(id, ()), *await lines_drawing_on(store, scope, id, budget)]:
            if await newest_run(store, scope, line):
                budget.line = line
                return await launcher.runtime.commit(scope, budget.put(id))
        await launcher.runtime.commit(scope, Remove(BUDGET, id, row.rev))

    for id in ids:
        await hand_on(id)


async def _yet_to_draw(store: Store, scope: str) -> dict[str, list[str]]:
    """By budget, the lines that may need it although they have no share in its row yet.

    Work moves from mail to a queued run and then to a running one, so it is read in that order.
    """
    lines: dict[str, list[str]] = {}
    async for page in pages(store, scope, MAIL):
        for row in page:
            payers = unpack(row, Letter).origin.payers
            if payers and (member := await Members(store, scope).get(row.parent)):
                for id in payers:
                    lines.setdefault(id, []).append(member.line)
    for status in ("queued", "running", "parked", "diverged"):
        for run in map(run_of, await store.find(scope, Query(RUN, state=status))):
            for id in run.payers:
                lines.setdefault(id, []).append(run.line)
    return lines
