"""Following a run: its stored events from a cursor, with this process's live ones among them."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Iterator

from onceward.engine.host import Host
from onceward.engine.reports import Story, position
from onceward.journal.endings import open_gates
from onceward.journal.runs import RUN, RunRow, find_row, run_of
from onceward.records import Event
from onceward.stores.protocol import Lease

POLL_SECONDS = 0.25
MAX_UNREAD = 10_000
"""A slow reader loses the oldest text deltas, and never a stored event."""


class Inbox:
    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=MAX_UNREAD)
        self.filled = asyncio.Event()


class Switchboard:
    """A host's one observer for all followers, so that an event reaches only its own run's."""

    def __init__(self) -> None:
        self.inboxes: dict[str, list[Inbox]] = {}

    def __call__(self, event: Event) -> None:
        for inbox in self.inboxes.get(event.run_id, ()):
            if event.type in ("started", "text", "result"):
                inbox.events.append(event)
            inbox.filled.set()


_switchboards: weakref.WeakKeyDictionary[Host, Switchboard] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def _subscribed(host: Host, run_id: str) -> Iterator[Inbox]:
    board, inbox = _switchboards.setdefault(host, Switchboard()), Inbox()
    if not board.inboxes:
        host.observers.append(board)
    board.inboxes.setdefault(run_id, []).append(inbox)
    try:
        yield inbox
    finally:
        board.inboxes[run_id].remove(inbox)
        if not board.inboxes[run_id]:
            del board.inboxes[run_id]
        if not board.inboxes:
            host.observers.remove(board)


def is_settled(run: RunRow, lease: Lease | None) -> bool:
    """Whether the run has ended, or is parked with nothing due."""
    if run.status == "parked" and lease:
        return not lease.holder and (lease.due_in is None or lease.due_in > 0)
    return run.status not in ("queued", "running")


async def follow_run(
    host: Host, scope: str, run: RunRow, after: str, follow: bool
) -> AsyncGenerator[Event, None]:
    store, story, start = host.store, Story(run), position(after)
    status, announced = "", set[str]()
    with _subscribed(host, run.id) as inbox:
        while True:
            inbox.filled.clear()
            # The row first: once it says that the run has left, the journal is whole.
            leases = await store.leases([(scope, run.line)])
            run = run_of(await find_row(store, scope, RUN, run.id))
            stored = deque(story.tell(await store.load(scope, run.line, story.last)))
            while stored and position(stored[0].cursor) <= start:
                stored.popleft()
            for event in _interleave(stored, inbox, story.last):
                yield event
            now = host.clock.now()
            for gate in (await open_gates(store, scope, run.line)).open():
                if gate.run_id == run.id and gate.id not in announced:
                    announced.add(gate.id)
                    yield Event(
                        type="gate",
                        run_id=run.id,
                        at=gate.opened_at,
                        kind=gate.kind,
                        name=gate.tool,
                        label=gate.label,
                        text=gate.id,
                        arguments=gate.arguments,
                    )
            if run.status != status:
                status, error = run.status, str(run.error or "")
                yield Event(type="status", run_id=run.id, at=now, text=status, error=error)
            if not follow or is_settled(run, leases[0] if leases else None):
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await inbox.filled.wait()
            await asyncio.sleep(0.01)  # a fast run is read in batches


def _interleave(stored: deque[Event], inbox: Inbox, loaded: int) -> list[Event]:
    """Live events in the order they happened. A live result only marks its stored twin's place."""
    merged = []
    while inbox.events:
        event = inbox.events[0]
        if event.type != "result":
            merged.append(event)
        elif (mark := position(event.cursor))[0] > loaded:
            inbox.filled.set()
            break
        else:
            while stored and position(stored[0].cursor) <= mark:
                merged.append(stored.popleft())
        inbox.events.popleft()
    return [*merged, *stored]
