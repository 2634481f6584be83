"""What a resume may cost, judged by what the line has recorded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from onceward.journal.entries import IndexedRecord
from onceward.records import Usage
from onceward.records.usage import total_of
from onceward.replay.branches import branch_of, lineage
from onceward.replay.calls import ReplayedCall


class Estimate(NamedTuple):
    least: Usage
    likely: Usage
    open_ended: bool


def estimate(
    live: Sequence[ReplayedCall],
    used: Sequence[IndexedRecord],
    unseen: Sequence[IndexedRecord],
    open_branches: Collection[str],
) -> Estimate:
    """`used` is what the last run recorded or reused, and `unseen` those that were not reached."""
    if not live:
        return Estimate(Usage(), Usage(), False)
    spent, alike = defaultdict[str, Usage](Usage), defaultdict[object, list[Usage]](list)
    for record in used:
        for path in lineage(branch_of(record.key)):
            spent[path] += record.usage or Usage()
        if record.usage:
            alike[record.name, record.phase].append(record.usage)
    siblings = defaultdict[str, list[Usage]](list)
    for path in filter(None, spent):
        siblings[_parent(path)].append(spent[path])
    # A new item of a fan-out is taken to cost what the earlier items did.
    new = {path for path in open_branches if path not in spent and _parent(path) in siblings}
    per_item = {parent: _mean(siblings[parent]) for parent in set(map(_parent, new))}
    per_request = {role: _mean(usages) for role, usages in alike.items()}
    least, open_ended = Usage(), False
    likely = total_of(per_item[_parent(path)] for path in new)
    for call in live:
        before = call.previous
        is_known = before is not None and before.name == call.name and not before.error
        in_new_item = not new.isdisjoint(lineage(call.site.branch.path))
        cost = before.usage if before and is_known else None
        if call.kind == "model":
            cost = cost or per_request.get((call.name, call.site.phase))
        least += cost or Usage()
        if not in_new_item:
            likely += cost or Usage()
        open_ended |= not (is_known or in_new_item) or (call.kind == "model" and not cost)
    gone = _gone(live, used, unseen, open_branches)
    for record in unseen:
        if record.usage and gone.isdisjoint(lineage(branch_of(record.key))):
            likely += record.usage
    return Estimate(least, max(likely, least, key=lambda usage: usage.requests), open_ended)


def _gone(
    live: Sequence[ReplayedCall],
    used: Sequence[IndexedRecord],
    unseen: Sequence[IndexedRecord],
    open_branches: Collection[str],
) -> set[str]:
    """The recorded branches that have ended, or whose fork was made again without them."""
    missed = {record.seq for record in unseen}
    made = {(_parent(c.site.branch.path), c.site.forks, c.name) for c in live if c.site.branch.path}
    forks = []
    for record in used:
        # Format 1 did not store which fork a branch is of, and it stored no item either.
        if record.item and (path := branch_of(record.key)):
            forks.append((path, fork := (_parent(path), record.forks, record.name)))
            made |= set() if record.seq in missed else {fork}
    return {path for path, fork in forks if fork in made and path not in open_branches}


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


def _mean(usages: Collection[Usage]) -> Usage:
    whole = total_of(usages)
    means = {name: getattr(whole, name) / len(usages) for name in Usage.__struct_fields__}
    usd = means.pop("usd")
    return Usage(usd=usd, **{name: round(mean) for name, mean in means.items()})
