"""The workflows of the cases. They bring their own model, so that a command needs no provider."""

import os
from collections import deque

from onceward import Context, step, tool, workflow
from onceward.testing.scripted import ScriptedModel, call, prompt_of, results_of

WORDING = os.environ.get("WORDING", "Review")
"""A case edits the prompts by changing this."""


def reply(request):
    return call("sign") if prompt_of(request) == "Sign" and not results_of(request) else "x" * 200


MODEL = ScriptedModel(reply)
MODEL.requests = deque(maxlen=0)


@tool(approval=True)
async def sign() -> str:
    """Sign the contract."""
    return "signed"


@step(approval=True)
async def publish(index: int) -> int:
    return index


@step(once_per=lambda index: index)
async def welcome(index: int) -> int:
    return index


@workflow
async def ticket(ctx: Context, subject: str) -> int:
    await ctx.agent(f"{WORDING} {subject}", model=MODEL)
    return await publish(0)


@workflow
async def audit(ctx: Context, n: int, last: str = "Summarise") -> int:
    await ctx.map(lambda index: ctx.agent(f"{WORDING} {index}", model=MODEL), range(n))
    await ctx.agent(last, model=MODEL)
    return n


@workflow
async def release(ctx: Context, n: int) -> int:
    return len(await ctx.map(publish, range(n)))


@workflow
async def welcomes(ctx: Context, n: int) -> int:
    return len(await ctx.map(welcome, range(n)))


@workflow
async def listen(ctx: Context, n: int) -> int:
    return len([await ctx.receive("event", type=int) for _ in range(n)])


@workflow
async def countdown(ctx: Context, n: int) -> int:
    await ctx.now()
    return await ctx.restart(countdown(n - 1)) if n else 0


@workflow
async def say(ctx: Context, text: str, on_busy: str = "queue") -> str:
    answer = await ctx.agent(text, session="chat", on_busy=on_busy, tools=[sign], model=MODEL)
    return answer.output
