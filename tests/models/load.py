"""Measures the adapters against a loopback provider in another process.

python -m tests.models.load [CONCURRENT] [TURNS]
"""

import asyncio
import multiprocessing
import os
import sys
import time

import psutil

from onceward.clock import Clock
from onceward.models.catalog import Catalog
from onceward.models.config import Config, Endpoint
from onceward.models.protocol import Message, Request, ToolCall, ToolResult
from onceward.testing.scripted import ScriptedModel, prompt_of
from tests.support.provider import Provider
from tests.support.requests import ADD, ask, user

SAMPLES = 30


def serve(pipe):
    def latency(request):
        return 3 if prompt_of(request).isdecimal() else 0

    with Provider(prompt_of, latency=latency, record=False) as provider:
        pipe.send(provider.env)
        while pipe.recv():
            pipe.send(provider.peak)
            provider.peak = 0


async def turn_cost(model, turns, samples=SAMPLES):
    """Microseconds of CPU for a request whose history has this many tool turns of 1 KB."""
    messages = [user("Go")]
    for turn in range(turns):
        made = ToolCall(f"call_{turn}", "add", "{}")
        messages += [Message("assistant", (made,)), user(ToolResult(made.id, "x" * 1000))]
    request = Request(messages, tools=[ADD])
    await model.complete(request)
    start = time.process_time()
    for _ in range(samples):
        await model.complete(request)
    return (time.process_time() - start) / samples * 1e6


async def main(pipe, concurrent=1000, turns=1000):
    for protocol in ("openai-chat", "openai", "anthropic"):
        config = Config(attempts=1, endpoints={protocol: Endpoint(concurrency=concurrent)})
        catalog = Catalog(config, Clock())
        model = catalog.resolve(f"{protocol}:loopback")
        early, late = await turn_cost(model, 10), await turn_cost(model, turns)
        start = time.process_time()
        asking = asyncio.gather(*(model.complete(ask(str(n))) for n in range(concurrent)))
        memory = 0
        while not asking.done():
            memory = max(memory, psutil.Process().memory_info().rss)
            await asyncio.sleep(0.2)
        assert [reply.text for reply in await asking] == list(map(str, range(concurrent)))
        each = (time.process_time() - start) / concurrent * 1e6
        await catalog.aclose()
        pipe.send(True)
        print(
            f"{protocol}: CPU {early:.0f} us at turn 10, {late:.0f} us at turn {turns}; "
            f"{pipe.recv()} at once, {each:.0f} us each, {memory / 1e6:.0f} MB"
        )
    scripted = ScriptedModel(lambda _: "Hi")
    bare = await turn_cost(scripted, 10, 20_000)
    scripted.requests.clear()
    bound = await turn_cost(Catalog(Config(), Clock()).resolve(scripted), 10, 20_000)
    print(f"scripted: {bare:.1f} us bare, {bound:.1f} us bound")


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=[theirs], daemon=True).start()
    os.environ.update(ours.recv())
    asyncio.run(main(ours, *map(int, sys.argv[1:])))
