"""How replay's time and memory grow with a line's length.

    python -m benchmarks.replay_scale [--calls 2000 200000] [--resumes 100]

Each measurement has a process of its own, on SQLite. Times are CPU time, and memory is the
process's peak.
"""

import argparse
import asyncio
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from onceward import Context, Engine, step, workflow

SHAPES = ("sequential", "gathered", "map")
executed = 0


@step(effect="idempotent")
async def work(item: int) -> str:
    global executed
    executed += 1
    return f"{item:>100}"


@workflow
async def calls(ctx: Context, shape: str, count: int, last: int = 0) -> int:
    """`count` calls and then one more, which `last` edits. A map makes two for each item."""

    async def twice(item: int) -> None:
        await work(item)
        await work(-item)

    if shape == "sequential":
        for item in range(count):
            await work(item)
    elif shape == "gathered":
        await asyncio.gather(*map(work, range(count)))
    elif shape == "map":
        await ctx.map(twice, range(count // 2))
    return len(await work(count + last))


async def act(url: str, action: str, shape: str, count: int) -> float:
    """Seconds for one action, which is checked to execute only what it should."""
    async with Engine(url) as engine:
        source = next(iter(await engine.runs(limit=1)), None)
        before, started = executed, time.process_time()
        if source is None:
            assert (await engine.run(calls(shape, count))).status == "completed"
        elif action == "dry run":
            assert len((await engine.resume(source, dry_run=True)).reused) == count + 1
        else:
            args = {"last": 1} if action == "edited resume" else None
            assert (await engine.resume(source, args=args)).status == "completed"
        seconds = time.process_time() - started
    assert executed - before == {"run": count + 1, "edited resume": 1}.get(action, 0)
    return seconds


async def line(url: str, count: int, resumes: int) -> list[float]:
    """Seconds for each resume of one line."""
    await act(url, "run", "sequential", count)
    return [await act(url, "resume", "sequential", count) for _ in range(resumes)]


def measured(function, *args):
    result = asyncio.run(function(*args))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return result, peak / (2**20 if sys.platform == "darwin" else 2**10)


def apart(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measured, function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--calls", type=int, nargs="+", default=[2000, 200_000])
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=SHAPES)
    parser.add_argument("--resumes", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(f"{'shape':<11}{'calls':>8}  {'action':<14}{'us a call':>10}{'peak MB':>9}")
        for shape in options.shapes:
            for count in options.calls:
                url = f"sqlite:///{Path(folder, f'{shape}{count}.db')}"
                for action in ("run", "dry run", "resume", "edited resume"):
                    seconds, peak = apart(act, url, action, shape, count)
                    each = seconds / count * 1e6
                    print(
                        f"{shape:<11}{count:>8}  {action:<14}{each:>10.1f}{peak:>9.0f}", flush=True
                    )
        if options.resumes:
            path, count = Path(folder, "line.db"), options.calls[0]
            times, peak = apart(line, f"sqlite:///{path}", count, options.resumes)
            first, last = (min(part) / count * 1e6 for part in (times[:5], times[-5:]))
            print(
                f"A line of {options.resumes} resumes of {count} calls: {first:.1f} us a call at "
                f"first and {last:.1f} at last, {peak:.0f} MB, "
                f"{path.stat().st_size / 2**20:.1f} MB stored"
            )


if __name__ == "__main__":
    main()
