"""What the engine promises of journals and gates, on every store."""

import asyncio
import shlex
from pathlib import Path

import pytest
from msgspec.structs import replace

from onceward import Engine, OncewardError, step, workflow
from onceward.execution import live as owner
from onceward.journal import entries
from onceward.stores.protocol import (
    Acquire,
    Append,
    Batch,
    Entry,
    LeaseLost,
    Release,
)
from onceward.testing import call, prompt_of, results_of
from tests.engine.checkout import lease_of, paying
from tests.support.fleet import first_try, has, refused, until_status, working


@pytest.mark.parametrize(
    "site", ["memory", "file", "sqlite", "postgres", "pgbouncer", "mysql"], indirect=True
)
async def test_twenty_reviews_are_paid_for_once_across_an_approval(site):
    world = site.world

    def reply(request):
        if not prompt_of(request).startswith("File"):
            return f"<{prompt_of(request)}>"
        return results_of(request)[0] if results_of(request) else call("pay", amount=20)

    @workflow
    async def audit(ctx, items: list[str]) -> list[str]:
        async def review(item):
            found = await ctx.agent(f"Review {item}")
            return (await ctx.agent(f"Verify {found.output}")).output

        verified = await ctx.map(review, items)
        return [*verified, (await ctx.agent(f"File {verified}", tools=[world.pay])).output]

    world.reply, items = reply, [f"item {n}" for n in range(20)]
    first, second = await site.engine(), await site.engine(owner="someone else")
    run = await first.run(audit(items))
    assert (run.status, world.paid().total(), world.effects()) == ("parked", 41, [])
    again = await second.resume(run.id)
    assert [gate.id for gate in again.gates] == [run.gates[0].id] and not world.paid()
    await second.approve(run.gates[0].id)
    done = await first.resume(run.id)
    assert done.output == [*(f"<Verify <Review {item}>>" for item in items), "paid 20"]
    assert (world.paid().total(), world.effects(), done.resumed_from) == (1, ["pay 20"], again.id)


async def test_a_run_in_another_scope_is_one_that_does_not_exist(site):
    engine = await site.engine()
    run, other = await engine.run(paying(site.world)), engine.scoped(site.scope + "2")
    for action in (other.get, other.resume, other.recover, other.cancel, other.delete):
        with refused("run.not_found"):
            await action(run.id)
    with refused("run.not_found"):
        await anext(other.export(run.id))
    with refused("gate.not_found"):
        await other.approve(run.gates[0])
    assert await other.runs() == await other.gates() == []
    assert site.world.effects() == ["send hello"] and await engine.get(run) == run


async def test_one_key_in_two_scopes_starts_two_runs_that_do_not_block_each_other(site):
    engine, job = await site.engine(), paying(site.world)
    scopes = [engine.scoped(site.scope + "a"), engine.scoped(site.scope + "a:b")]
    starts = [x.run(job, idempotency_key="k") for x in (*scopes, *scopes)]
    assert len({run.id for run in await asyncio.gather(*starts)}) == 2
    assert site.world.effects() == ["send hello"] * 2


async def test_a_refused_append_fails_the_run_and_an_observer_cannot(site):
    def full(batch):
        if has(Append)(batch):
            raise OncewardError("store.full", "No space.")

    engine = await site.engine(on_event=lambda event: 1 / 0)
    engine.store.loses_write = full
    run = await engine.run(paying(site.world))
    assert (run.status, run.error.code, site.world.log) == ("failed", "store.full", [])
    engine.store.loses_write = lambda batch: False
    assert (await engine.resume(run)).status == "parked"


async def test_an_append_that_never_answers_fails_the_run_and_is_harmless_when_late(site):
    engine = await site.engine()
    engine.runtime.timing = replace(engine.runtime.timing, append_timeout=0.4)
    engine.store.hangs = has(Append)
    run = await engine.run(paying(site.world))
    assert (run.status, run.error.code) == ("failed", "workflow.journal_append_timeout")
    with pytest.raises(LeaseLost):
        await engine.store.store.commit(engine.store.held_up[0])
    assert (await (await site.engine()).resume(run)).status == "parked"
    assert site.world.effects() == ["send hello"]


@pytest.mark.parametrize(
    ("kind", "data"), [("hologram", b"{}"), ("begin", b'{"format":99,"created_at":0,"version":""}')]
)
async def test_a_journal_from_the_future_is_refused_and_left_as_it_was(site, kind, data):
    engine = await site.engine()
    run = await engine.run(paying(site.world))
    entry = Entry(1000, run.id, kind, data)
    await engine.store.commit(Batch(site.scope, [Append(run.line, [entry])]))
    with refused("workflow.journal_incompatible"):
        await engine.resume(run)
    assert await engine.runs() == [run]
    await engine.approve(run.gates[0])
    async with working(engine):
        run = await until_status(engine, run, "queued")
        assert "Upgrade Onceward" in run.waiting
    assert site.world.effects() == ["send hello"]


async def test_a_value_over_the_entry_cap_replays_and_one_over_the_limit_runs_again(
    site, monkeypatch
):
    made = []

    @step
    async def make(size: int) -> str:
        made.append(size)
        return "é" * size

    @workflow
    async def large(ctx, size: int) -> int:
        return len(await make(size))

    engine, size = await site.engine(), entries.CHUNK_BYTES
    assert (await engine.resume(await engine.run(large(size)))).output == size
    monkeypatch.setattr(owner, "MAX_VALUE_BYTES", 1000)
    run = await engine.run(large(1000))
    assert run.error.code == "workflow.journal_oversize"
    assert [gate.kind for gate in (await engine.resume(run)).gates] == ["repeat"]
    assert made == [size, 1000]


async def test_a_run_has_a_locator_and_a_path_is_no_run(site):
    engine = await site.engine()
    run = await engine.run(paying(site.world))
    found = await engine.locate(run)
    if site.url.startswith("file"):
        assert "send" in Path(found).read_text()
    elif site.url != "memory:":
        assert shlex.split(found)[:3] == ["onceward", "export", run.id] and "secret" not in found
    with refused("run.not_found"):
        await engine.locate("../../" + run.id)


@pytest.mark.parametrize("fault", ["loses_ack", "loses_write"])
async def test_every_write_can_lose_its_request_or_its_answer(site, fault):
    engine = await site.engine()
    setattr(engine.store, fault, first_try())
    job = paying(site.world)
    queued = await engine.start(job)
    await engine.work(until_idle=True)
    await engine.approve((await engine.get(queued)).gates[0])
    assert (await engine.recover(queued)).output == "paid 5"
    run = await engine.resume(await engine.run(job))
    assert (await engine.cancel(run)).status == "cancelled"
    assert site.world.effects() == ["send hello", "pay 5", "send hello"]
    assert (await engine.gc(older_than=0)).runs == 3 and engine.store.faults > 15
    assert await engine.store.leases([(site.scope, x.line) for x in (queued, run)]) == []


async def test_a_start_whose_answer_is_lost_until_a_worker_has_finished_it(site):
    engine, worker = await site.engine(), await site.engine()

    async def finished_meanwhile(batch):
        engine.store.loses_ack = lambda batch: False
        await worker.work(until_idle=True)
        return True

    engine.store.loses_ack = finished_meanwhile
    run = await engine.start(paying(site.world))
    assert await engine.runs() == [run] and run.status == "parked"
    assert site.world.effects() == ["send hello"]


async def test_a_store_that_fails_is_an_error_and_no_refusal(site):
    engine = await site.engine()
    run = await engine.run(paying(site.world))
    engine.runtime.timing = replace(engine.runtime.timing, append_timeout=0.2)
    engine.store.loses_write = has(Acquire)
    with refused("workflow.journal_append_timeout"):
        await engine.resume(run)
    assert await engine.runs() == [run]


async def test_of_many_decisions_one_wins_and_wakes_the_run_with_it(site):
    engines = [await site.engine() for _ in range(2)]
    run = await engines[0].run(paying(site.world))
    before = await lease_of(engines[0], run)
    decisions = [decide(run.gates[0]) for x in engines for decide in (x.approve, x.deny)]
    outcomes = await asyncio.gather(*decisions, return_exceptions=True)
    codes = sorted(getattr(outcome, "code", "accepted") for outcome in outcomes)
    assert codes == ["accepted", *["gate.already_decided"] * 3]
    after = await lease_of(engines[0], run)
    assert before.due_in is None and after.due_in <= 0 and after.signals == before.signals + 1


async def test_a_decision_that_comes_as_the_run_parks_is_not_lost(site):
    engine, person = await site.engine(), await site.engine()

    async def decide_first(batch):
        if has(Release)(batch) and (gates := await person.gates()):
            await person.approve(gates[0])

    engine.store.loses_write = decide_first
    assert (await engine.run(paying(site.world))).output == "paid 5"


async def test_after_a_gap_in_a_journal_file_a_once_call_waits_at_a_gate(tmp_path, memory):
    url, job = (tmp_path / "store").as_uri(), paying(memory.world)
    async with Engine(url) as engine:
        run = await engine.run(job)
        path = Path(await engine.locate(run))
    kept = [line for line in path.read_text().splitlines(keepends=True) if "send" not in line]
    path.write_text("".join(kept))
    async with Engine(url) as engine:
        (gate,) = (await engine.resume(run)).gates
    assert (gate.kind, gate.tool, memory.world.log) == ("in_doubt", "send", ["send hello"])
