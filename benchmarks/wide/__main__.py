"""Measure Onceward at each case's usual size and at ten times that, each in a fresh process.

Time and memory should grow no faster than the job. The exit status is 1 if a case failed.
"""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import figure, times
from benchmarks.wide.cases import CASES
from benchmarks.wide.library import reply
from onceward.testing import prompt_of
from tests.support.databases import MariaDB, Postgres
from tests.support.provider import Provider

SERVERS = {"postgres": Postgres, "mysql": MariaDB}
NOISE = 1.5
REVIEW_SECONDS = 0.1
NOTES = f"""\
- Each figure is from one run, on SQLite unless the case says otherwise. Growth is the larger \
size's time per unit over the smaller's, so 1 is linear, and up to {NOISE} passes as noise.
- Memory is the process's peak, with the case's set-up. With several workers it is the largest's.
- A command's time includes starting Python, which flatters the growth of the short ones.
- HTTP goes to a loopback provider in another process, which shares the cores. It takes \
{REVIEW_SECONDS} s over each concurrent agent's reply."""


def duration(seconds):
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{figure(seconds * scale)} {unit}"


def line(small, large):
    before, after = (row["seconds"] / row["units"] for row in (small, large))
    most_seconds, most_megabytes = large["most_seconds"], large["most_megabytes"]
    remarks = ["**grows faster than the job**"] if after / before > NOISE else []
    if large["megabytes"] / small["megabytes"] > large["n"] / small["n"]:
        remarks.append("**memory grows faster than the job**")
    if most_seconds:
        verdict = "within" if max(before, after) <= most_seconds else "**over**"
        remarks.append(f"{verdict} {duration(most_seconds)}")
    if most_megabytes:
        verdict = "within" if large["megabytes"] <= most_megabytes else "**over**"
        remarks.append(f"{verdict} {most_megabytes} MB")
    return [
        small["title"],
        f"{small['n']:,}; {large['n']:,}",
        f"{duration(before)}; {duration(after)}",
        small["unit"],
        times(after / before),
        f"{small['megabytes']:.0f}; {large['megabytes']:.0f}",
        ", ".join(remarks),
    ]


def markdown(rows):
    lines, first = [], {}
    for row in rows:
        if "error" in row:
            failure = f"**failed**: {row['error'].strip().splitlines()[-1][:200]}"
            lines.append([row["case"], f"{row['n']:,}", "", "", "", "", failure])
        elif (small := first.setdefault(row["title"], row)) is not row:
            lines.append(line(small, row))
    header = ["Case", "Sizes", "Time", "Per", "Growth", "Peak MB", "Remarks"]
    return f"{harness.table(header, lines)}\n\n{NOTES}"


def latency(request):
    return REVIEW_SECONDS if prompt_of(request).startswith("Review") else 0


def measure(name, n, servers, environment):
    with harness.fresh_store(CASES[name].store, servers) as (folder, url):
        command = sys.executable, "benchmarks.wide.cases", name, n, url
        return harness.rows_of(*command, folder=folder, **environment)


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wide", description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--output", type=Path, metavar="FILE")
    options, names = harness.parse_with_cases(parser, argv, CASES)
    results = harness.Results("wide", options.output)
    harness.byte_compile()
    with ExitStack() as stack:
        kinds = SERVERS.keys() & {CASES[name].store for name in names}
        servers = {kind: stack.enter_context(SERVERS[kind]()) for kind in kinds}
        provider = stack.enter_context(Provider(reply, latency=latency, record=False))
        machine = harness.describe_machine(postgres=servers.get("postgres"))
        for name in names:
            size = max(2, round(CASES[name].size * options.scale))
            for n in (size, size * CASES[name].factor):
                for row in measure(name, n, servers, provider.env):
                    results.add({"case": name, "n": n} | row)
    print(markdown(results.rows), machine, sep="\n\n")
    return results.exit_status


if __name__ == "__main__":
    harness.run(main)
