"""One reader for all the followers of a run: it merges the stored events with the live ones."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from onceward.engine.broadcasts import Broadcasts
from onceward.engine.drafts import Drafts
from onceward.engine.reading import SLICE, Reader, Readers
from onceward.engine.reports import Position, position
from onceward.journal.endings import open_gates
from onceward.journal.leases import lease_of
from onceward.journal.runs import RUN, RunRow, find_row, run_of
from onceward.records import UNFINISHED, Event, Gate
from onceward.stores.protocol import Lease, Store

T = TypeVar("T")
POLL_SECONDS = 0.25
PARKED_POLL_SECONDS = 0.5
SHORTEST_PAUSE, PAUSE_PER_FOLLOWER = 0.01, 0.001
TEXT_PAUSE = 0.06
"""The longest time between two updates while a model is writing."""
MAX_DELIVERIES = 500_000
"""How many events a second all its followers together get of a run that this process executes."""
MAX_UNREAD = 256
"""A follower that is this many updates behind catches up from the journal and the text so far."""


def is_settled(run: RunRow, lease: Lease | None) -> bool:
    """Whether the run has ended, or is parked with nothing due."""
    if run.status == "parked" and lease:
        return not lease.holder and (lease.due_in is None or lease.due_in > 0)
    return run.status not in ("queued", "running")


class EventBatch(list[Event]):
    """Events that every follower of a run is given. None of them may change it."""

    def __init__(self, events: list[Event]) -> None:
        super().__init__(events)
        self.cursor = next((event.cursor for event in reversed(events) if event.cursor), "")
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave the first follower to ask with this key, such as an encoding."""
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made

    async def in_full(self, reader: Reader) -> EventBatch:
        """The same events, with the arguments and results of the stored ones."""
        if not self.cursor:
            return self
        async with self.once("reading", asyncio.Lock):
            events = [] if "full" in self._made else await reader.in_full(self, missing_ok=True)
            return self.once("full", lambda: EventBatch(events))


class Update(NamedTuple):
    batches: deque[EventBatch]
    gates: list[Event]
    """The open gates that the follower may not have been told of."""
    run: RunRow
    settled: bool


class Inbox:
    """A follower's unread updates. The first takes it from `start` to the present."""

    def __init__(self, start: Position, stays: bool) -> None:
        self.start, self.stays = start, stays
        self._updates: deque[Update | Exception | None] = deque()
        self._filled = asyncio.Event()

    def put(self, update: Update | Exception) -> None:
        if len(self._updates) >= MAX_UNREAD:
            self._updates = deque([None])
        if not self._updates or self._updates[0] is not None:
            self._updates.append(update)
        self._filled.set()

    async def get(self) -> Update | None:
        """None if the follower fell behind, and must join again."""
        while not self._updates:
            self._filled.clear()
            await self._filled.wait()
        if isinstance(update := self._updates.popleft(), Exception):
            raise update
        return update


class Feed:
    def __init__(self, feeds: Feeds, scope: str, run: RunRow, reader: Reader) -> None:
        self._store, self._readers, self._broadcasts = feeds.store, feeds.readers, feeds.broadcasts
        self._scope, self._run, self.reader = scope, run, reader
        self.inboxes: set[Inbox] = set()
        self._joining: set[Inbox] = set()
        self._live: deque[Event] = deque()
        self._drafts = Drafts()
        self._history: WeakValueDictionary[tuple[int, int], EventBatch] = WeakValueDictionary()
        self._passed: int | None = None
        """How many of the reader's events have been passed on."""
        self._told_gates: set[str] = set()
        self._told_state: tuple[str, int, bool] | None = None
        self._pause = 0.0
        self._epoch, self._settled = 0, False
        self._stale = self._gated = False
        self._woken = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._gates_due = 0.0
        self._stop_following = self._broadcasts.follow(scope, run, self._observe)
        # Not through the task factory, since an eager one would start it before anyone has joined.
        self._task = asyncio.Task(self._serve(), context=contextvars.Context())

    def add(self, inbox: Inbox) -> None:
        self.inboxes.add(inbox)
        self._joining.add(inbox)
        self._woken.set()

    def close(self) -> None:
        self._task.cancel()
        self._stop_following()

    def pause_after(self, batch: EventBatch) -> float:
        """A run goes first. If it outpaces a crowd of followers, they catch up once it stops."""
        shares_loop = self._broadcasts.is_executing(self._scope, self._run)
        return len(batch) * len(self.inboxes) / MAX_DELIVERIES if shares_loop else 0.0

    def _observe(self, event: Event) -> None:
        if event.type in ("started", "text", "result"):
            self._live.append(event)
        self._gated |= event.type == "gate"
        self._stale |= event.type != "text"
        self._woken.set()

    async def _serve(self) -> None:
        due = 0.0
        while True:
            self._woken.clear()
            joining, self._pause = set(self._joining), SHORTEST_PAUSE
            try:
                if joining or self._stale or self._loop.time() >= due:
                    await self._read(joining)
                    wait = PARKED_POLL_SECONDS if self._settled else POLL_SECONDS
                    due = self._loop.time() + wait
                else:
                    await self._pass_on([], set())
            except Exception as error:
                self._live.clear()
                self._joining.clear()
                for inbox in self.inboxes:
                    inbox.put(error)
                due = self._loop.time() + POLL_SECONDS
            await asyncio.sleep(self._pause)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(due):
                    await self._woken.wait()

    async def _read(self, joining: set[Inbox]) -> None:
        store, scope, run = self._store, self._scope, self._run
        stale, self._stale = self._stale, False
        lease = await lease_of(store, scope, run.line)
        epoch, self._epoch = self._epoch, lease.epoch if lease else 0
        if run.status in UNFINISHED and any(inbox.stays for inbox in self.inboxes):
            self._broadcasts.follow_elsewhere(scope, run, self._epoch)
        # Nothing changes a run without first taking its line's lease.
        if self._settled and epoch == self._epoch and not (joining or stale):
            return
        # Read the row before the journal, which is whole once the row says that the run left.
        run = run_of(await find_row(store, scope, RUN, run.id))
        await self.reader.advance()
        settled, gates = is_settled(run, lease), []
        # A run may have thousands of gates open, so they are not read for every batch.
        if joining or self._gated or settled or self._loop.time() >= self._gates_due:
            self._gated, self._gates_due = False, self._loop.time() + POLL_SECONDS
            found = (await open_gates(store, scope, run.line)).open()
            gates = [_gate_event(gate) for gate in found if gate.run_id == run.id]
        restarted, self._run, self._settled = run.restarts != self._run.restarts, run, settled
        await self._pass_on(gates, joining)
        if restarted:
            await self._forget_history()

    async def _forget_history(self) -> None:
        """A restart deletes the journal. Without this, a run that never ends would fill memory."""
        reader, passed = await self._readers.of(self._scope, self._run), self.reader.log.last
        await reader.advance()
        self.reader, self._passed = reader, reader.log.index_past((passed + 1, -1))
        self._drafts.pass_over(reader.log.events[: self._passed])
        self._history.clear()

    async def _pass_on(self, gates: list[Event], joining: set[Inbox]) -> None:
        log = self.reader.log
        if self._passed is None:
            self._passed = len(log.events)
            self._drafts.pass_over(log.events)
        stored, self._passed = deque(log.events[self._passed :]), len(log.events)
        merged = await self._drafts.reconcile(self._interleave(stored, log.last), self.reader)
        if self._settled and not self._stale:
            self._drafts.clear()
        batches = [EventBatch(merged[at : at + SLICE]) for at in range(0, len(merged), SLICE)]
        self._tell_followers(batches, gates)
        self._joining -= joining
        so_far = EventBatch(self._drafts.so_far() if joining else [])
        for inbox in joining & self.inboxes:
            past = deque(self._past(log.index_past(inbox.start), self._passed))
            past += [so_far] if so_far and inbox.stays else []
            inbox.put(Update(past, gates, self._run, self._settled))

    def _tell_followers(self, batches: list[EventBatch], gates: list[Event]) -> None:
        """Wake those that have already joined, if there is any news."""
        opened = [gate for gate in gates if gate.text not in self._told_gates]
        state = self._run.status, self._run.restarts, self._settled
        if not (batches or opened) and state == self._told_state:
            return
        self._told_gates, self._told_state = {x.text for x in gates} or self._told_gates, state
        followers = self.inboxes - self._joining
        for inbox in followers:
            inbox.put(Update(deque(batches), opened, self._run, self._settled))
        # Each update costs every follower a write, so many followers get fewer and larger ones.
        longest = TEXT_PAUSE if self._drafts.are_open else POLL_SECONDS
        self._pause = min(SHORTEST_PAUSE + PAUSE_PER_FOLLOWER * len(followers), longest)

    def _interleave(self, stored: deque[Event], loaded: int) -> list[Event]:
        """Merge live and stored events in order. A live result marks its stored copy's place."""
        merged = []
        while self._live:
            event = self._live[0]
            if event.type != "result":
                merged.append(event)
            elif (mark := position(event.cursor))[0] > loaded:
                self._stale = True
                self._woken.set()
                break
            else:
                self._drafts.finish(event.call)
                while stored and position(stored[0].cursor) <= mark:
                    merged.append(stored.popleft())
            self._live.popleft()
        return [*merged, *stored]

    def _past(self, first: int, end: int) -> Iterator[EventBatch]:
        """Stored events, cut at fixed places so that followers who join together share them."""
        while first < end:
            last = min(first - first % SLICE + SLICE, end)
            batch = self._history.get((first, last))
            if batch is None:
                batch = self._history[first, last] = EventBatch(self.reader.log.events[first:last])
            yield batch
            first = last


class Feeds:
    """An engine's feeds. Each lasts as long as it has a follower."""

    def __init__(self, store: Store, readers: Readers, broadcasts: Broadcasts) -> None:
        self.store, self.readers, self.broadcasts = store, readers, broadcasts
        self._feeds: dict[tuple[str, str], Feed] = {}

    @contextlib.contextmanager
    def join(self, scope: str, run: RunRow, reader: Reader, inbox: Inbox) -> Iterator[Feed]:
        key = scope, run.id
        if key not in self._feeds:
            self._feeds[key] = Feed(self, scope, run, reader)
        feed = self._feeds[key]
        feed.add(inbox)
        try:
            yield feed
        finally:
            feed.inboxes.remove(inbox)
            if not feed.inboxes:
                self._feeds.pop(key).close()


def _gate_event(gate: Gate) -> Event:
    return Event(
        type="gate",
        run_id=gate.run_id,
        at=gate.opened_at,
        kind=gate.kind,
        name=gate.tool,
        label=gate.label,
        text=gate.id,
        arguments=gate.arguments,
    )
