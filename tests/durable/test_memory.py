"""What a tool changes in a library's `deps` is never silently missing after a replay."""

import dataclasses

import pytest
from pydantic_ai import Agent, RunContext

from onceward import durable
from onceward.testing import call


@dataclasses.dataclass
class Deps:
    notes: list[str] = dataclasses.field(default_factory=list)

    def keep(self, text):
        self.notes.append(text)


@durable.tool
async def note(context: RunContext[Deps], text: str) -> str:
    context.deps.keep(text)
    return "noted"


@durable.tool(approval=True)
async def publish(count: int) -> int:
    return count


@pytest.fixture
def writer(shop):
    shop.provider.reply = lambda x: call("note", text="a") if len(x.messages) < 2 else "Done"
    return Agent("openai:gpt-5", deps_type=Deps, tools=[note])


async def test_deps_that_the_function_made_stop_a_replay(shop, writer):
    @durable
    async def agent() -> list[str]:
        deps = Deps()
        await writer.run("Go", deps=deps)
        await publish(1)
        return deps.notes

    async with shop.engine() as engine:
        run = await engine.run(agent())
        run = await engine.recover(run, approve=run.gates)
    assert (run.error.code, shop.paid()) == ("step.changed_memory", 2)
    assert "note changed Deps.notes" in run.error.message


async def test_deps_from_outside_that_only_count_effects_are_replayed(shop, writer):
    deps = Deps()

    @durable
    async def agent() -> int:
        await writer.run("Go", deps=deps)
        return await publish(1)

    async with shop.engine() as engine:
        run = await engine.run(agent())
        first, deps = deps, Deps()  # as in another process
        run = await engine.recover(run, approve=run.gates)
    assert (run.output, first.notes, deps.notes) == (1, ["a"], [])
