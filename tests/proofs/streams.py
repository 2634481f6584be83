"""Streams of events lose nothing while `onceward serve` is killed and stopped.

python -m tests.proofs.streams [STREAMS]
"""

import asyncio
import contextlib
import json
import signal
import sys
import tempfile
import time
from pathlib import Path

import httpx2

from benchmarks.harness import child_environment
from onceward import Context, Engine, step, tool, workflow
from onceward.server import tokens
from tests.support.served import client, server_events


@step(effect="read")
async def kilobyte(n: int) -> str:
    return "x" * 1024


@tool(approval=True)
async def ship(name: str) -> None:
    with open("shipped.log", "a") as log:
        print(name, file=log)


@workflow
async def rounds(ctx: Context, count: int) -> None:
    for n in range(count):
        await kilobyte(await ctx.ask(f"Round {n}?", answer=int))


@workflow
async def shipment(ctx: Context, name: str) -> None:
    await ship(name)


class Server:
    """`onceward serve` in a process of its own, on one port across restarts."""

    def __init__(self, folder, store):
        self.folder, self.store, self.port = folder, store, 0

    async def start(self):
        self.process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "onceward", "serve", __file__, "--json"),
            *("--store", self.store, "--port", str(self.port)),
            *("--rate", "1000000", "--max-streams", "1000000"),  # one token stands for a crowd
            cwd=self.folder,
            env=child_environment(),
            stdout=asyncio.subprocess.PIPE,
        )
        said = json.loads(await self.process.stdout.readline())
        self.url, self.link = said["url"], said["link"]
        self.port = int(self.url.rpartition(":")[2])

    async def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return await self.process.wait()


@contextlib.asynccontextmanager
async def serving():
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder, f"sqlite:///{folder}/store.db")
        async with Engine(server.store) as engine:
            server.token, _ = await tokens.create(engine, "operate")
            await server.start()
            try:
                async with client(server.url, server.token) as api:
                    yield server, engine, api
            finally:
                await server.stop()


async def load_streams(streams, count=6):
    """Follow `streams` runs while their gates are answered and other runs start and are approved.

    The server is killed a third of the way through the answers, and stopped at two thirds.
    """
    async with serving() as (server, _, api):
        state = {"open": 0, "peak": 0, "answers": 0, "reconnects": 0}
        all_open, done, names = asyncio.Event(), asyncio.Event(), []

        async def insist(method, path, body=None):
            while True:
                with contextlib.suppress(httpx2.TransportError):
                    response = await api.request(method, path, json=body)
                    # A decision whose answer was lost in a restart comes back as already made.
                    assert response.is_success or response.status_code == 409, response.text
                    return response.json()
                await asyncio.sleep(0.2)

        def start(flow, key, **arguments):
            body = {"workflow": flow, "arguments": arguments, "idempotency_key": key}
            return insist("POST", "/runs", body)

        async def answer(gate):
            await all_open.wait()
            await insist("POST", f"/gates/{gate}/answer", {"value": 1})
            state["answers"] += 1

        async def read(id, cursors, gates, own):
            headers = {"last-event-id": cursors[-1]} if cursors else {}
            async with own.stream("GET", f"/runs/{id}/events", headers=headers) as response:
                response.raise_for_status()
                state["open"] += 1
                state["peak"] = max(state["peak"], state["open"])
                if state["open"] == streams:
                    all_open.set()
                try:
                    async for cursor, name, event in server_events(response):
                        if name == "end":
                            return True
                        cursors += [cursor] if cursor else []
                        if event["type"] == "gate" and event["text"] not in gates:
                            gates.add(event["text"])
                            group.create_task(answer(event["text"]))
                finally:
                    state["open"] -= 1

        async def follow(n):
            id, cursors, gates = (await start("rounds", f"r{n}", count=count))["id"], [], set()
            async with client(server.url, server.token) as own:
                while True:
                    with contextlib.suppress(httpx2.TransportError):
                        if await read(id, cursors, gates, own):
                            break
                    state["reconnects"] += 1
                    await asyncio.sleep(1)
            journal = await insist("GET", f"/runs/{id}/journal")
            assert cursors == [event["cursor"] for event in journal], id
            assert (len(cursors), len(gates)) == (2 * count, count)
            return len(cursors)

        async def other_runs():
            while not done.is_set():
                names.append(name := str(len(names)))
                id = (await start("shipment", f"s{name}", name=name))["id"]
                while (run := await insist("GET", f"/runs/{id}"))["status"] != "completed":
                    for gate in run["gates"]:
                        # A kill may leave a shipment in doubt; the log says whether it happened.
                        sent = gate["kind"] == "in_doubt" and name in shipped()
                        verdict, body = ("answer", {"value": None}) if sent else ("approve", {})
                        await insist("POST", f"/gates/{gate['id']}/{verdict}", body)
                    await asyncio.sleep(0.05)

        def shipped():
            log = Path(server.folder, "shipped.log")
            return log.read_text().split() if log.exists() else []

        async def restart():
            for third, how in enumerate((signal.SIGKILL, signal.SIGTERM), 1):
                while state["answers"] < streams * count * third / 3:
                    await asyncio.sleep(0.005)
                assert await server.stop(how) == (0 if how == signal.SIGTERM else -how)
                await server.start()

        began = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for _ in range(1 + streams // 20):
                group.create_task(other_runs())
            group.create_task(restart())
            events = await asyncio.gather(*(group.create_task(follow(n)) for n in range(streams)))
            done.set()
        assert sorted(shipped()) == sorted(names)
    return {
        "streams open at once": state["peak"],
        "stored events received, each once and in order": sum(events),
        "answers": state["answers"],
        "other runs started and approved": len(names),
        "reconnections": state["reconnects"],
        "seconds": time.perf_counter() - began,
    }


if __name__ == "__main__":
    print(json.dumps(asyncio.run(load_streams(int(sys.argv[1]) if sys.argv[1:] else 200))))
