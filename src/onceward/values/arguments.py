"""Finds a change that a function makes to an argument so that its caller will see it.

A step gets a copy of its arguments, so such a change would reach nobody. A change that the function
goes on to use, as in `rows.sort(); return rows[0]`, is allowed unless the caller looks for it.
"""

from __future__ import annotations

import ast
import functools
from collections import deque
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from onceward.values.accesses import ANY_ITEM, Access, Path, accesses_in, last_name
from onceward.values.fingerprints import Fingerprint
from onceward.values.objects import attributes_of
from onceward.values.sources import is_users_file, source_of

_CONTAINERS = (list, dict, set, deque, bytearray)
_MAX_HELPERS = 3


class Later(NamedTuple):
    """What a caller does with an argument after the call."""

    paths: list[Path]
    """The parts of it that it reads."""
    is_empty: bool
    """Whether it passes an empty container that it never fills itself."""


def later_uses(body: Fingerprint, step: str, name: str, place: int) -> list[Later]:
    """For each call of `step` in a workflow's body, and its parameter `name` at `place`."""
    return _later_uses((*body.functions.entries, *body.functions.others), step, name, place)


@functools.lru_cache(maxsize=256)
def _later_uses(callers: tuple[CodeType, ...], step: str, name: str, place: int) -> list[Later]:
    found = []
    for code in callers:
        accesses = _accesses_of(code, code.co_filename)
        for given in (x for x in accesses if _is_argument(x, step, name, place)):
            own = [x for x in accesses if x.path[: len(given.path)] == given.path]
            end = given.node.end_lineno or 0
            after = [x for x in own if x.node.lineno > end and last_name(x.parents[0]) != step]
            bindings = [x.parents[0] for x in own if x.changes]
            is_empty = len(bindings) == 1 and _is_empty(getattr(bindings[0], "value", None))
            paths = [x.path[len(given.path) :] for x in after if not x.only_changes]
            found.append(Later(paths, is_empty))
    return found


def _is_argument(access: Access, step: str, name: str, place: int) -> bool:
    match access.parents[:2]:
        case ast.Call(function, args), _:
            return last_name(function) == step and args[place : place + 1] == [access.node]
        case ast.keyword(keyword), call:
            return last_name(call) == step and keyword == name
    return False


def _is_empty(node: ast.expr | None) -> bool:
    match node:
        case ast.List([]) | ast.Dict([]):
            return True
        case ast.Call(ast.Name(name), [], []):  # as in `set()` and `Cart()`
            return name in ("list", "dict", "set", "deque") or name[0].isupper()
    return False


def change_for_caller(
    function: Any, name: str, value: Any, later: Sequence[Later] = (), depth: int = 0
) -> str:
    """The part of the parameter `name` that `function` changes for its caller, if there is one."""
    accesses = changeable_parameters(function).get(name, []) if depth <= _MAX_HELPERS else []
    changes = [x for x in accesses if _only_changes(function, x, value, depth)]
    others = [x for x in accesses if x not in changes]
    is_returned = any(len(x.path) == 1 and _is_returned(x) for x in others)
    for change in changes:
        part = change.path[1:]
        is_named = part and part[-1] != ANY_ITEM
        is_sought = any(
            _overlap(path, part) if use.is_empty else is_named and path == part
            for use in later
            for path in use.paths
        )
        if (is_sought and not is_returned) or not any(_uses(x, change) for x in others):
            return "".join(change.path).removesuffix(ANY_ITEM)
    return ""


def changeable_parameters(function: Any) -> dict[str, list[Access]]:
    """The accesses of each parameter that it may change, and that it does not bind anew."""
    code = function.__code__ if isinstance(function, FunctionType) else None
    return _by_parameter(code, code.co_filename) if code else {}


@functools.lru_cache(maxsize=4096)
def _by_parameter(code: CodeType, filename: str) -> dict[str, list[Access]]:
    accesses = _accesses_of(code, filename) if is_users_file(filename, "", "onceward") else []
    found = {}
    for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        own = [x for x in accesses if x.path[0] == name]
        is_rebound = any(x.kind == "assign" and len(x.path) == 1 for x in own)
        if not is_rebound and any(x.only_changes or x.is_statement for x in own):
            found[name] = own
    return found


@functools.lru_cache(maxsize=256)
def _accesses_of(code: CodeType, filename: str) -> list[Access]:
    nodes = source_of(filename).functions_of(code)
    return accesses_in(nodes[0], nested=True) if len(nodes) == 1 else []


def _only_changes(function: FunctionType, access: Access, value: Any, depth: int) -> bool:
    part, call = _part_of(value, access.path[1:]), access.parents[0]
    if access.only_changes and isinstance(part, _CONTAINERS):
        return True
    if access.kind in ("assign", "augment"):
        # A property's setter may do anything, and `count += 1` makes a new number.
        owner = type(_part_of(value, access.path[1:-1]))
        is_property = isinstance(getattr(owner, access.path[-1][1:], None), property)
        return len(access.path) > 1 and not is_property
    if not (access.is_statement and isinstance(call, ast.Call)):
        return False
    if access.kind == "call":
        helper, place = getattr(type(part), access.method, None), 0
    elif isinstance(call.func, ast.Name) and access.node in call.args:
        helper, place = function.__globals__.get(call.func.id), call.args.index(access.node)
    else:
        return False
    if not isinstance(helper, FunctionType) or place >= helper.__code__.co_argcount:
        return False
    return bool(change_for_caller(helper, helper.__code__.co_varnames[place], part, (), depth + 1))


def _part_of(value: Any, path: Path) -> Any:
    """What the path leads to. Any item stands for all, and a missing one for an empty list."""
    for label in path:
        if label[0] == ".":
            value = attributes_of(value).get(label[1:])
        elif isinstance(value, dict):
            value = value.get(label[1:-1], next(iter(value.values()), []))
        else:
            value = next(iter(value), []) if isinstance(value, list | tuple | deque) else None
    return value


def _overlap(one: Path, other: Path) -> bool:
    return all(a == b or ANY_ITEM in (a, b) for a, b in zip(one, other, strict=False))


def _is_returned(access: Access) -> bool:
    around = (x for x in access.parents if not isinstance(x, ast.Tuple | ast.List | ast.Dict))
    return isinstance(next(around), ast.Return)


def _uses(access: Access, change: Access) -> bool:
    """Whether `access` can see what `change` did, for more than counting it."""
    if access.kind == "alias" or last_name(access.parents[0]) == "len":
        return False
    statement = next((x for x in change.parents if isinstance(x, ast.stmt)), None)
    if statement in access.parents or not _overlap(access.path, change.path):
        return False
    # A test that comes before the change, as in `if x not in xs`, sees it only in a loop.
    tests = [x.test for x in access.parents if isinstance(x, ast.If)]
    is_test = any(x is access.node or x in access.parents for x in tests)
    in_loop = any(isinstance(x, ast.For | ast.AsyncFor | ast.While) for x in access.parents)
    return not is_test or in_loop or access.node.lineno > change.node.lineno
