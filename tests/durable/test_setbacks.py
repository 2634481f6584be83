"""Requests that fail, and calls that a `@durable` function stops waiting for."""

import asyncio

import openai
import pytest

from onceward import durable
from onceward.testing import prompt_of
from tests.durable.agents_of_others import (
    charge,
    note,
)
from tests.durable.asking import ask, client, request_of
from tests.support.provider import CUT, FAILED_MIDWAY, SERVER_ERROR, Fault


@pytest.mark.parametrize("retries", [1, 0])
async def test_an_error_of_the_provider_is_never_reused(shop, retries):
    shop.provider.inject(Fault(500, "Something broke", {"retry-after-ms": "1"}))

    @durable
    async def once() -> str:
        return await ask("Hello", max_retries=retries)

    async with shop.engine() as engine:
        run = await engine.run(once())
        assert run.output == "<Hello>" if retries else "InternalServerError" in run.error.message
        run = await engine.resume(await engine.resume(run))
    assert (run.output, shop.paid()) == ("<Hello>", 2)


@pytest.mark.parametrize(
    ("fault", "error", "ask_first"),
    [
        (SERVER_ERROR, openai.InternalServerError, lambda: ask("First", max_retries=0)),
        (None, openai.APITimeoutError, lambda: ask("First", max_retries=0, timeout=1)),
        (None, TimeoutError, lambda: asyncio.wait_for(ask("First"), 1.5)),
    ],
)
async def test_a_recovery_follows_a_fallback_that_the_function_took(
    shop, monkeypatch, fault, error, ask_first
):
    monkeypatch.setattr("onceward.durable.pace.PATIENCE_SECONDS", 0.5)
    shop.provider.inject(fault)
    shop.provider.latency = lambda request: 60 * (prompt_of(request) == "First" and not fault)

    @durable
    async def careful() -> str:
        try:
            said = await ask_first()
        except error:
            said = await ask("Second")
        return said + await charge(500)

    async with shop.engine() as engine:
        run = await engine.run(careful())
        run = await engine.recover(run, approve=run.gates)
    assert (run.output, shop.paid()) == ("<Second>charged 500", 2)


def after(setback, ask_first):
    """A function in which only a gate follows the first request, and depends on how that went."""

    @durable
    async def agent() -> str:
        try:
            return await ask_first() + await charge(500)
        except setback as error:
            return f"{getattr(error, 'code', None)} {await charge(600)}"

    return agent


async def streamed():
    async with client() as sdk:
        async for _ in await sdk.chat.completions.create(**request_of("First", stream=True)):
            pass
    return "whole"


@pytest.mark.parametrize("going_on", ["recover", "resume"])
@pytest.mark.parametrize(
    ("faults", "setback", "ask_first"),
    [
        ([], TimeoutError, lambda: asyncio.wait_for(ask("First"), 0.4)),
        ([], openai.APITimeoutError, lambda: ask("First", max_retries=0, timeout=0.3)),
        ([Fault(400, code="too_long")], openai.BadRequestError, lambda: ask("First")),
        ([Fault(500, headers={"retry-after-ms": "1"})] * 3, openai.APIError, lambda: ask("First")),
        ([FAILED_MIDWAY], openai.APIError, streamed),
        ([CUT], Exception, streamed),
    ],
)
async def test_the_path_to_a_gate_stands_after_a_caught_failure(
    shop, going_on, faults, setback, ask_first
):
    await ask("Load the SDK")
    shop.paid()
    shop.provider.inject(*faults)
    shop.provider.latency = 0 if faults else 60
    async with shop.engine() as engine:
        run = await engine.run(after(setback, ask_first)())
        assert (run.gates[0].arguments, shop.paid()) == ({"cents": 600}, len(faults) or 1)
        shop.provider.latency = 0
        await engine.approve(run.gates[0])
        run = await getattr(engine, going_on)(run)
        assert (run.status, shop.paid(), shop.effects()) == ("completed", 0, ["charge 600"])
        assert run.output.startswith("too_long") == (setback is openai.BadRequestError)
        assert ([x.arguments for x in (await engine.resume(run)).gates]) == [{"cents": 500}]


@pytest.mark.parametrize("effect", ["read", "once"])
async def test_the_path_to_a_gate_stands_after_a_tool_took_too_long(shop, effect):
    @durable.tool(effect=effect)
    async def slow() -> str:
        note("slow")
        await asyncio.sleep(0.4)
        return "in time"

    async with shop.engine() as engine:
        run = await engine.run(after(TimeoutError, lambda: asyncio.wait_for(slow(), 0.2))())
        run = await engine.recover(run, approve=run.gates)
    assert (run.output, shop.effects()) == ("None charged 600", ["slow", "charge 600"])


async def test_an_sdk_that_was_about_to_retry_does_so_after_a_park(shop):
    shop.provider.inject(SERVER_ERROR)

    @durable
    async def both() -> str:
        return "".join(await asyncio.gather(ask("Hello"), charge(500)))

    async with shop.engine() as engine:
        run = await engine.run(both())
        run = await engine.recover(run, approve=run.gates)
    assert (run.output, shop.paid()) == ("<Hello>charged 500", 2)


async def test_a_request_is_sent_if_the_function_does_not_give_it_up_again(shop, monkeypatch):
    monkeypatch.setattr("onceward.durable.function.SLACK_SECONDS", 0)
    shop.provider.latency, timeouts = 60, iter([0.3, 60])
    agent = after(TimeoutError, lambda: asyncio.wait_for(ask("First"), next(timeouts)))
    async with shop.engine() as engine:
        run = await engine.run(agent())
        shop.provider.latency = 0
        run = await engine.recover(run, approve=run.gates)
    assert ([gate.arguments for gate in run.gates], shop.effects()) == ([{"cents": 500}], [])
