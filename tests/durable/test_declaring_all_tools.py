"""`durable.tools`, on agents whose tools were written without Onceward."""

import pytest

from onceward import OncewardError, durable
from onceward.testing import call, results_of, turn_of
from tests.durable.agents_of_others import note, own_clients, triage

pytestmark = pytest.mark.filterwarnings("ignore:Model .* is deprecated")


def ship(parcel: str) -> str:
    """Send a parcel."""
    note(f"ship {parcel}")
    return "shipped"


@durable.tool(effect="read")
async def weigh(parcel: str) -> int:
    """Weigh a parcel."""
    note(f"weigh {parcel}")
    return 3


async def pydantic_ai() -> str:
    from pydantic_ai import Agent, FunctionToolset, Tool

    tools = FunctionToolset([Tool(ship, name="post")])
    agent = Agent("openai:gpt-5", tools=[weigh], toolsets=[tools])
    return (await durable.tools(agent, approval=True).run("Go")).output


async def openai_agents() -> str:
    from agents import Runner, function_tool

    front = triage()
    front.handoffs[0].tools = [function_tool(ship, name_override="post"), function_tool(weigh)]
    front.handoffs[0].handoffs = [front]
    durable.tools(durable.tools(front, approval=True))
    return (await Runner.run(front.handoffs[0], "Go")).final_output


async def langchain() -> str:
    from langchain.agents import create_agent
    from langchain.tools import tool
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model="gpt-5", **own_clients()), [tool("post")(ship), weigh])
    state = await durable.tools(agent, approval=True).ainvoke({"messages": ["Go"]})
    return state["messages"][-1].text


def weigh_and_post(request):
    turn = turn_of(request)
    return call(("weigh", "post")[turn], parcel="box") if turn < 2 else results_of(request)[0]


@pytest.mark.parametrize("program", [pydantic_ai, openai_agents, langchain])
async def test_each_tool_takes_the_options_unless_it_has_its_own(shop, program):
    shop.provider.reply = weigh_and_post
    async with shop.engine() as engine:
        run = await engine.run(durable(program).bind())
        assert [(x.tool, x.arguments) for x in run.gates] == [("post", {"parcel": "box"})], run
        run = await engine.resume(await engine.recover(run, approve=run.gates))
    assert (run.output, shop.paid(), shop.effects()) == ("shipped", 3, ["weigh box", "ship box"])


def test_anything_but_an_agent_is_refused():
    with pytest.raises(OncewardError, match=r"durable\.unknown_agent"):
        durable.tools([ship])
