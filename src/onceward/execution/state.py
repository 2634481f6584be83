"""What a live run's calls and its supervisor share: its lease, its writer and who is waiting."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec import Struct

from onceward.clock import Clock
from onceward.errors import OncewardError
from onceward.execution.alarms import Alarms
from onceward.execution.dependencies import Dependencies, Provider
from onceward.execution.events import call_event
from onceward.execution.limits import SharedLimits
from onceward.execution.threads import Threads
from onceward.journal.endings import Endings
from onceward.journal.entries import IndexedRecord
from onceward.journal.gates import Gates, put_gate, resolve
from onceward.journal.leases import Heartbeat
from onceward.journal.runs import RunRow
from onceward.journal.writer import Extent, Item, Writer, is_store_failure, patiently
from onceward.jsontext import dumps
from onceward.records import Event, Failure, Gate, RunInfo, Usage
from onceward.replay.calls import ReplayedCall
from onceward.replay.index import ReplayIndex
from onceward.stores.protocol import Conflict, Lease, Store
from onceward.values.keys import new_id

T = TypeVar("T")
log = logging.getLogger("onceward")
Observer = Callable[[Event], None]


class Timing(Struct, frozen=True):
    """In seconds."""

    lease: float = 30.0
    append_timeout: float = 30.0
    park_after: float = 60.0
    """A run waits in memory for a timer that is due sooner than this."""
    cancel_grace: float = 10.0
    """How long a cancelled workflow's `finally` blocks may take."""

    def __post_init__(self) -> None:
        for name in ("lease", "append_timeout", "park_after"):
            value, least = getattr(self, name), 0 if name == "park_after" else 0.001
            if not (isinstance(value, int | float) and value >= least):
                raise OncewardError(
                    "engine.invalid", f"{name} is in seconds, from {least} up: {value!r:.80}."
                )


class Environment(Struct):
    """What an engine provides to every run that it executes."""

    store: Store
    heartbeat: Heartbeat
    clock: Clock
    timing: Timing
    endings: Endings
    observers: list[Observer]
    threads: Threads
    limits: SharedLimits
    overrides: Mapping[Provider, Provider]
    tools_run_by: Callable[[Store, str, IndexedRecord], Awaitable[set[str] | None]]
    """The `once` tools that a spawn or a message led an agent to run. None if that is unknown."""
    refuse: Callable[[Lease, RunRow, Failure], Awaitable[None]]
    """Frees the lease of a run that has diverged, and updates the row that it is given."""


class Wait(NamedTuple):
    """Why a live call is resting."""

    woken: asyncio.Future[None]
    reason: str
    """Completes "waiting for ..." in a parked run's status."""
    line: str = ""
    """Another line that it waits for. That line's gates are shown with this run's."""
    yields: bool = False
    """Whether to wake it if every resting call is of this kind, so that none could ever go on."""
    signal: str = ""
    """The name of the signal that it waits for."""
    parks: bool | None = None
    """True parks the run however soon this wait's timer is due. False keeps the run in memory."""


class RunState:
    def __init__(
        self, environment: Environment, lease: Lease, run: RunRow, index: ReplayIndex, gates: Gates
    ) -> None:
        self.environment, self.index, self.gates = environment, index, gates
        self.take_thread = partial(environment.threads.take, lease.scope, run.line)
        self.take_over(lease, run, Extent(index.last, index.size))
        self.usage = index.paid.get(run.id, Usage())
        self.saved = index.saved
        self.report_at = 0.0
        """From when, on the host loop's clock, a change of usage is worth storing in the row."""
        self.performing = 0
        """How many calls are live."""
        self.resting: dict[ReplayedCall, Wait] = {}
        self.errands: set[asyncio.Task[None]] = set()
        """Work that may end a call's rest, and so keeps the run from parking."""
        self.expendable: set[asyncio.Future[None]] = set()
        """The errands that are cancelled when the execution closes."""
        self.alarms = Alarms(environment.clock)
        self.parking_alarms = Alarms(environment.clock)
        """The timers that never keep the run in memory."""
        self.idlers: list[asyncio.Future[None]] = []
        """Resolved as soon as every live call rests."""
        self.attention = asyncio.Event()
        """Set whenever the supervisor may have to park or end the run."""
        self.on_rest: Callable[[], None] = self.attention.set
        self.failure: BaseException | None = None
        self.hold: asyncio.Future[None] | None = None
        """Set while the run is being cancelled or handed back. No queued step starts meanwhile."""
        self.before_step: Callable[[], Awaitable[None]] | None = None
        """What a step or a tool must wait for, while the run is suspected of killing workers."""
        self.turns: dict[str, deque[asyncio.Future[None]]] = {}
        self._signals: list[asyncio.Future[None]] = []
        self._before_effects: asyncio.Future[int] | None = None

    def take_over(self, lease: Lease, run: RunRow, extent: Extent) -> None:
        """Make what lasts for one grant of the lease."""
        environment, self.lease, self.run = self.environment, lease, run
        self.execution_id, self.taken_at = new_id(), environment.clock.now()
        self.signals_seen = lease.signals
        timeout, durable = environment.timing.append_timeout, environment.heartbeat.committed
        self.writer = Writer(environment.store, lease, run.id, extent, timeout, self.fault, durable)
        info = RunInfo(run.line, run.workflow, lease.scope, run.owner, dict(run.tags))
        self.dependencies = Dependencies(info, environment.overrides, self.take_thread)

    def emit(self, event: Event) -> None:
        for observer in self.environment.observers:
            try:
                observer(event)
            except Exception:
                log.exception("An event observer raised")

    def add_usage(self, usage: Usage) -> None:
        self.usage += usage
        if asyncio.get_running_loop().time() > self.report_at:
            self.attention.set()

    def fault(self, error: BaseException) -> None:
        """Stop the run here, for a reason that is not the workflow's own."""
        self.failure = self.failure or error
        self.attention.set()

    async def read(self, query: Callable[[], Awaitable[T]]) -> T:
        """Read the store, waiting out an outage. If the store itself fails, the run stops."""
        try:
            return await patiently(query, self.environment.timing.append_timeout)
        except Exception as error:
            if not isinstance(error, OncewardError) or is_store_failure(error):
                self.fault(error)
            raise

    def write_before_effects(self, kind: str, item: object) -> None:
        """Append an entry that must be durable before any later effect starts."""
        self._before_effects = self.writer.write(kind, dumps(item))

    async def ready_for(self, call: ReplayedCall) -> None:
        is_effect = call.influence == "effect"
        while (wait := self.hold or (is_effect and self._before_effects)) and not wait.done():
            await asyncio.shield(wait)

    def wake_idlers(self) -> bool:
        waiting, self.idlers = [future for future in self.idlers if not future.done()], []
        for future in waiting:
            future.set_result(None)
        return bool(waiting)

    def break_stalemate(self) -> bool:
        """Wake one call, if all that rest are only waiting to see what the others will do."""
        waits = self.resting.values()
        if waits and all(wait.yields for wait in waits):
            next(iter(waits)).woken.set_result(None)
            return True
        return False

    async def rest(self, call: ReplayedCall, wait: Wait, until: float | None) -> None:
        alarms = self.parking_alarms if wait.parks else self.alarms
        if until is not None:
            alarms.set(until, wait.woken)
        self.resting[call], rested_in = wait, self.execution_id
        self.on_rest()
        try:
            await wait.woken
        finally:
            self.resting.pop(call, None)
            alarms.clear(wait.woken)
        if self.environment.observers and rested_in != self.execution_id:
            self.emit(call_event("started", call))  # The run has been parked meanwhile.

    def store_gate(self, gate: Gate) -> asyncio.Future[bool]:
        """Resolves to False if a rival has changed the gate meanwhile."""
        stored = asyncio.Future[bool]()
        put = put_gate(gate, self.gates.revision(gate.id))

        # A callback, so that the gate is known even if this call is cancelled meanwhile.
        def done(_: Item, conflict: Conflict | None) -> None:
            if not conflict:
                self.gates.wrote(put)
            if not stored.done():
                stored.set_result(not conflict)

        notices = self.environment.endings.notices
        told = notices.of("gate.opened", gate.id) if gate.state == "open" else []
        self.writer.submit(Item(writes=[put, *told], done=done))
        return stored

    def next_signal(self) -> asyncio.Future[None]:
        self._signals.append(future := asyncio.Future[None]())
        return future

    async def pass_on_news(self, calls: Iterable[ReplayedCall]) -> None:
        """The line was woken, so all that wait for a signal, another line or a decision look again.

        The resting `calls` go on in their own order, as they would on a replay.
        """
        signals, self._signals = self._signals, []
        rests = {wait.woken for wait in self.resting.values()} if signals else set()
        resolve(watchers := [future for future in signals if future not in rests])
        if watchers and self.gates.fetched:  # One of them may interrupt a call that was decided.
            await asyncio.sleep(0)
            if self.errands:
                await asyncio.wait(self.errands)
        woken = dict.fromkeys([*rests.intersection(signals), *self.gates.catch_up()])
        if len(woken) > 1:
            waits = filter(None, map(self.resting.get, calls))
            resolve([wait.woken for wait in waits if wait.woken in woken])
        resolve(woken)
