"""Leaving a run that this process's code cannot follow to a worker whose code can.

The run remembers who has refused it, and its lease gets a topic that stands for those refusals.
Each such topic is listed in a row, from which every other worker learns to claim it. So no code
tries a run twice, and any other code tries it once, whenever it is deployed.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from onceward.engine.launcher import Launcher
from onceward.engine.presence import FLEET, Offer, live_offers, offer_of
from onceward.engine.runtime import Runtime
from onceward.engine.versions import version_of
from onceward.journal.rows import pack, unpack
from onceward.journal.runs import Refusal, RunRow, cancel_reason
from onceward.journal.writer import patiently, unless_conflict
from onceward.records import OPEN, Failure
from onceward.stores.protocol import Lease, Put, Query, Release, Remove, Row, Write
from onceward.values.keys import identifier

REFUSED = "refused"
QUEUED, DIVERGED = "untried:", "diverged:"
"""How a topic starts: whether or not a live worker has yet to try the run."""
MAX_LISTED = 1000
"""Each deploy moves waiting runs to a new topic, so the oldest topics have none."""
RELIST_SECONDS = 60.0
SWEEP_SECONDS = 1.0


class Refused(Struct, frozen=True):
    """The runs of a workflow that the same versions and workers have refused."""

    workflow: str
    by: list[str]

    @property
    def key(self) -> str:
        return identifier(self.workflow, self.by)

    def suits(self, offer: Offer, scope: str | None) -> bool:
        """Whether that worker would try such a run in `scope`, or with None in some scope."""
        serves = None in (scope, offer.scope) or scope == offer.scope
        tried = any(mark == offer.mark or mark in offer.versions for mark in self.by)
        return serves and self.workflow in offer.workflows and not tried


async def handoff_topics(runtime: Runtime, own: Offer) -> list[str]:
    """The topics of refused runs that this worker should claim."""
    rows = await runtime.store.find(FLEET, Query(REFUSED))
    listed = [x for x in (unpack(row, Refused) for row in rows) if x.workflow in own.workflows]
    topics, others = list[str](), await live_offers(runtime.store) if listed else []
    for refused in listed:
        if refused.suits(own, own.scope):
            topics += QUEUED + refused.key, DIVERGED + refused.key
        elif not any(refused.suits(other, own.scope) for other in others):
            # The workers that they wait for have gone, so this one marks them as diverged.
            topics.append(QUEUED + refused.key)
    return topics


def is_handed_off(lease: Lease) -> bool:
    return lease.topic.startswith((QUEUED, DIVERGED))


async def receive(runtime: Runtime, lease: Lease) -> Lease | None:
    """Give the lease of a refused run its usual topic again, or pass the run on without trying."""
    own, run = offer_of(runtime, lease.scope), await Launcher(runtime, lease.scope).head(lease.line)
    if run and run.refusal and run.status in OPEN:
        untried = Refused(run.workflow, run.refusal.by).suits(own, lease.scope)
        # Code that does not match can still stop a run that has no effect to undo.
        stopping = run.is_overdue(runtime.clock.now()) or await cancel_reason(
            runtime.store, lease.scope, run.id
        )
        if not (untried or stopping) or not runtime.programs.find(run):
            await _pass_on(runtime, lease, run, run.refusal.error, [own.mark] * untried)
            return None
    return await _retopic(runtime, lease, run.workflow if run else lease.topic)


async def refuse(runtime: Runtime, lease: Lease, run: RunRow, error: Failure) -> None:
    """Free the lease of a run that has diverged here. Its journal and gates stay as they are."""
    own, program = offer_of(runtime, lease.scope), runtime.programs.find(run)
    version = version_of(program) if program else ""
    # If the version is the run's own, it hides what differs, and so only this worker is ruled out.
    telling = version != run.version and version in own.versions
    await _pass_on(runtime, lease, run, error, [version if telling else own.mark])


async def leave_cleanup(runtime: Runtime, lease: Lease, run: RunRow, version: str) -> bool:
    """Leave a run that is being stopped to a live worker of its own version, if there is one.

    Code of another `version` may never reach the `try` blocks that the run is inside.
    """
    own = offer_of(runtime, lease.scope)
    mark = version if version in own.versions else own.mark
    refused = Refused(run.workflow, [mark, *(run.refusal.by if run.refusal else ())])
    offers = await patiently(partial(live_offers, runtime.store), runtime.timing.append_timeout)
    if not any(run.version in x.versions and refused.suits(x, lease.scope) for x in offers):
        return False
    why = f"It is being stopped, and its cleanup is left to a worker of version {run.version}."
    await _pass_on(runtime, lease, run, Failure("workflow.diverged", why), [mark])
    return True


async def _pass_on(
    runtime: Runtime, lease: Lease, run: RunRow, error: Failure, marks: Collection[str]
) -> None:
    known = run.refusal or Refusal([], error)
    refused = Refused(run.workflow, sorted({*known.by, *marks}))
    await _list(runtime, refused)
    hope = any(refused.suits(offer, lease.scope) for offer in await live_offers(runtime.store))
    topic = (QUEUED if hope else DIVERGED) + refused.key
    # A worker that claimed it on old news is given time to learn better.
    writes: list[Write] = [Release(SWEEP_SECONDS if topic == lease.topic else 0.0)]
    lease = await _retopic(runtime, lease, topic)
    run.refusal = Refusal(refused.by, error, known.announced or not hope)
    run.epoch, run.stalls, run.deaths, run.wakes_at = lease.epoch, 0, 0, None
    if hope:
        run.status, run.error, run.ended_at = "queued", None, None
        run.waiting = "waiting for a worker whose code matches"
    else:
        run.status, run.error, run.ended_at = "diverged", error, runtime.clock.now()
        run.waiting = ""
        writes += [] if known.announced else runtime.notices.of("run.ended", run.id)
    await runtime.commit(lease.scope, *run.put(), *writes, fence=lease)
    run.rev += 1


async def _retopic(runtime: Runtime, lease: Lease, topic: str) -> Lease:
    held = replace(lease, topic=topic, due_in=runtime.timing.lease)
    return await Launcher(runtime, lease.scope).grant(held, runtime.holder)


async def _list(runtime: Runtime, refused: Refused) -> None:
    store, now = runtime.store, runtime.clock.now()
    row = await store.get(FLEET, REFUSED, refused.key)
    if not row or row.at < now - RELIST_SECONDS:
        fresh = Row(REFUSED, refused.key, pack(refused), row.rev if row else 0, at=now)
        listed = await store.find(FLEET, Query(REFUSED, newest_first=True))
        oldest = [Remove(REFUSED, x.key) for x in listed[MAX_LISTED:] if x.key != refused.key]
        await unless_conflict(runtime.commit(FLEET, Put(fresh), *oldest))
