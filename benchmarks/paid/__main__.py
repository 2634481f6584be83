"""Count the model requests that each framework pays to finish a job after a mishap or a change.

A loopback provider does the counting, outside the framework. Its reply is a hash of the prompt,
so a stale or misplaced result changes the summary.
"""

import argparse
import asyncio
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks import harness
from benchmarks.paid import job
from onceward.testing import prompt_of
from tests.support.databases import Postgres
from tests.support.provider import Fault, Provider

PATTERNS = {
    "onceward:resume": "Onceward",
    "langgraph:send": "LangGraph: `Send`, time travel",
    "langgraph:cache": "LangGraph: tasks, cache by prompt",
    "dbos:fork": "DBOS: child workflows, fork, rewind",
    "dbos:keyed": "DBOS: the same, ids hashed from inputs",
    "absurd:keyed": "Absurd: child tasks, keys hashed from inputs",
}
EVENTS = {
    "killed": "Killed",
    "edited": "Last prompt edited",
    "inserted": "Item inserted",
    "failed": "Three items failed",
    "changed": "One file changed",
}
NOTES = """\
- The figures are the requests that reach the provider in the second attempt. The least possible \
is the number of prompts that the finished job needs and the first attempt had no reply to.
- The kill and the failures come once every other reply is in and has had time to be saved. That \
favours frameworks that save in the background, or cancel the other items when one fails.
- Onceward gets the same `resume` each time, with the list of files, and `recheck` for the changed \
file. Each peer gets code written for what happened: it finds the checkpoint or step to go back \
to, retries each failed child, or starts a new run.
- Where a peer starts a new run, it has no call that continues a finished run with other inputs. \
Someone who knows which item changed could patch its state by hand and pay less.
- LangGraph's cache is opt-in, and is keyed by a task's arguments across all threads: identical \
prompts share one reply, and a cached step with a side effect would be skipped.
- Ids hashed from inputs are the user's own scheme. They cover what the user hashes, here a file's \
name and text, so an edited review prompt would get the old reviews.
- Each agent makes one request and uses no tool, and the job has no side effect. The peers call \
the OpenAI SDK inside a step, and Onceward uses `ctx.agent`."""


def expected(folder):
    """The prompts of a correct run, and its result."""
    prompts, verdicts = [], []
    for name in job.file_names(folder):
        prompts.append(job.review_prompt(name, job.read(name, folder)))
        prompts.append(job.verify_prompt(name, job.fingerprint(prompts[-1])))
        verdicts.append(job.fingerprint(prompts[-1]))
    prompts.append(job.summary_prompt(job.wording(folder), verdicts))
    return prompts, job.fingerprint(prompts[-1])


class Script:
    """The provider's replies. Prompts in `stuck` wait, and then fail."""

    def __init__(self, stuck):
        self.stuck, self.released = set(stuck), False
        self.answered, self.waiting = set(), set()

    async def __call__(self, request):
        prompt = prompt_of(request)
        if prompt in self.stuck:
            self.waiting.add(prompt)
            while not self.released:
                await asyncio.sleep(0.01)
            return Fault(400, "A planned failure")
        self.answered.add(prompt)
        return job.fingerprint(prompt)


def first_attempt(event, start, prompts, settle):
    """Run until the event. Gives the prompts that were answered."""
    reviews, verifications = prompts[0:-1:2], prompts[1::2]
    stuck = {"killed": reviews[1::4] + verifications[2::4], "failed": verifications[-5::2]}
    script = Script(stuck.get(event, ()))
    behind = {prompts[prompts.index(p) + 1] for p in script.stuck if p in reviews}
    reachable = set(prompts[:-1]) - behind
    with Provider(script, latency=(0, 0.05)) as provider, start("first", provider) as process:
        if not script.stuck:
            harness.answer_of(process)
            return script.answered
        deadline = time.monotonic() + 120
        while script.answered | script.waiting != reachable:
            if process.poll() is not None or time.monotonic() > deadline:
                harness.answer_of(process, timeout=1)
                raise harness.ChildFailed("the first attempt ended early")
            time.sleep(0.02)
        time.sleep(settle)
        if event == "failed":
            script.released = True
            process.communicate(timeout=120)
    return script.answered


def measure(pattern, event, python, servers, items=20, settle=2.0):
    subject, _, function = pattern.partition(":")
    store = "postgres" if subject == "absurd" else "sqlite"
    with harness.fresh_store(store, servers) as (name, url):
        folder = Path(name)
        files = folder / "files"
        files.mkdir()
        for index in range(items):
            (files / f"{index:03}.py").write_text(f"x = {index}")
        (folder / "wording.txt").write_text("Summarise")

        def start(event, provider):
            command = "benchmarks.paid.job", subject, function, event, url
            return harness.child(python, *command, folder=folder, **provider.env)

        answered = first_attempt(event, start, expected(folder)[0], settle)
        changes = {
            "edited": folder / "wording.txt",
            "inserted": files / "002b.py",
            "changed": files / "003.py",
        }
        if event in changes:
            changes[event].write_text("Something else")
        prompts, result = expected(folder)
        with Provider(Script(()), latency=(0, 0.05)) as provider, start(event, provider) as process:
            right = harness.answer_of(process) == result
        return {"paid": provider.count, "least": len(set(prompts) - answered), "right": right}


def markdown(rows, items):
    def cell(row):
        if "error" in row:
            return "did not finish"
        return f"{row['paid']}{'' if row['right'] else ', **wrong result**'}"

    least = {row["event"]: row["least"] for row in rows if "least" in row}
    events = list(dict.fromkeys(row["event"] for row in rows))
    lines = [["Least possible", *(least.get(event, "") for event in events)]]
    for pattern, title in PATTERNS.items():
        if found := [row for row in rows if row["pattern"] == pattern]:
            right = sum(row.get("right", False) for row in found)
            lines.append([title, *map(cell, found), f"{right} of {len(found)}"])
    lines[0].append("")
    heading = f"### Requests paid to finish a job of {items} items and {2 * items + 1} requests"
    header = ["", *(EVENTS[event] for event in events), "Right results"]
    return "\n\n".join([heading, harness.table(header, lines), NOTES])


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paid", description=__doc__)
    parser.add_argument("--patterns", nargs="+", choices=PATTERNS, default=list(PATTERNS))
    parser.add_argument("--events", nargs="+", choices=EVENTS, default=list(EVENTS))
    parser.add_argument("--items", type=int, default=20, help="at least 5")
    parser.add_argument("--settle", type=float, default=2, help="seconds of quiet before a mishap")
    parser.add_argument("--output", type=Path, metavar="FILE")
    harness.add_peers_option(parser)
    options = parser.parse_args(argv)
    if options.items < 5:
        parser.error("--items must be at least 5")
    subjects = {pattern.partition(":")[0] for pattern in options.patterns}
    peers = options.peers_python or harness.install_peers() if subjects - {"onceward"} else None
    results = harness.Results("paid", options.output)
    with ExitStack() as stack:
        servers = {"postgres": stack.enter_context(Postgres())} if "absurd" in subjects else {}
        machine = harness.describe_machine(peers, servers.get("postgres"))
        for pattern in options.patterns:
            python = sys.executable if pattern.startswith("onceward") else peers
            for event in options.events:
                try:
                    row = measure(pattern, event, python, servers, options.items, options.settle)
                except harness.ChildFailed as error:
                    row = {"error": str(error)}
                results.add({"pattern": pattern, "event": event} | row)
    print(markdown(results.rows, options.items), machine, sep="\n\n")
    return results.exit_status


if __name__ == "__main__":
    harness.run(main)
