"""Resuming a run whose prompt joined another run's task, and resuming that other run."""

import asyncio

import pytest

from onceward import Budget, TaskFailed, tool, workflow
from onceward.agents.messages import NOT_RUN
from onceward.agents.sessions.retries import TAKE_UP, WENT_ON
from onceward.agents.sessions.rows import fetch
from onceward.agents.sessions.tickets import TICKET
from onceward.models.protocol import ModelError, Text
from onceward.stores import store_from
from onceward.stores.protocol import Query
from onceward.testing import FakeClock, ScriptedModel, call, prompt_of
from onceward.testing.crash import Crashed, CrashingStore
from tests.support.served import eventually

FIRST_TURN = ["one", "{}", "signed", "two"]
CODES = {
    "fail": "model.auth",
    "timeout": "agent.timeout",
    "cancel": "session.interrupted",
    "max_turns": "agent.max_turns",
}


@tool(approval=True)
def sign() -> str:
    return "signed"


@tool(effect="read")
def look() -> str:
    return "seen"


@workflow
async def say(ctx, text: str, on_busy: str = "queue", catch: bool = False, options: dict = {}):  # noqa: B006
    try:
        task = ctx.agent(
            text, label="clerk", session="chat", on_busy=on_busy, tools=[sign, look], **options
        )
        return (await task).output
    except TaskFailed as failed:
        if not catch:
            raise
        return failed.result.error.code


class Clerk(ScriptedModel):
    """Has "one" signed, and repeats other prompts. `trouble` is how it first meets "two"."""

    def __init__(self, trouble=None):
        super().__init__(self.reply)
        self.trouble, self.held, self.go = trouble, asyncio.Event(), asyncio.Event()

    async def reply(self, request):
        prompt = prompt_of(request)
        if prompt == "one" and len(request.messages) == 1:
            return call("sign")
        if prompt.startswith("two") and (trouble := self.trouble):
            self.trouble = None
            if trouble in ("fail", "refuse"):
                return ModelError("model.auth" if trouble == "fail" else "model.bad_request", "No.")
            if trouble in ("max_turns", "approval"):
                return call("look" if trouble == "max_turns" else "sign")
            self.held.set()
            await self.go.wait()
        return "re: " + prompt.removeprefix(TAKE_UP)

    @property
    def shown(self):
        parts = (part for message in self.requests[-1].messages for part in message.parts)
        return [part.text for part in parts if isinstance(part, Text)]


async def texts(engine):
    return [turn.text for turn in (await engine.sessions.get("chat")).transcript]


async def is_waiting(engine):
    """Whether a resumed run has come as far as the session's queue."""
    runs = await engine.runs()
    return runs[0].resumed_from and await engine.store.find(engine.scope, Query(TICKET))


def result(run):
    return run.error.code if run.error else run.output


async def steered(engine, model, catch=False, **options):
    """Two ended runs: one whose task met the model's trouble, and one that had steered it."""
    trouble = model.trouble
    limits = {"timeout": {"timeout": 3600}, "max_turns": {"max_turns": 2}}.get(trouble, {})
    holder = await engine.run(say("one", options=limits), **options)
    steerer = await engine.run(say("two", "steer", catch), **options)
    going = asyncio.create_task(engine.recover(holder, approve=holder.gates))
    if trouble == "cancel":
        await model.held.wait()
        await engine.cancel(holder)
    elif trouble == "timeout":
        await model.held.wait()
        engine.clock.advance(3600)
    elif trouble == "interrupt":
        await model.held.wait()
        await engine.run(say("stop", "interrupt"))
    await going
    await engine.work(until_idle=True)
    return await engine.get(holder), await engine.get(steerer)


@pytest.mark.parametrize("catch", [True, False])
async def test_an_interrupt_of_the_joined_task_is_not_retried(engine, catch):
    async with engine(model := Clerk("interrupt")) as engine:
        holder, steerer = await steered(engine, model, catch)
        before = await texts(engine), len(model.requests)
        assert before[0] == [*FIRST_TURN, "stop", "re: two\nstop"]
        assert (await engine.resume(steerer, dry_run=True)).live == []
        runs = [
            steerer,
            await engine.fork(steerer),
            *[await engine.resume(x) for x in (steerer, holder)],
        ]
        assert [result(run) for run in runs] == ["session.interrupted"] * 4
        assert (await texts(engine), len(model.requests)) == before


@pytest.mark.parametrize("catch", [True, False])
@pytest.mark.parametrize("trouble", CODES)
async def test_a_failure_of_the_joined_task_is_retried_without_the_prompt(engine, trouble, catch):
    async with engine(model := Clerk(trouble), clock=FakeClock()) as engine:
        _, steerer = await steered(engine, model, catch)
        assert result(steerer) == CODES[trouble]
        before, paid = await texts(engine), len(model.requests)
        [planned] = (await engine.resume(steerer, dry_run=True)).live
        assert planned.why == "it failed before"

        assert (await engine.fork(steerer)).output == "re: two"
        assert model.shown.count("two") == 1 and await texts(engine) == before

        for _ in range(2):
            assert (await engine.resume(steerer)).output == "re: two"
        reminder = [TAKE_UP + "two"] if trouble == "max_turns" else []
        assert await texts(engine) == [*before, *reminder, "re: two"]
        assert model.shown == ["one", "two", *reminder] and len(model.requests) == paid + 2


async def test_a_retry_after_later_turns_names_the_prompt_that_it_is_for(engine):
    async with engine(model := Clerk("fail")) as engine:
        _, steerer = await steered(engine, model)
        await engine.run(say("three"))
        await engine.resume(steerer)
        assert (await texts(engine))[4:] == ["three", "re: two\nthree", TAKE_UP + "two", "re: two"]


async def test_a_refused_prompt_is_shown_again_as_a_retry(engine):
    async with engine(model := Clerk("refuse")) as engine:
        _, steerer = await steered(engine, model)
        assert (await engine.resume(steerer)).output == "re: two"
        assert model.shown == ["one", TAKE_UP + "two"]


async def test_a_retry_that_fails_too_can_be_retried_after_later_turns(engine):
    async with engine(model := Clerk("fail")) as engine:
        _, steerer = await steered(engine, model)
        model.trouble = "fail"
        assert (await engine.resume(steerer)).status == "failed"
        await engine.run(say("three"))
        assert (await engine.resume(steerer)).output == "re: two"
        assert await texts(engine) == [*FIRST_TURN, "three", "re: two\nthree", WENT_ON, "re: two"]


@pytest.mark.parametrize("trouble", ["fail", "cancel"])
async def test_the_retry_of_the_joined_task_answers_the_run_that_steered_it(engine, trouble):
    async with engine(model := Clerk(trouble)) as engine:
        runs = await steered(engine, model)
        assert [(await engine.resume(run)).output for run in runs] == ["re: two"] * 2
        assert await texts(engine) == [*FIRST_TURN, "re: two"]
        assert len(model.requests) == 3 and (await engine.sessions.get("chat")).run is None


@pytest.mark.parametrize("trouble", ["fail", "max_turns"])
async def test_a_joined_task_that_is_retried_last_adds_only_what_is_new(engine, trouble):
    async with engine(model := Clerk(trouble)) as engine:
        holder, steerer = await steered(engine, model)
        await engine.resume(steerer)
        before = await texts(engine)
        for _ in range(2):
            assert (await engine.resume(holder, args={"options": {}})).output == "re: two"
        assert await texts(engine) == [*before, WENT_ON, "re: two"]


async def test_a_result_that_is_added_late_follows_its_call(engine):
    async with engine(model := Clerk("approval")) as engine:
        holder, steerer = await steered(engine, model)
        await engine.cancel(holder)
        await engine.work(until_idle=True)
        await engine.resume(steerer)
        holder = await engine.resume(holder)
        await engine.recover(holder, approve=holder.gates)
        said = (await texts(engine))[len(FIRST_TURN) :]
        assert said.pop(1).endswith(NOT_RUN)
        assert said == ["{}", TAKE_UP + "two", "re: two", WENT_ON, "{}", "signed", "re: two"]


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("early", [False, True])
async def test_a_run_that_is_cancelled_after_its_prompt_joined_gets_the_answer(
    engine, force, early
):
    async with engine(model := Clerk("wait")) as engine:
        holder, steerer = await engine.run(say("one")), await engine.run(say("two", "steer"))
        going = asyncio.create_task(engine.recover(holder, approve=holder.gates))
        await model.held.wait()
        await engine.cancel(steerer, force=force)
        resumed = [asyncio.create_task(engine.resume(steerer))] if early else []
        if early:
            await eventually(lambda: is_waiting(engine))
        model.go.set()
        await asyncio.gather(going, *resumed)
        await engine.work(until_idle=True)
        assert (await engine.resume(steerer)).output == "re: two"
        assert await texts(engine) == [*FIRST_TURN, "re: two"] and len(model.requests) == 2


async def test_a_run_that_is_cancelled_before_its_prompt_joined_still_says_it(engine):
    async with engine(Clerk()) as engine:
        holder, steerer = await engine.run(say("one")), await engine.run(say("two", "steer"))
        await engine.cancel(steerer)
        await engine.recover(holder, approve=holder.gates)
        assert (await engine.resume(steerer)).output == "re: two"
        assert (await texts(engine))[3:] == ["re: one", "two", "re: two"]


@pytest.mark.parametrize("on_busy", ["steer", "queue"])
async def test_an_edit_replaces_a_prompt_that_still_waits_to_steer(engine, on_busy):
    async with engine(Clerk()) as engine:
        holder, steerer = await engine.run(say("one")), await engine.run(say("two", "steer"))
        steerer = await engine.resume(steerer, args={"text": "three", "on_busy": on_busy})
        await engine.approve(holder.gates[0])
        await engine.work(until_idle=True)
        assert (await engine.get(steerer)).output == "re: three"
        assert "two" not in await texts(engine)


async def test_redoing_a_task_that_steered_asks_again(engine):
    async with engine(model := Clerk()) as engine:
        _, steerer = await steered(engine, model)
        await engine.resume(steerer, redo="clerk")
        assert await texts(engine) == [*FIRST_TURN, "re: two", TAKE_UP + "two", "re: two"]


@pytest.mark.parametrize("at", ["a session", "scripted:test", "add to a session"])
async def test_a_retry_adds_no_prompt_through_a_crash(engine, sqlite_url, at):
    async with engine(model := Clerk("fail")) as first:
        _, steerer = await steered(first, model)
    async with engine(model, CrashingStore(store_from(sqlite_url), at, 1)) as engine:
        with pytest.raises(Crashed):
            await engine.resume(steerer)
        assert (await engine.recover((await engine.runs())[0])).output == "re: two"
        assert await texts(engine) == [*FIRST_TURN, "re: two"]


@pytest.mark.parametrize("at", ["a session", "add to a session"])
async def test_an_interrupt_reaches_the_run_that_steered_through_a_crash(engine, sqlite_url, at):
    async with engine(model := Clerk("wait")) as first:
        holder, steerer = await first.run(say("one")), await first.run(say("two", "steer", True))
        going = asyncio.create_task(first.recover(holder, approve=holder.gates))
        await model.held.wait()
        await asyncio.gather(first.run(say("stop", "interrupt")), going)
    async with engine(model, CrashingStore(store_from(sqlite_url), at, 1)) as engine:
        with pytest.raises(Crashed):
            await engine.recover(steerer)
        for again in (engine.recover, engine.resume):
            assert (await again(steerer)).output == "session.interrupted"
        assert (await texts(engine)).count("two") == 1


async def test_a_steering_prompt_overtakes_those_that_are_queued(engine):
    async with engine(Clerk()) as engine:
        holder, _ = await engine.run(say("one")), await engine.run(say("queued"))
        await engine.run(say("two", "steer"))
        await engine.approve(holder.gates[0])
        await engine.work(until_idle=True)
        assert await texts(engine) == [*FIRST_TURN, "re: two", "queued", "re: queued"]


async def test_an_outcome_moves_with_an_export_and_outlives_the_run_that_gave_it(engine, tmp_path):
    async with engine(model := Clerk()) as one, engine(model, f"sqlite:///{tmp_path}/b.db") as two:
        holder, steerer = await one.run(say("one")), await one.run(say("two", "steer"))
        await one.recover(holder, approve=holder.gates)
        await two.import_(one.export())
        await two.delete(holder)
        assert (await one.gc(older_than=0)).runs == 1
        assert [(await x.recover(steerer)).output for x in (one, two)] == ["re: two"] * 2
        assert len(model.requests) == 2


async def test_a_retry_adds_no_prompt_after_an_export(engine, tmp_path):
    async with (
        engine(model := Clerk("fail")) as one,
        engine(model, f"sqlite:///{tmp_path}/b.db") as two,
    ):
        holder, steerer = await steered(one, model)
        await two.import_(one.export())
        await two.delete(holder)
        await two.resume(steerer)
        assert await texts(two) == [*FIRST_TURN, "re: two"]


@pytest.mark.parametrize("how", ["erase", "delete"])
async def test_an_outcome_goes_with_its_session(engine, tmp_path, how):
    async with engine(model := Clerk(), f"sqlite:///{tmp_path}/gone.db") as engine:
        await steered(engine, model, tags={"user": "ada"})
        if how == "erase":
            await engine.erase(tags={"user": "ada"})
            assert not any(b"re: two" in x.read_bytes() for x in tmp_path.glob("gone.db*"))
        else:
            await engine.gc(older_than=0)
            assert "re: two" in "".join([line async for line in engine.export()])
            stream = (await fetch(engine.store, engine.scope, "chat")).stream
            await engine.sessions.delete("chat")
            assert await engine.store.load(engine.scope, stream) == []
        assert "re: two" not in "".join([line async for line in engine.export()])


async def heard_by_a_parked_task(engine):
    """A run that waits at its second approval, and one whose prompt its task has heard."""
    holder, steerer = await engine.run(say("one")), await engine.run(say("two", "steer"))
    return await engine.recover(holder, approve=holder.gates), steerer


async def finished(engine, run):
    run = await engine.resume(run)
    return await engine.recover(run, approve=run.gates)


@pytest.mark.parametrize("order", ["holder", "steerer", "holder steerer", "steerer holder"])
@pytest.mark.parametrize("prompt", ["waiting", "heard", "heard and cancelled"])
async def test_a_forced_cancel_leaves_what_a_plain_one_does(engine, order, prompt):
    async def outcome(force):
        async with engine(Clerk("approval")) as opened:
            own = opened.scoped(f"forced-{force}")
            if prompt != "waiting":
                holder, steerer = await heard_by_a_parked_task(own)
            else:
                holder, steerer = await own.run(say("one")), await own.run(say("two", "steer"))
            if prompt == "heard and cancelled":
                await own.cancel(steerer)
            await own.cancel(holder, force=force)
            seen = [(await own.recover(steerer)).status, await texts(own)]
            for name in order.split():
                run = await finished(own, holder if name == "holder" else steerer)
                seen += run.output, await texts(own)
            return seen

    forced = await outcome(force=True)
    assert forced[1][:2] == ["one", "{}"] and forced == await outcome(force=False)


async def test_a_prompt_that_an_edit_takes_out_of_its_task_gets_its_own_turn(engine):
    async with engine(Clerk("approval")) as engine:
        holder, steerer = await heard_by_a_parked_task(engine)
        await engine.resume(holder, args={"text": "three"})
        await engine.work(until_idle=True)
        assert (await engine.get(steerer)).output == "re: two"
        assert await texts(engine) == ["three", "re: three", "two", "re: two"]


async def test_a_long_prompt_with_no_reply_is_marked_as_cut_after_a_forced_cancel(engine):
    async with engine(Clerk("approval")) as engine:
        run = await engine.run(say("x" * 20_000), budget=Budget(tokens=1))
        await engine.cancel(run, force=True)
        assert await texts(engine) == ["x" * 16_000 + "\n[The rest of this message was lost.]"]
