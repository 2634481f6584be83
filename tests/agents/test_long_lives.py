"""Sessions, queues and budgets that live long: what a turn reads, and what a warm engine keeps."""

import asyncio
import subprocess
import sys
import tracemalloc

import pytest
from msgspec import Raw
from msgspec.structs import replace

from onceward import Agent, Budget, tool, workflow
from onceward.agents.budget_rows import BUDGET, SHARE
from onceward.agents.sessions import histories
from onceward.agents.sessions.rows import SESSION, Head, fetch
from onceward.agents.sessions.tickets import TICKET
from onceward.jsontext import dumps, loads
from onceward.stores.memory import MemoryStore
from onceward.stores.protocol import Append, Batch, Put, Query, Remove
from onceward.testing import FakeClock, ScriptedModel, call, prompt_of
from tests.support.toolsets import ROOT
from tests.support.world import until

ADA = {"user": "ada"}


def recite(request):
    """Answers with every prompt that it was shown."""
    said = [part.text for x in request.messages[::2] for part in x.parts if hasattr(part, "text")]
    if said[-1] == "hold":
        return call("sign")
    return " ".join(said)


MODEL = ScriptedModel(recite)


@tool(approval=True)
def sign() -> str:
    return "signed"


@workflow
async def say(ctx, texts: list[str], session: str = "chat", on_busy: str = "queue") -> str:
    for text in texts:
        answer = await ctx.agent(text, session=session, on_busy=on_busy, tools=[sign], model=MODEL)
    return answer.output


TERSE = ScriptedModel(lambda request: call("sign") if len(request.messages) == 1 else "ok")


@workflow
async def steer(ctx, text: str) -> str:
    answer = await ctx.agent(text, session="chat", on_busy="steer", tools=[sign], model=TERSE)
    return answer.output


class Counting(MemoryStore):
    """Counts the bytes of the rows and the session entries that are read."""

    read = 0

    async def get(self, *arguments):
        row = await super().get(*arguments)
        self.read += len(row.data) if row else 0
        return row

    async def find(self, *arguments):
        rows = await super().find(*arguments)
        self.read += sum(len(row.data) for row in rows)
        return rows

    async def load(self, scope, stream, *arguments):
        entries = await super().load(scope, stream, *arguments)
        self.read += sum(len(x.data) for x in entries if stream.startswith("session."))
        return entries


async def rows(engine, kind):
    return await engine.store.find(engine.scope, Query(kind))


ELSEWHERE = """
import asyncio, sys
from onceward import Engine
from tests.agents.test_long_lives import ADA, say

async def main():
    async with Engine(sys.argv[1]) as engine:
        await engine.run(say(["added"], "added"), tags=ADA)
        for run in await engine.runs(search="replace me"):
            await engine.resume(run, args={"texts": ["replaced"]})
        for run in await engine.runs(search="fork me"):
            fork = await engine.fork(run, args={"texts": ["forked"]})
            assert fork.output.endswith("forked"), fork
        await engine.sessions.delete("deleted")
        await engine.run(say(["new", "newer", "newest"], "deleted"), tags=ADA)
        await engine.erase(tags={"user": "bo"})

asyncio.run(main())
"""


async def test_a_warm_engine_shows_what_a_cold_one_does_after_another_process_acted(
    engine, sqlite_url, tmp_path
):
    last_words = {"added": "b", "edited": "replace me", "forked": "fork me", "deleted": "b"}
    expected = {
        "added": "a b added next",
        "edited": "a replaced next",
        "forked": "a fork me next",
        "deleted": "new newer newest next",
        "erased": "next",
    }
    async with engine() as warm, engine(store=tmp_path / "cold.db") as cold:
        for session, last in (last_words | {"erased": "b"}).items():
            tags = {"user": "bo"} if session == "erased" else ADA
            await warm.run(say(["a"], session), tags=tags)
            await warm.run(say([last], session), tags=tags)
            # A fork reads the whole session, so the engine now keeps the turn that will change.
            probe = await warm.run(say(["probe"], "other"), tags=tags | {"own": session})
            await warm.sessions.delete("other")
            await warm.fork(probe, args={"session": session})
        subprocess.run([sys.executable, "-c", ELSEWHERE, sqlite_url], cwd=ROOT, check=True)
        await cold.import_(warm.export())
        for one in (warm, cold):
            shown = {x: (await one.run(say(["next"], x), tags=ADA)).output for x in expected}
            assert shown == expected


async def test_a_fork_of_a_deleted_session_fails_alike_warm_and_cold(engine):
    async with engine() as warm, engine() as cold:
        await warm.run(say(["secret"]))
        run = await warm.run(say(["a"]))
        await cold.sessions.delete("chat")
        for one in (warm, cold):
            fork = await one.fork(run, args={"texts": ["b"]})
            assert "session was deleted" in fork.error.message


async def test_a_forks_turns_read_the_session_once(engine):
    async with engine(store=(store := Counting())) as engine:
        await engine.run(say(["x" * 50_000]))
        run, store.read = await engine.run(say(["a"])), 0
        fork = await engine.fork(run, args={"texts": list("bcdefghij")})
    assert fork.output.endswith("x b c d e f g h i j")
    assert store.read < 3 * 100_000


@pytest.mark.parametrize(
    ("text", "turns"), [("a", 1), ("a", 12), ("word " * 2000, 2), ("word " * 500 + "\U0001f600", 2)]
)
async def test_kept_sessions_stay_within_their_bound(engine, monkeypatch, text, turns):
    monkeypatch.setattr(histories, "MAX_KEPT_BYTES", 200_000)
    async with engine(ScriptedModel(lambda _: "ok"), store := MemoryStore()) as engine:
        for _ in range(turns):
            await engine.task(text, session="chat")
        head = (await fetch(store, engine.scope, "chat")).head
        entries = await store.load(engine.scope, head.stream)
        scopes = [f"tenant{n}" for n in range(300)]
        for scope in scopes:
            await store.commit(Batch(scope, [Append(head.stream, entries)]))
        tracemalloc.start()
        try:
            kept = histories.Histories()
            for scope in scopes:
                history = await kept.get(store, scope, loads(dumps(head), Head))
                for message in history.messages:  # As an adapter keeps its wire forms.
                    message.__dict__.update(a=[Raw(dumps(message))], b=[Raw(dumps(message))])
            used, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert 50_000 < used < 200_000


async def behind_a_gate(engine, count, on_busy="queue"):
    """A task that waits for an approval, and `count` more that are parked behind it."""
    holder = await engine.run(say(["hold"]))
    return holder, [await engine.run(say([str(n)], on_busy=on_busy)) for n in range(count)]


async def test_joining_a_queue_reads_no_more_when_it_is_long(engine):
    costs = []
    for count in (4, 40):
        async with engine(store=(store := Counting())) as one:
            await behind_a_gate(one, count)
            store.read = 0
            assert (await one.run(say(["last"]))).status == "parked"
            costs.append(store.read)
    assert costs[1] < 1.2 * costs[0]


async def test_reading_a_session_reads_its_stream_once(engine):
    async with engine(store=(store := Counting())) as engine:
        await engine.task("x" * 50_000, session="chat", model=ScriptedModel(lambda _: "ok"))
        await behind_a_gate(engine, 2)
        store.read = 0
        session = await engine.sessions.get("chat")
    assert (len(session.messages), session.waiting) == (2, ["0", "1"])
    assert 50_000 < store.read < 60_000


async def test_each_of_many_that_steer_a_task_reads_and_writes_no_more_than_one_of_few(engine):
    read, session_writes = [], []
    for count in (4, 40):
        async with engine(store=(store := Counting())) as one:
            holder = await one.run(steer("hold"))
            runs = [await one.run(steer(f"{n} " + "x" * 1000)) for n in range(count)]
            store.read, [before] = 0, await rows(one, SESSION)
            await one.approve(holder.gates[0])
            await one.work(until_idle=True)
            read.append(store.read / count)
            session_writes.append((await rows(one, SESSION))[0].rev - before.rev)
            assert [(await one.get(run)).output for run in runs] == ["ok"] * count
            assert await rows(one, TICKET) == []
    assert read[1] < 1.2 * read[0]
    assert session_writes[1] == session_writes[0]


async def test_tasks_that_start_at_one_moment_keep_their_order_through_an_export(engine, store_url):
    async with (
        engine(store=MemoryStore(), clock=FakeClock()) as one,
        engine(store=store_url) as two,
    ):
        holder, runs = await behind_a_gate(one, 12)
        await two.import_(one.export())
        assert (await two.sessions.get("chat")).waiting == [str(n) for n in range(12)]
        for run in runs[:7]:
            await two.cancel(run, force=True)
        await two.delete(runs[0])
        await two.approve(holder.gates[0])
        await two.work(until_idle=True)
        assert (await two.get(runs[-1])).output == "hold signed 7 8 9 10 11"
        assert await rows(two, TICKET) == []


async def test_a_queue_that_the_row_of_format_1_holds_keeps_its_order(engine):
    async with engine() as engine:
        holder, runs = await behind_a_gate(engine, 5)
        [row], tickets = await rows(engine, SESSION), await rows(engine, TICKET)
        old = {k: v for k, v in loads(row.data).items() if k not in ("format", "stages")}
        data = dumps(old | {"waiting": [run.line for run in runs]})
        writes = [Put(replace(row, data=data)), *(Remove(TICKET, x.key) for x in tickets)]
        await engine.store.commit(Batch(engine.scope, writes))
        await engine.approve(holder.gates[0])
        await engine.work(until_idle=True)
        assert (await engine.get(runs[-1])).output == "hold signed 0 1 2 3 4"


async def test_many_that_wait_in_memory_all_park_once_the_holder_does(engine):
    async def late(request):
        await go.wait()
        return recite(request)

    async def all_wait():
        return len((await engine.sessions.get("chat")).waiting) == 20

    go = asyncio.Event()
    async with engine(model := ScriptedModel(late)) as engine:
        tasks = [asyncio.create_task(engine.task("hold", session="chat", tools=[sign]))]
        await until(lambda: model.requests)
        tasks += [asyncio.create_task(engine.run(say([str(n)]))) for n in range(20)]
        await until(all_wait)
        go.set()
        assert {run.status for run in await asyncio.gather(*tasks)} == {"parked"}


clerk = Agent("long-lived-clerk", settings={"max_tokens": 10})


@workflow
async def staff(ctx, count: int) -> int:
    for n in range(count):
        await (await ctx.spawn(clerk, str(n))).result()
    await ctx.ask("Count?")
    await (await ctx.spawn(clerk, "last")).result()
    return (await ctx.budget()).spent.requests


async def test_a_shared_budgets_row_stays_small_and_keeps_what_deleted_lines_spent(engine):
    async with engine(ScriptedModel(prompt_of)) as engine:
        run = await engine.run(staff(20), budget=Budget(tokens=10_000))
        assert len((await rows(engine, BUDGET))[0].data) < 600
        for task in await engine.runs(status="completed"):
            await engine.delete(task)
        assert [row.parent for row in await rows(engine, SHARE)] == [run.line]
        assert (await engine.recover(run, answer={run.gates[0].id: "yes"})).output == 21


async def test_shares_that_the_row_of_format_1_holds_still_count(engine):
    async with engine(ScriptedModel(prompt_of)) as first:
        run = await first.run(staff(3), budget=Budget(tokens=10_000))
        [row], shares = await rows(first, BUDGET), await rows(first, SHARE)
        old = {k: v for k, v in loads(row.data).items() if k not in ("format", "total")}
        data = dumps(old | {"shares": {x.parent: loads(x.data)["share"] for x in shares}})
        writes = [Put(replace(row, data=data)), *(Remove(SHARE, x.key) for x in shares)]
        await first.store.commit(Batch(first.scope, writes))
    async with engine(ScriptedModel(prompt_of)) as later:
        assert (await later.recover(run, answer={run.gates[0].id: "yes"})).output == 4
