"""Deleting runs, collecting them by age, and moving them between stores."""

import asyncio
import json

import pytest

from onceward import Agent, Engine, step, workflow
from onceward.engine import row_kinds, transfer
from onceward.journal import entries
from onceward.stores.protocol import Append, Batch, Entry, Put, Query, Row
from onceward.testing import FakeClock, MemoryStore
from tests.support.fleet import has, refused
from tests.support.world import until

ODD = "NUL \0, half \ud83d, breaks \x85\u2028, é"


def errand(world):
    @workflow
    async def errand(ctx, prompts: list[str], text: str = "", amount: int = 0) -> list[str]:
        async def ask(prompt):
            return (await ctx.agent(prompt)).output

        ctx.log("began")
        done = [await world.send(text)] if text else []
        done += [await world.pay(amount)] if amount else []
        return done + await ctx.map(ask, prompts)

    return errand


async def journal(engine, run):
    return await engine.store.load(engine.scope, run.line)


async def exported(engine, run=None):
    return [line async for line in engine.export(run)]


async def test_deleting_a_lines_only_run_leaves_nothing_of_it(site):
    engine, flow = await site.engine(), errand(site.world)
    run, other = await engine.run(flow(["x" * 40_000], "hi", 3)), await engine.run(flow(["b"]))
    with refused("run.unfinished"):
        await engine.delete(run)
    await engine.approve(run.gates[0])
    await engine.recover(run)
    count = len(await journal(engine, run))
    assert await engine.delete(run.id) == count > 0
    for stream in (run.line, f"{run.id}.arguments", f"{run.id}.output"):
        assert await engine.store.load(site.scope, stream) == []
    assert await engine.store.find(site.scope, Query("gate")) == []
    assert await engine.launcher.lease(run.line) is None and await engine.runs() == [other]
    with refused("run.not_found"):
        await engine.resume(run)


async def test_a_run_resumed_from_a_deleted_one_still_replays(site, monkeypatch):
    monkeypatch.setattr(entries, "CHUNK_BYTES", 150)
    world, engine = site.world, await site.engine()
    first = await engine.run(errand(world)(["kept", "dropped"]))
    second = await engine.resume(first, args={"prompts": ["kept"]})
    before, _ = len(await journal(engine, first)), world.paid()
    assert 0 < await engine.delete(first) == before - len(await journal(engine, first))
    third = await engine.resume(second, args={"prompts": ["kept", "dropped"]})
    assert third.output == ["<kept>", "<dropped>"] and world.paid() == {"dropped": 1}


async def test_what_was_kept_for_a_run_goes_when_that_run_does(memory):
    engine = await memory.engine()
    first = await engine.run(errand(memory.world)(["secret"]))
    second = await engine.resume(first)
    await engine.resume(second, args={"prompts": ["other"]})
    await engine.delete(first)
    assert "secret" in str(await journal(engine, first))
    await engine.delete(second)
    assert "secret" not in str(await exported(engine))


async def test_a_line_keeps_its_evidence_of_once_effects_and_uses_no_decision_twice(site):
    world, engine = site.world, await site.engine()
    first = await engine.run(errand(world)([], "hi", 3))
    await engine.approve(first.gates[0])
    await engine.recover(first)
    second = await engine.resume(first, args={"text": "", "amount": 0})
    await engine.delete(first)
    third = await engine.resume(second, args={"amount": 3})
    assert [(gate.kind, gate.tool) for gate in third.gates] == [("repeat", "pay")]
    assert world.effects() == ["send hi", "pay 3"]


async def test_an_unfinished_run_keeps_what_it_has_not_reached_yet(site):
    world, engine = site.world, await site.engine()
    first = await engine.run(errand(world)(["later"]))
    second = await engine.resume(first, args={"amount": 3})
    await engine.delete(first)
    await engine.approve(second.gates[0])
    assert (await engine.recover(second)).output == ["paid 3", "<later>"]
    assert world.paid() == {"later": 1}


async def test_no_position_is_used_twice_after_the_newest_run_is_deleted(site):
    engine = await site.engine()
    first = await engine.run(errand(site.world)(["a"]))
    second = await engine.resume(first, args={"prompts": ["b"]})
    last = (await journal(engine, first))[-1].seq
    await engine.delete(second)
    third = await engine.resume(first)
    assert (third.output, third.resumed_from) == (["<a>"], first.id)
    assert min(x.seq for x in await journal(engine, first) if x.part == third.id) > last


async def test_gc_takes_old_finished_runs_and_nothing_that_a_live_line_needs(site, monkeypatch):
    monkeypatch.setattr(row_kinds, "PAGE", 2)
    clock, flow = FakeClock(), errand(site.world)
    engine = await site.engine(clock=clock)
    old = [await engine.run(flow(["a"])) for _ in range(5)]
    await engine.resume(old[0])
    live = await engine.resume(await engine.run(flow(["b"], amount=1)))
    stopped = await engine.resume(await engine.run(flow(["c"])), args={"amount": 1})
    clock.advance(1000)
    await engine.cancel(stopped)
    renewed, before = await engine.resume(old[1]), await exported(engine)
    preview = await engine.gc(older_than=500, dry_run=True)
    assert await exported(engine) == before
    assert await engine.gc(older_than=500) == preview and preview.runs == 6 and preview.entries
    left = {run.id for run in await engine.runs()}
    assert left == {live.id, live.line, stopped.id, stopped.line, renewed.id}
    site.world.paid()
    assert (await engine.resume(renewed)).output == ["<a>"] and not site.world.paid()


@pytest.mark.parametrize("age", [-1, float("nan"), "7d"])
async def test_an_age_that_is_no_number_of_seconds_deletes_nothing(memory, age):
    with refused("run.invalid"):
        await (await memory.engine()).gc(older_than=age)


async def test_a_resume_that_races_a_deletion_keeps_its_line(memory):
    engine, rival = await memory.engine(), await memory.engine()
    run, resumed = await engine.run(errand(memory.world)(["a"])), []

    async def resume_first(batch):
        if not resumed:
            resumed.append(await rival.resume(run))

    engine.store.loses_write = resume_first
    await engine.delete(run)
    assert (await rival.resume(resumed[0])).output == ["<a>"] and memory.world.paid() == {"a": 1}


async def test_a_scope_moves_out_of_a_store_and_into_it_with_every_run_able_to_go_on(site, memory):
    world, source, between = site.world, await site.engine(), await memory.engine()
    flow = errand(world)
    done = await source.resume(await source.run(flow(["x" * 40_000], ODD)))
    parked, decided = [await source.run(flow(["a"], "hi", n)) for n in (1, 2)]
    await source.approve(decided.gates[0])
    queued, _, _ = await source.start(flow(["b"])), world.paid(), world.effects()
    lines = await exported(source)
    assert "\n".join(lines).splitlines() == lines and json.loads(lines[0])["format"] == 2
    assert (await between.import_(lines)).runs == 5
    target = source.scoped(site.scope + "2")
    await target.import_(between.export())
    assert await target.runs() == await source.runs()
    await target.work(until_idle=True)
    assert [(await target.get(x)).status for x in (parked, decided, queued)] == [
        "parked",
        "completed",
        "completed",
    ]
    await target.approve(parked.gates[0].id)
    assert (await target.resume(parked)).output == ["sent hi", "paid 1", "<a>"]
    assert (await target.resume(done)).output == done.output
    assert (world.effects(), world.paid()) == (["pay 2", "pay 1"], {"a": 2, "b": 1})


async def test_a_timer_keeps_its_time_across_a_move():
    @workflow
    async def nap(ctx) -> None:
        await asyncio.sleep(3600)

    clock = FakeClock()
    source, target = (Engine(MemoryStore(clock), clock=clock) for _ in range(2))
    async with source, target:
        run = await source.run(nap())
        lines = await exported(source, run)
        clock.advance(3000)
        await target.import_(lines)
        for seconds, status in ((0, "parked"), (600, "completed")):
            clock.advance(seconds)
            await target.work(until_idle=True)
            assert (await target.get(run)).status == status


async def test_a_run_exported_while_it_runs_repeats_no_effect_unasked(memory):
    world, hold, engine = memory.world, asyncio.Event(), await memory.engine()

    @step(effect="read")
    async def linger() -> None:
        world.log.append("linger")
        await hold.wait()

    @workflow
    async def sends(ctx) -> None:
        await linger()
        await world.send("once")

    task = asyncio.create_task(engine.run(sends()))
    await until(world.effects)
    lines, target = await exported(engine), engine.scoped("copy")
    hold.set()
    await task
    await target.import_(lines)
    await target.work(until_idle=True)
    assert [gate.kind for gate in await target.gates()] == ["in_doubt"]
    assert world.log.count("send once") == 1


async def test_only_declared_kinds_leave_a_store_and_they_bring_their_streams(memory, monkeypatch):
    monkeypatch.setitem(row_kinds.KINDS, "diary", row_kinds.Kind(False, lambda row: [row.key]))
    engine, page = await memory.engine(), Entry(1, "", "page", b"[1]")
    rows = [Put(Row("diary", "mine", b"{}")), Put(Row("token", "hash", b'"secret"'))]
    await engine.store.commit(Batch(memory.scope, [*rows, Append("mine", [page])]))
    lines = await exported(engine)
    await engine.scoped("copy").import_(lines)
    assert "secret" not in str(lines) and await engine.store.load("copy", "mine") == [page]


@pytest.fixture
async def lines(memory):
    engine = await memory.engine()
    for amount in (1, 2):
        await engine.run(errand(memory.world)(["a"], "hi", amount))
    return await exported(engine)


async def test_an_export_saved_on_windows_imports(memory, lines, tmp_path):
    path, target = tmp_path / "runs.jsonl", await memory.engine(scope="copy")
    path.write_bytes(("\r\n\r\n".join(lines) + "\r\n").encode("utf-8-sig"))
    with path.open("rb") as file:
        assert (await target.import_(file)).runs == 2


async def test_a_damaged_export_imports_nothing(memory, lines):
    target, text = await memory.engine(scope="copy"), "\n".join(lines)
    damaged = [
        *(text[:cut].split("\n") for cut in range(0, len(text), 97)),
        *(lines[:n] + lines[n + 1 :] for n in range(len(lines))),
        *(lines[:n] for n in range(len(lines))),
        text.replace('"amount":2', '"amount":9').split("\n"),
        text.encode("utf-16").split(b"\n"),
        lines + lines,
        ["[" * 100_000],
    ]
    for source in damaged:
        with refused("import.damaged"):
            await target.import_(source)
    for newer in (text.replace('"format":2', '"format":3', 1), text.replace('"gate"', '"token"')):
        with refused("import.incompatible"):
            await target.import_(newer.split("\n"))
    assert await target.runs() == []


async def test_a_clash_imports_nothing_unless_it_is_skipped(memory, lines):
    source, target = await memory.engine(), await memory.engine(scope="copy")
    newest, _ = await source.runs()
    await target.import_(source.export(newest))
    with refused("import.clash"):
        await target.import_(lines)
    assert await target.runs() == [newest]
    added = await target.import_(lines, skip_existing=True)
    assert (added.runs, added.skipped) == (1, 1) and await target.runs() == await source.runs()


async def test_an_import_cut_short_leaves_no_half_line_and_can_be_done_again(
    memory, lines, monkeypatch
):
    monkeypatch.setattr(transfer, "MAX_BATCH_BYTES", 100)
    dying = await memory.engine(scope="copy", append_timeout=0.05)
    target, source = await memory.engine(scope="copy"), await memory.engine()
    dying.store.loses_write = has(Put)
    with refused("workflow.journal_append_timeout"):
        await dying.import_(lines)
    (lease,) = await target.store.held("")
    assert await target.store.load("copy", lease.line) and await target.runs() == []
    await target.store.renew([("copy", lease.line, lease.epoch)], -1)
    await target.work(until_idle=True)
    assert await target.store.load("copy", lease.line) == []
    await target.import_(lines)
    assert await target.runs() == await source.runs()


async def test_gc_keeps_an_agents_answer_until_the_run_that_asked_has_finished(memory):
    world, engine, helper = memory.world, await memory.engine(), Agent("helper")

    @workflow
    async def asks(ctx) -> str:
        handle = await ctx.spawn(helper, "look", name="scout")
        await world.pay(1)
        return (await handle.result()).output

    run = await engine.run(asks())
    await engine.work(until_idle=True)
    assert len(await engine.runs(status="completed")) == 1
    assert (await engine.gc(older_than=0)).runs == 0
    await engine.approve(run.gates[0])
    assert (await engine.recover(run)).output == "<look>"
    assert (await engine.gc(older_than=0)).runs == 2


async def test_a_named_agent_moves_with_its_scope_and_keeps_its_history(site):
    world, source, helper = site.world, await site.engine(), Agent("helper")

    @workflow
    async def hires(ctx) -> None:
        await (await ctx.spawn(helper, "first", name="scout")).result()

    await source.run(hires())
    await source.gc(older_than=0)
    target = source.scoped(site.scope + "2")
    await target.import_(source.export())
    await target.agents.send("scout", "second")
    await target.work(until_idle=True)
    await target.agents.settle()
    said = [message.parts[-1].text for message in world.model.requests[-1].messages]
    assert said[:2] == ["first", "<first>"] and "second" in said[2]


async def test_a_brief_list_of_runs_reads_no_large_value(monkeypatch):
    @workflow
    async def repeat(ctx, text: str) -> str:
        return text * 2

    async with Engine("memory:") as engine:
        for text in ("small", "x" * 100_000):
            await engine.run(repeat(text))
        assert [len(run.output) for run in await engine.runs()] == [200_000, 10]
        monkeypatch.setattr(engine.store, "load", None)
        listed = [(run.output, run.arguments) for run in await engine.runs(brief=True)]
    assert listed == [(None, {}), (None, {"text": "small"})]


async def test_a_key_names_its_line_after_the_first_run_is_deleted():
    @workflow
    async def nightly(ctx) -> None:
        pass

    async with Engine("memory:") as engine:
        first = await engine.run(nightly(), idempotency_key="k")
        second = await engine.resume("key:k")
        await engine.delete(first)
        assert (await engine.resume("key:k")).resumed_from == second.id
