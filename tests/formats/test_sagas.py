"""0.1.0 did not store which effects ran because of a failure. A resume still asks about them."""

from pathlib import Path

import pytest

from onceward import Engine
from tests.formats.sagas import flow

EXPORT = Path(flow.__file__).with_name("export.jsonl").read_text().splitlines()


@pytest.fixture(params=[False, True], ids=["unedited", "edited"])
def edit(request, monkeypatch):
    """After the edit, a replay stops before the failure."""
    if request.param:
        monkeypatch.setattr(flow, "PROMPT", "Pack it well")
    return request.param


@pytest.fixture
async def engine():
    flow.effects.clear()
    async with Engine("memory:", model=flow.model()) as engine:
        await engine.import_(EXPORT)
        yield engine


async def resumed(engine, shape, **options):
    [run] = [run for run in await engine.runs() if run.arguments["shape"] == shape]
    return await engine.resume(run, recheck=shape == "raised", **options)


@pytest.mark.parametrize("shape", [*flow.UNDONE, "flag"])
async def test_a_refunded_order_is_not_shipped_as_paid(engine, shape, edit):
    run = await resumed(engine, shape)
    [gate] = run.gates
    assert (gate.kind, flow.effects) == ("repeat", [])
    assert ("void" if shape == "idempotent" else "refund") in gate.message
    knows_the_block = shape not in (("caught", "flag") if edit else ("flag",))
    assert gate.tool == ("charge" if knows_the_block else "ship")
    run = await engine.recover(run, approve=[gate])
    run = await engine.recover(run, answer={gate.id: "yes" for gate in run.gates})
    assert (run.status, flow.effects) == ("completed", ["charge"] * knows_the_block + ["ship"])


async def test_a_dry_run_shows_the_gate_and_writes_nothing(engine):
    before = [line async for line in engine.export()]
    [planned] = (await resumed(engine, "except", dry_run=True)).live
    assert (planned.name, planned.gate) == ("charge", "repeat")
    assert [line async for line in engine.export()][1:-1] == before[1:-1]


@pytest.mark.parametrize("shape", ["failed", "fan-out"])
async def test_a_failure_that_undid_nothing_opens_no_gate(engine, shape, edit):
    run = await resumed(engine, shape)
    assert run.status == "completed" and "charge" not in flow.effects
