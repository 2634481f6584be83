"""Everything in the user's source that a function names, in any module, as hashes.

Functions and classes count by their syntax trees. An immutable global counts by its value, and any
other by the statements outside functions that build it. Data that those statements load, and that
no function changes, counts by its value too.
"""

from __future__ import annotations

import ast
import atexit
import contextlib
import enum
import functools
import inspect
import os
import sys
import time
from collections import OrderedDict
from collections.abc import Sequence
from itertools import chain
from types import FunctionType, ModuleType
from typing import Any

from onceward.values.callables import layers_of
from onceward.values.contents import CODE, Composite, Contents, first_setting
from onceward.values.function_facts import FunctionFacts, documented_in, facts_of
from onceward.values.held import code_in, methods_in
from onceward.values.keys import ATOMS, digest
from onceward.values.late_imports import LateImports
from onceward.values.objects import (
    cell_contents,
    closure_of,
    defaults_of,
    is_record,
)
from onceward.values.settings import WITHOUT_SOURCE, Setting, State, called_among, changed_by
from onceward.values.sources import (
    Source,
    as_data,
    codes_in,
    is_computed,
    is_users_file,
    is_users_module,
    names_in,
    package_of,
    source_of,
    statements_by_name,
)

Namespace = dict[str, Any]
_MISSING = object()
_SIMPLE = (*ATOMS, float)
MAX_KEPT = 512


class Fingerprint:
    def __init__(
        self, roots: Sequence[Any], home: str, loaded_at: float, into_steps: bool, salt: str
    ) -> None:
        """`loaded_at` is when the function was defined. A file saved later may not be what runs.

        Without `into_steps` it covers a workflow's body alone, and only lists the steps in `steps`.
        """
        self._home, self._loaded_at, self._into_steps = home, loaded_at, into_steps
        self._queue, self._seen = list(roots), set[Any]()
        self._hashes = {salt}
        self._constants: dict[str, set[str]] = {}
        self._bindings: list[tuple[Any, str, Any]] = []
        self.mutables: dict[Any, tuple[Any, str]] = {}
        """The globals that it names and that can change: by identity, their holder and name."""
        self._body = [] if into_steps else list(roots)
        self.changes: set[str] = set()
        """The variables and attributes that its functions assign to or change in place."""
        self.functions: set[FunctionFacts] = set()
        self.running: set[FunctionFacts] = set()
        """Its functions, without those that only built its globals."""
        self.entries = {facts_of(x.__code__) for x in roots if isinstance(x, FunctionType)}
        """The functions that it, and its steps, start in."""
        self.settings: list[Setting] = []
        self.of_cells: dict[str, Any] = {}
        """The globals that it names in a notebook, where no file says which are constants."""
        self._states: list[tuple[Any, str]] = []
        """The data among those, each with a hash of what it held."""
        self.may_handle_errors = False
        """Whether its functions may have a `try` or an `async with`."""
        self.steps: set[str] = set()
        self.names: dict[int, str] = {}
        """By the id of a global's value, the name under which the code reaches it."""
        self._wrapped: dict[int, Any] = {}
        """Functions that a table holds as steps. Building that table does not run them."""
        self._sources: dict[int, Source] = {}
        self._at_import: list[tuple[Namespace, str, set[str]]] = []
        """The globals that statements outside functions name, with the attributes they mention."""
        self._is_importing = False
        self._documented: set[str] = set()
        self._visited: list[Any] = []
        self._imports = LateImports(home)
        self._visit_all()
        if into_steps and self.of_cells:
            self._watch_cells()
        for name, data in self._imports.found:
            self._constant(name, data)
        if self._documented:
            self._count_docstrings()
        self._visited.clear()
        self.code = digest(sorted(self._hashes))[:12]
        self.constants = {name: digest(sorted(x))[:12] for name, x in self._constants.items()}

    @property
    def is_current(self) -> bool:
        """False once a name that it covers is bound anew, as a notebook's cell can do."""
        for names, name, then in self._bindings:
            if names.get(name, _MISSING) is not then:
                return False
        states = self._states
        return not states or all(State(x, self._home).hash == then for x, then in states)

    @property
    def values(self) -> list[Any]:
        """The values of the globals that it names, apart from those that functions assign to."""
        return [value for _, _, value in self._bindings]

    @property
    def surroundings(self) -> list[Any]:
        """For a workflow's body: the workflow, and the values from outside it that it names."""
        variables = [_value_in(holder, name) for holder, name in self.mutables.values()]
        functions = [x for root in self._body if isinstance(root, Composite) for x in root.parts()]
        cells = [cell for x in functions for cell in getattr(x, "__closure__", None) or ()]
        variables += [value for cell in cells for value in cell_contents(cell)]
        return [*self._body, *variables, *self.values]

    def with_steps(self) -> Fingerprint:
        """For a workflow's body: the same, with the code of its steps."""
        return fingerprint_of(self._body, self._loaded_at)

    def _is_new(self, key: Any) -> bool:
        return not (key in self._seen or self._seen.add(key))  # type: ignore[func-returns-value]

    def _visit_all(self) -> None:
        """First the code that can run, and then the code that only built its globals."""
        done = 0
        while self._queue or done < len(self._at_import):
            queue, self._queue = self._queue, []
            for item in queue:
                if self._is_new(id(item)):
                    self._visit(item)
            if not self._queue and done < len(self._at_import):
                (names, name, attributes), self._is_importing = self._at_import[done], True
                done += 1
                if id(names.get(name)) not in self._wrapped:
                    self._global(names, name, attributes, names)

    def _count_docstrings(self) -> None:
        """Count those that the code reads. If it is unclear whose it reads, all of them count."""
        items = [(getattr(x, "__name__", None) or x.name, x) for x in self._visited]
        known = {label for name, x in items for label in (name, self.names.get(id(x)))}
        for name, item in items:
            is_read = not self._documented.isdisjoint([name, self.names.get(id(item))])
            # A dataclass with no docstring gets its signature as one.
            if (is_read or self._documented - known) and not str(item.__doc__).startswith(
                f"{name}("
            ):
                self._constant(f"{name}.__doc__", inspect.cleandoc(str(item.__doc__)))

    def _visit(self, item: Any) -> None:
        if isinstance(item, FunctionType):
            if is_users_file(item.__code__.co_filename, package_of(item), self._home):
                self._function(item)
                self._visited.append(item)
        elif isinstance(item, Composite):
            self._visited.append(item)
            self.steps |= {item.name} if item.is_step else set()
            for part in item.parts() if self._into_steps or not item.is_step else ():
                self._queue += (held := code_in(part, self._home))
                self.entries |= {facts_of(x.__code__) for x in held if isinstance(x, FunctionType)}
                if callable(part) and not isinstance(part, Composite):
                    self._by_value(item.name, part)
        elif isinstance(item, type) and is_users_module(_module_of(item), self._home):
            self._class(item)
            self._visited.append(item)

    def _function(self, function: FunctionType) -> None:
        code, names = function.__code__, function.__globals__
        facts = facts_of(code)
        if self._is_importing and not self._into_steps:
            # A factory defines steps, and does not run them.
            steps = {getattr(layers_of(x)[-1], "__code__", None) for x in self._wrapped.values()}
            if skipped := frozenset(x for x in codes_in(code) if x in steps and x is not code):
                facts = FunctionFacts(code, skipped)
        self._documented |= facts.documented
        self._hashes.add(facts.hash)
        self.changes |= facts.changes
        self.functions.add(facts_of(code))
        if not self._is_importing:
            self.running.add(facts)
        self.may_handle_errors |= facts.may_handle_errors or bool(facts.imports)
        self.steps |= facts.nested
        for name in sorted(facts.globals):
            if not (self._is_importing and id(names.get(name)) in self._wrapped):
                self._global(names, name, facts.attributes, names)
        for name, value in defaults_of(function).items() if not facts.has_source else ():
            self._by_value(name, value)
        for value in closure_of(function).values():
            self._attributes(value, facts.attributes, names)
        for module, level in facts.imports:
            self._imports.add("." * level + module, names.get("__package__"), facts.attributes)

    def _global(self, names: Namespace, name: str, attributes: set[str], user: Namespace) -> None:
        """`user` is the module whose code names it, and `attributes` are those that it mentions."""
        value = names.get(name, _MISSING)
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
            if type(value) in _SIMPLE:
                self.settings += first_setting(names, name, value, self._home)
            return
        if value is not _MISSING or "__file__" not in names:  # A later cell may define the name.
            self._bindings.append((names, name, value))
        self.names[id(value)] = min(name, self.names.get(id(value), name))
        if "__file__" not in names:
            self.of_cells[name] = value
        if value is _MISSING or self._by_value(name, value):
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
            is_variable = any(key in source.changed_names for source, key in sources)
            if not is_variable:
                self._as_loaded(name, value, names)

    def _watch_cells(self) -> None:
        """A later cell may change their data in place."""
        for name, value in self.of_cells.items():
            if id(value) in self.mutables and (state := State(value, self._home)).hash:
                names = frozenset([name, WITHOUT_SOURCE, *state.attributes])
                members = (member for cls in state.classes for member in vars(cls).values())
                written = (x for x in chain(*map(methods_in, members)) if type(x) is FunctionType)
                methods = {facts_of(x.__code__) for x in written}
                if changed_by(called_among(self.running | methods, self.entries)).isdisjoint(names):
                    self._states.append((value, state.hash))
                    self.settings.append(Setting(f"what {name} holds", state.hash, names))

    def _as_loaded(self, name: str, value: Any, names: Namespace) -> None:
        """Count data such as parsed settings by its value, unless it holds more than data."""
        contents = Contents(self._home)
        contents.note_changes(names.get("__file__") or "")
        described = contents.at_first_sight(value)
        if not (contents.opaque or contents.variables):
            self._constant(name, described)
            self._attributes_in(name, contents)
        elif not contents.opaque and all(x.startswith(".") for x in contents.variables):
            variables = frozenset(contents.variables)
            self.settings += [setting._replace(names=variables) for setting in contents.settings]
            self.settings += [
                Setting(name + path, digest(data), variables, path.rpartition(".")[2])
                for path, data in contents.held
            ]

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

    def _class(self, cls: type) -> None:
        names = vars(module) if (module := _module_of(cls)) else {}
        source = self._source(names)
        node = source.classes.get(cls.__qualname__)
        assigned = statements_by_name(node.body) if node else {}
        self._queue += cls.__bases__
        self._hashes.add(digest(cls.__name__, [base.__name__ for base in cls.__bases__]))
        for name, nodes in assigned.items():
            self._statements(f"{cls.__name__}.{name}", nodes, names)
        members = {x.name: x.value for x in cls} if issubclass(cls, enum.Enum) else {}
        for name, member in (dict(vars(cls)) | members).items():
            label = f"{cls.__name__}.{name}"
            if isinstance(member, type) and member.__qualname__.startswith(f"{cls.__qualname__}."):
                self._queue += [member] if source.classes.get(member.__qualname__) else []
            elif functions := methods_in(member):
                self._queue += [x for f in functions for x in code_in(f, self._home)]
            elif f".{name}" in source.changed_names:
                self.mutables[id(cls), name] = cls, name
                if name in assigned and type(member) in _SIMPLE:
                    self.settings += first_setting(cls, name, member, self._home)
            elif name in assigned or name in members or (not node and name[0] != "_"):
                self._bindings += [] if name in members else [(vars(cls), name, member)]
                self._by_value(label, member)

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


_kept: OrderedDict[tuple[Any, ...], tuple[Fingerprint, object]] = OrderedDict()
"""The keys hold ids, so each fingerprint is kept with the objects that have those ids."""
atexit.register(_kept.clear)  # Otherwise the user's objects might never be finalized.


def fingerprint_of(
    code: Sequence[Any], loaded_at: float, into_steps: bool = True, salt: str = ""
) -> Fingerprint:
    """Of `Contents.code`. Closures that one `def` makes share a fingerprint, so it is kept.

    `salt` stands for code that is not Python's, such as a script's source.
    """
    home = package_of(code[0]) if code else ""
    named = [
        x.__code__ if isinstance(x, FunctionType) and "<" in x.__qualname__ else x for x in code
    ]
    key = (into_steps, salt, *map(id, named))
    found, _ = _kept.pop(key, (None, None))
    if found is None or not found.is_current:
        found = Fingerprint(code, home, loaded_at, into_steps, salt)
    _kept[key] = found, named
    if len(_kept) > MAX_KEPT:
        _kept.popitem(last=False)
    return found


def _value_in(holder: Any, name: str) -> Any:
    return (holder if isinstance(holder, dict) else vars(holder)).get(name)


def _assigns(node: ast.AST, name: str) -> bool:
    targets = (x for x in ast.walk(node) if isinstance(x, ast.Name) and x.id == name)
    return any(isinstance(target.ctx, ast.Store) for target in targets)


def _module_of(cls: type) -> ModuleType | None:
    return sys.modules.get(cls.__module__)


def _is_bare(described: Any, name: str) -> bool:
    """Whether it is a function or class of the user's that has this name and holds nothing."""
    return isinstance(described, list) and described[1] in ([name, {}], [name, False])
