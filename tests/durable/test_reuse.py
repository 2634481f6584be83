"""Which requests a `@durable` function reuses after an edit, and when it stops instead."""

import asyncio
import itertools

import pytest

from onceward import OncewardError, durable, step, workflow
from onceward.testing import Crashed, prompt_of
from tests.durable.agents_of_others import (
    charge,
    note,
)
from tests.durable.asking import ask

CLOCK = itertools.count()


async def test_an_edit_pays_only_for_the_requests_that_changed(shop):
    @durable
    async def chain(topic: str, style: str) -> str:
        return await ask(f"{style} {await ask(topic)}")

    async with shop.engine() as engine:
        run = await engine.run(chain("tides", "short"))
        preview = await engine.resume(run, args={"style": "long"}, dry_run=True)
        assert ([x.kind for x in preview.reused], shop.paid()) == (["model"], 2)
        assert [x.why for x in preview.live] == [
            "prompt changed: 'short <tides>' -> 'long <tides>'"
        ]
        assert [x.name for x in preview.unseen] == ["chain"]
        run = await engine.resume(run, args={"style": "long"})
    assert (run.output, shop.paid()) == ("<long <tides>>", 1)


async def test_identical_requests_are_samples_and_headers_are_no_part_of_a_key(shop):
    shop.provider.reply = lambda _: str(shop.provider.count)

    @durable
    async def sample() -> list[str]:
        return [await ask("Pick", extra_headers={"x-at": str(next(CLOCK))}) for _ in range(3)]

    async with shop.engine() as engine:
        run = await engine.resume(await engine.run(sample()))
    assert (run.output, shop.paid()) == (["1", "2", "3"], 3)


async def test_concurrent_tasks_replay_in_the_order_that_their_replies_first_came(shop):
    first_came = asyncio.Event()

    async def reply(request):
        while prompt_of(request) == "slow" and not first_came.is_set():
            await asyncio.sleep(0.01)
        return prompt_of(request)

    @durable
    async def race() -> str:
        said = []
        for task in asyncio.as_completed([asyncio.create_task(ask(x)) for x in ("slow", "fast")]):
            said.append(await task)
            first_came.set()
        return await ask(" ".join(said)) + await charge(500)

    shop.provider.reply = reply
    async with shop.engine() as engine:
        run = await engine.run(race())
        run = await engine.recover(run, approve=run.gates)
        run = await engine.resume(await engine.resume(run))
    assert (run.output, shop.paid()) == ("fast slowcharged 500", 3)


async def test_a_resume_does_not_wait_for_a_request_that_was_edited_out(shop):
    @durable
    async def each(words: list[str]) -> list[str]:
        return [await ask(word) for word in words]

    async with shop.engine() as engine:
        run = await engine.run(each(["a", "b", "c"]))
        run = await engine.resume(run, args={"words": ["c", "b"]})
    assert (run.output, shop.paid()) == (["<c>", "<b>"], 3)


async def test_a_recovery_gives_the_workflow_what_a_finished_function_returned(shop):
    @durable
    async def stamped() -> str:
        return await charge(1) + await ask(f"It is {next(CLOCK)}")

    @step
    async def publish(text: str) -> None:
        note(text)

    @workflow
    async def flow(ctx) -> str:
        await publish(text := await stamped())
        return text + await ctx.ask("More?")

    async with shop.engine() as engine:
        run = await engine.run(flow())
        run = await engine.recover(run, answer={run.gates[0].id: "!"})
    assert (shop.paid(), shop.effects()) == (1, ["charge 1", run.output.removesuffix("!")])


async def test_a_clock_in_a_prompt_stops_a_recovery_before_it_pays(shop):
    @durable
    async def stamped() -> str:
        return await ask(f"It is {next(CLOCK)}") + await charge(500)

    async with shop.engine() as engine:
        run = await engine.run(stamped())
        run = await engine.recover(run, approve=run.gates)
    assert (run.status, shop.paid(), shop.effects()) == ("diverged", 1, [])
    assert "prompt changed: 'It is " in run.error.message


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("onceward.durable.pace.PATIENCE_SECONDS", 0.4)


async def test_a_clock_stops_the_resume_of_an_unfinished_run_until_it_rechecks(shop, impatient):
    times = "9:05", "five past nine"

    @durable
    async def stamped() -> str:
        return await ask(f"It is {shop.log.read_text()}.")

    @workflow
    async def checked(ctx) -> str:
        return await ctx.ask(await stamped())

    async with shop.engine() as engine:
        shop.log.write_text(times[0])
        run = await engine.run(checked())
        shop.log.write_text(times[1])
        assert (await engine.resume(run, dry_run=True)).error.code == "workflow.diverged"
        run = await engine.resume(run)
        assert (run.status, shop.paid()) == ("diverged", 1)
        assert f"onceward resume {run.id} --recheck" in run.error.message
        run = await engine.resume(await engine.resume(run, recheck=True))
    assert (run.gates[0].message, shop.paid()) == (f"<It is {times[1]}.>", 1)


async def test_the_resume_of_an_ended_run_follows_an_edit_to_a_prompt_file(shop):
    @durable
    async def prompted() -> str:
        return await ask(shop.log.read_text())

    async with shop.engine() as engine:
        shop.log.write_text("Give 3 points.")
        run = await engine.run(prompted())
        shop.log.write_text("Give 5 points.")
        assert ((await engine.resume(run)).output, shop.paid()) == ("<Give 5 points.>", 2)


async def test_numbered_requests_that_a_crash_cut_short_are_no_clock(shop):
    async def reply(request):
        while prompt_of(request) == "Page 0" and len(shop.log.read_text().split()) < 2:
            await asyncio.sleep(0.01)
        return f"<{prompt_of(request)}>"

    async def page(n):
        said = await ask(f"Page {n}")
        note(n)
        return said

    @durable
    async def pages() -> list[str]:
        return await asyncio.gather(*map(page, range(3)))

    shop.provider.reply = reply

    async with shop.engine(crash_at="pages", nth=3) as engine:
        with pytest.raises(Crashed):
            await engine.run(pages())
        run = await engine.resume((await engine.runs())[0])
    assert (run.output, shop.paid()) == (["<Page 0>", "<Page 1>", "<Page 2>"], 4)


@pytest.mark.parametrize("finishes", [True, False])
async def test_keep_is_refused_for_an_edited_request_and_not_for_others(shop, finishes):
    @durable
    async def agent() -> str:
        return await ask(shop.log.with_suffix(".txt").read_text()) + await charge(500)

    async with shop.engine() as engine:
        shop.log.with_suffix(".txt").write_text("Give 3 points.")
        run = await engine.run(agent())
        run = await engine.recover(run, approve=run.gates) if finishes else run
        run = await engine.resume(run, keep=True)
        assert run.status == ("completed" if finishes else "parked")
        shop.log.with_suffix(".txt").write_text("Give 5 points.")
        for options in ({}, {"dry_run": True}, {"recheck": True}):
            with pytest.raises(OncewardError, match=r"@durable function agent.*cannot_keep"):
                await engine.resume(run, keep=True, **options)
        assert ((await engine.runs())[0].id, shop.paid()) == (run.id, 1)
