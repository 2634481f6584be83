"""LangGraph with durability="sync".

default  the functional API, or create_agent, on one connection
pool     the same over a pool of PostgreSQL connections
graph    a looping StateGraph, which commits between steps
delta    an agent's messages kept in the beta DeltaChannel
"""

import asyncio
from contextlib import suppress
from typing import Annotated, TypedDict

from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, interrupt

from benchmarks.speed.subject import PlannedFailure, Subject, probe


@task
async def step(index):
    return probe.work(index)


async def sequence(count):
    for index in range(count):
        await step(index)
    probe.reach()
    return count


async def fan_out(count):
    return len(await asyncio.gather(*(step(index) for index in range(count))))


async def approval(index):
    await step(index)
    decision = interrupt("approve?")
    probe.reach()
    return decision


class LoopState(TypedDict):
    done: int
    total: int
    text: str


def build_loop(saver):
    async def node(state):
        return {"done": state["done"] + 1, "text": probe.work(state["done"])}

    async def route(state):
        return "node" if state["done"] < state["total"] else END

    builder = StateGraph(LoopState).add_node(node).add_edge(START, "node")
    return builder.add_conditional_edges("node", route).compile(checkpointer=saver)


def build_agent(saver, delta):
    from langchain.agents import AgentState, create_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, AnyMessage
    from langchain_core.outputs import ChatGeneration, ChatResult
    from langgraph.channels.delta import DeltaChannel
    from langgraph.graph.message import _messages_delta_reducer

    class FakeModel(BaseChatModel):
        @property
        def _llm_type(self):
            return "fake"

        def bind_tools(self, *args, **kwargs):
            return self

        def _generate(self, messages, *args, **kwargs):
            turn, reply = len(messages) // 2, AIMessage("done")
            if turn < int(messages[0].content):
                call = {"name": "lookup", "args": {"index": turn}, "id": f"call{turn}"}
                reply = AIMessage("", tool_calls=[call])
            return ChatResult(generations=[ChatGeneration(message=reply)])

        async def _agenerate(self, messages, *args, **kwargs):
            return self._generate(messages)

    class DeltaState(AgentState):
        messages: Annotated[list[AnyMessage], DeltaChannel(_messages_delta_reducer)]

    async def lookup(index: int) -> str:
        """Return a document."""
        return probe.work(index)

    schema = DeltaState if delta else None
    return create_agent(FakeModel(), [lookup], checkpointer=saver, state_schema=schema)


class Runner(Subject):
    async def open(self, agentic):
        saver = await self.open_saver()
        await saver.setup()
        if agentic:
            self.agent = build_agent(saver, self.variant == "delta")
        elif self.variant == "graph":
            self.loop = build_loop(saver)
        self.flows = {f: entrypoint(checkpointer=saver)(f) for f in (sequence, fan_out, approval)}

    async def open_saver(self):
        if not self.is_postgres:
            from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

            saver = await self.keep(AsyncSqliteSaver.from_conn_string(self.path))
            assert await saver.conn.execute_fetchall("PRAGMA synchronous") == [(2,)], "not FULL"
            return saver
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
        from psycopg.rows import dict_row
        from psycopg_pool import AsyncConnectionPool

        if self.variant != "pool":
            return await self.keep(AsyncPostgresSaver.from_conn_string(self.url))
        options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
        pool = await self.keep(
            AsyncConnectionPool(self.url, min_size=8, kwargs=options, open=False)
        )
        await pool.wait()
        return AsyncPostgresSaver(pool)

    async def invoke(self, graph, value, run=None):
        config = {"configurable": {"thread_id": run or next(self.ids)}, "recursion_limit": 100_000}
        return await graph.ainvoke(value, config, durability="sync")

    async def sequence(self, count):
        if self.variant == "graph":
            await self.invoke(self.loop, {"done": 0, "total": count, "text": ""})
        else:
            await self.invoke(self.flows[sequence], count)

    async def fan_out(self, count):
        await self.invoke(self.flows[fan_out], count)

    async def failed_sequence(self, count):
        run = next(self.ids)
        with suppress(PlannedFailure):
            await self.invoke(self.flows[sequence], count, run)
        return run

    async def resume(self, run):
        await self.invoke(self.flows[sequence], None, run)

    async def park(self, index):
        run = next(self.ids)
        await self.invoke(self.flows[approval], index, run)
        return run

    async def decide(self, run):
        assert await self.invoke(self.flows[approval], Command(resume="yes"), run) == "yes"

    async def converse(self, turns):
        await self.invoke(self.agent, {"messages": [("user", str(turns))]})
