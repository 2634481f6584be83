"""The workflows of the proofs, and what the processes that execute them do."""

import asyncio
import logging
import os
import random
import signal
import time
from pathlib import Path

from onceward import Context, Engine, OncewardError, step, workflow
from onceward.testing import ScriptedModel, prompt_of

IN_FLIGHT = 2


def note(log, text):
    """One unbuffered append to a file outside the store, which a kill cannot take back."""
    with open(log, "ab", buffering=0) as file:
        file.write(f"{text}\n".encode())


@step
async def charge(log: str, name: str, seconds: float) -> str:
    await asyncio.sleep(random.random() * seconds)
    note(log, name)
    await asyncio.sleep(random.random() * seconds)
    return name


@step(approval=True)
async def pay(log: str, name: str, once_exists: str) -> str:
    note(log, name)
    while not Path(once_exists).exists():
        await asyncio.sleep(0.005)
    return name


@step
def dawdle(log: str, seconds: float) -> str:
    note(log, "dawdled")
    time.sleep(seconds)
    return "dawdled"


@step(effect="read")
async def explode(log: str) -> None:
    note(log, "exploded")
    await asyncio.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


@step(effect="read")
async def linger() -> None:
    await asyncio.sleep(0.7)


@workflow
async def billing(ctx: Context, log: str, names: list[str]) -> list[str]:
    async def bill(name: str) -> str:
        reply = await ctx.agent(f"{log}.requests\n{name}")
        return await charge(log, reply.output, 0.002)

    return await ctx.map(bill, names, limit=IN_FLIGHT)


@workflow
async def relay(ctx: Context, log: str, names: list[str], seconds: float) -> list[str]:
    return [await charge(log, name, seconds) for name in names]


@workflow
async def payment(ctx: Context, log: str, name: str, once_exists: str) -> str:
    return await pay(log, name, once_exists)


@workflow
async def slow(ctx: Context, log: str, seconds: float) -> str:
    return await dawdle(log, seconds)


@workflow
async def poison(ctx: Context, log: str) -> None:
    await explode(log)


@workflow
async def bystander(ctx: Context) -> None:
    await linger()


async def _echo(request):
    log, name = prompt_of(request).split("\n")
    note(log, name)
    await asyncio.sleep(random.random() / 200)
    return name


def engine_on(url, **options):
    return Engine(url, model=ScriptedModel(_echo), **options)


def act(pipe, url, options, method, arguments, keywords):
    """Open an engine, say so, call one method on the word, and send back how it came out."""

    async def main():
        async with engine_on(url, **options) as engine:
            pipe.send("ready")
            pipe.recv()
            try:
                outcome = await getattr(engine, method)(*arguments, **keywords)
            except OncewardError as error:
                outcome = OncewardError(error.code, error.message)
            pipe.send(outcome)

    logging.getLogger("onceward").setLevel(logging.ERROR)
    random.seed()
    asyncio.run(main())
