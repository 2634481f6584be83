"""JSON bytes that keep any Python text intact.

msgspec refuses a lone surrogate, which JSON can hold as an escape; the standard library
takes over for those rare values.
"""

from __future__ import annotations

import json
from functools import cache
from typing import Any, TypeVar, overload

import msgspec

T = TypeVar("T")

_encode = msgspec.json.Encoder().encode
_decoder = cache(msgspec.json.Decoder)


def dumps(value: object) -> bytes:
    """Encode JSON data or a record. NaN becomes null: users' values go through a `Codec`."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


@overload
def loads(data: bytes, shape: type[T]) -> T: ...
@overload
def loads(data: bytes, shape: Any = Any) -> Any: ...
def loads(data: bytes, shape: Any = Any) -> Any:
    """Decode what `dumps` wrote, as `shape`. Raises `ValueError` when it does not fit."""
    try:
        return _decoder(shape).decode(data)
    except msgspec.DecodeError:
        return msgspec.convert(json.loads(data), shape)
