"""A process that has executed runs forks, and the child executes runs of its own."""

import asyncio
import multiprocessing
import os
import subprocess
import sys
import threading
import time

import pytest

from onceward import Engine, run_sync, step, workflow
from onceward.engine import watchdog
from onceward.toolsets import workspace
from onceward.values import adapters

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="This system cannot fork.")


@step(effect="read")
def double(n: int) -> int:
    return 2 * n


@workflow
async def doubles(ctx, n: int) -> int:
    return await double(n)


@workflow
async def loops(ctx) -> None:
    time.sleep(3600)


def holds_in_a_child(check):
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not check()))
    child.start()
    child.join(20)
    child.kill()
    return child.exitcode == 0


def test_a_child_runs_sync_steps_after_its_parent_has(sqlite_url):
    assert run_sync(doubles(1), store=sqlite_url).output == 2
    assert holds_in_a_child(lambda: run_sync(doubles(2), store=sqlite_url).output == 4)


@pytest.mark.parametrize("where", ["a sync step", "an async step"])
async def test_a_step_forks_a_child_that_has_threads_and_a_watchdog_of_its_own(
    sqlite_url, where, monkeypatch
):
    monkeypatch.setattr(watchdog, "MIN_BODY_SECONDS", 0.2)

    async def in_child():
        async with Engine(sqlite_url, lease=0.6) as engine:
            good, bad = await engine.run(doubles(2)), await engine.run(loops())
        return (good.output, bad.error.code) == (4, "workflow.never_yields")

    def fork() -> bool:
        return holds_in_a_child(lambda: asyncio.run(in_child()))

    async def fork_on_the_loop() -> bool:
        return fork()

    forking = step(fork if where == "a sync step" else fork_on_the_loop)

    @workflow
    async def forks(ctx) -> bool:
        await double(1)
        return await forking()

    async with Engine(sqlite_url) as engine:
        assert (await engine.run(forks())).output is True


def test_a_program_ends_although_its_engine_was_never_closed():
    program = f"""
import asyncio
from onceward import Engine
from {__name__} import doubles
async def main():
    engine = await Engine("memory:").__aenter__()
    print((await engine.run(doubles(2))).output)
asyncio.run(main())"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=30) == b"4\n"


def test_an_engine_made_before_the_fork_holds_leases_in_the_childs_name():
    engine = Engine("memory:")

    @step
    async def holder() -> str:
        return (await engine.store.held(""))[0].holder

    @workflow
    async def asks(ctx) -> str:
        return await holder()

    async def use():
        async with engine:
            return (await engine.run(doubles(1))).output, (await engine.run(asks())).output

    def check():
        doubled, name = asyncio.run(use())
        return doubled == 2 and f":{os.getpid()}:" in name

    assert asyncio.run(use())[0] == 2 and holds_in_a_child(check)


@pytest.mark.parametrize("lock", [workspace._changing, adapters._building])
def test_a_child_inherits_no_lock_that_another_thread_held(lock):
    held = threading.Event()

    def hold():
        with lock:
            held.set()
            time.sleep(0.1)

    threading.Thread(target=hold).start()
    held.wait()
    assert holds_in_a_child(lambda: lock.acquire(blocking=False))
