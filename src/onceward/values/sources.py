"""The user's source as syntax trees, in which comments, layout and docstrings do not count."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from types import CodeType, ModuleType
from typing import Any, NamedTuple

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_FOREIGN = (
    os.path.dirname(os.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen",
)
_IGNORED = frozenset({"decorator_list", "type_comment", "kind", "ctx"})
CONSTRUCTORS = frozenset({"__init__", "__post_init__", "__new__", "model_post_init"})
_STARTERS = frozenset({"Engine", "run", "run_sync"})
"""A function that mentions one of these is the program itself, and no part of its set-up."""
_EMPTY = frozenset({"list", "dict", "set", "deque", "Counter", "defaultdict", "OrderedDict"})
MUTATORS = frozenset(
    {"append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault"}
    | {"pop", "popleft", "popitem", "remove", "discard", "clear", "sort", "reverse", "subtract"}
)


def package_of(item: Any) -> str:
    name = item.__name__ if isinstance(item, ModuleType) else getattr(item, "__module__", "")
    return str(name).partition(".")[0]


@functools.lru_cache(maxsize=4096)
def is_users_file(filename: str, package: str, home: str) -> bool:
    """Installed code is the user's only if it is in `home`, the package of the step at hand."""
    if "site-packages" in filename or "dist-packages" in filename:
        return package == home != "onceward"
    return not filename.startswith(_FOREIGN)


def is_users_module(module: ModuleType | None, home: str) -> bool:
    if module is None or module.__name__ == "__main__":
        return True
    filename = vars(module).get("__file__")
    return bool(filename) and is_users_file(str(filename), package_of(module), home)


class Change(NamedTuple):
    """A place in a function that assigns to a name that is not local, or changes it in place."""

    name: str
    """A variable's name, an attribute's with a dot before it, or a `key_name`."""
    line: int
    depth: int
    """How many functions are around it."""


class Source:
    def __init__(self, text: str) -> None:
        self.tree, self._codes = ast.Module([], []), set[CodeType]()
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(text)
                self._codes = set(codes_in(compile(tree, "", "exec", dont_inherit=True)))
        except (SyntaxError, ValueError):
            return
        self.tree = tree

    def functions_of(self, code: CodeType) -> list[FunctionNode]:
        """The definitions on the line of `code`. Empty if the file no longer holds that code."""
        nodes = self._functions.get(code.co_firstlineno, []) if code in self._codes else []
        return [node for node in nodes if getattr(node, "name", "<lambda>") == code.co_name]

    @cached_property
    def _functions(self) -> dict[int, list[FunctionNode]]:
        found: dict[int, list[FunctionNode]] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, FunctionNode):
                line = min(n.lineno for n in [node, *getattr(node, "decorator_list", ())])
                found.setdefault(line, []).append(node)
        return found

    @cached_property
    def classes(self) -> dict[str, ast.ClassDef]:
        """By qualified name."""
        found: dict[str, ast.ClassDef] = {}
        queue: list[tuple[str, ast.AST]] = [("", self.tree)]
        for prefix, node in queue:
            if isinstance(node, ast.ClassDef):
                found[prefix + node.name], prefix = node, f"{prefix}{node.name}."
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                prefix += f"{node.name}.<locals>."
            queue += [
                (prefix, x) for x in ast.iter_child_nodes(node) if not isinstance(x, ast.expr)
            ]
        return found

    @cached_property
    def statements(self) -> dict[str, list[ast.AST]]:
        """For each name, the statements outside functions that give it its value or change it."""
        found = statements_by_name(self.tree.body)
        for function, calls in self._set_up.items():
            changed = (_changed_path(node) for node in ast.walk(function))
            for name in {name for path in changed for name in path}:
                found.setdefault(name, []).extend(calls)
        return found

    @cached_property
    def _set_up(self) -> dict[ast.FunctionDef, list[ast.AST]]:
        """Functions such as `configure()` that only the top of the file calls, with those calls."""
        defined = {node.name: node for node in self.tree.body if isinstance(node, ast.FunctionDef)}
        found: dict[ast.FunctionDef, list[ast.AST]] = {}
        for statement in self.tree.body:
            match statement:
                case ast.Expr(ast.Call(ast.Name(name))) if name in defined:
                    found.setdefault(defined[name], []).append(statement)
        uses = Counter(node.id for node in _names(self.tree)) if found else {}
        return {
            function: calls
            for function, calls in found.items()
            if uses[function.name] == len(calls)
            and _STARTERS.isdisjoint(set().union(*names_in([function])))
        }

    @cached_property
    def changes(self) -> list[Change]:
        """Constructors and the file's set-up only build their objects, so they are left out."""
        found, queue = [], [(node, 0, False) for node in ast.iter_child_nodes(self.tree)]
        for node, depth, counts in queue:
            if isinstance(node, FunctionNode):
                builds = getattr(node, "name", "") in CONSTRUCTORS or node in self._set_up
                depth, counts = depth + 1, not builds
            if counts and isinstance(node, ast.expr | ast.stmt):
                names = [*_changed_by(node), *_changed_keys(node)]
                found += [Change(name, node.lineno, depth) for name in names]
            queue += [(child, depth, counts) for child in ast.iter_child_nodes(node)]
        return found

    @cached_property
    def changed_names(self) -> set[str]:
        return {change.name for change in self.changes}

    @cached_property
    def assigned_attributes(self) -> set[str]:
        nodes = (node for node in ast.walk(self.tree) if isinstance(node, ast.Attribute))
        return {node.attr for node in nodes if isinstance(node.ctx, ast.Store)}

    @cached_property
    def reassigned_globals(self) -> set[str]:
        nodes = (node for node in ast.walk(self.tree) if isinstance(node, ast.Global))
        return {name for node in nodes for name in node.names} & self.changed_names

    def changed_in(self, code: CodeType, skipped: Iterable[CodeType] = ()) -> set[str]:
        """What the function of `code` changes, outside the `skipped` functions in it."""
        lines = {line for node in self.functions_of(code) for line in _lines(node)}
        for node in (node for inner in skipped for node in self.functions_of(inner)):
            lines.difference_update(_lines(node))
        return {x.name for x in self.changes if x.line in lines}

    def changed_around(self, code: CodeType) -> set[str]:
        """The variables around a nested function that can change after it has been defined."""
        line = code.co_firstlineno
        spans = [_lines(node) for nodes in self._functions.values() for node in nodes]
        outermost = max((span for span in spans if line in span), key=len, default=range(0))
        later = (x for x in self.changes if x.depth > 1 or x.line >= line)
        return {x.name for x in later if x.line in outermost}


def source_of(filename: str) -> Source:
    linecache.checkcache(filename)
    return _parse("".join(linecache.getlines(filename)))


_parse = functools.lru_cache(maxsize=256)(Source)


def _lines(node: FunctionNode) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _changed_by(node: ast.AST) -> list[str]:
    path = _changed_path(node)
    return path if isinstance(node, ast.Global | ast.Nonlocal) else path[-1:]


def _changed_path(node: ast.AST) -> list[str]:
    match node:
        case ast.Global(names) | ast.Nonlocal(names):
            return names
        case ast.Attribute(ctx=ast.Store() | ast.Del()):
            return [*_path(node.value), f".{node.attr}"]
        case ast.Subscript(ctx=ast.Store() | ast.Del()):
            return _path(node)
        case ast.Call(ast.Attribute(receiver, method)) if method in MUTATORS:
            return _path(receiver)
    return []


def key_name(key: object) -> str:
    """How a dict's key stands among the changed names."""
    return f"[{key}"


def _changed_keys(node: ast.AST) -> list[str]:
    """The keys that are written out, whichever dict they are in, as with attributes."""
    match node:
        case ast.Subscript(ctx=ast.Store() | ast.Del()):
            return _last_key(node)
        case ast.Call(ast.Attribute(receiver, "set"), args):
            keys = [key_name(x.value) for x in args[1:2] if isinstance(x, ast.Constant)]
            return [*keys, *(f"{name}.set" for name in _path(receiver)[-1:])]
        case ast.Call(ast.Attribute(receiver, "update"), args, keywords):
            tables = [x for table in args if isinstance(table, ast.Dict) for x in table.keys]
            written = [x.value for x in tables if isinstance(x, ast.Constant)]
            return [*map(key_name, [*written, *(x.arg for x in keywords)])] or _last_key(receiver)
        case ast.Call(ast.Attribute(_, method)) if method in MUTATORS:
            return _last_key(node)
    return []


def _last_key(node: ast.AST) -> list[str]:
    """`a["b"]["c"][d]` gives the name of "c"."""
    match node:
        case ast.Subscript(_, ast.Constant(str(key))) | ast.Call(
            ast.Attribute(_, "get" | "setdefault" | "pop"), [ast.Constant(str(key)), *_]
        ):
            return [key_name(key)]
        case ast.Subscript(value) | ast.Call(ast.Attribute(value)):
            return _last_key(value)
    return []


def _path(node: ast.AST) -> list[str]:
    """`a.b[0].c` gives ["a", ".b", ".c"]."""
    match node:
        case ast.Name(name):
            return [name]
        case ast.Attribute(value, name):
            return [*_path(value), f".{name}"]
        case ast.Subscript(value) | ast.Call(value) | ast.Starred(value):
            return _path(value)
    return []


def statements_by_name(body: list[ast.stmt]) -> dict[str, list[ast.AST]]:
    """Each statement comes with the heads of the `if`, `for` and `with` blocks around it."""
    found: dict[str, list[ast.AST]] = {}

    def visit(node: ast.AST, heads: list[ast.AST]) -> None:
        if isinstance(node, FunctionNode | ast.ClassDef):
            return
        children = list(ast.iter_child_nodes(node))
        blocks = [
            x for x in children if isinstance(x, ast.stmt | ast.excepthandler | ast.match_case)
        ]
        own = [x for x in children if x not in blocks]
        for name in dict.fromkeys(_set_by(node, own)):
            found.setdefault(name, []).extend([*heads, *own])
        for block in blocks:
            visit(block, [*heads, *own])

    for statement in body:
        visit(statement, [])
    return found


def _set_by(statement: ast.AST, parts: list[ast.AST]) -> Iterator[str]:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(receiver))):  # as in RATES.update(...)
            yield from _path(receiver)
    for node in (node for part in parts for node in ast.walk(part)):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            yield from _path(node)


def is_computed(nodes: list[ast.AST]) -> bool:
    """Whether statements call or look up something, so that the source may not tell the value."""
    for node in (node for root in nodes for node in ast.walk(root)):
        match node:
            case ast.Call(function) if ast.unparse(function).rpartition(".")[2] not in _EMPTY:
                return True
            case ast.Subscript(ast.Name("environ") | ast.Attribute(), ctx=ast.Load()):
                return True
    return False


def names_in(nodes: list[ast.AST]) -> tuple[set[str], set[str]]:
    """The variables that the nodes read, and the attributes that they mention."""
    every = [node for root in nodes for node in ast.walk(root)]
    local = {n.id for c in every if isinstance(c, ast.comprehension) for n in _names(c.target)}
    variables = {n.id for n in every if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
    return variables - local, {node.attr for node in every if isinstance(node, ast.Attribute)}


def _names(node: ast.AST) -> Iterator[ast.Name]:
    return (inner for inner in ast.walk(node) if isinstance(inner, ast.Name))


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def as_data(node: Any) -> Any:
    """A syntax tree as JSON data that is the same in every version of Python."""
    if isinstance(node, list):
        return [as_data(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.AST):
        fields = {n: as_data(v) for n, v in ast.iter_fields(node) if v and n not in _IGNORED}
        return [type(node).__name__, fields]
    return node


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def bytecode_as_data(item: Any) -> Any:
    """Stands in for the syntax tree of a function whose source is missing."""
    if isinstance(item, CodeType):
        return [item.co_code.hex(), item.co_names, [bytecode_as_data(c) for c in item.co_consts]]
    return sorted(map(repr, item)) if isinstance(item, frozenset) else repr(item)
