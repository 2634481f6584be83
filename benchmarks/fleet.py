"""What a worker costs: python -m benchmarks.fleet {latency,scale} [--store NAME] [--size N]

`latency` is the time from calling `approve` in one process to the tool's start in another.
`scale` has a worker park `size` runs of ten entries each, and compares the store before and after.
"""

import argparse
import asyncio
import multiprocessing
import random
import statistics
import time
from contextlib import contextmanager

import psutil

from benchmarks.stores import STORES, empty_store, median_seconds
from onceward import Context, Engine, step, workflow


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


async def scale(engine, url, size):
    async def park(count):
        await asyncio.gather(*(engine.start(gated(9)) for _ in range(count)))
        while await engine.runs(status="queued", limit=1) or await engine.runs(status="running"):
            await asyncio.sleep(0.1)

    async def measure(parked):
        (run,) = await engine.runs(status="parked", limit=1)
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

    size = size or 100_000
    first = min(size, 1000)
    with worker(url) as process:
        await park(first)
        await measure(first)
        before = sum(process.cpu_times()[:2])
        for parked in range(first, size, 2000):
            await park(min(2000, size - parked))
        spent = sum(process.cpu_times()[:2]) - before
        await measure(size)
    print(f"worker CPU per run: {spent * 1000 / max(size - first, 1):.2f} ms")


async def main(benchmark, url, size):
    async with Engine(url) as engine:
        await benchmark(engine, url, size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["latency", "scale"])
    parser.add_argument("--store", choices=STORES, default="sqlite")
    parser.add_argument("--size", type=int)
    options = parser.parse_args()
    with empty_store(options.store) as url:
        asyncio.run(main(globals()[options.benchmark], url, options.size))
