"""Earlier runs' step records by branch, for finding those that a live effect overtakes."""

from __future__ import annotations

from collections.abc import Container, Iterable

from onceward.journal.entries import IndexedRecord
from onceward.replay.branches import branch_of, lineage


class StepTree:
    """Each record is taken out once, so a run's effects together cost no more than its records."""

    def __init__(self, records: Iterable[IndexedRecord], swept: set[str]) -> None:
        """`swept` gets the branches whose children `take_beside` has been through."""
        self._swept = swept
        self._nodes: dict[str, tuple[list[IndexedRecord], set[str]]] = {}
        """By path: a branch's own records, and its child branches."""
        for record in records:
            path = branch_of(record.key)
            self._nodes.setdefault(path, ([], set()))[0].append(record)
            while path:
                child, path = path, path.rpartition("/")[0]
                self._nodes.setdefault(path, ([], set()))[1].add(child)

    def take_related(self, path: str) -> list[IndexedRecord]:
        """Those in a branch, and in the branches around and inside it."""
        taken = self.take_inside(path)
        for records, _ in filter(None, map(self._nodes.get, lineage(path))):
            taken += records
            records.clear()
        return taken

    def take_beside(self, path: str, spared: Container[str]) -> list[IndexedRecord]:
        """Those in the other children of the branches around it, except in the `spared` ones."""
        taken: list[IndexedRecord] = []
        for outer in lineage(path):
            if outer != path and outer not in self._swept and outer in self._nodes:
                self._swept.add(outer)
                children = self._nodes[outer][1]
                for child in [x for x in children if x not in spared]:
                    children.remove(child)
                    taken += self.take_inside(child)
        return taken

    def children_of(self, path: str) -> set[str]:
        return self._nodes[path][1] if path in self._nodes else set()

    def take_inside(self, path: str) -> list[IndexedRecord]:
        taken, below = [], [path]
        for node in below:  # It grows.
            records, children = self._nodes.pop(node, ([], set()))
            taken += records
            below += children
        return taken
