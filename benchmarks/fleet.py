"""What a worker costs: python -m benchmarks.fleet BENCHMARK [--store NAME] [--size N]

`latency` is the time from calling `approve` in one process to the tool's start in another.
`scale` compares a store of 1,000 parked runs with one of `size`, each of ten entries. The worker
parks the first 1,000 and the last `EXECUTED`; those between are copies, written to the store.
`neighbours` compares well-behaved tenants' waits on a quiet fleet with those amid every fault. It
always uses PostgreSQL, and makes network namespaces, which takes root. `--burst` starts all runs at
once, and `--faults` chooses some of the faults.
"""

import argparse
import asyncio
import multiprocessing
import random
import statistics
import time
from contextlib import contextmanager

import psutil
from msgspec.structs import replace

from benchmarks.stores import STORES, empty_store, median_seconds
from onceward import Context, Engine, step, workflow
from onceward.journal.gates import put_gate
from onceward.stores.protocol import Append, Release
from onceward.values.keys import new_id
from tests.proofs import neighbours, network

EXECUTED = 5000
RUNS_A_SECOND, QUIET_RUNS = 2000 / 120, 300


@step(effect="read")
async def look(index: int) -> str:
    return f"result {index}"


@step(effect="read", approval=True)
async def stamp() -> float:
    return time.time()


@workflow
async def gated(ctx: Context, steps: int) -> float:
    await asyncio.gather(*map(look, range(steps)))
    return await stamp()


def work(url):
    async def main():
        async with Engine(url) as engine:
            await engine.work()

    asyncio.run(main())


@contextmanager
def worker(url):
    process = multiprocessing.get_context("spawn").Process(target=work, args=[url])
    process.start()
    try:
        yield psutil.Process(process.pid)
    finally:
        process.kill()
        process.join()


async def delays(engine, count):
    """Milliseconds from a decision to its tool, in order of size."""
    found = []
    for _ in range(count):
        run = await engine.wait(await engine.start(gated(9)))
        await asyncio.sleep(random.random() / 20)  # out of step with any polling
        decided = time.time()
        await engine.approve(run.gates[0])
        await asyncio.sleep(0.05)
        found.append(((await engine.wait(run)).output - decided) * 1000)
    return sorted(found)


async def latency(engine, url, size):
    with worker(url):
        found = await delays(engine, size or 100)
    print(f"median {statistics.median(found):.1f} ms, p90 {found[len(found) * 9 // 10]:.1f} ms")


async def copy_parked(engine, count):
    view = await engine.run(gated(9))
    run, journal = (
        await engine.launcher.head(view.line),
        await engine.store.load("default", view.line),
    )

    async def copy(id):
        row = replace(run, id=id, line=id, created_at=time.time(), rev=0)
        lease = await engine.launcher.acquire(None, row)
        gate = put_gate(replace(view.gates[0], id=new_id(), run_id=id, line=id), 0)
        entries = Append(id, [replace(entry, part=id) for entry in journal])
        await engine.runtime.commit("default", entries, gate, *row.put(), Release(), fence=lease)

    for done in range(0, count, 1000):
        await asyncio.gather(*(copy(new_id()) for _ in range(min(1000, count - done))))


async def scale(engine, url, size):
    async def park(count):
        await asyncio.gather(*(engine.start(gated(9)) for _ in range(count)))
        while await engine.runs(status="queued", limit=1) or await engine.runs(status="running"):
            await asyncio.sleep(0.1)

    async def measure(parked):
        run = await engine.run(gated(9))
        probes = {
            "idle claim": lambda: engine.store.claim("probe", [gated.name], 30, 100),
            "list 20 runs": lambda: engine.runs(limit=20),
            "list 20 gates": lambda: engine.gates(limit=20),
            "resume": lambda: engine.resume(run),
        }
        times = {name: await median_seconds(probe, 21) * 1000 for name, probe in probes.items()}
        times["decision to tool"] = statistics.median(await delays(engine, 21))
        shown = ", ".join(f"{name} {ms:.2f} ms" for name, ms in times.items())
        print(f"{parked} parked: worker {process.memory_info().rss / 2**20:.0f} MiB, {shown}")

    size = max(size or 100_000, 1000 + EXECUTED)
    with worker(url) as process:
        await park(1000)
        await measure(1000)
        await copy_parked(engine, size - 1000 - EXECUTED)
        before = sum(process.cpu_times()[:2])
        await park(EXECUTED)
        spent = sum(process.cpu_times()[:2]) - before
        await measure(size)
    print(f"worker CPU per run: {spent * 1000 / EXECUTED:.2f} ms")


def compare_neighbours(size, faults, burst):
    """Runs arrive at the same rate in both trials. The quiet one is shorter, to save time."""
    if reason := network.why_unavailable():
        raise SystemExit(reason)
    size, quiet = size or 2000, None
    for runs, chosen in ((size if burst else min(size, QUIET_RUNS), []), (size, faults)):
        seen = neighbours.trial(runs, 30, chosen, runs / RUNS_A_SECOND, burst)
        waits = {name: seen.pop(name) for name in ("to begin", "to end")}
        quiet = quiet or waits
        print(f"{'With faults' if chosen else 'Quiet'}: {seen}")
        for name, groups in waits.items():
            print(f"  Seconds {name}, by what the run's own workers met:")
            for group, spread in groups.items():
                ratio = spread["slowest"] / quiet[name]["all"]["slowest"]
                shown = ", ".join(f"{figure} {value}" for figure, value in spread.items())
                print(f"    {group}: {shown} ({ratio:.1f} times quiet)", flush=True)


async def main(benchmark, url, size):
    async with Engine(url) as engine:
        await benchmark(engine, url, size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["latency", "scale", "neighbours"])
    parser.add_argument("--store", choices=STORES, default="sqlite")
    parser.add_argument("--size", type=int)
    parser.add_argument("--burst", action="store_true")
    parser.add_argument("--faults", nargs="+", choices=neighbours.FAULTS, default=neighbours.FAULTS)
    options = parser.parse_args()
    if options.benchmark == "neighbours":
        compare_neighbours(options.size, options.faults, options.burst)
    else:
        with empty_store(options.store) as url:
            asyncio.run(main(globals()[options.benchmark], url, options.size))
