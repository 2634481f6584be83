"""The variables that a step's function can change in memory, and whether a call changed them.

A look at them takes a bounded time, however large they grow.
"""

from __future__ import annotations

import asyncio
import contextvars
import enum
import functools
import gc
import inspect
import io
import itertools
import queue
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import (
    BuiltinFunctionType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

from msgspec import Struct

from onceward.values.contents import Composite
from onceward.values.keys import ATOMS
from onceward.values.objects import (
    cell_contents,
    data_of,
    defaults_of,
    is_record,
    is_scalar,
)
from onceward.values.sources import is_users_file, is_users_module, package_of

MAX_OWNERS = 50
MAX_ITEMS = 100
"""How much of one variable is compared. For the rest, the step's source says what it changes."""
MAX_OUTSIDE = 100_000
_SEQUENCES = (list, tuple, deque, bytearray)
_STREAMS = (io.StringIO, io.BytesIO, queue.Queue, asyncio.Queue, itertools.count)
_WITHOUT_ATTRIBUTES = (*_SEQUENCES, dict, set, type, enum.Enum, Composite)


class Changed(Struct, frozen=True, omit_defaults=True):
    """A variable that a call changed in memory."""

    owner: str
    name: str
    holder: str
    """A token of the very object that changed: the variable's value, or else its holder."""


class Variable(NamedTuple):
    owner: str
    """How the function reaches the object or function that has it, such as `self.cart`."""
    name: str
    """With a dot before it for an attribute. It is empty in the entry for an object itself."""
    holder: Any
    """The object, cell or namespace that it lives in."""
    value: Any


class Variables(dict[tuple[str, str], Variable]):
    """By owner and name, with the values that they have now."""

    def __init__(self, home: str) -> None:
        self._home, self._seen = home, set[int]()

    def add(self, owner: str, name: str, holder: Any, value: Any) -> None:
        self[owner, name] = Variable(owner, name, holder, value)
        if type(value) not in ATOMS:
            self.open(owner + name if name[0] == "." else name, value)

    def open(self, path: str, value: Any) -> None:
        """Add the variables that `value` has, if it is a function or an object."""
        if id(value) in self._seen or len(self._seen) > MAX_OWNERS:
            return
        if isinstance(value, MethodType):
            self.open(path or "self", value.__self__)
            self.open(path, value.__func__)
        elif isinstance(value, FunctionType):
            self._seen.add(id(value))
            self._open_function(value)
        elif isinstance(value, functools.partial):
            self.open(path, value.func)
            code = getattr(inspect.unwrap(value.func), "__code__", None)
            names = code.co_varnames[inspect.ismethod(value.func) :] if code else ()
            for name, item in [*zip(names, value.args, strict=False), *value.keywords.items()]:
                self.add(f"{path}()", name, item, item)
        elif isinstance(value, BuiltinFunctionType):  # as in `note = notes.append`
            if isinstance(value.__self__, list | dict | set | deque):
                self.add("", path or "self", value.__self__, value.__self__)
        elif isinstance(value, Composite):
            for part in value.parts() if value.is_step else ():
                self.open(path, part)
        elif _has_data(type(value), self._home):
            self._seen.add(id(value))
            path = path or "self"
            self[path, ""] = Variable(path, "", value, None)
            for name, item in data_of(value).items():
                self.add(path, f".{name}", value, item)

    def _open_function(self, function: FunctionType) -> None:
        code, owner = function.__code__, f"{function.__name__}()"
        is_users = is_users_file(code.co_filename, package_of(function), self._home)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            value = next(iter(cell_contents(cell)), None)
            if is_users:
                self.add(owner, name, cell, value)
            elif isinstance(value, FunctionType | MethodType):  # A library's decorator wraps it.
                self.open("", value)
        if is_users and (function.__defaults__ or function.__kwdefaults__):
            for name, value in defaults_of(function).items():
                self.add(owner, name, value, value)


class Snapshot:
    """Enough of a value to tell later whether it has changed."""

    def __init__(self, value: Any, home: str) -> None:
        self._home, self._room = home, MAX_ITEMS
        self.is_partial = False
        # An object's attributes are variables of their own.
        self.state = id(value) if _has_data(type(value), home) else self._of(value)

    def _of(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return value
        if issubclass(kind, dict):
            pairs = self._last(len(value), reversed(dict.items(value)))
            items = {key: self._of(item) for key, item in pairs}
            return items if len(items) == len(value) else (len(value), items)
        if issubclass(kind, _SEQUENCES):
            return len(value), [self._of(item) for item in self._last(len(value), reversed(value))]
        if issubclass(kind, set | frozenset):
            return len(value), set(self._last(len(value), iter(value)))
        if _has_data(kind, self._home):
            return kind, self._of(data_of(value))
        if is_scalar(kind) or issubclass(kind, bytes | str | enum.Enum | itertools.count):
            return value if kind is bytes else repr(value)
        if issubclass(kind, io.StringIO | io.BytesIO):
            return value.closed or value.tell()
        # Anything else, such as a connection, is no data.
        return value.qsize() if issubclass(kind, queue.Queue | asyncio.Queue) else None

    def _last(self, size: int, items: Iterator[Any]) -> list[Any]:
        self.is_partial |= size > self._room
        try:
            taken = list(itertools.islice(items, self._room))
        except RuntimeError:  # Another thread is changing it.
            self.is_partial, taken = True, []
        self._room -= len(taken)
        return taken


def is_data(value: Any) -> bool:
    """False for an object such as a client, and for a dict whose newest item is one."""
    if isinstance(value, dict):
        value = next(reversed(value.copy().values()), None) if len(value) <= MAX_ITEMS else None
    kind = type(value)
    plain = kind in ATOMS or issubclass(kind, (*_SEQUENCES, *_STREAMS, dict, set, bytes))
    return plain or is_scalar(kind) or is_record(kind) or kind is SimpleNamespace


def _has_data(kind: type, home: str) -> bool:
    """Whether its instances keep the program's data in their attributes."""
    if package_of(kind) in ("onceward", "builtins") or issubclass(kind, _WITHOUT_ATTRIBUTES):
        return False
    is_users = is_users_module(sys.modules.get(kind.__module__), home)
    return is_users or is_record(kind) or kind is SimpleNamespace


def reachable_from(roots: Iterable[Any]) -> dict[int, Any]:
    """By id, the objects that `roots` hold, without going into modules or into running code."""
    found = {id(root): root for root in roots}
    waiting = list(found.values())
    for item in waiting:  # It grows.
        if len(found) > MAX_OUTSIDE:
            break
        for inner in _held_by(item):
            if id(inner) not in found and type(inner) not in ATOMS:
                found[id(inner)] = inner
                waiting.append(inner)
    return found


_NOT_ENTERED = (
    *(ModuleType, type, FrameType, CoroutineType, GeneratorType),
    *(asyncio.AbstractEventLoop, asyncio.Future, contextvars.Context),
)


def _held_by(item: Any) -> Iterable[Any]:
    kind = type(item)
    if kind is FunctionType:
        return [*(item.__closure__ or ()), *defaults_of(item).values(), *vars(item).values()]
    if issubclass(kind, Composite):
        parts: list[Any] = list(item.parts())
        if not item.is_step and parts and isinstance(parts[0], FunctionType):
            return parts[0].__closure__ or ()  # A workflow's default arguments are the run's own.
        return parts
    is_closed = issubclass(kind, _NOT_ENTERED) or package_of(kind) == "onceward"
    return () if is_closed else gc.get_referents(item)
