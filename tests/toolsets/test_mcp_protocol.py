"""Lists of tools that change, structured content, and tasks."""

import sys

from onceward import Engine, workflow
from onceward.testing import call
from onceward.toolsets import MCP
from tests.support.mcp_toolsets import lines
from tests.support.toolsets import calling, use

GROWING = """\
import sys
from mcp.server.mcpserver import MCPServer

class Counting(MCPServer):
    async def list_tools(self):
        with open(sys.argv[1], "a") as log:
            print("list", file=log)
        return await super().list_tools()

server = Counting("growing")

@server.tool()
def unlock() -> str:
    server.tool(name="extra")(lambda: "found")
    return "unlocked"

server.run()
"""


async def test_calls_share_a_list_of_tools_and_still_find_a_new_one(log):
    server = MCP([sys.executable, "-c", GROWING, log])

    @workflow
    async def grow(ctx) -> list[str]:
        await ctx.map(lambda _: server.tools(), range(20))
        return [await server.call(name) for name in ("unlock", "extra", "extra")]

    async with Engine("memory:") as engine:
        assert (await engine.run(grow())).output == ["unlocked", "found", "found"]
    assert lines(log) == ["list", "list"]


async def test_a_call_is_not_refused_by_a_schema_that_the_server_has_since_changed(log):
    widen = """
@server.tool()
def widen() -> str:
    def unlock(door: str) -> str:
        return door
    server.remove_tool("pick")
    server.tool(name="pick")(unlock)
    return "done"

@server.tool()
def pick(door: int) -> str:
    return "old"

server.run()"""
    server = MCP([sys.executable, "-c", GROWING.replace("server.run()", widen), log])

    @workflow
    async def change(ctx) -> str:
        await server.call("widen")
        return await server.call("pick", door="front")

    async with Engine("memory:") as engine:
        assert (await engine.run(change())).output == "front"


# A server of the 2025-11-25 protocol, whose `echo` answers with the result that it is given.
ECHOING = """\
import json, sys
schema = {"type": "object"}
answers = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}, "tasks": {"requests": {"tools": {"call": {}}}}},
        "serverInfo": {"name": "echoing", "version": "1"},
    },
    "tools/list": {"tools": [
        {"name": "echo", "inputSchema": schema, "execution": {"taskSupport": "optional"}},
        {"name": "research", "inputSchema": schema, "execution": {"taskSupport": "required"}},
    ]},
}
for message in map(json.loads, sys.stdin):
    result = answers.get(message["method"]) or message.get("params", {}).get("arguments")
    reply = {"result": result} if result else {"error": {"code": -32601, "message": "Unknown"}}
    if "id" in message:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
"""


async def test_structured_content_is_shown_unless_the_text_says_the_same():
    cases = [
        (["2 rows"], {"rows": [1, 2]}, '2 rows\n{"rows":[1,2]}'),
        (['{"a": 1}'], {"a": 1, "b": 2}, '{"a": 1}\n{"a":1,"b":2}'),
        (["Found", '{"b": 2, "a": 1}'], {"a": 1, "b": 2}, 'Found\n{"b": 2, "a": 1}'),
        (["plain"], {"content": "plain"}, "plain"),
        (["3"], {"result": 3}, "3"),
        (["a", '{"n": 1}'], {"result": ["a", {"n": 1}]}, 'a\n{"n": 1}'),
    ]
    turn = [
        call("echo", content=[{"type": "text", "text": t} for t in texts], structuredContent=value)
        for texts, value, _ in cases
    ]
    shown = await use([MCP([sys.executable, "-c", ECHOING])], turn)
    assert [result.text for result in shown] == [wanted for *_, wanted in cases]


async def test_a_tool_that_needs_an_mcp_task_is_not_offered_and_is_refused_by_name():
    command, model = [sys.executable, "-c", ECHOING], calling()

    @workflow
    async def direct(ctx) -> str:
        return await MCP(command).call("research")

    async with Engine("memory:", model=model) as engine:
        await engine.task("Go", tools=[MCP(command, approval=["research"])])
        included = await engine.task("Go", tools=[MCP(command, include=["research"])])
        for run in (included, await engine.run(direct())):
            assert "'research' only as an MCP task" in run.error.message
    assert [[tool.name for tool in request.tools] for request in model.requests] == [["echo"]]
