"""Looking at objects and functions without running any of their code."""

from __future__ import annotations

import dataclasses
import enum
import functools
import logging
import os
import re
import sys
from collections import ChainMap, UserDict, UserList
from collections.abc import Hashable
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, cast

from msgspec import Struct

from onceward.errors import OncewardError
from onceward.values.keys import describe, digest
from onceward.values.sources import package_of

MAX_CELLS = 1_000_000
_SCALAR_PACKAGES = {"datetime", "decimal", "fractions", "ipaddress", "pathlib", "uuid", "zoneinfo"}


def defaults_of(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount][::-1]
    found = dict(zip(positional, (function.__defaults__ or ())[::-1], strict=False))
    return found | (function.__kwdefaults__ or {})


def cell_contents(cell: Any) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # It has not been assigned yet.
        return []


def closure_of(function: FunctionType) -> dict[str, Any]:
    """By name, what its closure holds now."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: item for name, cell in cells for item in cell_contents(cell)}


def attributes_of(value: Any) -> dict[str, Any]:
    """Only what the interpreter itself keeps, so that none of the object's code runs."""
    found: dict[str, Any] = {}
    for name, slot in _slots(cast(Hashable, type(value))):
        try:
            found |= slot.__get__(value) if name == "__dict__" else {name: slot.__get__(value)}
        except AttributeError:  # The slot is empty.
            continue
    return found


def data_of(value: Any) -> dict[str, Any]:
    """Its attributes, without those of Python's, of pydantic's and of cached properties."""
    found, kind = attributes_of(value), type(value)
    found |= (found.get("__pydantic_private__") or {}) | (found.get("__pydantic_extra__") or {})
    return {n: x for n, x in found.items() if not (n.startswith("__") or is_cached(kind, n))}


def is_cached(kind: type, name: str) -> bool:
    """What a `cached_property` has stored depends on what has run so far."""
    return type(getattr(kind, name, None)) is functools.cached_property


def is_table(value: Any) -> bool:
    """An array of NumPy's, or a frame or series of pandas, that is small enough to hash."""
    for base in type(value).__mro__:
        if base.__name__ in ("ndarray", "NDFrame") and package_of(base) in ("numpy", "pandas"):
            return bool(value.size <= MAX_CELLS)
    return False


def hash_of_table(table: Any) -> str:
    array, labels = table.__array__(), getattr(table, "axes", ())
    cells = [*map(_cell, array.ravel().tolist())] if array.dtype.hasobject else array.tobytes()
    return digest(str(array.dtype), array.shape, [[*map(_cell, axis)] for axis in labels], cells)


def _cell(value: Any) -> Any:
    try:
        return describe(value, [], "A cell")
    except OncewardError:
        return type(value).__name__


@functools.lru_cache(maxsize=1024)
def _slots(kind: Any) -> list[tuple[str, Any]]:
    return [
        (name, slot)
        for base in kind.__mro__
        for name, slot in vars(base).items()
        if type(slot) is MemberDescriptorType
        or (name == "__dict__" and type(slot) is GetSetDescriptorType)
    ]


def is_record(kind: type) -> bool:
    is_model = hasattr(kind, "__pydantic_fields_set__")
    return is_model or dataclasses.is_dataclass(kind) or issubclass(kind, Struct)


def is_collection(value: Any) -> bool:
    """A settings file's parser, or a wrapper from `collections`.

    Another library's collection may be a store, or keep caches that differ in each process.
    """
    kind, ini = type(value), sys.modules.get("configparser")
    is_ini = ini and issubclass(kind, ini.RawConfigParser | ini.SectionProxy)
    return bool(is_ini) or kind in (UserDict, UserList, ChainMap)


def data_in(collection: Any) -> Any:
    """What one of those holds, without the environment."""
    if isinstance(collection, UserDict | UserList):
        return collection.data
    if isinstance(collection, ChainMap):
        return {f"{n}": x for n, x in enumerate(collection.maps) if x is not os.environ}
    from configparser import RawConfigParser, SectionProxy

    if isinstance(collection, SectionProxy):
        return {collection.name: collection.parser}  # A value may refer to other sections.
    # A parser is often given the whole environment as its defaults.
    environment = {(name.lower(), text) for name, text in os.environ.items()}
    environment &= {*RawConfigParser.defaults(collection).items()}
    sections = {name: RawConfigParser.items(collection, name, raw=True) for name in collection}
    return {name: dict(sorted({*items} - environment)) for name, items in sections.items()}


def is_scalar(kind: type) -> bool:
    is_url = package_of(kind) == "pydantic_core" or kind.__module__ == "pydantic.networks"
    simple = issubclass(kind, int | float | complex | range | slice)
    return simple or is_url or package_of(kind) in _SCALAR_PACKAGES


def is_simple(value: Any) -> bool:
    """Whether it cannot change, and holds no other value."""
    return isinstance(value, str | bytes | enum.Enum | re.Pattern | None) or is_scalar(type(value))


def is_inert(kind: type) -> bool:
    """Whether its instances carry nothing that could tell one step from another."""
    ours = kind.__module__.startswith("onceward.workflows.")
    annotation = kind.__module__ in ("typing", "pydantic.fields") or kind.__name__.endswith(
        ("GenericAlias", "UnionType")
    )
    return ours or annotation or kind is object or issubclass(kind, logging.Logger)


def is_frozen(kind: Any) -> bool:
    options = getattr(kind, "__dataclass_params__", None) or getattr(
        kind, "__struct_config__", None
    )
    return bool(options.frozen if options else getattr(kind, "model_config", {}).get("frozen"))
