"""A parked run that stays in memory goes on as a replay would, and only while nothing changed."""

import asyncio
import gc
from decimal import Decimal

import pytest

from onceward import Depends, Engine, step, workflow
from onceward.engine import warm
from onceward.execution.live import LiveExecution
from onceward.stores.protocol import Query
from onceward.testing import FakeClock, call
from tests.support.fleet import refused, until_status, working

passes, sent = [], []


@pytest.fixture(autouse=True)
def _fresh():
    passes.clear()
    sent.clear()


@step(approval=True)
async def pay(amount: Decimal) -> str:
    sent.append(amount)
    return f"paid {amount}"


@workflow
async def interview(ctx, count: int) -> list[int]:
    passes.append("interview")
    return [await ctx.ask(f"Question {index}?", answer=int) for index in range(count)]


@workflow
async def payroll(ctx, count: int) -> list[str]:
    passes.append("payroll")
    return await ctx.map(lambda index: pay(Decimal(index)), range(count))


async def answered(engine, run, value=1):
    return await engine.recover(run, answer={run.gates[0].id: value})


async def warmed(engine, invocation):
    """A run is replayed at its first wake, and stays in memory from then on."""
    return await engine.recover(await engine.run(invocation))


async def test_a_run_is_replayed_once_however_often_it_parks(site):
    engine = await site.engine()
    run = await engine.run(interview(8))
    for value in range(8):
        assert [gate.message for gate in run.gates] == [f"Question {value}?"]
        run = await answered(engine, run, value)
    assert (run.output, len(passes)) == (list(range(8)), 2)


async def test_a_worker_hears_of_decisions_from_another_process(site):
    worker, person = await site.engine(), await site.engine()
    async with working(worker):
        run = await until_status(person, await person.start(payroll(6)), "parked")
        for gate in run.gates:
            await person.approve(gate)
            await person.wait(run, 20)
    assert (await person.get(run)).output == [f"paid {index}" for index in range(6)]
    assert (sorted(sent), len(passes)) == (list(range(6)), 2)
    assert await person.store.find(site.scope, Query("gate_news")) == []


async def test_another_process_that_has_had_the_run_makes_the_copy_stale(site):
    one, other = await site.engine(), await site.engine()
    run = await warmed(one, interview(4))
    for value, engine in enumerate([other, one, one, other]):
        run = await answered(engine, run, value)
    assert run.output == [0, 1, 2, 3]


async def test_a_resume_never_takes_the_copy(memory):
    engine = await memory.engine()
    run = await warmed(engine, interview(3))
    run = await engine.resume(run, args={"count": 1})
    assert (await answered(engine, run, 7)).output == [7]


async def test_a_line_that_was_restored_to_another_state_makes_the_copy_stale(memory):
    engine, other = await memory.engine(), await memory.engine()
    run = await engine.run(interview(2))
    backup = [line async for line in engine.export(run)]
    run = await answered(engine, run, 1)
    await other.delete(await other.cancel(run))
    await other.import_(backup)
    run = await answered(other, await other.get(run), 2)
    assert (await answered(engine, run, 3)).output == [2, 3]


async def test_a_step_that_is_defined_anew_runs_its_new_code(memory):
    cell = {"step": step, "workflow": workflow, "__name__": "cell"}
    source = "@step(approval=True)\nasync def greet() -> str: return {!r}"
    exec(source.format("old"), cell)
    exec("@workflow\nasync def greeting(ctx): return await greet()", cell)
    engine = await memory.engine()
    run = await warmed(engine, cell["greeting"]())
    exec(source.format("new"), cell)
    assert (await engine.recover(run, approve=run.gates)).output == "new"


async def test_a_new_helper_of_a_step_makes_the_copy_stale(memory):
    cell = {"step": step, "workflow": workflow, "passes": passes, "__name__": "cell"}
    exec("def word(): return 'old'", cell)
    exec("@step(approval=True)\nasync def greet() -> str: return word()", cell)
    exec("@workflow\nasync def greeting(ctx): passes.append(0); return await greet()", cell)
    engine = await memory.engine()
    run = await warmed(engine, cell["greeting"]())
    exec("def word(): return 'new'", cell)
    run = await engine.recover(run, approve=run.gates)
    assert (run.output, len(passes)) == ("new", 3)
    # The record is the new code's, so a resume has nothing to ask.
    assert (await engine.resume(run)).output == "new"


async def test_a_cancel_comes_before_an_approval_that_waited_with_it(memory):
    engine, person = await memory.engine(), await memory.engine()
    run = await warmed(engine, payroll(1))
    await person.approve(run.gates[0])
    assert (await engine.cancel(run)).status == "cancelled"
    assert (sent, len(passes)) == ([], 2)


async def test_an_edit_that_does_not_fit_its_type_is_refused_and_changes_nothing(memory):
    engine = await memory.engine()
    run = await warmed(engine, payroll(2))
    with refused("gate.invalid_arguments"):
        await engine.approve(run.gates[0], {"amount": "12,50"})
    await engine.approve(run.gates[0], {"amount": "12.50"})
    run = await engine.recover(run, approve=run.gates[1])
    assert (run.output, len(passes)) == (["paid 12.50", "paid 1"], 2)


@pytest.mark.parametrize("answers_in_time", [True, False])
async def test_a_timer_waits_for_the_lease_and_loses_to_an_earlier_answer(answers_in_time):
    @workflow
    async def patient(ctx) -> str:
        passes.append("patient")
        try:
            async with asyncio.timeout(3600):
                return await ctx.ask("There?")
        except TimeoutError:
            return "nobody"

    clock = FakeClock()
    async with Engine("memory:", clock=clock) as engine:
        run = await warmed(engine, patient())
        if answers_in_time:
            await engine.answer(run.gates[0], "here")
        clock.advance(7200)
        assert (await engine.get(run)).status == "parked"
        assert (await engine.recover(run)).output == ("here" if answers_in_time else "nobody")
    assert len(passes) == 2


async def test_signals_reach_a_warm_run_in_order(memory):
    @workflow
    async def listener(ctx) -> list:
        passes.append("listener")
        return [await ctx.receive("news") for _ in range(4)]

    engine = await memory.engine()
    run = await engine.run(listener())
    for value in range(4):
        await engine.signal(run, "news", value)
        run = await engine.recover(run)
    assert (run.output, len(passes)) == ([0, 1, 2, 3], 2)


async def test_a_dependency_is_closed_at_each_park_and_made_again(memory):
    async def client():
        sent.append("open")
        yield "client"
        sent.append("close")

    @step(effect="read")
    async def look(index: int, connection: str = Depends(client)) -> str:
        return connection

    @workflow
    async def looking(ctx) -> None:
        for index in range(3):
            await look(index)
            await ctx.ask(f"Again {index}?", answer=int)

    engine = await memory.engine()
    run = await answered(engine, await answered(engine, await engine.run(looking())))
    assert (run.status, sent) == ("parked", ["open", "close"] * 3)


@pytest.mark.parametrize(("limit", "replays"), [(0, 6), (135_000, 2), (10**8, 0)])
async def test_the_run_that_parked_longest_ago_makes_room(memory, limit, replays):
    engine = await memory.engine(warm_bytes=limit)
    first, second, third = [await warmed(engine, interview(9)) for _ in range(3)]
    passes.clear()
    for run in (third, second, first):
        run = await answered(engine, run)
    for run in (first, third, first):
        await answered(engine, await engine.get(run))
    assert len(passes) == replays


@pytest.mark.parametrize("held_in", ["arguments", "gate", "session"])
async def test_what_a_run_holds_outside_its_journal_counts_toward_the_bound(memory, held_in):
    large, world = "x" * 300_000, memory.world

    @workflow
    async def holding(ctx, text: str) -> None:
        passes.append("holding")
        await ctx.ask("First?", answer=int)
        if held_in == "session":
            await ctx.agent("Pay.", session="long", tools=[world.pay])
        await ctx.ask(large if held_in == "gate" else "Second?")

    engine = await memory.engine(warm_bytes=250_000)
    world.reply = lambda request: "Noted." if not request.tools else call("pay", amount=1)
    await engine.task(large, session="long")
    run = await engine.run(holding(large if held_in == "arguments" else ""))
    await engine.recover(await answered(engine, run))
    assert len(passes) == 3


async def test_a_wake_journals_nothing_for_each_timer_that_goes_on_waiting(memory):
    @workflow
    async def timed(ctx) -> list[str]:
        return await ctx.map(lambda index: asyncio.wait_for(pay(Decimal(index)), 3600), range(40))

    engine = await memory.engine()
    run = await engine.run(timed())
    for gate in run.gates:
        run = await engine.recover(run, approve=gate)
    assert run.status == "completed"
    assert len(await engine.store.load(memory.scope, run.line)) < 40 * 12


async def test_a_copy_is_unwound_when_it_expires_or_the_engine_closes(monkeypatch):
    unwound = asyncio.Queue()

    @workflow
    async def guarded(ctx) -> None:
        try:
            await ctx.ask("Well?")
        finally:
            unwound.put_nowait(None)

    async with Engine("memory:") as engine:
        monkeypatch.setattr(warm, "KEEP_SECONDS", 0.01)
        await warmed(engine, guarded())
        async with asyncio.timeout(20):
            for _ in range(2):
                await unwound.get()
        monkeypatch.undo()
        await warmed(engine, guarded())
        assert unwound.qsize() == 1
    assert unwound.qsize() == 2


async def test_a_timer_does_not_keep_a_dropped_copy_in_memory(memory):
    @workflow
    async def sleeper(ctx) -> None:
        await asyncio.sleep(3600)

    engine = await memory.engine(warm_bytes=1)
    # The loop keeps a cancelled timer for as long as a live one is due before it.
    earlier = asyncio.get_running_loop().call_later(600, print)
    run = await warmed(engine, sleeper())
    await asyncio.sleep(0.01)
    gc.collect()
    earlier.cancel()
    assert not [x for x in gc.get_objects() if type(x) is LiveExecution and x.run.id == run.id]


def test_the_bound_is_a_number_of_bytes():
    with refused("engine.invalid"):
        Engine("memory:", warm_bytes=-1)
