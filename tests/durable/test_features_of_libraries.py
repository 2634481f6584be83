"""What only some libraries have: MCP clients, context parameters, output tools and sessions."""

import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from pydantic import BaseModel

from onceward import durable
from onceward.models.protocol import ToolResult
from onceward.testing import Crashed, call, results_of, turn_of
from tests.durable.agents_of_others import charge, note, own_clients, triage

pytestmark = pytest.mark.filterwarnings("ignore:Model .* is deprecated", "ignore:.* is in beta")
HEADERS = {"authorization": "Bearer tok-0123456789abcdef"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The URL of an MCP server, and its log."""
    log, program = tmp_path_factory.mktemp("mcp") / "log", Path(__file__).parents[1] / "support"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, program / "mcp_server.py", log, str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", log
            process.kill()


def fastmcp_client(url):
    from fastmcp.client import Client
    from fastmcp.client.transports import StreamableHttpTransport

    return Client(StreamableHttpTransport(url, headers=HEADERS))


@durable
async def with_pydantic_ai(url: str) -> str:
    from pydantic_ai import Agent
    from pydantic_ai.mcp import MCPToolset

    tools = MCPToolset(fastmcp_client(url)).filtered(lambda _, tool: tool.name in ("look", "send"))
    return (await Agent("openai:gpt-5", toolsets=[tools.prefixed("shop")]).run("Go")).output


@durable
async def with_openai_agents(url: str) -> str:
    from agents import Runner
    from agents.mcp import MCPServerStreamableHttp

    wanted = {"allowed_tool_names": ["look", "send"]}
    async with MCPServerStreamableHttp({"url": url, "headers": HEADERS}, tool_filter=wanted) as mcp:
        return (await Runner.run(triage().clone(handoffs=[], mcp_servers=[mcp]), "Go")).final_output


@durable
async def with_langchain(url: str) -> str:
    from langchain.agents import create_agent
    from langchain.mcp import MCPAdapter
    from langchain_openai import ChatOpenAI

    async with MCPAdapter(fastmcp_client(url)) as mcp:
        tools = [tool for tool in await mcp.list_tools() if tool.name in ("look", "send")]
        agent = create_agent(ChatOpenAI(model="gpt-5", **own_clients()), tools)
        return (await agent.ainvoke({"messages": ["Go"]}))["messages"][-1].text


def look_and_send(request):
    if turn_of(request) == 2:
        return results_of(request)[0]
    return call(sorted(tool.name for tool in request.tools)[turn_of(request)], item="box")


@pytest.mark.parametrize(
    "agent", [with_pydantic_ai, with_openai_agents, with_langchain], ids=lambda agent: agent.name
)
async def test_mcp_tools_are_journaled_with_the_effects_that_their_server_hints(
    shop, server, agent
):
    (url, log), shop.provider.reply = server, look_and_send
    log.write_text("")
    async with shop.engine(crash_at="send") as engine:
        with pytest.raises(Crashed):
            await engine.run(agent(url))
        run = await engine.recover((await engine.runs())[0])
        assert [(gate.kind, gate.tool) for gate in run.gates] == [("in_doubt", "send")]
        run = await engine.recover(run, approve=run.gates)
        run = await engine.resume(run, recheck=True)
    assert "sent box" in run.output and shop.paid() == 3
    calls = [line for line in log.read_text().splitlines() if line != "start"]
    assert calls == ["look box", "send box", "send box", "look box"]


class Receipt(BaseModel):
    said: str


def greet_and_answer(request):
    if not any(isinstance(part, ToolResult) for part in request.messages[-1].parts):
        return call("greet", word="Hello")
    output = [tool.name for tool in request.tools if tool.name != "greet"]
    return call(output[0], said=results_of(request)[0]) if output else results_of(request)[0]


def greeted(word, user):
    note("greet")
    return f"{word}, {user}"


def pydantic_ai_with_context(user: str, style: str = ""):
    from pydantic_ai import Agent, RunContext

    agent = Agent("openai:gpt-5", deps_type=str, output_type=Receipt)

    @agent.tool
    @durable.tool
    def greet(context: RunContext[str], word: str) -> str:
        return greeted(word, context.deps)

    return agent.run_sync(f"Go{style}", deps=user).output.said


def openai_agents_with_context(user: str, style: str = ""):
    from agents import RunContextWrapper, Runner, function_tool

    @function_tool
    @durable.tool
    async def greet(context: RunContextWrapper[str], word: str) -> str:
        return greeted(word, context.context)

    agent = triage().clone(handoffs=[], tools=[greet])
    return Runner.run_sync(agent, f"Go{style}", context=user).final_output


def langchain_with_context(user: str, style: str = ""):
    from langchain.agents import create_agent
    from langchain.agents.structured_output import ToolStrategy
    from langchain.tools import ToolRuntime, tool

    @tool
    @durable.tool
    def greet(word: str, runtime: ToolRuntime[str]) -> str:
        """Greet the user."""
        return greeted(word, runtime.context)

    agent = create_agent("openai:gpt-5", [greet], response_format=ToolStrategy(Receipt))
    return agent.invoke({"messages": [f"Go{style}"]}, context=user)["structured_response"].said


def langchain_with_config(user: str, style: str = ""):
    from langchain.agents import create_agent
    from langchain_core.runnables import RunnableConfig

    @durable.tool
    def greet(word: str, config: RunnableConfig) -> str:
        """Greet the user."""
        return greeted(word, config["configurable"]["user"])

    agent = create_agent("openai:gpt-5", [greet])
    state = agent.invoke({"messages": [f"Go{style}"]}, {"configurable": {"user": user}})
    return state["messages"][-1].text


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize(
    "program",
    [
        pydantic_ai_with_context,
        openai_agents_with_context,
        langchain_with_context,
        langchain_with_config,
    ],
)
async def test_context_parameters_are_passed_on_and_output_tools_are_allowed(shop, program):
    shop.provider.reply = greet_and_answer
    async with shop.engine() as engine:
        run = await engine.resume(await engine.run(durable(program).bind("Ada")))
        assert (run.output, shop.paid(), shop.effects()) == ("Hello, Ada", 2, ["greet"]), run.error
        run = await engine.resume(run, args={"style": " on"})
        assert (run.output, shop.paid(), shop.effects()) == ("Hello, Ada", 2, [])

        run = await engine.resume(run, args={"user": "Bo"})
        assert [gate.kind for gate in run.gates] == ["repeat"]
        run = await engine.recover(run, approve=run.gates)
    assert (run.output, shop.paid(), shop.effects()) == ("Hello, Bo", 1, ["greet"])


def greeter(**options):
    from pydantic_ai import Agent, RunContext

    @durable.tool(**options)
    async def greet(context: RunContext[dict], word: str) -> str:
        return greeted(word, context.deps["user"])

    return Agent("openai:gpt-5", deps_type=dict, tools=[greet])


async def test_a_context_may_hold_a_value_that_is_new_each_time(shop):
    shop.provider.reply = greet_and_answer

    @durable
    async def agent() -> str:
        said = await greeter().run("Go", deps={"user": "Ada", "trace": uuid.uuid4()})
        return f"{said.output}, {await charge(500)}"

    async with shop.engine() as engine:
        run = await engine.run(agent())
        run = await engine.resume(await engine.recover(run, approve=run.gates))
    assert (run.output, shop.effects()) == ("Hello, Ada, charged 500", ["greet", "charge 500"])


async def test_an_approval_for_one_users_context_does_not_pass_to_another(shop):
    shop.provider.reply = greet_and_answer

    @durable
    async def agent(user: str) -> str:
        return (await greeter(approval=True).run("Go", deps={"user": user})).output

    async with shop.engine() as engine:
        run = await engine.run(agent("Ada"))
        await engine.approve(run.gates[0])
        run = await engine.resume(run, args={"user": "Bo"})
    assert ([gate.kind for gate in run.gates], shop.effects()) == (["approval"], [])


async def test_conversations_that_differ_only_in_their_context_never_swap_results(shop):
    shop.provider.reply, users = greet_and_answer, iter(["Ada", "Bo", "Bo", "Ada"])

    @durable
    async def agent() -> dict[str, str]:
        said = {}
        for user in next(users), next(users):
            said[user] = (await greeter(effect="read").run("Go", deps={"user": user})).output
        return said

    async with shop.engine() as engine:
        run = await engine.resume(await engine.run(agent()))
    assert run.output == {"Ada": "Hello, Ada", "Bo": "Hello, Bo"}


async def test_a_librarys_own_session_stops_a_recovery_and_a_resume(shop, tmp_path, monkeypatch):
    monkeypatch.setattr("onceward.durable.pace.PATIENCE_SECONDS", 1.0)

    @durable
    async def remembering(path: str) -> str:
        from agents import Runner, SQLiteSession

        return (
            await Runner.run(triage(), "Charge 500", session=SQLiteSession("a", path))
        ).final_output

    async with shop.engine() as engine:
        run = await engine.run(remembering(str(tmp_path / "session.db")))
        assert (run.status, shop.paid()) == ("parked", 3)
        run = await engine.recover(run, approve=run.gates)
        assert (run.status, "--recheck" in run.error.message) == ("diverged", True)
        run = await engine.resume(run)
    assert (run.status, shop.paid(), shop.effects()) == ("diverged", 0, ["lookup A-17"])
