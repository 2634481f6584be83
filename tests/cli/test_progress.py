"""The live tree, and the tally behind it."""

import contextlib
import os
import re

import pytest
from rich.console import Console

from onceward.cli.output import Output
from onceward.cli.tally import MAX_FINISHED, MAX_PHASES, MAX_REASONS, Tally
from onceward.cli.tree import MAX_HEIGHT, LiveTree
from onceward.records import Event, Usage


def turn(type, task, **fields):
    fields = {"label": task, "usage": Usage(1, 3, 4), "value": {"parts": []}} | fields
    return Event(type=type, run_id="r", at=0, kind="model", task=task, **fields)


@pytest.mark.parametrize("phases", [1, 3, 500])
def test_ten_thousand_agents_fit_one_screen_and_a_bounded_memory(phases):
    tree = LiveTree(Output(as_json=False))
    for n in range(10_000):
        tree(turn("started", f"t{n}", phase=f"p{n % phases}"))
    console = Console(width=100)
    assert len(console.render_lines(tree.draw())) <= MAX_HEIGHT
    for n in range(10_000):
        tree(turn("result", f"t{n}", phase=f"p{n % phases}", why="it is new"))
    tally = tree.tally
    assert len(console.render_lines(tree.draw())) <= MAX_HEIGHT
    assert (tally.requests, tally.tokens, tally.reasons.total()) == (10_000, 70_000, 10_000)
    assert len(tally.phases) <= MAX_PHASES and len(tally.reasons) <= MAX_REASONS + 1
    assert all(len(p.finished) <= MAX_FINISHED and not p.active for p in tally.phases.values())


def test_an_agent_is_counted_once_however_many_turns_it_takes():
    tally = Tally()
    assert tally.add(turn("reused", "a", value={"parts": [{"type": "call"}]})) is None
    assert tally.add(turn("reused", "a")).state == "reused"
    row = tally.add(turn("result", "a"))
    assert (row.state, row.reused, row.tokens) == ("done", 2, 7)
    assert +tally.phases[""].states == {"done": 1}


def test_a_terminal_gets_a_tree_with_labels_left_as_text(shell):
    pty = pytest.importorskip("pty")
    shell.write("""
        @workflow
        async def job(ctx) -> str:
            ctx.phase("[bold]review")
            return (await ctx.agent("hello", label="[red]:smile:\\x1b]0;title\\x07")).output
    """)
    reader, terminal = pty.openpty()
    env = shell.env | {"TERM": "xterm", "COLUMNS": "100"}
    process = shell.start("run", "flow.py", stdout=terminal, stderr=terminal, env=env)
    os.close(terminal)
    data = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(reader, 65536):
            data += chunk
    os.close(reader)
    screen = re.sub(r"\x1b\[[\d;?]*\w", "", data.decode())
    assert process.wait() == 0 and "\x1b" not in screen
    assert "└── [bold]review  1 done" in screen
    assert "✓ [red]:smile:\\u001b]0;title\\u0007  done" in screen
    assert screen.splitlines()[-1].startswith("Next: onceward show")
