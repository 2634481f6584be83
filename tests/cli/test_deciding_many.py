import os
import pty

import pytest

FLOW = """
@step
async def write(name: str, text: str):
    note(f"{name}={text}")

@workflow
async def main(ctx, b: str = "1"):
    await ctx.map(lambda name: write(name, b if name == "b" else "1"), ["a", "b"])
"""


@pytest.fixture
def parked(shell):
    """A run at two repeat gates, of which the one for "b" has a changed argument."""
    shell.write(FLOW)
    run = shell.json("run", "flow.py")["id"]
    return shell("resume", run, "--redo", "write", "--args", '{"b": "2"}', "--json", status=3)


def test_unchanged_calls_are_reused_and_the_changed_one_is_approved(shell, parked):
    assert "what differs: its arguments (text)" in parked.stderr
    [same] = shell.json("gates", "--unchanged", "--tool", "write")
    reused = shell("reuse", "--all", "--run", same["run_id"])
    assert f"Reused at gate {same['id']}" in reused.stdout
    assert "[gate.call_differs]" in reused.stdout
    assert len(shell.json("approve", "--all", "--kind", "repeat")["decided"]) == 1
    shell("resume", same["run_id"])
    assert sorted(shell.effects) == ["a=1", "b=1", "b=2"]


def test_a_terminal_is_shown_the_gates_and_asked(shell, parked):
    for typed, status, left in ((b"\n", 1, 2), (b"Y\n", 0, 0)):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, typed)
        asked = shell("deny", "--all", stdin=terminal, input=None, status=status).stderr
        os.close(keyboard)
        os.close(terminal)
        assert asked.count("this call:") == 2
        assert "Deny 2 gates (2 repeat)? [y/N]" in asked
        assert len(shell.json("gates")) == left


@pytest.mark.parametrize("line", ["", "abcd --all", "abcd --tool write", "--all --args {}"])
def test_one_gate_and_many_do_not_mix(shell, line):
    assert shell.json("approve", *line.split(), status=2)["error"]["code"] == "cli.usage"


SAGA = """
@step
def act(what: str):
    note(what)
    if what == "ship":
        raise OSError("The warehouse is down.")

@step
def charge():
    note("charge")

@workflow
async def main(ctx):
    await charge()
    try:
        await act("ship")
    finally:
        await act("refund")
"""


def test_a_charge_that_was_refunded_is_shown_as_undone_and_not_reused_in_bulk(shell):
    shell.write(SAGA)
    run = shell.json("run", "flow.py", status=1)["id"]
    assert "a later effect may have undone it" in shell("resume", run, status=3).stderr
    assert "a later effect may have undone it" in shell("gates").stdout
    assert "may have been undone" in shell("reuse", "--all").stdout
