"""Deciding a run's gates and going on with it, in one call."""

import asyncio
from typing import Any

import pytest

from onceward import Engine, OncewardError, step, workflow
from onceward.stores.protocol import Batch, Put, Row, Wake
from onceward.testing import MemoryStore
from tests.support.fleet import Unreliable

paid = []


@step(approval=True)
async def pay(amount: int) -> int:
    paid.append(amount)
    return amount


@workflow
async def purchase(ctx) -> list:
    return await asyncio.gather(ctx.ask("How many?", answer=int), pay(5))


@pytest.fixture
async def engine(store_url):
    paid.clear()
    async with Engine(store_url, owner="ada") as engine:
        yield engine


async def parked(engine):
    run = await engine.run(purchase())
    gates = {gate.kind: gate for gate in run.gates}
    return run, gates["question"], gates["approval"]


async def test_answers_and_approvals_are_stored_and_the_run_goes_on(engine):
    run, question, approval = await parked(engine)
    done = await engine.recover(run, approve=[approval], answer={question.id: 3})
    assert (done.id, done.output, paid) == (run.id, [3, 5], [5])
    decisions = [(await engine.gate(gate)).decision for gate in (question, approval)]
    assert [(d.verdict, d.by) for d in decisions] == [("answer", "ada"), ("approve", "ada")]


async def test_gates_may_be_decided_one_at_a_time_by_the_start_of_their_ids(engine):
    run, question, approval = await parked(engine)
    run = await engine.recover(run.id, approve=approval.id[:8])
    assert (run.status, run.gates, paid) == ("parked", [question], [5])
    assert (await engine.recover(run, answer={question.id: 4})).output == [4, 5]


@pytest.mark.parametrize("length", [20, 8])
async def test_an_answer_that_does_not_fit_changes_nothing(engine, length):
    run, question, approval = await parked(engine)
    with pytest.raises(OncewardError) as refused:
        await engine.recover(run, approve=[approval.id[:length]], answer={question.id: "many"})
    assert refused.value.code == "gate.invalid_answer"
    assert (await engine.get(run), paid) == (run, [])


async def test_an_approval_that_races_a_denial_runs_only_if_it_wins(engine):
    for turns in range(8):

        async def deny(gate, turns=turns):
            for _ in range(turns):
                await asyncio.sleep(0)
            return await engine.deny(gate)

        paid.clear()
        run, _, approval = await parked(engine)
        rivals = engine.recover(run, approve=[approval]), deny(approval)
        outcomes = await asyncio.gather(*rivals, return_exceptions=True)
        [lost] = [outcome for outcome in outcomes if isinstance(outcome, OncewardError)]
        assert lost.code == "gate.already_decided"
        assert paid == ([5] if lost is outcomes[1] else [])


async def test_a_cancellation_just_before_the_claim_stops_the_approved_call(engine):
    async def cancel_first(batch):
        store.loses_write = lambda batch: False
        request = Row("cancel", run.id, b'{"code":"run.cancelled","message":"No."}', 0, run.line)
        await store.store.commit(Batch(engine.scope, [Put(request), Wake(run.line)]))

    run, _, approval = await parked(engine)
    engine.runtime.store = store = Unreliable(engine.store)
    store.loses_write = cancel_first
    assert ((await engine.recover(run, approve=[approval])).status, paid) == ("cancelled", [])


async def test_another_scope_cannot_decide_or_resume_a_run_that_it_was_handed(engine):
    run, _, approval = await parked(engine)
    other = engine.scoped("other")
    for attempt in (other.recover(run, approve=[approval]), other.resume(run)):
        with pytest.raises(OncewardError) as refused:
            await attempt
        assert refused.value.code == "run.not_found"
    assert (await engine.get(run), paid) == (run, [])


async def test_a_decision_whose_acknowledgement_is_lost_counts_once(engine):
    run, question, approval = await parked(engine)
    engine.runtime.store = store = Unreliable(engine.store)
    store.loses_ack = lambda batch: not store.faults
    done = await engine.recover(run, approve=[approval], answer={question.id: 3})
    assert (done.output, paid, store.faults) == ([3, 5], [5], 1)


seen = []


@step(effect="idempotent")
async def publish(word: str) -> None:
    seen.append(f"published {word}")


@workflow
async def announce(ctx, rival: bool) -> None:
    word = await asyncio.wait_for(ctx.ask("Which word?"), 3600 if rival else None)
    seen.append(word)
    await publish(word)


@pytest.mark.parametrize("rival", [False, True])
async def test_an_answer_whose_record_is_lost_was_never_seen(rival):
    def is_record(batch):
        entries = (entry for write in batch.writes for entry in getattr(write, "entries", ()))
        return any(entry.kind == "result" for entry in entries)

    seen.clear()
    store = Unreliable(MemoryStore())
    async with Engine(store, append_timeout=0.2) as engine:
        run = await engine.run(announce(rival))
        store.hangs = is_record
        run = await engine.recover(run, answer={run.gates[0].id: "go"})
        assert (run.error.code, seen) == ("workflow.journal_append_timeout", [])
        store.hangs = lambda batch: False
        assert (await engine.resume(run)).status == "completed"
    assert seen == ["go", "published go"]


@workflow
async def extend(ctx) -> None:
    (await ctx.ask("Which items?", answer=Any)).append("more")


async def test_an_answers_event_shows_it_as_given_whatever_the_workflow_does_with_it():
    shown = []
    async with Engine("memory:", on_event=lambda event: shown.append(str(event.value))) as engine:
        run = await engine.run(extend())
        await engine.recover(run, answer={run.gates[0].id: ["one"]})
    assert set(shown) == {"None", "['one']"}


@pytest.mark.parametrize("type", ["log", "reused"])
async def test_a_task_that_an_observer_starts_is_no_part_of_the_run(type):
    forwarded = []

    def observe(event):
        if event.type == type:
            forwarded.append(asyncio.create_task(asyncio.to_thread(str, event.type)))

    @workflow
    async def logs(ctx) -> None:
        ctx.log("Starting")
        await ctx.now()

    async with Engine("memory:", on_event=observe) as engine:
        await engine.resume(await engine.run(logs()))
    assert set(await asyncio.gather(*forwarded)) == {type}
