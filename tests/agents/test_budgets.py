import asyncio
import subprocess
import sys

import pytest

from onceward import Agent, Budget, OncewardError, step, tool, workflow
from onceward.agents.budget_rows import BUDGET
from onceward.engine.children import Children
from onceward.models.protocol import Reply, Text
from onceward.records import Usage
from onceward.stores import store_from
from onceward.stores.memory import MemoryStore
from onceward.stores.protocol import Query
from onceward.testing import ScriptedModel, call, prompt_of, results_of, turn_of
from onceward.testing.crash import Crashed, CrashingStore
from onceward.toolsets.delegation import Delegation
from tests.support.toolsets import ROOT
from tests.support.world import until

CAP = {"max_tokens": 100}
helper = Agent("budget-helper", settings=CAP)


def costly(script=None):
    """Each request costs exactly one cent: 100 tokens out, and input is free."""

    async def reply(request):
        await asyncio.sleep(0.002)
        said = (script and script(request)) or Text("ok")
        return Reply(tuple(said) if isinstance(said, list) else (said,), usage=Usage(1, 10, 100))

    return ScriptedModel(reply, price=(0, 100))


def delegating(count, **options):
    def script(request):
        if prompt_of(request).startswith("lead") and not results_of(request):
            return [
                call("delegate", agent=helper.name, prompt=f"part {n}", **options)
                for n in range(count)
            ]

    return costly(script)


@workflow
async def spend(ctx, count: int) -> int:
    return len(await ctx.map(lambda n: ctx.agent(f"item {n}", settings=CAP), range(count)))


@pytest.mark.parametrize("answer", [0.3, {"usd": 0.3}])
async def test_a_fan_out_stops_at_one_gate_and_goes_on_when_it_is_answered(engine, answer):
    model = costly()
    async with engine(model) as first:
        run = await first.run(spend(30), budget=Budget(usd=0.1))
        [gate] = run.gates
        assert (run.status, gate.kind, len(model.requests)) == ("parked", "budget", 10)
        for wrong in (0.05, "more", {}, {"usd": 0.01}, {"dollars": 1}, True):
            with pytest.raises(OncewardError, match="still open"):
                await first.answer(gate, wrong)
        assert (await first.resume(run)).gates[0].id == gate.id
        await first.answer(gate, answer)
    async with engine(model) as second:
        run = await second.resume(run)
        assert (run.output, len(model.requests)) == (30, 30)
        run = await second.resume(run, args={"count": 31})
        assert run.gates[0].arguments["limit"] == 0.3
        assert (await second.resume(run, budget=Budget(usd=1))).output == 31
        assert await second.gates() == []


async def test_a_denial_fails_the_calls_and_a_retry_asks_again(engine):
    model = costly()
    async with engine(model) as engine:
        run = await engine.run(spend(5), budget=Budget(tokens=300))
        await engine.deny(run.gates[0])
        run = await engine.resume(run)
        assert (run.status, run.error.code) == ("failed", "gate.denied")
        run = await engine.resume(run)
        assert len(model.requests) == 2
        await engine.answer(run.gates[0], 10_000)
        assert (await engine.resume(run)).output == 5 == len(model.requests)


async def test_the_default_output_cap_is_reserved(engine):
    model = costly()
    async with engine(model) as engine:
        run = await engine.task("hi", budget=Budget(tokens=15_000))
    assert run.gates[0].arguments["needed"] > 16_000 and not model.requests


async def test_dollars_are_refused_for_a_model_with_no_price(engine):
    model = ScriptedModel(["never"])

    @workflow
    async def unpriced(ctx):
        await ctx.agent("hi", model=model)

    async with engine(costly()) as priced:
        run = await priced.run(unpriced(), budget=Budget(usd=1))
    assert run.error.code == "budget.unpriced"
    async with engine(model) as engine:
        with pytest.raises(OncewardError, match=r"budget\.unpriced"):
            await engine.run(spend(1), budget=Budget(usd=1))
    assert not model.requests


@pytest.mark.parametrize(
    "budget", [5, Budget(usd=-1), Budget(usd=float("nan")), Budget(tokens=1.5)]
)
async def test_a_budget_that_is_no_amount_is_refused(engine, budget):
    with pytest.raises(OncewardError, match=r"budget\.invalid"):
        Agent("", budget=budget)
    async with engine(costly()) as engine:
        with pytest.raises(OncewardError, match=r"budget\.invalid"):
            await engine.start(spend(1), budget=budget)


async def test_a_request_lost_in_a_crash_counts(engine, sqlite_url):
    model = costly()

    @workflow
    async def two(ctx) -> float:
        await ctx.agent("a", settings=CAP, label="a")
        return (await ctx.budget()).usd

    async with engine(model, CrashingStore(store_from(sqlite_url), "a")) as engine:
        with pytest.raises(Crashed):
            await engine.run(two(), budget=Budget(usd=0.015))
        run = await engine.recover((await engine.runs())[0])
        assert run.gates[0].kind == "budget" and len(model.requests) == 1
        assert (await engine.report(run)).total.lost.usd == pytest.approx(0.01)
        await engine.answer(run.gates[0], 0.05)
        run = await engine.recover(run)
        assert run.output == pytest.approx(0.03)
        assert (await engine.resume(run, budget=Budget(usd=9))).output == run.output


async def test_an_agents_budget_covers_its_delegates_and_leaves_others_alone(engine):
    model = delegating(10)

    @workflow
    async def both(ctx):
        options = {"tools": [Delegation(helper)], "settings": CAP, "budget": Budget(usd=0.05)}
        await ctx.parallel(ctx.agent("lead", **options), spend(7))

    async with engine(model) as engine:
        run = await engine.run(both())
        assert len(run.gates) == 1 and len(model.requests) == 5 + 7
        run = await engine.resume(run)
        assert len(model.requests) == 5 + 7
        await engine.answer(run.gates[0], 0.12)
        assert (await engine.resume(run)).status == "completed"
        assert len(model.requests) == 12 + 7


async def test_background_agents_spend_from_their_spawners_budget(engine, store_url):
    model = costly()

    @workflow
    async def team(ctx) -> float:
        handles = await ctx.map(lambda n: ctx.spawn(helper, f"part {n}"), range(12))
        await asyncio.gather(*(handle.result() for handle in handles))
        return (await ctx.budget()).spent.usd

    async with engine(model, store_url) as engine:
        run = await engine.run(team(), budget=Budget(usd=0.05))
        await engine.agents.settle()
        assert run.status == "parked" and len(model.requests) == 5
        await engine.answer((await engine.gates())[0], 0.12)
        await engine.work(until_idle=True)
        assert (await engine.get(run)).output == pytest.approx(0.12)
        assert len(model.requests) == 12 and await engine.gates() == []


async def test_a_resume_with_a_higher_budget_frees_the_agents_that_wait_for_it(engine):
    model = costly()

    @workflow
    async def team(ctx) -> int:
        handles = [await ctx.spawn(helper, f"part {n}") for n in range(4)]
        return len([await handle.result() for handle in handles])

    async with engine(model) as engine:
        run = await engine.run(team(), budget=Budget(usd=0.02))
        await engine.agents.settle()
        run = await engine.resume(run, budget=Budget(usd=0.1))
        assert (run.output, len(model.requests), await engine.gates()) == (4, 4, [])


@tool(effect="read")
def look() -> str:
    """Look once more."""
    return "more"


@tool(approval=True)
def begin() -> str:
    """Begin."""
    return "begun"


looker = Agent("budget-looker", tools=[look, begin], settings=CAP, max_turns=50)


def looking():
    return costly(lambda request: call("look" if results_of(request) else "begin"))


@workflow
async def start_lookers(ctx, count: int) -> None:
    await ctx.agent("Plan", settings=CAP, model=costly())
    for _ in range(count):
        await ctx.spawn(looker, "Go")


async def budget_rows(engine):
    return await engine.store.find(engine.scope, Query(BUDGET))


@pytest.mark.parametrize("queued", [False, True])
async def test_agents_keep_what_remains_of_a_deleted_runs_budget(engine, queued, monkeypatch):
    model = looking()
    async with engine(model) as first:
        with monkeypatch.context() as patch:
            if queued:  # As when no worker has the agent yet.
                patch.setattr(Children, "attend", lambda *_: None)
            parent = await first.run(start_lookers(2), budget=Budget(usd=0.1))
            await first.agents.settle()
        assert len(model.requests) == (0 if queued else 2)
    async with engine(model) as later:
        await later.delete(parent)
        await later.gc(older_than=0)
        await later.work(until_idle=True)
        for gate in await later.gates():
            await later.approve(gate)
        await later.work(until_idle=True)
        gates = await later.gates()
        assert len(model.requests) == 9 and [gate.kind for gate in gates] == ["budget"] * 2

        await later.cancel(gates[0].run_id)
        await later.delete(gates[0].run_id)
        await later.answer(gates[1], 0.12)
        await later.work(until_idle=True)
        assert len(model.requests) == 11
        await later.cancel(gates[1].run_id)
        await later.delete(gates[1].run_id)
        assert await budget_rows(later) == []


@workflow
async def write_to(ctx, who: str) -> None:
    await ctx.send(who, "Go")


async def test_unread_mail_keeps_the_budget_of_its_deleted_sender(engine):
    def script(request):
        return None if turn_of(request) else call("begin")

    model = costly(script)
    async with engine(model) as engine:
        await engine.run(start_lookers(1))
        [agent] = await engine.agents.settle()
        sender = await engine.run(write_to(agent.id), budget=Budget(usd=0.05))
        await engine.agents.stop(agent)
        await engine.delete(sender)
        assert len(await budget_rows(engine)) == 1
        await engine.agents.release(agent)
        await engine.gc(older_than=0)
        assert await budget_rows(engine) == []


DYING = """
import asyncio, os, sys
from onceward import Budget, Engine
from onceward.testing import ScriptedModel
from tests.agents.test_budgets import wait_for_helpers

async def die(request):
    if len(model.requests) == 2:
        os._exit(9)
    await asyncio.Event().wait()

async def main():
    async with Engine(sys.argv[1], model=model, lease=1) as engine:
        await engine.run(wait_for_helpers(), budget=Budget(usd=0.025))

model = ScriptedModel(die, price=(0, 100))
asyncio.run(main())
"""


@workflow
async def wait_for_helpers(ctx) -> None:
    for handle in [await ctx.spawn(helper, f"part {n}") for n in range(2)]:
        await handle.result()


async def test_agents_that_died_with_reservations_stop_at_a_gate_and_go_on(engine, sqlite_url):
    assert subprocess.run([sys.executable, "-c", DYING, sqlite_url], cwd=ROOT).returncode == 9
    model = costly()
    async with engine(model) as engine, asyncio.timeout(30):
        while {run.status for run in await engine.runs()} != {"parked"}:
            await engine.work(until_idle=True)
            await asyncio.sleep(0.05)
        gates = await engine.gates()
        assert ([gate.kind for gate in gates], model.requests) == (["budget"] * 2, [])
        await engine.answer(gates[0], 0.04)
        await engine.work(until_idle=True)
        assert [run.status for run in await engine.runs()] == ["completed"] * 3
    assert len(model.requests) == 2


async def test_what_a_run_held_when_it_died_does_not_keep_its_agent_waiting(engine):
    async def freeze(request):
        await asyncio.Event().wait()

    @step(effect="read")
    async def approve_and_watch() -> str:
        [gate] = await later.gates()
        return (await later.recover(gate.run_id, approve=[gate])).gates[0].kind

    @workflow
    async def lead(ctx, plans: bool) -> str:
        await ctx.spawn(looker, "Go")
        if plans:
            await ctx.agent("Plan", settings=CAP, model=frozen)
        return await approve_and_watch()

    store, frozen = MemoryStore(), ScriptedModel(freeze, price=(0, 100))
    async with engine(looking(), store) as first, engine(looking(), store) as later:
        dying = asyncio.create_task(first.run(lead(True), budget=Budget(usd=0.025)))
        await until(lambda: frozen.requests)
        await until(first.gates)
        await first.agents.settle()
        [run] = await first.runs(workflow="lead")
        await store.renew([(first.scope, run.line, 1)], -1)
        async with asyncio.timeout(5):
            assert (await later.resume(run, args={"plans": False})).output == "budget"
        await asyncio.gather(dying, return_exceptions=True)


async def test_what_an_abandoned_request_held_does_not_keep_an_agent_waiting(engine):
    async def freeze(request):
        await asyncio.Event().wait()

    @step(effect="read")
    async def is_planning() -> None:
        await until(lambda: frozen.requests)
        await until(engine.gates)
        await engine.agents.settle()

    @step(effect="read")
    async def approve_and_watch() -> str:
        [gate] = await engine.gates()
        return (await engine.recover(gate.run_id, approve=[gate])).gates[0].kind

    @workflow
    async def lead(ctx) -> str:
        await ctx.spawn(looker, "Go")
        plan = asyncio.ensure_future(ctx.agent("Plan", settings=CAP, model=frozen))
        await is_planning()
        plan.cancel()
        return await approve_and_watch()

    frozen = ScriptedModel(freeze, price=(0, 100))
    async with engine(looking(), MemoryStore()) as engine, asyncio.timeout(5):
        assert (await engine.run(lead(), budget=Budget(usd=0.025))).output == "budget"
