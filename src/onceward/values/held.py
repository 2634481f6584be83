"""The code that a value holds."""

from __future__ import annotations

import functools
from types import FunctionType
from typing import Any

from onceward.values.contents import CODE, Composite, Contents
from onceward.values.objects import attributes_of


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
