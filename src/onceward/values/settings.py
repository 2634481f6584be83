"""Values that can change, but that count toward a step's function unless the run changes them.

A program may set `translator.language` before it starts a run, or edit a dict in a notebook's cell.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable
from heapq import heappop, heappush
from types import SimpleNamespace
from typing import Any, NamedTuple

from onceward.values.function_facts import FunctionFacts
from onceward.values.keys import ATOMS, digest
from onceward.values.objects import (
    data_in,
    data_of,
    hash_of_table,
    is_collection,
    is_record,
    is_simple,
    is_table,
)
from onceward.values.sources import is_users_module, key_name

MAX_ITEMS, MAX_DEPTH = 2_000, 12
"""Larger data that some function changes is a store of its own, and no setting."""
_BUILT_IN = (list, tuple, deque, set, frozenset, dict)
WITHOUT_SOURCE = "<no source>"
"""Stands among the changed names for whatever a function with no source may change."""


class Setting(NamedTuple):
    label: str
    hash: str
    names: frozenset[str]
    """It does not count if the run's own code changes one of these."""
    attribute: str = ""
    """If given, it counts only for a step whose code reads an attribute or a key of this name."""


class State:
    """The data in a value as it is now."""

    def __init__(self, value: Any, home: str) -> None:
        self._home, self._room = home, MAX_ITEMS
        self.attributes: set[str] = set()
        """Those of the objects in it, each with a dot before it."""
        self.classes: set[type] = set()
        try:
            # Interned, since what a step holds is checked by identity.
            self.hash = sys.intern(digest(self._of(value, 0)))
        except (OverflowError, ValueError, RuntimeError):  # It is too large, or being changed.
            self.hash = ""

    def _of(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return value
        if is_simple(value):
            return str(value)
        if is_table(value):
            self._take(value.size, depth)
            return hash_of_table(value)
        if hasattr(kind, "get_secret_value"):
            value = [value.get_secret_value()]
        elif self._is_data(kind):
            self.classes.add(kind)
            value = data_of(value)
            self.attributes.update(f".{name}" for name in value)
        if not isinstance(value, _BUILT_IN):
            return None
        self._take(len(value), depth)
        items = [x for pair in value.items() for x in pair] if isinstance(value, dict) else value
        found = [self._of(item, depth + 1) for item in items]
        return sorted(found, key=repr) if isinstance(value, set | frozenset) else found

    def _is_data(self, kind: type) -> bool:
        if issubclass(kind, _BUILT_IN):
            return False
        is_users = is_users_module(sys.modules.get(kind.__module__), self._home)
        return is_users or is_record(kind) or kind is SimpleNamespace

    def _take(self, items: int, depth: int) -> None:
        self._room -= items
        if self._room < 0 or depth > MAX_DEPTH:
            raise OverflowError


def keyed_settings(label: str, value: Any) -> list[Setting]:
    """The numbers and texts under a dict's keys, in at most `MAX_ITEMS` items.

    Each counts like an attribute. Lists do not, since code often changes one through a local name.
    """
    settings, room = list[Setting](), MAX_ITEMS
    tables: list[tuple[int, tuple[str, ...], dict[Any, Any]]] = []

    def add(keys: tuple[str, ...], item: Any) -> None:
        item = data_in(item) if is_collection(item) else item
        if issubclass(type(item), dict):
            heappush(tables, (dict.__len__(item), keys, item))
        elif keys and is_simple(item):
            names, hash = frozenset(map(key_name, keys)), digest(keys, State(item, "").hash)
            settings.append(Setting(f"what {label} holds", hash, names, keys[-1]))

    add((), value)
    while tables and tables[0][0] <= room:  # The smallest first, since a cache may fill the room.
        size, keys, table = heappop(tables)
        room -= size
        for key, item in [*dict.items(table)]:
            if type(key) is str:
                add((*keys, key), item)
    return sorted(settings, key=lambda setting: setting.hash)


def is_changed(name: str, value: Any, changed: set[str]) -> bool:
    """Whether it is a variable. A parser also changes by its method `set`."""
    return name in changed or (f"{name}.set" in changed and is_collection(value))


def called_among(functions: set[FunctionFacts], entries: set[FunctionFacts]) -> set[FunctionFacts]:
    """Without the methods that none of them names. Steps start in the `entries`."""
    named = {name for facts in functions for name in facts.attributes}
    assigned = {name for facts in functions for name in facts.changes}

    def may_be_called(facts: FunctionFacts) -> bool:
        *owners, name = facts.code.co_qualname.split(".")
        if not owners or owners[-1] == "<locals>" or name.startswith(("__", "<")):
            return True
        return facts in entries or (f".{name}" in assigned if facts.is_setter else name in named)

    return set(filter(may_be_called, functions))


def changed_by(called: Iterable[FunctionFacts]) -> set[str]:
    return {
        x for facts in called for x in (facts.changes if facts.has_source else [WITHOUT_SOURCE])
    }


def counted(
    settings: Iterable[Setting], by_step: set[FunctionFacts], by_run: set[FunctionFacts]
) -> dict[str, str]:
    """Their hashes by label, given the functions that the step and its whole run may call."""
    changed, read = changed_by(by_run), {"", *(x for facts in by_step for x in facts.reads)}
    hashes: dict[str, list[str]] = {}
    for setting in settings:
        if setting.attribute in read and changed.isdisjoint(setting.names):
            hashes.setdefault(setting.label, []).append(setting.hash)
    return {label: digest(found)[:12] for label, found in hashes.items()}
