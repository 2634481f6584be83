"""Measure Onceward beside its peers, and print the ratios and the targets as Markdown.

Each figure comes from a fresh process and an empty store. The exit status is 1 if a measurement
failed; a missed target is only reported.
"""

import argparse
import json
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks import harness
from benchmarks.speed import chart, conditions, report
from benchmarks.speed.plan import NAMES, STORES, SYNCS, WORKLOADS, jobs


def parse(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    for name, choices in (("workloads", WORKLOADS), ("stores", STORES)):
        add(f"--{name}", nargs="+", choices=choices, default=list(choices))
    add("--subjects", nargs="+", default=[], metavar="NAME[:VARIANT]", help=", ".join(NAMES))
    add("--no-peers", dest="subjects", action="store_const", const=["onceward"])
    add("--all", action="store_true", help="add the peers and variants that were never the best")
    add("--sync", nargs="+", choices=SYNCS, default=["normal"], help="`slow` adds 1 ms to each")
    add("--repeats", type=int, default=3)
    add("--scale", type=float, default=1, help="multiplies every size")
    add("--nights", type=int, default=30, help="how often the first repeat of `refresh` refreshes")
    harness.add_peers_option(parser)
    add("--output", type=Path, metavar="FILE", help="JSON lines (default: in benchmarks/results)")
    add("--chart", type=Path, metavar="FILE", help="where to draw the chart")
    add("--report", type=Path, metavar="FILE", help="measure nothing, and report on these lines")
    options = parser.parse_args(argv)
    selection = options.sync, options.stores, options.workloads
    options.jobs = list(jobs(*selection, options.subjects, everyone=options.all))
    for name in options.subjects:
        if not any(jobs(*selection, [name])):
            parser.error(f"{name!r} takes part in none of these workloads on these stores")
    if not options.jobs:
        parser.error("none of these workloads is measured on these stores with this sync")
    if not 1 <= options.nights <= 100:
        parser.error("--nights is from 1 to 100, since each changes another 1% of the documents")
    return options


def measure(job, n, python, servers, environment):
    with harness.fresh_store(job.store, servers) as (folder, url):
        command = ["benchmarks.speed.workloads", job.subject, job.variant, job.workload, n, url]
        start = time.monotonic()
        with harness.child(python, *command, folder=folder, **environment) as process:
            value = harness.answer_of(process)
    return {"value": (value - start) * 1e3 if job.workload == "cold" else value}


def measure_refreshes(job, n, python, nights):
    """The first build, the first refresh and the last. The untimed ones share one process."""
    spans = [(0, 0), (1, 1)] + [(2, nights - 1)] * (nights > 2) + [(nights, nights)] * (nights > 1)
    with harness.fresh_store(job.store, {}) as (folder, _):
        for first, last in spans:
            command = ["benchmarks.speed.refresh", job.subject, n, first, last]
            with harness.child(python, *command, folder=folder) as process:
                figures = harness.answer_of(process, timeout=180 * (last - first + 1))
            if last in (0, 1, nights):
                yield {"night": last} | figures


def start_servers(stack, stores, environment):
    servers = {}
    if stores & {"postgres", "distant"}:
        servers["postgres"] = conditions.start_postgres(stack, environment)
    if "distant" in stores:
        servers["distant"] = stack.enter_context(conditions.DistantPostgres(servers["postgres"]))
    return servers


def run(options, results, stack):
    subjects = {job.subject for job in options.jobs}
    peers = None if subjects == {"onceward"} else options.peers_python or harness.install_peers()
    restate = {"RESTATE_SERVER": harness.install_restate(peers)} if "restate" in subjects else {}
    harness.byte_compile()
    environments, servers = {}, {}
    for sync in options.sync:
        environments[sync] = restate | (conditions.slow_sync(stack) if sync == "slow" else {})
        stores = {job.store for job in options.jobs if job.sync == sync}
        servers[sync] = start_servers(stack, stores, environments[sync])
    postgres = servers[options.sync[0]].get("postgres")
    results.add({"machine": harness.describe_machine(peers, postgres)})
    if restate:
        results.add({"machine": f"Restate's server is {harness.RESTATE_SERVER}."})
    if distant := servers.get("normal", {}).get("distant"):
        results.add({"machine": distant.describe()})
    before = psutil.cpu_times()
    for repeat in range(options.repeats):
        for job in options.jobs:
            if repeat and job.workload == "conversation":
                continue  # A size needs no median.
            n = max(1, round(WORKLOADS[job.workload].size * options.scale))
            python = sys.executable if job.subject == "onceward" else peers
            row, setting = job._asdict() | {"n": n}, (servers[job.sync], environments[job.sync])
            try:
                if job.workload == "refresh":
                    for night in measure_refreshes(job, n, python, 1 if repeat else options.nights):
                        results.add(row | night)
                    continue
                if job.workload == "cold" and repeat == 0:
                    measure(job, n, python, *setting)  # Byte-compiles all that it imports.
                results.add(row | measure(job, n, python, *setting))
            except harness.ChildFailed as error:
                results.add(row | {"error": str(error)})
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
