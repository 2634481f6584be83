"""Onceward's side of each benchmark runs, at tiny sizes, and the reports judge figures rightly."""

import json
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import __main__ as speed
from benchmarks import harness
from benchmarks.features import __main__ as features
from benchmarks.growth import __main__ as growth
from benchmarks.paid import __main__ as paid
from benchmarks.paid.nightly import __main__ as nightly
from benchmarks.speed import chart, report
from benchmarks.speed.plan import WORKLOADS, jobs
from benchmarks.wide import __main__ as wide

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")


@pytest.fixture(autouse=True)
def leave_the_tree_alone(monkeypatch):
    monkeypatch.setattr(harness, "byte_compile", lambda: None)


def test_every_workload_gives_a_figure(tmp_path):
    output = tmp_path / "figures.jsonl"
    options = (
        "--no-peers --stores sqlite --sync normal --repeats 1 --scale 0.01 --nights 2 --output"
    )
    assert speed.main([*options.split(), str(output)]) == 0
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert {row["workload"] for row in rows if "value" in row} == set(WORKLOADS)


def test_the_ratio_is_of_medians_and_against_the_best_durable_peer():
    def rows(workload, subject, variant, *values):
        job = {"sync": "normal", "store": "sqlite", "workload": workload, "n": 20}
        return [job | {"subject": subject, "variant": variant, "value": v} for v in values]

    figures = [
        *rows("fanout", "onceward", "idempotent", 1, 1200, 9000),
        *rows("fanout", "langgraph", "default", 100),
        *rows("fanout", "dbos", "tuned", 10),
        *rows("agent", "onceward", "idempotent", 100),
        *rows("agent", "langgraph", "default", 900),
        *rows("agent", "langgraph", "delta", 400),
        *rows("agent", "openai_agents", "default", 250),
    ]
    compared = list(report.compare(figures))
    assert [(line.peer, line.ratio, line.target) for line in compared] == [
        ("LangGraph", 12, 10),
        ("LangGraph (delta)", 4, 5),
        ("OpenAI Agents", 2.5, 2),
    ]
    text = report.markdown(figures)
    assert (text.count("| met |"), text.count("**missed**")) == (2, 1)
    assert harness.times(12) in ElementTree.fromstring(chart.draw(compared)).itertext()


def test_a_refresh_is_compared_night_by_night_and_the_last_with_the_first():
    job = {"sync": "normal", "store": "sqlite", "workload": "refresh", "n": 100}
    figures = [
        job | {"subject": subject, "variant": variant, "night": night, "value": us, "megabytes": mb}
        for subject, variant, nights in (
            ("onceward", "idempotent", [(0, 200, 8), (1, 50, 10), (30, 60, 14)]),
            ("cocoindex", "default", [(0, 300, 5), (1, 100, 5), (30, 10, 5)]),
        )
        for night, us, mb in nights
    ]
    assert [line.ratio for line in report.compare(figures)] == [1.5, 2]
    assert f"| 60 | {harness.times(1.2)} | 10; 14 | {harness.times(1.4)} |" in report.markdown(
        figures
    )


@pytest.mark.parametrize(
    ("wanted", "chosen"),
    [
        (["absurd"], ["absurd:tuned"]),
        (["absurd:default", "onceward:once"], ["onceward:once", "absurd:default"]),
        (["langgraph"], ["langgraph:default", "langgraph:pool"]),
    ],
)
def test_subjects_are_picked_by_name_or_variant(wanted, chosen):
    picked = jobs(["normal"], ["postgres"], ["many"], wanted)
    assert [f"{job.subject}:{job.variant}" for job in picked] == chosen


def test_growth_gives_a_ratio_for_work_and_for_watchers(tmp_path, capsys):
    options = "messages/run watchers/paced --size 2 --repeats 1 --output"
    assert growth.main([*options.split(), str(tmp_path / "growth.jsonl")]) == 0
    printed = capsys.readouterr().out
    assert "from a run | 2; 20 |" in printed
    assert "| Steps of 5 ms |" in printed


def test_a_feature_comes_out_alike_through_each_interface(tmp_path):
    command = sys.executable, "benchmarks.features.interfaces", "keep/all", 2
    [row] = harness.rows_of(*command, folder=tmp_path)
    assert row.keys() == features.INTERFACES.keys(), row
    rows = [{"case": "keep/all", "n": n} | dict.fromkeys(row, n * n) for n in (2, 20)]
    assert features.markdown(rows).endswith(f"| {harness.times(100)} |")


@pytest.mark.parametrize(("event", "least"), [("failed", 4), ("changed", 3)])
def test_onceward_pays_the_least_possible(event, least):
    row = paid.measure("onceward:resume", event, sys.executable, {}, items=5, settle=0)
    assert row == {"paid": least, "least": least, "right": True}


def test_a_scheduled_tick_pays_and_writes_only_what_changed():
    row = nightly.measure("onceward:schedule", sys.executable, 40)
    assert (row["paid"], row["batches"], row["written"], row["right"]) == (80, 3, 45, True)
    assert row["reported"] == pytest.approx(row["usd"])


def test_wide_cases_run_at_two_sizes(tmp_path, capsys):
    cases = ["branches/nested", "resume/recheck", "cli/tree", "scripts/calls", "workspace/tree"]
    assert wide.main([*cases, "--scale", "0.001", "--output", str(tmp_path / "wide.jsonl")]) == 0
    assert capsys.readouterr().out.count("| 2; 20 |") == 11
