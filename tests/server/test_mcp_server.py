import asyncio
import contextlib
import json
import os
import sys

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from onceward import Allow, Engine, workflow
from onceward.server import tokens
from onceward.server.mcp import create_server
from tests.support.provider import Provider

FLOWS = '''\
import os
from onceward import step, workflow

print("noise at import")

@step(approval=True)
def publish(text: str) -> str:
    print("noise in a step", flush=True)
    os.write(1, b"raw noise\\n")
    return "published " + text

@workflow
async def announce(ctx, text: str) -> str:
    """Publish a text."""
    return await publish(text)
'''
SCRIPT = """\
async def one(item):
    return (await ctx.agent(item)).output

(await ctx.map(one, ["a", "b", "c"]))[3]
"""


@pytest.fixture
def provider():
    with Provider(lambda request: "a reply") as provider:
        yield provider


@pytest.fixture
def launch(tmp_path, sqlite_url, provider):
    (tmp_path / "flows.py").write_text(FLOWS)
    env = {**os.environ, **provider.env, "ONCEWARD_MODEL": "openai-chat:test"}
    words = ["-m", "onceward", "mcp", "flows.py", "--store", sqlite_url]
    return StdioServerParameters(command=sys.executable, args=words, env=env, cwd=tmp_path)


async def use(client, tool, /, **arguments):
    text = (await client.call_tool(tool, arguments)).content[0].text
    return json.loads(text) if text.startswith("{") else text


async def test_over_stdio(launch, sqlite_url, provider):
    stray = []

    async def on_message(message):
        stray.append(message)

    async with Client(launch, message_handler=on_message) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert set(tools) == {
            *("run_script", "run_workflow", "resume_run", "preview_resume", "read_run"),
            *("stop_run", "list_runs", "list_gates", "announce"),
        }
        assert tools["announce"].input_schema["required"] == ["text"]

        failed = await use(client, "run_script", script=SCRIPT)
        assert failed["error"].startswith("line 4: IndexError")
        fixed = await use(client, "resume_run", run=failed["run"], script=SCRIPT[:-4])
        assert (fixed["output"], provider.count) == (["a reply"] * 3, 3)

        parked = await use(client, "announce", text="news")
        [gate] = (await use(client, "list_gates"))["gates"]
        assert (parked["status"], parked["gates"]) == ("parked", [gate])
        assert (await use(client, "resume_run", run=parked["run"]))["status"] == "parked"
        async with Engine(sqlite_url) as engine:
            await engine.approve(gate["gate"])
        finished = await use(client, "read_run", run=parked["run"], wait=True)
        assert finished["output"] == "published news"

        assert "workflow.bad_arguments" in await use(client, "announce", txet="news")
        assert "tool.bad_arguments" in await use(client, "list_runs", scope="other")
        assert "tool.not_found" in await use(client, "approve", gate=gate["gate"])
    assert stray == []


@contextlib.asynccontextmanager
async def connect(url, secret, **options):
    headers = {"Authorization": f"Bearer {secret}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http), **options) as client,
    ):
        yield client


@pytest.fixture
async def url(launch):
    words = [launch.command, *launch.args, "--http", "--port", "0", "--json"]
    server = await asyncio.create_subprocess_exec(
        *words, env=launch.env, cwd=launch.cwd, stdout=asyncio.subprocess.PIPE
    )
    try:
        text = b""
        while not text.rstrip().endswith(b"}"):
            text += (line := await server.stdout.readline())
            assert line
        yield json.loads(text)["url"]
    finally:
        server.terminate()
        assert await server.wait() == 0


async def test_over_http_the_token_gives_scope_owner_and_role(url, sqlite_url):
    async with Engine(sqlite_url) as engine, httpx2.AsyncClient(trust_env=False) as http:

        async def secret(scope, owner, role="operate"):
            return (await tokens.create(engine.scoped(scope, owner), role))[0]

        mine = await secret("acme", "ann")
        async with connect(url, mine) as client:
            run = (await use(client, "announce", text="news"))["run"]
        assert (await engine.scoped("acme").get(run)).owner == "ann"

        for other in (await secret("acme2", "ann"), await secret("acme", "bob")):
            async with connect(url, other, mode="legacy") as client:
                assert "run.not_found" in await use(client, "read_run", run=run)
                assert "run.not_found" in await use(client, "stop_run", run=run)
                assert await use(client, "list_runs") == {"runs": []}
                assert await use(client, "list_gates") == {"gates": []}

        async with connect(url, await secret("acme", "ann", "view")) as client:
            assert len((await client.list_tools()).tools) == 3
            assert (await use(client, "read_run", run=run))["status"] == "parked"
            assert "auth.forbidden" in await use(client, "run_script", script="1")
            assert "auth.forbidden" in await use(client, "announce", text="x")

        await tokens.revoke(engine.scoped("acme"), mine)
        for headers in ({}, {"Authorization": f"Bearer {mine}"}):
            assert (await http.post(url, json={}, headers=headers)).status_code == 401


async def test_lists_reach_past_the_runs_and_gates_of_others(monkeypatch):
    monkeypatch.setattr("onceward.server.mcp.MAX_LISTED", 2)

    @workflow
    async def asking(ctx) -> str:
        return await ctx.ask("Go on?")

    async with Engine("memory:") as engine:
        others, mine = engine.scoped(engine.scope, "other"), []
        for _ in range(3):
            await others.run(asking())
            mine.append((await engine.run(asking())).id)
        async with Client(create_server(engine, Allow(workflows=[asking]))) as client:
            runs, gates = await use(client, "list_runs"), await use(client, "list_gates")
    assert [run["run"] for run in runs["runs"]] == [mine[2], mine[1]]
    assert [gate["run"] for gate in gates["gates"]] == mine[:2]
