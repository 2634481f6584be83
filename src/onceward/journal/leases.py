"""Who holds a lease, and the heartbeat that keeps it."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import os
import socket
from collections.abc import Callable
from functools import cache

from onceward.stores.protocol import Lease, Store
from onceward.values.keys import identifier, new_id

log = logging.getLogger("onceward")
POLL_SECONDS = 1.0
Watcher = Callable[[Lease | None], None]
_Grant = tuple[str, str, int, str]
"""A lease's scope, line, epoch and holder."""


@cache
def this_host() -> str:
    """A name that processes share if, and only if, they can see each other's process ids."""
    space = ""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        space = boot.read() + os.readlink("/proc/self/ns/pid")
    return identifier(socket.gethostname(), space)[:12] + ":"


def new_holder(parent: str = "") -> str:
    """A unique name for the holder of a lease. It includes the host and the process id."""
    return f"{parent or f'{this_host()}{os.getpid()}'}:{new_id()[:8]}"


def process_of(holder: str) -> str:
    """The start of a holder's name, which all holders in one process share."""
    return ":".join(holder.split(":")[:2]) + ":"


def is_available(lease: Lease) -> bool:
    """Whether the lease is free, has expired, or is held by a dead process of this host."""
    if not lease.holder or (lease.due_in is not None and lease.due_in <= 0):
        return True
    digits = lease.holder.removeprefix(this_host()).partition(":")[0]
    if not lease.holder.startswith(this_host()) or not digits.isdecimal():
        return False
    if (pid := int(digits)) == os.getpid():
        return False
    import psutil

    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


async def lease_of(store: Store, scope: str, line: str) -> Lease | None:
    return next(iter(await store.leases([(scope, line)])), None)


class Heartbeat:
    """Renews an engine's leases together.

    It also reads them back, regularly and whenever the store hints at a change, so that each run
    learns of a signal or of a new owner.
    """

    def __init__(self, store: Store, ttl: float) -> None:
        self._store, self.ttl = store, ttl
        self.interval = min(POLL_SECONDS, ttl / 4)
        self._held: dict[_Grant, Watcher] = {}
        self._hinted = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self.renewed_at = 0.0

    def hold(self, lease: Lease, watcher: Watcher = lambda _: None) -> None:
        if not self._held:
            self.renewed_at = self._loop.time()
        self._held[lease.scope, lease.line, lease.epoch, lease.holder] = watcher
        if self._task is None:
            self._task = asyncio.create_task(self._beat(), context=contextvars.Context())

    def drop(self, lease: Lease) -> None:
        self._held.pop((lease.scope, lease.line, lease.epoch, lease.holder), None)

    def grants(self) -> list[tuple[str, str, int]]:
        """The scope, line and epoch of each lease that is held. Any thread may ask."""
        return [grant[:3] for grant in list(self._held)]

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def renew_if_due(self) -> None:
        now = self._loop.time()
        if self._held and now - self.renewed_at >= self.ttl / 4:
            await self._store.renew(self.grants(), self.ttl)
            self.renewed_at = now

    async def _beat(self) -> None:
        loop, failing, stop = self._loop, False, self._store.listen(self._hint)
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self.interval):
                        await self._hinted.wait()
                self._hinted.clear()
                started = loop.time()
                try:
                    # A connection that hangs must leave time to renew on another.
                    async with asyncio.timeout(self.ttl / 3):
                        await self.renew_if_due()
                        if self._held:
                            await self._show(dict(self._held))
                    failing = False
                except Exception as error:
                    if not failing:
                        log.warning("A heartbeat failed: %s", str(error) or "no answer in time")
                    failing = True
                # With many runs, hints never stop coming. The pause keeps this from using a core.
                await asyncio.sleep(min(4 * (loop.time() - started), self.ttl / 8, 0.1))
        finally:
            stop()

    def _hint(self) -> None:
        if self._held:
            self._hinted.set()

    async def _show(self, held: dict[_Grant, Watcher]) -> None:
        found = await self._store.leases([grant[:2] for grant in held])
        leases = {(lease.scope, lease.line): lease for lease in found}
        for key in held.keys() & self._held.keys():
            self._held[key](leases.get(key[:2]))
