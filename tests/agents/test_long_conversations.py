import re

import pytest

from onceward import tool, workflow
from onceward.agents.messages import render
from onceward.testing import ScriptedModel, call, prompt_of, results_of
from tests.support.provider import OVERFLOW


@tool(effect="read")
def page(number: int, size: int = 400) -> str:
    return f"<{number}>" + "x" * size


def reader(last, most=None):
    """Reads pages up to `last`. Its summaries keep the numbers of the pages that they saw."""

    def reply(request):
        text = render(request.messages)
        if most and len(text) > most:
            return OVERFLOW
        seen = sorted({int(n) for n in re.findall(r"<(\d+)>", text)})
        if not request.tools or seen == list(range(last + 1)):
            return "".join(f"<{n}>" for n in seen)
        return call("page", number=max(seen, default=-1) + 1)

    return reply


@pytest.mark.parametrize("model", ["anthropic:m", "openai:m", "openai-chat:m"])
async def test_compaction_keeps_requests_short_and_well_formed_and_replays(engine, provider, model):
    provider.reply = reader(20)
    async with engine(model) as engine:
        run = await engine.task("Read on.", tools=[page], compact_at=700)
        assert run.output.count("<") == 21
        turns = [request for request in provider.requests if request.tools]
        assert max(len(render(request.messages)) for request in turns) < 4000
        assert all(prompt_of(request).endswith("Read on.") for request in turns)
        paid = provider.count
        assert paid > len(turns) == 22
        assert (await engine.resume(run)).output == run.output and provider.count == paid


async def test_the_context_window_sets_when_to_compact(engine):
    model = ScriptedModel(reader(20))
    model.context_window = 2000
    async with engine(model) as engine:
        assert (await engine.task("Read on.", tools=[page])).status == "completed"
    assert max(len(render(request.messages)) for request in model.requests) < 8000


async def test_an_overflow_gets_one_compaction_and_a_retry(engine, provider):
    provider.reply = reader(20, most=6000)
    async with engine() as engine:
        assert (await engine.task("Read on.", tools=[page])).output.count("<") == 21
        provider.reply = lambda r: OVERFLOW if r.tools else "A summary."
        await engine.task("a", session="s")
        before = provider.count
        run = await engine.task("b", tools=[page], session="s")
        assert (run.error.code, provider.count - before) == ("model.context_overflow", 3)


async def test_a_session_is_compacted_across_its_tasks(engine):
    model = ScriptedModel(lambda r: "SUMMARY" if r.instructions else "y" * 400)
    async with engine(model) as engine:
        for n in range(12):
            await engine.task(f"task {n}", session="s", compact_at=350)
        messages = (await engine.sessions.get("s")).messages
    assert len(messages) <= 8 and "SUMMARY" in messages[0].parts[0].text
    assert messages[-2].parts[-1].text == "task 11"


async def test_a_long_result_is_clipped_kept_whole_and_paged_even_by_a_later_task(engine):
    pages = []

    def reply(request):
        if len(request.messages) == 1:
            return call("page", number=1, size=5000)
        if prompt_of(request) == "fetch":
            return "later"
        last = [part for m in request.messages for part in m.parts if hasattr(part, "call_id")][-1]
        assert len(last.text) < 1200
        pages.append(last.text.partition("\n[")[0])
        more = re.search(r'id "(\w+)" and offset (\d+)', last.text)
        return call("read_clipped_result", id=more[1], offset=int(more[2])) if more else "done"

    async with engine(ScriptedModel(reply)) as engine:
        run = await engine.task("fetch", tools=[page], max_result=1000, session="s")
        assert page.function(1, 5000) in [e.value for e in (await engine.report(run)).events]
        assert (await engine.task("read", max_result=1000, session="s")).output == "done"
    assert "".join(pages) == page.function(1, 5000)


@pytest.mark.parametrize("shape", ["turns", "tasks"])
async def test_storage_grows_linearly(engine, shape):
    @workflow
    async def talk(ctx, turns: int):
        if shape == "turns":
            await ctx.agent(str(turns), tools=[page], max_turns=turns + 1)
        for n in range(turns if shape == "tasks" else 0):
            await ctx.agent(f"task {n}", session="s")

    def reply(request):
        done = len(request.messages) // 2
        return call("page", number=done) if request.tools and done < turns else "ok"

    sizes = []
    async with engine(ScriptedModel(reply), "memory:") as engine:
        for turns in (50, 200):
            scoped = engine.scoped(str(turns))
            assert (await scoped.run(talk(turns))).status == "completed"
            sizes.append(sum([len(line) async for line in scoped.export()]))
    assert 3.5 < sizes[1] / sizes[0] < 4.2


async def test_a_tool_turn_takes_two_commits(engine):
    from onceward.stores.memory import MemoryStore

    class Counting(MemoryStore):
        commits = 0

        def commit(self, batch):
            self.commits += 1
            return super().commit(batch)

    model = ScriptedModel(lambda r: "ok" if "<39>" in str(results_of(r)) else next(calls))
    calls, store = (call("page", number=n) for n in range(40)), Counting()
    async with engine(model, store) as engine:
        await engine.task("go", tools=[page])
    assert 2 * 40 < store.commits < 2 * 40 + 12
