"""Everything in the user's source that a function names, in any module, as hashes.

Functions and classes count by their syntax trees, and the globals that they name as in
`named_globals.py`.
"""

from __future__ import annotations

import atexit
import enum
import inspect
import sys
from collections import OrderedDict
from collections.abc import Sequence
from itertools import chain
from types import FunctionType, ModuleType
from typing import Any

from onceward.values.callables import layers_of
from onceward.values.contents import Composite, first_setting, key_settings
from onceward.values.function_facts import FunctionFacts, facts_of
from onceward.values.held import code_in, methods_in
from onceward.values.keys import digest
from onceward.values.late_imports import LateImports
from onceward.values.named_globals import MISSING, SIMPLE, NamedGlobals
from onceward.values.objects import cell_contents, closure_of, defaults_of
from onceward.values.settings import (
    WITHOUT_SOURCE,
    Setting,
    State,
    called_among,
    changed_by,
    is_changed,
)
from onceward.values.sources import (
    codes_in,
    is_computed,
    is_users_file,
    is_users_module,
    package_of,
    statements_by_name,
)

MAX_KEPT = 512


class Fingerprint(NamedGlobals):
    def __init__(
        self, roots: Sequence[Any], home: str, loaded_at: float, into_steps: bool, salt: str
    ) -> None:
        """`loaded_at` is when the function was defined. A file saved later may not be what runs.

        Without `into_steps` it covers a workflow's body alone, and only lists the steps in `steps`.
        """
        super().__init__(roots, home, loaded_at)
        self._into_steps = into_steps
        self._hashes = {salt}
        self._body = [] if into_steps else list(roots)
        self.changes: set[str] = set()
        """The variables and attributes that its functions assign to or change in place."""
        self.functions: set[FunctionFacts] = set()
        self.running: set[FunctionFacts] = set()
        """Its functions, without those that only built its globals."""
        self.entries = {facts_of(x.__code__) for x in roots if isinstance(x, FunctionType)}
        """The functions that it, and its steps, start in."""
        self._states: list[tuple[Any, str]] = []
        """The data among those, each with a hash of what it held."""
        self.may_handle_errors = False
        """Whether its functions may have a `try` or an `async with`."""
        self.steps: set[str] = set()
        self._is_importing = False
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
            if names.get(name, MISSING) is not then:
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
            label, is_loaded = f"{cls.__name__}.{name}", is_computed(assigned.get(name, []))
            if isinstance(member, type) and member.__qualname__.startswith(f"{cls.__qualname__}."):
                self._queue += [member] if source.classes.get(member.__qualname__) else []
            elif functions := methods_in(member):
                self._queue += [x for f in functions for x in code_in(f, self._home)]
            elif is_changed(f".{name}", member, source.changed_names):
                self.mutables[id(cls), name] = cls, name
                if name in assigned and type(member) in SIMPLE:
                    self.settings += first_setting(cls, name, member, self._home)
                elif is_loaded:
                    self.settings += key_settings(cls, name, member)
            elif name in assigned or name in members or (not node and name[0] != "_"):
                self._bindings += [] if name in members else [(vars(cls), name, member)]
                if not self._by_value(label, member) and is_loaded:
                    self._as_loaded(label, member, names)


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


def _module_of(cls: type) -> ModuleType | None:
    return sys.modules.get(cls.__module__)
