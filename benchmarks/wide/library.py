"""Cases that use the `Engine` in their own process. Each yields `Timing`s."""

import statistics
import time
from collections import deque
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks.texts import make_texts
from benchmarks.wide import flows
from onceward import Engine
from onceward.testing.scripted import ScriptedModel, call, turn_of

HTTP_TURNS = 3


class Timing(NamedTuple):
    title: str
    seconds: float
    units: int
    unit: str
    megabytes: float | None = None
    """Peak memory, when it is another process's."""
    most_seconds: float | None = None
    most_megabytes: float | None = None


def peak_megabytes(pid="self"):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def reply(request):
    """A prompt that starts with a number gets that many tool calls."""
    first, turn = request.messages[0].parts[0].text.partition(" ")[0], turn_of(request)
    return call("lookup0", index=turn) if first.isdecimal() and turn < int(first) else "Done."


def scripted(script=reply):
    model = ScriptedModel(script)
    model.requests = deque(maxlen=0)
    return model


async def timed(work, steps, requests=0, clock=time.perf_counter):
    """A run and its time. It must complete, with exactly this much executed and paid."""
    flows.executed.clear()
    start = clock()
    run = await work
    seconds = clock() - start
    assert run.status == "completed", run.error
    found = flows.executed["steps"], run.usage.requests
    assert found == (steps, requests), f"steps and requests were {found}, not {steps, requests}"
    return run, seconds


async def steps(url, n, title, kind="plain", size=1024):
    page = " ".join(make_texts(size // 1024 + 200))
    flows.texts[:] = [
        page[at : at + size] for at in range(0, 200_000, 10_000 if size > 1024 else 1000)
    ]
    async with Engine(url) as engine:
        await engine.run(flows.sequence(1, kind))
        _, seconds = await timed(engine.run(flows.sequence(n, kind)), n)
    yield Timing(title, seconds, n, "step")


async def branches(url, n, title, flow="mapped", size=1024, most_megabytes=None):
    flows.texts[:] = make_texts(200, size)
    async with Engine(url) as engine:
        await engine.run(getattr(flows, flow)(1))
        run, seconds = await timed(engine.run(getattr(flows, flow)(n)), n)
        yield Timing(title, seconds, n, "branch", most_megabytes=most_megabytes)
        _, seconds = await timed(engine.resume(run), 0)
        yield Timing(f"{title}, resumed", seconds, n, "branch", most_megabytes=most_megabytes)


async def adapter(url, n, title, model, tools, stream):
    """Processor time, since the provider's own work is in another process."""
    async with Engine(url, model=model) as engine:
        await engine.run(flows.talk(1, 1, tools, stream))
        running = engine.run(flows.talk(n, HTTP_TURNS, tools, stream))
        requests = n * (HTTP_TURNS + 1)
        _, seconds = await timed(running, n * HTTP_TURNS, requests, time.process_time)
    yield Timing(title, seconds, requests, "request (CPU)")


async def late_turn(url, n, title):
    """The median of the nine turns around turn `n`."""
    flows.texts[:], asked = make_texts(200), []

    def script(request):
        asked.append(time.perf_counter())
        return reply(request)

    async with Engine(url, model=scripted(script)) as engine:
        await timed(engine.run(flows.talk(1, n + 5)), n + 5, n + 6)
    yield Timing(title, statistics.median(b - a for a, b in pairwise(asked[-10:])), 1, "turn")


async def crowd(url, n, title):
    async with Engine(url, model="openai-chat:loopback") as engine:
        await engine.run(flows.talk(1, 1))
        start = time.process_time()
        _, seconds = await timed(engine.run(flows.audit(n)), n, n + 1)
        yield Timing(title, seconds, n, "agent")
        yield Timing(f"{title}, processor time", time.process_time() - start, n, "agent (CPU)")


async def revised(url, n, title, how):
    flows.texts[:] = make_texts(n)
    async with Engine(url, model=scripted()) as engine:
        run, _ = await timed(engine.run(flows.audit(n)), n, n + 1)
        if how == "edit":
            _, seconds = await timed(engine.resume(run, args={"last": "Rank"}), 0, 1)
        elif how == "recheck":
            flows.texts[0] = "changed"
            _, seconds = await timed(engine.resume(run, recheck=True), n, 1)
        else:
            start = time.perf_counter()
            preview = await engine.resume(run, args={"last": "Rank"}, dry_run=True)
            seconds = time.perf_counter() - start
            assert len(preview.live) == 1, preview.live
    yield Timing(title, seconds, n, "agent")
