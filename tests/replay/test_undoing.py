"""What a cleanup may have undone, and what a cancelled run's cleanup may wait for."""

import asyncio
import contextlib
from decimal import Decimal

import pytest

from onceward import Agent, Denied, Depends, Engine, step, tool, workflow
from onceward.testing import Crashed, CrashingStore, MemoryStore, ScriptedModel
from tests.support.fleet import refused
from tests.support.world import until


@pytest.fixture
def ship(log):
    @step(effect="read")
    async def ship(order: str) -> None:
        if order == "bad" and "refund bad" not in log:
            raise OSError("The warehouse is down.")

    return ship


@pytest.fixture
def ship_or_refund(ship, send):
    async def ship_or_refund(order):
        try:
            await ship(order)
        except OSError:
            await send(f"refund {order}")
            raise

    return ship_or_refund


async def test_a_refund_undoes_a_charge_in_an_earlier_fork(engine, send, ship_or_refund):
    @workflow
    async def orders(ctx) -> None:
        await ctx.map(lambda order: send(f"charge {order}"), ["bad"])
        await ctx.map(ship_or_refund, ["bad"])

    [gate] = (await engine.resume(await engine.run(orders()))).gates
    assert gate.arguments == {"text": "charge bad"} and "refund bad" in gate.message


@pytest.mark.parametrize("retried", [["good", "bad"], ["good"]])
async def test_a_refund_undoes_nothing_of_another_item(retried, engine, send, ship_or_refund):
    @workflow
    async def orders(ctx, names: list[str]) -> None:
        async def each(order):
            await send(f"charge {order}")
            await ship_or_refund(order)

        await ctx.map(each, names, limit=1)

    run = await engine.run(orders(["good", "bad"]))
    run = await engine.resume(run, args={"names": retried})
    assert [gate.arguments["text"] for gate in run.gates] == ["charge bad"] * ("bad" in retried)


async def test_every_undone_effect_shows_the_refund(engine, send, ship_or_refund):
    @workflow
    async def order(ctx) -> None:
        await send("reserve")
        await send("charge")
        await ship_or_refund("bad")

    run = await engine.resume(await engine.run(order()))
    await engine.approve(run.gates[0])
    [gate] = (await engine.resume(run)).gates
    assert gate.arguments == {"text": "charge"} and "refund bad" in gate.message
    assert not (await engine.decide_all([gate], "reuse")).decided


@pytest.mark.parametrize("cents", [100, 200])
@pytest.mark.parametrize("verdict", ["approve", "reuse"])
async def test_a_refunded_key_is_asked_about_once(verdict, cents, engine, ship_or_refund, log):
    @step(once_per=lambda order: order)
    async def charge(order: str, cents: int) -> None:
        log.append("charge")

    @workflow
    async def order(ctx, cents: int) -> None:
        await charge("bad", cents)
        await ship_or_refund("bad")

    run = await engine.resume(await engine.run(order(100)), args={"cents": cents})
    [gate] = run.gates
    assert "refund bad" in gate.message
    await getattr(engine, verdict)(gate)
    assert (await engine.resume(run)).status == "completed"
    assert (await engine.resume(run, args={"cents": 300})).status == "completed"
    assert log == ["charge", "refund bad"] + ["charge"] * (verdict == "approve")


@pytest.mark.parametrize("wait", ["sleep", "question"])
async def test_a_cancelled_run_waits_for_whatever_its_cleanup_does(wait, send, log):
    @workflow
    async def order(ctx) -> None:
        try:
            await ctx.ask("Ship?")
        finally:
            await (asyncio.sleep(0.2) if wait == "sleep" else ctx.ask("Refund?"))
            await send("refund")

    async with Engine("memory:", park_after=0) as engine:
        run = await engine.cancel(await engine.run(order()))
        for gate in run.gates:
            await engine.answer(gate, "yes")
        while run.status == "parked":
            await asyncio.sleep(0.05)
            run = await engine.recover(run)
    assert (run.status, log) == ("cancelled", ["refund"])


@pytest.mark.parametrize("first", ["denied", "gather", "timeout"])
async def test_a_refund_is_cleanup_after_another_exception_was_caught(first, engine, ship, send):
    async def fail():
        raise KeyError

    async def compensate(ctx):
        with contextlib.suppress(Denied, KeyError, TimeoutError):
            async with asyncio.timeout(0.001 if first == "timeout" else None):
                await (asyncio.gather(fail()) if first == "gather" else ctx.ask("Tell them?"))
        await send("refund bad")

    @workflow
    async def order(ctx) -> None:
        await send("charge")
        try:
            await ship("bad")
        except OSError:
            await compensate(ctx)
            raise

    run = await engine.run(order())
    if first == "denied":
        await engine.deny(run.gates[0])
        run = await engine.recover(run)
    [gate] = (await engine.resume(run)).gates
    assert gate.arguments == {"text": "charge"} and "undone" in gate.earlier.differs


@pytest.mark.parametrize("edit", [{}, {"question": "Anything else?"}, {"address": "good"}])
async def test_an_edit_that_avoids_the_failure_of_a_parked_run_asks(edit, engine, ship, send):
    @workflow
    async def order(ctx, address: str, question: str) -> None:
        await send("charge")
        try:
            await ship(address)
        except OSError:
            await send("refund")
        await ctx.ask(question)

    run = await engine.run(order("bad", "Done?"))
    [planned] = (await engine.resume(run, args=edit, dry_run=True)).live
    [gate] = (await engine.resume(run, args=edit)).gates
    assert gate.kind == planned.gate == ("repeat" if "address" in edit else "question")
    assert ("refund" in gate.message) == ("address" in edit)


@pytest.mark.parametrize("crashes", [False, True])
async def test_a_read_that_saw_a_write_undone_runs_again_once_it_is_back(crashes, ship, log):
    async def has_looked():
        return any(['"name":"look"' in x and '"after"' in x async for x in engine.export()])

    @step(effect="idempotent")
    async def put(state: str, wait=Depends(lambda: has_looked)) -> None:
        log.append(state)
        if state == "refund bad":
            await until(wait)

    @step(effect="read")
    async def look(when: str) -> str:
        await until(lambda: when == "before" or "refund bad" in log)
        log.append(when)
        return [state for state in log if state.endswith("bad")][-1]

    @workflow
    async def order(ctx) -> list[str]:
        await put("charge bad")
        before = await ctx.map(look, ["before"])
        after = asyncio.ensure_future(ctx.map(look, ["after"]))
        try:
            await ship("bad")
        except OSError:
            await put("refund bad")
            await after
            raise
        return [*before, *await after]

    async with Engine(CrashingStore(MemoryStore(), "put", nth=2 * crashes)) as engine:
        with contextlib.suppress(Crashed):
            await engine.run(order())
        run = await engine.resume(await engine.recover((await engine.runs())[0]))
    assert (run.output, log.count("before")) == (["charge bad"] * 2, 1)


async def test_an_answer_in_a_cancelled_runs_cleanup_is_checked_at_once(engine):
    @workflow
    async def order(ctx) -> None:
        try:
            await ctx.ask("Ship?")
        finally:
            await ctx.ask("Refund how much?", answer=Decimal)

    run = await engine.cancel(await engine.run(order()))
    with refused("gate.invalid_answer"):
        await engine.answer(run.gates[0], "12,50")


async def test_an_agent_that_is_spawned_after_a_failure_may_undo_an_effect(ship, send):
    @tool
    async def refund() -> None:
        """The model does not call it, but the workflow's journal cannot know that."""

    clerk = Agent("undoing-clerk", tools=[refund], model=ScriptedModel(["Done."]))

    @workflow
    async def order(ctx) -> None:
        await send("charge")
        try:
            await ship("bad")
        finally:
            await (await ctx.spawn(clerk, "See to it.")).result()

    async with Engine("memory:") as engine:
        [gate] = (await engine.resume(await engine.run(order()))).gates
    assert gate.arguments == {"text": "charge"} and "spawn" in gate.message


@pytest.mark.parametrize(
    ("second", "asked"),
    [
        ("map", ["bad"]),
        ("pipeline", ["bad"]),
        ("fewer items", ["bad", "other"]),
        ("other names", ["bad", "good", "other"]),
        ("parallel", ["bad", "good", "other"]),
    ],
)
async def test_a_refund_spares_what_an_earlier_fork_did_for_its_siblings(
    second, asked, engine, send, ship_or_refund
):
    @workflow
    async def orders(ctx) -> None:
        names = ["good", "bad", "other"]
        await ctx.map(lambda order: send(f"charge {order}"), names)
        if second == "pipeline":
            await ctx.pipeline(names, ship_or_refund)
        elif second == "parallel":
            await ctx.parallel(*map(ship_or_refund, names))
        else:
            key = str.upper if second == "other names" else None
            await ctx.map(ship_or_refund, names[: 2 if second == "fewer items" else 3], key=key)

    run = await engine.resume(await engine.run(orders()))
    assert sorted(gate.arguments["text"] for gate in run.gates) == [f"charge {x}" for x in asked]


async def test_every_refund_of_a_fork_undoes_its_own_items_charge(engine, send):
    @workflow
    async def orders(ctx) -> None:
        async def confirm(order):
            try:
                await ctx.ask(order)
            finally:
                await send(f"refund {order}")

        await ctx.map(lambda order: send(f"charge {order}"), "abc")
        await ctx.map(confirm, "abc")

    run = await engine.resume(await engine.cancel(await engine.run(orders())))
    assert len(run.gates) == 3
    assert all(f"refund {gate.arguments['text'][-1]}" in gate.message for gate in run.gates)


@pytest.mark.parametrize("layout", ["one branch", "two forks"])
@pytest.mark.parametrize("charging", ["approve", "reuse", "idempotent", "keyed"])
async def test_a_keyed_refund_is_asked_about_after_a_second_charge(charging, layout, engine, log):
    options = {"idempotent": {"effect": "idempotent"}, "keyed": {"once_per": lambda order: order}}

    @step(**options.get(charging, {}))
    async def charge(order: str) -> None:
        log.append("charge")

    @step(once_per=lambda order: order)
    async def refund(order: str) -> None:
        log.append("refund")

    @step(effect="read")
    async def reserve() -> None:
        raise OSError("The warehouse is down.")

    async def reserve_or_refund(order):
        try:
            await reserve()
        except OSError:
            await refund(order)
            raise

    @workflow
    async def order(ctx) -> None:
        for stage in (charge, reserve_or_refund):
            await (stage("A") if layout == "one branch" else ctx.map(stage, "A"))

    run = await engine.resume(await engine.run(order()))
    if charging != "idempotent":
        await (engine.reuse if charging == "reuse" else engine.approve)(run.gates[0])
        run = await engine.recover(run)
    if charging != "reuse":
        [gate] = run.gates
        assert (gate.tool, gate.unchanged) == ("refund", False)
        run = await engine.recover(run, approve=[gate])
    assert (run.status, log) == ("failed", ["charge", "refund"] * (1 + (charging != "reuse")))


async def test_a_keyed_step_in_a_finally_block_that_undid_nothing_runs_once(engine, send, log):
    @step(once_per=lambda: "only")
    async def notify() -> None:
        log.append("refund bad")

    @step(effect="read")
    async def reserve() -> None:
        if not log:
            raise OSError("The warehouse is down.")

    @workflow
    async def order(ctx) -> None:
        try:
            await reserve()
            await send("ship")
        finally:
            await notify()

    run = await engine.resume(await engine.run(order()))
    assert (run.status, log) == ("completed", ["refund bad", "ship"])


@pytest.mark.parametrize("made_by", ["this line", "another line"])
async def test_a_refund_undoes_a_key_whose_result_was_only_taken(
    made_by, engine, send, ship_or_refund
):
    @step(once_per=lambda order: order)
    async def charge(order: str, cents: int) -> None:
        """The second call takes the result of the first."""

    @workflow
    async def order(ctx, cents: int, ships: bool) -> None:
        await ctx.map(lambda name: charge(name, cents), ["bad"], key=lambda name: [name, cents])
        if ships:
            await ship_or_refund("bad")

    run = await engine.run(order(1, False))
    if made_by == "this line":
        run = await engine.resume(run, args={"cents": 2, "ships": True})
    else:
        run = await engine.run(order(2, True))
    [gate] = (await engine.resume(run, args={"cents": 3})).gates
    assert gate.tool == "charge" and "refund bad" in gate.message


@pytest.mark.parametrize("changes", [False, True])
async def test_a_question_is_asked_again_if_a_restored_effect_gives_another_result(
    changes, engine, ship_or_refund, log
):
    @step(effect="idempotent")
    async def upload() -> str:
        return "the second link" if changes and log else "the first link"

    @workflow
    async def order(ctx) -> None:
        ctx.log(await upload())
        await ctx.ask("Is the page at that link right?")
        await ship_or_refund("bad")

    run = await engine.run(order())
    run = await engine.resume(await engine.recover(run, answer={run.gates[0].id: "yes"}))
    assert [gate.kind for gate in run.gates] == ["question"] * changes
