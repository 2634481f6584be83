"""Medians, ratios and verdicts, as Markdown."""

from collections import defaultdict
from statistics import median
from typing import NamedTuple

from benchmarks.harness import figure, table, times
from benchmarks.speed.plan import NAMES, OTHER_KINDS, STORES, SYNCS, WORKLOADS, Job

NOTES = """\
- A step or tool returns 1 KB of text, and a model answers at once, in the same process.
- A peer's step is compared with an `idempotent` one: one commit, which SQLite syncs in full. A \
`once` step commits its intent too, and no peer's step does.
- The best peer is whichever variant had the best median, tuned ones included.
- LangGraph's functional API saves results in the background, even with `durability="sync"`. Its \
`graph` variant is the one of equal durability, and the faster of the two counts.
- With a `pool` of connections those saves overlap, so 1 ms away LangGraph's steps in sequence \
need not wait for a round trip each. Onceward's must.
- A decision is one call that also continues the run: LangGraph's `Command(resume=...)`, and \
`recover(run, answer=...)`. LangGraph saves it in the background. Onceward commits it before \
the run goes on.
- Absurd's replay compares no inputs. Onceward's checks each call's arguments, history and code.
- Onceward compresses what it stores. The texts are made-up words with the frequencies of prose.
- Restate's server is a second process, on the same cores, and each run is a request over HTTP.
- CocoIndex stores one result for each document, and skips its function. Onceward runs the body \
for each document, and replays its two replies. Each timed refresh is a new process.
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
            found[Job(*map(row.get, Job._fields))].append(row["value"])
    return found


def name_of(job):
    return NAMES[job.subject] + ("" if job.variant == "default" else f" ({job.variant})")


def compare(rows):
    medians = {job: median(values) for job, values in samples(rows).items()}
    sizes = {row["workload"]: row["n"] for row in rows if "n" in row}
    for job, ours in medians.items():
        if job.variant not in ("idempotent", "apart") or (job.night or 0) > 1:
            continue
        workload, apart = WORKLOADS[job.workload], job.variant == "apart"
        title = workload.apart if apart else workload.title.format(n=sizes[job.workload])
        if job.night == 0:
            title = f"First build of {sizes[job.workload]:,} documents"
        once = medians.get(job._replace(variant="once"))
        alone = Comparison(job.sync, job.store, title, workload.unit, ours, once)
        peers = [
            other
            for other in medians
            if other.subject != "onceward" and (*other[:3], other.night) == (*job[:3], job.night)
        ]
        if not peers:
            yield alone
        for kind in (None, *dict.fromkeys(OTHER_KINDS.values())):
            ratios = {
                peer: workload.ratio(ours, medians[peer])
                for peer in peers
                if OTHER_KINDS.get(peer.subject) == kind and ours and medians[peer]
            }
            if ratios:
                best = min(ratios, key=ratios.get)
                yield alone._replace(
                    title=f"The same, against {kind}" if kind else title,
                    peer=name_of(best),
                    theirs=medians[best],
                    ratio=ratios[best],
                    target=None if apart else workload.targets.get(kind or job.store),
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


def _aging(rows):
    """Each subject's last refresh, which is taken once, against the median of its first."""
    found = samples(rows)
    sizes = {(row["subject"], row["night"]): row["megabytes"] for row in rows if "megabytes" in row}
    for job, values in found.items():
        if (job.night or 0) > 1:
            first, last = median(found[job._replace(night=1)]), median(values)
            before, after = sizes[job.subject, 1], sizes[job.subject, job.night]
            yield [
                NAMES[job.subject],
                job.night,
                f"{figure(first)} {WORKLOADS[job.workload].unit}",
                figure(last),
                times(last / first),
                f"{figure(before)}; {figure(after)}",
                times(after / before),
            ]


def markdown(rows):
    comparisons, parts = list(compare(rows)), []
    header = ["Workload", "Onceward", "With `once`", "Best peer", "Ratio", "Target", "Result"]
    for sync, speed in SYNCS.items():
        for store, name in STORES.items():
            if lines := [_cells(line) for line in comparisons if line[:2] == (sync, store)]:
                parts += [f"### {name}, with {speed}", table(header, lines)]
    if lines := list(_aging(rows)):
        columns = "First refresh", "Last refresh", "Time", "Store after each, MB", "Size"
        parts += ["### After many refreshes", table(["Subject", "Refreshes", *columns], lines)]
    every = [
        [
            *job[:2],
            job.workload if job.night is None else f"{job.workload}, night {job.night}",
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
        lines = [[*map(row.get, Job._fields), row["error"].splitlines()[-1]] for row in failed]
        parts += ["### Failed, and left out above", table([*Job._fields, "error"], lines)]
    return "\n\n".join([*parts, *(row["machine"] for row in rows if "machine" in row)])
