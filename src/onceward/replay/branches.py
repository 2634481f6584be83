"""Branches: the independent parts of a run, and what each has received."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal

from onceward.errors import OncewardError
from onceward.replay.limits import Slot
from onceward.values.keys import MASK, identifier

MAX_BRANCH_DEPTH = 100
Influence = Literal["effect", "read", "none"]
"""How a result bears on later steps. With "none" it reaches them only through their arguments."""


class Branch:
    """A part of a run that is independent of its siblings.

    Each history is a sum of the tokens of results, so it takes constant space and ignores order.
    """

    __slots__ = (
        *("counts", "effects", "expiry", "failures", "history", "inherited"),
        *("forked", "forks", "item", "parent", "path", "reads", "records"),
        *("slots", "waiting"),
    )

    def __init__(self, path: str = "", parent: Branch | None = None) -> None:
        self.path, self.parent = path, parent
        self.history: int = parent.history if parent else 0
        """Every result it has received, also before its fork and in branches that it joined."""
        self.effects: int = parent.effects if parent else 0
        """The effects and answers among those."""
        self.reads = 0
        """The reads since its fork, and those of branches that it joined."""
        self.failures: int = parent.failures if parent else 0
        self.inherited = self.history, self.effects, self.failures
        self.slots: tuple[Slot, ...] = parent.slots if parent else ()
        """Its places under the `limit` of each fork around it, the outermost first."""
        self.records: list[int] = []
        """The positions of the effects that it has received itself."""
        self.forks: list[dict[str, list[int]]] = []
        """The same for each fork that it has joined, by item, until a cleanup lists them."""
        self.forked: Forked | None = None
        self.item = ""
        """Its name in its fork, unless that is only a position."""
        self.counts: dict[str, int] = {}
        self.waiting = 0
        self.expiry: tuple[int, int] | None = None
        """The last timer that cut a wait short: its record, and the run's releases until then."""

    def occurrence(self, name: str) -> int:
        count = self.counts.get(name, 0)
        self.counts[name] = count + 1
        return count

    def child_path(self, name: str) -> str:
        if self.path.count("/") >= MAX_BRANCH_DEPTH:
            raise OncewardError(
                "workflow.too_deep",
                f"Branches are nested over {MAX_BRANCH_DEPTH} deep. Use a loop, not recursion.",
            )
        return f"{self.path}/{identifier(name, self.occurrence(name))[:16]}"

    @property
    def basis(self) -> int:
        """What a step that is called now may depend on, apart from its arguments and function."""
        return (self.effects + self.reads) & MASK

    def receive(self, token: int, influence: Influence) -> None:
        self.history = (self.history + token) & MASK
        if influence == "effect":
            self.effects = (self.effects + token) & MASK
        elif influence == "read":
            self.reads = (self.reads + token) & MASK

    def join(self, child: Branch) -> None:
        """Take in what `child` received after its fork."""
        history, effects, failures = child.inherited
        self.history = (self.history + child.history - history) & MASK
        self.effects = (self.effects + child.effects - effects) & MASK
        self.reads = (self.reads + child.reads) & MASK
        self.failures += child.failures - failures

    def effects_received(self) -> list[int]:
        """Its `records`, with those of the branches that it has joined."""
        if not self.forks:
            return self.records
        return [*self.records, *(x for fork in self.forks for xs in fork.values() for x in xs)]

    def take_earlier_forks(self) -> list[int]:
        """The effects in forks that ended before those around it began. Each is given once."""
        found: list[int] = []
        branch: Branch | None = self
        while branch:
            found += branch.forked.take_earlier(branch.item) if branch.forked else ()
            branch = branch.parent
        return found


class Forked:
    """What the branches of one fork know of the forks that their parent joined before it."""

    def __init__(self, parent: Branch, items: Iterable[str]) -> None:
        self._forks, self._count = parent.forks, len(parent.forks)
        self._items = items
        self._spared: list[dict[str, list[int]]] | None = None

    def take_earlier(self, item: str) -> list[int]:
        """The effects that a cleanup in the branch of `item` may undo.

        A fork declares its items independent, so what was done for one of the others is spared.
        """
        found: list[int] = []
        if self._spared is None:
            items, earlier = set(self._items), [*filter(None, self._forks[: self._count])]
            found += (x for fork in earlier for name in fork.keys() - items for x in fork.pop(name))
            self._spared = [*filter(None, earlier)]
        return sorted(found + [x for fork in self._spared for x in fork.pop(item, ())])


def branch_of(key: str) -> str:
    return key.partition(":")[0]


def spec_of(key: str) -> str:
    return key.split(":")[1]


def lineage(path: str) -> Iterator[str]:
    """`path`, and then each branch around it up to the root."""
    yield path
    while path:
        yield (path := path.rpartition("/")[0])


def parting(one: str, other: str) -> tuple[str, ...]:
    """The outermost branches that hold one path and not the other. Empty if one holds the other."""
    inward = zip(reversed([*lineage(one)]), reversed([*lineage(other)]), strict=False)
    return next((pair for pair in inward if pair[0] != pair[1]), ())
