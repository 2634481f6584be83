"""A stopped run that has made an effect waits for code that can reach its `finally` blocks."""

import asyncio

import pytest

from onceward import step, workflow
from onceward.engine import cancelling
from onceward.journal.runs import cancel_reason
from onceward.testing import FakeClock
from tests.support.definitions import forget
from tests.support.fleet import refused

WAITS = {
    "question": lambda ctx: ctx.ask("Ship?"),
    "timer": lambda ctx: asyncio.sleep(3600),
    "signal": lambda ctx: ctx.receive("shipped"),
}


def deploy(world, edit="", *, wait="question", charges=True):
    """Define the workflow, in place of its last edit. Each `edit` is a version of its own."""

    @step(effect="read")
    async def check() -> None:
        """An edit inserts it."""

    async def finish(ctx):
        try:
            await WAITS[wait](ctx)
        finally:
            await world.send("refund")

    async def charge():
        if charges:
            await world.send("charge")

    async def original(ctx) -> None:
        await charge()
        await ctx.agent("Pack it")
        await finish(ctx)

    async def prompt(ctx) -> None:
        await charge()
        await ctx.agent("Pack it well")
        await finish(ctx)

    async def inserted(ctx) -> None:
        await charge()
        await ctx.agent("Pack it")
        await check()
        await finish(ctx)

    async def logged(ctx) -> None:
        await charge()
        await ctx.agent("Pack it")
        ctx.log("Packed")
        await finish(ctx)

    body = {"": original, "prompt": prompt, "inserted": inserted, "logged": logged}[edit]
    forget("shop")
    return workflow(name="shop", key="one")(body)


CHARGED, REFUNDED = ["send charge"], ["send charge", "send refund"]


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("edit", ["prompt", "inserted", "removed"])
async def test_it_waits_for_a_worker_with_the_earlier_code(memory, edit, wait):
    world, engine = memory.world, await memory.engine()
    run = await engine.run(deploy(world, wait=wait)())
    forget("shop") if edit == "removed" else deploy(world, edit, wait=wait)
    waiting = await engine.cancel(run)
    assert waiting.status == ("parked" if edit == "removed" else "diverged")
    assert "its cleanup" in (waiting.waiting or waiting.error.message)
    await engine.work(until_idle=True)
    assert (await engine.get(run)).status == waiting.status and world.log == CHARGED
    deploy(world, wait=wait)
    await (await memory.engine()).work(until_idle=True)
    assert (await engine.get(run)).error.message == "Cancelled by default."
    assert world.log == REFUNDED


@pytest.mark.parametrize("wait", WAITS)
async def test_edited_code_that_comes_to_the_same_place_cleans_up(memory, wait):
    world, engine = memory.world, await memory.engine()
    run = await engine.run(deploy(world, wait=wait)())
    deploy(world, "logged", wait=wait)
    assert ((await engine.cancel(run)).status, world.log) == ("cancelled", REFUNDED)


@pytest.mark.parametrize("has_code", [True, False])
async def test_a_run_that_has_diverged_is_not_ended_without_its_cleanup(memory, has_code):
    world, engine = memory.world, await memory.engine()
    run = await engine.run(deploy(world)())
    await engine.answer(run.gates[0], "yes")
    deploy(world, "prompt")
    await engine.work(until_idle=True)
    assert (await engine.get(run)).status == "diverged"
    has_code or forget("shop")
    assert (await engine.cancel(run)).status == ("diverged" if has_code else "parked")
    forced = await engine.cancel(run, force=True)
    assert (forced.status, world.log) == ("cancelled", CHARGED)
    assert "`finally` blocks may not have run" in forced.error.message


@pytest.mark.parametrize("stop", ["cancel", "timeout"])
async def test_a_resume_that_keeps_the_turns_cleans_up_with_the_new_code(memory, stop):
    clock = FakeClock()
    world, engine = memory.world, await memory.engine(clock=clock)
    run = await engine.run(deploy(world)(), timeout=600)
    deploy(world, "prompt")
    await engine.cancel(run) if stop == "cancel" else clock.advance(601)
    assert (await engine.recover(run)).status == "diverged"
    assert (await engine.resume(run)).status == "diverged"
    with refused("run.cancelling"):
        await engine.resume(run, recheck=True)
    ended = await engine.resume(run, keep=True)
    assert ended.error.code == ("run.cancelled" if stop == "cancel" else "workflow.timeout")
    assert (world.log, world.paid()) == (REFUNDED, {"Pack it": 1})


async def test_a_cleanup_that_a_crash_cut_short_waits_for_the_earlier_code_too(memory):
    world = memory.world
    async with world.engine("send", 2) as engine:
        run = await engine.cancel(await engine.run(deploy(world)()))
        await engine.answer(run.gates[0], "sent")
        deploy(world, "prompt")
        assert (await engine.recover(run)).status == "diverged"
        deploy(world)
        assert ((await engine.recover(run)).status, world.log) == ("cancelled", REFUNDED)


@pytest.mark.parametrize("edit", ["prompt", "removed"])
async def test_a_run_with_no_effect_to_undo_ends_and_says_what_was_skipped(memory, edit):
    world, engine = memory.world, await memory.engine()
    run = await engine.run(deploy(world, charges=False)())
    forget("shop") if edit == "removed" else deploy(world, edit, charges=False)
    run = await engine.cancel(run)
    assert run.status == "cancelled" and "`finally` blocks may not have run" in run.error.message


async def test_a_cancel_does_not_spin_while_a_diverged_runs_lease_is_held(memory):
    world, engine = memory.world, await memory.engine()
    run = await engine.run(deploy(world)())
    deploy(world, "prompt")
    assert (await engine.recover(run)).status == "diverged"
    launcher = engine.launcher
    await launcher.acquire(await launcher.lease(run.line), await launcher.head(run.line))
    reads, leases = [], world.store.leases

    async def counted(lines):
        reads.append(lines)
        assert len(reads) < 10
        return await leases(lines)

    engine.store.leases = counted
    await cancelling.cancel(launcher, run.line, "someone")
    assert await cancel_reason(engine.store, memory.scope, run.id)


@pytest.mark.parametrize("is_removed", [False, True])
async def test_code_with_no_handler_has_nothing_to_wait_for(memory, is_removed):
    world, engine = memory.world, await memory.engine()

    @step
    async def charge() -> None:
        world.log.append("charge")

    async def original(ctx) -> None:
        await charge()
        await ctx.ask("Ship?")

    async def edited(ctx) -> None:
        await ctx.ask("Charge first?")

    run = await engine.run(workflow(name="plain", key="one")(original)())
    forget("plain")
    if not is_removed:
        workflow(name="plain", key="one")(edited)
    assert ((await engine.cancel(run)).status, world.log) == ("cancelled", ["charge"])
