"""Runs whose workers die. A death is a store that goes away, with leases that then expire."""

import asyncio
import itertools

import pytest

from onceward import step, workflow
from onceward.engine import executing
from onceward.engine.isolation import TURN
from onceward.engine.presence import FLEET
from onceward.stores.protocol import Acquire
from onceward.testing import ScriptedModel
from tests.support.fleet import working
from tests.support.world import until


class Fleet:
    """One worker at a time, which a step can kill."""

    def __init__(self, site, lease=1000):
        self.site, self.lease, self.deaths = site, lease, 0
        self.over = asyncio.Event()
        self.harmed = []
        """For each death, how many runs the worker had."""

        @step(effect="read")
        async def work() -> None:
            await asyncio.sleep(0.002)

        @step(effect="read")
        async def kill() -> None:
            held = await self.worker.store.held("")
            self.harmed.append(sum(lease.scope == site.scope for lease in held))
            self.worker.store.away = True
            await asyncio.Future()

        @step(effect="read")
        async def kill_every_other_call() -> None:
            if next(calls) % 2:
                await asyncio.sleep(0.02)
                await kill.function()

        @step(effect="read")
        async def kill_soon() -> None:
            await asyncio.sleep(0.02)
            await kill.function()

        @workflow
        async def with_a_pulse(ctx) -> None:
            doomed = asyncio.create_task(kill_soon())
            while not doomed.done():
                await work()

        @workflow
        async def further_each_time(ctx) -> None:
            while True:
                await kill_every_other_call()

        @workflow
        async def innocent(ctx) -> None:
            while not await is_over():
                pass

        @step(effect="read")
        async def is_over() -> bool:
            await asyncio.sleep(0.002)
            return self.over.is_set()

        async def reply(request):
            await asyncio.sleep(0.15)
            return "bye" if self.over.is_set() else "more"

        @workflow
        async def chats(ctx) -> None:
            while (await ctx.agent("Go on")).output == "more":
                pass

        calls = itertools.count()
        self.chats, self.model = chats, ScriptedModel(reply)
        self.with_a_pulse, self.further_each_time = with_a_pulse, further_each_time
        self.innocent = innocent

    async def serve(self, until_true):
        """A worker's life, which ends in a death or else in a drain."""
        options = {"lease": self.lease, "append_timeout": 0.01, "model": self.model}
        self.worker = await self.site.engine(**options)

        async def ended():
            return self.worker.store.away or await until_true()

        async with working(self.worker):
            await until(ended)
        if self.worker.store.away:
            self.deaths += 1
            store = self.site.world.store
            await store.renew([(x.scope, x.line, x.epoch) for x in await store.held("")], -1)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(executing, "SUSPECT_PAUSE", 0.01)
    monkeypatch.setattr("onceward.engine.worker.POLL_SECONDS", 0.01)


@pytest.mark.parametrize(("flow", "deaths"), [("with_a_pulse", 6), ("further_each_time", 12)])
async def test_a_run_that_records_a_little_before_each_death_fails_alone(memory, flow, deaths):
    fleet, engine = Fleet(memory, lease=0.3 if flow == "with_a_pulse" else 3), await memory.engine()
    first, culprit = (
        await engine.start(fleet.innocent()),
        await engine.start(getattr(fleet, flow)()),
    )
    last = await engine.start(fleet.innocent())

    async def failed():
        return (await engine.get(culprit)).status == "failed"

    while not await failed() and fleet.deaths <= deaths:
        await fleet.serve(failed)
    assert (await engine.get(culprit)).error.code == "workflow.too_many_attempts"
    assert fleet.deaths == deaths
    fleet.over.set()
    async with working(engine):
        assert [(await engine.wait(run, 20)).status for run in (first, last)] == ["completed"] * 2


async def test_from_its_third_death_a_run_kills_a_worker_that_has_no_other(memory):
    fleet = Fleet(memory)
    engine = await memory.engine(model=fleet.model)
    others = [await engine.start(fleet.chats()) for _ in range(3)]
    culprit = await engine.start(fleet.with_a_pulse())

    async def failed():
        return (await engine.get(culprit)).status == "failed"

    while not await failed():
        await fleet.serve(failed)
    assert fleet.harmed == [4, 4, 1, 1, 1, 1]
    fleet.over.set()
    await engine.work(until_idle=True)
    assert [(await engine.get(run)).status for run in others] == ["completed"] * 3


@pytest.mark.parametrize("turn", ["free", "taken"])
async def test_an_innocent_suspect_costs_its_neighbours_no_call(memory, turn):
    fleet = Fleet(memory)
    engine = await memory.engine(model=fleet.model)
    calls = []

    @step(effect="read")
    async def unlucky() -> None:
        calls.append([x.scope for x in await engine.store.held("")].count(memory.scope))
        if len(calls) < 3:
            fleet.worker.store.away = True
            await asyncio.Future()
        fleet.over.set()

    @workflow
    async def suspected(ctx) -> None:
        await unlucky()

    suspect = await engine.start(suspected())
    for _ in range(2):
        await fleet.serve(lambda: asyncio.sleep(0))
    if turn == "taken":  # Another worker is emptying itself, so this one must go on serving.
        await engine.runtime.commit(FLEET, Acquire(TURN, "", 0, "another", "", 600))
    neighbour = await engine.start(fleet.chats())
    await engine.work(until_idle=True)
    done = [await engine.get(run) for run in (suspect, neighbour)]
    assert [run.status for run in done] == ["completed"] * 2
    assert calls[2:] == [1 if turn == "free" else 2]
    assert len(fleet.model.requests) == done[1].usage.requests


@pytest.mark.parametrize("ending", ["drained", "killed after a lease"])
async def test_a_long_run_lives_through_any_number_of_deploys(memory, ending):
    fleet, engine = Fleet(memory, lease=0.05), await memory.engine()
    run = await engine.start(fleet.innocent())
    for _ in range(14):
        before = len(await engine.store.load(memory.scope, run.line))

        async def deployed(before=before):
            if len(await engine.store.load(memory.scope, run.line)) < before + 3:
                return False
            if ending != "drained":
                await asyncio.sleep(0.1)
                fleet.worker.store.away = True
            return True

        await fleet.serve(deployed)
    fleet.over.set()
    assert (await engine.recover(run)).status == "completed"
    assert fleet.deaths == (0 if ending == "drained" else 14)
