"""What a worker's runs start stays within the worker's limits."""

import asyncio

import pytest

from onceward import Agent, Engine, step, workflow
from onceward.testing import ScriptedModel, call, results_of
from onceward.toolsets import WorkflowTools
from onceward.workflows.scripts import Allow

hand = Agent("hand")
busy = {"now": 0, "peak": 0, "done": 0}


async def occupy(_=None):
    busy["now"] += 1
    busy["peak"] = max(busy["peak"], busy["now"])
    await asyncio.sleep(0.02)
    busy["now"] -= 1
    busy["done"] += 1
    return "done"


@step(effect="read")
async def toil() -> str:
    return await occupy()


@workflow
async def chore(ctx, n: int) -> str:
    return await toil()


@workflow
async def hire_hands(ctx, wait: bool) -> None:
    handles = await ctx.map(lambda n: ctx.spawn(hand, f"Job {n}"), range(12))
    # A short timer keeps the run in memory, and so in its slot.
    async with asyncio.timeout(20):
        for handle in handles if wait else ():
            await handle.result()


@workflow
async def start_chores(ctx, wait: bool) -> None:
    await ctx.agent(str(wait), tools=[WorkflowTools(Allow(workflows=[chore]))])


async def reply(request):
    if not request.tools:
        return await occupy()
    wait = request.messages[0].parts[0].text == "True"
    chores = [call("run_workflow", name="chore", args={"n": n}, wait=wait) for n in range(12)]
    return "done" if results_of(request) else chores


@pytest.mark.parametrize("flow", [hire_hands, start_chores])
@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("limit", [{"concurrency": 1}, {"per_scope": 3}])
async def test_children_keep_to_the_limits_and_never_wait_for_their_parents_slot(flow, wait, limit):
    busy.update(now=0, peak=0, done=0)
    async with Engine("memory:", model=ScriptedModel(reply)) as engine:
        run = await engine.start(flow(wait))
        await engine.work(until_idle=True, **limit)
        assert (await engine.get(run)).status == "completed"
    assert busy["done"] == 12
    assert busy["peak"] <= max(limit.values())
