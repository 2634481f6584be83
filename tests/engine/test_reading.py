"""Pages, transcripts and late cursors read what they return, and agree with the whole report."""

import asyncio
from itertools import pairwise
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from onceward import Engine, OncewardError, step, tool, workflow
from onceward.engine import feeds, reading
from onceward.engine.reports import position
from onceward.journal import entries
from onceward.testing import ScriptedModel, call, prompt_of, results_of
from tests.support.fleet import until_status
from tests.support.world import World, until

READ = SimpleNamespace(entries=0)
"""Counts the entries that the store has given out."""


@pytest.fixture
def world():
    world = World()
    READ.entries, load = 0, world.store.load

    async def counted(*args):
        found = await load(*args)
        READ.entries += len(found)
        return found

    @workflow
    async def crowd(ctx, n: int) -> None:
        await ctx.map(lambda i: ctx.agent(f"Item {i}", label=f"item-{i}"), range(n))

    world.store.load, world.crowd = counted, crowd
    return world


async def page(engine, run, after, limit):
    reader = await engine.runtime.readers.of(engine.scope, await engine._row(run))
    return await reader.page(position(after), limit)


async def in_pages(engine, run, limit):
    events = []
    while found := await page(engine, run, events[-1].cursor if events else "", limit):
        events += found
    return events


@pytest.mark.parametrize("resumed", [False, True])
async def test_paging_reads_a_journal_a_few_times_and_not_once_a_page(world, resumed):
    async with world.engine() as engine:
        run = await engine.run(world.crowd(600))
        run = await engine.resume(run) if resumed else run
        READ.entries = 0
        whole, size = (await engine.report(run)).events, READ.entries
        assert await in_pages(engine, run, 10) == whole and len(whole) == 600
    assert READ.entries < 4 * size


async def test_a_later_request_reads_little_more_than_it_returns(world):
    async with world.engine() as engine:
        run = await engine.run(world.crowd(600))
        whole = await engine.report(run)
        await engine.report(run, brief=True)
        READ.entries, late = 0, whole.events[-3].cursor
        assert [e async for e in engine.events(run, late) if e.cursor] == whole.events[-2:]
        assert [t.text for t in await engine.transcript(run, "item-7")] == ["Item 7", "<Item 7>"]
        assert await engine.report(run, after=late) == replace(whole, events=whole.events[-2:])
        brief = await engine.report(run, brief=True)
    assert brief.events == [replace(e, arguments=None, value=None) for e in whole.events]
    assert READ.entries < 30


async def test_chunks_and_reuse_survive_any_slicing_and_readers_at_once(store_url, monkeypatch):
    monkeypatch.setattr(entries, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(reading, "SLICE", 7)

    @tool(effect="read")
    async def text(size: int) -> str:
        return "x" * size

    @workflow
    async def mixed(ctx, prompt: str) -> None:
        for size in range(0, 4500, 500):
            ctx.log(f"{len(await text(size))} read")
        await ctx.agent(prompt, tools=[text], label="reader")

    model = ScriptedModel(lambda r: prompt_of(r) if results_of(r) else call("text", size=2500))
    async with Engine(store_url, model=model) as engine:
        first = await engine.run(mixed("one"))
        for run in (first, await engine.resume(first, args={"prompt": "two"})):
            whole = (await engine.report(run)).events
            pages = await asyncio.gather(*(in_pages(engine, run, limit) for limit in (1, 4, 99)))
            assert pages == [whole] * 3
            assert (await engine.transcript(run, "reader"))[2].text == "x" * 2500


async def test_costs_keep_up_with_a_run_that_goes_on(world):
    @workflow
    async def halves(ctx) -> None:
        await ctx.agent("before", label="a")
        await world.pay(1)
        await ctx.agent("after", label="a")

    async with world.engine() as engine:
        run = await engine.run(halves())
        early = await engine.report(run, brief=True)
        await engine.approve(run.gates[0])
        run = await engine.recover(run)
        late = await engine.report(run, after=early.cursor, brief=True)
    assert [event.kind for event in late.events] == ["step", "model"]
    assert (early.by_agent["a"].paid.requests, late.by_agent["a"].paid) == (1, run.usage)


async def test_nothing_is_remembered_of_a_line_that_an_older_export_replaced(world):
    @workflow
    async def asking(ctx) -> str:
        return await ctx.ask("Who?")

    async with world.engine() as engine:
        run = await engine.run(asking())
        saved = [line async for line in engine.export(run)]
        for name in ("Ada", "Bo"):
            await engine.answer(run.gates[0], name)
            await engine.recover(run)
            assert await page(engine, run, "", 9) == (await engine.report(run)).events
            reader = await engine.runtime.readers.of("default", await engine._row(run))
            await engine.delete(run)
            with pytest.raises(OncewardError, match="deleted"):
                await reader.page((0, 0), 9)
            await engine.import_(saved)


async def test_deleting_an_earlier_run_drops_its_lost_requests_from_every_report(world):
    async def in_flight():
        return (await engine.report(run, brief=True)).events

    async with world.engine() as engine:
        world.reply = lambda _: asyncio.Event().wait()
        run = await engine.start(world.crowd(1))
        running = asyncio.create_task(engine.recover(run))
        await until(in_flight)
        await engine.cancel(run)
        await running
        world.reply = lambda _: "done"
        resumed = await engine.resume(run)
        assert (await engine.report(resumed, brief=True)).total.lost.requests == 1
        await engine.delete(run)
        assert (await engine.report(resumed, brief=True)).total.lost.requests == 0


async def test_a_host_keeps_a_bounded_number_of_events(world, monkeypatch):
    monkeypatch.setattr(reading, "MOST_KEPT", 200)
    async with world.engine() as engine:
        for _ in range(8):
            await engine.report(await engine.run(world.crowd(30)), brief=True)
        assert len(engine.runtime.readers.kept) == 3


async def test_a_follower_hears_of_a_gate_at_once_while_the_run_goes_on(world, monkeypatch):
    monkeypatch.setattr(feeds, "POLL_SECONDS", 3600)
    heard = asyncio.Event()

    @tool(effect="read")
    async def listen() -> None:
        await heard.wait()

    @workflow
    async def both(ctx) -> None:
        await asyncio.gather(listen(), world.pay(1))

    async with world.engine() as engine, asyncio.timeout(20):
        run = await engine.start(both())
        async for event in engine.events(run):
            if event.text == "queued":
                running = asyncio.create_task(engine.recover(run))
            elif event.type == "gate":
                heard.set()
        assert (await running).status == "parked"


async def test_other_tasks_run_while_a_long_journal_is_read(world):
    async with world.engine() as engine:
        run = await engine.run(world.crowd(600))
        READ.entries, seen = 0, [0]
        task = asyncio.create_task(engine.report(run))
        while not task.done():
            await asyncio.sleep(0)
            seen.append(READ.entries)
    assert seen[-1] > 2 * reading.SLICE
    assert max(b - a for a, b in pairwise(seen)) <= reading.SLICE


async def test_stories_that_grow_after_they_are_first_read_stay_within_the_bound(
    world, monkeypatch
):
    monkeypatch.setattr(reading, "MOST_KEPT", 400)
    async with world.engine() as engine:
        runs = [await engine.start(world.crowd(150)) for _ in range(6)]
        for _ in range(2):
            for run in runs:
                await engine.report(run, brief=True)
            await engine.work(until_idle=True)
        assert sum(r.log.size for r in engine.runtime.readers.kept.values()) <= 400 + 150


async def test_scopes_that_hold_one_id_never_share_a_story(world):
    @workflow
    async def asking(ctx) -> None:
        ctx.log(await ctx.ask("Who?"))

    async with world.engine() as engine:
        run = await engine.run(asking())
        saved = [line async for line in engine.export(run)]
        for scope in ("acme", "globex"):
            await (theirs := engine.scoped(scope)).import_(saved)
            await theirs.recover(run, answer={run.gates[0].id: scope})
            assert (await page(theirs, run, "", 9))[-1].text == scope


async def test_a_cancelled_read_leaves_the_story_whole(world, monkeypatch):
    monkeypatch.setattr(reading, "SLICE", 30)
    async with world.engine() as engine:
        run = await engine.run(world.crowd(100))
        for turns in range(12):
            task = asyncio.create_task(engine.report(run, brief=True))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
        assert await in_pages(engine, run, 40) == (await engine.report(run)).events


async def test_a_run_that_ends_between_two_reads_is_not_said_to_have_lost_its_owner(memory):
    may_end = asyncio.Event()

    @step(effect="read")
    async def wait() -> None:
        await may_end.wait()

    @workflow
    async def waiting(ctx) -> None:
        await wait()

    owner, reader = await memory.engine(), await memory.engine()
    run = await owner.start(waiting())
    running, leases = asyncio.create_task(owner.recover(run)), reader.store.leases
    await until_status(reader, run, "running")

    async def after_the_ending(lines):
        may_end.set()
        await running
        return await leases(lines)

    reader.store.leases = after_the_ending
    assert (await reader.get(run)).waiting == ""
