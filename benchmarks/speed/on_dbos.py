"""DBOS with async workflows and steps; its agent is Pydantic AI's.

default  as shipped
tuned    the SQLite file switched to WAL beforehand
polling  tuned, and looking for messages every millisecond
"""

import asyncio
import sqlite3
from contextlib import closing, suppress
from time import monotonic

from dbos import DBOS, SetWorkflowID

from benchmarks.speed.subject import PlannedFailure, Subject, probe

parked = set()


@DBOS.step()
async def step(index: int) -> str:
    return probe.work(index)


@DBOS.workflow()
async def sequence(count):
    probe.started = monotonic()  # Leaves the wait for the queue out of `resume`.
    for index in range(count):
        await step(index)
    probe.reach()


@DBOS.workflow()
async def fan_out(count):
    return len(await asyncio.gather(*(step(index) for index in range(count))))


@DBOS.workflow()
async def approval(index):
    await step(index)
    parked.add(index)
    decision = await DBOS.recv_async("decision", timeout_seconds=600)
    probe.reach()
    return decision


def build_conversation():
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    from benchmarks.speed import on_pydantic_ai

    # A function tool is journaled only when it is a DBOS step itself.
    agent = on_pydantic_ai.build_agent(step, [DBOSDurability()])

    @DBOS.workflow()
    async def conversation(turns):
        await on_pydantic_ai.converse(agent, turns)

    return conversation


class Runner(Subject):
    sequence, fan_out = staticmethod(sequence), staticmethod(fan_out)

    async def open(self, agentic):
        config = {
            "name": "peer",
            "system_database_url": self.url,
            "application_version": "1",
            "log_level": "CRITICAL",
            "enable_otlp": False,
        }
        if self.variant != "default" and not self.is_postgres:
            with closing(sqlite3.connect(self.path)) as db:
                db.execute("PRAGMA journal_mode=WAL")
        if self.variant == "polling":
            config["notification_listener_polling_interval_sec"] = 0.001
        DBOS(config=config)
        if agentic:
            self.converse = build_conversation()
        DBOS.launch()

    async def failed_sequence(self, count):
        run = next(self.ids)
        with suppress(PlannedFailure), SetWorkflowID(run):
            await sequence(count)
        return run, count

    async def resume(self, run):
        await (await DBOS.fork_workflow_async(run[0], run[1] + 1)).get_result()

    async def park(self, index):
        handle = await DBOS.start_workflow_async(approval, index)
        while index not in parked:
            await asyncio.sleep(0.005)
        await asyncio.sleep(0.05)
        return handle

    async def decide(self, handle):
        await DBOS.send_async(handle.workflow_id, "yes", "decision")
        assert await handle.get_result() == "yes"
