"""How late a model's text is in another process.

python -m benchmarks.streaming
"""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from contextlib import asynccontextmanager

from onceward import Engine, workflow
from onceward.models.protocol import Reply, Text
from onceward.records import Usage
from onceward.server import create_app, tokens
from tests.support.databases import Postgres
from tests.support.served import listening

DELTAS = 300


class Clocked:
    """Writes the time, 100 times a second."""

    id = "clocked:bench"

    async def complete(self, request, on_text=None):
        text = ""
        for _ in range(DELTAS):
            await asyncio.sleep(0.01)
            on_text(delta := f"{time.time()} ")
            text += delta
        return Reply((Text(text),), usage=Usage(1, 1, 1))


@workflow
async def answer(ctx) -> None:
    await ctx.agent("What time is it?")


@asynccontextmanager
async def child(*arguments):
    command = [sys.executable, "-m", "benchmarks.streaming", *map(str, arguments)]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        await process.stdout.readline()
        yield process
    finally:
        if process.returncode is None:
            process.terminate()
        await process.wait()


async def work(url):
    async with Engine(url, model=Clocked()) as engine:
        print("ready", flush=True)
        await engine.work()


async def connect(port, run, token):
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**24)
    head = f"Host: 127.0.0.1\r\nAuthorization: Bearer {token}\r\nConnection: close"
    writer.write(f"GET /v1/runs/{run}/events HTTP/1.1\r\n{head}\r\n\r\n".encode())
    await reader.readuntil(b'"status"')
    return reader, writer


async def delays(name, url, engine, port, token):
    async def through_library(run):
        async for event in engine.events(run):
            yield event.type, event.text

    async def through_http(run):
        reader, _writer = await connect(port, run.id, token)
        async for line in reader:
            if line.startswith(b'data: {"'):
                yield (event := json.loads(line[6:]))["type"], event["text"]

    async with child(url):
        for follow in (through_library, through_http):
            late = []
            for _ in range(3):
                async for type, text in follow(await engine.start(answer())):
                    late += [time.time() - float(at) for at in text.split() if type == "text"]
            assert len(late) == 3 * DELTAS
            middle, worst = 1000 * statistics.median(late), 1000 * max(late)
            print(f"{name}, {follow.__name__}: median {middle:.0f} ms, worst {worst:.0f} ms")


async def measure(name, url):
    async with Engine(url) as engine, listening(create_app(engine, [])) as address:
        port, (token, _) = address.rpartition(":")[2], await tokens.create(engine, "view")
        await delays(name, url, engine, port, token)


if __name__ == "__main__":
    if sys.argv[1:]:
        asyncio.run(work(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(measure("SQLite", f"sqlite:///{folder}/store.db"))
        with Postgres() as server, server.database() as database:
            asyncio.run(measure("PostgreSQL", database))
