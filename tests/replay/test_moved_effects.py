"""Which earlier execution a call may be repeating, when calls come and go or change branch."""

import pytest

from onceward import workflow


@pytest.fixture
def jobs(send):
    @workflow
    async def jobs(ctx, texts: list[str]) -> None:
        await ctx.parallel([send(text) for text in texts])

    return jobs


@pytest.fixture
def items(send):
    @workflow
    async def items(ctx, texts: dict[str, str]) -> None:
        await ctx.map(lambda name: send(texts[name]), texts)

    return items


def shown(run):
    return {gate.arguments["text"]: gate.earlier.arguments["text"] for gate in run.gates}


async def test_a_job_that_is_put_first_lets_no_other_run_again(engine, jobs, log):
    run = await engine.run(jobs(["a", "b"]))
    run = await engine.resume(run, args={"texts": ["new", "a", "b"]})
    assert (shown(run), sorted(log)) == ({"new": "a", "a": "a", "b": "b"}, ["a", "b"])
    await engine.decide_all(run.gates, "reuse")
    await engine.decide_all(await engine.gates(), "approve")
    assert (await engine.resume(run)).status == "completed"
    assert sorted(log) == ["a", "b", "new"]


async def test_a_job_that_is_moved_and_reworded_waits_at_a_gate(engine, jobs, log):
    run = await engine.run(jobs(["Dear Ada"]))
    run = await engine.resume(run, args={"texts": ["Hello Bob", "Dear Ada,"]})
    assert (shown(run)["Dear Ada,"], log) == ("Dear Ada", ["Dear Ada"])


@pytest.mark.parametrize(
    ("old", "inserted", "reworded"),
    [
        ("Ship order 1", "Ship order 12", "Ship order 1 today"),
        ("Ship order 1", "Ship order 1 to the depot, then call them", "Ship order 1 now"),
        ("Hi Ada, it is ready", "His radar, in its tidy case, is here already", "Ada, it is done"),
        ("订单已发货", "请先付款", "您的订单已经发货"),
    ],
)
async def test_a_call_put_before_a_reworded_one_does_not_take_its_gate(
    engine, send, log, old, inserted, reworded
):
    @workflow
    async def in_turn(ctx, texts: list[str]) -> None:
        for text in texts:
            await send(text)

    run = await engine.run(in_turn([old]))
    run = await engine.resume(run, args={"texts": [inserted, reworded]})
    await engine.approve(run.gates[0])
    run = await engine.resume(run)
    assert (shown(run), log) == ({reworded: old}, [old, inserted])


async def test_an_effect_that_another_item_now_makes_waits_at_a_gate(engine, items, log):
    run = await engine.run(items({"x": "a"}))
    run = await engine.resume(run, args={"texts": {"x": "b", "y": "a"}})
    assert (shown(run), log) == ({"b": "a", "a": "a"}, ["a"])


async def test_removed_items_are_asked_about_once(engine, items, log):
    run = await engine.run(items({"a": "a", "b": "b"}))
    run = await engine.resume(run, args={"texts": {"c": "c", "d": "d"}})
    assert sorted(shown(run).values()) == ["a", "b"]
    await engine.decide_all(run.gates, "approve")
    assert (await engine.resume(run)).status == "completed"
    run = await engine.resume(run, args={"texts": {"c": "c", "d": "d", "e": "e"}})
    assert (run.status, sorted(log)) == ("completed", list("abcde"))
    run = await engine.resume(run, args={"texts": {"a": "a, reworded", "f": "b"}})
    assert (shown(run), len(log)) == ({"a, reworded": "a", "b": "b"}, 5)
