"""Values as JSON data that names every class in them, so that it needs no annotation to be read.

A stored name of a user's class is only compared with classes that are already loaded. Its module is
not imported, and its constructor and validators do not run.
"""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import enum
import importlib
import math
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from types import MappingProxyType
from typing import Any

from onceward.values.classes import builtin_base, loaded_class
from onceward.values.keys import ATOMS

Classes = dict[str, type]
"""The classes that an annotation names or that were already looked up, by qualified name."""

UNSET = "(unset)"
"""The label of a model's part that lists the fields which it was not given."""

_COLLECTIONS = (list, tuple, set, frozenset)
_FACTORIES = {
    kind.__name__: kind
    for kind in (*_COLLECTIONS, dict, str, int, float, bool, bytes, deque, Counter, OrderedDict)
}

_FROM_TEXT = {
    name: module
    for module, names in {
        "builtins": "float complex",
        "decimal": "Decimal",
        "fractions": "Fraction",
        "ipaddress": "IPv4Address IPv6Address IPv4Network IPv6Network IPv4Interface IPv6Interface",
        "pathlib": "PosixPath PurePosixPath WindowsPath PureWindowsPath",
        "pydantic": "AnyUrl AnyHttpUrl HttpUrl FileUrl",
        "uuid": "UUID",
        "zoneinfo": "ZoneInfo",
    }.items()
    for name in names.split()
}
"""Classes for which `cls(str(value))` is the value, and their modules."""


class Unstorable(ValueError):
    """A part of a value has no stored form. `path` leads to it."""

    def __init__(self, part: Any, cure: str = "") -> None:
        self.part, self.cure, self.path = part, cure, ""

    def inside(self, whole: Any, label: str) -> Unstorable:
        """Note that what held the part is the member `label` of `whole`."""
        if isinstance(whole, list | tuple | dict):
            self.path = f"[{label}]{self.path}"
        elif not label.startswith("("):
            self.path = f".{label}{self.path}"
        return self


def is_model(kind: type) -> bool:
    return hasattr(kind, "__pydantic_fields_set__")


def unset_fields(model: Any) -> str:
    fields, unset = (
        type(model).__pydantic_fields__,
        vars(model).keys() - model.__pydantic_fields_set__,
    )
    return " ".join(sorted(unset & fields.keys()))


def parts_of(value: Any) -> dict[str, Any] | None:
    """The members of a list, tuple, dict, model or dataclass, by label."""
    kind = type(value)
    if kind is dict:
        return {repr(key): item for key, item in value.items()}
    if kind is list or kind is tuple:
        return {str(index): item for index, item in enumerate(value)}
    if is_model(kind):
        parts: dict[str, Any] = value.__dict__.copy()
        for name in parts.keys() - kind.__pydantic_fields__.keys():  # cached properties
            del parts[name]
        parts[UNSET] = unset_fields(value)
        parts["(extra)"], parts["(private)"] = value.__pydantic_extra__, value.__pydantic_private__
        return parts
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        parts = {name: getattr(value, name) for name in names if hasattr(value, name)}
        for name, item in getattr(value, "__dict__", {}).items():
            # What is no field and no data, such as a lock, is for `__post_init__` to make again.
            if name not in parts:
                with contextlib.suppress(Unstorable):
                    flatten(item, {})
                    parts[name] = item
        return parts
    return None


def fill(target: Any, parts: dict[str, Any]) -> Any:
    """Give a model or a dataclass the members that `parts_of` listed, even if it is frozen."""
    if is_model(type(target)):
        extra, private, unset = (parts.pop(label) for label in ("(extra)", "(private)", UNSET))
        given = {*parts, *(extra or ())}.difference(unset.split())
        parts = {
            "__dict__": getattr(target, "__dict__", {}) | parts,
            "__pydantic_fields_set__": given,
        }
        if not type(target).__pydantic_root_model__:
            parts |= {"__pydantic_extra__": extra, "__pydantic_private__": private}
    for name, part in parts.items():
        object.__setattr__(target, name, part)
    return target


def flatten(value: Any, classes: Classes) -> Any:
    """An atom, or `[tag, *members]`. Raises `Unstorable`."""
    kind = type(value)
    if kind in ATOMS or (kind is float and math.isfinite(value)):
        return value
    name, package = kind.__name__, kind.__module__.partition(".")[0]
    if _FROM_TEXT.get(name) == package:
        return [name, str(value)]
    if name in _STANDARD and _STANDARD[name][0] is kind:
        flat = [name]
        for member in _STANDARD[name][1](value):
            try:
                flat.append(flatten(member, classes))
            except Unstorable as error:
                labels = [key for key, part in (parts_of(value) or {}).items() if part is member]
                raise error.inside(value, labels[0]) if labels else error from None
        return flat
    if package == "numpy" and getattr(value, "dtype", None) is not None:
        if value.dtype.kind in "biufU" and (name == "ndarray" or value.shape == ()):
            items = flatten(value.tolist(), classes)
            return ["numpy", name == "ndarray", value.dtype.str, list(value.shape), items]
        raise Unstorable(value, "Convert it with .tolist()")
    if isinstance(value, enum.Enum):
        member = value.value if isinstance(value, enum.Flag) else value.name
        return ["enum", _name_of(value, classes), member]
    if (parts := parts_of(value)) is not None:
        members = {}
        for label, part in parts.items():
            try:
                members[label] = flatten(part, classes)
            except Unstorable as error:
                raise error.inside(value, label) from None
        return ["object", _name_of(value, classes), members]
    base = builtin_base(kind)
    if base not in (*_COLLECTIONS, dict, str, int, float):
        raise Unstorable(value)
    content = str.__str__(value) if base is str else base(value)
    try:
        state = flatten(getattr(value, "__dict__", {}), classes)
        return ["subclass", _name_of(value, classes), flatten(content, classes), state]
    except Unstorable:
        if base is str:  # A parser's text node holds its whole document. Its value is the text.
            return content
        raise


def flatten_checked(value: Any, classes: Classes) -> Any:
    """Like `flatten`, and certain that the result can be rebuilt."""
    flat = flatten(value, classes)
    try:
        rebuild(flat, classes)
    except ValueError:
        raise Unstorable(value) from None
    return flat


def rebuild(flat: Any, classes: Classes) -> Any:
    """The value that `flatten` was given. Raises `ValueError` if its classes no longer fit."""
    if type(flat) is not list:
        return flat
    try:
        return _rebuild(flat[0], flat[1:], classes)
    except (TypeError, LookupError, AttributeError, ImportError) as error:
        raise ValueError(f"a stored {flat[:2]!r:.80} cannot be rebuilt: {error}") from None


def _rebuild(tag: str, members: list[Any], classes: Classes) -> Any:
    if tag in _FROM_TEXT:
        return getattr(importlib.import_module(_FROM_TEXT[tag]), tag)(members[0])
    if tag in _STANDARD:
        return _STANDARD[tag][2](*(rebuild(member, classes) for member in members))
    if tag == "numpy":
        is_array, dtype, shape, items = members
        array = importlib.import_module("numpy").array(rebuild(items, classes), dtype)
        return array.reshape(shape) if is_array else array[()]
    kind: Any = _class_named(members[0], classes)
    if kind is None:
        raise ValueError(f"the class {members[0]} is not loaded")
    if tag == "enum" and issubclass(kind, enum.Enum):
        return kind(members[1]) if issubclass(kind, enum.Flag) else kind[members[1]]
    if tag == "subclass":
        content, state = (rebuild(member, classes) for member in members[1:])
        base: Any = type(content)
        made = base.__new__(kind, content)
        if base in (list, dict, set):
            base.__init__(made, content)
        return fill(made, state)
    parts = {label: rebuild(member, classes) for label, member in members[1].items()}
    return fill(object.__new__(kind), _with_new_fields(kind, parts))


def _with_new_fields(kind: Any, parts: dict[str, Any]) -> dict[str, Any]:
    """`parts`, and the default of each field that the class has gained since they were stored."""
    if is_model(kind):
        for name in kind.__pydantic_fields__.keys() - parts.keys():
            if kind.__pydantic_fields__[name].is_required():
                raise ValueError(f"{kind.__name__}.{name} was not stored")
            field = kind.__pydantic_fields__[name]
            parts[name] = field.get_default(call_default_factory=True, validated_data=parts)
            parts[UNSET] += f" {name}"
        return parts
    for field in dataclasses.fields(kind):
        if field.name in parts or not field.init:
            continue
        if field.default_factory is not dataclasses.MISSING:
            parts[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            parts[field.name] = field.default
        else:
            raise ValueError(f"{kind.__name__}.{field.name} was not stored")
    return parts


def _name_of(value: Any, classes: Classes) -> str:
    kind = type(value)
    name = f"{kind.__module__}:{kind.__qualname__}"
    if _class_named(name, classes) is not kind:
        raise Unstorable(value, f"{kind.__name__} was defined again, so define this function again")
    return name


def _class_named(name: str, classes: Classes) -> type | None:
    if found := classes.get(name) or classes.get(name.partition(":")[2]):
        return found
    if found := loaded_class(name, object):
        classes[name] = found
    return found


def _pairs(mapping: Any) -> list[Any]:
    return [member for pair in mapping.items() for member in pair]


def _mapping(*members: Any) -> dict[Any, Any]:
    return dict(zip(members[::2], members[1::2], strict=True))


def _defaultdict_members(value: defaultdict[Any, Any]) -> list[Any]:
    name = getattr(value.default_factory, "__name__", None)
    if _FACTORIES.get(name or "") is not value.default_factory:
        raise Unstorable(value, "Convert it with dict(), or give it a built-in type as its factory")
    return [name, *_pairs(value)]


def _clock_members(value: datetime | time) -> list[Any]:
    zone = value.tzinfo
    if zone is not None and type(zone).__name__ != "ZoneInfo":
        # A pytz zone keeps its offset through arithmetic, as a fixed zone does.
        if zone.utcoffset(None) is None and not hasattr(zone, "localize"):
            raise Unstorable(value, "Give it a zoneinfo.ZoneInfo or UTC, with .astimezone()")
        offset, name = value.utcoffset() or timedelta(), value.tzname() or ""
        # pydantic names a zone "+02:00" where the standard library says "UTC+02:00".
        zone = timezone(offset) if re.match(r"UTC|[+-]|$", name) else timezone(offset, name)
    return [value.replace(tzinfo=None).isoformat(), zone, value.fold]


def _zone(offset: timedelta, name: str) -> timezone:
    return timezone(offset) if timezone(offset).tzname(None) == name else timezone(offset, name)


def _clock(kind: Any) -> Callable[..., Any]:
    return lambda text, zone, fold: kind.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def _base64(value: bytes | bytearray) -> list[str]:
    return [base64.b64encode(value).decode()]


def _sorted(value: Any) -> list[Any]:
    return sorted(value, key=repr)


_FORMS: list[tuple[type, Callable[[Any], Any], Callable[..., Any]]] = [
    (list, list, lambda *items: list(items)),
    (tuple, list, lambda *items: items),
    (set, _sorted, lambda *items: set(items)),
    (frozenset, _sorted, lambda *items: frozenset(items)),
    (deque, lambda d: [d.maxlen, *d], lambda most, *items: deque(items, most)),
    (range, lambda r: [r.start, r.stop, r.step], range),
    (dict, _pairs, _mapping),
    (OrderedDict, _pairs, lambda *members: OrderedDict(_mapping(*members))),
    (MappingProxyType, _pairs, lambda *members: MappingProxyType(_mapping(*members))),
    (Counter, _pairs, lambda *members: Counter(_mapping(*members))),
    (defaultdict, _defaultdict_members, lambda f, *m: defaultdict(_FACTORIES.get(f), _mapping(*m))),
    (bytes, _base64, base64.b64decode),
    (bytearray, _base64, lambda text: bytearray(base64.b64decode(text))),
    (date, lambda day: [day.isoformat()], date.fromisoformat),
    (datetime, _clock_members, _clock(datetime)),
    (time, _clock_members, _clock(time)),
    (timedelta, lambda t: [t.days, t.seconds, t.microseconds], timedelta),
    (timezone, lambda zone: [zone.utcoffset(None), zone.tzname(None)], _zone),
    (re.Pattern, lambda pattern: [pattern.pattern, pattern.flags], re.compile),
]
_STANDARD = {form[0].__name__: form for form in _FORMS}
"""For each standard class: how to list a value's members, and how to make one from them."""
