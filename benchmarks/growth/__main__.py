"""Print the processor time of long-lived work at two sizes, and what watching a run costs.

Work that grows in step with its size takes 10 times as long at 10 times the size. Each figure is
a median of fresh processes on empty stores. The exit status is 1 if a measurement failed.
"""

import argparse
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks import harness
from benchmarks.growth.cases import CASES
from benchmarks.growth.watchers import RUNS
from benchmarks.harness import figure, table, times
from tests.support.databases import Postgres

FEW, MANY = 20, 200
MOST_GROWTH, MOST_MICROSECONDS, MOST_SLOWDOWN = 14, 60, 1.5


def judged(text, is_met):
    return text if is_met else f"**{text}**"


def growth_table(figures):
    lines = []
    for name in filter(figures.get, CASES):
        if len(figures[name]) == 2:
            (small, before), (large, after) = sorted(figures[name].items())
            ratio = after["processor"] / before["processor"]
            each = before["processor"] / small * 1e3, after["processor"] / large * 1e3
            shown = judged(times(ratio), ratio <= MOST_GROWTH)
            sizes = f"{small:,}; {large:,}"
            lines.append([CASES[name].title, sizes, "; ".join(map(figure, each)), shown])
    header = "Work", "Sizes", "Processor ms for each", f"Growth (bold: over {MOST_GROWTH})"
    return lines and table(header, lines)


def watchers_table(figures):
    lines = []
    for name in filter(figures.get, RUNS):
        if len(figures[name]) == 2:
            few, many = figures[name][FEW], figures[name][MANY]
            each = (many["processor"] - few["processor"]) / many["events"] / (MANY - FEW) * 1e6
            slowdown = many["seconds"] / few["seconds"]
            lines.append(
                [
                    RUNS[name].title,
                    f"{many['events']:,.0f}",
                    f"{figure(few['seconds'])}; {figure(many['seconds'])}",
                    judged(times(slowdown), slowdown < MOST_SLOWDOWN),
                    times(many["during"] / few["during"]),
                    judged(figure(each), each <= MOST_MICROSECONDS),
                ]
            )
    header = (
        f"{FEW} and {MANY} clients watch",
        "Events",
        "The run, s",
        "Slowdown",
        "The same in processor time",
        "µs for each event and added client",
    )
    return lines and table(header, lines)


def markdown(rows):
    samples, figures = defaultdict(list), defaultdict(dict)
    for row in rows:
        if "error" not in row:
            samples[row["case"], row["n"]].append(row)
    for (name, n), found in samples.items():
        measures = found[0].keys() - {"case"}
        figures[name][n] = {key: median(row[key] for row in found) for key in measures}
    failed = [
        f"**{x['case']} failed:** {x['error'].splitlines()[-1]}" for x in rows if "error" in x
    ]
    return "\n\n".join(filter(None, [growth_table(figures), watchers_table(figures), *failed]))


def measure(name, n, size, store, servers):
    words = ("watchers", name, n, size) if name in RUNS else ("cases", name, n)
    with harness.fresh_store(store, servers) as (folder, url):
        command = f"benchmarks.growth.{words[0]}", *words[1:], url
        return harness.rows_of(sys.executable, *command, folder=folder)


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.add_argument("--size", type=int, default=100, help="the smaller of the two sizes")
    parser.add_argument("--store", choices=("sqlite", "postgres"), default="sqlite")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, metavar="FILE")
    options, names = harness.parse_with_cases(parser, argv, [*CASES, *RUNS])
    results = harness.Results("growth", options.output)
    harness.byte_compile()
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres()) if options.store == "postgres" else None
        machine = harness.describe_machine(postgres=postgres)
        setting = options.size, options.store, {"postgres": postgres} if postgres else {}
        for name in names * options.repeats:
            for n in (FEW, MANY) if name in RUNS else (options.size, 10 * options.size):
                for row in measure(name, n, *setting):
                    results.add({"case": name, "n": n} | row)
    print(markdown(results.rows), machine, sep="\n\n")
    return results.exit_status


if __name__ == "__main__":
    harness.run(main)
