"""The data that a definition holds apart from its code, in a form that processes can compare."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import os
import sys
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import islice
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any
from uuid import UUID

from msgspec import Struct

from onceward.journal.fingerprint import is_users_module
from onceward.journal.keys import ATOMS, digest
from onceward.journal.steps import Step

MAX_VALUES = 1000
MAX_DEPTH = 8
_SCALARS = (str, bytes, int, float, Decimal, UUID, os.PathLike, enum.Enum)
_TEXT = (str, UUID, os.PathLike)
_PLUMBING = (
    *("onceward.engine", "onceward.models", "onceward.testing", "builtins", "collections"),
    *("itertools", "asyncio", "threading", "_thread", "queue", "logging"),
)


class Holder:
    """One of this library's objects that says what it was made with."""

    def holds(self) -> Mapping[str, Any]:
        raise NotImplementedError


class Captured:
    """One value, as it was when the definition was made."""

    def __init__(self, value: Any) -> None:
        self.value, self._left = value, MAX_VALUES
        self.unseen: list[Any] = []
        """The objects in it that the hash does not cover whole."""
        try:
            self.hash = digest(self._sketch(value, 0))
        except Exception:  # Looking at a user's object must never fail a definition.
            self.hash, self.unseen = "", [value]

    @property
    def may_hide(self) -> bool:
        """Whether it may lead to a tenant's things, as a connection does and a lock does not."""
        return any(not type(item).__module__.startswith(_PLUMBING) for item in self.unseen)

    def is_same(self, other: Captured) -> bool:
        alike = self.hash == other.hash and [*map(id, self.unseen)] == [*map(id, other.unseen)]
        return alike or self.value is other.value

    def _sketch(self, value: Any, depth: int) -> Any:
        self._left -= 1
        if type(value) in ATOMS:
            return value
        if isinstance(value, _SCALARS):
            return [str(value)]
        if self._left > 0 and depth < MAX_DEPTH and (parts := _parts(value)) is not None:
            seen = [self._sketch(part, depth + 1) for part in islice(parts, self._left)]
            self.unseen += [value] if self._left <= 0 else []
            return seen
        # A library's object shows its text, such as an address, and not its counters and caches.
        self.unseen.append(value)
        shown = {name: str(x) for name, x in _attributes(value).items() if isinstance(x, _TEXT)}
        return [type(value).__name__, shown]


def _attributes(value: Any) -> dict[str, Any]:
    """Read past `__getattr__`, which a proxy would answer by running code."""
    found: dict[str, Any] = {}
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    for name in ("__dict__", *slots):
        with contextlib.suppress(AttributeError):
            item = object.__getattribute__(value, name)
            found |= item if name == "__dict__" else {name: item}
    return found


def _parts(value: Any) -> Iterator[Any] | None:
    if isinstance(value, dict):
        return iter(value.items())
    if isinstance(value, list | tuple):
        return iter(value)
    if isinstance(value, set | frozenset):
        return iter(sorted(value, key=repr))
    if isinstance(value, type):
        return None if "<locals>" in value.__qualname__ else iter([value.__name__])
    if _within(value, False) is not None:
        return data_in({"": value}, False, None)
    record = isinstance(value, Struct) or dataclasses.is_dataclass(value)
    if record or is_users_module(sys.modules.get(type(value).__module__), ""):
        return iter(_attributes(value).items())
    return None


def _within(item: Any, whole: bool) -> Mapping[str, Any] | None:
    """What a piece of code holds. `None` if `item` is data."""
    if isinstance(item, FunctionType):
        return _variables(item) if whole or item.__closure__ or _is_local(item) else {}
    if isinstance(item, MethodType | BuiltinMethodType):
        return {f"{item.__name__}.self": item.__self__}
    if isinstance(item, functools.partial):
        bound = [*enumerate(item.args), *item.keywords.items(), ("", item.func)]
        return {f"partial.{name}": value for name, value in bound}
    if isinstance(item, Holder):
        return item.holds()
    if isinstance(item, Step):
        return {item.name: item.function, f"{item.name}.approval": item.approval or None}
    if item is None or isinstance(item, ModuleType) or type(item).__module__ == "typing":
        return {}
    return {} if isinstance(item, type) and not _is_local(item) else None


def _is_local(item: Any) -> bool:
    return "<locals>" in item.__qualname__


def _variables(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    found = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
    found |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found


def _title(item: Any) -> str:
    """The name of a function, class or module, which is the same in every process."""
    if isinstance(item, FunctionType):
        return f"{item.__qualname__} in {os.path.basename(item.__code__.co_filename)}"
    if isinstance(item, ModuleType):
        return item.__name__
    return item.__qualname__ if isinstance(item, type) else ""


def data_in(roots: Mapping[str, Any], whole: bool, own: str | None) -> Iterator[tuple[str, Any]]:
    """The data in `roots` and in the code that they hold, each under its variable's name.

    The defaults of a function at the top of a file are part of its code, unless `whole`. Which
    code they hold is data too, such as a tenant's handler, unless its name starts with `own`.
    """
    queue, seen = list(roots.items()), set()
    for name, item in queue:  # It grows.
        inner = _within(item, whole)
        key = id(item) if inner is not None else (name, id(item))
        if key not in seen:
            seen.add(key)
            if inner is None:
                yield name, item
            else:
                queue += inner.items()
                if (title := _title(item)) and (own is None or not title.startswith(own)):
                    yield name, title


def captured(
    roots: Mapping[str, Any], whole: bool = False, own: str | None = ""
) -> dict[str, Captured]:
    found: dict[str, Captured] = {}
    for name, value in data_in(roots, whole, own):
        while name in found:
            name += "'"
        found[name] = Captured(value)
    return found


def traits_of(data: Mapping[str, Captured], *more: object) -> str:
    return digest({name: item.hash for name, item in data.items()}, more)[:10]
