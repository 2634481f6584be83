"""The tools of a `@durable` function."""

import asyncio
import inspect
import itertools

import pytest

from onceward import Denied, Depends, OncewardError, RunInfo, durable
from onceward.testing import call, prompt_of, results_of
from tests.durable.agents_of_others import (
    charge,
    charge_sync,
    langgraph_sync,
    note,
)
from tests.durable.asking import ask_sync, converse


async def test_parallel_calls_of_one_reply_each_run_once(shop):
    calls = [call("charge", cents=cents) for cents in (500, 5, 600)]
    shop.provider.reply = lambda request: ", ".join(results_of(request)) or calls
    async with shop.engine() as engine:
        run = await engine.run(langgraph_sync.bind("Go"))
        while run.gates:
            await engine.approve(run.gates[0])
            run = await engine.resume(run)
    assert run.output == "charged 500, charged 5, charged 600"
    assert (shop.paid(), len(shop.effects())) == (2, 3)


async def test_a_tool_inside_a_tool_is_part_of_it_and_never_skips_an_approval(shop):
    @durable.tool
    def order(cents: int) -> str:
        return charge_sync(cents) if cents else ask_sync("Inside")

    @durable
    def agent(cents: int) -> str:
        return order(cents)

    async with shop.engine() as engine:
        assert (await engine.run(agent.bind(500))).error.code == "step.nested"
        run = await engine.run(agent.bind(0))
        assert (await engine.resume(run)).output == "<Inside>"
    assert (run.usage.requests, shop.paid(), shop.effects()) == (1, 1, [])


TICKETS = itertools.count(1)


@durable.tool
async def take_ticket() -> int:
    note("ticket")
    return next(TICKETS)


def wants_a_ticket(request):
    return f"{prompt_of(request)} has {x[0]}" if (x := results_of(request)) else call("take_ticket")


async def test_identical_calls_of_two_agents_keep_their_own_results(shop):
    shop.provider.reply, order = wants_a_ticket, [1]

    @durable
    async def pair(first: str, second: str) -> list[str]:
        names = [first, second][:: order[0]]
        return sorted(await asyncio.gather(*(converse(name, take_ticket) for name in names)))

    async with shop.engine() as engine:
        run = await engine.run(pair("Ada", "Bo"))
        order[0] = -1
        assert (await engine.resume(run)).output == run.output
        assert (shop.paid(), len(shop.effects())) == (4, 2)

        edited = await engine.resume(run, args={"second": "Bob"})
        assert edited.output == [run.output[0], run.output[1].replace("Bo", "Bob")]
        unsure = await engine.resume(run, args={"first": "Cy", "second": "Di"})
    assert ({gate.kind for gate in unsure.gates}, shop.effects()) == ({"repeat"}, [])


@pytest.mark.parametrize("shows_the_model", [True, False])
async def test_a_resume_retries_a_tools_exception_unless_a_model_has_read_it(shop, shows_the_model):
    shop.provider.reply, broken = lambda x: "".join(results_of(x)) or call("fetch"), [True]

    @durable.tool(effect="read")
    async def fetch() -> str:
        if broken.pop() if broken else False:
            raise LookupError("down")
        return "up"

    @durable
    async def agent() -> str:
        return await converse("Go", fetch, catches=LookupError if shows_the_model else ())

    async with shop.engine() as engine:
        run = await engine.resume(await engine.run(agent()))
    assert (run.output, shop.paid()) == ("down" if shows_the_model else "up", 2)


async def test_tools_have_dependencies_and_keys_as_steps_do(shop):
    def user_of(run: RunInfo):
        return run.tags["user"]

    @durable.tool(once_per=lambda order: order)
    def refund(order: str, user: str = Depends(user_of)) -> str:
        note(f"refund {order} for {user}")
        return user

    @durable
    def agent() -> str:
        return refund("A-17")

    async with shop.engine() as engine:
        runs = [await engine.run(agent.bind(), tags={"user": user}) for user in ("ada", "bo")]
    assert ([run.output for run in runs], shop.effects()) == (["ada"] * 2, ["refund A-17 for ada"])
    assert list(inspect.signature(refund).parameters) == ["order"]
    assert refund("B-2", user="cy") == "cy"
    with pytest.raises(OncewardError, match="pass user="):
        refund("B-2")


async def test_a_read_runs_again_after_an_effect_before_it_has_changed(shop):
    @durable.tool(effect="idempotent")
    async def write(text: str) -> None:
        shop.log.write_text(text)

    @durable.tool(effect="read")
    async def read() -> str:
        return shop.log.read_text()

    @durable
    async def agent(text: str) -> str:
        await write(text)
        return await read()

    async with shop.engine() as engine:
        run = await engine.run(agent("a"))
        outputs = [(await engine.resume(run, args={"text": text})).output for text in "ba"]
    assert outputs == ["b", "a"]


async def test_a_denial_is_raised_where_no_model_asked_for_the_call(shop):
    @durable
    async def agent() -> str:
        try:
            return await charge(500)
        except Denied as denial:
            return denial.reason

    async with shop.engine() as engine:
        run = await engine.run(agent())
        await engine.deny(run.gates[0], reason="no")
        assert (await engine.recover(run)).output == "no"
