"""Which values a step can be given, and which make different calls."""

import dataclasses
import re
from fractions import Fraction
from typing import Any
from zoneinfo import ZoneInfo

import numpy
import pytest

from onceward import step, workflow
from tests.support.values import first_and_replayed


async def test_arguments_of_different_types_are_different_calls(engine):
    buy, sell = (dataclasses.make_dataclass(name, ["shares"]) for name in ("Buy", "Sell"))

    @step(effect="read")
    async def quote(order: Any) -> str:
        return type(order).__name__

    @workflow
    async def trade(ctx, selling: bool) -> str:
        return await quote(sell(1) if selling else buy(1))

    run = await engine.run(trade(False))
    assert (await engine.resume(run, args={"selling": True})).output == "Sell"


@pytest.mark.parametrize(
    "value", [Fraction(1, 3), numpy.int64(3), re.compile("a"), ZoneInfo("America/New_York"), 1j]
)
async def test_what_a_step_can_return_can_be_an_argument(engine, value):
    @step
    def text(given) -> str:
        return repr(given)

    assert await first_and_replayed(engine, lambda: text(value)) == (repr(value),) * 2
