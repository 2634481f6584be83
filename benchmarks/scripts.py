"""Time a fan-out of agents as a sandboxed script and as a native workflow.

    python -m benchmarks.scripts [AGENTS] [ROUNDS]

With a model that answers at once and in process, nothing hides the sandbox's cost. With one behind
HTTP on the loopback interface, each request costs the host what a hosted model's would.
"""

import asyncio
import os
import statistics
import sys
import tempfile
import time

import psutil

from onceward import Allow, Engine, Script, workflow
from onceward.testing import ScriptedModel, prompt_of
from onceward.workflows.scripts import Limits
from tests.support.provider import Provider

SOURCE = """
async def one(item):
    return (await ctx.agent(f"review {item}")).output

await ctx.map(one, args["items"])
"""


@workflow
async def native(ctx, items):
    async def one(item):
        return (await ctx.agent(f"review {item}")).output

    return await ctx.map(one, items)


async def compare(title, model, requests, agents, rounds):
    items = list(range(agents))
    script = Script(SOURCE, Allow(limits=Limits(agents=agents)))
    times = {native: [], script: []}
    with tempfile.TemporaryDirectory() as folder:
        async with Engine(f"sqlite:///{folder}/store.db", model=model) as engine:
            for _ in range(rounds):
                for program, seconds in times.items():
                    before, started = requests(), time.perf_counter()
                    run = await engine.run(program(items=items))
                    seconds.append(time.perf_counter() - started)
                    assert run.output == [f"review {item}" for item in items], run.error
                    assert requests() - before == agents
    plain, boxed = map(statistics.median, times.values())
    print(f"{title}: native {plain:.3f} s, script {boxed:.3f} s, ratio {boxed / plain:.2f}")


async def main(agents=1000, rounds=5):
    print(f"{agents} agents on SQLite, median of {rounds}, load {psutil.getloadavg()[0]:.1f}")
    model = ScriptedModel(prompt_of)
    await compare("in process", model, lambda: len(model.requests), agents, rounds)
    with Provider(prompt_of) as provider:
        os.environ.update(provider.env)
        await compare("over HTTP", "openai-chat:test", lambda: provider.count, agents, rounds)


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
