"""Python's cycle collector: its threshold follows the work, and ended runs do not wait for it."""

import gc
import weakref

import pytest

from onceward import Engine, step, tool, workflow
from onceward.replay.calls import here
from onceward.testing import ScriptedModel, call

thresholds = []


@step(effect="read")
async def look(index: int) -> None:
    thresholds.append(gc.get_threshold()[0])


@workflow
async def wide(ctx, count: int, ending: str) -> None:
    await ctx.map(look, range(count))
    if ending == "parked":
        await ctx.ask("First?")
        await ctx.ask("Second?")
    elif ending == "failed":
        raise ValueError


@pytest.fixture(autouse=True)
def pythons_threshold():
    before = gc.get_threshold()
    thresholds.clear()
    gc.set_threshold(700)
    yield
    gc.set_threshold(*before)


@pytest.mark.parametrize("ending", ["completed", "failed", "parked"])
async def test_the_threshold_is_raised_for_a_wide_run_and_put_back(ending):
    async with Engine("memory://") as engine:
        run = await engine.run(wide(500, ending))
        assert (run.status, gc.get_threshold()[0]) == (ending, 700)
        assert min(thresholds) > 30_000
        await engine.resume(run, dry_run=True)
        if run.gates:
            await engine.recover(run, answer={run.gates[0].id: "yes"})  # It parks warm.
        assert gc.get_threshold()[0] == 700


@pytest.mark.parametrize(("chosen", "count"), [(700, 5), (0, 500), (1_000_000, 500)])
async def test_a_small_run_and_a_programs_own_choice_are_left_alone(chosen, count):
    gc.set_threshold(chosen)
    async with Engine("memory://") as engine:
        await engine.run(wide(count, "completed"))
    assert {*thresholds, gc.get_threshold()[0]} == {chosen}


async def test_a_run_that_has_completed_is_freed_without_the_collector():
    journals = []

    @tool(effect="read")
    async def search() -> str:
        """Search."""
        return "found"

    @workflow
    async def asks(ctx) -> str:
        journals.append(weakref.ref(here().execution.index))
        return (await ctx.agent("Look", tools=[search])).output

    gc.set_threshold(0)
    async with Engine("memory://", model=ScriptedModel([call("search"), "done"])) as engine:
        await engine.resume(await engine.run(asks()))
    assert [journal() for journal in journals] == [None, None]
