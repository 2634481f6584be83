"""Imports inside functions. Such a module may not be loaded yet, so only its source counts."""

from __future__ import annotations

import ast
import importlib.util
import os
from typing import Any

from onceward.values.sources import as_data, is_users_file, names_in, source_of


class LateImports:
    def __init__(self, home: str) -> None:
        self._home, self._seen = home, set[tuple[str, frozenset[str]]]()
        self.found: list[tuple[str, Any]] = []
        """Each name of the user's that the imports can reach, with its source as data."""

    def add(self, module: str, package: str | None, attributes: set[str]) -> None:
        """`attributes` are the names that the importing function mentions."""
        try:
            name = importlib.util.resolve_name(module, package)
            if not self._is_users_package(name.partition(".")[0]):
                return
            spec = importlib.util.find_spec(name)
        except (ImportError, ValueError):
            return
        if not spec or (name, frozenset(attributes)) in self._seen:
            return
        self._seen.add((name, frozenset(attributes)))
        source, wanted = source_of(spec.origin or ""), set(attributes)
        queue = sorted(wanted)
        for item in queue:  # It grows.
            nodes = [*source.statements.get(item, ())]
            nodes += [node for node in source.tree.body if getattr(node, "name", "") == item]
            if nodes:
                self.found.append((item, as_data(nodes)))
            variables, mentioned = names_in(nodes)
            queue += sorted(variables - wanted)
            wanted |= variables | mentioned
        for node in source.tree.body:
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                if alias.name == "*" or (alias.asname or alias.name).partition(".")[0] in wanted:
                    is_from = isinstance(node, ast.ImportFrom)
                    inner = "." * node.level + (node.module or "") if is_from else alias.name  # type: ignore[attr-defined]
                    self.add(inner, spec.parent, wanted | {alias.name})
        for item in attributes if spec.submodule_search_locations else ():
            self.add(f"{name}.{item}", None, attributes)

    def _is_users_package(self, name: str) -> bool:
        spec = importlib.util.find_spec(name)
        places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
        return any(os.path.isabs(x) and is_users_file(x, name, self._home) for x in places)
