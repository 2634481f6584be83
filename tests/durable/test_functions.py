"""How a `@durable` function runs: by itself, in a workflow, on threads and as a method."""

import asyncio
import contextlib
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from onceward import Budget, durable, step, workflow
from onceward.testing import Crashed
from tests.durable.agents_of_others import (
    charge,
    charge_sync,
    note,
    openai_async,
    openai_sync,
)
from tests.durable.asking import ask, ask_sync
from tests.support.world import until


async def test_outside_a_run_both_decorators_do_nothing(shop):
    assert await openai_async("Charge 500") == "Done: charged 500"
    assert await asyncio.create_task(openai_async("Charge 500")) == "Done: charged 500"
    assert await asyncio.to_thread(openai_sync, "Charge 500") == "Done: charged 500"
    assert (shop.paid(), len(shop.effects())) == (9, 6)
    assert inspect.isfunction(charge) and str(inspect.signature(charge)) == "(cents: int) -> str"
    assert inspect.iscoroutinefunction(charge) and inspect.iscoroutinefunction(openai_async)


async def test_an_engine_runs_the_call_of_an_async_function_as_it_would_a_workflows(shop):
    async with shop.engine() as engine:
        run = await engine.run(openai_async("Charge 5"))
        turns = await engine.transcript(run, "openai_async")
        report = await engine.report(run)
    assert [(turn.role, turn.text) for turn in turns] == [
        ("system", "Be brief."),
        ("user", "Charge 5"),
        ("call", '{"order":"A-17"}'),
        ("result", "5 cents"),
        ("call", '{"cents":5}'),
        ("result", "charged 5"),
        ("assistant", "Done: charged 5"),
    ]
    assert report.by_agent["openai_async"].paid == report.by_model["openai-chat:gpt-5"].paid
    assert report.total.paid == run.usage and run.usage.requests == 3


@pytest.mark.parametrize("agent", [openai_sync, openai_async], ids=lambda agent: agent.name)
async def test_a_new_item_among_concurrent_functions_meets_no_false_gate(shop, agent):
    @workflow
    async def flow(ctx, amounts: list[int]) -> list[str]:
        return await ctx.map(agent, [f"Charge {cents}" for cents in amounts])

    async with shop.engine() as engine:
        run = await engine.run(flow([1, 2, 3]))
        assert (shop.paid(), len(shop.effects())) == (9, 6)
        run = await engine.resume(run, args={"amounts": [4, 1, 2, 3]})
    assert run.output == [f"Done: charged {cents}" for cents in (4, 1, 2, 3)]
    assert (shop.paid(), shop.effects()) == (3, ["lookup A-17", "charge 4"])


async def test_gates_of_many_functions_open_together_and_their_threads_end(shop):
    @workflow
    async def flow(ctx) -> list[str]:
        return await ctx.map(openai_sync, [f"Charge {cents}" for cents in (101, 102, 103)], limit=2)

    async with shop.engine() as engine:
        run = await engine.run(flow())
        assert (run.status, len(run.gates)) == ("parked", 3)
        await until(lambda: not any("openai_sync" in x.name for x in threading.enumerate()))
        run = await engine.recover(run, approve=run.gates)
    assert (run.status, shop.paid(), len(shop.effects())) == ("completed", 9, 6)


async def test_more_sync_functions_than_there_are_step_threads_can_call_tools(shop):
    everyone = threading.Barrier(80)

    @durable.tool(effect="read")
    def double(n: int) -> int:
        return 2 * n

    @durable
    def work(n: int) -> int:
        everyone.wait(20)
        return double(n)

    @workflow
    async def flow(ctx) -> int:
        return sum(await ctx.map(work, range(80)))

    async with shop.engine() as engine:
        assert (await engine.run(flow())).output == 80 * 79


async def test_a_reply_that_takes_longer_than_any_lull_does_not_stop_the_run(shop):
    shop.provider.latency = 0.3

    @step(effect="read")
    async def summarise(text: str) -> str:
        return await ask(text)

    @workflow
    async def flow(ctx) -> str:
        return await summarise(await summarise(await openai_async("Charge 5")))

    async with shop.engine() as engine:
        run = await engine.run(flow(), budget=Budget(tokens=10_000))
    assert (run.output, shop.paid()) == ("<<Done: charged 5>>", 5)


async def test_requests_from_plain_threads_are_recorded(shop):
    pool = ThreadPoolExecutor(2)

    @durable
    def fan_out() -> list[str]:
        said = list(pool.map(ask_sync, "ab"))
        thread = threading.Thread(target=lambda: said.append(ask_sync("c")))
        thread.start()
        thread.join()
        return said

    async with shop.engine() as engine:
        run = await engine.resume(await engine.run(fan_out.bind()))
    assert (run.output, shop.paid()) == (["<a>", "<b>", "<c>"], 3)
    with pool:
        assert (pool.submit(ask_sync, "a").result(), shop.paid()) == ("<a>", 1)


async def test_a_thread_that_outlives_a_parked_run_cannot_get_past_a_gate(shop):
    parked, threads = threading.Event(), []

    def late():
        parked.wait(20)
        for attempt in (lambda: charge_sync(600), lambda: ask_sync("Late")):
            with contextlib.suppress(asyncio.CancelledError):
                attempt()

    @durable
    def agent() -> str:
        threads.append(threading.Thread(target=late))
        threads[0].start()
        return charge_sync(500)

    async with shop.engine() as engine:
        assert (await engine.run(agent.bind())).status == "parked"
        await until(lambda: not any(x.name == "onceward-agent" for x in threading.enumerate()))
        parked.set()
        await asyncio.to_thread(threads[0].join)
    assert (shop.paid(), shop.effects()) == (0, [])


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_cancelled_function_runs_its_cleanup_and_a_parked_one_does_not(shop, is_async):
    @durable.tool(approval=True)
    def pay() -> None:
        note("pay")

    @durable.tool
    def release() -> None:
        note("release")

    def in_thread() -> None:
        try:
            pay()
        finally:
            release()

    async def on_loop() -> None:
        try:
            await charge(500)
        finally:
            await asyncio.to_thread(release)

    async with shop.engine() as engine:
        run = await engine.run(durable(on_loop if is_async else in_thread).bind())
        assert (run.status, shop.effects()) == ("parked", [])
        await engine.cancel(run)
        await until(lambda: shop.log.read_text())
        assert ((await engine.wait(run)).status, shop.effects()) == ("cancelled", ["release"])


async def test_a_workflows_timeout_around_a_function_replays(shop):
    @durable
    async def slow() -> None:
        await ask("First")
        await asyncio.Event().wait()

    @workflow
    async def flow(ctx) -> str:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(slow(), 0.5)
        return await charge(1)

    async with shop.engine(crash_at="charge") as engine:
        with pytest.raises(Crashed):
            await engine.run(flow())
        run = await engine.recover((await engine.runs())[0])
    assert ([gate.kind for gate in run.gates], shop.paid()) == (["in_doubt"], 1)


async def test_methods_can_be_durable_and_be_tools(shop):
    class Till:
        def __init__(self, name):
            self.name = name

        @durable.tool
        async def ring(self, cents: int) -> str:
            note(self.name)
            return f"{self.name} rang {cents}"

        @durable
        async def serve(self, cents: int) -> str:
            return await ask(await self.ring(cents))

    @workflow
    async def flow(ctx) -> str:
        return await Till("north").serve(5)

    async with shop.engine() as engine:
        run = await engine.resume(await engine.run(flow()))
    assert (run.output, shop.paid(), shop.effects()) == ("<north rang 5>", 1, ["north"])


async def test_a_run_of_a_method_goes_on_with_the_object_that_started_it(shop):
    class Till:
        def __init__(self, name):
            self.name = name

        @durable
        async def serve(self) -> str:
            return f"{self.name} {await charge(500)}"

    async with shop.engine() as engine:
        runs = [await engine.run(Till(name).serve()) for name in ("north", "south")]
        runs = [await engine.recover(run, approve=run.gates) for run in runs]
        runs = [await engine.resume(run) for run in runs]
    assert [run.output for run in runs] == ["north charged 500", "south charged 500"]
    assert shop.effects() == ["charge 500"] * 2


async def test_a_fork_and_a_diff_show_only_the_functions_calls(shop):
    @durable
    async def agent(word: str) -> str:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(charge(500), 0.05)
        return await ask(word)

    async with shop.engine() as engine:
        run = await engine.run(agent("tides"))
        same, other = await engine.fork(run), await engine.fork(run, args={"word": "moons"})
        assert (await engine.diff(run, same)).changes == []
        assert [x.kind for x in (await engine.diff(run, other)).changes] == ["model", "value"]
        events = (await engine.report(other)).events
    assert [x.why for x in events if x.why] == ["prompt changed: 'tides' -> 'moons'"]
    assert (len({x.task for x in events}), shop.paid()) == (1, 2)
