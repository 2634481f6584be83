"""A line has one owner at a time, and every ending frees its lease."""

import asyncio

import pytest

from onceward import step, workflow
from onceward.engine import cancelling
from onceward.stores.protocol import (
    Batch,
    Put,
    Query,
    Row,
    Wake,
)
from tests.engine.checkout import lease_of, paying
from tests.support.fleet import refused, until_status, working
from tests.support.world import until


async def test_of_many_resumes_and_a_worker_one_gets_the_line(site):
    hold = asyncio.Event()
    engines = [await site.engine() for _ in range(3)]
    run = await engines[0].run(paying(site.world, hold))
    await engines[0].approve(run.gates[0])
    async with working(engines[0]):
        resumes = [asyncio.create_task(engine.resume(run)) for engine in engines * 2]
        await until(lambda: "linger" in site.world.log)
        (holder,) = await engines[0].runs(status="running")
        losers = len(resumes) - (holder.id != run.id)
        await until(lambda: sum(task.done() for task in resumes) == losers)
        for error in [task.exception() for task in resumes if task.done()]:
            assert error.code == "workflow.resume_claimed" and holder.id in error.message
        hold.set()
        await until_status(engines[0], holder, "completed")
        await asyncio.wait(resumes)
    assert site.world.effects() == ["send hello", "pay 5", "linger"]


async def test_a_rival_that_wrote_the_same_row_is_not_mistaken_for_a_lost_answer(site):
    hold = asyncio.Event()
    slow, rival = await site.engine(), await site.engine()
    run, tasks = await rival.run(paying(site.world, hold)), []
    await rival.approve(run.gates[0])

    async def overtaken(batch):
        if not tasks:
            tasks.append(await rival.launcher.recover(run.line))
            return True

    slow.store.loses_write = overtaken
    assert await slow.launcher.recover(run.line) is None
    hold.set()
    assert (await tasks[0]).status == "completed"
    assert site.world.effects() == ["send hello", "pay 5", "linger"]


@pytest.mark.parametrize("ending", ["completed", "raised", "cancelled", "timed out", "unstarted"])
async def test_every_ending_frees_the_lease_and_commits_its_rows(site, ending):
    @workflow
    async def ends(ctx) -> int:
        await asyncio.sleep(50 if ending in ("cancelled", "timed out") else 0)
        return 1 // (ending != "raised")

    async def record(scope, run):
        asked.append(run.status)
        # The first answer is out of date, as after a rival's write.
        return [Put(Row("outcome", run.id, b"1", 7 * (len(asked) == 1), state=run.status))]

    engine, asked = await site.engine(), []
    engine.runtime.endings.append(record)
    run = await engine.start(ends(), timeout=0.05 if ending == "timed out" else None)
    if ending == "unstarted":
        await engine.cancel(run)
    task = asyncio.create_task(engine.recover(run))
    if ending == "cancelled":
        await until_status(engine, run, "running")
        await (await site.engine()).cancel(run)
    run, lease = await task, await lease_of(engine, run)
    status = {"raised": "failed", "timed out": "failed", "unstarted": "cancelled"}.get(
        ending, ending
    )
    assert (run.status, lease.holder, lease.due_in) == (status, "", None)
    assert [row.state for row in await engine.store.find(site.scope, Query("outcome"))] == [status]


async def test_a_hook_that_raises_fails_its_run_and_strands_nothing(memory):
    async def broken(scope, run):
        raise KeyError("hook")

    engine = await memory.engine()
    engine.runtime.endings.append(broken)
    run = await engine.run(paying(memory.world))
    await engine.approve(run.gates[0])
    run = await engine.recover(run)
    assert run.status == "failed" and "hook" in run.error.message
    assert not (await lease_of(engine, run)).holder


async def test_a_replaced_owner_stops_and_frees_nothing_of_its_successors(site):
    hold = asyncio.Event()
    frozen, successor = await site.engine(), await site.engine()
    run = await frozen.run(paying(site.world, hold))
    await frozen.approve(run.gates[0])
    stale = asyncio.create_task(frozen.recover(run))
    await until(lambda: "linger" in site.world.log)
    lease = await lease_of(successor, run)
    await successor.store.renew([(site.scope, run.line, lease.epoch)], -1)
    assert "owner is gone" in (await successor.get(run)).waiting
    taken = await successor.launcher.grant(await lease_of(successor, run), "elsewhere")
    hold.set()
    with refused("workflow.lease_lost"):
        await stale
    now = await lease_of(successor, run)
    assert (now.holder, (await successor.get(run)).status) == (taken.holder, "running")


async def test_a_frozen_owner_cannot_write_to_a_line_that_was_deleted_and_started_again(site):
    thaws, paid = [], []

    @step(effect="read")
    async def look() -> None:
        thaws.append(asyncio.Event())
        await thaws[-1].wait()

    @step
    async def pay() -> None:
        paid.append(1)

    @workflow
    async def flow(ctx):
        await look()
        await pay()

    frozen, engine = await site.engine(), await site.engine()
    frozen.runtime.heartbeat.hold = lambda *_: None
    stale = asyncio.create_task(frozen.run(flow(), idempotency_key="k"))
    await until(lambda: thaws)
    run = await engine.get("key:k")
    await engine.store.renew([(site.scope, run.line, 1)], -1)
    await engine.cancel(run)
    await engine.delete(run)
    before = len(thaws)
    fresh = asyncio.create_task(engine.run(flow(), idempotency_key="k"))
    await until(lambda: len(thaws) > before)
    thaws[0].set()
    with refused("workflow.lease_lost"):
        await stale
    assert not paid
    thaws[-1].set()
    assert ((await fresh).status, paid) == ("completed", [1])


async def test_a_live_owner_keeps_its_lease_and_its_name_is_clamped(memory):
    hold = asyncio.Event()
    engine, rival = await memory.engine(lease=0.6), await memory.engine()
    run = await engine.run(paying(memory.world, hold))
    await engine.approve(run.gates[0], by="\x1b[2Jeve\n")
    task = asyncio.create_task(engine.recover(run))
    await asyncio.sleep(1)
    with refused("workflow.resume_claimed"):
        await rival.resume(run)
    with refused("gate.already_decided") as told:
        await rival.deny(run.gates[0])
    hold.set()
    assert told.value.message.isprintable() and (await task).status == "completed"


async def test_a_wake_of_a_finished_line_runs_nothing(site):
    engine = await site.engine()
    run = await engine.cancel(await engine.run(paying(site.world)))
    await engine.store.commit(Batch(site.scope, [Wake(run.line)]))
    await engine.work(until_idle=True)
    assert await engine.get(run) == run and (await lease_of(engine, run)).due_in is None


async def test_a_cancel_that_races_the_ending_leaves_no_request_behind(memory, monkeypatch):
    @workflow
    async def sleeps(ctx) -> None:
        await asyncio.sleep(50)

    owner, other = await memory.engine(), await memory.engine()
    run = await owner.start(sleeps())
    task = asyncio.create_task(owner.recover(run))
    await until_status(owner, run, "running")
    get = other.store.get

    async def after_the_ending(scope, kind, key):
        monkeypatch.undo()
        await owner.cancel(run)
        return await get(scope, kind, key)

    monkeypatch.setattr(other.store, "get", after_the_ending)
    await cancelling.cancel(other.launcher, run.line, "second")
    assert (await task).status == "cancelled"
    assert (await lease_of(owner, run)).due_in is None
    assert await owner.store.find(memory.scope, Query("cancel")) == []


async def test_a_cut_off_owner_stops_when_its_line_was_deleted_and_started_again(memory):
    under_way, finish = [], asyncio.Event()

    @step(effect="read")
    async def look() -> None:
        under_way.append(1)
        await finish.wait()

    @workflow
    async def survey(ctx):
        await look()

    old, new = await memory.engine(lease=0.2), await memory.engine()
    first = asyncio.create_task(old.run(survey(), idempotency_key="k"))
    await until(lambda: under_way)
    old.store.away = True
    await new.delete(await new.cancel("key:k", force=True))
    second = asyncio.create_task(new.run(survey(), idempotency_key="k"))
    await until(lambda: len(under_way) == 2)
    old.store.away = False
    with refused("workflow.lease_lost"):
        await asyncio.wait_for(first, 20)
    finish.set()
    assert (await second).status == "completed"
