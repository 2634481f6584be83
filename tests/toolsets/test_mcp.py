"""What a run records of an MCP server, and what a model sees of its tools."""

import pytest

from onceward import Engine, workflow
from onceward.testing import call
from tests.support.mcp_toolsets import TOKEN, lines, stdio
from tests.support.toolsets import calling, running, use


async def journal_of(engine, run):
    return b"".join(entry.data for entry in await engine.store.load("default", run.id))


async def test_one_process_serves_all_runs_and_a_cold_replay_never_connects(log, sqlite_url):
    @workflow
    async def survey(ctx, topic: str) -> list[str]:
        async def ask(item):
            return (await ctx.agent(f"{topic} {item}", tools=[stdio(log)])).output

        return await ctx.map(ask, range(3))

    model = calling(call("look", item="a"), call("send", item="b"))
    async with Engine(sqlite_url, model=model) as engine:
        await engine.run(survey("cold"))
        warm = await engine.run(survey("warm"))
        assert len(running(log)) == 1
    assert not running(log)
    assert sorted(lines(log)) == ["look a"] * 6 + ["send b"] * 6 + ["start"]
    async with Engine(sqlite_url, model=model) as engine:
        assert (await engine.resume(warm)).output == ["done"] * 3
    assert (len(lines(log)), len(model.requests)) == (13, 18)


async def test_a_stdio_server_gets_no_keys_and_its_env_stays_out_of_the_journal(log, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-provider")
    monkeypatch.setenv("ONCEWARD_STORE", "memory:")

    @workflow
    async def show(ctx) -> str:
        return await stdio(log, env={"SERVICE_KEY": "key-of-the-service"}).call("env.show")

    async with Engine() as engine:
        run = await engine.run(show())
        journal = await journal_of(engine, run)
    assert "'SERVICE_KEY': '[SERVICE_KEY]'" in run.output
    assert "OPENAI" not in run.output and "ONCEWARD_STORE" not in run.output
    assert b"SERVICE_KEY" in journal and b"key-of-the-service" not in journal


async def test_headers_reach_the_server_and_not_the_journal(http):
    @workflow
    async def show(ctx) -> str:
        return await http().call("env.show")

    async with Engine("memory:") as engine:
        run = await engine.run(show())
        assert run.output.endswith("accepted [Authorization]")
        assert TOKEN.encode() not in await journal_of(engine, run)


async def test_a_new_token_replays_and_two_tokens_in_one_run_need_labels(http):
    servers = [http()]

    @workflow
    async def look(ctx) -> list[str]:
        return [await server.call("look", item="a") for server in servers]

    async with Engine("memory:") as engine:
        run = await engine.run(look())
        servers[0] = http(headers={"Authorization": "Bearer a-newer-token"})
        assert (await engine.resume(run)).output == ["look a in http"]
        servers.append(http())
        assert "label=" in (await engine.resume(run)).error.message
    assert http.calls() == ["look a"]


async def test_servers_with_the_same_tools_never_share_records(http, log):
    servers = [http(), stdio(log)]

    @workflow
    async def both(ctx) -> list[str]:
        return [await server.call("look", item="a") for server in servers]

    async with Engine("memory:") as engine:
        run = await engine.run(both())
        servers.reverse()
        assert (await engine.resume(run)).output == ["look a in first", "look a in http"]


async def test_effects_come_from_annotations_unless_overridden(http):
    @workflow
    async def effects(ctx) -> list[dict[str, str]]:
        names = ["look", "put", "send"]
        servers = http(include=names), http(include=names, effects={"put": "once", "send": "read"})
        return [{tool.name: tool.effect for tool in await server.tools()} for server in servers]

    async with Engine("memory:") as engine:
        assert (await engine.run(effects())).output == [
            {"look": "read", "put": "idempotent", "send": "once"},
            {"look": "read", "put": "once", "send": "read"},
        ]


async def test_filters_and_a_prefix_shape_what_the_model_sees(http):
    model = calling(call("shop_look", item="a"))
    server = http(prefix="shop_", read_only=True, exclude=["mixed", "refuse", "structured"])
    async with Engine("memory:", model=model) as engine:
        await engine.task("Go", tools=[server])
    dotted, look = model.requests[0].tools
    assert dotted.name.startswith("shop_env_show_")
    assert (look.name, look.description) == ("shop_look", "Look at an item.")
    assert look.parameters["required"] == ["item"]
    assert http.calls() == ["look a"]


@pytest.mark.parametrize("option", ["include", "exclude", "approval"])
async def test_a_misspelt_tool_in_an_option_is_refused(http, option):
    async with Engine("memory:", model=calling()) as engine:
        run = await engine.task("Go", tools=[http(**{option: ["sned"]})])
    assert run.error.code == "mcp.unknown_tool" and "'send'" in run.error.message


@pytest.mark.parametrize("approval", ["writes", ["send"], lambda _, given: given["item"] == "b"])
async def test_an_approved_call_runs_once_with_its_edited_arguments(http, approval):
    model = calling(call("look", item="a"), call("send", item="b"))
    async with Engine("memory:", model=model) as engine:
        run = await engine.task("Go", tools=[http(approval=approval, label="shop")])
        (gate,) = run.gates
        assert (gate.tool, gate.arguments, http.calls()) == ("send", {"item": "b"}, ["look a"])
        assert "MCP server shop" in gate.message
        await engine.approve(gate, args={"item": "c"})
        assert (await engine.resume(run)).status == "completed"
    assert http.calls() == ["look a", "send c"]


async def test_errors_and_other_content_reach_the_model(http):
    turn = [call("refuse"), call("mixed"), call("structured"), call("send", item=3)]
    refused, mixed, structured, invalid, half = await use(
        [http()], [*turn, call("send", item="\ud83d")]
    )
    assert half.is_error and "surrogate" in half.text
    assert refused.is_error and "Out of stock" in refused.text
    assert [(image.media_type, image.data) for image in mixed.media] == [("image/png", bytes(4))]
    assert mixed.text.splitlines()[:-1] == [
        "A chart",
        "[Link to data: test://data]",
        "[Resource test://note]",
        "Noted",
    ]
    assert structured.text == '{"total":3}'
    assert invalid.is_error and "was not run: argument 'item'" in invalid.text
    assert http.calls() == []
