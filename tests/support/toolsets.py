"""Driving tools from a scripted model, and finding the programs that their tests need."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from onceward import Engine
from onceward.models.protocol import ToolResult
from onceward.testing import ScriptedModel

ROOT = Path(__file__).parents[2]
INSTALL = {
    "mcp-server-git": "pip install mcp-server-git",
    "mcp-server-filesystem": "npm install --no-save @modelcontextprotocol/server-filesystem",
}


def missing(reason):
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def program(name):
    folders = [Path(sys.executable).parent, ROOT / ".venv/bin", ROOT / "node_modules/.bin"]
    path = os.pathsep.join([os.environ["PATH"], *map(str, folders)])
    return shutil.which(name, path=path) or missing(f"{name} is missing. Run: {INSTALL[name]}")


def calling(*turns):
    """A model that takes these turns in every task, and then says "done"."""
    return ScriptedModel(lambda request: [*turns, "done"][len(request.messages) // 2])


def results(model):
    """Every tool result in the model's last conversation."""
    messages = model.requests[-1].messages
    return [part for message in messages for part in message.parts if isinstance(part, ToolResult)]


async def use(tools, *turns):
    """The results that a model gets for these turns."""
    model = calling(*turns)
    async with Engine("memory:", model=model) as engine:
        run = await engine.task("Go", tools=tools)
    assert run.status == "completed", run
    return results(model)


def git(folder, *words, **options):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    command = ["git", "-C", folder, *identity, *words]
    return subprocess.run(command, check=True, capture_output=True, **options).stdout.decode()


def repository(folder):
    folder.mkdir()
    (folder / "notes.txt").write_bytes(b"one\r\ntwo\r\n")
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "Start the notes")
    return folder


def running(word):
    """The live processes whose command line holds `word`."""
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if str(word) in " ".join(process.info["cmdline"] or ())
    ]
