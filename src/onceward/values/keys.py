"""Identity: how arguments become hashes. Stored keys depend on every byte of this."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import datetime
import decimal
import enum
import json
import math
import os
import re
import uuid
from binascii import b2a_base64
from collections import deque
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

import msgspec

from onceward.errors import OncewardError

MASK = 2**63 - 1
MAX_NESTING = 100
ATOMS = frozenset({str, int, bool, type(None)})

_encode = msgspec.json.Encoder(order="deterministic").encode


def _hash(value: object) -> bytes:
    try:
        data = _encode(value)
    except UnicodeEncodeError:
        data = json.dumps(msgspec.to_builtins(value), sort_keys=True).encode()
    return sha256(data).digest()


def digest(*parts: object) -> str:
    """120 bits of a hash of JSON data, as 20 characters."""
    return b2a_base64(_hash(parts))[:20].decode()


def identifier(*parts: object) -> str:
    """A stable id that is safe in a path, a URL and a command."""
    return _hash(parts)[:10].hex()


def new_id() -> str:
    return os.urandom(10).hex()


def token(*parts: object) -> int:
    """A member of a history. A history is the sum of its members, so order does not count."""
    return int.from_bytes(_hash(parts)[:8]) & MASK


def describe(
    value: Any, types: list[str], where: str, depth: int = 0, secrets: list[str] | None = None
) -> Any:
    """`value` as JSON data that is the same in every process.

    What JSON cannot tell apart goes into `types`, so that `Buy(1)` and `Sell(1)` differ. A secret
    is masked, and its digest goes into `secrets`.
    """
    kind = type(value)
    if kind in ATOMS or (kind is float and math.isfinite(value)):
        return value
    if depth > MAX_NESTING:
        raise OncewardError(
            "value.refused", f"{where} is nested over {MAX_NESTING} deep, or contains itself."
        )

    def inner(item: Any) -> Any:
        return item if type(item) in ATOMS else describe(item, types, where, depth + 1, secrets)

    if secrets is not None and hasattr(kind, "get_secret_value"):
        secrets.append(digest(inner(value.get_secret_value())))
    if kind is not list and kind is not dict:
        types.append("Path" if isinstance(value, os.PathLike) else kind.__name__)
    if isinstance(value, list | tuple | deque | range):
        return [inner(item) for item in value]
    if isinstance(value, set | frozenset):
        start = len(types)
        items = sorted(map(inner, value), key=repr)
        types[start:] = sorted(types[start:])
        return items
    fields = value if isinstance(value, Mapping) else _fields(value)
    if fields is None:
        return inner(_scalar(value, where))
    if all(type(name) is str for name in fields):
        return {name: inner(item) for name, item in fields.items()}
    types.append("keys")
    return {json.dumps(inner(name)): inner(item) for name, item in fields.items()}


def _fields(value: Any) -> dict[str, Any] | None:
    if hasattr(type(value), "__pydantic_fields_set__"):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    return None


def _scalar(value: Any, where: str) -> Any:
    match value:
        case enum.Enum():
            return value.value
        case str():
            return str.__str__(value)
        case int():
            return int(value)
        case float():
            return float(value) if math.isfinite(value) else repr(float(value))
        case bytes() | bytearray():
            return base64.urlsafe_b64encode(value).decode()
        case datetime.date() | datetime.time():
            return value.isoformat()
        case datetime.timedelta():
            return value.total_seconds()
        case os.PathLike():
            return os.fspath(value)
        case decimal.Decimal() | uuid.UUID():
            return str(value)
        case re.Pattern():
            return [value.pattern, value.flags]
        case complex() | datetime.timezone():
            return repr(value)
    if type(value).__module__.partition(".")[0] in (
        "pydantic",
        "ipaddress",
        "fractions",
        "zoneinfo",
    ):
        return str(value)
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__get_pydantic_core_schema__") and not isinstance(value, type):
        from pydantic import TypeAdapter

        with contextlib.suppress(ValueError, TypeError):
            return TypeAdapter(type(value)).dump_python(value, mode="json")
    raise OncewardError(
        "value.refused",
        f"{where} holds a {type(value).__name__}, which the journal cannot compare or store. "
        "Use JSON data, a dataclass or a pydantic model. A client or a pool comes through Depends.",
    )
