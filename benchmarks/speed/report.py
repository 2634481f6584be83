"""Medians, ratios and verdicts, as Markdown."""

from collections import defaultdict
from statistics import median
from typing import NamedTuple

from benchmarks.harness import figure, table, times
from benchmarks.speed.plan import NAMES, NOT_DURABLE, STORES, SYNCS, WORKLOADS, Job

NOTES = """\
- A step or tool returns 1 KB of text, and a model answers at once, in the same process.
- A peer's step is compared with an `idempotent` one: one commit, which SQLite syncs in full. A \
`once` step commits its intent too, and no peer's step does.
- The best peer is whichever variant had the best median, tuned ones included.
- LangGraph's functional API saves results in the background, even with `durability="sync"`. Its \
`graph` variant is the one of equal durability, and the faster of the two counts.
- A decision is one call that also continues the run: LangGraph's `Command(resume=...)`, and \
`recover(run, answer=...)`. LangGraph saves it in the background. Onceward commits it before \
the run goes on.
- Absurd's replay compares no inputs. Onceward's checks each call's arguments, history and code.
- Onceward compresses what it stores. The texts are made-up words with the frequencies of prose.
- A cold start is byte-compiled, creates its store, and leaves out shutting down.
- The targets are set for the disk's own sync. With 1 ms added, work in sequence waits on the \
disk, which limits anything that commits each step before the next."""


class Comparison(NamedTuple):
    sync: str
    store: str
    title: str
    unit: str
    ours: float
    once: float | None
    peer: str | None = None
    theirs: float | None = None
    ratio: float | None = None
    target: float | None = None


def samples(rows):
    found = defaultdict(list)
    for row in rows:
        if "value" in row:
            found[Job(*(row[field] for field in Job._fields))].append(row["value"])
    return found


def name_of(job):
    return NAMES[job.subject] + ("" if job.variant == "default" else f" ({job.variant})")


def compare(rows):
    medians = {job: median(values) for job, values in samples(rows).items()}
    sizes = {row["workload"]: row["n"] for row in rows if "n" in row}
    for job, ours in medians.items():
        if job.variant not in ("idempotent", "apart"):
            continue
        workload, apart = WORKLOADS[job.workload], job.variant == "apart"
        title = workload.apart if apart else workload.title.format(n=sizes[job.workload])
        once = medians.get(job._replace(variant="once"))
        alone = Comparison(job.sync, job.store, title, workload.unit, ours, once)
        peers = [other for other in medians if other[:3] == job[:3] and other.subject != "onceward"]
        if not peers:
            yield alone
        for bare, label, target in (
            (False, title, None if apart else workload.targets[job.store]),
            (True, "The same, against no durability", workload.target_without_durability),
        ):
            ratios = {
                peer: workload.ratio(ours, medians[peer])
                for peer in peers
                if (peer.subject in NOT_DURABLE) == bare and ours and medians[peer]
            }
            if ratios:
                best = min(ratios, key=ratios.get)
                yield alone._replace(
                    title=label,
                    peer=name_of(best),
                    theirs=medians[best],
                    ratio=ratios[best],
                    target=target,
                )


def _cells(line):
    ours = [line.title, f"{figure(line.ours)} {line.unit}", figure(line.once) if line.once else ""]
    if line.peer is None:
        return [*ours, "not run", "", "", ""]
    theirs = f"{line.peer} {figure(line.theirs)}"
    if line.target is None:
        return [*ours, theirs, times(line.ratio), "", ""]
    verdict = "met" if line.ratio >= line.target else "**missed**"
    return [*ours, theirs, times(line.ratio), times(line.target), verdict]


def markdown(rows):
    comparisons, parts = list(compare(rows)), []
    header = ["Workload", "Onceward", "With `once`", "Best peer", "Ratio", "Target", "Result"]
    for sync, speed in SYNCS.items():
        for store, name in STORES.items():
            if lines := [_cells(line) for line in comparisons if line[:2] == (sync, store)]:
                parts += [f"### {name}, with {speed}", table(header, lines)]
    every = [
        [
            *job[:3],
            name_of(job),
            f"{figure(median(values))} {WORKLOADS[job.workload].unit}",
            f"{figure(min(values))} to {figure(max(values))}",
            len(values),
        ]
        for job, values in samples(rows).items()
    ]
    header = ["Sync", "Store", "Workload", "Subject", "Median", "Range", "Runs"]
    parts += [
        "### What makes the comparison unequal",
        NOTES,
        "### Every figure",
        table(header, every),
    ]
    if failed := [row for row in rows if "error" in row]:
        lines = [[*(row[f] for f in Job._fields), row["error"].splitlines()[-1]] for row in failed]
        parts += ["### Failed, and left out above", table([*Job._fields, "error"], lines)]
    return "\n\n".join([*parts, *(row["machine"] for row in rows if "machine" in row)])
