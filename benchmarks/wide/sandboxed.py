"""Scripts, with a model that answers at once, so that nothing hides the sandbox's cost."""

from benchmarks.wide import flows
from benchmarks.wide.library import Timing, scripted, timed
from onceward import Allow, Engine, Script
from onceward.workflows.scripts import Limits

FAN_OUT = """
async def one(item):
    return (await ctx.agent(f"Review {item}")).output

(await ctx.map(one, range(args["n"]))).count("Done.")
"""
SEQUENCE = """
len([await ctx.tool("lookup0", index=index) for index in range(args["n"])])
"""


async def script(url, n, title, agents):
    allow = Allow(tools=flows.TOOLS[:1], limits=Limits(agents=n))
    source, unit, counts = (FAN_OUT, "agent", (0, n)) if agents else (SEQUENCE, "call", (n, 0))
    async with Engine(url, model=scripted()) as engine:
        await engine.run(Script(f"{source}# A warm-up", allow)(n=1))
        run, seconds = await timed(engine.run(Script(source, allow)(n=n)), *counts)
        yield Timing(title, seconds, n, unit)
        again, seconds = await timed(engine.resume(run), 0)
        assert run.output == again.output == n
        yield Timing(f"{title}, resumed", seconds, n, unit)
