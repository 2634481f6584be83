"""Workers: limits, fairness, timers, draining, outages and what a waiting run says."""

import asyncio
import gc
from collections import Counter

import pytest
from msgspec.structs import replace

from onceward import Engine, step, workflow
from onceward.engine import cancelling
from onceward.engine.presence import FLEET, WORKER
from onceward.engine.views import views
from onceward.execution.live import LiveExecution
from onceward.journal.runs import newest_run
from onceward.stores.protocol import Append, Entry, Put, Query
from onceward.testing import FakeClock, MemoryStore
from tests.support.definitions import forget
from tests.support.fleet import refused, until_status, working
from tests.support.world import until


class Job:
    """A workflow whose one step notes its start, and waits until it is let go."""

    def __init__(self, effect="read"):
        self.started, self.inside, self.most = [], Counter(), Counter()
        self.go = asyncio.Event()

        @step(effect=effect)
        async def toil(name: str) -> str:
            self.started.append(name)
            self.inside.update([name, "all"])
            self.most |= self.inside
            try:
                await self.go.wait()
                await asyncio.sleep(0.002)
            finally:
                self.inside.subtract([name, "all"])
            return name

        @workflow
        async def job(ctx, name: str = "job") -> str:
            return await toil(name)

        self.flow = job

    async def start(self, engine, scope, count):
        return [await engine.scoped(scope).start(self.flow(scope)) for _ in range(count)]


async def test_workers_share_a_queue_and_run_each_run_once(site):
    job, engines = Job(), [await site.engine() for _ in range(3)]
    job.go.set()
    await asyncio.gather(*(engines[0].start(job.flow(str(n))) for n in range(30)))
    await asyncio.gather(*(engine.work(concurrency=4, until_idle=True) for engine in engines))
    assert sorted(job.started) == sorted(map(str, range(30))) and job.most["all"] <= 12
    assert len(await engines[0].runs(status="completed")) == 30


async def test_a_scope_at_its_limit_leaves_room_for_the_others(memory):
    job, engine = Job(), await memory.engine(scope="default")
    for scope, count in (("big", 20), ("small", 1), ("middling", 5)):
        await job.start(engine, scope, count)
    async with working(engine, all_scopes=True, concurrency=6, per_scope=3):
        await until(lambda: len(job.started) == 6)
        assert Counter(job.started) == {"big": 3, "small": 1, "middling": 2}
        job.go.set()
        await until(lambda: len(job.started) == 26)
    assert (job.most["all"], job.most["big"]) == (6, 3) and job.most["middling"] <= 3


@pytest.mark.parametrize("concurrency", [1, 8])
async def test_with_no_limit_a_backlog_does_not_starve_a_later_scope(memory, concurrency):
    job, engine = Job(), await memory.engine(scope="default")
    await job.start(engine, "big", 60)
    await job.start(engine, "small", 2)
    job.go.set()
    await engine.work(all_scopes=True, concurrency=concurrency, until_idle=True)
    assert len(job.started) == 62 and job.started[:30].count("small") == 2
    assert job.most["all"] == concurrency


@pytest.mark.parametrize("limits", [{"concurrency": 0}, {"per_scope": 0}, {"grace": -1}])
async def test_a_limit_that_admits_nothing_is_refused(memory, limits):
    with refused("worker.invalid"):
        await (await memory.engine()).work(**limits)


async def test_a_worker_leaves_other_scopes_and_unknown_workflows_and_the_status_says_so(site):
    job, engine = Job(), await site.engine()

    @workflow
    async def unknown(ctx) -> None: ...

    elsewhere, missing = engine.scoped(site.scope + "2"), await engine.start(unknown())
    outside = await elsewhere.start(job.flow())
    forget("unknown")
    first, second = await job.start(engine, site.scope, 2)
    assert "no worker has this workflow" in second.waiting
    async with working(await site.engine(), concurrency=1):
        await until_status(engine, first, "running")
        assert (await engine.get(second)).waiting == "waiting for a worker to take it"
        for run in (await engine.get(missing), await elsewhere.get(outside)):
            assert run.status == "queued" and "no worker has this workflow" in run.waiting
    assert "no worker has this workflow" in (await engine.get(second)).waiting


async def test_a_worker_that_fell_silent_does_not_count_and_is_forgotten(memory):
    job, engine, silent = Job(), await memory.engine(), await memory.engine()
    async with working(silent):
        await until(lambda: engine.store.find(FLEET, Query(WORKER)))
        silent.store.away = True
        (old,) = await engine.store.find(FLEET, Query(WORKER))
        await engine.store.renew([(FLEET, old.key, 1)], -1)
        assert "no worker" in (await engine.start(job.flow())).waiting
        job.go.set()
        await engine.work(until_idle=True)
        assert await engine.store.find(FLEET, Query(WORKER)) == []
        silent.store.away = False
        await until(lambda: engine.store.find(FLEET, Query(WORKER)))


async def test_a_parked_timer_is_taken_up_just_ahead_of_its_time_and_rings_no_earlier():
    @workflow
    async def nap(ctx) -> None:
        await asyncio.sleep(3600)

    clock = FakeClock()
    async with Engine(MemoryStore(clock), clock=clock, lease=10_000) as engine:
        run = await engine.run(nap())
        assert (run.waiting, run.wakes_at) == ("waiting for a timer", clock.now() + 3600)
        clock.advance(3599)
        await engine.work(until_idle=True)
        assert await engine.get(run) == run
        async with working(engine):
            clock.advance(0.75)
            await until_status(engine, run, "running")
            await asyncio.sleep(0.05)
            clock.advance(0.25)
            assert (await until_status(engine, run, "completed")).ended_at == run.wakes_at


@pytest.mark.parametrize("how", ["stop", "cancel", "close"])
async def test_a_stopped_worker_hands_its_runs_back_at_once(site, how):
    job, engine, other = Job(), await site.engine(), await site.engine()
    runs, stop = await job.start(engine, site.scope, 3), asyncio.Event()
    worker = asyncio.create_task(engine.work(stop=stop, grace=1000))
    await until(lambda: len(job.started) == 3)
    await engine.runtime.close() if how == "close" else {"stop": stop.set, "cancel": worker.cancel}[
        how
    ]()
    await asyncio.wait([worker])
    assert worker.cancelled() if how == "cancel" else worker.result() is None
    assert [(await other.get(run)).status for run in runs] == ["queued"] * 3
    job.go.set()
    await other.work(until_idle=True)
    assert [(await other.get(run)).status for run in runs] == ["completed"] * 3


@pytest.mark.parametrize("finishes", [True, False])
async def test_a_once_effect_gets_its_grace_and_is_in_doubt_after_it(memory, finishes):
    job, engine, stop = Job("once"), await memory.engine(), asyncio.Event()
    run = await engine.start(job.flow())
    worker = asyncio.create_task(engine.work(stop=stop, grace=1000 if finishes else 0.05))
    await until(lambda: job.started)
    stop.set()
    await asyncio.sleep(0.05)
    if finishes:
        job.go.set()
    await worker
    run = await engine.recover(run)
    assert [gate.kind for gate in run.gates] == ([] if finishes else ["in_doubt"])
    assert job.started == ["job"]


async def test_stopping_a_worker_leaves_the_runs_that_a_caller_waits_for(memory):
    job, engine = Job(), await memory.engine()
    async with working(engine):
        mine = asyncio.create_task(engine.run(job.flow()))
        await until(lambda: job.started)
    job.go.set()
    assert (await mine).status == "completed"


async def test_a_run_outlives_an_outage_longer_than_the_append_timeout(memory):
    job, engine = Job(), await memory.engine(append_timeout=0.05, lease=1000)
    run = await engine.start(job.flow())
    async with working(engine):
        await until(lambda: job.started)
        engine.store.away = True
        job.go.set()
        await until(lambda: not engine.runtime.tasks)
        engine.store.away = False
        assert (await until_status(engine, run, "completed")).output == "job"


async def test_a_claim_whose_answer_is_lost_does_not_wait_for_its_lease(memory):
    job, engine = Job(), await memory.engine(lease=1000)
    job.go.set()
    run, engine.store.loses_claims = await engine.start(job.flow()), 1
    async with working(engine):
        await until_status(engine, run, "completed")
    assert (engine.store.loses_claims, job.started) == (0, ["job"])


async def test_a_cancel_from_a_process_without_the_workflow_lets_a_worker_unwind_it(memory):
    world, engine = memory.world, await memory.engine()

    @workflow
    async def tidy(ctx) -> None:
        try:
            await world.pay(1)
        finally:
            await world.write("tidied")

    run = await engine.run(tidy())
    async with working(worker := await memory.engine()):
        await until(lambda: engine.store.find(FLEET, Query(WORKER)))
        worker.store.away, restore = True, forget("tidy")
        await cancelling.cancel(engine.launcher, run.line, "someone")
        worker.store.away = False
        restore()
        await until_status(engine, run, "cancelled")
    assert world.effects() == ["write tidied"]


async def test_a_worker_keeps_nothing_of_the_runs_that_it_parks(memory):
    @workflow
    async def asks(ctx) -> str:
        return await memory.world.pay(1)

    def kept():
        gc.collect()
        return [x for x in gc.get_objects() if type(x) is LiveExecution and x.run.id in ids]

    engine = await memory.engine()
    runs = [await engine.start(asks()) for _ in range(50)]
    ids = {run.id for run in runs}
    async with working(engine):
        for run in runs:
            await until_status(engine, run, "parked")
        await until(lambda: not kept())


async def test_a_run_that_cannot_be_read_does_not_stop_the_worker(memory, caplog):
    job, engine = Job(), await memory.engine()
    broken, sound = await job.start(engine, memory.scope, 2)
    row = await engine.store.get(memory.scope, "run", broken.id)
    await engine.runtime.commit(memory.scope, Put(replace(row, data=b"[]")))
    job.go.set()
    await engine.work(until_idle=True)
    assert (await engine.get(sound)).status == "completed" and broken.line in caplog.text


async def test_a_run_whose_arguments_cannot_be_read_says_so_with_or_without_a_worker(memory):
    job, engine = Job(), await memory.engine()
    run = await engine.start(job.flow("x" * 100_000))
    future = Append(f"{run.id}.arguments", [Entry(2, run.id, "hologram", b"{}")])
    await engine.runtime.commit(memory.scope, future)

    async def waiting():
        # As a newer version would see it, which can read the arguments.
        row = await newest_run(engine.store, memory.scope, run.line)
        return (await views(engine.runtime, memory.scope, [row]))[0].waiting

    async def has_a_reason():
        return (await waiting()).startswith("a worker could not take it: This version")

    async with working(engine):
        await until(has_a_reason)
        assert "no worker" not in await waiting()
    assert await has_a_reason() and "now no worker has this workflow" in await waiting()
