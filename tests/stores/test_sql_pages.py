"""A long stream is read in pages, and still gives one moment."""

import asyncio

import pytest

from onceward import Engine, step, workflow
from onceward.stores.protocol import Append, Batch, Drop, Entry
from onceward.stores.sql import store as sql

SCOPE = "scope"


def entries(positions):
    return [Entry(seq, "run", "value", b"%d" % seq) for seq in positions]


@pytest.fixture(params=["sqlite", "postgres", "mysql"])
async def store(request, opened, monkeypatch):
    monkeypatch.setattr(sql, "PAGE", 4)
    monkeypatch.setattr(sql, "SNAPSHOT_PAGE", 3)
    return await opened(request.getfixturevalue(f"{request.param}_url"))


async def test_every_length_comes_back_whole(store):
    for length in range(1, 14):
        await store.commit(Batch(SCOPE, [Append("line", entries([length]))]))
        assert (await store.snapshot(SCOPE, "line", [])).entries == entries(range(1, length + 1))


async def test_a_stream_that_is_replaced_between_two_pages_is_read_again(store, monkeypatch):
    await store.commit(Batch(SCOPE, [Append("line", entries(range(1, 11)))]))
    load = store.load

    async def after_a_restart(*arguments):
        monkeypatch.setattr(store, "load", load)
        await store.commit(Batch(SCOPE, [Drop("line"), Append("line", entries([11]))]))
        return await load(*arguments)

    monkeypatch.setattr(store, "load", after_a_restart)
    assert (await store.snapshot(SCOPE, "line", [])).entries == entries([11])


async def test_another_run_goes_on_while_a_long_line_loads(sqlite_url, monkeypatch):
    order = []

    @step(effect="read")
    async def look(index: int) -> int:
        return index

    @workflow
    async def looks(ctx, count: int) -> None:
        order.append(count)
        await ctx.map(look, range(count))

    async with Engine(sqlite_url) as engine:
        long = await engine.run(looks(300))
        monkeypatch.setattr(sql, "PAGE", 2)
        resuming = asyncio.create_task(engine.resume(long))
        await asyncio.sleep(0)
        await engine.run(looks(1))
        await resuming
    assert order == [300, 1, 300]
