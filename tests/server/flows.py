"""Workflows for the server's tests. Effects are counted in `PAID`, outside the store."""

import asyncio

from onceward import Agent, Context, step, tool, workflow
from onceward.testing import call, prompt_of, results_of

PAID = []
HOLD = {}


@tool(approval=True)
async def pay(to: str, cents: int) -> str:
    """Send money."""
    PAID.append((to, cents))
    return f"sent {cents}"


@workflow
async def payout(ctx: Context, to: str) -> str:
    """Pay someone what they are owed."""
    with ctx.phase("Settle"):
        return (await ctx.agent(to, tools=[pay], label="teller")).output


def teller(request):
    results = results_of(request)
    return f"Done: {results[0]}" if results else call("pay", to=prompt_of(request), cents=900)


@step(effect="read")
async def double(n: int) -> int:
    return 2 * n


@workflow
async def doubles(ctx: Context, n: int = 3) -> list[int]:
    return await ctx.map(double, range(min(n, 20)))


@workflow
async def quiz(ctx: Context, rounds: int = 1) -> int:
    total = 0
    for _ in range(rounds):
        total += await double(await ctx.ask("How many?", answer=int))
    return total


@step(effect="read")
async def hold(name: str) -> str:
    await HOLD.setdefault(name, asyncio.Event()).wait()
    return name


@workflow
async def held(ctx: Context, name: str) -> str:
    return await hold(name)


@workflow
async def unlisted(ctx: Context, n: int = 0) -> int:
    return n


cashier = Agent("cashier", tools=[pay])


@workflow
async def hire(ctx: Context, name: str) -> str:
    return (await ctx.spawn(cashier, "Bo", name=name)).id


OFFERED = [payout, doubles, quiz, held, hire]
