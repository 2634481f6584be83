"""What a Python value holds, as data to hash. It tells apart whatever a function could."""

from __future__ import annotations

import atexit
import enum
import functools
import gc
import inspect
import re
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from datetime import datetime, time
from hashlib import sha256
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any, Literal, get_origin

from onceward.values.function_facts import class_facts, kept_source_of, variables_around
from onceward.values.keys import ATOMS, digest, new_id
from onceward.values.objects import (
    attributes_of,
    closure_of,
    data_in,
    defaults_of,
    hash_of_table,
    is_cached,
    is_collection,
    is_frozen,
    is_inert,
    is_record,
    is_scalar,
    is_simple,
    is_table,
)
from onceward.values.settings import WITHOUT_SOURCE, Setting, State, is_changed, keyed_settings
from onceward.values.signatures import Dependency
from onceward.values.sources import MUTATORS, is_users_file, is_users_module, package_of

MAX_DEPTH = 12
MAX_OBJECTS = 500
"""Past this many objects, or that depth, the rest of what a step holds counts as opaque."""
MAX_REMEMBERED = 4096
_RECORD_PACKAGES = frozenset({"types", "argparse", "string", "urllib"})
_ABSENT, _ANY = object(), object()
Named = dict[str, Any]
_CONTAINERS = (list, dict, set, deque, bytearray, MappingProxyType)


class Composite:
    """A step, workflow or agent. Code that names one reaches its `parts`."""

    name: str
    is_step = False

    def parts(self) -> Iterable[Any]:
        raise NotImplementedError


class Contents:
    """Describes values, and collects what it meets on the way.

    A *variable* is a name that the user's functions assign to or change in place. Its value depends
    on what has run so far, so it is never compared.
    """

    def __init__(self, home: str, arguments: bool = False, apart: bool = False) -> None:
        """With `arguments`, values are taken exactly as they are now, and nothing is a variable.

        With `apart`, what closures and attributes hold goes to `held`, and not in a description.
        """
        self._apart, self._path = apart, list[str]()
        self.held: list[tuple[str, Any]] = []
        """By a name such as `client.session_id`, so that a gate can say which value differs."""
        self._home, self._arguments = home, arguments
        self._open: set[int] = set()
        self._objects, self._is_in_cell = 0, False
        self._changed: set[str] = set()
        self._noted: dict[int, set[str]] = {}
        """By id, the parts of `_changed` that it has come across itself."""
        self.code: list[Any] = []
        """The functions, classes, modules and composites."""
        self.mutable = False
        self.opaque = False
        """Whether it met an object that it cannot see into, such as a connection."""
        self.variables: set[str] = set()
        self.holders: list[str] = []
        """For each variable, a token of the very object that it lives in."""
        self.settings: list[Setting] = []
        """Attributes that are variables, as they were first seen, and a notebook's data."""
        self._looks: list[tuple[Callable[[Any], Named], Any, Named]] = []
        """Each thing that it looked into and that can change: how, at what, and what it saw."""

    @property
    def is_current(self) -> bool:
        """Whether describing the same values again would give the same result."""
        for look, holder, seen in self._looks:
            now = look(holder)
            if len(now) != len(seen):
                return False
            for name, item in seen.items():
                if now.get(name, _ABSENT) is not item and (item is not _ANY or name not in now):
                    return False
        return True

    def _look(self, look: Callable[[Any], Named], holder: Any) -> Named:
        """All that it reads of something that can change goes through here."""
        self._looks.append((look, holder, seen := look(holder)))
        return seen

    def of(self, value: Any) -> Any:
        kind = type(value)
        is_long = kind in (str, bytes, tuple) and len(value) > (64 if kind is tuple else 4096)
        if kind in ATOMS and not is_long:
            return value
        if id(value) in self._open:
            return ["itself"]
        if len(self._open) >= MAX_DEPTH and not self._arguments:
            return self._opaque(value)
        self._open.add(id(value))
        try:
            if not self._arguments and (
                is_long or issubclass(kind, _CONTAINERS) or is_table(value) or is_collection(value)
            ):
                return self.at_first_sight(value)
            return [kind.__name__, self._inside(value)]
        finally:
            self._open.discard(id(value))

    def at_first_sight(self, value: Any) -> str:
        merged = self._merge(_first_sight(value, self))
        self._look(_sight_of, value)
        return merged

    def _inside(self, value: Any) -> Any:
        kind = type(value)
        self.mutable |= issubclass(kind, _CONTAINERS)
        if issubclass(kind, enum.Enum):
            self.code.append(kind)
            return value._name_ or repr(value._value_)
        if issubclass(kind, CODE):
            return self._callable(value)
        if issubclass(kind, bytes | bytearray | str):
            data = value.encode("utf-8", "surrogatepass") if isinstance(value, str) else value
            return sha256(data).hexdigest()
        if not self._arguments and is_collection(value):
            return self._inside(data_in(value))
        if kind is MappingProxyType and not isinstance(inner := gc.get_referents(value)[0], dict):
            return self.of(inner)  # Asking it for its items could run any code.
        if issubclass(kind, dict | MappingProxyType):
            factory = [self.of(value.default_factory)] if kind is defaultdict else []
            return [*factory, *([self.of(key), self.of(item)] for key, item in value.items())]
        if issubclass(kind, list | tuple | deque):
            self.code += [kind] if hasattr(kind, "_fields") else []
            return [*map(self.of, value), *([value.maxlen] if kind is deque else [])]
        if issubclass(kind, set | frozenset):
            return sorted(map(self.of, value), key=repr)
        if hasattr(kind, "get_secret_value"):
            return self.of(self._look(lambda x: {"": x.get_secret_value()}, value)[""])
        if kind is re.Pattern:
            return [self.of(value.pattern), value.flags]
        if issubclass(kind, datetime | time):
            zone = value.tzinfo
            return [value.isoformat(), value.fold, is_scalar(type(zone)) and repr(zone)]
        if is_scalar(kind):
            return str(value) if "path" in package_of(kind) else repr(value)
        if not self._arguments and is_table(value):
            self.mutable = True
            return hash_of_table(value)
        if is_inert(kind):
            return [*map(self.of, value.__args__)] if get_origin(value) is Literal else None
        return self._object(value)

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if attributes_of(value).get("__wrapped__"):  # as functools.cache makes
            return self.of(self._look(attributes_of, value)["__wrapped__"])
        users = is_users_module(sys.modules.get(kind.__module__), self._home)
        record = is_record(kind)
        self._objects += not (self._arguments or is_frozen(kind))
        visible = users or record or package_of(kind) in _RECORD_PACKAGES
        if not visible or self._objects > MAX_OBJECTS:
            return self._opaque(value)
        self.code.append(kind)
        self.mutable |= not is_frozen(kind)
        attributes = dict(seen := self._look(attributes_of, value))
        if users and not self._arguments:
            attributes = self._users_attributes(kind, attributes, record)
        if private := attributes.get("__pydantic_private__"):
            private = self._look(dict, private)
            made = {n for n, x in kind.__private_attributes__.items() if x.default_factory}
            attributes |= {name: item for name, item in private.items() if name not in made}
        attributes.pop("__pydantic_private__", None)
        described = {}
        for name, item in sorted(attributes.items()):
            if not is_cached(kind, name) and name != "__weakref__":
                # A simple value in a frozen object stays, whatever else has that name.
                changed = set() if is_frozen(kind) and is_simple(item) else self._changed
                if f".{name}" in changed:
                    self.settings += first_setting(value, name, item, self._home)
                    seen |= {name: _ANY} if name in seen else {}
                described[name] = self._named(f".{name}", item, value, changed)
        return described

    def _users_attributes(self, kind: Any, found: dict[str, Any], record: bool) -> dict[str, Any]:
        """Leave out what a base class from a library keeps, since that is opaque."""
        changed, assigned, is_mixed = class_facts(kind, self._home)
        self._note(changed)
        if record or not is_mixed:
            return found
        self.opaque = True
        return {name: item for name, item in found.items() if name in assigned}

    def _callable(self, value: Any) -> Any:
        if isinstance(value, functools.partial):
            return [self.of(value.func), self._bound_by(value)]
        if isinstance(value, MethodType):
            return [self.of(value.__func__), self.of(value.__self__)]
        if isinstance(value, BuiltinFunctionType):  # as in `log.append`, whose list is a variable
            owner = value.__self__
            if owner is None or isinstance(owner, ModuleType | type):
                return [value.__name__, package_of(value)]
            is_data = is_simple(owner) or isinstance(owner, (*_CONTAINERS, tuple, frozenset))
            only_reads = is_data and value.__name__ not in MUTATORS and value.__name__[0] != "_"
            return [value.__name__, self.of(owner) if only_reads else self._variable("", owner)]
        if isinstance(value, Dependency):  # What a provider holds counts, and its code does not.
            known, provider = len(self.code), self.of(value.provider)
            del self.code[known:]
            return provider
        self.code.append(value)
        if isinstance(value, FunctionType):
            self._look(_code_of, value)  # A notebook's autoreload replaces it.
            return [value.__name__, self._held_by(value)]
        if isinstance(value, Composite):
            return value.name
        module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
        return [value.__name__, not is_users_module(module, self._home) and package_of(value)]

    def _held_by(self, function: FunctionType) -> Any:
        code = function.__code__
        closure = self._look(closure_of, function) if function.__closure__ else {}
        if not is_users_file(code.co_filename, package_of(function), self._home):
            # A library's decorator keeps its own state in its closure.
            inner = [item for item in closure.values() if callable(item)]
            if registry := vars(function).get("registry"):  # as in `singledispatch`
                inner += self._look(dict, registry).values()
            wrapped = [self.of(item) for item in inner if isinstance(item, FunctionType)]
            return [package_of(function), *wrapped]
        changed, computed = variables_around(code, code.co_filename)
        self.note_changes(code.co_filename)
        self._is_in_cell |= "__file__" not in function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        held = {
            name: self._named(name, x, x if isinstance(x, _CONTAINERS) else cells[name], changed)
            for name, x in closure.items()
        }
        has_defaults = function.__defaults__ or function.__kwdefaults__
        for name, item in self._look(defaults_of, function).items() if has_defaults else ():
            if name in computed or isinstance(item, Dependency):
                held[name] = self._named(name, item, item, changed)
        return held

    def _bound_by(self, partial: functools.partial[Any]) -> Any:
        function, changed, names = inspect.unwrap(partial.func), set[str](), tuple[str, ...]()
        if isinstance(function, FunctionType):
            changed, names = (
                variables_around(function.__code__, function.__code__.co_filename)[0],
                function.__code__.co_varnames,
            )
        by_place = {
            names[at] if at < len(names) else str(at): x for at, x in enumerate(partial.args)
        }
        bound = by_place | self._look(dict, partial.keywords)
        return {name: self._named(name, item, item, changed) for name, item in bound.items()}

    def _named(self, name: str, value: Any, holder: Any, changed: set[str]) -> Any:
        if is_changed(name, value, changed):
            self.settings += key_settings(holder, name, value)
            return self._variable(name, holder)
        if not self._apart:
            return self.of(value)
        if self._is_in_cell and isinstance(value, _CONTAINERS):
            self._as_it_is_now(name, value)
        self._path.append(name if name[0] == "." else f" {name}")
        count, described = len(self.held), self.of(value)
        if len(self.held) == count:
            self.held.append(("".join(self._path).rpartition(" ")[2], described))
            described = None
        self._path.pop()
        return described

    def _as_it_is_now(self, name: str, value: Any) -> None:
        """A later cell of the notebook may change it in place."""
        if (state := State(value, self._home)).hash:
            self._look(lambda x: {"": State(x, self._home).hash}, value)
            label, names = name.lstrip("."), frozenset([name, WITHOUT_SOURCE, *state.attributes])
            attribute = label if name != label else ""
            self.settings.append(Setting(f"what {label} holds", state.hash, names, attribute))

    def _variable(self, name: str, holder: Any) -> Any:
        self.variables.add(name)
        self.holders.append(self._look(_sight_of, holder)[""].token)
        return ["variable"]

    def note_changes(self, filename: str) -> None:
        if not self._arguments:
            self._note(kept_source_of(filename).changed_names)

    def _note(self, changed: set[str]) -> None:
        self._noted[id(changed)] = changed
        if not self._changed:
            self._changed = changed  # It is shared, and so never changed in place.
        elif changed is not self._changed:
            self._changed = self._changed | changed

    def _opaque(self, value: Any) -> str:
        self.opaque = self.mutable = True
        return type(value).__name__

    def _merge(self, seen: _Sight) -> str:
        inner = seen.contents
        assert inner
        for changed in inner._noted.values():
            self._note(changed)
        self.code += inner.code
        self.held += inner.held
        self.mutable |= inner.mutable
        self.opaque |= inner.opaque
        self.variables |= inner.variables
        self.holders += inner.holders
        self.settings += inner.settings
        return seen.hash


CODE = (
    *(functools.partial, MethodType, BuiltinFunctionType, Dependency),
    *(FunctionType, Composite, type, ModuleType),
)


class _Sight:
    def __init__(self, value: Any) -> None:
        self.value, self.token, self.hash = value, new_id(), ""
        self.contents: Contents | None = None
        self.attributes: dict[str, State] = {}
        """For each attribute that is a variable, the state of its first value."""
        self.keyed: dict[str, list[Setting]] = {}
        """The same, key by key."""


_sights: OrderedDict[int, _Sight] = OrderedDict()
atexit.register(_sights.clear)  # Otherwise the user's objects might never be finalized.


def _first_sight(value: Any, by: Contents | None) -> _Sight:
    """A container counts as it was when first seen, since steps may add to it as they run."""
    seen = _sights.pop(id(value), None) or _Sight(value)
    if by and seen.contents is None:
        inner = Contents(by._home, apart=not isinstance(value, (*_CONTAINERS, tuple)))
        inner._open, inner._changed = by._open, by._changed
        seen.hash = digest(type(value).__name__, inner._inside(value))
        inner._looks.clear()
        inner.code, seen.contents = list({id(item): item for item in inner.code}.values()), inner
    _sights[id(value)] = seen
    if len(_sights) > MAX_REMEMBERED:
        _sights.popitem(last=False)
    return seen


def _sight_of(value: Any) -> Named:
    return {"": _first_sight(value, None)}


def _code_of(function: FunctionType) -> Named:
    return {"": function.__code__}


def first_setting(holder: Any, name: str, value: Any, home: str) -> list[Setting]:
    """For a variable of an object, a class or a module: what this process first saw in it."""
    first = _first_sight(holder, None).attributes
    if name not in first:
        first[name] = State(value, home)
    if not (state := first[name]).hash:
        return []
    if type(holder) is dict:
        return [Setting(name, state.hash, frozenset([name, f".{name}"]))]
    kind = holder if isinstance(holder, type) else type(holder)
    names = frozenset([f".{name}", *state.attributes])
    return [Setting(f"{name} of {kind.__name__}", state.hash, names, name)]


def key_settings(holder: Any, name: str, value: Any) -> list[Setting]:
    """For a variable that is a dict: what this process first saw under its keys."""
    first = _first_sight(holder, None).keyed
    if name not in first:
        first[name] = keyed_settings(name.lstrip("."), value)
    return first[name]


def token_of(value: Any) -> str:
    """Names this very object. No other object, in any process, has the same token."""
    return _first_sight(value, None).token


def has_token(token: str, *values: Any) -> bool:
    return any((seen := _sights.get(id(x))) and seen.token == token for x in values)
