"""Effects in `except` and `finally` blocks: they are finished, and never forgotten."""

import asyncio
import contextlib
import itertools

import pytest
from msgspec.structs import replace

from onceward import Agent, Engine, OncewardError, step, tool, workflow
from onceward.testing import Crashed, CrashingStore, FakeClock, MemoryStore, ScriptedModel, call
from tests.support.definitions import without


@pytest.fixture
def act(log):
    @step
    async def act(name: str) -> None:
        log.append(name)

    return act


@pytest.mark.parametrize("shape", ["except", "finally", "flag", "branch", "body raises"])
async def test_after_a_refund_a_resume_asks_about_the_charge(shape, engine, log):
    @step
    async def charge() -> None:
        log.append("charge")

    @step
    async def refund() -> None:
        log.append("refund")

    @step(effect="read")
    async def reserve() -> bool:
        if "refund" not in log and shape != "body raises":
            raise OSError("The warehouse is down.")
        return "refund" in log

    @step
    async def ship() -> None:
        log.append("ship")

    @workflow
    async def order(ctx) -> None:
        await charge()
        reserved = False
        try:
            reserved = await reserve()
            if not reserved:
                raise OSError("Out of stock.")
        except OSError:
            if shape in ("except", "body raises"):
                await refund()
            elif shape == "branch":
                await ctx.parallel(refund())
            if shape != "flag":
                raise
        finally:
            if shape == "finally" and not reserved:
                await refund()
        if not reserved:
            await refund()
            raise OSError("Refunded.")
        await ship()

    run = await engine.run(order())
    assert (run.status, log) == ("failed", ["charge", "refund"])
    [gate] = (await engine.resume(run, recheck=shape == "body raises")).gates
    assert (gate.kind, log) == ("repeat", ["charge", "refund"]) and "refund" in gate.message
    if shape != "flag":
        assert gate.tool == "charge" and not gate.unchanged
        await engine.approve(gate)
        assert (await engine.resume(run)).status == "completed"
        assert log == ["charge", "refund", "charge", "ship"]


async def after_a_timeout():
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(0.001):
            await asyncio.Future()


async def after_a_task_that_raises():
    async def fail():
        raise KeyError

    with contextlib.suppress(KeyError):
        await asyncio.create_task(fail())


async def after_a_cancel_of_its_own():
    with contextlib.suppress(asyncio.CancelledError):
        asyncio.current_task().cancel()
        await asyncio.sleep(0)
    asyncio.current_task().uncancel()


@pytest.mark.parametrize(
    ("mishap", "shape"),
    [
        *itertools.product([after_a_timeout, after_a_task_that_raises], ["call", "task", "branch"]),
        (after_a_cancel_of_its_own, "call"),
    ],
)
async def test_a_refund_is_cleanup_although_its_helper_caught_an_error_first(
    mishap, shape, engine, act, log
):
    async def undo(ctx):
        await mishap()
        wrap = {"call": lambda x: x, "task": asyncio.ensure_future, "branch": ctx.parallel}[shape]
        await wrap(act("refund"))

    @workflow
    async def order(ctx) -> None:
        await act("charge")
        try:
            raise OSError("Out of stock.")
        except OSError:
            await undo(ctx)
            raise

    run = await engine.run(order())
    [gate] = (await engine.resume(run)).gates
    assert (gate.kind, gate.arguments, log) == ("repeat", {"name": "charge"}, ["charge", "refund"])


@pytest.mark.parametrize("shape", ["a spawned agent", "no except block"])
async def test_a_resume_grants_nothing_after_a_refund_by(shape, engine, act, log):
    @tool
    async def refund() -> None:
        log.append("refund")

    clerk = Agent("clerk", tools=[refund], model=ScriptedModel([call("refund"), "Done."]))

    @step(effect="read")
    async def reserve() -> None:
        if "refund" not in log:
            raise OSError("The warehouse is down.")

    @step(effect="idempotent")
    async def grant() -> None:
        log.append("grant")

    @workflow
    async def order(ctx) -> None:
        await act("charge")
        try:
            await reserve()
        except OSError:
            if shape == "a spawned agent":
                await (await ctx.spawn(clerk, "Refund it.")).result()
                raise
        else:
            return await grant()
        await refund()
        raise OSError("Refunded.")

    run = await engine.resume(await engine.run(order()))
    assert ([gate.kind for gate in run.gates], log) == (["repeat"], ["charge", "refund"])


async def test_one_resume_finishes_a_run_whose_agent_was_approved_long_ago(log):
    @tool(approval=True)
    async def post() -> None:
        log.append("post")

    poster = Agent("poster", tools=[post], model=ScriptedModel([call("post"), "Done."]))

    @workflow
    async def flow(ctx) -> str:
        return (await (await ctx.spawn(poster, "Post it.")).result()).output

    clock = FakeClock()
    async with Engine(MemoryStore(clock), clock=clock) as engine:
        run = await engine.run(flow())
        await engine.approve(run.gates[0])
        clock.advance(60)
        assert ((await engine.resume(run)).output, log) == ("Done.", ["post"])


def order_of(act):
    @workflow(key="one")
    async def order(ctx) -> None:
        await act("charge")
        try:
            await ctx.ask("Ship?")
        finally:
            await act("refund")
            await act("release")

    return order


@pytest.mark.parametrize("way", ["recover", "resume", "cancel"])
async def test_a_cancelled_run_finishes_its_cleanup_through_a_crash(way, act, log):
    async with Engine(CrashingStore(MemoryStore(), "act", nth=2)) as engine:
        run = await engine.run(order_of(act)())
        question = run.gates[0]
        run = await engine.cancel(run)
        assert (run.status, [gate.kind for gate in run.gates]) == ("parked", ["in_doubt"])
        with pytest.raises(OncewardError, match=r"gate\.withdrawn"):
            await engine.answer(question, "yes")
        with pytest.raises(OncewardError, match=r"run\.cancelling"):
            await engine.resume(run, recheck=True)
        await engine.answer(run.gates[0], None)
        assert (await getattr(engine, way)(run)).status == "cancelled"
    assert log == ["charge", "refund", "release"]


async def test_only_force_gives_up_a_cleanup_that_has_begun(act, log):
    async with Engine(CrashingStore(MemoryStore(), "act", nth=2)) as engine:
        run = await engine.cancel(await engine.run(order_of(act)()))
        with without("order"):
            assert (await engine.cancel(run)).status == "parked"
            assert (await engine.cancel(run, force=True)).status == "cancelled"
        assert await engine.gates() == []


async def test_a_timed_out_run_finishes_its_cleanup_through_a_crash(act, log):
    @workflow
    async def slow(ctx) -> None:
        try:
            await asyncio.sleep(30)
        finally:
            await act("refund")
            await act("release")

    async with Engine(CrashingStore(MemoryStore(), "act")) as engine:
        with pytest.raises(Crashed):
            await engine.run(slow(), timeout=0.05)
        run = await engine.resume((await engine.runs())[0])
        await engine.answer(run.gates[0], None)
        assert (await engine.resume(run)).error.code == "workflow.timeout"
    assert log == ["refund", "release"]


async def test_a_cleanup_that_is_cut_short_is_named_in_the_runs_error(act, log, monkeypatch):
    @step(effect="read")
    async def hang() -> None:
        await asyncio.Event().wait()

    @workflow
    async def order(ctx) -> None:
        try:
            await ctx.ask("Ship?")
        finally:
            await hang()
            await act("refund")

    monkeypatch.setattr("onceward.execution.supervisor.CLEANUP_SECONDS", 0)
    async with Engine("memory:") as engine:
        engine.runtime.timing = replace(engine.runtime.timing, cancel_grace=0.05)
        run = await engine.cancel(await engine.run(order()))
    assert (run.status, log) == ("cancelled", []) and "took too long" in run.error.message
