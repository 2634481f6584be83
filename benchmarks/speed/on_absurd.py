"""Absurd, on PostgreSQL. Work is claimed at once, and not at a worker's next poll.

default  one client
tuned    four clients
"""

import asyncio
from functools import partial

import psycopg
from absurd_sdk import AsyncAbsurd
from absurdctl import BUNDLED_SCHEMA_SQL

from benchmarks.speed.subject import STEPS_PER_RUN, Subject, probe


async def step(index):
    return probe.work(index)


async def sequence(count, ctx):
    for index in range(count):
        await ctx.step("step", partial(step, index))
    probe.reach()


async def fan_out(count, ctx):
    await asyncio.gather(*(ctx.step(f"step{i}", partial(step, i)) for i in range(count)))


async def approval(index, ctx):
    await ctx.step("step", partial(step, index))
    decision = await ctx.await_event(f"decision{index}")
    probe.reach()
    return decision


class Runner(Subject):
    async def open(self, agentic):
        with psycopg.connect(self.url, autocommit=True) as db:
            db.execute(BUNDLED_SCHEMA_SQL.encode())
        self.clients = [AsyncAbsurd(self.url) for _ in range(4 if self.variant == "tuned" else 1)]
        for client in self.clients:
            for handler in (sequence, fan_out, approval):
                client.register_task(handler.__name__)(handler)
            await client.create_queue()
        self.app = self.clients[0]

    async def run(self, name, argument):
        await self.app.spawn(name, argument)
        await self.app.work_batch()
        return argument

    async def sequence(self, count):
        await self.run("sequence", count)

    failed_sequence = sequence

    async def fan_out(self, count):
        await self.run("fan_out", count)

    async def many(self, runs):
        async def spawn_and_claim(client, count):
            for _ in range(count):
                await client.spawn("sequence", STEPS_PER_RUN)
            worker = asyncio.create_task(client.start_worker(concurrency=count, poll_interval=1e-3))
            await asyncio.sleep(0)
            client.stop_worker()  # It leaves once the batch that it claimed is done.
            await worker

        shares = [len(range(at, runs, len(self.clients))) for at in range(len(self.clients))]
        await asyncio.gather(*map(spawn_and_claim, self.clients, filter(None, shares)))
        await self.app.work_batch(batch_size=runs)  # A contended claim can come up short.

    async def resume(self, run):
        await self.app.work_batch()

    async def park(self, index):
        return await self.run("approval", index)

    async def decide(self, index):
        await self.app.emit_event(f"decision{index}", "yes")
        await self.app.work_batch()
