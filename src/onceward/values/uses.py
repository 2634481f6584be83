"""Which variables and attributes some code reads, and which it only writes.

A name is a variable's, or an attribute's with a dot before it. One key of a dict follows the dict's
name in brackets, as in `STATE[calls]`.
"""

from __future__ import annotations

import ast
import builtins
import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

from onceward.values.accesses import ANY_ITEM, Access, accesses_in, last_name
from onceward.values.sources import CONSTRUCTORS, FunctionNode, names_in, source_of

_STEP_MAKERS = frozenset({"step", "tool"})
_REMOVERS = frozenset({"clear", "pop", "popleft", "popitem", "remove", "discard"})
_SHOWERS = frozenset({"asdict", "astuple", "vars", "str", "repr", "model_dump", "model_dump_json"})
_DYNAMIC = ("getattr", "setattr", "vars")
_GENERATORS = frozenset(
    {"uuid1", "uuid4", "getpid", "token_hex", "token_urlsafe", "urandom", "now", "utcnow"}
    | {"time", "time_ns", "monotonic", "perf_counter"}
)


@dataclass
class Uses:
    reads: set[str] = field(default_factory=set)
    direct_reads: set[str] = field(default_factory=set)
    """Those that do more than hand it to a class or a function, as in `Client(LOG)`."""
    result_reads: set[str] = field(default_factory=set)
    """Attributes that it reads of what it has awaited, which is most often a call's result."""
    passed: set[str] = field(default_factory=set)
    """Objects that it uses whole, so that other code may read any of their attributes."""
    shown: set[str] = field(default_factory=set)
    """Those among them that it returns, or turns into text or data."""
    changes: set[str] = field(default_factory=set)
    resets: set[str] = field(default_factory=set)
    """What it assigns to or takes items out of, as opposed to adding to."""
    caches: set[str] = field(default_factory=set)
    """What it changes only to fill in what it found missing."""
    built: set[str] = field(default_factory=set)
    """What it starts from a literal, such as `[]` or `0`."""
    given: set[str] = field(default_factory=set)
    """What it takes from elsewhere, so that the same object may have another name."""
    generated: set[str] = field(default_factory=set)
    """Attributes that a constructor sets to the time or to a random id."""
    configured: set[str] = field(default_factory=set)
    """Attributes that a constructor sets to anything else."""
    mentions: set[str] = field(default_factory=set)
    """Every attribute that it names, methods included."""

    @property
    def is_dynamic(self) -> bool:
        """Whether it can reach attributes that it does not name."""
        return ".__dict__" in self.mentions or not self.reads.isdisjoint(_DYNAMIC)

    def add(self, other: Uses) -> None:
        for name, names in vars(other).items():
            vars(self)[name] |= names


def covers(names: set[str], name: str, keys: Collection[str] = ()) -> bool:
    """Whether `names` has `name`, or one of these keys of it. With no keys, any key will do."""
    if name in names or keys:
        return name in names or any(f"{name}[{key}]" in names for key in keys)
    return any(other.startswith(f"{name}[") for other in names)


class Functions(NamedTuple):
    entries: list[CodeType]
    """The functions of steps and workflows."""
    others: list[CodeType]
    """The functions that those name, and all the methods of the classes that they name."""


def uses_of(functions: Functions, step: Functions | None = None) -> Uses:
    """What the functions use, less the methods that none of them names.

    For a workflow's body, give the functions of a `step`. That leaves out the step itself, other
    functions that are decorated as steps, and the caches of the helpers that both call.
    """
    total, ready, waiting = Uses(), list(functions.entries), functions.others
    while True:
        if not ready:
            ready = [x for x in waiting if _may_run(x, total)]
            waiting = [x for x in waiting if x not in ready]
        if not ready:
            return total
        code = ready.pop()
        uses, is_step = _of_function(code, code.co_filename, step is not None)
        if step is None or not (is_step or code in step.entries):
            ready += [x for x in code.co_consts if isinstance(x, CodeType)]
            if step and code in step.others and uses.caches:
                uses = Uses(**{k: _without(x, uses.caches) for k, x in vars(uses).items()})
            total.add(uses)


def _without(names: set[str], unwanted: set[str]) -> set[str]:
    return {name for name in names if name.partition("[")[0] not in unwanted}


def _is_method(code: CodeType) -> bool:
    owner = code.co_qualname.rpartition(".")[0]
    return bool(owner) and not owner.endswith(">")


def _may_run(code: CodeType, uses: Uses) -> bool:
    name, is_method = code.co_name, _is_method(code)
    if name in ("__repr__", "__str__") and not (uses.shown or f".{name}" in uses.mentions):
        return False
    return not is_method or name.startswith("__") or f".{name}" in uses.mentions or uses.is_dynamic


@functools.lru_cache(maxsize=4096)
def _of_function(code: CodeType, filename: str, without_steps: bool) -> tuple[Uses, bool]:
    """What it uses, apart from the functions inside it, and whether it is decorated as a step."""
    nodes = source_of(filename).functions_of(code)
    if not nodes:
        if code.co_name.endswith(("comp>", "<genexpr>")):  # They count with the code around them.
            return Uses(), False
        # Without its source, it may read whatever it names.
        names = {*code.co_freevars, *code.co_cellvars, *code.co_names}
        names |= {f".{name}" for name in code.co_names}
        return Uses(
            reads=names, direct_reads=names, mentions=names, passed={*names, *code.co_varnames}
        ), False
    uses, local = Uses(given={*code.co_varnames} & {*code.co_cellvars}), {*code.co_varnames}
    for node in nodes:
        accesses = accesses_in(node, nested=False)
        accesses = [x for x in accesses if not (without_steps and _makes_step(x))]
        for access in accesses:
            if access.kind == "assign" and access.path[-1][0] != "[":
                _note_origin(uses, access, code)
            # A constructor has built its object before any step can see it.
            if code.co_name not in CONSTRUCTORS or access.path[:1] != code.co_varnames[:1]:
                _note(uses, access, _awaited_in(node))
        uses.caches |= _caches_in(accesses)
    local -= {*code.co_cellvars}
    uses.reads, uses.resets = _without(uses.reads, local), _without(uses.resets, local)
    uses.changes, uses.built = _without(uses.changes, local), uses.built - local
    uses.given, uses.direct_reads = uses.given - local, _without(uses.direct_reads, local)
    if _is_method(code) and not uses.passed.isdisjoint(code.co_varnames[:1]):
        uses.passed.add("self")
    decorators = [last_name(x) for node in nodes for x in getattr(node, "decorator_list", ())]
    return uses, not _STEP_MAKERS.isdisjoint(decorators)


def _makes_step(access: Access) -> bool:
    """Whether it only hands something over to steps, as in `tools=[cart.add]` or `deps=cart`."""
    inner = next(x for x in access.parents if not isinstance(x, ast.List | ast.Tuple))
    if isinstance(inner, ast.keyword):
        is_method = inner.arg == "tools" and isinstance(access.node, ast.Attribute)
        return is_method or (inner.arg in ("deps", "context") and inner is access.parents[0])
    is_argument = isinstance(inner, ast.Call) and access.node in inner.args
    return is_argument and last_name(inner) in _STEP_MAKERS


@functools.lru_cache(maxsize=16)
def _awaited_in(function: FunctionNode) -> set[str]:
    assignments = [x for x in ast.walk(function) if isinstance(x, ast.Assign)]
    awaited = [x.targets[0] for x in assignments if isinstance(x.value, ast.Await)]
    return {target.id for target in awaited if isinstance(target, ast.Name)}


def _names(access: Access) -> Iterable[tuple[str, bool]]:
    """Each name along its path, and whether a change at the path's end is a change of that name."""
    path = access.path
    for at, label in enumerate(path):
        following = path[at + 1] if at + 1 < len(path) else ANY_ITEM
        if label and label[0] != "[":
            is_key = following[0] == "[" and following != ANY_ITEM
            yield label + following * is_key, following[0] == "["


def _note(uses: Uses, access: Access, awaited: set[str]) -> None:
    path, parent = access.path, access.parents[0]
    uses.mentions.update([*path[1:], f".{access.method}"])
    for name, is_changed in _names(access):
        if is_changed and access.changes:
            uses.changes.add(name)
            if access.method in _REMOVERS or (access.kind == "assign" and path[-1] != ANY_ITEM):
                uses.resets.add(name)
        if not (is_changed and access.only_changes):
            (uses.result_reads if path[0] in awaited and name[0] == "." else uses.reads).add(name)
            uses.direct_reads.update([] if _is_handed_over(access) else [name])
    uses.passed.update(name for name, part in pairwise(path) if part[0] == "[")
    if access.kind in ("read", "alias"):
        uses.passed.add(path[-2] if path[-1] in (".__dict__", ".__class__") else path[-1])
    is_shown = isinstance(parent, ast.Return | ast.FormattedValue) or last_name(parent) in _SHOWERS
    if is_shown and access.kind in ("read", "call"):
        uses.shown.add(path[-1])


def _note_origin(uses: Uses, assignment: Access, code: CodeType) -> None:
    name, value = assignment.path[-1], _assigned_value(assignment)
    nodes: list[ast.AST] = [value] if value else []
    variables, attributes = names_in(nodes)
    called = {last_name(x) for node in nodes for x in ast.walk(node) if isinstance(x, ast.Call)}
    is_literal = value and variables <= called | {"list", "int"} and not attributes
    (uses.built if is_literal else uses.given).add(name)
    if code.co_name in CONSTRUCTORS:
        is_generated = called & _GENERATORS and variables.isdisjoint(code.co_varnames)
        (uses.generated if is_generated else uses.configured).add(name)


def _assigned_value(access: Access) -> ast.expr | None:
    match access.parents[:2]:
        case ast.Assign(_, value) | ast.AnnAssign(_, _, value), *_:
            return value
        case ast.Tuple(targets), ast.Assign(_, ast.Tuple(values)) if len(targets) == len(values):
            return values[targets.index(access.node)]
    return None


def _is_handed_over(access: Access) -> bool:
    match [x for x in access.parents[:3] if not isinstance(x, ast.keyword)]:
        case [ast.Call(ast.Name(name)), around, *_] if not isinstance(around, ast.Await):
            return name == "partial" or not hasattr(builtins, name)
    return False


def _caches_in(accesses: list[Access]) -> set[str]:
    """What is only ever assigned where it was found missing, or after a return of what it had."""
    fills, others = set[str](), set[str]()
    for change in (x for x in accesses if x.changes):
        name = next((x for x in reversed(change.path) if not x.startswith("[")), "")
        own = [x for x in accesses if name in x.path and not x.changes]
        tests = {test for x in own if (test := _test_for_presence(x))}
        returns = [x for x in own if any(isinstance(p, ast.Return) for p in x.parents)]
        is_guarded = any(x in tests or isinstance(x, ast.ExceptHandler) for x in change.parents)
        is_guarded |= any(not tests.isdisjoint(x.parents) for x in returns)
        adds_up = any(change.parents[0] in x.parents for x in own)
        (fills if change.kind == "assign" and is_guarded and not adds_up else others).add(name)
    return fills - others


def _test_for_presence(access: Access) -> ast.If | None:
    """The `if` whose whole test is `key in x`, `x is None`, `x`, or the opposite of one."""
    for parent in access.parents:
        match parent:
            case ast.If():
                return parent
            case ast.Compare(_, [ast.In() | ast.NotIn() | ast.Is() | ast.IsNot()]):
                continue
            case ast.UnaryOp(ast.Not()) | ast.NamedExpr():
                continue
        break
    return None
