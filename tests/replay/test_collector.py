"""Python's cycle collector: a wide body postpones it, and ended runs do not wait for it."""

import gc
import weakref

import pytest

from onceward import Engine, step, tool, workflow
from onceward.replay.calls import here
from onceward.testing import ScriptedModel, call


@step(effect="read")
async def threshold(index: int) -> int:
    return gc.get_threshold()[0]


@pytest.fixture(autouse=True)
def programs_threshold():
    before = gc.get_threshold()
    yield
    gc.set_threshold(*before)


@pytest.mark.parametrize(
    ("chosen", "count", "in_body"),
    [(700, 500, 20_000), (700, 5, 700), (0, 500, 0), (1_000_000, 500, 1_000_000)],
)
async def test_only_a_wide_body_runs_under_a_higher_threshold(chosen, count, in_body):
    @workflow
    async def wide(ctx) -> tuple[set[int], int]:
        return set(await ctx.map(threshold, range(count))), gc.get_threshold()[0]

    gc.set_threshold(chosen)
    async with Engine("memory://") as engine:
        assert (await engine.run(wide())).output == ({chosen}, in_body)
    assert gc.get_threshold()[0] == chosen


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
