"""A reply as it is written, for followers that share nothing with its worker but the store."""

import asyncio
import contextlib
import os

import pytest
from msgspec.structs import replace

from onceward import Engine, workflow
from onceward.engine import feeds
from onceward.models.protocol import ModelError, Reply, Text
from onceward.records import Usage
from onceward.server import create_app, streams, tokens
from onceward.stores import store_from
from tests.support.fleet import working
from tests.support.served import client, eventually, listening, server_events


class Writer:
    """A model that writes what the test hands it. None ends the reply, and an error the attempt."""

    id = "writer:test"

    def __init__(self):
        self.pieces = asyncio.Queue()

    async def write(self, *pieces):
        for piece in pieces:
            self.pieces.put_nowait(piece)
        await self.pieces.join()

    async def complete(self, request, on_text=None):
        text = ""
        while True:
            piece = await self.pieces.get()
            self.pieces.task_done()
            if piece is None:
                return Reply((Text(text),), usage=Usage(1, 1, 1))
            if isinstance(piece, Exception):
                raise piece
            text += piece
            on_text(piece)


@workflow
async def answer(ctx) -> str:
    return (await ctx.agent("Go on")).output


class Screen:
    """What a client shows."""

    def __init__(self, events):
        self.text, self.types = "", []
        self.task = asyncio.create_task(self._follow(events))

    async def _follow(self, events):
        async for event in events:
            self.types.append(event.type)
            if event.type == "started":
                self.text = ""
            elif event.type == "text":
                self.text += event.text

    async def shows(self, text):
        async def check():
            return self.text == text

        await eventually(check)


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@contextlib.asynccontextmanager
async def apart(url):
    """An engine that executes nothing, a worker's engine, and the worker's model."""
    model = Writer()
    async with Engine(url) as web, Engine(url, model=model) as worker, working(worker):
        yield web, worker, model


async def test_early_and_late_followers_get_the_whole_reply_as_it_is_written(url):
    long = "é\ud83d\n" * 40_000  # more than a pipe holds
    async with apart(url) as (web, worker, model), Engine(url) as other:
        run = await web.start(answer())
        screens = [Screen(web.events(run))]
        await model.write("Dear ", long)
        await screens[0].shows("Dear " + long)
        screens += [Screen(engine.events(run)) for engine in (web, other, worker)]
        for screen in screens:
            await screen.shows("Dear " + long)
        await model.write("Ada", None)
        for screen in screens:
            await screen.task
            assert screen.text == f"Dear {long}Ada"
            assert screen.types[-3:] == ["text", "result", "status"]
        assert [event.type for event in await web.journal(run)] == ["result"]


async def test_a_retried_request_starts_over(url):
    async with apart(url) as (web, _, model):
        screen = Screen(web.events(await web.start(answer())))
        await model.write("Wrong")
        await screen.shows("Wrong")
        await model.write(ModelError("model.cut", "Cut.", retryable=True, retry_after=0.01), "Ri")
        await screen.shows("Ri")
        await model.write("ght", None)
        await screen.task
        assert screen.text == "Right"


async def test_a_lost_frame_is_made_good(url, monkeypatch):
    async with apart(url) as (web, worker, model):
        screen = Screen(web.events(await web.start(answer())))
        await model.write("a")
        await screen.shows("a")
        lost = asyncio.Event()
        with monkeypatch.context() as patch:
            patch.setattr(worker.store.relay, "send", lambda *_: lost.set() or True)
            await model.write("b")
            await lost.wait()
        await model.write("c")
        await screen.shows("abc")
        await model.write(None)
        await screen.task


@pytest.mark.parametrize("pooled", [False, True])
async def test_a_store_with_no_relay_gives_the_text_once_it_is_whole(request, pooled):
    store = request.getfixturevalue("pgbouncer_url") if pooled else store_from("memory:")
    async with apart(store) as (web, _, model):
        events = web.events(await web.start(answer()))
        await anext(events)
        screen = Screen(events)
        await model.write("a", "b", None)
        await screen.task
        assert screen.text == "ab"


async def test_text_stays_in_its_scope_even_under_the_same_run_id(url):
    async with apart(url) as (web, worker, model):
        launcher, views = web.scoped("other").launcher, [web, worker]
        run = await web.start(answer())
        await launcher.enqueue(replace(await web.launcher.head(run.id), status="queued"))
        strangers = [Screen(engine.scoped("other").events(run)) for engine in views]
        screen = Screen(web.events(run))
        await model.write("secret", None)
        await screen.task
        await web.scoped("other").cancel(run)
        for stranger in strangers:
            await stranger.task
            assert set(stranger.types) == {"status"}


async def test_text_is_never_on_disk_and_a_dead_followers_pipe_is_removed(sqlite_url, tmp_path):
    async with apart(sqlite_url) as (web, _, model):
        run = await web.start(answer())
        screen = Screen(web.events(run))
        await model.write("123-45-6789")
        await screen.shows("123-45-6789")
        [pipe] = (tmp_path / ".store.db-followers").iterdir()
        assert pipe.is_fifo() and pipe.stat().st_mode & 0o077 == 0
        os.mkfifo(dead := pipe.with_name(pipe.name + "0"))

        async def is_removed():
            return not dead.exists()

        await eventually(is_removed)
        await web.cancel(run)
        await screen.task
    assert [path.name for path in tmp_path.iterdir()] == ["store.db"]
    assert b"123-45" not in (tmp_path / "store.db").read_bytes()


async def test_a_follower_that_falls_behind_misses_nothing(sqlite_url, monkeypatch):
    monkeypatch.setattr(feeds, "MAX_UNREAD", 2)
    async with apart(sqlite_url) as (web, _, model):
        run = await web.start(answer())
        slow, quick = web.events(run), Screen(web.events(run))
        await anext(slow)
        for length in range(1, 6):
            await model.write("a")
            await quick.shows("a" * length)
        await (screen := Screen(slow)).shows("aaaaa")
        await model.write(None)
        await asyncio.gather(screen.task, quick.task)
        assert screen.types.count("result") == 1


async def test_an_event_is_read_and_encoded_once_for_all_clients(sqlite_url, monkeypatch):
    encoded, loaded = [], []
    async with apart(sqlite_url) as (web, _, model), listening(create_app(web, [])) as address:
        dumps, load = streams.dumps, web.store.load

        async def counting(*arguments):
            loaded.extend(entry.kind for entry in await load(*arguments))
            return await load(*arguments)

        monkeypatch.setattr(streams, "dumps", lambda e: encoded.append(e.type) or dumps(e))
        monkeypatch.setattr(web.store, "load", counting)
        run, everyone = await web.start(answer()), asyncio.Barrier(21)

        async def watch(api):
            async with api.stream("GET", f"/runs/{run.id}/events") as response:
                async for _, _, event in server_events(response):
                    if event.get("type") == "text":
                        await everyone.wait()
                    elif event.get("type") == "result":
                        return event["value"]["parts"][0]["text"]

        async with client(address, (await tokens.create(web, "view"))[0]) as api:
            watching = asyncio.gather(*(watch(api) for _ in range(20)))
            await model.write("Hello")
            await everyone.wait()
            await model.write(None)
            assert await watching == ["Hello"] * 20
    assert encoded.count("result") == 1 and loaded.count("result") <= 3


@workflow
async def stamps(ctx) -> None:
    for _ in range(30):
        await ctx.now()
    await ctx.ask("More?")
    await ctx.ask("Sure?")


async def test_followers_that_a_run_outpaces_get_each_event_and_gate_once(sqlite_url, monkeypatch):
    async def follow():
        seen = []
        async for event in (x async for batch in await engine.event_batches(run) for x in batch):
            seen += [event.cursor] if event.type == "result" else []
            if event.type == "gate":
                seen.append("gate")
                if await everyone.wait() == 0:
                    await engine.answer(event.text, "yes")
        return seen

    monkeypatch.setattr(feeds, "SLICE", 4)
    monkeypatch.setattr(feeds, "MAX_DELIVERIES", 400)
    everyone = asyncio.Barrier(5)
    async with Engine(sqlite_url) as engine, working(engine):
        run = await engine.start(stamps())
        seen = await asyncio.gather(*(follow() for _ in range(5)))
        *first, more, sure = [event.cursor for event in await engine.journal(run)]
    assert len(first) == 30 and seen == [[*first, "gate", more, "gate", sure]] * 5


@workflow
async def thrice(ctx, left: int = 2) -> None:
    await ctx.agent("Go on")
    if left:
        await ctx.restart(thrice(left - 1))


async def test_followers_go_on_through_restarts(sqlite_url):
    async with apart(sqlite_url) as (web, _, model):
        run, screens = await web.start(thrice()), []
        for text in "abc":
            screens.append(Screen(web.events(run)))
            await model.write(text)
            for screen in screens:
                await screen.shows(text)
            await model.write(None)
        await asyncio.gather(*(screen.task for screen in screens))
