"""A run parks or ends, the store's answer is lost, and someone else goes on before the retry."""

import pytest

from onceward import workflow
from onceward.stores.protocol import Release
from tests.support.fleet import has, refused


@workflow
async def asks(ctx, questions: int) -> list[str]:
    await ctx.now()  # The last commit then holds no entry that would prove it.
    return [await ctx.ask(f"Question {n}?") for n in range(questions)]


def meanwhile(engine, fault, action):
    """Run `action` between the first attempt to free the lease and the second."""

    async def once(batch):
        if not has(Release)(batch):
            return False
        setattr(engine.store, fault, lambda batch: False)
        await action((await engine.runs())[0])
        return True

    setattr(engine.store, fault, once)


@pytest.mark.parametrize(
    ("questions", "way", "status"),
    [(1, "cancel", "parked"), (1, "recover", "parked"), (0, "resume", "completed")],
)
async def test_the_caller_is_told_how_it_left_the_run(memory, questions, way, status):
    engine, other = await memory.engine(), await memory.engine()
    meanwhile(engine, "loses_ack", getattr(other, way))
    run = await engine.run(asks(questions))
    assert (run.status, engine.store.faults) == (status, 1)


async def test_an_ending_that_never_landed_is_not_reported(memory):
    engine, other = await memory.engine(), await memory.engine()

    async def take_over(run):
        await other.store.renew([(memory.scope, run.line, 1)], -1)
        await other.cancel(run, force=True)

    meanwhile(engine, "loses_write", take_over)
    with refused("workflow.lease_lost"):
        await engine.run(asks(0))
