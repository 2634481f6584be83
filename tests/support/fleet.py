"""Engines that share one store, and a store that misbehaves on request."""

import asyncio
import uuid
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from onceward import Engine, OncewardError
from onceward.stores import store_from
from onceward.stores.protocol import Unavailable
from tests.support.world import World


class Site(AsyncExitStack):
    """Engines with connections of their own, as separate processes would have."""

    def __init__(self, url):
        super().__init__()
        self.url, self.scope, self.world = url, uuid.uuid4().hex, World()

    async def engine(self, **options):
        """Its `store` is `Unreliable`, with no fault set."""
        store = self.world.store if self.url == "memory:" else store_from(self.url)
        options = {"scope": self.scope, "model": self.world.model, **options}
        return await self.enter_async_context(Engine(Unreliable(store), **options))


class Unreliable:
    """Wraps a store. Each fault is a predicate over a batch, or `away` for every call."""

    def __init__(self, store):
        self.store, self.away, self.faults = store, False, 0
        self.loses_ack = self.loses_write = self.hangs = lambda batch: False
        self.loses_claims = 0
        self.held_up = []

    def __getattr__(self, name):
        method = getattr(self.store, name)

        async def call(*arguments):
            if self.away:
                raise Unavailable("The store is away.")
            result = await method(*arguments)
            if name == "claim" and result and self.loses_claims:
                self.loses_claims -= 1
                raise Unavailable("The answer was lost.")
            return result

        return method if name in ("open", "close", "listen", "locate") else call

    async def commit(self, batch):
        if self.hangs(batch):
            self.held_up.append(batch)
            await asyncio.Future()
        if self.away or await _holds(self.loses_write, batch):
            self.faults += 1
            raise Unavailable("The write was lost.")
        await self.store.commit(batch)
        if await _holds(self.loses_ack, batch):
            self.faults += 1
            raise Unavailable("The answer was lost.")


async def _holds(predicate, batch):
    verdict = predicate(batch)
    return await verdict if asyncio.iscoroutine(verdict) else verdict


def has(kind):
    return lambda batch: any(isinstance(write, kind) for write in batch.writes)


def first_try(predicate=lambda batch: True):
    """Holds for each batch that `predicate` picks, but not for its retry."""
    seen = []

    def holds(batch):
        fresh = predicate(batch) and not any(batch is other for other in seen)
        seen.append(batch)
        return fresh

    return holds


async def until_status(engine, run, status):
    async with asyncio.timeout(20):
        while (run := await engine.get(run)).status != status:
            await asyncio.sleep(0.005)
    return run


def refused(code):
    return pytest.raises(OncewardError, check=lambda error: error.code == code)


@asynccontextmanager
async def working(engine, **options):
    stop = asyncio.Event()
    task = asyncio.create_task(engine.work(stop=stop, **options))
    try:
        yield task
    finally:
        stop.set()
        await task
