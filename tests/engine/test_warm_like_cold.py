"""Each of these programs must come out the same whether its run stays warm or is replayed."""

import asyncio

import pytest

from onceward import Agent, Denied, Depends, Engine, step, tool, workflow
from onceward.testing import FakeClock, MemoryStore, ScriptedModel, call, results_of
from tests.support.fleet import Unreliable, until_status
from tests.support.world import until

sent = []


@tool(approval=True)
async def ship(order: int) -> str:
    """Ship an order."""
    sent.append(order)
    return "shipped"


clerk = Agent("shipping-clerk", tools=[ship])


def ships_once(request):
    return "done" if results_of(request) else call("ship", order=1)


@pytest.fixture(params=[0, 10**8], ids=["cold", "warm"])
async def engine(request):
    sent.clear()
    clock, model = FakeClock(), ScriptedModel(ships_once)
    store = Unreliable(MemoryStore(clock))
    async with Engine(store, clock=clock, model=model, warm_bytes=request.param) as engine:
        yield engine


async def woken_once(engine, invocation):
    return await engine.recover(await engine.run(invocation))


async def test_an_answer_is_heard_that_comes_while_the_park_is_being_finished(engine):
    closing, may_close = asyncio.Event(), asyncio.Event()

    async def client():
        yield "client"
        closing.set()
        await may_close.wait()

    @step(effect="read")
    async def look(connection: str = Depends(client)) -> str:
        return connection

    @workflow
    async def looking(ctx) -> str:
        await ctx.ask("First?")
        await look()
        return await ctx.ask("Second?")

    async def after_the_park(batch):
        may_close.set()
        await parking
        engine.store.loses_write = lambda batch: False

    run = await engine.run(looking())
    parking = asyncio.create_task(engine.recover(run, answer={run.gates[0].id: "one"}))
    await closing.wait()
    run, engine.store.loses_write = await engine.get(run), after_the_park
    assert (await engine.recover(run, answer={run.gates[0].id: "two"})).output == "two"


async def test_a_key_that_another_run_has_used_meanwhile_gives_that_runs_result(engine):
    @step(approval=True, once_per=lambda order: order)
    async def refund(order: int) -> str:
        sent.append(order)
        return "refunded"

    @workflow
    async def refunding(ctx) -> str:
        try:
            return await refund(7)
        except Denied:
            return "not refunded"

    first, second = [await woken_once(engine, refunding()) for _ in range(2)]
    await engine.recover(first, approve=first.gates)
    await engine.deny(second.gates[0])
    assert ((await engine.recover(second)).output, sent) == ("refunded", [7])


async def test_a_recovery_takes_up_the_agents_that_the_run_has_spawned(engine):
    @workflow
    async def managing(ctx) -> None:
        await ctx.spawn(clerk, "Ship it.")
        await ctx.receive("stop")

    run = await woken_once(engine, managing())
    await until(engine.gates)
    [gate] = await engine.gates()
    await until_status(engine, gate.run_id, "parked")
    await engine.approve(gate)
    await engine.recover(run)
    assert (await engine.wait(gate.run_id, 5)).output == "done"


@pytest.mark.parametrize("ready", ["ba", "cb", "sa", "bs", "cbsa"])
async def test_of_what_came_during_a_park_the_call_that_was_made_first_wins(engine, ready):
    @workflow
    async def racing(ctx) -> str:
        calls = ctx.ask("a"), ctx.receive("s"), ctx.ask("b"), ctx.ask("c")
        tasks = [asyncio.create_task(call) for call in calls]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()

    run = await woken_once(engine, racing())
    gates = {gate.message: gate.id for gate in run.gates}
    if "s" in ready:
        await engine.signal(run, "s", "s")
    answers = {gates[name]: name for name in ready if name in gates}
    assert (await engine.recover(run, answer=answers)).output == min(ready, key="asbc".index)


@pytest.mark.parametrize(("dies", "left"), [(False, 2600), (True, 3600)])
async def test_a_resume_restarts_a_timeout_only_if_the_run_died_awake(engine, dies, left):
    @workflow
    async def timed(ctx) -> None:
        async with asyncio.timeout(3600):
            await ship(1)
            await ctx.ask("Well?")

    run = await woken_once(engine, timed())
    engine.clock.advance(900)
    if dies:
        engine.store.hangs = lambda batch: bool(sent)
    waking = asyncio.create_task(engine.recover(run, approve=run.gates))
    await until(lambda: engine.store.held_up or waking.done())
    engine.store.hangs = lambda batch: False
    engine.clock.advance(100)
    async with Engine(engine.store.store, clock=engine.clock) as other:
        assert (await other.resume(run)).wakes_at == engine.clock.now() + left
    await asyncio.gather(waking, return_exceptions=True)


async def test_a_signal_that_came_in_time_beats_a_timeout_however_slowly_it_is_read(engine):
    @workflow
    async def patient(ctx) -> str:
        try:
            return await asyncio.wait_for(ctx.receive("news"), 3600)
        except TimeoutError:
            return "too late"

    run = await woken_once(engine, patient())
    await engine.signal(run, "news", "in time")
    engine.clock.advance(7200)
    find, delays = engine.store.find, iter([0.05])

    async def slow_at_first(scope, query):
        await asyncio.sleep(next(delays, 0) if query.kind == "signal" else 0)
        return await find(scope, query)

    engine.store.find = slow_at_first
    assert (await engine.recover(run)).output == "in time"
