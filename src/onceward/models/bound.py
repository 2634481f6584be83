"""A model with its price, retries, rate limit and fallbacks."""

from __future__ import annotations

import random
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property

from onceward.clock import Clock
from onceward.models.limiter import Limiter, Outcome
from onceward.models.prices import Tariff, worst_case
from onceward.models.protocol import Model, ModelError, OnText, Reply, Request
from onceward.records import Usage

Wait = Callable[[float], Awaitable[None]]

FIRST_BACKOFF = 0.5
LONGEST_BACKOFF = 30.0
PUSHBACK = frozenset({"model.rate_limited", "model.overloaded"})
# Waiting cures a rate limit, so it uses up a fraction of an attempt.
RATE_LIMIT_WEIGHT = 0.25

# Workflows may seed the global generator; jitter must neither follow nor disturb it.
_jitter = random.Random().uniform


class Route:
    """One model, and the policy for asking it."""

    def __init__(
        self,
        model: Model,
        find_tariff: Callable[[], Tariff | None],
        limiter: Limiter,
        attempts: int,
        clock: Clock,
    ) -> None:
        self.model = model
        self._find_tariff = find_tariff
        self._limiter = limiter
        self._attempts = attempts
        self._clock = clock

    @cached_property
    def tariff(self) -> Tariff | None:
        return self._find_tariff()

    async def complete(
        self, request: Request, on_text: OnText | None, wait: Wait, *, last: bool
    ) -> Reply:
        """Ask until there is a reply. Only the `last` route sits out a long pause."""
        limiter = self._limiter
        honoured = spent = 0.0
        tries = 0
        while True:
            ticket = await limiter.acquire()
            outcome: Outcome = "failed"
            try:
                # Checked with the slot in hand, so that queued requests see a new pause too.
                if limiter.paused_until > honoured and (delay := self._pause()) > 0:
                    honoured = limiter.paused_until
                    if delay > LONGEST_BACKOFF and not last:
                        break
                    delay += _jitter(0, min(1.0, delay / 4))
                else:
                    tries += 1
                    try:
                        reply = await self.model.complete(request, on_text)
                    except ModelError as error:
                        outcome = "throttled" if error.code in PUSHBACK else "failed"
                        spent += RATE_LIMIT_WEIGHT if error.code == "model.rate_limited" else 1
                        delay = self._backoff(error, tries, spent)
                    else:
                        outcome = "served"
                        return self._priced(reply)
            finally:
                limiter.release(ticket, outcome)
            if delay:
                await wait(delay)
        raise ModelError(
            "model.rate_limited", f"{self.model.id} asks for {delay:.0f} s.", retryable=True
        )

    def _pause(self) -> float:
        return self._limiter.paused_until - self._clock.now()

    def _backoff(self, error: ModelError, tries: int, spent: float) -> float:
        """Seconds before the next try, or zero when a shared pause covers it. Raises at the end."""
        if not error.retryable:
            raise error
        if error.retry_after:
            until = self._clock.now() + error.retry_after
            self._limiter.paused_until = max(self._limiter.paused_until, until)
        if spent > self._attempts - 1:
            raise ModelError(
                error.code,
                f"{error.message} Gave up after attempt {tries}; resume the run to try again.",
                retryable=True,
                retry_after=error.retry_after,
            ) from None
        if error.retry_after:
            return 0.0
        return min(LONGEST_BACKOFF, FIRST_BACKOFF * 2.0 ** min(tries - 1, 16)) * _jitter(0.5, 1)

    def _priced(self, reply: Reply) -> Reply:
        used, tariff = reply.usage, self.tariff
        usd = tariff.cost(used) if tariff else used.usd
        usage = Usage(
            1,
            used.input_tokens,
            used.output_tokens,
            used.cache_read_tokens,
            used.cache_write_tokens,
            usd,
            0 if tariff or usd else 1,
        )
        return Reply(reply.parts, reply.stop, usage)


class BoundModel:
    """What the catalog makes of a word or a model object."""

    def __init__(self, routes: Sequence[Route], clock: Clock) -> None:
        self.id = routes[0].model.id
        self._routes = routes
        self._preferred = routes[:-1]
        self._clock = clock

    @cached_property
    def context_window(self) -> int | None:
        """The first model's, in tokens."""
        route = self._routes[0]
        own: int | None = getattr(route.model, "context_window", None)
        return own or (route.tariff.context_window if route.tariff else None)

    def check(self) -> None:
        """Raise for a missing key or extra, a fallback's too, without sending anything."""
        for route in self._routes:
            if check := getattr(route.model, "check", None):
                check()

    def ceiling(self, input_tokens: int, output_tokens: int) -> float | None:
        """The most that such a request can cost in dollars, or `None` if a price is unknown."""
        most = 0.0
        for route in self._routes:
            if route.tariff is None:
                return None
            most = max(most, worst_case(route.tariff, input_tokens, output_tokens))
        return most

    async def complete(
        self, request: Request, on_text: OnText | None = None, wait: Wait | None = None
    ) -> Reply:
        """A whole, priced reply. Every sleep goes through `wait`, with no slot held."""
        wait = wait or self._clock.sleep
        for route in self._preferred:
            try:
                return await route.complete(request, on_text, wait, last=False)
            except ModelError as error:
                if not error.retryable and error.code != "model.quota":
                    raise
                import logging

                logging.getLogger("onceward").warning("Falling back: %s", error)
        return await self._routes[-1].complete(request, on_text, wait, last=True)
