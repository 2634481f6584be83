"""`once` effects: `once_per`, nested steps, and calls that are only queued."""

import asyncio
import threading

import pytest

from onceward import Engine, idempotency_key, step, workflow
from onceward.execution import threads
from onceward.stores import store_from
from onceward.testing import Crashed, CrashingStore, MemoryStore
from tests.support.world import until


@pytest.fixture
def refunds(log):
    @step(once_per=lambda order: order)
    async def refund(order: str, cents: int) -> int:
        log.append((order, cents))
        await asyncio.sleep(0.01)
        return cents

    @workflow
    async def refunds(ctx, orders: list[str], cents: int) -> list[int]:
        return await asyncio.gather(*(refund(order, cents) for order in orders))

    return refunds


async def test_a_key_runs_once_in_its_scope_across_runs_and_gc(store_url, refunds, log):
    async with Engine(store_url) as engine:
        runs = await asyncio.gather(*(engine.run(refunds(["a", "a"], n)) for n in (1, 2, 3)))
        [(_, first)] = log
        assert [run.output for run in runs] == [[first, first]] * 3
        await engine.gc(older_than=0)
        run = await engine.run(refunds(["a"], 7))
        run = await engine.resume(run, args={"orders": ["b", "a"]})
        assert run.output == [7, first]
        assert (await engine.scoped("other").run(refunds(["a"], 9))).output == [9]


async def test_a_key_whose_result_was_lost_is_in_doubt_for_every_run(refunds, log):
    async with Engine(CrashingStore(store_from("memory:"), "refund")) as engine:
        with pytest.raises(Crashed):
            await engine.run(refunds(["a"], 1))
        [crashed], other = await engine.runs(), await engine.run(refunds(["a"], 2))
        assert [gate.kind for gate in other.gates] == ["in_doubt"]
        await engine.answer(other.gates[0], 1)
        assert (await engine.resume(other)).output == (await engine.resume(crashed)).output == [1]
    assert log == [("a", 1)]


async def test_keys_move_with_an_export(engine, refunds, log):
    await engine.run(refunds(["a"], 1))
    async with Engine("memory:") as other:
        await other.import_([line async for line in engine.export()])
        assert (await other.run(refunds(["a"], 2))).output == [1]


@pytest.mark.parametrize("outer", ["pure", "read", "idempotent", "once"])
async def test_a_once_step_runs_only_inside_another_once_step(outer, engine, log):
    @step
    async def charge() -> None:
        log.append(idempotency_key())

    @step(effect=outer)
    async def checkout() -> None:
        await charge()
        await charge()
        log.append(idempotency_key())

    @workflow
    async def flow(ctx) -> None:
        await checkout()

    run = await engine.run(flow())
    expected = (None, 3) if outer == "once" else ("step.nested", 0)
    assert (run.error and run.error.code, len(set(log))) == expected


@pytest.fixture
def held(monkeypatch):
    """Two threads for each scope, and an event that the steps on them wait for."""
    monkeypatch.setattr(threads, "PER_SCOPE", 2)
    yield (event := threading.Event())
    event.set()


def campaign_of(log, held, **options):
    @step(**options)
    def send(n: int) -> None:
        log.append(n)
        held.wait(20)

    @workflow
    async def campaign(ctx) -> list[str]:
        return list(map(repr, await ctx.map(send, range(6), return_exceptions=True)))

    return campaign


async def test_a_queued_call_does_not_start_after_a_cancel_and_is_not_in_doubt(engine, log, held):
    running = asyncio.create_task(engine.run(campaign_of(log, held)()))
    await until(lambda: len(log) == 2)
    [run] = await engine.runs()
    cancelling = asyncio.create_task(engine.cancel(run))

    async def is_cancelled():
        return any('"cancelled"' in line for line in [x async for x in engine.export()])

    await until(is_cancelled)
    held.set()
    assert ((await cancelling).status, (await running).status, len(log)) == (*["cancelled"] * 2, 2)
    assert ((await engine.resume(run)).status, sorted(log)) == ("completed", [*range(6)])


async def test_a_call_times_out_only_once_it_has_a_thread(engine, log, held):
    run = await engine.run(campaign_of(log, held, timeout=0.05)())
    assert sorted(log) == [*range(6)] and all("TimeoutError" in text for text in run.output)


async def test_one_runs_steps_leave_threads_for_other_runs_and_scopes(engine, log, held):
    @step
    def quick() -> str:
        return "done"

    @workflow
    async def small(ctx) -> str:
        return await quick()

    running = asyncio.create_task(engine.run(campaign_of(log, held)()))
    await until(lambda: len(log) == 2)
    for tenant in (engine, engine.scoped("other")):
        assert ((await tenant.run(small())).output, len(log)) == ("done", 2)
    held.set()
    await running


async def test_a_key_in_doubt_gates_a_deleted_run_that_is_started_again(log):
    @step(once_per=lambda order: order)
    async def pay(order: str) -> None:
        log.append(order)

    @workflow
    async def checkout(ctx):
        await pay("a")

    store = MemoryStore()
    async with Engine(CrashingStore(store, "pay")) as crashing, Engine(store) as engine:
        with pytest.raises(Crashed):
            await crashing.run(checkout(), idempotency_key="k")
        await engine.delete(await engine.cancel("key:k"))
        run = await asyncio.wait_for(engine.run(checkout(), idempotency_key="k"), 20)
    assert ([gate.kind for gate in run.gates], log) == (["in_doubt"], ["a"])


@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError])
async def test_a_keyed_step_that_exits_has_failed_and_is_not_waited_for(log, error):
    @step(once_per=lambda order: order)
    async def pay(order: str) -> None:
        log.append(order)
        raise error

    @workflow
    async def checkout(ctx):
        try:
            await pay("a")
        except RuntimeError:
            await pay("a")

    async with Engine(MemoryStore()) as engine:
        run = await asyncio.wait_for(engine.run(checkout()), 20)
    assert ([gate.kind for gate in run.gates], log) == (["repeat"], ["a"])


async def test_a_decision_to_reuse_does_not_pass_to_another_function_of_that_name(engine, log):
    class Sandbox:
        @staticmethod
        async def charge() -> str:
            log.append("sandbox")
            return "sandbox"

    class Live:
        @staticmethod
        async def charge() -> str:
            log.append("live")
            return "live"

    sandbox, live = step(Sandbox.charge), step(Live.charge)

    @workflow
    async def pay(ctx, is_live: bool) -> str:
        return await (live if is_live else sandbox)()

    run = await engine.resume(await engine.run(pay(False)), redo="charge")
    await engine.reuse(run.gates[0])
    run = await engine.resume(run, args={"is_live": True})
    [gate] = run.gates
    assert "data" in gate.earlier.differs
    assert ((await engine.recover(run, approve=gate)).output, log) == ("live", ["sandbox", "live"])
