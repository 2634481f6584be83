"""The demo as a user runs it, with its requests counted at the provider."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import time
from collections import Counter

import psutil
import pytest

from onceward import Engine
from onceward.demo.orders import EMAILS
from onceward.testing.scripted import prompt_of
from tests.support.provider import STALL, Provider

COMMAND = [sys.executable, "-m", "onceward.demo"]
NEEDED = 2 * len(EMAILS)


def reply(request):
    kind, _, text = prompt_of(request).partition(": ")
    if kind == "City":
        return json.dumps({"country": f"land of {text}"})
    n = EMAILS.index(text)
    return json.dumps({"customer": "[red]\x1b[2J", "product": "p", "quantity": n, "city": f"c{n}"})


@pytest.fixture
def provider():
    with Provider(reply, latency=(0, 0.03)) as provider:
        yield provider


@pytest.fixture
def place(provider, tmp_path):
    return {"cwd": tmp_path, "env": {**os.environ, **provider.env, "TMPDIR": str(tmp_path)}}


def demo(place, *options):
    return subprocess.run(
        [*COMMAND, *options], stdin=subprocess.DEVNULL, capture_output=True, text=True, **place
    )


def test_its_count_matches_the_providers_and_nothing_is_left(provider, place, tmp_path):
    result = demo(place, "--json")
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    killed, resumed, approved = summary["requests"]
    recorded = killed["paid"] - killed["lost"]
    assert 0 < recorded < NEEDED and 0 <= killed["lost"] <= 2
    assert (resumed["paid"], resumed["reused"]) == (NEEDED - recorded, recorded)
    assert (approved["paid"], approved["reused"]) == (0, NEEDED)
    assert len(Counter(provider.prompts)) == NEEDED
    assert NEEDED <= provider.count <= NEEDED + killed["lost"]
    assert [s["country"] for s in summary["shipments"]] == [f"land of c{n}" for n in range(8)]
    assert summary["shipped"] == len(EMAILS)
    assert "kill -9" in result.stderr and "grants the approval itself" in result.stderr
    assert "Warning" not in result.stderr
    assert "[red]" in result.stderr and "\x1b[2J" not in result.stderr
    assert not provider.rejected and not list(tmp_path.iterdir())


async def test_a_given_store_keeps_the_runs_in_its_scope(place, tmp_path):
    store = f"sqlite:///{tmp_path / 'kept.db'}"
    result = demo(place, "--store", store, "--scope", "shop")
    assert re.search(rf"approved +0 +{NEEDED} +0", result.stdout), result.stderr
    async with Engine(store, scope="shop") as engine:
        statuses = [run.status for run in await engine.runs()]
    assert statuses == ["completed", "superseded", "superseded"]


def test_on_a_terminal_it_asks_and_a_denial_ships_nothing(place):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"maybe\nNo\n")
    try:
        streams = {"stdin": terminal, "stderr": terminal, "stdout": subprocess.PIPE}
        with subprocess.Popen([*COMMAND, "--json"], **streams, **place) as process:
            shown = b""
            while shown.count(b"Ship these?") < 2:
                shown += os.read(keyboard, 65536)
            summary = json.load(process.stdout)
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert (summary["shipped"], summary["requests"][-1]["run"]) == (0, "denied")


def test_ctrl_c_leaves_no_process_and_no_file(provider, place, tmp_path):
    provider.inject(STALL, STALL)
    with subprocess.Popen(COMMAND, stderr=subprocess.PIPE, text=True, **place) as process:
        while provider.count < 2 and process.poll() is None:
            time.sleep(0.02)
        [child] = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert not child.is_running() and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("option", "code"),
    [("--model=local:gone.gguf", "model.not_found"), ("--store=memory:", "demo.store")],
)
def test_a_wrong_option_gets_one_line_and_costs_nothing(provider, place, option, code):
    result = demo(place, option)
    assert (result.returncode, result.stdout, provider.count) == (1, "", 0)
    assert result.stderr.splitlines()[-1].endswith(f"[{code}]")
    assert "Traceback" not in result.stderr
