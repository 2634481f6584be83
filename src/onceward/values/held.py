"""The code that a value holds, and which of its data can make a difference to a step."""

from __future__ import annotations

import functools
import sys
from collections.abc import Collection
from types import FunctionType
from typing import Any

from onceward.values.contents import CODE, Composite, Contents, Held
from onceward.values.objects import (
    attributes_of,
)
from onceward.values.sources import is_users_module
from onceward.values.uses import Uses


def relevant(
    contents: Contents, uses: Uses, home: str, names: Collection[str] = ()
) -> dict[str, list[Any]]:
    """`contents.held` by name, less the attributes that no code reads. `names` are the whole's.

    An object that also has a connection or a variable may be told from another only by an attribute
    that nothing reads, such as a tenant. So there only a generated id or time is left out.
    """
    found: dict[str, list[Any]] = {}
    is_whole = uses.is_dynamic or not uses.passed.isdisjoint(names)
    generated, may_identify = (
        uses.generated - uses.configured,
        contents.opaque or contents.variables,
    )
    for held in contents.held:
        labels = [label for label, _ in held.path]
        if is_whole or _is_read(held, uses, home) or (may_identify and labels[-1] not in generated):
            name = "".join(x if x[0] == "." else f" {x}" for x in labels).rpartition(" ")[2]
            found.setdefault(name, []).append(held.described)
    return found


def _is_read(held: Held, uses: Uses, home: str) -> bool:
    for label, owner in held.path:
        if owner is not None:
            inherited = _inherited(owner, home)
            if "self" in uses.passed or ".__call__" in inherited or inherited & uses.mentions:
                return True
            if label not in uses.mentions:
                return False
        if label in uses.passed:
            return True
    return True


@functools.lru_cache(maxsize=1024)
def _inherited(cls: Any, home: str) -> set[str]:
    """What a class has from libraries, such as `.model_dump`. That may read any attribute."""
    bases = [
        x for x in cls.__mro__[:-1] if not is_users_module(sys.modules.get(x.__module__), home)
    ]
    return {f".{name}" for base in bases for name in vars(base)}


def methods_in(member: Any) -> list[Any]:
    if isinstance(member, property):
        return [function for function in (member.fget, member.fset) if function]
    if isinstance(member, functools.cached_property):
        return [member.func]
    function = member.__func__ if isinstance(member, classmethod | staticmethod) else member
    if isinstance(function, FunctionType):
        # Generated methods, such as a dataclass's, would change with every new field.
        written = getattr(function, "__wrapped__", function)
        generated = getattr(getattr(written, "__code__", None), "co_filename", "") == "<string>"
        return [] if generated or function.__name__.startswith("__annotate") else [function]
    is_code = isinstance(function, Composite | functools.partial)
    return [function] if is_code or "__wrapped__" in attributes_of(function) else []


def code_in(value: Any, home: str, depth: int = 0) -> list[Any]:
    """The code that using `value` can run, whatever data it holds at the moment."""
    if isinstance(value, dict | list | tuple | set):  # as a table of handlers does
        members = list(value.values() if isinstance(value, dict) else value)[:1000]
        inner = [
            x for x in members if callable(x) or isinstance(x, Composite | dict | list | tuple)
        ]
        return [code for x in inner if depth < 3 for code in code_in(x, home, depth + 1)]
    if isinstance(value, CODE) or "__wrapped__" in attributes_of(value):
        contents = Contents(home)
        contents.of(value)
        return contents.code
    held = [x for x in attributes_of(value).values() if isinstance(x, Composite)]
    return [type(value), *held]
