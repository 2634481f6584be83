"""A model's limits for each minute: from its endpoint's settings, its headers or its refusals."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from onceward.clock import loop_timeout
from onceward.models.config import Endpoint
from onceward.models.pacing import Pacer
from onceward.models.protocol import Request, Text, ToolCall, ToolResult
from onceward.records import Usage

USED_SHARE = 0.96
"""Of a limit. Requests do not arrive as evenly as they were sent."""
SCOUT_SECONDS = 0.25
"""How long the other requests wait for the headers that answer a model's very first one."""
FIRST_GUESS = 3000
"""Requests a minute, for a provider that refuses many and names no limit."""
_REFUSALS_TO_GUESS = 16
_GUESS_CUT = 0.8
_GUESS_GROWTH = 0.0002
_NO_LIMIT = 1e6
_CHARACTERS_PER_TOKEN = 4
_FIRST_OUTPUT_GUESS = 500
_HEADERS = {
    "x-ratelimit-{}-requests": "requests",
    "x-ratelimit-{}-tokens": "tokens",
    "anthropic-ratelimit-requests-{}": "requests",
    "anthropic-ratelimit-input-tokens-{}": "input",
    "anthropic-ratelimit-output-tokens-{}": "output",
}
Amounts = dict[str, float]
"""By what a limit counts: "requests", "tokens", "input" or "output"."""


def limits_of(endpoint: Endpoint | None) -> Amounts:
    given = {"requests": endpoint.rpm, "tokens": endpoint.tpm} if endpoint else {}
    return {unit: limit for unit, limit in given.items() if limit}


class Guess:
    """A limit on requests. Refusals lower it, and replies raise it ever faster until it is gone."""

    def __init__(self) -> None:
        self.per_minute = 0.0
        """It is 0 while there is no guess."""
        self._refused = self._served = self._sent_at_cut = 0

    def refused(self, number: float, sent: float) -> None:
        """The request with this `number` was refused, when `sent` had been sent in all."""
        self._refused += 1
        if not self.per_minute and self._refused >= _REFUSALS_TO_GUESS:
            self.per_minute = FIRST_GUESS
        # One sent before the last cut says nothing new, and neither does an outage.
        elif self.per_minute and number > self._sent_at_cut and self._served:
            self.per_minute *= _GUESS_CUT
        else:
            return
        self._served, self._sent_at_cut = 0, int(sent)

    def served(self) -> None:
        self._served += 1
        self._refused = max(self._refused - 1, 0)
        self.per_minute *= 1 + _GUESS_GROWTH * self._served
        if self.per_minute > _NO_LIMIT:
            self.per_minute = self._refused = 0


class RateLimit:
    """Limits that were set always pace requests. Learned ones do so only when they run low.

    `reports` says that the model's adapter passes its traffic to `on_request` and `on_response`.
    """

    def __init__(self, pacer: Pacer, limits: Amounts, reports: bool) -> None:
        self.pacer, self.named = pacer, limits
        self.guess = Guess()
        self.learns = not limits
        self.is_needed = bool(limits) or reports
        self.used: Counter[str] = Counter()
        """All that this process has sent, by its estimates."""
        self.free_until: Amounts = {}
        """How far `used` may rise before requests are paced."""
        self.newest_heard = 0
        self.surplus: Amounts = {}
        """By how much recent replies exceeded the guess from their request's size."""
        self.scouted = asyncio.Event()
        self.scout: Permit | None = None
        if not reports:
            self.scouted.set()

    @property
    def limits(self) -> Amounts:
        guessed = self.guess.per_minute
        return self.named or ({"requests": guessed} if guessed else {})

    def seconds(self, amounts: Mapping[str, float]) -> float:
        shares = (amounts.get(unit, 0) / limit for unit, limit in self.limits.items())
        return max(shares, default=0.0) * 60 / USED_SHARE

    def has_room(self, amounts: Mapping[str, float]) -> bool:
        return all(self.used[x] + amounts[x] <= self.free_until.get(x, -1) for x in self.limits)


class Permit:
    """One attempt's passage under a `RateLimit`."""

    def __init__(self, rate: RateLimit, request: Request) -> None:
        self._rate, self._request = rate, request
        self._guess: Amounts = {}
        self._used: Counter[str] = Counter()
        self._paid: float | None = None
        self.sent = asyncio.Event()

    async def wait(self) -> None:
        """Return when the request may be sent."""
        rate = self._rate
        await self._follow_scout()
        if rate.limits and not rate.has_room(self._estimate()):
            await rate.pacer.wait(self._cost)
        rate.used.update(self._estimate() if rate.limits else {"requests": 1})
        self._used = rate.used.copy()
        _PERMIT.set(self)

    async def _follow_scout(self) -> None:
        """Let one request go first. It loads the SDK, and its answer may name the limits."""
        rate = self._rate
        if rate.scout is None:
            rate.scout = self
        elif not rate.scouted.is_set():
            await rate.scout.sent.wait()
            with suppress(TimeoutError):
                async with loop_timeout(SCOUT_SECONDS):
                    await rate.scouted.wait()
            rate.scouted.set()

    async def _cost(self) -> float:
        # The provider may have reported more room while this request was in the queue.
        if self._rate.has_room(estimate := self._estimate()):
            return 0.0
        self._paid = self._rate.seconds(estimate)
        return self._paid

    def _estimate(self) -> Amounts:
        if not self._guess:
            size = _characters(self._request) / _CHARACTERS_PER_TOKEN
            self._guess = {"requests": 1, "tokens": size, "input": size, "output": 0}
        output = min(self._request.settings.max_tokens or _FIRST_OUTPUT_GUESS, _FIRST_OUTPUT_GUESS)
        surplus = self._rate.surplus or {"tokens": output, "output": output}
        return {unit: max(x + surplus.get(unit, 0), 0) for unit, x in self._guess.items()}

    def hear(self, headers: Mapping[str, str]) -> None:
        rate, number = self._rate, self._used["requests"]
        rate.scouted.set()
        if not rate.learns or number < rate.newest_heard:
            return
        rate.newest_heard = number
        for pattern, unit in _HEADERS.items():
            if limit := _number(headers.get(pattern.format("limit"))):
                left = _number(headers.get(pattern.format("remaining")))
                # A tenth stays in reserve, and other processes are told of the same remainder.
                rate.named[unit] = limit
                rate.free_until[unit] = self._used[unit] + (left - limit / 10) / 4

    def refused(self) -> None:
        """The provider answered that its rate limit was reached."""
        self._rate.guess.refused(self._used["requests"], self._rate.used["requests"])

    def settle(self, usage: Usage | None) -> None:
        """The attempt is over, whether or not it was sent."""
        rate = self._rate
        if usage and usage.requests:
            rate.guess.served()
        if rate.scout is self:
            rate.scouted.set()
            self.sent.set()
        if usage and usage.tokens and self._guess:
            # Anthropic, which limits input apart, does not count what it read from its cache.
            fresh, output = usage.input_tokens - usage.cache_read_tokens, usage.output_tokens
            actual = {"requests": 1, "tokens": usage.tokens, "input": fresh, "output": output}
            for unit, amount in actual.items():
                over = amount - self._guess[unit]
                rate.surplus[unit] = 0.8 * rate.surplus.get(unit, over) + 0.2 * over
            if self._paid is not None:
                rate.pacer.correct(rate.seconds(actual) - self._paid)


_PERMIT: ContextVar[Permit] = ContextVar("onceward.permit")


async def on_request(_: Any) -> None:
    """An HTTP client's hook."""
    if permit := _PERMIT.get(None):
        permit.sent.set()


async def on_response(response: Any) -> None:
    """An HTTP client's hook."""
    if permit := _PERMIT.get(None):
        permit.hear(response.headers)


def _number(header: str | None) -> int:
    """Zero for a header that is missing or is no count, as when Azure sends -1."""
    return int(header) if header and header.isdecimal() and len(header) < 19 else 0


def _characters(request: Request) -> int:
    size = len(request.instructions)
    for message in request.messages:
        for part in message.parts:
            if isinstance(part, Text | ToolResult):
                size += len(part.text)
            elif isinstance(part, ToolCall):
                size += len(part.arguments)
    return size
