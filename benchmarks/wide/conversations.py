"""Mail, names and compaction, with a model that answers at once."""

import asyncio
import re
import time
from collections import Counter

from benchmarks.texts import make_texts
from benchmarks.wide import flows
from benchmarks.wide.library import Timing, scripted, timed
from benchmarks.wide.probes import median_of
from onceward import Engine
from onceward.testing.scripted import call, prompt_of

COMPACT_AT = 8000


async def hired(engine, count):
    names = [f"helper{index}" for index in range(count)]
    await asyncio.gather(*(engine.run(flows.hire(name)) for name in names))
    await engine.agents.settle()
    return names


async def mail(url, n, title, many):
    """The messages are stored while no worker runs, and then one delivers them."""
    heard = Counter()

    def listen(request):
        heard.update(re.findall(r"Note \d+", prompt_of(request)))
        return "Done."

    async with Engine(url, model=scripted(listen)) as engine:
        names, start = await hired(engine, n if many else 1), time.perf_counter()
        for index in range(n):
            await engine.agents.send(names[index % len(names)], f"Note {index}")
        sent = time.perf_counter()
        assert not heard
        await engine.work(until_idle=True)
        delivered = time.perf_counter()
    assert heard == Counter(f"Note {index}" for index in range(n))
    yield Timing(f"Sending {title}", sent - start, n, "message")
    yield Timing(f"Delivering {title}", delivered - sent, n, "message")


async def names(url, n, title):
    from tests.agents.costs import roster

    *_, costs = (await roster(url, max(n, 100))).values()
    yield Timing(f"Resolving {title}", costs["resolve"] / 1e6, 1, "name")
    yield Timing(f"Recording {title}", costs["record"] / 1e6, 1, "name")


async def compaction(url, n, title, at_once):
    """A session of `n` turns of 1 KB, compacted as it goes or all at once by its next task."""
    flows.texts[:], asked = make_texts(200), Counter()

    def reply(request):
        asked["turns" if request.tools else "summaries"] += 1
        goes_on = request.tools and asked["turns"] <= n
        return call("lookup0", index=asked["turns"]) if goes_on else "Done."

    async with Engine(url, model=scripted(reply)) as engine:
        options = {"tools": flows.TOOLS[:1], "max_turns": n + 1, "session": "long"}
        if at_once:
            await timed(engine.task("Read on", **options), n, n + 1)
        task = engine.task("Read on", compact_at=COMPACT_AT, **options)
        run, seconds = await median_of(lambda _: task, 1)
        assert (run.output, asked["turns"]) == ("Done.", n + 1 + at_once), run.error
        assert asked["summaries"] >= n // 50
    yield Timing(title, seconds, n, "turn")
