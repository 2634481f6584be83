"""A model with its price, retries, rate limit and fallbacks."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Protocol

from msgspec.structs import replace

from onceward.clock import Clock
from onceward.models.limiter import Limiter, Outcome
from onceward.models.prices import Tariff, priced, worst_case
from onceward.models.protocol import Model, ModelError, OnText, Reply, Request
from onceward.models.rates import Permit, RateLimit
from onceward.models.wire import is_claude
from onceward.records import Usage

FIRST_BACKOFF = 0.5
LONGEST_BACKOFF = 30.0
PUSHBACK = frozenset({"model.rate_limited", "model.overloaded"})
# Waiting cures a rate limit, so it uses up a fraction of an attempt.
RATE_LIMIT_WEIGHT = 0.25
_FREE = Usage()

# Workflows may seed the global generator; jitter must neither follow nor disturb it.
_jitter = random.Random().uniform


class Payer(Protocol):
    """Whoever pays for a request. Every `reserve`, even one that raises, is then settled."""

    async def reserve(self) -> None:
        """Set aside the most that one attempt can cost, before it is sent."""

    def settle(self, cost: Usage | None, *, replied: bool) -> None:
        """The attempt is over. Its cost is `None` if it may have been billed, but is unknown."""

    async def wait(self, seconds: float) -> None:
        """Sleep between attempts. No slot and no reservation is held meanwhile."""


class NoBudget:
    """The payer of a request that is made outside a run."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    async def reserve(self) -> None:
        pass

    def settle(self, cost: Usage | None, *, replied: bool) -> None:
        pass

    async def wait(self, seconds: float) -> None:
        await self._clock.sleep(seconds)


class Route:
    """One model, and the policy for asking it."""

    def __init__(
        self,
        model: Model,
        find_tariff: Callable[[], Tariff | None],
        limiter: Limiter,
        rate: RateLimit,
        attempts: int,
        clock: Clock,
    ) -> None:
        self.model = model
        self._find_tariff = find_tariff
        self._limiter, self._rate = limiter, rate
        self.attempts = attempts
        self._clock = clock

    @cached_property
    def tariff(self) -> Tariff | None:
        return self._find_tariff()

    async def complete(
        self, request: Request, on_text: OnText | None, payer: Payer, *, last: bool
    ) -> Reply:
        """Ask until there is a reply. Only the `last` route waits through a long pause."""
        honoured = spent = 0.0
        tries = 0
        while True:
            try:
                if reply := await self._attempt(request, on_text, payer, honoured):
                    return reply
            except ModelError as error:
                tries += 1
                spent += RATE_LIMIT_WEIGHT if error.code == "model.rate_limited" else 1
                delay = self._backoff(error, tries, spent)
            else:
                honoured = self._limiter.paused_until
                delay = max(0.0, honoured - self._clock.now())
                if delay > LONGEST_BACKOFF and not last:
                    message = f"{self.model.id} asks for a wait of {delay:.0f} s."
                    raise ModelError("model.rate_limited", message, retryable=True)
                delay += _jitter(0, min(1.0, delay / 4))
            if delay:
                await payer.wait(delay)

    async def _attempt(
        self, request: Request, on_text: OnText | None, payer: Payer, honoured: float
    ) -> Reply | None:
        """Send the request once, or not at all if the provider's pause ends after `honoured`."""
        limiter = self._limiter
        ticket, sent = None, False
        permit = Permit(self._rate, request) if self._rate.is_needed else None
        cost: Usage | None = _FREE
        outcome: Outcome = "failed"
        try:
            # The budget comes first, since a request can wait for it at a gate for days.
            await payer.reserve()
            ticket = await limiter.acquire()
            if permit and not self._is_paused(honoured):
                await permit.wait()
            # Checked with the slot in hand, so that queued requests see a new pause too.
            if self._is_paused(honoured):
                return None
            sent = True
            reply = await self.model.complete(request, on_text)
            outcome, cost = "served", priced(self.tariff, reply.usage)
            return replace(reply, usage=cost)
        except ModelError as error:
            outcome = "throttled" if error.code in PUSHBACK else "failed"
            cost = (
                priced(self.tariff, error.usage) if error.usage else None if error.billed else _FREE
            )
            if permit and error.code == "model.rate_limited":
                permit.refused()
            if error.retryable and error.retry_after:
                until = self._clock.now() + error.retry_after
                limiter.paused_until = max(limiter.paused_until, until)
            raise
        except BaseException as error:
            # A request that is abandoned after it was sent may still be billed.
            if sent and not isinstance(error, Exception):
                cost = None
            raise
        finally:
            if ticket is not None:
                limiter.release(ticket, outcome)
            if permit:
                permit.settle(cost)
            payer.settle(cost, replied=outcome == "served")

    def _is_paused(self, honoured: float) -> bool:
        return self._limiter.paused_until > max(honoured, self._clock.now())

    def _backoff(self, error: ModelError, tries: int, spent: float) -> float:
        """Seconds before the next try, or zero when a shared pause covers it. Raises at the end."""
        if not error.retryable:
            raise error
        if spent > self.attempts - 1:
            raise ModelError(
                error.code,
                f"{error.message} Gave up after attempt {tries}; resume the run to try again.",
                retryable=True,
                retry_after=error.retry_after,
            ) from None
        if error.retry_after:
            return 0.0
        return min(LONGEST_BACKOFF, FIRST_BACKOFF * 2.0 ** min(tries - 1, 16)) * _jitter(0.5, 1)


class BoundModel:
    """A model and its fallbacks, as the catalog binds a name or a model object."""

    def __init__(self, routes: Sequence[Route], clock: Clock) -> None:
        self.id = routes[0].model.id
        self.routes = routes
        self._preferred = routes[:-1]
        self._clock = clock

    @cached_property
    def context_window(self) -> int | None:
        """The first model's, in tokens."""
        route = self.routes[0]
        own: int | None = getattr(route.model, "context_window", None)
        return own or (route.tariff.context_window if route.tariff else None)

    @cached_property
    def binds_reasoning(self) -> bool:
        """Whether a change of tools in mid-conversation can cost the model its reasoning."""
        return any(is_claude(route.model.id) for route in self.routes)

    @cached_property
    def for_batches(self) -> BoundModel:
        """The first model alone, at the prices of its provider's batch API."""
        route = copy.copy(self.routes[0])
        route.tariff = route.tariff and route.tariff.for_batches()
        return BoundModel([route], self._clock)

    def check(self) -> None:
        """Raise for a missing key or extra, a fallback's too, without sending anything."""
        for route in self.routes:
            if check := getattr(route.model, "check", None):
                check()

    def ceiling(self, input_tokens: int, output_tokens: int, searches: int = 0) -> float | None:
        """The most that such a request can cost in dollars, or `None` if a price is unknown."""
        most = 0.0
        for route in self.routes:
            if route.tariff is None:
                return None
            most = max(most, worst_case(route.tariff, input_tokens, output_tokens, searches))
        return most

    async def complete(
        self, request: Request, on_text: OnText | None = None, payer: Payer | None = None
    ) -> Reply:
        """A whole, priced reply, from the first model that gives one."""
        payer = payer or NoBudget(self._clock)
        for route in self._preferred:
            try:
                return await route.complete(request, on_text, payer, last=False)
            except ModelError as error:
                if not error.retryable and error.code != "model.quota":
                    raise
                import logging

                logging.getLogger("onceward").warning("Falling back: %s", error)
        return await self.routes[-1].complete(request, on_text, payer, last=True)
