"""Each place where a function's source reads or changes a variable, or a part of one."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from onceward.values.sources import MUTATORS, FunctionNode

Path = tuple[str, ...]
"""`a.b["k"][i]` is `("a", ".b", "[k]", "[]")`. It starts with "" if its root is not a variable."""
ANY_ITEM = "[]"
_CHANGE_FIRST_ARGUMENT = frozenset({"heappush", "heapify", "insort", "shuffle", "setattr"})


class Access(NamedTuple):
    path: Path
    kind: Literal["read", "alias", "assign", "augment", "call"]
    """An "alias" only gives the path a local name. The uses of that name have the whole path."""
    method: str
    """For a "call": the method that is called on the path."""
    node: ast.expr
    parents: tuple[ast.AST, ...]
    """The nodes around it, the innermost first."""

    @property
    def is_statement(self) -> bool:
        """Whether it is a call, or an argument of one, whose value is not used."""
        around = [x for x in self.parents[:4] if not isinstance(x, ast.Await | ast.keyword)]
        return [type(x) for x in around[:2]] == [ast.Call, ast.Expr]

    @property
    def changes(self) -> bool:
        match self.kind, self.parents[0]:
            case "read", ast.Call(function, [first, *_]) if first is self.node:
                return last_name(function) in _CHANGE_FIRST_ARGUMENT
        return self.kind in ("assign", "augment") or self.method in MUTATORS

    @property
    def only_changes(self) -> bool:
        """True for `a.append(1)` and `a[k] += 1`, and false for `b = a.pop()`."""
        return self.changes and (self.kind in ("assign", "augment") or self.is_statement)


def last_name(node: ast.AST) -> str:
    """`c` for `a.b.c` and for `a.b.c(1)`."""
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return name
        case ast.Call(function):
            return last_name(function)
    return ""


def accesses_in(function: FunctionNode, nested: bool) -> list[Access]:
    """With `nested`, those of the functions that it defines too. Lambdas are always included."""
    roots = [function.body] if isinstance(function, ast.Lambda) else function.body
    nodes = [pair for root in roots for pair in _walk(root, (function,), nested)]
    aliases, sources = _aliases(function, [node for node, _ in nodes])
    found, inner = [], set[ast.AST]()
    for node, parents in nodes:
        if node in inner or not (_step_in(node) or isinstance(node, ast.Name)):
            continue
        assert isinstance(node, ast.expr)
        path, links = _path_of(node)
        inner.update(links)
        is_store = not isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        if path[0] in aliases:
            if is_store and len(path) == 1:
                continue
            path = (*aliases[path[0]], *path[1:])
        match parents[0]:
            case ast.AugAssign() if is_store:
                found.append(Access(path, "augment", "", node, parents))
            case _ if is_store:
                found.append(Access(path, "assign", "", node, parents))
            case _ if node in sources:
                found.append(Access(path, "alias", "", node, parents))
            case ast.Call(called) if called is node and isinstance(node, ast.Attribute):
                found.append(Access(path[:-1], "call", node.attr, node, parents))
            case ast.Expr() if isinstance(node, ast.Call) and last_name(node) == "setdefault":
                found.append(Access(path, "assign", "", node, parents))
            case _:
                found.append(Access(path, "read", "", node, parents))
    return found


def _walk(
    node: ast.AST, parents: tuple[ast.AST, ...], nested: bool
) -> Iterator[tuple[ast.AST, tuple[ast.AST, ...]]]:
    if nested or not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node, parents
        for child in ast.iter_child_nodes(node):
            yield from _walk(child, (node, *parents), nested)


def _step_in(node: ast.AST) -> tuple[ast.expr, str] | None:
    """If `node` takes a part of something: that something, and the label of the part."""
    match node:
        case ast.Attribute(whole, name):
            return whole, f".{name}"
        case ast.Subscript(whole, key) | ast.Call(
            ast.Attribute(whole, "get" | "setdefault"), [key, *_]
        ):
            is_text = isinstance(key, ast.Constant) and isinstance(key.value, str)
            return whole, f"[{ast.literal_eval(key)}]" if is_text else ANY_ITEM
    return None


def _path_of(node: ast.expr) -> tuple[Path, list[ast.AST]]:
    """Its path, and the nodes inside it that the path stands for."""
    labels, links = list[str](), list[ast.AST]()
    while step := _step_in(node):
        links += [node, node.func] if isinstance(node, ast.Call) else [node]
        node, labels = step[0], [step[1], *labels]
    return (node.id if isinstance(node, ast.Name) else "", *labels), [*links, node]


def _aliases(function: FunctionNode, nodes: list[ast.AST]) -> tuple[dict[str, Path], set[ast.AST]]:
    """The local names that stand for a path, as in `for row in rows`, and the paths' nodes."""
    others = {x.arg for x in ast.walk(function.args) if isinstance(x, ast.arg)}
    others.update(
        name for x in nodes if isinstance(x, ast.Global | ast.Nonlocal) for name in x.names
    )
    bound = Counter(x.id for x in nodes if isinstance(x, ast.Name) and type(x.ctx) is ast.Store)
    aliases, sources = dict[str, Path](), set[ast.AST]()
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], source) | ast.NamedExpr(ast.Name(name), source):
                path = _path_of(source)[0]
            case ast.For(
                ast.Name(name) | ast.Tuple([_, ast.Name(name)]),
                ast.Call(ast.Attribute(_, "values" | "items") as source),
            ):
                path = (*_path_of(source)[0][:-1], ANY_ITEM)
            case ast.For(
                ast.Tuple([_, ast.Name(name)]), ast.Call(ast.Name("enumerate"), [source, *_])
            ) | ast.For(ast.Name(name), source):
                path = (*_path_of(source)[0], ANY_ITEM)
            case _:
                continue
        is_copy = any(isinstance(x, ast.Slice) for x in ast.walk(source))
        if path[0] and bound[name] == 1 and name not in others and not is_copy:
            aliases[name] = (*aliases.get(path[0], path[:1]), *path[1:])
            sources.add(source)
    return aliases, sources
