"""Onceward with its default settings.

idempotent, once   the effect of the step and of the tool
apart              a decision is stored by one call, and its run recovered by another
"""

import asyncio

from benchmarks.speed.subject import Subject, probe
from onceward import Context, Engine, step, tool, workflow


async def lookup(index: int) -> str:
    """Return a document."""
    return probe.work(index)


def scripted_model():
    from onceward.testing.scripted import ScriptedModel, call, turn_of

    def reply(request):
        turn, turns = turn_of(request), int(request.messages[0].parts[0].text)
        return call("lookup", index=turn) if turn < turns else "done"

    return ScriptedModel(reply)


class Runner(Subject):
    async def open(self, agentic):
        effect = "once" if self.variant == "once" else "idempotent"
        work = (tool if agentic else step)(effect=effect)(lookup)

        @workflow
        async def sequence(ctx: Context, count: int) -> int:
            for index in range(count):
                await work(index)
            probe.reach()
            return count

        @workflow
        async def fan_out(ctx: Context, count: int) -> int:
            return len(await asyncio.gather(*(work(index) for index in range(count))))

        @workflow
        async def approval(ctx: Context, index: int) -> str:
            await work(index)
            decision = await ctx.ask("approve?")
            probe.reach()
            return decision

        @workflow
        async def converse(ctx: Context, turns: int) -> str:
            return (await ctx.agent(str(turns), tools=[work], max_turns=turns + 1)).output

        self.flows = {flow.name: flow for flow in (sequence, fan_out, approval, converse)}
        self.engine = await self.keep(Engine(self.url, model=scripted_model() if agentic else None))

    async def run(self, name, argument, status="completed"):
        run = await self.engine.run(self.flows[name](argument))
        assert run.status == status, run.error
        return run

    async def sequence(self, count):
        await self.run("sequence", count)

    async def fan_out(self, count):
        await self.run("fan_out", count)

    async def failed_sequence(self, count):
        return await self.run("sequence", count, "failed")

    async def resume(self, run):
        assert (await self.engine.resume(run)).status == "completed"

    async def park(self, index):
        return await self.run("approval", index, "parked")

    async def decide(self, run):
        answers = {run.gates[0].id: "yes"}
        if self.variant == "apart":
            await self.engine.answer(*answers.popitem())
        assert (await self.engine.recover(run, answer=answers)).output == "yes"

    async def converse(self, turns):
        await self.run("converse", turns)
