"""How the globals that code names count toward its fingerprint.

An immutable global counts by its value, and any other by the statements outside functions that
build it. Data that those statements load counts by its value too, apart from what functions change.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import sys
import time
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

from onceward.values.callables import layers_of
from onceward.values.contents import CODE, Composite, Contents, first_setting, key_settings
from onceward.values.function_facts import documented_in
from onceward.values.held import code_in
from onceward.values.keys import ATOMS, digest
from onceward.values.objects import is_record
from onceward.values.settings import Setting, is_changed
from onceward.values.sources import (
    Source,
    as_data,
    is_computed,
    is_users_module,
    names_in,
    source_of,
)

Namespace = dict[str, Any]
MISSING = object()
SIMPLE = (*ATOMS, float)


class NamedGlobals:
    def __init__(self, roots: Sequence[Any], home: str, loaded_at: float) -> None:
        self._home, self._loaded_at, self._seen = home, loaded_at, set[Any]()
        self._queue = list(roots)
        """The code that has yet to be visited. A global adds the code that it holds."""
        self._constants: dict[str, set[str]] = {}
        self._bindings: list[tuple[Any, str, Any]] = []
        self.mutables: dict[Any, tuple[Any, str]] = {}
        """The globals that it names and that can change: by identity, their holder and name."""
        self.settings: list[Setting] = []
        self.of_cells: dict[str, Any] = {}
        """The globals that it names in a notebook, where no file says which are constants."""
        self.names: dict[int, str] = {}
        """By the id of a global's value, the name under which the code reaches it."""
        self._wrapped: dict[int, Any] = {}
        """Functions that a table holds as steps. Building that table does not run them."""
        self._sources: dict[int, Source] = {}
        self._at_import: list[tuple[Namespace, str, set[str]]] = []
        """The globals that statements outside functions name, with the attributes they mention."""
        self._documented: set[str] = set()

    def _is_new(self, key: Any) -> bool:
        return not (key in self._seen or self._seen.add(key))  # type: ignore[func-returns-value]

    def _global(self, names: Namespace, name: str, attributes: set[str], user: Namespace) -> None:
        """`user` is the module whose code names it, and `attributes` are those that it mentions."""
        value = names.get(name, MISSING)
        self._attributes(value, attributes, user)
        if name in ("__name__", "__file__") or not self._is_new((id(names), name, id(user))):
            return
        changed = name in self._source(names).reassigned_globals or (
            names is not user and f".{name}" in self._source(user).changed_names
        )
        if changed:
            self.mutables[id(names), name] = names, name
            if (
                isinstance(value, list | dict | set)
                and name not in self._source(names).reassigned_globals
            ):
                self.mutables.setdefault(id(value), (names, name))  # It may be imported by name.
            self._by_source(name, names, user)
            if type(value) in SIMPLE:
                self.settings += first_setting(names, name, value, self._home)
            elif is_computed(self._source(names).statements.get(name, [])):
                self.settings += key_settings(names, name, value)
            return
        if value is not MISSING or "__file__" not in names:  # A later cell may define the name.
            self._bindings.append((names, name, value))
        self.names[id(value)] = min(name, self.names.get(id(value), name))
        if "__file__" not in names:
            self.of_cells[name] = value
        if value is MISSING or self._by_value(name, value):
            return
        self.mutables.setdefault(id(value), (names, name))
        self._queue += (held := code_in(value, self._home))
        steps = [x for x in held if isinstance(x, Composite) and x.is_step]
        self._wrapped |= {
            id(x): x for step in steps for part in step.parts() for x in layers_of(part)
        }
        built, sources = self._by_source(name, names, user), [(self._source(names), name)]
        for home in self._users_namespaces:  # It may have been imported from where it is made.
            for alias in [key for key, item in list(home.items()) if item is value]:
                nodes = self._source(home).statements.get(alias, [])
                if home is not names and any(_assigns(node, alias) for node in nodes):
                    self._statements(name, nodes, home)
                    built, sources = True, [*sources, (self._source(home), alias)]
        if not built and "__file__" not in names:
            # It comes from a cell, so it counts as it was when first seen.
            self._constant(name, Contents(self._home).of(value))
        elif any(is_computed(source.statements.get(key, [])) for source, key in sources):
            if any(is_changed(key, value, source.changed_names) for source, key in sources):
                self.settings += key_settings(value, name, value)
            else:
                self._as_loaded(name, value, names)

    def _as_loaded(self, name: str, value: Any, names: Namespace) -> None:
        """Count data such as parsed settings by its value, unless it holds more than data."""
        contents = Contents(self._home)
        contents.note_changes(names.get("__file__") or "")
        described = contents.at_first_sight(value)
        if not (contents.opaque or contents.variables):
            self._constant(name, described)
            self._attributes_in(name, contents)
        elif not contents.opaque and all(x.startswith(".") for x in contents.variables):
            self.settings += contents.settings + key_settings(value, name, value)
            for path, data in contents.held:
                attributes = path.split(".")
                changes = frozenset(f".{x}" for x in attributes)
                self.settings.append(Setting(name + path, digest(data), changes, attributes[-1]))

    def _attributes_in(self, label: str, contents: Contents) -> None:
        for part, data in contents.held:
            self._constant(f"{label}.{part.lstrip('.')}", data)

    def _attributes(self, value: Any, attributes: set[str], user: Namespace) -> None:
        """What code can take from a module, a function or a step of the user's that it names."""
        if isinstance(value, FunctionType) or (isinstance(value, Composite) and value.is_step):
            self._set_on_function(value, attributes, user)
        is_users = isinstance(value, ModuleType) and is_users_module(value, self._home)
        if is_users and self._is_new((id(value), frozenset(attributes))):
            for name in sorted(attributes & vars(value).keys()):
                self._global(vars(value), name, attributes, user)

    def _set_on_function(self, function: Any, attributes: set[str], user: Namespace) -> None:
        """Count data such as `helper.limit = 5`."""
        names = sorted(x for x in attributes & vars(function).keys() if not x.startswith("__"))
        home = getattr(layers_of(function)[-1], "__globals__", user) if names else user
        sources = self._source(home), self._source(user)
        for name in names:
            label, value = f"{function.__name__}.{name}", vars(function)[name]
            is_set = any(name in source.assigned_attributes for source in sources)
            if not is_set or not self._is_new((id(function), name)):
                continue
            is_variable = any(f".{name}" in source.changed_names for source in sources)
            if is_variable:
                self.mutables[id(function), name] = function, name
            else:
                self._bindings.append((vars(function), name, value))
            if is_variable or not self._by_value(label, value):
                self._queue += code_in(value, self._home)
                for place in (home, user):
                    self._statements(
                        label, self._source(place).statements.get(f".{name}", []), place
                    )
                if not is_variable:
                    self._as_loaded(label, value, home)

    def _by_value(self, label: str, value: Any) -> bool:
        """Count `value` by what it is, unless it is data that can change."""
        if isinstance(value, list | dict | set):
            return False
        contents = Contents(self._home, apart=is_record(type(value)) and "." not in label)
        described = contents.of(value)
        if isinstance(value, CODE) or not contents.mutable:
            self._queue += contents.code
            # The user's own code under its own name is covered by `code`.
            if not isinstance(value, ModuleType | Composite) and not _is_bare(described, label):
                self._constant(label, described)
                self._attributes_in(label, contents)
        return not contents.mutable

    def _by_source(self, name: str, home: Namespace, user: Namespace) -> bool:
        """Count the statements that build a global, in its module and in the one that uses it."""
        found = False
        for names, key in [(home, name), *([(user, f".{name}")] if user is not home else [])]:
            if nodes := self._source(names).statements.get(key):
                self._statements(name, nodes, names)
                found = True
        return found

    def _statements(self, label: str, nodes: list[ast.AST], names: Namespace) -> None:
        with contextlib.suppress(OSError):
            saved_at = os.path.getmtime(names.get("__file__") or "")
            if self._loaded_at < saved_at <= time.time():
                self._constant(label, saved_at)
        self._constant(label, as_data(nodes))
        variables, attributes = names_in(nodes)
        self._documented |= documented_in(nodes)
        self._at_import += [(names, name, attributes) for name in sorted(variables)]

    def _constant(self, label: str, data: Any) -> None:
        self._constants.setdefault(label, set()).add(digest(data))

    def _source(self, names: Namespace) -> Source:
        if id(names) not in self._sources:
            self._sources[id(names)] = source_of(names.get("__file__") or "")
        return self._sources[id(names)]

    @functools.cached_property
    def _users_namespaces(self) -> list[Namespace]:
        modules = [x for x in list(sys.modules.values()) if type(x) is ModuleType]
        return [vars(module) for module in modules if is_users_module(module, self._home)]


def _assigns(node: ast.AST, name: str) -> bool:
    targets = (x for x in ast.walk(node) if isinstance(x, ast.Name) and x.id == name)
    return any(isinstance(target.ctx, ast.Store) for target in targets)


def _is_bare(described: Any, name: str) -> bool:
    """Whether it is a function or class of the user's that has this name and holds nothing."""
    return isinstance(described, list) and described[1] in ([name, {}], [name, False])
