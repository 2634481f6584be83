import asyncio
import time

import pytest

from onceward import Agent, Engine, OncewardError, tool, workflow
from onceward.testing import ScriptedModel, call, results_of


def refunds(request):
    return "done" if results_of(request) else call("refund")


async def test_a_parked_task_goes_on_with_its_own_tools():
    paid = []

    def tools_of(tenant):
        @tool(approval=True)
        def refund() -> str:
            paid.append(tenant)
            return "ok"

        return [refund]

    async with Engine("memory:", model=ScriptedModel(refunds)) as engine:
        acme, globex = engine.scoped("acme"), engine.scoped("globex")
        run = await acme.task("Refund it.", tools=tools_of("acme"))
        await globex.task("Refund it.", tools=tools_of("globex"))
        await acme.approve(run.gates[0])
        assert (await acme.resume(run)).status == "completed"
    assert paid == ["acme"]


async def test_a_model_cannot_repeat_a_once_tool_that_timed_out():
    paid = []

    @tool(timeout=0.02)
    def refund() -> str:
        time.sleep(0.1)
        paid.append(1)
        return "ok"

    model = ScriptedModel([call("refund"), call("refund"), "done"])
    async with Engine("memory:", model=model) as engine:
        run = await engine.task("Refund it.", tools=[refund])
        await asyncio.sleep(0.3)
        assert paid == [1]
        assert [gate.kind for gate in (await engine.resume(run)).gates] == ["repeat"]


async def test_spawning_again_asks_while_the_first_agent_may_still_act():
    paid, go = [], asyncio.Event()

    @tool
    def refund() -> str:
        paid.append(1)
        return "ok"

    async def slowly(request):
        await go.wait()
        return refunds(request)

    clerk = Agent("slow-clerk", tools=[refund])

    @workflow
    async def hand_over(ctx, prompt: str) -> None:
        await ctx.spawn(clerk, prompt)

    async with Engine("memory:", model=ScriptedModel(slowly)) as engine:
        run = await engine.run(hand_over("Refund it."))
        run = await engine.resume(run, args={"prompt": "Refund it, please."})
        go.set()
        await engine.agents.settle()
    assert paid == [1]
    assert [gate.kind for gate in run.gates] == ["repeat"]


async def test_a_key_still_refuses_other_work_after_a_resume():
    @workflow
    async def order(ctx, number: int) -> int:
        return number

    async with Engine("memory:") as engine:
        await engine.resume(await engine.run(order(1), idempotency_key="k"), args={"number": 3})
        assert (await engine.run(order(1), idempotency_key="k")).output == 3
        with pytest.raises(OncewardError, match="key_reused"):
            await engine.run(order(2), idempotency_key="k")


@pytest.mark.parametrize("option", [{"lease": 0}, {"append_timeout": -1}, {"park_after": "60"}])
def test_bad_timing_is_refused(option):
    with pytest.raises(OncewardError):
        Engine("memory:", **option)
