"""What a scope's runs paid for and reused, added up by day, workflow or model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Literal, get_args
from zoneinfo import ZoneInfo

from onceward.engine.cron import check_timezone
from onceward.engine.reading import Reader
from onceward.errors import OncewardError
from onceward.journal.runs import RunRow
from onceward.records import Cost, Usage
from onceward.records.usage import total_of
from onceward.stores.protocol import Store

Grouping = Literal["day", "workflow", "model"]
MOST_JOURNALS = 5_000
"""Only a journal says which model was asked, so that grouping reads one for each run."""


async def spend(
    store: Store, scope: str, runs: Sequence[RunRow], by: Grouping, timezone: str
) -> dict[str, Cost]:
    if by not in get_args(Grouping):
        raise OncewardError("run.invalid", f"Spend is by day, workflow or model; not {by!r:.40}.")
    zone = ZoneInfo(check_timezone(timezone))
    runs = [x for x in runs if x.usage.requests or x.saved.requests]
    if by == "model" and len(runs) > MOST_JOURNALS:
        raise OncewardError(
            "run.invalid",
            f"Spend by model covers {MOST_JOURNALS:,} runs at most, and these are {len(runs):,}. "
            "Choose a shorter time, or one workflow.",
        )
    paid, reused = defaultdict[str, list[Usage]](list), defaultdict[str, list[Usage]](list)
    for run in runs:
        if by == "model":
            costs = (await Reader(store, scope, run).report(False, (0, 0))).by_model
        else:
            day = datetime.fromtimestamp(run.created_at, zone).date().isoformat()
            costs = {day if by == "day" else run.workflow: Cost(run.usage, run.saved)}
        for name, cost in costs.items():
            paid[name].append(cost.paid)
            reused[name].append(cost.reused)
    return {name: Cost(total_of(paid[name]), total_of(reused[name])) for name in sorted(paid)}
