"""Replay where order, time and gates meet."""

import asyncio
from asyncio import as_completed

import pytest

from onceward import Engine, step, workflow
from onceward.stores.memory import MemoryStore
from onceward.stores.protocol import Append, LeaseLost
from tests.simulation.virtual import FastClock, run_virtually


def virtually(test):
    """Run `test(engine, clock)` on the memory store, in virtual time."""

    async def main():
        clock = FastClock(1)
        async with Engine(MemoryStore(clock), clock=clock) as engine:
            await test(engine, clock)

    return lambda: run_virtually(main)


@pytest.mark.parametrize("collect", [list, iter])
async def test_as_completed_starts_coroutines_in_the_order_given(collect):
    @workflow
    async def flow(ctx) -> dict[int, float]:
        async def draw(item):
            return item, await ctx.random()

        return dict([await done for done in as_completed(collect([*map(draw, range(30))]))])

    async with Engine("memory:") as engine:
        first = await engine.run(flow())
        assert list(first.output) == list(range(30))
        assert (await engine.resume(first)).output == first.output


async def test_as_completed_is_unchanged_outside_a_workflow():
    twice = asyncio.sleep(0, "a")
    results = [await done for done in as_completed([twice, twice, asyncio.sleep(0, "b")])]
    assert sorted(results) == ["a", "b"]


async def test_a_set_of_tasks_has_the_same_order_on_replay():
    ballast = []

    @workflow
    async def flow(ctx) -> list[int]:
        async def job(item):
            return item

        # Tasks of an earlier pass stay alive, so that these get other addresses.
        ballast.append([asyncio.create_task(job(item)) for item in range(30)])
        done, _ = await asyncio.wait(ballast[-1])
        return [task.result() for task in done]

    async with Engine("memory:") as engine:
        first = await engine.run(flow())
        assert (await engine.resume(first)).output == first.output


@virtually
async def test_overdue_timers_fire_in_the_order_that_they_were_due(engine, clock):
    @workflow
    async def flow(ctx) -> str:
        async with asyncio.timeout(7200):
            await asyncio.sleep(3600)
        return "in time"

    run = await engine.run(flow())
    clock.skip_to(clock.now() + 10_000)
    run = await engine.recover(run)
    assert (run.error, run.output) == (None, "in time")


@virtually
async def test_the_loops_time_replays_in_a_resume(engine, clock):
    polls = []

    @step(effect="read")
    async def poll() -> None:
        polls.append(clock.now())

    @workflow
    async def flow(ctx) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + 2.5
        while loop.time() < deadline:
            await poll()
            await asyncio.sleep(1)

    run = await engine.resume(await engine.run(flow()))
    assert (run.status, len(polls)) == ("completed", 3)


@virtually
async def test_a_result_can_be_reused_after_another_call_repeated_its_execution(engine, clock):
    sent = []

    @step
    async def send(text: str) -> str:
        sent.append(text)
        return f"message {len(sent)}"

    @workflow
    async def flow(ctx, items: list[int]) -> list[str]:
        return await ctx.map(lambda _: send("hello"), items)

    run = await engine.resume(await engine.run(flow([0])), args={"items": [1, 2]})
    await engine.approve(run.gates[0])
    run = await engine.recover(run)
    await engine.reuse(run.gates[0])
    run = await engine.recover(run)
    assert (run.error, len(sent)) == (None, 2)
    assert sorted(run.output) == ["message 1", "message 2"]


@virtually
async def test_an_effect_waits_until_the_race_that_chose_it_is_durable(engine, clock):
    announced, commit = [], engine.store.commit

    @step(effect="read")
    async def read(name: str) -> str:
        return name

    @step(effect="idempotent")
    async def announce(winner: str) -> None:
        announced.append(winner)
        if len(announced) == 1:
            engine.store.commit = crash

    def crash(batch):
        if any(isinstance(write, Append) for write in batch.writes):
            engine.store.commit = commit
            raise LeaseLost("a dead process")
        return commit(batch)

    @workflow
    async def flow(ctx, edited: bool) -> None:
        async def old():
            if edited:
                await read("new first step")
            return await ctx.uuid("recorded") and "old"

        if not edited:
            await old()
            return
        racers = [asyncio.create_task(old()), asyncio.create_task(read("new"))]
        done, _ = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        await announce(done.pop().result())

    run = await engine.run(flow(False))
    with pytest.raises(LeaseLost):
        await engine.resume(run, args={"edited": True})
    assert (await engine.recover(run)).status == "completed"
    assert announced == ["old", "old"]


@virtually
async def test_a_recorded_timeout_stands_only_for_the_call_that_it_cut_short(engine, clock):
    started = []

    @step(effect="read")
    async def search(seconds: int) -> str:
        started.append(seconds)
        await asyncio.sleep(seconds)
        return "found"

    @workflow
    async def flow(ctx, seconds: int, suffix: str) -> str:
        try:
            return await asyncio.wait_for(search(seconds), 5) + suffix
        except TimeoutError:
            return "gave up" + suffix

    run = await engine.resume(await engine.run(flow(9, "")), args={"suffix": "!"})
    assert (run.output, started) == ("gave up!", [9])
    preview = await engine.resume(run, args={"seconds": 1}, dry_run=True)
    assert "what it waits for changed" in [call.why for call in preview.live]
    run = await engine.resume(run, args={"seconds": 1})
    assert (run.output, started) == ("found!", [9, 1])
    run = await engine.resume(run)
    assert (run.output, started) == ("found!", [9, 1])
