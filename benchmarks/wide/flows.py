"""The workflows that the cases run, in their own process or through the command line."""

import asyncio
from collections import Counter

from pydantic import BaseModel

from onceward import Agent, Context, step, tool, workflow

texts = ["x" * 100]
executed = Counter()


def _text(index):
    executed["steps"] += 1
    return texts[index % len(texts)]


class Finding(BaseModel):
    line: int
    text: str


class Review(BaseModel):
    path: str
    findings: list[Finding]


@step(effect="idempotent")
async def plain(index: int) -> str:
    return _text(index)


@step
async def once(index: int) -> str:
    return _text(index)


@step(effect="idempotent")
def blocking(index: int) -> str:
    return _text(index)


@step(effect="idempotent")
async def typed(index: int) -> Review:
    text = _text(index)[:100]
    return Review(path=str(index), findings=[Finding(line=n, text=text) for n in range(10)])


@step(effect="read")
async def read(index: int) -> str:
    return _text(index)


def make_tool(number):
    async def lookup(index: int, section: str = "", exact: bool = False) -> str:
        """Return a document."""
        return _text(index)

    return tool(effect="read", name=f"lookup{number}")(lookup)


STEPS = {item.name: item for item in (plain, once, blocking, typed)}
TOOLS = [make_tool(number) for number in range(50)]


@workflow
async def sequence(ctx: Context, n: int, kind: str = "plain") -> int:
    for index in range(n):
        await STEPS[kind](index)
    return n


@workflow
async def mapped(ctx: Context, n: int) -> int:
    return len(await ctx.map(plain, range(n)))


@workflow
async def nested(ctx: Context, n: int) -> int:
    await plain(n)
    return 1 if n == 1 else 1 + await ctx.workflow(nested(n - 1))


@workflow
async def talk(ctx: Context, n: int, turns: int, tools: int = 1, stream: bool = True) -> int:
    """Agents in sequence. The model reads the number of tool turns from the prompt."""
    options = {"tools": TOOLS[:tools], "settings": {"stream": stream}, "max_turns": turns + 1}
    for index in range(n):
        await ctx.agent(f"{turns} turns on {index}", **options)
    return n


@workflow
async def audit(ctx: Context, n: int, last: str = "Summarise") -> int:
    """Concurrent agents, each with a file of its own, and then a summary."""

    async def review(index: int) -> str:
        return (await ctx.agent(f"Review {index}: {await read(index)}", label=f"f{index}")).output

    reviews = await ctx.map(review, range(n))
    await ctx.agent(f"{last} {len(reviews)} reviews")
    return n


@step(approval=True)
async def publish(index: int) -> str:
    return _text(index)


@workflow
async def gated(ctx: Context, n: int) -> int:
    return len(await asyncio.gather(*map(publish, range(n)), ctx.ask("Go on?")))


@workflow
async def charge(ctx: Context, n: int) -> str:
    return await once(n)


HELPER = Agent("helper")


@workflow
async def hire(ctx: Context, name: str) -> str:
    return (await (await ctx.spawn(HELPER, "Stand by", name=name)).result()).output
