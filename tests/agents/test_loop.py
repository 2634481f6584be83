"""The loop, on the strict loopback provider wherever what is sent matters."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel

from onceward import Agent, Budget, OncewardError, tool, workflow
from onceward.models.protocol import Reasoning, Reply, ToolCall
from onceward.stores import store_from
from onceward.testing import FakeClock, ScriptedModel, call, prompt_of, results_of
from onceward.testing.crash import Crashed, CrashingStore
from tests.support.provider import rate_limit, thought

MODELS = ["anthropic:m", "openai:m", "openai-chat:m"]
ran = []


class Verdict(BaseModel):
    score: int


@tool(effect="read")
async def look(what: str = "") -> str:
    ran.append("look")
    if what == "missing":
        raise FileNotFoundError("no such thing")
    return "half \ud83d pair" if what == "odd" else what


@tool(approval=True)
async def pay(amount: int = 1) -> str:
    ran.append("pay")
    return "paid"


@pytest.fixture(autouse=True)
def forget():
    ran.clear()


def once(*calls):
    return lambda r: "|".join(results_of(r)) if len(r.messages) > 1 else list(calls)


async def test_typed_output_is_retried_and_a_resume_grants_fresh_retries(engine):
    model = ScriptedModel(["no", {"score": "x"}, "{}", "still no", {"score": 3}])
    async with engine(model) as engine:
        run = await engine.task("Rate it.", output=Verdict)
        assert (run.error.code, len(model.requests)) == ("agent.invalid_output", 3)
        assert "score" in prompt_of(model.requests[2])
        assert (await engine.resume(run)).output == Verdict(score=3)
    assert len(model.requests) == 5


async def test_errors_and_bad_calls_go_to_the_model_as_valid_text(engine, provider):
    provider.reply = once(
        call("look", what="missing"),
        call("lok"),
        call("look", what=[]),
        ToolCall("", "look", "{broken"),
        call("look", what="odd"),
    )
    async with engine() as engine:
        told = (await engine.task("go", tools=[look])).output.split("|")
    expected = ["no such thing", "Did you mean 'look'", "was not run", "not valid JSON", "\ufffd"]
    assert all(words in text for words, text in zip(expected, told, strict=True))
    assert ran == ["look", "look"]


@pytest.mark.parametrize("model", MODELS)
async def test_a_turn_of_gated_and_ungated_calls_keeps_what_is_settled(engine, provider, model):
    provider.reply = once(call("pay", amount=1), call("look", what="a"), call("pay", amount=2))
    async with engine(model) as engine:
        run = await engine.task("go", tools=[look, pay])
        first, second = sorted(run.gates, key=lambda gate: gate.arguments["amount"])
        await engine.approve(first)
        run = await engine.resume(run)
        assert [gate.id for gate in run.gates] == [second.id]
        await engine.deny(second, "too much")
        told = (await engine.resume(run)).output.split("|")
    assert told[:2] == ["paid", "a"] and "too much" in told[2]
    assert (ran, provider.count) == (["look", "pay"], 2)


@pytest.mark.parametrize("model", MODELS)
async def test_every_call_has_its_result_after_a_crash_or_a_cancel(
    engine, provider, sqlite_url, model
):
    provider.reply = lambda r: [call("look"), call("pay")] if len(r.messages) == 1 else "ok"
    async with engine(model, CrashingStore(store_from(sqlite_url), "look")) as engine:
        with pytest.raises(Crashed):
            await engine.task("go", tools=[look, pay], session="s")
        run = await engine.recover((await engine.runs())[0])
        assert (await engine.cancel(run)).status == "cancelled"
        assert (await engine.task("and now?", session="s")).output == "ok"
    assert len(results_of(provider.requests[-1])) == 2 and "pay" not in ran


@pytest.mark.parametrize("model", MODELS[:2])
async def test_reasoning_comes_back_signed_through_the_journal_and_sessions(
    engine, provider, model
):
    provider.reply = lambda r: [thought("hmm"), call("pay")] if len(r.messages) == 1 else "ok"

    def thoughts():
        parts = [part for m in provider.requests[-1].messages for part in m.parts]
        return sum(isinstance(part, Reasoning) for part in parts)

    async with engine(model) as engine:
        run = await engine.task("go", tools=[pay], session="s")
        await engine.approve(run.gates[0])
        assert (await engine.resume(run)).output == "ok" and thoughts() == 1
        assert (await engine.task("more", session="s")).output == "ok" and thoughts() == 1
        await engine.task("other", session="s", model="openai-chat:other")
        assert thoughts() == 0


@pytest.mark.parametrize("model", MODELS)
async def test_arguments_cut_short_never_run(engine, provider, model):
    provider.reply = lambda r: Reply((ToolCall("", "look", '{"what": "a'),), "length")
    async with engine(model) as engine:
        run = await engine.task("go", tools=[look])
    assert (run.error.code, provider.count, ran) == ("agent.truncated", 3, [])
    assert "token limit" in str(provider.bodies[-1])


async def test_eight_hundred_calls_are_all_answered_and_few_run_at_once(engine, provider):
    active = peak = 0

    @tool(effect="read")
    async def slow(n: int) -> str:
        nonlocal active, peak
        active += 1
        peak = max(peak, active)
        await asyncio.sleep(0.001)
        active -= 1
        return "ran"

    provider.reply = once(*(call("slow", n=n) for n in range(800)))
    async with engine() as engine:
        told = (await engine.task("go", tools=[slow])).output.split("|")
    assert (len(told), told.count("ran"), peak) == (800, 128, 16)


@workflow
async def fan(ctx, count: int) -> int:
    options = {"settings": {"max_tokens": 100}}
    return len(await ctx.map(lambda n: ctx.agent(f"item {n}", **options), range(count)))


async def test_a_429_in_a_fan_out_costs_one_more_request(engine, provider):
    provider.inject(rate_limit("0.1"))
    async with engine() as engine:
        assert (await engine.run(fan(20))).output == 20
    assert provider.count == 21


async def test_a_long_retry_after_parks_and_spends_nothing(engine, provider):
    clock = FakeClock()
    provider.inject(rate_limit("3600"))
    async with engine(clock=clock) as engine:
        run = await engine.run(fan(3), budget=Budget(tokens=200))
        assert (run.status, run.gates, provider.count) == ("parked", [], 1)
        assert (await engine.report(run)).total.lost.requests == 0
        clock.advance(4000)
        assert (await engine.recover(run)).output == 3


async def test_limits_fail_the_task_and_a_resume_keeps_its_turns(engine):
    options = {"max_turns": 3, "timeout": None}

    async def reply(request):
        await asyncio.sleep(60 if options["timeout"] else 0)
        return call("look") if len(request.messages) < 9 else "done"

    @workflow
    async def bounded(ctx) -> str:
        return (await ctx.agent("go", tools=[look], **options)).output

    model = ScriptedModel(reply)
    async with engine(model) as engine:
        run = await engine.run(bounded())
        assert (run.error.code, len(model.requests)) == ("agent.max_turns", 3)
        options.update(max_turns=9, timeout=0.05)
        assert (await engine.resume(run)).error.code == "agent.timeout"
        options.update(timeout=None)
        assert (await engine.resume(run)).output == "done"
    assert len(ran) == 4


@pytest.mark.parametrize("options", [{"max_turn": 1}, {"max_turns": 0}, {"max_result": "big"}])
def test_bad_options_are_refused(options):
    with pytest.raises(OncewardError, match=r"agent\.invalid"):
        Agent("", **options)


async def test_a_task_goes_on_in_another_process(engine, provider, sqlite_url, tmp_path):
    provider.reply = once(call("pay"))
    async with engine() as engine:
        run = await engine.task("go", tools=[pay], budget=Budget(tokens=10**6))
        await engine.approve(run.gates[0])
    words = [sys.executable, "-m", "onceward", "resume", run.id, "--store", sqlite_url, "--json"]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(words, capture_output=True, text=True, env=env, cwd=tmp_path)
    assert json.loads(done.stdout)["output"] == "paid", done.stderr
    assert (provider.count, ran) == (2, [])
