"""Random programs as trees, and edits of them."""

import copy
import itertools
from dataclasses import dataclass, field

LEAVES = {
    "read": 4,
    "constant": 1,
    "idempotent": 4,
    "once": 4,
    "approved": 1,
    "model": 4,
    "agent": 2,
    "ask": 1,
    "sleep": 2,
    "now": 1,
}
ONE_BODY = ("loop", "map", "map", "workflow", "wait_for", "try")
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
)
TOOLS = ("read", "idempotent", "once", "approved")


@dataclass
class Node:
    kind: str
    id: int
    bodies: list[list["Node"]] = field(default_factory=list)
    version: int = 0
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


def show(body):
    return "\n".join(map(str, body))


def walk(body):
    """Every sequence in a program, its own included."""
    yield body
    for node in body:
        for inner in node.bodies:
            yield from walk(inner)


class Author:
    def __init__(self, random):
        self.random, self.ids = random, itertools.count()
        self.duplicates = random.choice([0, 0.2, 0.6])
        self.flakiness = random.choice([0, 0, 0.25])

    def program(self):
        return [self.node(self.random.choice([1, 2, 2])) for _ in range(self.random.randint(2, 4))]

    def body(self, depth):
        return [self.node(depth) for _ in range(self.random.randint(1, 2))]

    def node(self, depth):
        random = self.random
        if depth == 0 or random.random() < 0.45:
            return self.leaf()
        kind = random.choice(ONE_BODY + MANY_BODIES)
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

    def leaf(self):
        random = self.random
        [kind] = random.choices(list(LEAVES), list(LEAVES.values()))
        node = Node(kind, next(self.ids))
        if kind == "sleep":
            node.seconds = random.choice([0, 0.01, 0.1, 0.3, 1000])
        elif kind == "agent":
            node.turns = [
                random.choices(TOOLS, [4, 3, 3, 1], k=random.randint(1, 2))
                for _ in range(random.randint(1, 2))
            ]
        elif kind != "ask":
            node.duplicate = random.random() < self.duplicates
        node.uses_input = not node.duplicate and random.random() < 0.3
        node.flaky = not node.duplicate and random.random() < self.flakiness
        return node

    def edit(self, program):
        """A copy with one change, insertion, deletion or swap, of a statement or of an item."""
        random, program = self.random, copy.deepcopy(program)
        body = random.choice([program, *walk(program)])
        at = random.randrange(len(body))
        sequence, new = body, self.node(1)
        if body[at].kind in ("map", "pipeline") and random.random() < 0.7:
            sequence, new = body[at].items, next(self.ids) + 10
        how, index = random.choice(["change", "insert", "delete", "swap"]), len(sequence) - 1
        index = random.randint(0, index)
        if how == "insert":
            sequence.insert(index, new)
        elif how == "delete" and len(sequence) > 1:
            del sequence[index]
        elif how == "swap" and len(sequence) > 1:
            sequence[index - 1], sequence[index] = sequence[index], sequence[index - 1]
        else:
            leaves = [node for inner in walk(program) for node in inner if not node.bodies]
            random.choice(leaves).version += 1
        return program
