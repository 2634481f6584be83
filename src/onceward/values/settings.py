"""Values that can change, but that count toward a step's function unless the run changes them.

A program may set `translator.language` before it starts a run, or edit a dict in a notebook's cell.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from onceward.values.function_facts import FunctionFacts
from onceward.values.keys import digest

WITHOUT_SOURCE = "<no source>"
"""Stands among the changed names for whatever a function with no source may change."""


class Setting(NamedTuple):
    label: str
    hash: str
    names: frozenset[str]
    """It does not count if the run's own code changes one of these."""


def counted(
    settings: Iterable[Setting], functions: set[FunctionFacts], entries: set[FunctionFacts]
) -> dict[str, str]:
    """Hashes by label. `entries` are those of the run's `functions` that steps start in."""
    named = {name for facts in functions for name in facts.attributes}
    changed: set[str] = set()
    for facts in functions:
        *owners, name = facts.code.co_qualname.split(".")
        is_method = owners and owners[-1] != "<locals>" and not name.startswith(("__", "<"))
        if not is_method or name in named or facts in entries:
            changed |= facts.changes if facts.has_source else {WITHOUT_SOURCE}
    hashes: dict[str, list[str]] = {}
    for setting in settings:
        if changed.isdisjoint(setting.names):
            hashes.setdefault(setting.label, []).append(setting.hash)
    return {label: digest(found)[:12] for label, found in hashes.items()}
