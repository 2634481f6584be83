"""Work that lives long. One process takes one case at one size:

    python -m benchmarks.growth.cases NAME SIZE URL

The model answers at once, and a conversation is never compacted. Each case checks its outcome.
"""

import asyncio
import json
import sys
import time
from collections.abc import Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

from benchmarks.texts import make_texts
from benchmarks.wide import flows
from benchmarks.wide.library import scripted
from onceward import Budget, Context, Engine, step, workflow
from onceward.testing.scripted import call, results_of

TEXTS = make_texts(200, 200)
reached = asyncio.Queue()


def reply(request):
    """One tool call for each prompt if there are tools. The answer counts the messages."""
    if request.tools and not results_of(request):
        return call("lookup0", index=len(request.messages))
    return f"{len(request.messages)} {TEXTS[len(request.messages) % 200]}"


def prompt(index):
    return f"{index} {TEXTS[index % 200]}"


def messages_seen(answer):
    return int(answer.partition(" ")[0])


@step(approval=True)
async def publish(index: int) -> int:
    reached.put_nowait(index)
    return index


@workflow
async def rounds(ctx: Context, n: int) -> int:
    return len([await publish(index) for index in range(n)])


@workflow
async def reviews(ctx: Context, n: int) -> int:
    return len(await ctx.map(publish, range(n), limit=n))


@workflow
async def chat(ctx: Context, first: int, count: int, tools: int) -> str:
    for index in range(first, first + count):
        answer = await ctx.agent(prompt(index), session="chat", tools=flows.TOOLS[:tools])
    return answer.output


@workflow
async def correspond(ctx: Context, n: int) -> str:
    for index in range(n):
        answer = await (await ctx.send("helper", prompt(index))).result()
    return answer.output


@workflow
async def staff(ctx: Context, n: int, at_once: bool) -> int:
    async def hire(index: int) -> None:
        await (await ctx.spawn(flows.HELPER, prompt(index))).result()

    if at_once:
        await ctx.map(hire, range(n))
    else:
        for index in range(n):
            await hire(index)
    return (await ctx.budget()).spent.requests


@asynccontextmanager
async def working(engine):
    stop = asyncio.Event()
    worker = asyncio.create_task(engine.work(stop=stop))
    try:
        yield
    finally:
        stop.set()
        await worker


async def decide_here(engine, n, flow):
    """Each decision is one call, which also takes the run to its next park."""
    run = await engine.run(flow(n))
    for _ in range(n):
        run = await engine.recover(run, approve=[run.gates[0].id])
    assert run.output == n, run


async def decide_for_worker(engine, n, flow):
    """Each decision is stored, and the next comes once a worker has acted on it."""
    run = await engine.run(flow(n))
    gates = run.gates[::-1]
    async with working(engine):
        for _ in range(n):
            gates = gates or (await engine.wait(run)).gates
            await engine.approve(gates.pop())
            await reached.get()
        assert (await engine.wait(run)).output == n


async def turns(engine, n, tools, apart):
    for first, count in [(index, 1) for index in range(n)] if apart else [(0, n)]:
        run = await engine.run(chat(first, count, tools))
    assert messages_seen(run.output) == (2 + 2 * tools) * n - 1, run


async def backlog(engine, n):
    runs = [await engine.start(chat(index, 1, 0)) for index in range(n)]
    await engine.work(until_idle=True)
    for index in (0, n // 2, n - 1):
        assert messages_seen((await engine.get(runs[index])).output) == 2 * index + 1


async def callers(engine, n):
    runs = await asyncio.gather(*(engine.run(chat(index, 1, 0)) for index in range(n)))
    assert sorted(messages_seen(run.output) for run in runs) == list(range(1, 2 * n, 2))


async def messages(engine, n, from_a_run):
    await engine.run(flows.hire("helper"))
    if from_a_run:
        answered = await engine.run(correspond(n))
    else:
        for index in range(n):
            answered = await engine.agents.send("helper", prompt(index), wait=True)
    assert messages_seen(answered.output) == 2 * n + 1, answered


async def spawns(engine, n, at_once):
    run = await engine.run(staff(n, at_once), budget=Budget(tokens=10**9))
    assert run.output == n, run


class Case(NamedTuple):
    title: str
    work: Callable


def case(title, function, **options):
    return Case(title, partial(function, **options))


CASES = {
    "parks/here": case("Parks of one run", decide_here, flow=rounds),
    "parks/worker": case("Parks of one run, on a worker", decide_for_worker, flow=rounds),
    "decisions/here": case("Decisions of one `map`, one at a time", decide_here, flow=reviews),
    "decisions/worker": case(
        "Decisions of one `map`, on a worker", decide_for_worker, flow=reviews
    ),
    "turns/one-run": case("Turns of a session, in one run", turns, tools=0, apart=False),
    "turns/runs": case("Turns of a session, each a new run", turns, tools=0, apart=True),
    "turns/tools": case("Turns of a session, new runs with a tool", turns, tools=1, apart=True),
    "backlog/worker": case("Tasks queued on one session, for a worker", backlog),
    "backlog/callers": case("Tasks on one session, whose callers all wait", callers),
    "messages/outside": case("Messages to a named agent", messages, from_a_run=False),
    "messages/run": case("Messages to a named agent, from a run", messages, from_a_run=True),
    "spawns/in-turn": case("Spawns under a budget, one by one", spawns, at_once=False),
    "spawns/at-once": case("Spawns under a budget, in a `map`", spawns, at_once=True),
}


async def main(name, size, url):
    async with Engine(url, model=scripted(reply)) as engine:
        await CASES[name].work(engine.scoped("warm-up"), 3)  # Imports are in neither figure.
        start = time.process_time()
        await CASES[name].work(engine, int(size))
        print(json.dumps([{"processor": time.process_time() - start}]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
