"""python -m tests.simulation --seeds 20000"""

import argparse
import sys
import time
import traceback
from collections import Counter

from tests.simulation.oracle import Violation
from tests.simulation.virtual import ignore_litter
from tests.simulation.world import simulate

parser = argparse.ArgumentParser(description="Check replay on generated programs and faults.")
parser.add_argument("--seeds", type=int, default=1000)
parser.add_argument("--first", type=int, default=0, help="with --seeds 1, prints that seed's story")
options = parser.parse_args()

ignore_litter()
counts, violations, started = Counter(), 0, time.process_time()
for seed in range(options.first, options.first + options.seeds):
    try:
        counts += simulate(seed)
    except Violation as violation:
        violations += 1
        print(f"seed {seed}: {violation}", flush=True)
        if options.seeds == 1:
            traceback.print_exception(violation, limit=0)
for name, count in sorted(counts.items()):
    print(f"{count:>9} {name}")
print(
    f"{options.seeds} seeds, {violations} violations, {time.process_time() - started:.0f} s of CPU"
)
sys.exit(bool(violations))
