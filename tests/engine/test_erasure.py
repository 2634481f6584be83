import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from onceward import Agent, Budget, Engine, step, workflow
from onceward.engine.row_kinds import KINDS
from onceward.engine.traces import BELONGS
from onceward.stores.protocol import Query
from onceward.stores.sql import sqlite
from onceward.testing import ScriptedModel, prompt_of
from onceward.toolsets import worktree
from tests.support.fleet import refused, until_status, working

ADA, BOB = {"user": "ada"}, {"user": "bob"}
ECHO = ScriptedModel(lambda request: prompt_of(request))
keeper = Agent("erasure_keeper")
refunds = []


@step(once_per=lambda text: text)
async def refund(text: str) -> str:
    refunds.append(text)
    return text


@workflow
async def everything(ctx, text: str, padding: str = ""):
    await refund(text)
    await ctx.agent(text, session=text)
    await (await ctx.spawn(keeper, text, name=text)).result()
    ctx.log(text)
    await ctx.receive("first")
    return await ctx.ask(text)


@workflow
async def refunding(ctx, text: str):
    return await refund(text)


async def leave_traces(engine, text, tags):
    job = everything(text, "x" * 40_000 + text)
    await engine.schedules.put(text, job, cron="@yearly", tags=tags)
    run = await engine.run(job, tags=tags, budget=Budget(tokens=10**6))
    await engine.agents.settle()
    for name in ("first", "unread"):
        await engine.signal(run, name, text, idempotency_key=text)
    run = await engine.resume(run)
    assert [gate.message for gate in run.gates] == [text]
    await engine.fork(run)
    await engine.agents.send(text, text)
    return run


async def exported(engine):
    return [line async for line in engine.export()][1:-1]


def test_erasure_knows_every_kind_of_row():
    assert BELONGS.keys() == {name for name, kind in KINDS.items() if not kind.of_line}


async def test_all_that_carries_the_tags_goes_and_nothing_else(site):
    engine = await site.engine(model=ECHO)
    elsewhere = engine.scoped(f"{engine.scope}-2")
    await elsewhere.task("secret-ada", tags=ADA)
    kept = await leave_traces(engine, "secret-bob", BOB)
    before = await exported(engine)
    await leave_traces(engine, "secret-ada", ADA | {"plan": "pro"})
    planned = await engine.erase(tags=ADA, dry_run=True)
    assert "secret-ada" in "".join(await exported(engine))
    erased = await engine.erase(tags=ADA)
    for said in (planned, erased):
        assert (said.runs, said.sessions, said.agents) == (5, 2, 1)
        assert (said.mail, said.schedules, said.effects) == (1, 1, 1)
    after = await exported(engine)
    assert "secret-ada" not in "".join(after) and '"ada"' not in "".join(after)
    assert len(after) == len(before) + 1  # the digest of the refund's key
    assert (await engine.get(kept)).status == "parked"
    assert len(await elsewhere.runs()) == 1
    assert (await engine.erase(tags=ADA)).runs == 0


HOLD = """
import asyncio, sys
from onceward import Engine
from onceward.stores import store_from

async def main():
    url = sys.argv[1]
    async with Engine(store_from(url, read_only=url.startswith("file"))) as engine:
        print(len(await engine.runs()), flush=True)
        while True:
            await engine.runs()
            if url.startswith("sqlite"):
                await engine.scoped("busy").task("hi", model=ScriptedModel(["ho"]))

from onceward.testing import ScriptedModel
asyncio.run(main())
"""


def grep(text, folder):
    """In another process, since closing a file here would drop this process's SQLite locks."""
    command = ["grep", "-rlF", "--devices=skip", text, folder]
    return subprocess.run(command, capture_output=True, text=True).stdout.split()


@pytest.mark.parametrize("url", ["sqlite:///{}/store.db", "file://{}/store"])
async def test_the_text_is_off_the_disk_while_another_process_uses_the_store(url, tmp_path):
    url = url.format(tmp_path)
    async with Engine(url, model=ECHO) as engine:
        for text, tags in [("secret-bob", BOB), ("secret-ada", ADA)]:
            await leave_traces(engine, text, tags)
        with subprocess.Popen([sys.executable, "-c", HOLD, url], stdout=subprocess.PIPE) as other:
            try:
                assert int(other.stdout.readline()) == 10
                assert grep("secret-ada", tmp_path)
                assert (await engine.erase(tags=ADA)).scrubbed
                assert grep("secret-ada", tmp_path) == [] != grep("secret-bob", tmp_path)
                assert other.poll() is None
            finally:
                other.kill()
        # Entries are compressed, so the search cannot see them.
        await engine.erase(tags=BOB)
        if url.startswith("sqlite"):
            with closing(sqlite3.connect(tmp_path / "store.db")) as db:
                parts = "SELECT name FROM onceward_rows WHERE scope = 'busy'"
                left = f"SELECT part FROM onceward_entries WHERE part NOT IN ({parts})"
                assert db.execute(left).fetchall() == []


async def test_a_reader_that_pins_the_wal_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "SCRUB_SECONDS", 0.05)
    async with Engine(tmp_path / "store.db", model=ECHO) as engine:
        await engine.task("secret-ada", tags=ADA)
        with closing(sqlite3.connect(tmp_path / "store.db")) as reader:
            reader.executescript("BEGIN; SELECT * FROM onceward_rows")
            with refused("store.unavailable"):
                await engine.erase(tags=ADA)
        await engine.erase(tags=ADA)
        assert grep("secret-ada", tmp_path) == []


@pytest.mark.parametrize("session_last", [False, True])
async def test_deleting_a_run_and_its_session_empties_the_wal_too(tmp_path, session_last):
    async with Engine(tmp_path / "store.db", model=ECHO) as engine:
        run = await engine.task("secret-ada", session="ada")
        deletions = [engine.sessions.delete("ada"), engine.delete(run)]
        for deletion in reversed(deletions) if session_last else deletions:
            await deletion
        assert grep("secret-ada", tmp_path) == []


async def test_what_outlives_its_runs_is_still_found(memory):
    engine = await memory.engine(model=ECHO)
    await leave_traces(engine, "secret-ada", ADA)
    await engine.agents.release("secret-ada")
    for run in await engine.runs():
        await engine.cancel(run)
    for run in await engine.runs():
        await engine.delete(run)
    await engine.erase(tags=ADA)
    assert "secret-ada" not in "".join(await exported(engine))


async def test_a_later_call_under_an_erased_key_asks(memory):
    engine = await memory.engine()
    await engine.run(refunding("order-7"), tags=ADA)
    await engine.erase(tags=ADA)
    run = await engine.run(refunding("order-7"))
    [gate] = run.gates
    assert ("erased" in gate.message, gate.verdicts) == (True, ("approve", "deny"))
    assert refunds.count("order-7") == 1
    assert (await engine.recover(run, approve=gate)).status == "completed"
    assert (await engine.run(refunding("order-7"))).output == "order-7"
    assert refunds.count("order-7") == 2


async def test_runs_under_way_are_stopped_and_their_webhooks_withdrawn(site):
    cleaned = []

    @step(effect="idempotent")
    async def hang() -> None:
        await asyncio.Event().wait()

    @step
    async def clean_up() -> None:
        cleaned.append(1)

    @workflow
    async def busy(ctx):
        try:
            await hang()
        finally:
            await clean_up()
            await ctx.ask("Nobody will answer.")

    engine, worker = await site.engine(), await site.engine()
    for each in (engine, worker):
        each.outbox.enable()
    async with working(worker):
        run = await until_status(engine, await engine.start(busy(), tags=ADA), "running")
        assert (await engine.erase(tags=ADA)).runs == 1
    assert (cleaned, await exported(engine)) == ([1], [])
    assert await engine.store.leases([(engine.scope, run.line)]) == []
    assert [x for x in await engine.outbox.claim(100, 1) if x.scope == engine.scope] == []
    assert await engine.store.find(engine.scope, Query("gate")) == []


async def test_a_session_that_others_share_is_named_and_kept(memory):
    engine = await memory.engine(model=ECHO)
    await engine.task("hello", session="room", tags={"team": "a"})
    await engine.task("hello", session="room", tags={"team": "a"} | ADA)
    erased = await engine.erase(tags=ADA)
    assert (erased.runs, erased.sessions, erased.shared_sessions) == (1, 0, ["room"])


@pytest.mark.parametrize("tags", [{}, None, {"user": ""}, "user=ada"])
async def test_empty_tags_are_refused(memory, tags):
    engine = await memory.engine(model=ECHO)
    await engine.task("hello")
    with refused("run.invalid_tags"):
        await engine.erase(tags=tags)
    assert len(await engine.runs()) == 1


async def test_worktrees_go_at_a_restart_and_at_an_erasure(memory, tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=A", "-c", "user.email=a@example.com"]
    for words in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "Start"]):
        subprocess.run([*git, *words], check=True)

    @workflow
    async def editing(ctx, repository: str):
        await worktree(repository)
        await ctx.receive("again")
        return await ctx.restart(editing(repository))

    def checkouts():
        return len(subprocess.check_output([*git, "worktree", "list"]).splitlines()) - 1

    engine = await memory.engine()
    run = await engine.run(editing(str(tmp_path)), tags=ADA)
    await engine.signal(run, "again")
    assert ((await engine.recover(run)).restarts, checkouts()) == (1, 1)
    await engine.erase(tags=ADA)
    assert checkouts() == 0


@pytest.mark.parametrize("before", ["nothing", "deleted", "approved"])
async def test_another_runs_gate_no_longer_shows_an_erased_call(site, before):
    @step(once_per=lambda seat: seat)
    async def book(seat: int, name: str) -> str:
        if name != "Bob":
            raise ValueError(f"{name} has no card")
        return "booked"

    @workflow
    async def booking(ctx, name: str):
        return await book(1, name)

    engine = await site.engine()
    first = await engine.run(booking("Lovelace"), tags=ADA)
    run = await engine.run(booking("Bob"), tags=BOB)
    assert "Lovelace" in run.gates[0].message
    if before == "deleted":
        await engine.delete(first)
    if before == "approved":
        await engine.recover(run, approve=run.gates)
    await engine.erase(tags=ADA)
    assert "Lovelace" not in "".join(await exported(engine))
    if before != "approved":
        run = await engine.recover(run)
        run = await engine.recover(run, approve=run.gates)
    assert (await engine.get(run)).output == "booked"


async def test_a_key_that_is_erased_while_a_call_reads_its_result_is_asked_about(memory):
    engine, eraser = await memory.engine(), await memory.engine()
    await engine.run(refunding("raced"), tags=ADA)

    async def load(scope, stream, *arguments):
        if stream.startswith("effect."):
            await eraser.erase(tags=ADA)
        return await memory.world.store.load(scope, stream, *arguments)

    engine.store.load = load
    [gate] = (await engine.run(refunding("raced"), tags=BOB)).gates
    assert "erased" in gate.message and "raced" not in str(gate.earlier)
    assert refunds.count("raced") == 1
