"""Four processes write to named agents while their workers are killed.

    python -m tests.agents.mail_proof [MESSAGES [AGENTS [STORE]]]

Delivery is judged at the provider, by what each agent's model was shown.
"""

import asyncio
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from onceward import Agent, Engine, tool, workflow
from onceward.models.protocol import Text
from onceward.testing import call, results_of
from tests.support.provider import Provider

SENDERS = 4
ROOT = Path(__file__).parents[2]


@tool(effect="read")
async def pause() -> str:
    await asyncio.sleep(0.01)
    return "ok"


reader = Agent("reader", tools=[pause], max_turns=10_000)


@workflow
async def hire(ctx, agents: int):
    async def one(n):
        await (await ctx.spawn(reader, f"agent-{n}", name=f"agent-{n}")).result()

    await ctx.map(one, range(agents))


async def play(role, store, *numbers):
    async with Engine(store) as engine:
        if role == "work":
            return await engine.work()
        if role == "hire":
            return await engine.run(hire(int(numbers[0])))
        sender, messages, agents = map(int, numbers)
        for n in range(sender, messages, SENDERS):
            await engine.agents.send(f"agent-{n // SENDERS % agents}", f"{sender}:{n}")
            await asyncio.sleep(0.05)


def prove(messages, agents, store, kill_every=1.5):
    """Returns what was counted. Any broken promise is an `AssertionError`."""
    shown, forks, random_ = defaultdict(list), [], random.Random(1)

    def reply(request):
        user = [m for m in request.messages if m.role == "user"]
        parts = [p.text for m in user for p in m.parts if isinstance(p, Text)]
        name, *texts = re.findall(r"agent-\d+|\d+:\d+", " ".join(parts))
        # Two copies of an agent would be shown histories of which neither continues the other.
        if texts[: len(shown[name])] != shown[name][: len(texts)]:
            forks.append(name)
        shown[name] = max(shown[name], texts, key=len)
        return "read" if results_of(request) or random_.random() < 0.5 else call("pause")

    with Provider(reply, latency=(0, 0.05), record=False) as provider:
        started = []

        def start(*words):
            command = [sys.executable, "-m", "tests.agents.mail_proof", *map(str, words)]
            started.append(subprocess.Popen(command, cwd=ROOT, env=os.environ | provider.env))
            return started[-1]

        try:
            assert start("hire", store, agents).wait() == 0
            workers = [start("work", store) for _ in range(2)]
            senders = [start("send", store, n, messages, agents) for n in range(SENDERS)]
            kills, served, deadline = 0, provider.count, time.monotonic() + 120 + messages / 5
            kill_at = time.monotonic() + kill_every
            while sum(map(len, shown.values())) < messages:
                assert time.monotonic() < deadline, "some messages never arrived"
                assert not any(sender.poll() for sender in senders), "a sender failed"
                if provider.active and provider.count > served and time.monotonic() > kill_at:
                    workers.pop(0).kill()
                    workers.append(start("work", store))
                    kills, served = kills + 1, provider.count
                    kill_at = time.monotonic() + kill_every
                time.sleep(0.01)
            assert [sender.wait() for sender in senders] == [0] * SENDERS
            time.sleep(0.5)
        finally:
            for process in started:
                process.kill()
                process.wait()
    assert not forks and not provider.rejected
    for agent in range(agents):
        own = [n for n in range(messages) if n // SENDERS % agents == agent]
        for sender in range(SENDERS):
            heard = [text for text in shown[f"agent-{agent}"] if text.startswith(f"{sender}:")]
            assert heard == [f"{sender}:{n}" for n in own if n % SENDERS == sender]
    return {"delivered": sum(map(len, shown.values())), "kills": kills, "requests": provider.count}


if __name__ == "__main__":
    words = sys.argv[1:]
    if words and words[0] in ("hire", "work", "send"):
        asyncio.run(play(*words))
    else:
        with tempfile.TemporaryDirectory() as folder:
            defaults = ["1000", "20", f"sqlite:///{folder}/store.db"]
            messages, agents, store = words + defaults[len(words) :]
            print(prove(int(messages), int(agents), store))
