"""What any release stored still opens, and resumes without paying or repeating anything."""

import shutil
from pathlib import Path

import pytest

from onceward import Engine
from tests.formats import flows

VERSIONS = sorted(Path(__file__).parent.glob("v*"))


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def stored(request):
    return request.param


@pytest.fixture(params=["sqlite", "file", "postgres", "mysql", "export"])
def url(request, stored, tmp_path):
    kind = request.param
    if kind == "sqlite":
        return Path(shutil.copy(stored / "sqlite.db", tmp_path))
    if kind == "file":
        return shutil.copytree(stored / "file", tmp_path / "file").as_uri()
    if kind == "export":
        return "memory:"
    url, server = (request.getfixturevalue(f"{kind}_{what}") for what in ("url", "server"))
    server.sql((stored / f"{kind}.sql").read_text(), url.rpartition("/")[2])
    return url


async def test_stored_runs_and_agents_go_on(url, stored):
    model = flows.model()
    flows.effects.clear()
    async with Engine(url, model=model) as engine:
        if url == "memory:":
            await engine.import_((stored / "export.jsonl").read_text().splitlines())
        parked, finished, _ = await engine.runs(workflow="inspection")
        assert (parked.status, finished.status, finished.output) == ("parked", "completed", 2)
        assert (await engine.resume(finished)).output == 2
        assert (model.requests, flows.effects) == ([], [])
        await engine.approve(parked.gates[0])
        assert (await engine.recover(parked)).output == 2
        assert (model.requests, flows.effects) == ([], ["publish"])
        assert (await engine.agents.send("ada", "The code?", wait=True)).output == "3 messages"
        assert model.requests[0].messages[0].parts[0].text == "The code is 7."
