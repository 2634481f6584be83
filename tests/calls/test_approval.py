"""Approval fails closed, and a decision covers only what its gate showed."""

import asyncio
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator

from onceward import OncewardError, step, workflow
from tests.support.definitions import without


@pytest.mark.parametrize("said", [None, 0, "", [], True])
async def test_only_false_from_a_predicate_lets_a_call_through(said, engine, log):
    @step(approval=lambda cents: cents > 5 and said)
    async def pay(cents: int = 9) -> None:
        log.append(cents)

    @workflow
    async def flow(ctx) -> None:
        await pay(1)
        await pay()

    assert ([gate.kind for gate in (await engine.run(flow())).gates], log) == (["approval"], [1])


@pytest.mark.parametrize("option", ["approval", "once_per"])
def test_a_misspelt_parameter_is_refused_where_it_is_defined(option):
    def pay(account: str) -> None: ...

    with pytest.raises(OncewardError, match="Did you mean 'account'"):
        step(**{option: lambda acount: True})(pay)


def paying(log):
    @step(approval=True)
    async def pay(amount: Decimal) -> None:
        log.append(amount)

    return pay


async def test_a_decision_for_the_whole_tool_covers_no_namesake_and_no_later_run(engine, log):
    other = []
    ours, theirs = paying(log), paying(other)

    @workflow
    async def flow(ctx) -> None:
        await ours(Decimal(1))
        await ours(Decimal(2))
        await theirs(Decimal(3))

    run = await engine.run(flow())
    await engine.approve(run.gates[0], whole_tool=True)
    run = await engine.resume(run)
    assert (log, other, len(run.gates)) == ([1, 2], [], 1)
    await engine.approve(run.gates[0], whole_tool=True)
    await engine.resume(run)
    assert len((await engine.resume(run, redo="pay")).gates) == 1
    assert (log, other) == ([1, 2], [3])


async def test_approving_a_tools_repeats_is_no_approval_of_its_calls(engine, log):
    @step(approval=lambda cents: cents > 100)
    async def pay(cents: int) -> None:
        log.append(cents)

    @workflow
    async def flow(ctx, amounts: list[int]) -> None:
        for cents in amounts:
            await pay(cents)

    run = await engine.resume(await engine.run(flow([1, 2])), args={"amounts": [3, 500]})
    await engine.approve(run.gates[0], whole_tool=True)
    assert [gate.kind for gate in (await engine.resume(run)).gates] == ["approval"]
    assert log == [1, 2, 3]


async def test_an_edit_that_fits_the_schema_but_not_the_type_is_refused(engine, log):
    pay = paying(log)

    @workflow(key="one")
    async def refund(ctx) -> None:
        await pay(Decimal(1))

    run = await engine.run(refund())
    with pytest.raises(OncewardError, match=r"gate\.invalid_arguments"):
        await engine.approve(run.gates[0], {"amount": "12,50"})
    with without("refund"):  # A process that lacks the code takes it, and the gate reopens.
        await engine.approve(run.gates[0], {"amount": "12,50"})
    [gate] = (await engine.recover(run)).gates
    assert "12,50" in gate.refusal and log == []
    await engine.approve(gate, {"amount": "12.50"})
    assert ((await engine.recover(run)).status, log) == ("completed", [Decimal("12.50")])


def even(number):
    if number % 2:
        raise ValueError("it is odd")
    return number


async def test_an_answer_that_a_validator_rejects_is_refused(engine):
    @workflow
    async def flow(ctx) -> int:
        return await ctx.ask("How many?", answer=Annotated[int, AfterValidator(even)])

    run = await engine.run(flow())
    with pytest.raises(OncewardError, match=r"it is odd.*gate\.invalid_answer"):
        await engine.answer(run.gates[0], 3)
    with pytest.raises(OncewardError, match="it is odd"):
        await engine.recover(run, answer={run.gates[0].id: 3})
    assert (await engine.recover(run, answer={run.gates[0].id: 4})).output == 4


async def test_a_run_that_times_out_at_a_gate_says_so(engine):
    @step(approval=True)
    async def charge() -> None:
        pass

    @workflow
    async def hurried(ctx) -> None:
        await asyncio.wait_for(charge(), 0.2)

    message = (await engine.run(hurried())).error.message
    assert "charge was waiting for a decision at its approval gate" in message
