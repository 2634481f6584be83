"""python -m tests.simulation --seeds 20000"""

import argparse
import contextlib
import sys
import time
import traceback
from collections import Counter

from tests.simulation.facts import Violation
from tests.simulation.virtual import ignore_litter
from tests.simulation.world import simulate

parser = argparse.ArgumentParser(description="Check replay on generated programs and faults.")
parser.add_argument("--seeds", type=int, default=1000)
parser.add_argument("--first", type=int, default=0, help="with --seeds 1, shows a seed's violation")
parser.add_argument("--focus", nargs="*", default=(), help="the only kinds of statement to use")
parser.add_argument(
    "--processes", choices=["cold", "warm", "both"], default="both", help="both: odd seeds are warm"
)
options = parser.parse_args()

ignore_litter()
counts, done, violations = Counter(), 0, 0
with contextlib.suppress(KeyboardInterrupt):
    for seed in range(options.first, options.first + options.seeds):
        try:
            warm = {"cold": False, "warm": True, "both": seed % 2 == 1}[options.processes]
            counts += (found := simulate(seed, options.focus, warm))
            if found["needless gate"]:
                print(f"seed {seed}: a gate turned out to be needless", flush=True)
        except Violation as violation:
            violations += 1
            print(f"seed {seed}: {violation}", flush=True)
            if options.seeds == 1:
                traceback.print_exception(violation, limit=0)
        done += 1
        if done % 500 == 0:
            print(f"{done} seeds so far, {violations} violations", file=sys.stderr)
for name, count in sorted(counts.items()):
    print(f"{count:>9} {name}")
needless, seconds = counts["needless gate"], time.process_time()
print(f"{done} seeds, {violations} violations, {needless} needless gates, {seconds:.0f} s of CPU")
sys.exit(violations > 0 or done < options.seeds)
