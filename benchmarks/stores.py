"""What a commit costs on each SQL store: python -m benchmarks.stores [NAME ...]"""

import asyncio
import itertools
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager

from benchmarks.texts import make_texts
from onceward.jsontext import dumps
from onceward.stores import store_from
from onceward.stores.protocol import Acquire, Append, Batch, Entry, Put, Release, Row
from onceward.values.keys import new_id
from tests.support.databases import MariaDB, PgBouncer, Postgres

STORES = ("sqlite", "postgres", "pgbouncer", "mariadb")
RUNS, RESULTS = 200, 10


@contextmanager
def empty_store(name):
    """The URL of a new store, with its server's default durability."""
    with ExitStack() as stack:
        if name == "sqlite":
            yield f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/store.db"
            return
        server = stack.enter_context(MariaDB() if name == "mariadb" else Postgres())
        if name == "pgbouncer":
            server = stack.enter_context(PgBouncer(server))
        yield stack.enter_context(server.database())


async def median_seconds(action, times):
    found = []
    for _ in range(times):
        started = time.perf_counter()
        await action()
        found.append(time.perf_counter() - started)
    return statistics.median(found)


async def measure(name, url):
    store, row = store_from(url), dumps("x" * 300)
    results = itertools.cycle([dumps({"key": new_id(), "value": x}) for x in make_texts(2000)])

    async def start():
        line = new_id()
        run = Put(Row("run", line, row, 0, line, "running", at=time.time()))
        await store.commit(Batch("default", [Acquire(line, "flow", 0, "me", line, 600), run]))
        return line

    def record(line, seq):
        entry = Entry(seq, line, "result", next(results))
        return store.commit(Batch("default", [Append(line, [entry])], (line, 1), "me"))

    async def whole_run():
        line = await start()
        for seq in range(1, RESULTS + 1):
            await record(line, seq)
        ended = Put(Row("run", line, row, 1, line, "completed", at=time.time()))
        await store.commit(Batch("default", [ended, Release()], (line, 1), "me"))

    await store.open()
    try:
        line, positions = await start(), itertools.count(1)
        lone = await median_seconds(lambda: record(line, next(positions)), 500)
        many = await median_seconds(lambda: asyncio.gather(*(whole_run() for _ in range(RUNS))), 5)
    finally:
        await store.close()
    each = many / RUNS / (RESULTS + 2)
    print(f"{name}: lone commit {lone * 1e6:.0f} µs, per batch of {RUNS} runs {each * 1e6:.0f} µs")


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(STORES):
        sys.exit(f"The stores are {', '.join(STORES)}.")
    for name in sys.argv[1:] or STORES:
        with empty_store(name) as url:
            asyncio.run(measure(name, url))
