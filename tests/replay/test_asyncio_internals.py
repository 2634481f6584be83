"""The private parts of asyncio that `replay/loop.py` uses, and that no other file does."""

import asyncio
import contextvars
import dis
import re
from pathlib import Path
from unittest.mock import Mock

import pytest

import onceward
from onceward.replay import loop


def test_no_other_file_uses_a_private_part_of_asyncio():
    private = re.compile(r"asyncio(\.\w+)*\._[a-z]|\._run\(\)|_log_destroy_pending|asyncio\.tasks")
    root = Path(onceward.__file__).parent
    users = [path for path in root.rglob("*.py") if private.search(path.read_text())]
    assert users == [Path(loop.__file__)]


def test_the_running_loop_can_be_swapped():
    stand_in = asyncio.AbstractEventLoop()
    asyncio._set_running_loop(stand_in)
    try:
        assert asyncio.get_running_loop() is asyncio._get_running_loop() is stand_in
    finally:
        asyncio._set_running_loop(None)


def test_a_handle_runs_its_callback_in_its_context():
    variable, context = contextvars.ContextVar("variable"), contextvars.Context()
    asyncio.Handle(variable.set, ("set",), Mock(get_debug=bool), context)._run()
    assert context[variable] == "set"


def test_a_cancelled_timer_tells_its_loop():
    owner = Mock(get_debug=bool)
    timer = asyncio.TimerHandle(1, print, (), owner)
    timer.cancel()
    owner._timer_handle_cancelled.assert_called_once_with(timer)


async def test_sleep_is_known_by_its_callback(monkeypatch):
    running = asyncio.get_running_loop()
    monkeypatch.setattr(running, "call_later", Mock(wraps=running.call_later))
    await asyncio.sleep(0.001)
    assert running.call_later.call_args.args[1] is loop._WAKE_SLEEPER


async def test_a_task_is_woken_by_a_callback_that_only_asks_for_the_result():
    future = asyncio.get_running_loop().create_future()
    task = asyncio.ensure_future(asyncio.wait_for(future, None))
    await asyncio.sleep(0)
    [(wake, _)] = future._callbacks
    future.remove_done_callback(wake)
    future.set_exception(KeyError())
    assert (wake.__name__, type(future._exception)) == ("task_wakeup", KeyError)
    asyncio.get_running_loop().call_soon(wake, loop._Succeeded(future))
    with pytest.raises(KeyError):
        await task


async def test_a_cancel_is_kept_for_a_task_that_waits_for_no_future():
    task = asyncio.ensure_future(asyncio.sleep(0))
    task.cancel()
    assert task._must_cancel is True


async def test_a_task_can_be_dropped_quietly():
    assert asyncio.current_task()._log_destroy_pending is True


def test_as_completed_orders_its_coroutines_with_the_global_set():
    iterator = getattr(asyncio.tasks, "_AsCompletedIterator", None)
    steps = dis.get_instructions(iterator.__init__ if iterator else asyncio.as_completed)
    assert ("LOAD_GLOBAL", "set") in {(step.opname, step.argval) for step in steps}


@pytest.mark.parametrize("name", ["create_connection", "run_in_executor", "add_reader"])
def test_the_loop_refuses_what_does_io(name):
    assert getattr(loop.WorkflowLoop, name) is loop._refuse
