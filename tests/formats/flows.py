"""The program that the stored fixtures ran. Editing what it does would invalidate them."""

import asyncio
from datetime import UTC, datetime

from pydantic import BaseModel

from onceward import Agent, Context, step, tool, workflow
from onceward.testing import ScriptedModel, call, prompt_of, results_of

effects = []
archivist = Agent("archivist", instructions="Remember everything.")


class Finding(BaseModel):
    """What was found."""

    item: str
    score: float = 0.5


@step(effect="read")
def survey(tags: set[str], since: datetime, best: Finding, ratio: float, raw: bytes) -> list[str]:
    effects.append("survey")
    return sorted(tags)


@tool(effect="read")
def look(item: str, depth: int = 1) -> str:
    """Look at an item.

    Args:
        item: Its name.
    """
    effects.append("look")
    return f"{item} \ud83d é"


@step(approval=True)
def publish(findings: list[Finding]) -> int:
    effects.append("publish")
    return len(findings)


@workflow
async def inspection(ctx: Context, name: str) -> int:
    async def one(item: str) -> Finding:
        return (await ctx.agent(item, tools=[look], output=Finding, label=item)).output

    since = datetime(2027, 1, 1, tzinfo=UTC)
    items = await survey({"b", "a"}, since, Finding(item="x"), 1e21, b"\xff")
    findings = await ctx.map(one, items)
    await asyncio.sleep(0.001)
    await ctx.uuid(name)
    return await publish(findings)


@workflow
async def hire(ctx: Context) -> str:
    handle = await ctx.spawn(archivist, "The code is 7.", name="Ada")
    return (await handle.result()).output


def model():
    def reply(request):
        if not request.tools:
            return f"{len(request.messages)} messages"
        if results_of(request):
            return {"item": request.messages[0].parts[0].text}
        return call("look", item=prompt_of(request))

    return ScriptedModel(reply)
