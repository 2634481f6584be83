"""An application's loop may start each task inside the call that creates it."""

import asyncio

import pytest

from onceward import Agent, Engine, step, workflow
from onceward.testing import ScriptedModel

pytestmark = pytest.mark.skipif(
    not hasattr(asyncio, "eager_task_factory"), reason="Eager tasks need Python 3.12"
)
echo = Agent("echo")


@step(effect="read")
async def invert(n: int) -> float:
    return 1 / n


@workflow
async def eager(ctx) -> list:
    results = await ctx.map(invert, [0, 1, 2], return_exceptions=True)
    await (await ctx.spawn(echo, "Hello")).result()
    return [type(results[0]).__name__, *results[1:]]


async def test_runs_and_their_agents_finish(store_url):
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    async with Engine(store_url, model=ScriptedModel(lambda _: "Hello")) as engine:
        runs = await asyncio.gather(*(engine.run(eager()) for _ in range(4)))
        runs.append(await engine.start(eager()))
        await engine.work(until_idle=True)
        assert await engine.agents.settle() == []
        for run in runs:
            assert (await engine.get(run)).output == ["ZeroDivisionError", 1, 0.5]
