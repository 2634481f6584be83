"""What a request costs: from a stated price, or from the offline genai-prices tables."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Protocol

from onceward.clock import Clock
from onceward.models.config import Price
from onceward.records import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo


class Tariff(Protocol):
    @property
    def context_window(self) -> int | None: ...

    def cost(self, usage: Usage) -> float: ...


class Stated:
    """A price from the settings or from a model object."""

    def __init__(self, price: Price) -> None:
        self.context_window = price.context_window
        self._price = price
        self._read = price.input if price.cache_read is None else price.cache_read
        self._write = price.input if price.cache_write is None else price.cache_write

    def cost(self, usage: Usage) -> float:
        read, written = usage.cache_read_tokens, usage.cache_write_tokens
        fresh = max(0, usage.input_tokens - read - written)
        cached = read * self._read + written * self._write
        return (fresh * self._price.input + cached + usage.output_tokens * self._price.output) / 1e6


class Published:
    """A provider's list price, which can depend on the date and on the request's length."""

    def __init__(self, info: ModelInfo, clock: Clock) -> None:
        self.context_window = info.context_window
        self._info = info
        self._clock = clock

    def cost(self, usage: Usage) -> float:
        import genai_prices

        cached = usage.cache_read_tokens + usage.cache_write_tokens
        counts = genai_prices.Usage(
            input_tokens=max(usage.input_tokens, cached),
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
        )
        prices = self._info.get_prices(datetime.fromtimestamp(self._clock.now(), UTC))
        return float(prices.calc_price(counts)["total_price"])


def published(seller: str | None, url: str | None, name: str, clock: Clock) -> Published | None:
    """The list price of a model, found by its seller's name or else by the server's address."""
    from genai_prices.data_snapshot import get_snapshot

    try:
        _, info = get_snapshot().find_provider_model(name, None, seller, url)
    except LookupError:
        return None
    return Published(info, clock)


def worst_case(tariff: Tariff, input_tokens: int, output_tokens: int) -> float:
    """The most that a request can cost: writing to a cache can cost more than plain input."""
    return max(
        tariff.cost(Usage(1, input_tokens, output_tokens)),
        tariff.cost(Usage(1, input_tokens, output_tokens, cache_write_tokens=input_tokens)),
    )
