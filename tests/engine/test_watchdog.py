"""Code that blocks the event loop: a body that never yields, or an `async def` step that blocks."""

import asyncio
import bdb
import contextlib
import inspect
import multiprocessing
import os
import signal
import sys
import threading
import time

import pytest

from onceward import Engine, step, workflow
from onceward.engine import cancelling, watchdog
from onceward.engine.runtime import RUNTIME
from onceward.engine.thread_time import ThreadTimer
from tests.support.fleet import refused, until_status, working
from tests.support.world import until

LEASE = 0.6
lock = threading.Lock()


@pytest.fixture(autouse=True)
def short_limits(monkeypatch):
    monkeypatch.setattr(watchdog, "MIN_BODY_SECONDS", 0.3)
    monkeypatch.setattr(watchdog, "UNWIND_SECONDS", 0.2)


def spins():
    while True:
        pass


def naps():
    while True:
        time.sleep(0.01)


def sleeps():
    time.sleep(3600)


def swallows():
    errors = []
    while True:
        try:
            time.sleep(0.01)
        except BaseException as error:
            errors.append(error)


def swallows_at_every_level():
    while True:
        try:
            while True:
                with contextlib.suppress(BaseException), lock:
                    swallows()
        except BaseException:
            continue


def swallows_and_returns():
    with contextlib.suppress(BaseException):
        naps()


def loops_in_its_cleanup():
    try:
        naps()
    finally:
        naps()


@step(effect="read")
async def one() -> int:
    return 1


@workflow
async def stuck(ctx, how: str) -> str:
    await one()
    globals()[how]()
    return "a wrong result"


@workflow
async def sound(ctx) -> int:
    return await one()


def names_a_line_of(function, failure):
    lines, first = inspect.getsourcelines(function)
    places = (f"{__file__}:{first + n} in {function.__name__}" for n in range(len(lines)))
    return any(place in failure.message for place in places)


async def beside_a_sound_run(how):
    async with Engine("memory:", lease=LEASE) as engine:
        runs = [await engine.start(flow) for flow in (stuck(how), sound())]
        await engine.work(until_idle=True)
        return [await engine.get(run) for run in runs]


@pytest.mark.parametrize(
    ("how", "named", "thread"),
    [
        (spins, spins, "main"),
        (spins, spins, "other"),
        (naps, naps, "other"),
        (sleeps, sleeps, "main"),
        (swallows_at_every_level, swallows, "main"),
        (swallows_at_every_level, swallows, "other"),
        (swallows_and_returns, naps, "main"),
        (loops_in_its_cleanup, naps, "other"),
    ],
)
async def test_a_body_that_never_yields_fails_and_the_worker_goes_on(how, named, thread):
    work, tracer = beside_a_sound_run(how.__name__), sys.gettrace()
    bad, good = await (work if thread == "main" else asyncio.to_thread(asyncio.run, work))
    assert (bad.status, bad.error.code, good.output) == ("failed", "workflow.never_yields", 1)
    assert names_a_line_of(named, bad.error) and "globals()[how]()" in bad.error.traceback
    assert not lock.locked() and sys.gettrace() is tracer


@pytest.mark.parametrize("when", ["at once", "after a step"])
async def test_many_runs_that_loop_leave_the_worker_time_for_others(when):
    events = []

    @workflow
    async def looping(ctx) -> None:
        if when == "after a step":
            await one()
        events.append("loop")
        naps()

    @workflow
    async def neighbour(ctx) -> None:
        for _ in range(3):
            await one()
        events.append("done")

    async with Engine("memory:", lease=LEASE) as engine:
        runs = [await engine.start(looping()) for _ in range(4)]
        await engine.start(neighbour())
        await engine.work(until_idle=True)
        assert {(await engine.get(run)).error.code for run in runs} == {"workflow.never_yields"}
    assert sorted(events[:-1]) == ["done", "loop", "loop", "loop"]


async def test_a_body_that_cannot_be_interrupted_is_failed_while_it_still_blocks(sqlite_url):
    freed = threading.Event()

    @workflow
    async def waits(ctx) -> None:
        freed.wait()

    async def execute():
        async with Engine(sqlite_url, lease=LEASE) as engine:
            return await engine.recover(run)

    async with Engine(sqlite_url) as engine:
        run = await engine.start(waits())
        executing = asyncio.create_task(asyncio.to_thread(asyncio.run, execute()))
        try:
            failed = await until_status(engine, run, "failed")
        finally:
            freed.set()
        assert "in waits" in failed.error.message and await executing == failed


async def test_a_dry_run_and_the_cleanup_of_a_parked_run_are_interrupted_too(memory):
    @workflow
    async def untidy(ctx) -> None:
        try:
            await memory.world.pay(1)
        finally:
            naps()

    engine = await memory.engine(lease=LEASE)
    assert (await engine.run(untidy())).status == "parked"
    run = await engine.run(stuck("naps"))
    with refused("workflow.never_yields"):
        await engine.resume(run, dry_run=True)


async def test_a_run_that_is_cancelled_while_it_loops_ends_as_cancelled(sqlite_url):
    looping, asked = threading.Event(), threading.Event()

    @workflow
    async def loops(ctx) -> None:
        looping.set()
        asked.wait()
        naps()

    async def execute():
        async with Engine(sqlite_url, lease=3) as engine:
            return await engine.run(loops())

    async with Engine(sqlite_url) as engine:
        executing = asyncio.create_task(asyncio.to_thread(asyncio.run, execute()))
        await until(looping.is_set)
        await cancelling.cancel(engine.launcher, (await engine.runs())[0].line, "ada")
        asked.set()
        run = await executing
    assert run.status == "cancelled" and names_a_line_of(naps, run.error)


async def test_a_body_that_spins_over_sleep_0_is_named(memory, monkeypatch):
    monkeypatch.setattr("onceward.replay.loop.MAX_ROUNDS", 100)

    async def polls():
        while True:
            await asyncio.sleep(0)

    @workflow
    async def restless(ctx) -> None:
        await polls()

    run = await (await memory.engine()).run(restless())
    assert run.error.code == "workflow.never_idle" and names_a_line_of(polls, run.error)


async def test_the_limit_is_on_each_stretch_between_awaits(memory):
    @workflow
    async def busy(ctx) -> None:
        for _ in range(12):
            time.sleep(0.05)
            await asyncio.sleep(0)

    assert (await (await memory.engine(lease=LEASE)).run(busy())).status == "completed"


async def test_a_breakpoint_in_a_body_has_no_limit(memory):
    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            time.sleep(0.8)
            self.set_continue()

    @workflow
    async def inspected(ctx) -> int:
        Debugger().set_trace()
        return 1

    assert (await (await memory.engine(lease=LEASE)).run(inspected())).output == 1


def test_a_process_that_was_frozen_in_a_body_does_not_fail_it():
    @workflow
    async def frozen(ctx) -> None:
        for _ in range(20):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGSTOP)
        for _ in range(20):
            time.sleep(0.01)

    async def execute():
        async with Engine("memory:", lease=2.4) as engine:
            return await engine.run(frozen())

    child = forked(lambda: asyncio.run(execute()).status == "completed")
    os.waitpid(child.pid, os.WUNTRACED)
    time.sleep(1.2)
    os.kill(child.pid, signal.SIGCONT)
    assert succeeds(child)


@pytest.mark.parametrize(
    ("passed", "computed", "queued", "counted"),
    [
        pytest.param(0.1, 0.1, 0, 0.1, id="computing"),
        pytest.param(0.1, 0, 0, 0.1, id="sleeping"),
        pytest.param(0.1, 0.01, 0.09, 0.01, id="other processes have the processors"),
        pytest.param(0.4, 0.01, 0, 0.01, id="other threads have the interpreter"),
        pytest.param(60, 0, 0, 0, id="frozen"),
    ],
)
def test_time_that_a_thread_was_denied_does_not_count(
    passed, computed, queued, counted, monkeypatch
):
    monkeypatch.setattr(time, "monotonic", iter([0, passed]).__next__)
    timer = ThreadTimer()
    timer._computed_and_queued = lambda: (computed, queued)
    seconds = timer.lap(0.1)
    monkeypatch.undo()
    assert seconds == pytest.approx(counted)


@contextlib.asynccontextmanager
async def worker_on_a_thread(store, **options):
    stop = threading.Event()

    async def serve():
        async with Engine(store, **options) as engine, working(engine):
            await until(stop.is_set)

    serving = asyncio.create_task(asyncio.to_thread(asyncio.run, serve()))
    try:
        yield
    finally:
        stop.set()
        await serving


async def test_a_step_that_blocks_runs_once_and_the_other_runs_keep_their_leases(site, caplog):
    calls, blocking, freed = [], threading.Event(), threading.Event()

    @step(effect="idempotent")
    async def fetch() -> None:
        calls.append("fetch")
        await until(lambda: "tick" in calls)
        # A transaction that is cut off holds its locks for 5 s, which is longer than this lease.
        heartbeat = RUNTIME.get().heartbeat
        await until(lambda before=heartbeat.renewed_at: heartbeat.renewed_at != before)
        blocking.set()
        freed.wait()

    @step(effect="read", timeout=2)
    async def tick() -> None:
        calls.append("tick")
        await until(freed.is_set)

    @workflow
    async def blocker(ctx) -> None:
        await fetch()

    @workflow
    async def neighbour(ctx) -> None:
        await tick()

    engine = await site.engine()
    runs = [await engine.start(flow()) for flow in (blocker, neighbour)]
    store = site.world.store if site.url == "memory:" else site.url
    async with worker_on_a_thread(store, scope=site.scope, lease=1.5):
        try:
            await until(blocking.is_set)
            async with working(engine):
                await asyncio.sleep(2.2)
        finally:
            freed.set()
        for run in runs:
            assert (await engine.wait(run)).status == "completed"
            assert (await engine.launcher.lease(run.line)).epoch == 1
    assert sorted(calls) == ["fetch", "tick"]
    assert f"The step fetch of run {runs[0].id} has blocked" in caplog.text
    assert "in fetch" in caplog.text


@pytest.mark.parametrize("where", ["body", "step"])
async def test_a_blocked_worker_gives_up_the_runs_that_it_has_not_begun(memory, where, monkeypatch):
    monkeypatch.setattr(watchdog, "SHED_SECONDS", 0.1)
    # A body that used up its slice would let the neighbour begin first.
    monkeypatch.setattr("onceward.replay.replayer.SLICE_SECONDS", 60)
    calls, blocking, freed = [], threading.Event(), threading.Event()

    @step(effect="read")
    async def fetch() -> None:
        blocking.set()
        freed.wait()

    @step(effect="read")
    async def tick() -> None:
        calls.append(threading.get_ident())

    @workflow
    async def blocker(ctx) -> None:
        if where == "body":
            blocking.set()
            freed.wait()
        await fetch()

    @workflow
    async def neighbour(ctx) -> None:
        await tick()

    engine = await memory.engine()
    first, second = [await engine.start(flow()) for flow in (blocker, neighbour)]
    idle = await memory.engine(scope="idle")
    async with working(idle), worker_on_a_thread(memory.world.store, scope=memory.scope):
        try:
            await until(blocking.is_set)
            async with working(engine):
                await until_status(engine, second, "completed")
        finally:
            freed.set()
        assert (await engine.wait(first)).status == "completed"
    assert calls == [threading.get_ident()]


async def test_time_in_which_the_loop_was_blocked_is_not_held_against_the_store(memory):
    async def blocks_the_loop(batch):
        time.sleep(0.15)
        await asyncio.sleep(0.001)

    engine = await memory.engine(append_timeout=0.1)
    engine.store.loses_write = blocks_the_loop
    assert (await engine.run(sound())).output == 1


async def test_a_step_that_blocks_a_worker_for_good_fails_and_holds_no_lease(
    sqlite_url, monkeypatch
):
    monkeypatch.setattr(watchdog, "MIN_STEP_SECONDS", 0)
    threads, freed = [], threading.Event()

    @step(effect="read")
    async def hang() -> None:
        await until(lambda: threads)
        freed.wait()

    @step(effect="read")
    async def linger() -> None:
        threads.append(threading.get_ident())
        await asyncio.sleep(60 if len(threads) == 1 else 0)

    @workflow
    async def hangs(ctx) -> None:
        await hang()

    @workflow
    async def lingers(ctx) -> None:
        await linger()

    async with Engine(sqlite_url) as engine:
        bad, good = [await engine.start(flow()) for flow in (hangs, lingers)]
        async with worker_on_a_thread(sqlite_url, lease=0.3):
            try:
                bad = await until_status(engine, bad, "failed")
                async with working(engine):
                    await until_status(engine, good, "completed")
            finally:
                freed.set()
    assert bad.error.code == "step.blocks_loop" and "The step hang" in bad.error.message
    assert threads[1:] == [threading.get_ident()]


def forked(check):
    context = multiprocessing.get_context("fork")
    child = context.Process(target=lambda: sys.exit(not check()), daemon=True)
    child.start()
    return child


def succeeds(child):
    child.join(30)
    child.kill()
    return child.exitcode == 0
