"""What is measured, against whom, and the targets."""

from itertools import product
from typing import NamedTuple

STORES = {"sqlite": "SQLite", "postgres": "PostgreSQL", "distant": "PostgreSQL 1 ms away"}
SYNCS = {"normal": "the disk's own sync", "slow": "1 ms added to every sync"}
NAMES = {
    "onceward": "Onceward",
    "langgraph": "LangGraph",
    "dbos": "DBOS",
    "absurd": "Absurd",
    "openai_agents": "OpenAI Agents",
    "pydantic_ai": "Pydantic AI",
    "restate": "Restate",
    "cocoindex": "CocoIndex",
}
OTHER_KINDS = {
    "openai_agents": "no durability",
    "pydantic_ai": "no durability",
    "restate": "a server with its own log",
}
"""Peers that do another job, or do it in another way. Each kind gets a row of its own."""


class Workload(NamedTuple):
    title: str
    size: int
    unit: str
    targets: dict[str, float]
    """How many times better than the best peer, by store or by one of `OTHER_KINDS`."""
    peers: dict[str, str]
    """By store, as `subject:variant`. Those after the bar trail the best, and need `--all`.

    A key that ends in "/slow" names the ones that lead when syncs are slow. A workload is
    measured with slow syncs only where it has such a key.
    """
    once: bool = False
    """Whether `once` steps are measured too."""
    apart: str = ""
    """The title of a slower way to do the same, which has no target."""

    def ratio(self, ours, theirs):
        return ours / theirs if self.unit == "steps/s" else theirs / ours


WORKLOADS = {
    "seq": Workload(
        "{n:,} steps in sequence",
        1000,
        "µs/step",
        {"sqlite": 3, "postgres": 2, "distant": 1},
        {
            "sqlite": "langgraph langgraph:graph | dbos dbos:tuned restate",
            "postgres": "absurd | langgraph langgraph:graph dbos",
            "distant": "absurd langgraph:pool | langgraph langgraph:graph dbos",
            "sqlite/slow": "langgraph",
            "postgres/slow": "absurd",
        },
        once=True,
    ),
    "fanout": Workload(
        "{n:,} concurrent steps",
        2000,
        "steps/s",
        {"sqlite": 10, "postgres": 8, "distant": 2},
        {
            "sqlite": "langgraph | dbos dbos:tuned restate",
            "postgres": "absurd langgraph | langgraph:pool dbos",
            "distant": "langgraph:pool | absurd langgraph dbos",
            "sqlite/slow": "langgraph",
            "postgres/slow": "langgraph:pool",
        },
        once=True,
    ),
    "many": Workload(
        "{n:,} concurrent runs of 10 steps",
        200,
        "steps/s",
        {"sqlite": 10, "postgres": 8, "distant": 2, "a server with its own log": 8},
        {
            "sqlite": "langgraph restate | dbos dbos:tuned",
            "postgres": "absurd:tuned | absurd langgraph langgraph:pool dbos",
            "distant": "absurd:tuned | absurd langgraph langgraph:pool dbos",
            "sqlite/slow": "langgraph",
            "postgres/slow": "absurd:tuned langgraph:pool",
        },
        once=True,
    ),
    "resume": Workload(
        "Resume past {n:,} steps",
        2000,
        "µs/step",
        {"sqlite": 15, "postgres": 1},
        {"sqlite": "langgraph | dbos:tuned", "postgres": "absurd | langgraph dbos"},
    ),
    "agent": Workload(
        "One tool turn of an agent's {n}",
        20,
        "µs/turn",
        {"sqlite": 5, "postgres": 5, "distant": 2, "no durability": 2},
        {
            "sqlite": "langgraph langgraph:delta openai_agents | dbos:tuned pydantic_ai",
            "postgres": "langgraph langgraph:delta | dbos",
            "distant": "langgraph langgraph:delta | langgraph:pool dbos",
            "sqlite/slow": "langgraph langgraph:delta",
            "postgres/slow": "langgraph langgraph:delta",
        },
        once=True,
    ),
    "conversation": Workload(
        "Storage for {n:,} turns",
        200,
        "kB",
        {"sqlite": 2, "postgres": 2},
        {
            "sqlite": "dbos:tuned | langgraph langgraph:delta",
            "postgres": "dbos | langgraph:delta",
        },
    ),
    "cold": Workload(
        "Process start to one step done", 1, "ms", {"sqlite": 2}, {"sqlite": "dbos | langgraph"}
    ),
    "approval": Workload(
        "Decision to the next line",
        20,
        "ms",
        {"sqlite": 1, "postgres": 1},
        {
            "sqlite": "langgraph | dbos:polling",
            "postgres": "langgraph absurd | dbos",
            "distant": "langgraph absurd | dbos",
            "sqlite/slow": "langgraph",
            "postgres/slow": "langgraph",
        },
        apart="The same, as `answer` and then `recover`",
    ),
    "refresh": Workload(
        "Refresh {n:,} documents, 1% changed",
        10_000,
        "µs/document",
        {"sqlite": 1},
        {"sqlite": "cocoindex"},
    ),
}


class Job(NamedTuple):
    sync: str
    store: str
    workload: str
    subject: str
    variant: str
    night: int | None = None
    """Of `refresh`: 0 is the first build, and 1 the first refresh."""


def jobs(syncs, stores, workloads, subjects=(), *, everyone=False):
    """One round. Onceward and its rivals on a workload are next to each other in time."""
    for sync, store, name in product(syncs, stores, workloads):
        workload = WORKLOADS[name]
        peers = workload.peers.get(store if sync == "normal" else f"{store}/{sync}")
        if peers is None:
            continue
        usual = ["onceward:idempotent"] + ["onceward:once"] * workload.once
        usual += ["onceward:apart"] * bool(workload.apart) + peers.partition("|")[0].split()
        possible = list(dict.fromkeys(usual + workload.peers[store].replace("|", " ").split()))
        for entrant in _chosen(possible if everyone else usual, possible, subjects):
            subject, _, variant = entrant.partition(":")
            yield Job(sync, store, name, subject, variant or "default")


def _chosen(usual, possible, wanted):
    """`SUBJECT:VARIANT` picks that one. `SUBJECT` picks its usual variants, or else all of them."""
    if not wanted:
        return usual

    def among(entrants, name):
        return [one for one in entrants if name in (one, one.partition(":")[0], f"{one}:default")]

    picked = {one for name in wanted for one in among(usual, name) or among(possible, name)}
    return [one for one in possible if one in picked]
