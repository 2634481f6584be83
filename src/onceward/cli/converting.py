"""Typer imports pydantic to convert any value, even an absent one. That doubles a quick command.

These classes take plainly valid values as they are, and leave the rest to typer. Should it drop
the method that they replace, commands still work, and only start slower.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from typer.core import TyperCommand, TyperGroup

_HOOK = "get_runtime_param"
_NUMBERS = {int: r"[0-9]{1,15}", float: r"[0-9]{1,15}(\.[0-9]+)?"}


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
        kind = param.type_descriptor
        if kind.annotation in _NUMBERS and re.fullmatch(_NUMBERS[kind.annotation], str(value)):
            number, info = kind.annotation(value), kind.parameter_info
            if (info.min is None or info.min <= number) and (
                info.max is None or number <= info.max
            ):
                return number
        elif value is None or (kind.annotation in (str, bool) and type(value) is kind.annotation):
            return value
        elif kind.annotation == list[str] and isinstance(value, list | tuple):
            return list(value)
        elif value in (kind.choices or ()):
            return value
        return self._converter().coerce(value, param=param, ctx=ctx)
