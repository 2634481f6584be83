"""Ctrl-C, SIGTERM and `cancel`."""

import json
import signal
import sys

import pytest

from tests.support.provider import STALL

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")

STUCK = """
@step(effect="read")
def wait_for_file() -> None:
    note("waiting")
    while not os.path.exists("go"):
        time.sleep(0.02)

@workflow
async def job(ctx) -> str:
    first = await ctx.agent("first")
    second, _ = await asyncio.gather(ctx.agent("second"), wait_for_file())
    return first.output + second.output
"""


def get_stuck(shell, *words):
    """Returns once a sync step and a model request are both in flight, for good."""
    replies = iter(["a", STALL, "b"])
    shell.provider.reply = lambda request: next(replies)
    process = shell.start(*words, "--json")
    shell.wait_until(lambda: shell.provider.count == 2 and shell.effects)
    return process


def test_ctrl_c_abandons_what_is_in_flight_and_keeps_what_was_recorded(shell):
    shell.write(STUCK)
    process = get_stuck(shell, "run", "flow.py")
    process.send_signal(signal.SIGINT)
    out, err = process.communicate(timeout=60)
    id = json.loads(out)["run_id"]
    assert process.returncode == 130
    assert err.splitlines()[-1] == f"Next: onceward resume {id}"
    (shell.folder / "go").touch()
    assert shell("resume", id).stdout == "ab\n"
    assert shell.provider.prompts == ["first", "second", "second"]


def test_sigterm_makes_a_worker_hand_its_run_back(shell):
    shell.write(STUCK)
    queued = shell.json("run", "flow.py", "--queue", "--scope", "acme")
    assert (queued["status"], shell.provider.count) == ("queued", 0)
    worker = get_stuck(shell, "worker", "flow.py", "--all-scopes")
    worker.terminate()
    out, _ = worker.communicate(timeout=60)
    assert (worker.returncode, json.loads(out)) == (0, {"runs": {"queued": 1}})
    (shell.folder / "go").touch()
    assert shell.json("worker", "flow.py", "--until-idle", "--scope", "acme") == {
        "runs": {"completed": 1}
    }
    assert shell.provider.prompts == ["first", "second", "second"]


def test_cancelling_a_parked_run_runs_its_finally_block_in_its_own_folder(shell, tmp_path):
    shell.write("""
        @step(effect="idempotent")
        def clean_up() -> None:
            note("cleaned")

        @workflow
        async def job(ctx) -> int:
            try:
                return await ctx.ask("How many?", answer=int)
            finally:
                await clean_up()
    """)
    run = shell.json("run", "flow.py", status=3)
    assert shell.effects == []
    store = "sqlite:///my café/.onceward/store.db"
    assert shell.json("cancel", run["id"], "--store", store, cwd=tmp_path)["status"] == "cancelled"
    assert shell.effects == ["cleaned"]


def test_a_worker_outlives_an_endless_regular_expression_and_obeys_sigterm(shell):
    shell.write("""
        import re
        from onceward.engine import watchdog

        watchdog.BODY_LEASES, watchdog.MIN_BODY_SECONDS = 0, 0.5

        @workflow
        async def flow(ctx) -> None:
            note("matching")
            re.match("(a+)+$", "a" * 100 + "b")
    """)
    run = shell.json("run", "flow.py", "--queue")
    worker = shell.start("worker", "flow.py")
    shell.wait_until(lambda: shell.effects)
    worker.terminate()
    assert worker.wait(60) == 0
    error = shell.json("show", run["id"])["error"]
    assert error["code"] == "workflow.never_yields" and "re.match" in error["traceback"]


FORKS = """
import multiprocessing

def linger(started):
    started.set()
    time.sleep(60)

@step
def stop_a_child() -> int:
    forking = multiprocessing.get_context("fork")
    child = forking.Process(target=linger, args=[started := forking.Event()])
    child.start()
    started.wait()
    child.terminate()
    child.join(20)
    return child.exitcode

@workflow
async def main(ctx) -> int:
    return await stop_a_child()
"""


def test_a_child_that_a_step_forks_can_be_terminated(shell):
    shell.write(FORKS)
    assert shell.json("run", "flow.py")["output"] == -signal.SIGTERM
