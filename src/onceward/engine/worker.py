"""A worker: it claims the lines that are due and executes them."""

from __future__ import annotations

import asyncio
import contextlib
import logging

from onceward.engine.host import Host
from onceward.engine.lines import Lines
from onceward.errors import OncewardError
from onceward.journal.leases import is_available, this_host
from onceward.workflows.programs import loaded_names

log = logging.getLogger("onceward")
POLL_SECONDS = 0.5


class Worker:
    def __init__(self, host: Host, scope: str | None, concurrency: int) -> None:
        self._host, self._scope, self._concurrency = host, scope, concurrency
        self._hinted = asyncio.Event()

    async def work(self, until_idle: bool) -> None:
        host = self._host
        stop = host.store.listen(self._hinted.set)
        try:
            while host.is_open and not host.closing:
                self._hinted.clear()
                busy = bool(host.tasks)
                try:
                    busy |= await self._recover_dead() | await self._claim()
                except OncewardError as error:
                    if until_idle:
                        raise
                    log.warning("Looking for work failed: %s", error)
                if until_idle and not busy:
                    return
                if until_idle and not host.tasks:
                    continue
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(POLL_SECONDS):
                        await self._hinted.wait()
        finally:
            stop()

    async def _claim(self) -> bool:
        host = self._host
        room = self._concurrency - len(host.tasks)
        leases = await host.store.claim(
            host.holder, loaded_names(), host.timing.lease, room, self._scope
        )
        for task in await asyncio.gather(*(Lines(host, x.scope).take(x) for x in leases)):
            if task:
                task.add_done_callback(lambda _: self._hinted.set())
        return bool(leases)

    async def _recover_dead(self) -> bool:
        """Take over from processes of this host that died, without waiting for their leases."""
        host, names, found = self._host, set(loaded_names()), False
        for lease in await host.store.held(this_host()):
            wanted = lease.topic in names and self._scope in (None, lease.scope)
            if wanted and len(host.tasks) < self._concurrency and is_available(lease):
                found = True
                if task := await Lines(host, lease.scope).recover(lease.line):
                    task.add_done_callback(lambda _: self._hinted.set())
        return found
