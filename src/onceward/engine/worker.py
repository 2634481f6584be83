"""A worker: it claims the lines that are due and executes them."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
from collections import Counter
from collections.abc import Collection, Sequence

from onceward.engine.handoffs import SWEEP_SECONDS, handoff_topics, is_handed_off, receive
from onceward.engine.isolation import Isolation
from onceward.engine.launcher import Launcher
from onceward.engine.presence import Presence, offer_of
from onceward.engine.runtime import Runtime, why_not_taken
from onceward.engine.slots import Pool, Slot
from onceward.engine.ticks import Ticker
from onceward.errors import OncewardError
from onceward.journal.leases import is_available, new_holder, process_of, this_host
from onceward.journal.runs import RunRow, newest_run
from onceward.journal.writer import is_outage
from onceward.records import UNFINISHED
from onceward.stores.protocol import Conflict, Lease, LeaseLost, Release, Unavailable

log = logging.getLogger("onceward")
POLL_SECONDS = 0.25
SLOW_SCAN_SECONDS = 0.01
LEAVE_SECONDS = 2.0
"""How long a stopping worker waits for a store that does not answer."""


class Worker:
    def __init__(
        self,
        runtime: Runtime,
        scope: str | None,
        concurrency: int,
        per_scope: int | None,
        grace: float,
        finish_only: bool = False,
    ) -> None:
        per_scope = concurrency if per_scope is None else per_scope
        for name, limit in (("concurrency", concurrency), ("per_scope", per_scope)):
            if not isinstance(limit, int) or limit < 1:
                raise OncewardError("worker.invalid", f"{name} must be 1 or more, not {limit!r}.")
        if not 0 <= grace < math.inf:
            raise OncewardError("worker.invalid", f"grace must be 0 s or more, not {grace!r}.")
        self._runtime, self._scope, self._grace = runtime, scope, grace
        self._concurrency, self._per_scope, self._finish_only = concurrency, per_scope, finish_only
        self._holder, self._presence = new_holder(), Presence(runtime)
        self._ticker = Ticker(runtime, scope, self._holder)
        self._loop = asyncio.get_running_loop()
        self._runs: dict[asyncio.Task[RunRow], Lease] = {}
        self._hinted, self._stopping = asyncio.Event(), asyncio.Event()
        self._isolation = Isolation(runtime, self._runs, self._hinted.set)
        isolate = self._isolation.before_step
        self._pool = Pool(runtime, self._hold, self._stopping, set(), finish_only, isolate)
        self._ahead: set[str] = set()
        """The scopes that filled the worker last time. The next claim tries the others first."""
        self._handed_off: list[str] = []
        """The topics of runs that other code has refused."""
        self._sweep_at = self._scan_at = 0.0

    async def work(self, until_idle: bool, stop: asyncio.Event | None) -> None:
        """Serve until stopped, cancelled or idle. Its runs go back to the queue before it ends."""
        serving = asyncio.create_task(self._serve(until_idle, stop or asyncio.Event()))
        self._runtime.workers[serving] = self._stopping
        serving.add_done_callback(self._runtime.workers.pop)
        try:
            await asyncio.shield(serving)
        finally:
            self._stopping.set()
            await asyncio.wait([serving])

    async def _serve(self, until_idle: bool, stop: asyncio.Event) -> None:
        if stop.is_set():
            return
        self._runtime.claimants.add(self._holder)
        seeking = asyncio.create_task(self._seek(until_idle))
        signals = [asyncio.create_task(event.wait()) for event in (stop, self._stopping)]
        try:
            await asyncio.wait([seeking, *signals], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._stopping.set()
            self._hinted.set()
            self._runtime.grace_ends = self._loop.time() + self._grace
            # A claim under way is left to finish, so that what it takes is handed back too.
            await asyncio.wait([seeking, *self._pool.filling], timeout=LEAVE_SECONDS)
            for task in (seeking, *signals):
                task.cancel()
            await asyncio.gather(self._leave(), self._runtime.hand_back(self._grace, self._runs))
            self._runtime.claimants.remove(self._holder)
            if isolating := self._isolation.task:
                await asyncio.wait([isolating], timeout=LEAVE_SECONDS)
                isolating.cancel()
        if seeking.done() and not seeking.cancelled():
            seeking.result()

    async def _leave(self) -> None:
        with contextlib.suppress(OncewardError, TimeoutError):
            async with asyncio.timeout(LEAVE_SECONDS):
                await self._presence.withdraw()

    async def _seek(self, until_idle: bool) -> None:
        runtime, failing_since = self._runtime, None
        stop_listening = runtime.store.listen(self._hinted.set)
        try:
            while not self._stopping.is_set():
                self._hinted.clear()
                busy, started = self._is_busy(until_idle), self._loop.time()
                try:
                    if failing_since is not None:
                        await self._outlast(failing_since)
                    busy |= await self._look(thorough=until_idle and not busy)
                    failing_since = None
                except OncewardError as error:
                    if until_idle and not busy:
                        raise
                    if failing_since is None:
                        log.warning("Looking for work failed, and goes on: %s", error)
                        failing_since = started
                if until_idle and not busy:
                    return
                if not until_idle or self._is_busy(True):
                    await self._pause(POLL_SECONDS, self._hinted)
        finally:
            stop_listening()

    def _is_busy(self, with_runtime: bool) -> bool:
        runtime = self._runtime
        if self._runs or self._pool.filling or self._isolation.task:
            return True
        return runtime.loopers.has_runs_coming_back or (with_runtime and bool(runtime.tasks))

    async def _pause(self, seconds: float, until: asyncio.Event) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await until.wait()

    async def _outlast(self, since: float) -> None:
        """Raise if the store is still away. After a long outage, pause before claiming.

        Every lease has expired by then, and the pause lets owners that are alive renew theirs.
        """
        heartbeat = self._runtime.heartbeat
        await self._runtime.store.held(self._holder)
        if self._loop.time() - since > self._runtime.timing.lease / 2:
            await self._pause(2 * heartbeat.interval, self._stopping)

    async def _look(self, thorough: bool) -> bool:
        """Take as many runs as there is room for. Returns whether it found any."""
        names, found = self._runtime.programs.topics(), False
        offer = offer_of(self._runtime, self._scope, self._finish_only)
        await self._presence.announce(offer)
        # After a freeze its own leases have expired. Renew them, or it would claim them again.
        await self._runtime.heartbeat.renew_if_due()
        await self._ticker.look(thorough)
        if thorough or self._loop.time() >= self._sweep_at:
            self._sweep_at = self._loop.time() + SWEEP_SECONDS
            self._handed_off = await handoff_topics(self._runtime, offer)
            found = await self._adopt({*names, *self._handed_off})
        names = self._handed_off if self._finish_only else [*names, *self._handed_off]
        if self._ahead:
            counts = self._counts()
            share = self._concurrency / (len(counts) + 1)
            heavy = {scope for scope, count in counts.items() if count >= share}
            found |= bool(await self._fill(names, self._ahead | heavy))
        if self._room():
            taken = await self._fill(names, set())
            self._ahead = set() if self._room() or self._scope else taken
            found |= bool(taken)
        return found

    def _room(self) -> int:
        if self._stopping.is_set() or self._isolation.task:
            return 0
        return max(self._concurrency - len(self._runs), 0)

    def _counts(self) -> Counter[str]:
        return Counter(lease.scope for lease in self._runs.values())

    async def _fill(self, names: Sequence[str], shunned: set[str]) -> set[str]:
        """Claim until the worker is full or nothing is due. Returns the scopes that it served."""
        runtime, served = self._runtime, set[str]()
        while names and (room := self._room()):
            counts, started = self._counts(), self._loop.time()
            skip = shunned | {scope for scope, n in counts.items() if n >= self._per_scope}
            if self._scope in skip or (skip and started < self._scan_at):
                break
            # A claim may return lines of one scope only, so ask for what the fullest has room for.
            most = max((n for scope, n in counts.items() if scope not in skip), default=0)
            limit = min(room, self._per_scope - most)
            # Each claim has a holder of its own, since the holder is part of the fence.
            holder = new_holder(self._holder)
            leases = await runtime.store.claim(
                holder, names, runtime.timing.lease, limit, self._scope, sorted(skip)
            )
            # To skip a scope, the store reads past its whole backlog. Where that is slow and finds
            # nothing, spend at most a fifth of the time on it.
            spent = self._loop.time() - started
            if skip and not leases and spent > SLOW_SCAN_SECONDS:
                self._scan_at = self._loop.time() + min(4 * spent, SWEEP_SECONDS)
            await self._take(leases)
            served.update(lease.scope for lease in leases)
            if len(leases) < limit:
                break
        return served

    async def _adopt(self, names: Collection[str]) -> bool:
        """Take leases that are known to be unused, without waiting for them to expire.

        They are those of this host's dead processes, and those that this worker holds but is not
        executing, because the answer to a claim was lost or an outage stopped the run.
        """
        runtime, adopted, counts = self._runtime, list[Lease](), self._counts()
        running = {(x.scope, x.line, x.epoch) for x in self._runs.values()}
        # An expired lease is left to a claim, which takes it in its turn.
        held = [x for x in await runtime.store.held(this_host()) if (x.due_in or 0) > 0]
        processes = {process_of(x.holder): x for x in held}
        dead = tuple(name for name, x in processes.items() if is_available(x))
        for lease in held:
            if (
                lease.holder.startswith((self._holder, *dead))
                and lease.topic in names
                and self._scope in (None, lease.scope)
                and (lease.scope, lease.line, lease.epoch) not in running
                and len(adopted) < self._room()
                and counts[lease.scope] < self._per_scope
            ):
                with contextlib.suppress(Conflict):
                    adopted.append(await Launcher(runtime, lease.scope).grant(lease, self._holder))
                    counts[lease.scope] += 1
        await self._take(adopted)
        return bool(adopted)

    async def _take(self, leases: Sequence[Lease]) -> None:
        runtime = self._runtime

        async def take(lease: Lease) -> None:
            try:
                if is_handed_off(lease):
                    if not (received := await receive(runtime, lease)):
                        return
                    lease = received
                await Slot(self._pool).fill(Launcher(runtime, lease.scope).take(lease))
            except Exception as error:
                if isinstance(error, Unavailable | LeaseLost) or is_outage(error):
                    raise
                # One line that cannot be read must not stop every worker that meets it.
                log.error("Line %s cannot be executed here: %r", lease.line, error)
                await self._put_off(lease, error)

        for error in await asyncio.gather(*map(take, leases), return_exceptions=True):
            if error and not isinstance(error, LeaseLost):
                raise error

    async def _put_off(self, lease: Lease, error: Exception) -> None:
        """Leave a line for one lease, and say why in its run's row, if that can be read."""
        runtime, run = self._runtime, None
        with contextlib.suppress(ValueError, OncewardError):
            run = await newest_run(runtime.store, lease.scope, lease.line)
        if run and run.status in UNFINISHED:
            await runtime.put_off(lease, run, runtime.timing.lease, why_not_taken(error))
        else:
            await runtime.commit(lease.scope, Release(runtime.timing.lease), fence=lease)

    def _hold(self, task: asyncio.Task[RunRow]) -> None:
        self._runs[task] = self._runtime.tasks[task]
        task.add_done_callback(self._done)

    def _done(self, task: asyncio.Task[RunRow]) -> None:
        del self._runs[task]
        self._hinted.set()
