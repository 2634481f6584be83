"""The commands, the shipped example, and small samples of the proofs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from onceward.testing import call, prompt_of, results_of
from tests.agents import costs, mail_proof

TEAM = Path(__file__).parents[2] / "examples" / "team.py"
ERRAND = """
import asyncio
from onceward import Agent, tool, workflow

@tool
async def deliver() -> str:
    await asyncio.sleep(0.3)
    return "delivered"

courier = Agent("courier", tools=[deliver])

@workflow
async def errand(ctx):
    await ctx.spawn(courier, "Go.", name="Cy")
"""


@pytest.fixture
def onceward(provider, tmp_path):
    def command(*words, status=0):
        line = [sys.executable, "-m", "onceward", *words, "--json"]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr[-2000:]
        command.said = done.stderr
        return json.loads(done.stdout)

    return command


def test_the_team_is_continued_by_a_later_command(onceward, provider):
    def reply(request):
        if "You lead" not in request.instructions or len(request.messages) == 1:
            return f"answer {len(request.messages) // 2 + 1}"
        if not (results := results_of(request)):
            return call("send_message", to="planner", text=prompt_of(request))
        return call("read_task", agent="planner", wait=True) if "Sent" in results[0] else results[0]

    provider.reply = reply
    assert onceward("run", TEAM, "--args", '{"goal": "Move."}')["output"] == "answer 1"
    assert [agent["name"] for agent in onceward("agents")] == ["lead", "critic", "planner"]
    assert onceward("send", "Lead", "Faster.", "--wait")["output"].endswith("answer 2")
    assert "Did you mean 'critic'" in onceward("send", "critik", "?", status=1)["error"]["message"]


def test_run_sees_its_agents_through_and_send_says_when_mail_waits(onceward, provider, tmp_path):
    provider.reply = lambda r: results_of(r)[0] if results_of(r) else call("deliver")
    (tmp_path / "errand.py").write_text(ERRAND)
    onceward("run", "errand.py")
    assert onceward("agents")[0]["output"] == "delivered"
    assert onceward("send", "cy", "Again.")["status"] == "queued"
    assert "The message is waiting" in onceward.said and provider.count == 2
    assert onceward("agents", "--release", "cy")["status"] == "cancelled"
    assert onceward("agents") == []


def test_mail_survives_killed_workers(sqlite_url):
    counted = mail_proof.prove(60, 3, sqlite_url, kill_every=1.0)
    assert counted["delivered"] == 60 and counted["kills"]


def test_a_crowd_of_agents_is_served_at_once(sqlite_url):
    counted = costs.crowd(sqlite_url, 50)
    assert counted["run"].startswith("completed 50 ")
    assert (counted["requests"], counted["at once"]) == (100, 50)
