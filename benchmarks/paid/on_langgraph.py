"""LangGraph on SQLite with durability="sync", through its graph API and its functional API."""

import asyncio
import operator
from typing import Annotated, TypedDict

from langgraph.cache.sqlite import SqliteCache
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import CachePolicy, Send

from benchmarks.paid import job

THREAD = {"configurable": {"thread_id": "first"}}
NEW_THREAD = {"configurable": {"thread_id": "second"}}


def open_saver(url):
    return AsyncSqliteSaver.from_conn_string(url.removeprefix("sqlite:///"))


class Verdicts(TypedDict):
    verdicts: Annotated[list, operator.add]


class Item(Verdicts):
    name: str
    review: str


class Audit(Verdicts):
    names: list
    summary: str


async def review(item):
    return {"review": await job.ask(job.review_prompt(item["name"], job.read(item["name"])))}


async def verify(item):
    verdict = await job.ask(job.verify_prompt(item["name"], item["review"]))
    return {"verdicts": [(item["name"], verdict)]}


async def summarise(state):
    verdicts = [verdict for _, verdict in sorted(map(tuple, state["verdicts"]))]
    return {"summary": await job.ask(job.summary_prompt(job.wording(), verdicts))}


async def send(event, url):
    """A subgraph per item, by `Send`. An edit goes back to the checkpoint before the summary."""
    item = StateGraph(Item, output_schema=Verdicts).add_sequence([review, verify])
    builder = StateGraph(Audit).add_node("item", item.add_edge(START, "review").compile())
    builder.add_node(summarise).add_edge("item", "summarise")
    builder.add_conditional_edges(START, lambda s: [Send("item", {"name": n}) for n in s["names"]])
    async with open_saver(url) as saver:
        graph = builder.compile(checkpointer=saver)
        value, config = None, THREAD
        if event == "edited":
            history = [state async for state in graph.aget_state_history(THREAD)]
            config = next(state.config for state in history if state.next == ("summarise",))
        elif event not in ("killed", "failed"):
            value, config = {"names": job.file_names()}, THREAD if event == "first" else NEW_THREAD
        return (await graph.ainvoke(value, config, durability="sync"))["summary"]


@task(cache_policy=CachePolicy())
async def ask(prompt):
    return await job.ask(prompt)


@task
async def check(name):
    text = await ask(job.review_prompt(name, job.read(name)))
    return await ask(job.verify_prompt(name, text))


async def cache(event, url):
    """A task per item, and model calls cached by prompt. A change starts a new thread."""
    async with open_saver(url) as saver:

        @entrypoint(checkpointer=saver, cache=SqliteCache(path="cache.db"))
        async def audit(names):
            verdicts = await asyncio.gather(*map(check, names))
            return await ask(job.summary_prompt(job.wording(), verdicts))

        if event in ("killed", "failed"):
            return await audit.ainvoke(None, THREAD, durability="sync")
        config = THREAD if event == "first" else NEW_THREAD
        return await audit.ainvoke(job.file_names(), config, durability="sync")
