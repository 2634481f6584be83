"""Values that can change, but that count toward a step's function unless the run changes them.

A program may set `translator.language` before it starts a run, or edit a dict in a notebook's cell.
"""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import msgspec

from onceward.values.function_facts import FunctionFacts
from onceward.values.keys import digest
from onceward.values.objects import data_of, hash_of_table, is_record, is_scalar, is_table
from onceward.values.sources import is_users_module

MAX_BYTES, MAX_OBJECTS = 100_000, 2_000
"""Larger data that some function changes is a store of its own, and no setting."""
WITHOUT_SOURCE = "<no source>"
"""Stands among the changed names for whatever a function with no source may change."""


class Setting(NamedTuple):
    label: str
    hash: str
    names: frozenset[str]
    """It does not count if the run's own code changes one of these."""


def reassigning(name: str) -> str:
    """Stands among the changed names for an assignment to the global of this name."""
    return f"global {name}"


def state_of(value: Any, home: str) -> str:
    """A hash of the data in `value` as it is now. Empty if that is large, or is not JSON data."""

    objects = itertools.count()

    def inside(item: Any) -> Any:
        kind = type(item)
        if next(objects) > MAX_OBJECTS:
            raise ValueError("It is too large.")
        if hasattr(kind, "get_secret_value"):
            return item.get_secret_value()
        if is_table(item) and item.size <= MAX_BYTES // 8:
            return hash_of_table(item)
        if is_scalar(kind) or kind is re.Pattern:
            return str(item)
        is_users = is_users_module(sys.modules.get(kind.__module__), home)
        return data_of(item) if is_users or is_record(kind) or kind is SimpleNamespace else None

    try:
        data = msgspec.json.encode(value, enc_hook=inside, order="deterministic")
    except (TypeError, ValueError, RuntimeError):
        return ""
    # Interned, since what a step holds is checked by identity.
    return sys.intern(digest(data)) if len(data) <= MAX_BYTES else ""


def counted(
    settings: Iterable[Setting], functions: set[FunctionFacts], entries: set[FunctionFacts]
) -> dict[str, str]:
    """Hashes by label. `entries` are those of the run's `functions` that steps start in."""
    named = {name for facts in functions for name in facts.attributes}
    assigned = {name for facts in functions for name in facts.changes}
    changed: set[str] = set()
    for facts in functions:
        *owners, name = facts.code.co_qualname.split(".")
        is_method = owners and owners[-1] != "<locals>" and not name.startswith(("__", "<"))
        is_called = f".{name}" in assigned if facts.is_setter else name in named
        if not is_method or is_called or facts in entries:
            changed |= facts.changes if facts.has_source else {WITHOUT_SOURCE}
            changed.update(map(reassigning, facts.reassigned))
    hashes: dict[str, list[str]] = {}
    for setting in settings:
        if changed.isdisjoint(setting.names):
            hashes.setdefault(setting.label, []).append(setting.hash)
    return {label: digest(found)[:12] for label, found in hashes.items()}
