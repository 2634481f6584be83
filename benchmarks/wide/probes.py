"""Timing single calls, from outside a workflow or inside one."""

import statistics
import time

from onceward import Context, workflow


async def median_of(function, repeats):
    """The last answer of `function(0)`, `function(1)` and so on, and the median of their times."""
    times = []
    for index in range(repeats):
        start = time.perf_counter()
        answer = await function(index)
        times.append(time.perf_counter() - start)
    return answer, statistics.median(times)


async def performed(engine, body):
    """What `body()` gives as the body of a new run, which must complete."""
    answers = []

    @workflow
    async def probe(ctx: Context) -> None:
        answers.append(await body())

    run = await engine.run(probe())
    assert run.status == "completed", run.error
    return answers[0]


async def within(engine, function, repeats=1):
    """`median_of`, in a run."""
    return await performed(engine, lambda: median_of(function, repeats))


async def side_by_side(engine, function, n):
    """The answers of `function` in `n` branches of a run, and the time for them all."""
    return await within(engine, lambda _: Context().map(function, range(n)))
