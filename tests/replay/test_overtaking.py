"""A recorded effect does not stand for its call once something else may have replaced its work."""

import asyncio
import contextlib
import time

import pytest

from onceward import Denied, step, workflow
from tests.support.world import until


@pytest.fixture
def slow_charge(log):
    @step
    async def charge() -> None:
        log.append("charging")
        await until(lambda: "let it finish" in log)
        log.append("charged")

    return charge


async def test_a_cancelled_runs_refund_waits_for_the_charge(engine, log, send, slow_charge):
    @workflow
    async def order(ctx) -> None:
        try:
            await slow_charge()
        finally:
            await send("refund")

    running = asyncio.create_task(engine.run(order()))
    await until(lambda: log)
    [run] = await engine.runs()
    cancelling = asyncio.create_task(engine.cancel(run))
    await asyncio.sleep(0.2)
    log.append("let it finish")
    await asyncio.gather(running, cancelling)
    assert log == ["charging", "let it finish", "charged", "refund"]
    [gate] = (await engine.resume(run)).gates
    assert (gate.tool, gate.earlier.differs) == ("charge", ["undone"])


async def test_a_charge_that_ends_after_its_refund_counts_as_undone(engine, log, send, slow_charge):
    @step(effect="read")
    async def check_stock() -> None:
        await until(lambda: log)
        if "refund" not in log:
            raise OSError("The warehouse is down.")

    @workflow
    async def order(ctx) -> None:
        try:
            await asyncio.gather(slow_charge(), check_stock())
        except OSError:
            await send("refund")
            await send("let it finish")
            raise

    run = await engine.run(order())
    assert log[-1] == "charged"
    [gate] = (await engine.resume(run)).gates
    assert (gate.tool, gate.earlier.differs) == ("charge", ["undone"])


async def test_a_refund_after_a_denial_is_shown_before_the_order_ships(engine, log, send):
    @step(approval=True)
    async def ship() -> None:
        log.append("ship")

    @workflow
    async def order(ctx) -> None:
        await send("charge")
        try:
            await ship()
        except Denied:
            await send("refund")

    run = await engine.run(order())
    await engine.deny(run.gates[0])
    run = await engine.resume(await engine.recover(run))
    assert (run.status, log) == ("completed", ["charge", "refund"])
    [gate] = (await engine.resume(run, redo="ship")).gates
    assert (gate.kind, gate.earlier.arguments) == ("repeat", {"text": "refund"})


async def test_an_item_that_changes_and_changes_back_is_written_again(engine, log):
    @step(effect="idempotent")
    async def upsert(name: str, text: str) -> None:
        log.append(f"{name}={text}")

    @workflow
    async def sync(ctx, text: str) -> None:
        await ctx.map(lambda item: upsert(*item), [("a", "same"), ("b", text)])

    run = await engine.run(sync("v1"))
    for text in ("v2", "v1", "v1"):
        run = await engine.resume(run, args={"text": text})
    assert log == ["a=same", "b=v1", "b=v2", "b=v1"]


async def test_a_denied_repeat_does_not_let_the_same_call_run_elsewhere(engine, log, send):
    @workflow
    async def flow(ctx, moved: bool) -> None:
        with contextlib.suppress(Denied):
            await (ctx.map(send, ["hello"]) if moved else send("hello"))

    run = await engine.resume(await engine.run(flow(False)), redo="send")
    await engine.deny(run.gates[0])
    run = await engine.resume(await engine.recover(run), args={"moved": True})
    assert ([gate.kind for gate in run.gates], log) == (["repeat"], ["hello"])


@pytest.mark.parametrize("is_listed", [False, True], ids=["gone", "a draft"])
async def test_a_document_that_is_removed_and_comes_back_is_written_again(engine, is_listed):
    source, index = {}, set()

    @step(effect="read")
    async def listing() -> list[str]:
        return sorted(name for name, is_public in source.items() if is_public or is_listed)

    @step(effect="read")
    async def is_public(name: str) -> bool:
        return source[name]

    @step(effect="read")
    async def withdrawn() -> list[str]:
        return sorted(name for name in index if not source[name])

    @step(effect="idempotent")
    async def put(name: str) -> None:
        index.add(name)

    @step(effect="idempotent")
    async def remove(name: str) -> None:
        index.remove(name)

    @workflow
    async def sync(ctx) -> None:
        async def publish(name):
            if await is_public(name):
                await put(name)

        await ctx.map(publish, await listing())
        await ctx.map(remove, await withdrawn())

    run = None
    for night in ("ab", "a", "ab", "a", "ac", "bc", "abc", "b", "abc"):
        source.update({name: name in night for name in "abc"})
        run = await (engine.resume(run, recheck=True) if run else engine.run(sync()))
        assert (run.status, index) == ("completed", set(night))


async def test_an_effect_spares_a_sibling_branch_that_failed_early(engine, log, send):
    news = {"a": 1, "b": 1}

    @step(effect="read")
    async def fetch(name: str) -> int:
        await asyncio.sleep(0.02 * (name == "b"))
        return news[name]

    @workflow
    async def watch(ctx) -> None:
        async def tell(name):
            await send(f"{name} {await fetch(name)}")

        await ctx.map(tell, "ab")

    run = await engine.run(watch())
    del news["a"]
    news.update(b=2)
    run = await engine.resume(run, recheck=True)
    assert (await engine.recover(run, approve=run.gates)).status == "failed"
    news.update(a=1)
    assert ((await engine.resume(run)).status, log) == ("completed", ["a 1", "b 1", "b 2"])


@pytest.mark.parametrize("old_group", ["ended", "still open", "failed"])
async def test_an_item_that_moves_to_another_group_and_back_is_written_again(engine, old_group):
    groups, written = {}, {}

    @step(effect="read")
    async def members(group: str) -> list[str]:
        await asyncio.sleep(0.01 if groups[group] else 0.02 * (old_group == "still open"))
        if old_group == "failed" and not groups[group]:
            raise OSError("The listing is down.")
        return groups[group]

    @step(effect="idempotent")
    async def file_under(group: str, name: str) -> None:
        written[name] = group

    @workflow
    async def sync(ctx) -> None:
        async def file(group):
            await ctx.map(lambda name: file_under(group, name), await members(group))

        await ctx.map(file, "gh")

    run = None
    for home in "ghgh":
        groups.update({group: ["a"] if group == home else [] for group in "gh"})
        run = await (engine.resume(run, recheck=True) if run else engine.run(sync()))
        assert written == {"a": home}


@pytest.mark.parametrize("is_listed_late", [False, True])
async def test_an_item_that_a_stopped_run_removed_is_written_again(engine, is_listed_late):
    source, index, hangs = {"a", "b"}, set(), []

    async def wait_if(name):
        if name in hangs:
            hangs.append("hanging")
            await asyncio.Event().wait()

    @step(effect="read")
    async def listing() -> list[str]:
        await wait_if("listing")
        return sorted(source)

    @step(effect="read")
    async def check(name: str) -> None:
        await wait_if(name)

    @step(effect="read")
    async def withdrawn() -> list[str]:
        await until(lambda: not hangs or "hanging" in hangs)
        return sorted(index - source)

    @step(effect="idempotent")
    async def put(name: str) -> None:
        index.add(name)

    @step(effect="idempotent")
    async def remove(name: str) -> None:
        index.discard(name)

    @workflow
    async def sync(ctx) -> None:
        async def publish(name):
            await check(name)
            await put(name)

        async def add():
            await ctx.map(publish, await listing())

        async def prune():
            await ctx.map(remove, await withdrawn())

        await ctx.parallel(add(), prune())

    run = await engine.run(sync())
    source.remove("a")
    hangs.append("listing" if is_listed_late else "b")
    running = asyncio.create_task(engine.resume(run, recheck=True))
    await until(lambda: "a" not in index)
    await engine.cancel((await engine.runs())[0])
    run = await running
    hangs.clear()
    if is_listed_late:  # Only this run finds out that the item has gone, and it has no effect.
        run = await engine.resume(run, recheck=True)
    source.add("a")
    run = await engine.resume(run, recheck=True)
    assert (run.status, index) == ("completed", {"a", "b"})


@pytest.mark.parametrize("is_first_map_new", [False, True])
async def test_an_effect_spares_the_later_maps_of_a_branch_beside_it(
    engine, log, send, is_first_map_new
):
    news = ["old"]

    @step(effect="pure")
    async def slow(name: str) -> None:
        await until(lambda: news[0] in log)

    @step(effect="read")
    async def fetch() -> str:
        return news[0]

    @step(effect="idempotent")
    async def show(text: str) -> None:
        log.append(text)

    @workflow
    async def flow(ctx) -> None:
        async def mail():
            if await fetch() == "new" or not is_first_map_new:
                await ctx.map(slow, "ab")
            await ctx.map(send, "cd")

        async def headline():
            await show(await fetch())

        await ctx.parallel(mail(), headline())

    run = await engine.run(flow())
    news[0] = "new"
    run = await engine.resume(run, recheck=True)
    assert (run.status, log) == ("completed", ["old", "c", "d", "new"])


async def test_a_cancel_spares_the_items_that_a_refresh_has_not_come_to(engine, log):
    news = {"a": "old", "b": "same"}

    @step(effect="read")
    async def fetch(name: str) -> str:
        await until(lambda: news[name])
        return news[name]

    @step(effect="idempotent")
    async def show(text: str) -> None:
        log.append(text)

    @workflow
    async def flow(ctx) -> None:
        async def one(name):
            await show(await fetch(name))

        await ctx.map(one, "ab")

    run = await engine.run(flow())
    news.update(a="new", b="")
    running = asyncio.create_task(engine.resume(run, recheck=True))
    await until(lambda: "new" in log)
    await engine.cancel((await engine.runs())[0])
    news.update(b="same")
    run = await engine.resume(await running, recheck=True)
    assert (run.status, log) == ("completed", ["old", "same", "new"])


async def test_gc_does_not_make_an_item_that_returns_look_overwritten(engine, log, send):
    names = ["a"]

    @step(effect="read")
    async def listing() -> list[str]:
        return names

    @step(effect="idempotent")
    async def show(name: str) -> None:
        log.append(name)

    @workflow
    async def flow(ctx) -> None:
        await ctx.map(lambda name: send(name) if name == "a" else show(name), await listing())

    run = await engine.run(flow())
    for night in ("ab", "b", "b", "ab"):
        names[:] = night
        run = await engine.resume(run, recheck=True)
        if night == "b":
            assert (await engine.gc(older_than=time.time() - run.created_at)).runs
    assert (run.status, log) == ("completed", ["a", "b"])
