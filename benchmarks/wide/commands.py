"""Cases that go through the `onceward` command, with its start-up in every figure."""

import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.wide import flows
from benchmarks.wide.library import Timing, scripted
from onceward import Engine

PROGRAM = Path(sys.executable).with_name("onceward")
LAUNCH = Path(__file__).with_name("launch.py")
AT_ONCE = 0.2


def onceward(url, *words, terminal=False):
    """The seconds and peak megabytes of one command, which must succeed."""
    command = [sys.executable, "-S", LAUNCH, "pty" if terminal else "pipe", PROGRAM, *words]
    answer = subprocess.check_output(command, env=os.environ | {"ONCEWARD_STORE": url})
    status, seconds, megabytes, output = json.loads(answer)
    assert status == 0, f"onceward {words[0]} exited with {status}: {output}"
    return seconds, megabytes


def timing(title, url, *words, units=1, unit="command", most_seconds=None, terminal=False):
    """A command with a limit changes nothing, and is taken as the median of three."""
    repeats = 3 if most_seconds else 1
    runs = sorted(onceward(url, *words, terminal=terminal) for _ in range(repeats))
    seconds, megabytes = runs[repeats // 2]
    return Timing(title, seconds, units, unit, megabytes, most_seconds)


async def in_batches(start, n):
    return [
        run
        for at in range(0, n, 200)
        for run in await asyncio.gather(*map(start, range(at, min(at + 200, n))))
    ]


async def among_runs(url, n, title):
    """Commands on one small run should not notice how many others the store holds."""
    async with Engine(url, model=scripted()) as engine:
        await engine.wait(await engine.run(flows.hire("scout")))
        done = await in_batches(lambda _: engine.run(flows.sequence(3)), n)
        parked = await engine.run(flows.gated(2))
        repeated = await engine.resume(await engine.run(flows.charge(1)), args={"n": 2})
    approvals = [gate.id for gate in parked.gates if gate.kind == "approval"]
    [question] = [gate.id for gate in parked.gates if gate.kind == "question"]
    commands = [
        ["--help"],
        ["runs"],
        ["show", done[0].id],
        ["gates"],
        ["token"],
        ["agents"],
        ["send", "scout", "Look again"],
        ["approve", approvals[0]],
        ["deny", approvals[1]],
        ["answer", question, '"yes"'],
        ["reuse", repeated.gates[0].id],
        ["cancel", parked.id],
        ["run", f"{flows.__file__}:sequence", "--args", '{"n": 3}'],
        ["resume", done[0].id],
        ["delete", done[-1].id],
    ]
    for words in commands:
        most = AT_ONCE if words[0] in ("--help", "runs") else None
        yield timing(f"`{words[0]}` {title}", url, *words, most_seconds=most)
    for store, words in (
        (url, ["export", "--output", "runs.jsonl"]),
        ("sqlite:///copy.db", ["import", "runs.jsonl"]),
        (url, ["gc", "--older-than", "0"]),
    ):
        yield timing(f"`{words[0]}` of that many runs", store, *words, units=n, unit="run")


async def on_large_run(url, n, title):
    model = scripted()
    model.id = "openai-chat:loopback"
    async with Engine(url, model=model) as engine:
        run = await engine.run(flows.audit(n))
    for words in (["show"], ["export"], ["resume", "--dry-run"], ["resume"], ["delete"]):
        name = f"`{' '.join(words)}` {title}"
        yield timing(name, url, *words, run.id, units=n, unit="agent")


async def progress(url, n, title, terminal):
    words = "run", f"{flows.__file__}:audit", "--args", json.dumps({"n": n})
    yield timing(title, url, *words, units=n, unit="agent", terminal=terminal)


async def workers(url, n, title, count):
    async with Engine(url) as engine:
        await in_batches(lambda _: engine.start(flows.sequence(10)), n)
        words = url, "worker", flows.__file__, "--until-idle"
        start = time.perf_counter()
        ended = await asyncio.gather(*(asyncio.to_thread(onceward, *words) for _ in range(count)))
        seconds = time.perf_counter() - start
        assert len(await engine.runs(status="completed", limit=None)) == n
    yield Timing(title, seconds, n, "run", max(megabytes for _, megabytes in ended))
