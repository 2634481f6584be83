"""One case at one size, through each interface, on a copy of the same SQLite store:

    python -m benchmarks.features.interfaces NAME SIZE

A figure is processor time until no work is left, so a worker finishes whatever an action queues.
"""

import asyncio
import gc
import http.client
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path
from unittest.mock import patch

from benchmarks.features import flows
from benchmarks.features.cases import CASES
from benchmarks.wide.commands import PROGRAM
from onceward import Engine, Workflow
from onceward.server import create_app, tokens
from tests.support.served import listening


def command_seconds(store, *words, wording=flows.WORDING):
    def used():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = used()
    environment = os.environ | {"ONCEWARD_STORE": f"sqlite:///{store}", "WORDING": wording}
    done = subprocess.run([PROGRAM, *words], env=environment, capture_output=True, text=True)
    assert done.returncode in (0, 3), done.stdout + done.stderr
    return used() - before


@asynccontextmanager
async def library(engine, store, action):
    async def act():
        await action.library(engine)
        return 0

    yield act


@asynccontextmanager
async def command(engine, store, action):
    async def act():
        return command_seconds(store, *action.command, wording=action.wording)

    yield act


@asynccontextmanager
async def api(engine, store, action):
    """The client is a thread, whose own time is taken off."""

    def request(method, path, body):
        before = time.thread_time()
        client = http.client.HTTPConnection(address.removeprefix("http://"))
        headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
        client.request(method, f"/v1{path}", None if body is None else json.dumps(body), headers)
        response = client.getresponse()
        answer = response.read()
        assert response.status < 300, answer
        client.close()
        return before - time.thread_time()

    offered = [value for value in vars(flows).values() if isinstance(value, Workflow)]
    async with listening(create_app(engine, offered)) as address:
        token, _ = await tokens.create(engine, "operate")
        await asyncio.to_thread(request, "GET", "/versions", None)
        yield lambda: asyncio.to_thread(request, *action.request)


async def measure(name, n, interfaces):
    """Seconds by interface. Each gives the time that this process's own clock does not show."""
    prepared, seconds = Path(f"{n}/prepared"), {}
    prepared.mkdir(parents=True)
    async with Engine(prepared / "store.db") as engine:
        action = await CASES[name].prepare(engine, n)
    for interface in interfaces:
        store = shutil.copytree(prepared, Path(f"{n}/{interface.__name__}").absolute()) / "store.db"
        with patch.object(flows, "WORDING", action.wording):
            async with Engine(store) as engine, interface(engine, store, action) as act:
                gc.collect()  # What an earlier interface left is not this one's cost.
                start = time.process_time()
                elsewhere = await act()
                await engine.work(until_idle=True)
                seconds[interface.__name__] = time.process_time() - start + elsewhere
                for status, count in action.leaves.items():
                    found = len(await engine.runs(status=status, limit=None, brief=True))
                    assert found == count, f"{interface.__name__} left {found} runs {status}"
    return seconds


async def main(name, size):
    await measure(name, 1, [library, api])  # Imports are in neither of their figures.
    print(json.dumps([await measure(name, int(size), [library, command, api])]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
