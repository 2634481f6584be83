"""Random programs as trees, and edits of them."""

import copy
import itertools
from collections import Counter
from dataclasses import dataclass, field

LEAVES = {
    "read": 4,
    "constant": 1,
    "idempotent": 4,
    "once": 4,
    "threaded": 1,
    "keyed": 1,
    "pure": 1,
    "shared": 1,
    "spawn": 1,
    "approved": 1,
    "model": 4,
    "agent": 2,
    "ask": 1,
    "sleep": 2,
    "now": 1,
}
ONE_BODY = ("loop", "map", "map", "listing", "listing", "workflow", "wait_for", "try")
MANY_BODIES = (
    "pipeline",
    "parallel",
    "gather",
    "gather",
    "task_group",
    "as_completed",
    "race",
    "semaphore",
    "queue",
    "event",
    "finally",
    "finally",
    "compensate",
    "compensate",
)
SEQUENTIAL = ("loop", "map", "listing", "listing", "workflow", "pipeline", "parallel")
SAGAS = ("try", "finally", "compensate", "finally", "compensate", "map", "workflow")
BY_FOCUS_ONLY = ("stages", "saga", "watched_saga")
"""One more shape among the usual ones would change the program of every seed."""
STAGED = (*BY_FOCUS_ONLY, "compensate", "finally", "once", "keyed", "idempotent", "read")
WAITING = (
    "ask",
    "approved",
    "sleep",
    "once",
    "agent",
    "map",
    "loop",
    "race",
    "wait_for",
    "finally",
)
TOOLS = ("read", "idempotent", "once", "approved")


@dataclass
class Node:
    kind: str
    id: int
    bodies: list[list["Node"]] = field(default_factory=list)
    version: int = 0
    variant: int = 0
    """Which of two steps with one name it calls."""
    nests: bool = False
    """Whether its step calls a `once` step."""
    duplicate: bool = False
    """Its arguments are the same as those of every other duplicate of its kind."""
    uses_input: bool = False
    flaky: bool = False
    caught: bool = True
    items: list[int] = field(default_factory=list)
    limit: int | None = None
    seconds: float = 0.0
    turns: list[list[str]] = field(default_factory=list)
    """The tools that an agent's model calls, turn by turn."""

    def __str__(self):
        blank = vars(Node("", 0))
        options = [f"{k}={v}" for k, v in list(vars(self).items())[3:] if v != blank[k]]
        head = " ".join([f"{self.kind} {self.id}", *options])
        return "\n".join([head, *("  - " + show(b).replace("\n", "\n    ") for b in self.bodies)])


@dataclass
class Edition:
    body: list[Node]
    renamed: bool = False
    """Whether the `once` step has its other name."""

    def __str__(self):
        return "renamed\n" * self.renamed + show(self.body)


def show(body):
    return "\n".join(map(str, body))


def walk(body):
    """Every sequence in a program, its own included."""
    yield body
    for node in body:
        for inner in node.bodies:
            yield from walk(inner)


class Author:
    def __init__(self, random, focus=()):
        """`focus` lists the only kinds of statement to use."""
        self.random, self.ids = random, itertools.count()
        self.duplicates = random.choice([0, 0, 0.2, 0.6])
        # Some faults show only where other shapes are absent, so each author has favourites.
        self.shapes = random.choice([ONE_BODY + MANY_BODIES] * 2 + [SEQUENTIAL, SAGAS])
        self.leaves = {kind: n * random.choice([0.1, 1, 1, 5]) for kind, n in LEAVES.items()}
        if focus:
            self.shapes = [kind for kind in focus if kind not in LEAVES]
            self.leaves = Counter(kind for kind in focus if kind in LEAVES)
        sagas = set(self.shapes) <= set(SAGAS) and "compensate" in self.shapes
        self.flakiness = 0.3 if sagas else random.choice([0, 0, 0.25])

    def program(self):
        depths = self.random.choices([1, 2, 2], k=self.random.randint(2, 4))
        return Edition([self.node(depth) for depth in depths])

    def body(self, depth):
        return [self.node(depth) for _ in range(self.random.randint(1, 2))]

    def node(self, depth):
        random = self.random
        if depth == 0 or not self.shapes or random.random() < 0.45:
            return self.leaf()
        kind = random.choice(self.shapes)
        if kind in ("saga", "watched_saga"):
            return self.saga(kind)
        count = 1 if kind in ONE_BODY else random.choice([2, 2, 3])
        return Node(
            kind,
            next(self.ids),
            [self.body(depth - 1) for _ in range(count)],
            caught=random.random() < 0.8,
            items=list(range(random.randint(2, 3))),
            limit=random.choice([None, None, 1, 2]),
            seconds=random.choice([0.05, 0.2, 0.5, 2000]),
        )

    def saga(self, kind):
        """An effect, and then a failure that is cleaned up after: in stages, or beside a read."""
        attempt = Node("read", next(self.ids), flaky=True)
        undoing = Node("compensate", next(self.ids), [[attempt], [self.leaf()]])
        if kind == "saga":
            return Node("stages", next(self.ids), [[self.leaf()], [undoing]], items=[0, 1, 2])
        watching = Node("gather", next(self.ids), [[undoing], [Node("read", next(self.ids))]])
        return Node("workflow", next(self.ids), [[self.leaf(), watching]])

    def leaf(self):
        random = self.random
        [kind] = random.choices(list(self.leaves), list(self.leaves.values()))
        node = Node(kind, next(self.ids))
        if kind == "sleep":
            node.seconds = random.choice([0, 0.01, 0.1, 0.3, 1000])
        elif kind in ("agent", "spawn"):
            node.turns = [
                random.choices(TOOLS, [4, 3, 3, 1], k=random.randint(1, 2))
                for _ in range(random.randint(1, 2))
            ]
        elif kind != "ask":
            node.duplicate = random.random() < self.duplicates
            node.variant = int(random.random() < 0.1)
            node.nests = kind != "model" and random.random() < 0.1
        node.uses_input = not node.duplicate and random.random() < 0.3
        node.flaky = not node.duplicate and random.random() < self.flakiness
        return node

    def edit(self, edition):
        """A copy with a step renamed, or with one statement, item or branch edited."""
        random, edition = self.random, copy.deepcopy(edition)
        body = random.choice([edition.body, *walk(edition.body)])
        node = random.choice(body)
        sequence, new = body, self.node(1)
        if node.kind in ("map", "pipeline", "listing") and random.random() < 0.7:
            sequence, new = node.items, next(self.ids) + 10
        elif node.kind == "parallel" and random.random() < 0.7:
            sequence, new = node.bodies, self.body(0)
        how = random.choice(["change", "insert", "delete", "swap"] * 3 + ["rename", "function"])
        index = random.randrange(len(sequence))
        leaves = [node for inner in walk(edition.body) for node in inner if not node.bodies]
        if how == "insert":
            sequence.insert(index, new)
        elif how == "delete" and len(sequence) > 1:
            del sequence[index]
        elif how == "swap" and len(sequence) > 1:
            sequence[index - 1], sequence[index] = sequence[index], sequence[index - 1]
        elif how == "rename":
            edition.renamed ^= True
        elif how == "function":
            random.choice(leaves).variant ^= 1
        else:
            random.choice(leaves).version += 1
        return edition
