"""How long runs waited, and which faults their own workers met meanwhile.

A trigger in the database logs each grant of a lease, so the product is not asked where a run was.
"""

import math
from collections import defaultdict
from typing import NamedTuple

LOG_GRANTS = """CREATE TABLE grants (n serial, line text, host text, at float8);
CREATE FUNCTION log_grant() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
INSERT INTO grants (line, host, at) VALUES (NEW.line,
    CASE WHEN NEW.holder <> '' THEN host(inet_client_addr()) END,
    date_part('epoch', clock_timestamp()));
RETURN NULL; END$$;
CREATE TRIGGER log_grant AFTER UPDATE ON onceward_leases FOR EACH ROW
WHEN (OLD.holder <> NEW.holder) EXECUTE FUNCTION log_grant()"""


class Stay(NamedTuple):
    """A time that a run, or a fault, spent on one host."""

    host: str
    start: float
    end: float

    def overlaps(self, other):
        return self.host == other.host and self.start <= other.end and other.start <= self.end


def stays_by_line(server):
    stays, latest = defaultdict(list), {}
    for row in server.sql("SELECT line, host, at FROM grants ORDER BY n DESC").splitlines():
        line, host, at = row.split("|")
        if host:
            stays[line].append(Stay(host, float(at), latest.get(line, math.inf)))
        latest[line] = float(at)
    return stays


def summary(waits, stays, faults):
    """The spread of all waits, and of those of the runs whose workers met each set of faults.

    `waits` gives each line's start and end. `faults` is a list of names, each with its `Stay`.
    """
    groups = defaultdict(list)
    for line, (start, end) in waits.items():
        own = [stay._replace(end=min(stay.end, end)) for stay in stays[line] if stay.start < end]
        met = {name for name, fault in faults if any(map(fault.overlaps, own))}
        groups[" + ".join(sorted(met)) or "no fault"].append(end - start)
    totals = {
        "all": [x for group in groups.values() for x in group],
        # No other worker may have a run before the lease of its own worker expires.
        "all that were never cut off": [
            x for name, group in groups.items() if "partition" not in name for x in group
        ],
    }
    ordered = totals | dict(sorted(groups.items()))
    return {name: _spread(seconds) for name, seconds in ordered.items() if seconds}


def _spread(seconds):
    ordered, shares = sorted(seconds), {"median": 0.5, "p99": 0.99, "slowest": 1}
    figures = {name: round(ordered[int((len(ordered) - 1) * x)], 2) for name, x in shares.items()}
    return {"runs": len(ordered), **figures}
