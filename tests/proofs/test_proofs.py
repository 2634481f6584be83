"""A small sample of each proof. `python -m tests.proofs` runs them at full size."""

import pytest

from tests.proofs import neighbours, network, proofs
from tests.proofs.stage import staged


@pytest.mark.parametrize(
    ("proof", "size", "store"),
    [
        (proofs.kills, 6, "sqlite"),
        (proofs.kills, 4, "postgres"),
        (proofs.double_resumes, 3, "sqlite"),
        (proofs.double_resumes, 2, "postgres"),
        (proofs.decision_races, 3, "sqlite"),
        (proofs.decision_races, 2, "postgres"),
        (proofs.frozen_owners, 2, "postgres"),
        (proofs.long_tool, 2, "sqlite"),
        (proofs.poison, 2, "sqlite"),
        (proofs.fleet, 80, "sqlite"),
    ],
)
async def test_real_processes_repeat_no_effect_and_lose_no_run(proof, size, store, request):
    async with staged(request.getfixturevalue(f"{store}_url")) as stage:
        assert await proof(stage, size)


async def test_a_fleet_outlives_kills_freezes_and_restarts(postgres_server, postgres_url):
    async with staged(postgres_url, postgres_server) as stage:
        seen = await proofs.fleet(stage, 100)
    assert seen["freezes"] and seen["restarts"] and seen["kills"] and seen["completed"]


def test_bad_runs_and_partitions_fail_no_run_of_another_tenant(postgres_server):
    if reason := network.why_unavailable():
        pytest.skip(reason)
    seen = neighbours.trial(size=40, lease=2)
    assert seen["completed"] + seen.get("in doubt", 0) == 40
    assert (seen["brief_partition"], seen["long_partition"]) == (1, 2)
    assert seen["to end"]["all"]["runs"] == seen["completed"]
