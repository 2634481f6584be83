"""One run, executed by a server while clients in another process read its stream of events.

    python -m benchmarks.growth.watchers NAME CLIENTS SIZE URL

Processor time is the server's, with the run's: `during` the run, and until every client has every
event.
"""

import asyncio
import json
import sys
import time
from typing import NamedTuple

from benchmarks.wide import flows
from benchmarks.wide.library import scripted
from onceward import Context, Engine, Workflow, step, workflow
from onceward.models.protocol import Reply, Text


@step(effect="idempotent")
async def slow(index: int) -> int:
    await asyncio.sleep(0.005)
    return index


@workflow
async def paced(ctx: Context, n: int) -> None:
    for index in range(n):
        await slow(index)


class Writer:
    """A model that writes as many words as its prompt says, 200 a second."""

    id = "writer:benchmark"

    async def complete(self, request, on_text=None):
        words = [f"{index} " for index in range(int(request.messages[0].parts[0].text))]
        for word in words:
            await asyncio.sleep(0.005)
            on_text(word)
        return await scripted(lambda _: Reply((Text("".join(words)),))).complete(request)


@workflow
async def essay(ctx: Context, n: int) -> None:
    await ctx.agent(str(n))


class Watched(NamedTuple):
    title: str
    flow: Workflow
    factor: int
    """The run's length, for each unit of the benchmark's size."""


RUNS = {
    "watchers/steps": Watched("Steps that end at once", flows.sequence, 30),
    "watchers/paced": Watched("Steps of 5 ms", paced, 3),
    "watchers/text": Watched("A reply of 200 words a second", essay, 3),
}


async def watch(port, run, token, clients):
    """Print a line once all are connected, and then the fewest events that any of them got."""
    head = f"Host: 127.0.0.1\r\nAuthorization: Bearer {token}\r\nConnection: close"

    async def connect():
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**24)
        writer.write(f"GET /v1/runs/{run}/events HTTP/1.1\r\n{head}\r\n\r\n".encode())
        await reader.readuntil(b'"status"')
        return reader, writer

    async def count(reader, _writer):
        events, tail, mark = 0, b"", b'data: {"'
        while chunk := await reader.read(2**20):
            events += (tail[1 - len(mark) :] + chunk).count(mark)
            tail = (tail + chunk[-100:])[-100:]
        assert b"event: end" in tail
        return events

    connections = await asyncio.gather(*(connect() for _ in range(int(clients))))
    print(flush=True)
    print(min(await asyncio.gather(*(count(*connection) for connection in connections))))


async def main(name, clients, size, url):
    from onceward.server import create_app, tokens
    from tests.support.served import listening

    async with Engine(url, model=Writer()) as engine, listening(create_app(engine, [])) as address:
        watched, (token, _) = RUNS[name], await tokens.create(engine, "view")
        await engine.run(watched.flow(1))
        run = await engine.start(watched.flow(watched.factor * int(size)))
        words = "watch", address.rpartition(":")[2], run.id, token, clients
        watchers = await asyncio.create_subprocess_exec(
            sys.executable, "-m", __spec__.name, *words, stdout=asyncio.subprocess.PIPE
        )
        await watchers.stdout.readline()
        began, used = time.perf_counter(), time.process_time()
        run = await engine.recover(run)
        figures = {"seconds": time.perf_counter() - began, "during": time.process_time() - used}
        events = int(await watchers.stdout.readline())
        processor = time.process_time() - used
        await watchers.wait()
    assert run.status == "completed", run.error
    print(json.dumps([figures | {"processor": processor, "events": events}]))


if __name__ == "__main__":
    asyncio.run(watch(*sys.argv[2:]) if sys.argv[1] == "watch" else main(*sys.argv[1:]))
