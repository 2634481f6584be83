"""Replay holds on generated programs, under crashes, lost acknowledgements and edits."""

import contextlib
import gc
from collections import Counter

import pytest

from onceward.stores import store_from
from tests.simulation.facts import Violation
from tests.simulation.mutants import MUTANTS
from tests.simulation.programs import STAGED, WAITING
from tests.simulation.world import World, simulate

# Generated programs drop coroutines, as a cancelled workflow does.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


@pytest.fixture(autouse=True)
def _collect_dropped_coroutines():
    yield
    gc.collect()


def test_no_seed_breaks_a_rule():
    counts = sum(map(simulate, range(200)), Counter())
    faults = ["crash before a write", "crash after a write", "lost acknowledgement"]
    gates = ["approval gate", "question gate", "in_doubt gate", "repeat gate"]
    decisions = ["budget gate", "bulk decision", "whole tool", "cancel"]
    revisions = ["edit", "undo", "recheck", "redo"]
    for event in [*faults, *gates, *decisions, *revisions, "recover", "resume", "work"]:
        assert counts[event] >= 20, event
    assert counts["needless gate"] == 0


@pytest.mark.parametrize("seed", [11159, 11584, 17752, 17958, 18561, 19958, 21216, 22245, 23183])
def test_a_seed_that_has_shown_a_fault_breaks_no_rule(seed):
    assert simulate(seed)["needless gate"] == 0


@pytest.mark.parametrize("seed", [1719, 12843, 15179, 25581])
def test_a_warm_seed_that_has_shown_a_fault_breaks_no_rule(seed):
    assert simulate(seed, warm=True)["needless gate"] == 0


def test_no_seed_breaks_a_rule_in_stages_over_the_same_items():
    assert sum((simulate(seed, STAGED) for seed in range(20)), Counter())["needless gate"] == 0


def test_no_seed_breaks_a_rule_where_parked_runs_stay_in_memory():
    counts = sum((simulate(seed, WAITING, warm=True) for seed in range(40)), Counter())
    assert counts["warm wake"] >= 40


def test_a_seed_goes_the_same_way_every_time():
    assert [*map(simulate, range(10))] == [*map(simulate, range(10))]


async def test_no_seed_breaks_a_rule_on_any_store(store_url):
    store = store_from(store_url)
    await store.open()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(store.close)
        for seed in range(3):
            assert (await World(seed, store, speed=500).live())["executions"]


@pytest.mark.parametrize("name", MUTANTS)
def test_it_catches_an_engine_where(name, monkeypatch):
    mutate, kinds, focus = MUTANTS[name]
    mutate(monkeypatch)
    found = set()
    for seed in range(300):
        try:
            simulate(seed, focus)
        except Violation as violation:
            found.add(violation.kind)
        if found.intersection(kinds):
            break
    assert found.intersection(kinds)
