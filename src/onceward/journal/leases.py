"""Who holds a lease, and the heartbeat that keeps it."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import os
import socket
from collections.abc import Callable, Iterable
from functools import cache

from onceward.stores.protocol import Batch, Lease, Store, Wake
from onceward.values.keys import identifier, new_id

log = logging.getLogger("onceward")
POLL_SECONDS = 1.0
PAUSE_PER_LINE = 0.0001
"""Reading many leases takes longer, so it is done less often."""
Watcher = Callable[[Lease | None], None]
_Line = tuple[str, str]
"""A scope and a line."""
_Grant = tuple[int, str]
"""An epoch and a holder."""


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
    """Renews an engine's leases together, and reads them back for their watchers.

    That is how a run learns of a signal or of a new owner. A lease that this engine has woken is
    read at once. A store's hint does not say which line was woken, so all the leases are read after
    one, and regularly. The more there are, the longer the pause between two such sweeps.
    """

    def __init__(self, store: Store, ttl: float) -> None:
        self._store, self.ttl = store, ttl
        self.interval = min(POLL_SECONDS, ttl / 4)
        self._held: dict[_Line, dict[_Grant, Watcher]] = {}
        """A line has two grants if the next one comes before the last is dropped."""
        self._woken: set[_Line] = set()
        self._hinted = asyncio.Event()
        self._beating: asyncio.Task[None] | None = None
        self._showing_woken: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self.renewed_at = 0.0

    def hold(self, lease: Lease, watcher: Watcher = lambda _: None) -> None:
        if not self._held:
            self.renewed_at = self._loop.time()
        self._held.setdefault((lease.scope, lease.line), {})[lease.epoch, lease.holder] = watcher
        if self._beating is None:
            self._beating = asyncio.create_task(self._beat(), context=contextvars.Context())

    def drop(self, lease: Lease) -> None:
        grants = self._held.get(line := (lease.scope, lease.line), {})
        if grants.pop((lease.epoch, lease.holder), None) and not grants:
            del self._held[line]

    def grants(self) -> list[tuple[str, str, int]]:
        """The scope, line and epoch of each lease that is held. Any thread may ask."""
        held = self._held.copy().items()
        return [(*line, epoch) for line, grants in held for epoch, _ in grants.copy()]

    def committed(self, batch: Batch) -> None:
        """Read back the leases held here that `batch` has woken."""
        for write in batch.writes:
            if type(write) is Wake and (line := (batch.scope, write.line)) in self._held:
                self._woken.add(line)
                self._showing_woken = self._showing_woken or asyncio.Task(
                    self._show_woken(), context=contextvars.Context()
                )

    async def close(self) -> None:
        for task in (self._beating, self._showing_woken):
            if task:
                task.cancel()
                await asyncio.wait([task])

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
                        await self._show(self._held)
                    failing = False
                except Exception as error:
                    if not failing:
                        log.warning("A heartbeat failed: %s", str(error) or "no answer in time")
                    failing = True
                # With many runs, hints never stop coming. The pause keeps this from using a core.
                pause = max(min(4 * (loop.time() - started), 0.1), PAUSE_PER_LINE * len(self._held))
                await asyncio.sleep(min(pause, self.interval / 2))
        finally:
            stop()

    def _hint(self) -> None:
        if self._held:
            self._hinted.set()

    async def _show_woken(self) -> None:
        while self._woken:
            lines, self._woken = self._woken, set()
            with contextlib.suppress(Exception):  # The next sweep reads them, or logs the failure.
                async with asyncio.timeout(self.ttl / 3):
                    await self._show(lines)
        self._showing_woken = None

    async def _show(self, lines: Iterable[_Line]) -> None:
        """Only a grant that was held before the read can be judged by it."""
        if held := {line: [*self._held[line]] for line in lines if line in self._held}:
            leases = {(x.scope, x.line): x for x in await self._store.leases([*held])}
            for line, grants in held.items():
                for grant in grants:
                    if watcher := self._held.get(line, {}).get(grant):
                        watcher(leases.get(line))
