"""Typer imports pydantic to convert any value, even an absent one. That doubles a quick command.

These classes convert only the values that need it. Should typer drop the method that they
replace, commands still work, and only start slower.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from typer.core import TyperCommand, TyperGroup

_HOOK = "get_runtime_param"


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _deferred(super().get_params(ctx))


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _deferred(super().get_params(ctx))


def _deferred(params: list[Any]) -> list[Any]:
    for param in params:
        if hasattr(param, _HOOK):
            vars(param).setdefault(_HOOK, partial(_OnDemand, getattr(param, _HOOK)))
    return params


class _OnDemand:
    def __init__(self, converter: Callable[[], Any]) -> None:
        self._converter = converter

    def coerce(self, value: Any, param: Any, ctx: Any) -> Any:
        is_text = isinstance(value, str) and param.type_descriptor.annotation is str
        if value is None or is_text or (value is param.default and isinstance(value, int)):
            return value
        return self._converter().coerce(value, param=param, ctx=ctx)
