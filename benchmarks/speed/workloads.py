"""Each workload, written once over `Subject`. One process takes one measurement:

python -m benchmarks.speed.workloads SUBJECT VARIANT WORKLOAD SIZE URL

Imports here stay light, because `cold` times the whole process.
"""

import asyncio
import importlib
import json
import os
import sys
from time import monotonic

from benchmarks.speed.subject import STEPS_PER_RUN, probe

AGENT_REPEATS = 7


async def seconds(work, steps):
    """How long `work` takes. It must execute exactly `steps` step bodies."""
    probe.executed, start = 0, monotonic()
    await work
    elapsed = monotonic() - start
    assert probe.executed == steps, f"{probe.executed} steps ran, not {steps}"
    return elapsed


def median(values):
    import statistics

    return statistics.median(values)


async def seq(subject, n):
    return await seconds(subject.sequence(n), n) / n * 1e6


async def fanout(subject, n):
    return n / await seconds(subject.fan_out(n), n)


async def many(subject, n):
    return n * STEPS_PER_RUN / await seconds(subject.many(n), n * STEPS_PER_RUN)


async def resume(subject, n):
    probe.fail = True
    run = await subject.failed_sequence(n)
    probe.fail, probe.started = False, monotonic()
    await seconds(subject.resume(run), 0)
    assert probe.reached > probe.started
    return (probe.reached - probe.started) / n * 1e6


async def agent(subject, n):
    return median([await seconds(subject.converse(n), n) for _ in range(AGENT_REPEATS)]) / n * 1e6


async def conversation(subject, n):
    before = await stored_bytes(subject.url)
    await seconds(subject.converse(n), n)
    return (await stored_bytes(subject.url) - before) / 1e3


async def approval(subject, n):
    delays = []
    for index in range(n):
        run = await subject.park(index)
        start = monotonic()
        await seconds(subject.decide(run), 0)
        assert probe.reached > start
        delays.append(probe.reached - start)
    return median(delays) * 1e3


async def cold(subject, n):
    """The moment at which a run of one step is done. The caller knows when the process began."""
    await seconds(subject.sequence(1), 1)
    return monotonic()


async def stored_bytes(url):
    """Tables and indexes, without the write-ahead log."""
    if url.startswith("postgres"):
        import asyncpg

        db = await asyncpg.connect(url)
        size = await db.fetchval(
            "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
        )
        await db.close()
        return int(size)
    import sqlite3
    from contextlib import closing

    with closing(sqlite3.connect(url.removeprefix("sqlite:///"), timeout=30)) as db:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return db.execute(query).fetchone()[0]


async def main(name, variant, workload, size, url):
    n, agentic = int(size), workload in ("agent", "conversation")
    if workload == "cold":
        probe.texts = [os.urandom(512).hex()]
    else:
        from benchmarks.texts import make_texts

        probe.texts = make_texts(n + STEPS_PER_RUN)
    subject = importlib.import_module(f"benchmarks.speed.on_{name}").Runner(url, variant)
    await subject.open(agentic)
    if workload != "cold":
        await (subject.converse(2) if agentic else subject.sequence(3))
    print(json.dumps(await globals()[workload](subject, n)), flush=True)
    subject.stop()
    os._exit(0)  # Shutting down is in no figure, and takes DBOS a second.


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
