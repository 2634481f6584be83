"""Earlier runs' step records by branch, for finding those that a live effect overtakes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from msgspec import Struct

from onceward.journal.entries import IndexedRecord
from onceward.replay.branches import branch_of, lineage

STEP_EFFECTS = ("read", "idempotent", "once")


class _Node(Struct):
    records: list[IndexedRecord] = []
    children: dict[str, int | None] = {}
    """By path, which of this branch's forks made the child. Format 1 did not store that."""
    is_left: bool = False
    """Whether `left_behind` has given its records."""


class StepTree:
    """Each record is taken out once, so a run's effects together cost no more than its records."""

    def __init__(self, earlier: Mapping[str, Sequence[IndexedRecord]]) -> None:
        self._earlier = earlier
        self._forked: set[str] = set()
        """The branches that this run has forked."""
        self._unjoined: set[str] = set()
        """Those among them whose fork is still under way."""
        self._swept: set[str] = set()
        """The branches whose children `take_beside` has been through."""
        self._forks: list[tuple[str, int]] = []
        self._ended: list[tuple[str, bool]] = []
        """What has begun, and what has ended, since the last `left_behind`."""

    @cached_property
    def _nodes(self) -> dict[str, _Node]:
        nodes: dict[str, _Node] = {}
        for records in self._earlier.values():
            for record in records:
                if record.effect in STEP_EFFECTS and not (record.taken or record.void):
                    path, forks = branch_of(record.key), reversed(record.forks)
                    nodes.setdefault(path, _Node()).records.append(record)
                    while path:
                        child, path = path, path.rpartition("/")[0]
                        nodes.setdefault(path, _Node()).children[child] = next(forks, None)
        return nodes

    def forked(self, path: str, number: int, branches: Sequence[str]) -> None:
        """The branch at `path` has begun a fork. Until the join, its items keep their records."""
        if self._earlier:
            self._forked.update(branches)
            self._unjoined.update(branches)
            self._forks.append((path, number))

    def ended(self, path: str, *, has_failed: bool) -> None:
        if self._earlier:
            self._ended.append((path, has_failed))

    def joined(self, path: str, branches: Iterable[str]) -> None:
        if self._earlier:
            self._swept.discard(path)
            self._unjoined.difference_update(branches)

    def take_related(self, path: str) -> list[IndexedRecord]:
        """Those in a branch, and in the branches around and inside it."""
        taken = self._take_inside([path])
        for node in filter(None, map(self._nodes.get, lineage(path))):
            taken += node.records
            node.records.clear()
        return taken

    def take_beside(self, path: str) -> list[IndexedRecord]:
        """Those in the other children of the branches around it, except in forks under way."""
        beside: list[str] = []
        for outer in lineage(path):
            if outer != path and outer not in self._swept:
                self._swept.add(outer)
                beside += self._children(outer).keys() - self._unjoined
        return self._take_inside(beside)

    def left_behind(self) -> list[IndexedRecord]:
        """Those in items that a fork no longer has, and in ended branches. Each is given once.

        A failed branch keeps its own, for a retry. The items that it never forked may have moved.
        """
        left: list[str] = []
        for path, number in self._forks:
            children = self._children(path)
            left += (x for x in children.keys() - self._forked if children[x] in (number, None))
        for path, has_failed in self._ended:
            left += self._children(path).keys() - self._forked if has_failed else [path]
        self._forks, self._ended = [], []
        found: list[IndexedRecord] = []
        for path in left:  # It grows.
            if (node := self._nodes.get(path)) and not node.is_left:
                node.is_left = True
                found += node.records
                left += node.children
        return found

    def _children(self, path: str) -> dict[str, int | None]:
        return self._nodes[path].children if path in self._nodes else {}

    def _take_inside(self, paths: list[str]) -> list[IndexedRecord]:
        taken: list[IndexedRecord] = []
        for path in paths:  # It grows.
            if node := self._nodes.pop(path, None):
                self._children(path.rpartition("/")[0]).pop(path, None)
                taken += node.records
                paths += node.children
        return taken
