"""What model requests cost, and caps on that."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import reduce

from msgspec import Struct


class Usage(Struct, frozen=True, gc=False):
    """Model spend. `input_tokens` includes those read from and written to a cache."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    usd: float = 0.0
    unpriced: int = 0
    """Requests to models with no known price, which `usd` leaves out."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.usd + other.usd,
            self.unpriced + other.unpriced,
        )


_NOTHING = Usage()


def total_of(usages: Iterable[Usage | None]) -> Usage:
    """Their sum, taken a field at a time, which is several times faster for many."""
    some = [usage for usage in usages if usage and usage is not _NOTHING]
    if len(some) < 2:
        return some[0] if some else _NOTHING
    fields = map(operator.attrgetter, Usage.__struct_fields__)
    return Usage(*(reduce(operator.add, map(field, some)) for field in fields))


class Budget(Struct, frozen=True, forbid_unknown_fields=True):
    """A cap on model spend. `None` is no cap."""

    usd: float | None = None
    tokens: int | None = None


class Cost(Struct, frozen=True):
    paid: Usage = _NOTHING
    reused: Usage = _NOTHING
    lost: Usage = _NOTHING
    """The most that the line may have paid for requests whose replies were never recorded."""
