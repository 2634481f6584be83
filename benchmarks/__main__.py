"""Measure Onceward beside its peers, and print the ratios and the targets as Markdown.

Each figure comes from a fresh process and an empty store. A run with no options that narrow it
also redraws docs/images/speed.svg. The exit status is 1 if a measurement failed; a missed target
is only reported.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import psutil

from benchmarks import harness
from benchmarks.speed import chart, report
from benchmarks.speed.plan import STORES, SYNCS, WORKLOADS, jobs
from tests.support.databases import Postgres

CHART = harness.ROOT / "docs" / "images" / "speed.svg"


def parse(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    for name, choices in (("workloads", WORKLOADS), ("stores", STORES), ("sync", SYNCS)):
        add(f"--{name}", nargs="+", choices=choices, default=list(choices))
    add("--repeats", type=int, default=5)
    add("--scale", type=float, default=1, help="multiplies every size")
    add("--all", action="store_true", help="add the peers and variants that were never the best")
    add("--no-peers", action="store_true", help="measure Onceward alone")
    harness.add_peers_option(parser)
    add("--output", type=Path, metavar="FILE", help="JSON lines (default: in benchmarks/results)")
    add("--chart", type=Path, metavar="FILE", help="where to draw the chart")
    add("--report", type=Path, metavar="FILE", help="measure nothing, and report on these lines")
    options = parser.parse_args(argv)
    narrowing = ("workloads", "stores", "sync", "repeats", "scale", "no_peers", "report")
    if all(getattr(options, name) == parser.get_default(name) for name in narrowing):
        options.chart = options.chart or CHART
    return options


def slow_sync(stack):
    """The environment in which every sync takes 1 ms longer."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    folder.chmod(0o755)  # PostgreSQL may run as another user.
    library = folder / "slow_fsync.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", library, harness.HERE / "slow_fsync.c"], check=True
    )
    return {"LD_PRELOAD": str(library)}


def start_postgres(stack, environment):
    with patch.dict("os.environ", environment):
        server = stack.enter_context(Postgres())
    if "LD_PRELOAD" in server.log():
        sys.exit(f"PostgreSQL could not load the slow sync:\n{server.log()}")
    return server


def measure(job, n, python, servers, environment):
    with harness.fresh_store(job.store, servers) as (folder, url):
        command = ["benchmarks.speed.workloads", job.subject, job.variant, job.workload, n, url]
        start = time.monotonic()
        with harness.child(python, *command, folder=folder, **environment) as process:
            try:
                value = harness.answer_of(process)
            except harness.ChildFailed as error:
                return {"error": str(error)}
    return {"value": (value - start) * 1e3 if job.workload == "cold" else value}


def run(options, results, stack):
    peers = None if options.no_peers else options.peers_python or harness.install_peers()
    harness.byte_compile()
    environments = {sync: slow_sync(stack) if sync == "slow" else {} for sync in options.sync}
    servers = {sync: {} for sync in options.sync}
    if "postgres" in options.stores:
        for sync, environment in environments.items():
            servers[sync]["postgres"] = start_postgres(stack, environment)
    postgres = servers[options.sync[0]].get("postgres")
    results.add({"machine": harness.describe_machine(peers, postgres)})
    before = psutil.cpu_times()
    selection = options.sync, options.stores, options.workloads
    for repeat in range(options.repeats):
        for job in jobs(*selection, peers=bool(peers), everyone=options.all):
            n = max(1, round(WORKLOADS[job.workload].size * options.scale))
            python = sys.executable if job.subject == "onceward" else peers
            setting = job, n, python, servers[job.sync], environments[job.sync]
            if job.workload == "cold" and repeat == 0:
                measure(*setting)  # Byte-compiles every dependency that it imports.
            results.add(job._asdict() | {"n": n} | measure(*setting))
    results.add({"machine": harness.describe_steal(before)})


def main(argv=None):
    options = parse(argv)
    if path := options.report:
        rows, status = [json.loads(line) for line in path.read_text().splitlines()], 0
    else:
        results = harness.Results("speed", options.output)
        with ExitStack() as stack:
            run(options, results, stack)
        path, rows, status = results.path, results.rows, results.exit_status
    print(report.markdown(rows))
    if compared := [line for line in report.compare(rows) if line.peer]:
        image = options.chart or path.with_suffix(".svg")
        image.parent.mkdir(parents=True, exist_ok=True)
        image.write_text(chart.draw(compared), encoding="utf-8")
        harness.progress(f"Chart: {image}")
    harness.progress(f"Figures: {path}")
    return status


if __name__ == "__main__":
    harness.run(main)
