"""Going on, in a new process, with runs that have no workflow file."""

import subprocess
import sys

import pytest

TOOLS = '''
from onceward import Agent

@tool(approval=True)
def ship(item: str) -> str:
    """Ship it."""
    note(item)
    return item

clerk = Agent("clerk")
'''
APP = """
from onceward import *
from onceward.toolsets import Workspace
from shop import clerk, ship

async def main():
    async with Engine() as engine:
        print((await {}).id)

if __name__ == "__main__":
    asyncio.run(main())
"""


def start(shell, call):
    shell.write(TOOLS, "shop.py")
    shell.write(APP.format(call), "app.py")
    command = [sys.executable, "app.py"]
    return subprocess.check_output(command, cwd=shell.folder, env=shell.env, text=True).strip()


@pytest.mark.parametrize("allowed", ["tools=[ship]", "tools=[ship], agents=[clerk]"])
def test_resuming_a_script_loads_the_files_of_what_it_was_allowed(shell, allowed):
    source = "await ctx.tool('ship', item='tea')"
    run = start(shell, f"engine.run(Script({source!r}, Allow({allowed}))())")
    shell("approve", shell.json("resume", run, status=3)["gates"][0]["id"])
    assert (shell.json("resume", run)["output"], shell.effects) == ("tea", ["tea"])

    shell.edit("approval=True", "", "shop.py")
    assert "allowed tool ship" in shell("resume", run, status=1).stderr


def test_a_task_with_a_toolset_says_how_to_make_it_resumable(shell):
    run = start(shell, "engine.task('Look around', tools=[Workspace('.')])")
    said = " ".join(shell("resume", run, status=1).stderr.split())
    assert "Agent(name, tools=[...])" in said and "workflow.not_loaded" in said
