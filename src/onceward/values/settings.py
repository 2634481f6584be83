"""Values that can change, but that count toward a step's function unless the run changes them.

A program may set `translator.language` before it starts a run, or edit a dict in a notebook's cell.
"""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from types import FunctionType, MappingProxyType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

from onceward.values.function_facts import FunctionFacts
from onceward.values.keys import ATOMS, digest
from onceward.values.objects import (
    BUILT_IN,
    MAX_CELLS,
    data_of,
    hash_of_table,
    is_collection,
    is_record,
    is_simple,
    is_table,
)
from onceward.values.sources import is_users_module, key_names, package_of

MAX_ITEMS, MAX_DEPTH = 2_000, 12
"""Larger data that some function changes is a store of its own, and no setting."""
MAX_KEYS, MAX_KEY_DEPTH = 200, 3
"""A larger or deeper dict is not taken apart by its keys."""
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

    def __init__(self, value: Any, home: str, room: int = MAX_ITEMS) -> None:
        self._home, self._room = home, room
        self.attributes: set[str] = set()
        """Those of the objects in it, each with a dot before it."""
        self.classes: set[type] = set()
        try:
            # Interned, since what a step holds is checked by identity.
            self.hash = sys.intern(digest(self._of(value, 0)))
        except (OverflowError, RuntimeError):  # It is too large, or another thread is changing it.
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
        if not isinstance(value, BUILT_IN):
            return None
        self._take(len(value), depth)
        items = [x for pair in value.items() for x in pair] if isinstance(value, dict) else value
        found = [self._of(item, depth + 1) for item in items]
        return sorted(found, key=repr) if isinstance(value, set | frozenset) else found

    def _is_data(self, kind: type) -> bool:
        if issubclass(kind, BUILT_IN):
            return False
        is_users = is_users_module(sys.modules.get(kind.__module__), self._home)
        return is_users or is_record(kind) or kind is SimpleNamespace

    def _take(self, items: int, depth: int) -> None:
        self._room -= items
        if self._room < 0 or depth > MAX_DEPTH:
            raise OverflowError


class CollectionState(State):
    """The data in a library's collection, read from its attributes so that none of its code runs.

    The hash is empty for a store: one that can be closed, drops items, or holds more than data.
    """

    def __init__(self, value: Any, home: str) -> None:
        self._packages = {*map(package_of, type(value).__mro__)} - {"builtins"}
        self._seen = {id(os.environ)}
        super().__init__(value, home, MAX_CELLS)

    def _of(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is MappingProxyType:
            return self._of(gc.get_referents(value), depth)
        if is_simple(value) or issubclass(kind, BUILT_IN) or hasattr(kind, "get_secret_value"):
            return super()._of(value, depth)
        if id(value) in self._seen or issubclass(kind, type | FunctionType | MethodType | partial):
            return None
        is_data = is_collection(value) or is_record(kind) or kind is SimpleNamespace
        is_store = hasattr(kind, "close") or hasattr(kind, "maxsize") or "weak" in package_of(kind)
        if is_store or not (is_data or package_of(kind) in self._packages):
            raise OverflowError
        self._seen.add(id(value))
        return super()._of(dict(sorted(data_of(value).items())), depth)


Part = tuple[tuple[str, ...], State]


def parts_of(value: Any, home: str, *keys: str) -> Iterator[Part]:
    """What a dict holds under each text key, with the keys that lead there."""
    if is_collection(value):
        yield keys, CollectionState(value, home)
    elif keys:
        yield keys, State(value, home, MAX_CELLS)
    if isinstance(value, dict) and len(value) <= MAX_KEYS and len(keys) < MAX_KEY_DEPTH:
        for key, item in sorted(x for x in [*dict.items(value)] if type(x[0]) is str):
            yield from parts_of(item, home, *keys, key)


def is_changed(name: str, value: Any, changed: set[str]) -> bool:
    """Whether it is a variable. A library's collection also changes by methods such as `set`."""
    return name in changed or (key_names(name, (), "[")[0] in changed and is_collection(value))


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
