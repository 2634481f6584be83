"""MCP servers that die, hang or cannot be used."""

import asyncio
import socket
import sys

import pytest

from onceward import Engine, OncewardError, workflow
from onceward.testing import ScriptedModel, call
from onceward.toolsets import MCP
from tests.support.mcp_toolsets import AUTH, TOKEN, lines, serve, stdio
from tests.support.toolsets import calling, results, running, use


async def test_a_read_is_sent_again_when_the_server_dies_under_it(log):
    log.with_suffix(".die").touch()
    (result,) = await use([stdio(log)], call("look", item="a"))
    assert result.text == "look a in first"
    assert lines(log) == ["start", "look a", "start", "look a"]


async def test_a_once_call_waits_for_a_person_when_the_server_dies_under_it(log, sqlite_url):
    log.with_suffix(".die").touch()
    model = calling(call("send", item="a"))
    async with Engine(sqlite_url, model=model) as engine:
        run = await engine.task("Go", tools=[stdio(log)])
        (gate,) = run.gates
        assert (gate.kind, lines(log)) == ("in_doubt", ["start", "send a"])
        run = await engine.resume(run)
        assert [still.id for still in run.gates] == [gate.id]
        await engine.approve(gate)
        assert (await engine.recover(run)).status == "completed"
        assert (await engine.resume(run)).status == "completed"
    assert lines(log) == ["start", "send a", "start", "send a"]


@pytest.mark.parametrize("verdict", ["approve", "answer", "deny"])
async def test_a_once_call_that_times_out_can_be_decided_while_its_run_goes_on(http, verdict):
    gated = asyncio.Event()

    @workflow
    async def busy(ctx) -> str:
        ticking = asyncio.ensure_future(asyncio.sleep(30))
        result = await ctx.agent("Go", tools=[http(timeout=0.2)])
        ticking.cancel()
        return result.output + await ctx.ask("And now?", answer=str)

    async def decide(action, *arguments):
        await gated.wait()
        gated.clear()
        (gate,) = await engine.gates()
        assert gate.kind == "in_doubt"
        await action(gate, *arguments)

    model = calling(call("send", item="a", seconds=30))
    observe = lambda event: event.type == "gate" and gated.set()  # noqa: E731
    async with Engine("memory:", model=model, on_event=observe) as engine:
        working = asyncio.create_task(engine.run(busy()))
        if verdict == "approve":
            await decide(engine.approve)
        await (decide(engine.deny) if verdict == "deny" else decide(engine.answer, "It went"))
        run = await working
        await engine.answer(run.gates[0], "!")
        assert (await engine.recover(run)).output == "done!"
    assert ("denied" if verdict == "deny" else "It went") in results(model)[0].text
    assert http.calls() == ["send a"] * (2 if verdict == "approve" else 1)


async def test_a_server_that_died_while_idle_is_replaced_without_a_gate(log):
    server = stdio(log)

    def restart(request):
        if len(request.messages) > 1:
            return "done"
        (process,) = running(log)
        process.kill()
        return call("send", item="a")

    async with Engine("memory:", model=ScriptedModel(restart)) as engine:
        assert (await engine.task("Go", tools=[server])).status == "completed"
    assert lines(log) == ["start", "start", "send a"]


async def test_an_http_server_that_dies_under_a_once_call_is_not_asked_again(log):
    log.with_suffix(".die").touch()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = MCP(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", headers=AUTH)
        async with Engine("memory:", model=calling(call("send", item="a"))) as engine:
            with serve(log, listener) as process:
                run = await engine.task("Go", tools=[server])
                process.kill()
            assert [gate.kind for gate in run.gates] == ["in_doubt"]
            await engine.approve(run.gates[0])
            with serve(log, listener) as process:
                run = await engine.resume(run)
                process.kill()
    assert (run.status, lines(log)) == ("completed", ["start", "send a"] * 2)


async def test_a_session_that_a_restart_lost_is_replaced_without_a_gate(log):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        server = MCP(url, headers=AUTH | {"X-Legacy": "1"})
        async with Engine("memory:", model=calling(call("send", item="a"))) as engine:
            for _ in range(2):
                with serve(log, listener) as process:
                    run = await engine.task("Go", tools=[server])
                    process.kill()
                assert run.status == "completed"
            listener.close()
    assert lines(log) == ["start", "send a"] * 2


async def test_a_server_that_cannot_be_used_says_why(http, tmp_path):
    crash = "import os, sys; sys.exit('Bad key ' + os.environ['KEY'])"
    cases = {
        "HTTP 401; check its headers": http(headers={}),
        "No such file": MCP([tmp_path / "absent"]),
        "It wrote: Bad key [KEY]": MCP([sys.executable, "-c", crash], env={"KEY": TOKEN}),
    }
    async with Engine("memory:", model=calling()) as engine:
        for reason, server in cases.items():
            error = (await engine.task("Go", tools=[server])).error
            assert error.code == "mcp.unavailable" and reason in error.message


async def test_closing_the_engine_ends_a_server_that_never_answers(log):
    silent = MCP([sys.executable, "-c", "import time; time.sleep(600)", log])
    async with Engine("memory:", model=calling()) as engine:
        task = asyncio.create_task(engine.task("Go", tools=[silent]))
        while not running(log):
            await asyncio.sleep(0.02)
    await asyncio.gather(task, return_exceptions=True)
    assert not running(log)


@pytest.mark.parametrize(
    ("server", "options"),
    [
        ("", {}),
        ("ftp://127.0.0.1/mcp", {}),
        ("server", {"headers": AUTH}),
        ("server", {"env": {"KEY": None}}),
        ("server", {"effects": {"send": "twice"}}),
        ("http://127.0.0.1/mcp", {"env": {"KEY": TOKEN}}),
        ("http://127.0.0.1/mcp", {"headers": {"Key": TOKEN + "\n"}}),
    ],
)
def test_a_bad_definition_is_refused_without_showing_its_secrets(server, options):
    with pytest.raises(OncewardError, match=r"mcp\.invalid") as caught:
        MCP(server, **options)
    assert TOKEN not in str(caught.value)
