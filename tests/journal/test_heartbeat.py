"""How many leases an engine reads back while it holds many."""

import asyncio

from onceward import Engine, workflow
from onceward.agents.sessions.queueing import RIVALS
from onceward.journal import leases
from onceward.journal.leases import Heartbeat
from onceward.stores.memory import MemoryStore
from onceward.stores.protocol import Acquire, Batch, Wake
from onceward.testing import ScriptedModel
from tests.support.world import until


class Counting(MemoryStore):
    """Notes how many leases each read asks for."""

    def __init__(self):
        super().__init__()
        self.reads = []

    async def leases(self, lines):
        self.reads.append(len(lines))
        return await super().leases(lines)


@workflow
async def turn(ctx) -> str:
    return (await ctx.agent("Next.", session="chat")).output


async def test_a_session_passes_among_callers_that_wait_without_a_read_of_every_lease(monkeypatch):
    async def reply(request):
        await go.wait()
        return str(len(request.messages))

    async def all_wait():
        return len((await engine.sessions.get("chat")).waiting) == 30

    monkeypatch.setattr(leases, "POLL_SECONDS", 3600)
    go, store, model = asyncio.Event(), Counting(), ScriptedModel(reply)
    store.listen = lambda _: lambda: None
    async with Engine(store, model=model, lease=36_000) as engine:
        tasks = [asyncio.create_task(engine.run(turn()))]
        await until(lambda: model.requests)
        # Only the waiter that came first polls. In this order, its turn is the last.
        runs = [await engine.start(turn()) for _ in range(30)]
        for run in reversed(runs):
            tasks.append(asyncio.create_task(engine.recover(run)))
        await until(all_wait)
        store.reads.clear()
        go.set()
        await until(lambda: all(task.done() for task in tasks))
    assert sorted(int(task.result().output) for task in tasks) == list(range(1, 62, 2))
    assert max(store.reads) <= RIVALS


async def test_a_hint_within_the_pause_for_many_leases_starts_no_sweep(monkeypatch):
    monkeypatch.setattr(leases, "POLL_SECONDS", 3600)
    monkeypatch.setattr(leases, "PAUSE_PER_LINE", 10)
    await (store := Counting()).open()
    lines, signals, heartbeat = list(map(str, range(50))), {}, Heartbeat(store, 36_000)
    await store.commit(Batch("s", [Acquire(line, "", 0, "me", "", 36_000) for line in lines]))
    for lease in await store.held("me"):
        heartbeat.hold(lease, lambda seen: signals.update({seen.line: seen.signals}))
    await asyncio.sleep(0)
    await store.commit(Batch("s", [Wake("0")]))
    await until(lambda: len(signals) == 50)
    for line in lines[1:]:
        await store.commit(batch := Batch("s", [Wake(line), Wake("elsewhere")]))
        heartbeat.committed(batch)
        await until(lambda line=line: signals[line])
    await heartbeat.close()
    assert store.reads == [50, *[1] * 49]
