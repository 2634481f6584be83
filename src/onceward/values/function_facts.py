"""What the code of a function or a class names and changes, whatever the values."""

from __future__ import annotations

import ast
import dis
import functools
import sys
from types import CodeType
from typing import Any

from onceward.values.keys import digest
from onceward.values.sources import (
    CONSTRUCTORS,
    Source,
    as_data,
    bytecode_as_data,
    codes_in,
    is_users_module,
    names_in,
    source_of,
)

_STATELESS = ("builtins", "typing")
_HANDLERS = (ast.Try, ast.TryStar, ast.AsyncWith)


class FunctionFacts:
    def __init__(self, code: CodeType, skipped: frozenset[CodeType] = frozenset()) -> None:
        """What only the `skipped` functions inside it name or change is left out."""
        source = source_of(code.co_filename)
        nodes = source.functions_of(code)
        self.code, self.has_source = code, bool(nodes)
        self.hash = digest(as_data(nodes) if nodes else bytecode_as_data(code))
        self.changes = source.changed_in(code, skipped)
        handlers = (x for node in nodes for x in ast.walk(node) if isinstance(x, _HANDLERS))
        self.may_handle_errors = not nodes or any(handlers)
        self.nested = {inner.co_name for inner in codes_in(code) if inner is not code}
        left_out = {inner for root in skipped for inner in codes_in(root)}
        codes = [inner for inner in codes_in(code) if inner not in left_out]
        steps = [step for inner in codes for step in dis.get_instructions(inner)]
        self.globals = {x.argval for x in steps if x.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
        self.reassigned = {x.argval for x in steps if x.opname == "STORE_GLOBAL"}
        decorators = (x for node in nodes for x in getattr(node, "decorator_list", ()))
        self.is_setter = any(_last_name(x) == "setter" for x in decorators)
        defaults = [x for n in nodes for x in (*n.args.defaults, *n.args.kw_defaults) if x]
        variables, mentioned = names_in([x for x in defaults if not _is_dependency(x)])
        self.globals |= variables - set(code.co_freevars)
        # Text counts too, for getattr(config, "RATE").
        texts = {x.argval for x in steps if isinstance(x.argval, str) and x.argval.isidentifier()}
        self.attributes = texts | mentioned
        loads = (x.argval for x in steps if x.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST"))
        is_constructor = code.co_name in CONSTRUCTORS
        self.reads = set() if is_constructor else {x for x in loads if isinstance(x, str)}
        """The attributes whose values it may use."""
        self.documented = documented_in([*nodes]) or (
            {""} if "__doc__" in texts - self.globals else set()
        )
        self.imports = [
            (step.argval, steps[at - 2].argval)
            for at, step in enumerate(steps)
            if step.opname == "IMPORT_NAME" and isinstance(steps[at - 2].argval, int)
        ]


# By id, since equal code objects can come from two files.
_facts: dict[int, FunctionFacts] = {}


def facts_of(code: CodeType) -> FunctionFacts:
    if id(code) not in _facts:
        _facts[id(code)] = FunctionFacts(code)
    return _facts[id(code)]


def documented_in(nodes: list[ast.AST]) -> set[str]:
    """The names of the things whose docstrings the nodes read."""
    found = set()
    for node in (node for root in nodes for node in ast.walk(root)):
        match node:
            case ast.Attribute(value, "__doc__"):
                found.add(_last_name(value))
            case ast.Call(function, [value]) if _last_name(function) == "getdoc":
                found.add(_last_name(value))
    return found


def _is_dependency(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and _last_name(node.func) == "Depends"


def _last_name(node: ast.AST) -> str:
    """`c` for `a.b.c`."""
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return name
    return ""


@functools.lru_cache(maxsize=4096)
def variables_around(code: Any, filename: str) -> tuple[set[str], set[str]]:
    """The variables in a function's reach, and its parameters whose defaults are not literal."""
    source = source_of(filename)
    nodes = source.functions_of(code)
    if not nodes:
        return set(), set(code.co_varnames) if "<" in code.co_qualname else set()
    given = nodes[0].args
    positional = [*given.posonlyargs, *given.args][::-1]
    defaults = [*zip(positional, given.defaults[::-1], strict=False)]
    defaults += [(a, d) for a, d in zip(given.kwonlyargs, given.kw_defaults, strict=True) if d]
    return source.changed_around(code), {a.arg for a, d in defaults if names_in([d])[0]}


@functools.lru_cache(maxsize=1024)
def class_facts(kind: Any, home: str) -> tuple[set[str], set[str], bool]:
    """What the files of a class change and assign to, and whether a library's base has state."""
    sources, is_mixed = list[Source](), False
    for base in kind.__mro__:
        if is_users_module(module := sys.modules.get(base.__module__), home):
            sources.append(kept_source_of(str(getattr(module, "__file__", ""))))
        else:
            is_mixed |= "__init__" in vars(base) and base.__module__ not in _STATELESS
    changed = [source.changed_names for source in sources]
    assigned = set[str]().union(*(source.assigned_attributes for source in sources))
    return changed[0] if len(changed) == 1 else set[str]().union(*changed), assigned, is_mixed


kept_source_of = functools.lru_cache(maxsize=256)(source_of)
