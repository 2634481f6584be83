"""Print the processor time of each feature through the library, the command and the HTTP API.

Each is taken at one size and at ten times that, on SQLite. The exit status is 1 if a case failed.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import harness
from benchmarks.features.cases import CASES
from benchmarks.features.interfaces import command_seconds
from benchmarks.harness import figure, times

INTERFACES = {"library": "Library", "command": "Command", "api": "HTTP"}


def markdown(rows):
    lines, first = [], {}
    for row in rows:
        title = CASES[row["case"]].title
        if "error" in row:
            lines.append([title, f"**failed**: {row['error'].splitlines()[-1][:200]}", *[""] * 4])
        elif (small := first.setdefault(row["case"], row)) is not row:
            cells = [f"{figure(small[x] * 1e3)}; {figure(row[x] * 1e3)}" for x in INTERFACES]
            growth = max(row[x] / small[x] for x in INTERFACES)
            lines.append([title, f"{small['n']:,}; {row['n']:,}", *cells, times(growth)])
    header = ["Case", "Sizes", *(f"{name}, ms" for name in INTERFACES.values()), "Most growth"]
    return harness.table(header, lines)


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("--size", type=int, default=100, help="the smaller of the two sizes")
    parser.add_argument("--output", type=Path, metavar="FILE")
    options, names = harness.parse_with_cases(parser, argv, CASES)
    if options.size < 2:
        parser.error("--size is 2 or more")
    results = harness.Results("features", options.output)
    harness.byte_compile()
    machine = harness.describe_machine()
    for name in names:
        for n in (options.size, 10 * options.size):
            with tempfile.TemporaryDirectory() as folder:
                command = sys.executable, "benchmarks.features.interfaces", name, n
                for row in harness.rows_of(*command, folder=folder):
                    results.add({"case": name, "n": n} | row)
    with tempfile.TemporaryDirectory() as folder:
        start_up = median(command_seconds(f"{folder}/store.db", "runs") for _ in range(3))
    note = f"A command's figure includes its start, which is at least {figure(start_up * 1e3)} ms."
    print(markdown(results.rows), note, machine, sep="\n\n")
    return results.exit_status


if __name__ == "__main__":
    harness.run(main)
