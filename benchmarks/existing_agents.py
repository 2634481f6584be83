"""The processor time that `@durable` and DBOS's wrappers add to a turn of another library's agent.

    python -m benchmarks.existing_agents

It needs the `dev` extra, and `dbos` and `dbos-openai-agents` as benchmarks/requirements.txt pins
them. A turn is one request to a loopback provider, which is in another process, and one tool call.
Both engines store to SQLite. The ways of running the agent take turns in one process, in a shuffled
order. Each figure is the median of the differences from the plain agent in the same round.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from itertools import count
from random import Random
from statistics import median

from benchmarks import harness

LIBRARIES = {"pydantic_ai": "Pydantic AI", "openai_agents": "OpenAI Agents"}
EFFECTS = ("idempotent", "once")
"""A step of DBOS may run again after a crash, as an idempotent tool may."""
TURNS = 10


async def record(index: int) -> str:
    """Record a number."""
    return f"recorded {index}"


def pydantic_ai(tool, on_dbos):
    from pydantic_ai import Agent
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    extra = [DBOSDurability()] if on_dbos else []
    agent = Agent("openai:gpt-5", name="recorder", tools=[tool], capabilities=extra)

    async def run(prompt: str) -> str:
        return (await agent.run(prompt)).output

    return run


def openai_agents(tool, on_dbos):
    from agents import Agent, Runner, function_tool, set_tracing_disabled
    from dbos_openai_agents import DBOSRunner

    set_tracing_disabled(True)
    agent = Agent("recorder", model="gpt-5", tools=[function_tool(tool)])

    async def run(prompt: str) -> str:
        runner = DBOSRunner if on_dbos else Runner
        return (await runner.run(agent, prompt, max_turns=TURNS)).final_output

    return run


async def measure(library, rounds):
    """Milliseconds for each turn, by way of running and round."""
    from dbos import DBOS

    from onceward import Engine, durable

    build = globals()[library]
    DBOS(config={"name": "bench", "system_database_url": "sqlite:///dbos.db", "log_level": "ERROR"})
    on_dbos = DBOS.workflow()(build(DBOS.step()(record), True))
    DBOS.launch()
    async with Engine("sqlite:///onceward.db") as engine:

        def on_onceward(effect):
            agent = durable(name=effect)(build(durable.tool(effect=effect)(record), False))

            async def run(prompt):
                return (await engine.run(agent(prompt))).output

            return run

        ways = {"plain": build(record, False), "dbos": on_dbos}
        ways |= {effect: on_onceward(effect) for effect in EFFECTS}
        times = {way: [] for way in ways}
        # Each prompt has a length of its own, or a way would find its prices worked out already.
        chance, lengths = Random(0), count(1)
        for round in range(-2, rounds):
            for way in chance.sample(list(ways), len(ways)):
                start = time.process_time()
                assert await ways[way]("Count. " * next(lengths)) == "Done."
                times[way] += [(time.process_time() - start) * 1000 / TURNS] * (round >= 0)
    return times


def main():
    from onceward.testing import call, turn_of
    from tests.support.provider import Provider

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--child", choices=LIBRARIES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(asyncio.run(measure(options.child, options.rounds))))
        return 0

    def reply(request):
        return call("record", index=n) if (n := turn_of(request)) < TURNS - 1 else "Done."

    rows = []
    for library, name in LIBRARIES.items():
        words = "benchmarks.existing_agents", "--child", library, "--rounds", options.rounds
        with (
            Provider(reply, record=False) as provider,
            tempfile.TemporaryDirectory() as folder,
            harness.child(sys.executable, *words, folder=folder, **provider.env) as child,
        ):
            times = harness.answer_of(child, timeout=900)
        theirs, *ours = (
            median(x - plain for x, plain in zip(times[way], times["plain"], strict=True))
            for way in ("dbos", *EFFECTS)
        )
        added = [f"{x:.1f} ms ({x / theirs:.0%})" for x in ours]
        rows.append([name, f"{median(times['plain']):.1f} ms", f"{theirs:.1f} ms", *added])
    header = ["Library", "Plain turn", "DBOS adds", *(f"`@durable` adds, `{x}`" for x in EFFECTS)]
    print(harness.table(header, rows))
    return 0


if __name__ == "__main__":
    harness.run(main)
