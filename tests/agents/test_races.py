"""Repeats, names and notices, where something else happens in between."""

import asyncio

import pytest

from onceward import Agent, Engine, OncewardError, tool, workflow
from onceward.stores.protocol import Query, Unavailable
from onceward.testing import ScriptedModel, call, prompt_of, results_of
from onceward.toolsets import Delegation

paid = []


@tool
def settle() -> str:
    paid.append(1)
    return "paid"


payer = Agent("payer", tools=[settle])
manager = Agent("manager", tools=[Delegation(payer)])


def reply(request):
    if results_of(request) or not prompt_of(request).startswith("pay"):
        return "done"
    if request.tools[0].name == "settle":
        return call("settle")
    return call("delegate", agent="payer", prompt="pay", background=True)


@workflow
async def engage(ctx, who: str, prompt: str) -> str:
    if who == "nobody":
        return ""
    return (await ctx.spawn({"payer": payer, "manager": manager}[who], prompt, name="Ada")).id


@workflow
async def write(ctx) -> str:
    return (await ctx.send("Ada", "hello")).id


@pytest.fixture
async def engine():
    paid.clear()
    async with Engine("memory:", model=ScriptedModel(reply)) as engine:
        yield engine


async def settled(engine, running):
    run = await running
    await engine.agents.settle()
    return run


@pytest.mark.parametrize(
    ("who", "gone"),
    [("manager", "nothing"), ("payer", "its task"), ("payer", "the agent"), ("payer", "the run")],
)
async def test_an_edited_spawn_asks_before_an_effect_can_repeat(engine, who, gone):
    run = await settled(engine, engine.run(engage(who, "pay")))
    if gone in ("its task", "the agent"):
        await engine.delete((await engine.agents.poll("ada")).run_id)
    if gone == "the agent":
        await engine.agents.release("ada")
    if gone == "the run":
        first, run = run, await engine.resume(run, args={"who": "nobody"})
        await engine.delete(first)
    run = await settled(engine, engine.resume(run, args={"who": who, "prompt": "pay now"}))
    assert ([gate.kind for gate in run.gates], paid) == (["repeat"], [1])


async def test_an_edited_spawn_does_not_ask_when_nothing_acted(engine):
    run = await settled(engine, engine.run(engage("manager", "hello")))
    assert (await engine.resume(run, args={"prompt": "hi"})).status == "completed"


def before_next(monkeypatch, store, method, when, action):
    plain = getattr(store, method)

    async def interrupted(*arguments):
        if when(*arguments):
            monkeypatch.setattr(store, method, plain)
            await action(*arguments)
        return await plain(*arguments)

    monkeypatch.setattr(store, method, interrupted)


def has_mail(batch):
    return any(getattr(getattr(w, "row", None), "kind", "") == "mail" for w in batch.writes)


@pytest.mark.parametrize("sender", ["engine", "workflow"])
@pytest.mark.parametrize("moment", ["get", "commit"])
async def test_a_send_follows_a_name_that_moves_before_its_write(
    engine, monkeypatch, sender, moment
):
    old, new = (await settled(engine, engine.run(engage("payer", "hi")))).output, []

    async def move(*_):
        new.append((await engine.run(engage("payer", "hi"))).output)

    when = has_mail if moment == "commit" else lambda scope, kind, key: key == old
    before_next(monkeypatch, engine.store, moment, when, move)
    if sender == "engine":
        assert [(await engine.agents.send("ada", "hello")).id] == new
    else:
        assert [(await engine.run(write())).output] == new


async def test_a_lost_acknowledgement_does_not_send_to_the_names_next_agent(engine, monkeypatch):
    old = (await settled(engine, engine.run(engage("payer", "hi")))).output

    async def land_and_move(batch):
        await engine.store.commit(batch)
        await engine.work(until_idle=True)
        await settled(engine, engine.run(engage("payer", "hi")))
        raise Unavailable("The connection dropped.")

    before_next(monkeypatch, engine.store, "commit", has_mail, land_and_move)
    assert (await engine.agents.send("ada", "hello")).id == old


async def test_a_send_fails_once_a_release_has_begun(engine, monkeypatch):
    await settled(engine, engine.run(engage("payer", "hi")))
    await engine.agents.send("ada", "queued, with no worker")

    async def send(_):
        with pytest.raises(OncewardError, match=r"agent\.not_found"):
            await engine.agents.send("ada", "too late")
        refused.append(True)

    commits, refused = iter([False, True]), []
    before_next(monkeypatch, engine.store, "commit", lambda _: next(commits), send)
    await engine.agents.release("ada")
    assert refused and await engine.agents.list() == []


async def test_a_release_keeps_to_its_agent_when_the_name_moves(engine, monkeypatch):
    old, new = (await settled(engine, engine.run(engage("payer", "hi")))).output, []

    async def move(_):
        await engine.agents.send(old, "hello", wait=True)
        new.append((await settled(engine, engine.run(engage("payer", "hi")))).output)

    before_next(monkeypatch, engine.store, "commit", lambda _: True, move)
    assert (await engine.agents.release("ada")).id == old
    assert [agent.id for agent in await engine.agents.list()] == new


@pytest.mark.parametrize("session", [None, "chat"])
async def test_gc_collects_an_old_notice_and_leaves_an_agents_mail(session):
    go = asyncio.Event()

    async def slowly(request):
        if request.tools[0].name == "settle":
            await go.wait()
        return reply(request)

    async with Engine("memory:", model=ScriptedModel(slowly)) as engine:
        await engine.task(manager, "pay", session=session)
        go.set()
        [agent] = await settled(engine, engine.agents.list())
        await engine.agents.send(agent, "unread")
        assert (await engine.gc(older_than=3600)).notices == 0
        assert (await engine.gc(older_than=0, dry_run=True)).notices == 1
        assert (await engine.gc(older_than=0)).notices == 1
        assert [row.parent for row in await engine.store.find("default", Query("mail"))] == [
            agent.id
        ]


async def test_gc_leaves_a_notice_for_a_run_that_is_parked_between_two_tasks_of_a_session():
    go, heard = asyncio.Event(), []

    async def slowly(request):
        if request.tools[0].name == "settle":
            await go.wait()
        heard.append(str(request.messages))
        return reply(request)

    @workflow
    async def patient(ctx):
        await ctx.agent(manager, "pay", session="chat")
        await ctx.ask("Go on?")
        await ctx.agent(manager, "hi", session="chat")

    async with Engine("memory:", model=ScriptedModel(slowly)) as engine:
        run = await engine.run(patient())
        go.set()
        [agent] = await settled(engine, engine.agents.list())
        assert (await engine.gc(older_than=0)).notices == 0
        await engine.recover(run, answer={run.gates[0].id: "yes"})
    assert agent.run_id in heard[-1]
