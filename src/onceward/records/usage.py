"""What model requests cost, and caps on that."""

from __future__ import annotations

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


class Budget(Struct, frozen=True, forbid_unknown_fields=True):
    """A cap on model spend. `None` is no cap."""

    usd: float | None = None
    tokens: int | None = None


class Cost(Struct, frozen=True):
    paid: Usage = Usage()
    reused: Usage = Usage()
    lost: Usage = Usage()
    """The most that the line may have paid for requests whose replies were never recorded."""
