"""What a recheck, and a tick of a schedule with `refresh`, make of time and of waits that ended."""

import asyncio
import contextlib

import pytest

from onceward import Engine, step, workflow
from onceward.testing import FakeClock, MemoryStore, ScriptedModel

HOUR, DAY = 3600, 86_400


async def with_its_timeout(ctx):
    with contextlib.suppress(TimeoutError):
        return await ctx.receive("item", timeout=HOUR)


async def inside_a_timeout(ctx):
    with contextlib.suppress(TimeoutError):
        return await asyncio.wait_for(ctx.receive("item"), HOUR)


async def in_a_race(ctx):
    receive = asyncio.create_task(ctx.receive("item"))
    sleep = asyncio.create_task(asyncio.sleep(HOUR))
    await asyncio.wait([receive, sleep], return_when=asyncio.FIRST_COMPLETED)
    sleep.cancel()
    return None if receive.cancel() else receive.result()


every_wait = pytest.mark.parametrize("wait", [with_its_timeout, inside_a_timeout, in_a_race])


@pytest.fixture
async def engine():
    clock, model = FakeClock(), ScriptedModel(lambda _: "ok")
    async with Engine(MemoryStore(clock), clock=clock, model=model, park_after=0) as engine:
        yield engine


@pytest.fixture
def handle(tmp_path):
    @step
    def handle(item: str) -> None:
        with open(tmp_path / "log", "a") as log:
            print(item, file=log)

    handle.log = lambda: (tmp_path / "log").read_text().split()
    return handle


async def after(engine, seconds, run):
    engine.clock.advance(seconds)
    await engine.work(until_idle=True)
    return await engine.get(run)


async def tick(engine):
    return await after(engine, 0, await engine.schedules.run_now("job"))


@every_wait
async def test_each_tick_waits_for_new_signals_and_handles_each_once(engine, handle, wait):
    @workflow
    async def drain(ctx):
        while item := await wait(ctx):
            await handle(item)

    await engine.schedules.put("job", drain(), cron="@yearly", refresh=True)
    await engine.schedules.pause("job")
    for items in ([], ["a", "b"], [], ["c"]):
        run = await tick(engine)
        assert run.signals == ["item"]
        for item in items:
            await engine.signal(run, "item", item)
        await after(engine, 0, run)
        assert (await after(engine, HOUR, run)).status == "completed"
        await engine.gc(older_than=0)
    assert handle.log() == ["a", "b", "c"]


@every_wait
async def test_a_recheck_looks_for_a_late_signal_and_does_not_wait_again(engine, wait):
    @workflow
    async def order(ctx):
        return [await wait(ctx), await ctx.ask("Go on?")]

    run = await after(engine, HOUR, await engine.run(order()))
    [gate] = run.gates
    run = await engine.resume(run, recheck=True)
    assert [x.id for x in run.gates] == [gate.id]
    await engine.signal(run, "item", "late")
    run = await engine.resume(run)
    assert [x.id for x in run.gates] == [gate.id]
    run = await engine.resume(run, recheck=True)
    assert (await engine.recover(run, answer={run.gates[0].id: "yes"})).output == ["late", "yes"]


@every_wait
async def test_a_timeout_stands_if_the_signal_was_received_after_it(engine, handle, wait):
    @workflow
    async def poll(ctx):
        while not (item := await wait(ctx)):
            pass
        await handle(item)

    await engine.schedules.put("job", poll(), cron="@yearly", refresh=True)
    await engine.signal(run := await after(engine, HOUR, await tick(engine)), "item", "a")
    assert (await after(engine, 0, run)).status == "completed"
    assert ((await tick(engine)).status, handle.log()) == ("completed", ["a"])


async def test_a_recheck_repeats_a_read_that_a_timeout_cut_short(tmp_path):
    @step(effect="read")
    async def fetch(path: str) -> str:
        await asyncio.sleep(0 if (tmp_path / path).exists() else 60)
        return "fresh"

    @workflow
    async def report(ctx):
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(fetch("up"), 0.3)

    async with Engine("memory:") as engine:
        run = await engine.run(report())
        (tmp_path / "up").touch()
        assert (await engine.resume(run)).output is None
        assert (await engine.resume(run, recheck=True)).output == "fresh"


async def test_each_tick_reads_the_clock_and_pays_only_for_what_uses_it(engine):
    @workflow
    async def daily(ctx):
        await asyncio.sleep(HOUR)
        today = f"{await ctx.now():%F}"
        await ctx.map(ctx.agent, ["Unchanged", today])
        return today

    await engine.schedules.put("job", daily(), cron="@yearly", refresh=True)
    first = await after(engine, HOUR, await tick(engine))
    engine.clock.advance(DAY)
    second = await tick(engine)
    assert second.output > first.output and second.usage.requests == 1
    engine.clock.advance(DAY)
    assert (await engine.resume(second, recheck=True)).output == second.output
    assert (await engine.fork(second)).output == second.output


async def test_a_refreshed_job_cannot_restart_and_does_not_pay_again(engine):
    @workflow
    async def paged(ctx, page: int = 0):
        await ctx.agent(f"Page {page}")
        return page or await ctx.restart(paged(1))

    await engine.schedules.put("job", paged(), cron="@yearly", refresh=True)
    runs = [await tick(engine), await tick(engine)]
    assert {run.error.code for run in runs} == {"workflow.cannot_restart"}
    assert [run.usage.requests for run in runs] == [1, 0]
    await engine.schedules.put("job", paged(), cron="@yearly")
    assert (await tick(engine)).output == 1
