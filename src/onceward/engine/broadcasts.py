"""How a run's live events reach its followers, in this process and through the store's relay.

Another process gets a stream of JSON lines, cut into numbered frames. Each stream opens with the
text so far, so a subscriber that misses a frame only has to subscribe again.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from functools import cached_property

from msgspec.structs import replace

from onceward.execution.live import LiveExecution
from onceward.execution.state import Observer
from onceward.journal.runs import RunRow
from onceward.jsontext import dumps, loads
from onceward.records import Event
from onceward.stores.protocol import Lease, Store
from onceward.stores.relay import Relay, relay_of
from onceward.values.keys import identifier, new_id

SCAN_SECONDS = 0.025
"""How often a process that is executing runs looks for new subscribers."""
SEND_SECONDS = 0.01
"""Events are gathered for this long, and sent together."""
MAX_UNSENT_BYTES = 16 * 1024 * 1024
MAX_ARGUMENT_BYTES = 64 * 1024
_HEADER_BYTES = 32
_ID_LENGTH = 20


def channel_of(scope: str, run: RunRow) -> str:
    """It cannot be guessed without reading the run's row, even if the run's id is known."""
    return "onceward" + identifier(scope, run.id, run.created_at, run.nonce)


class Subscription:
    """Passes on the events of a run that another process executes."""

    def __init__(self, relay: Relay, channel: str, observer: Observer) -> None:
        self._relay, self._channel, self._observer = relay, channel, observer
        self.epoch = 0
        """Frames that were sent under an earlier lease are ignored."""
        self._subscribe()

    def _subscribe(self) -> None:
        self.name = identifier(self._channel) + new_id()
        self._expected, self._unfinished = (0, 0), bytearray()
        self.stop = self._relay.subscribe(self._channel, self.name, self._receive)

    def _receive(self, frame: str) -> None:
        try:
            *numbers, data = frame.split(" ")
            epoch, number = map(int, numbers)
            if epoch < self.epoch:
                return
            if number == 0:
                self._unfinished.clear()
            elif (epoch, number) != self._expected:
                raise ValueError("a frame was lost")
            self.epoch, self._expected = epoch, (epoch, number + 1)
            *lines, self._unfinished = (self._unfinished + b64decode(data)).split(b"\n")
            for line in lines:
                self._observer(loads(bytes(line), Event))
        except ValueError:
            stop = self.stop
            self._subscribe()
            stop()


class _Outlet:
    """One subscriber's stream."""

    def __init__(self, broadcast: Broadcast, relay: Relay, name: str) -> None:
        self._broadcast, self._relay, self._name = broadcast, relay, name
        self._unsent, self._number = bytearray(), 0
        self._timer: asyncio.TimerHandle | None = None

    def __call__(self, event: Event) -> None:
        if event.type == "reused":
            return
        # A result is read from the journal. Here it only marks its place among the others.
        if event.type == "result" or len(dumps(event.arguments)) > MAX_ARGUMENT_BYTES:
            event = replace(event, arguments=None, value=None, error="")
        if len(self._unsent) > MAX_UNSENT_BYTES:
            self._unsent.clear()
            self._number += 1  # The gap makes the subscriber start again.
        self._unsent += dumps(event) + b"\n"
        if not self._timer:
            loop, context = self._broadcast.execution.host_loop, contextvars.Context()
            self._timer = loop.call_later(SEND_SECONDS, self.flush, context=context)

    def flush(self) -> None:
        """Send as much as the relay takes. The rest waits for the next call."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        broadcast, size = self._broadcast, (self._relay.frame_bytes - _HEADER_BYTES) // 4 * 3
        while self._unsent:
            frame = f"{broadcast.epoch} {self._number} {b64encode(self._unsent[:size]).decode()}"
            if not self._relay.send(broadcast.channel, self._name, frame):
                return
            del self._unsent[:size]
            self._number += 1


class Broadcast:
    """One run that this process is executing, and who is told of its events."""

    def __init__(self, lease: Lease, execution: LiveExecution, observers: list[Observer]) -> None:
        self.execution, self.observers = execution, observers
        self.epoch, self._scope = lease.epoch, lease.scope
        self.outlets: dict[str, _Outlet] = {}

    @cached_property
    def channel(self) -> str:
        return channel_of(self._scope, self.execution.run)

    @cached_property
    def prefix(self) -> str:
        """How the names of its subscribers start."""
        return identifier(self.channel)

    def add(self, observer: Observer) -> None:
        self.observers.append(observer)
        for event in self.execution.replies_so_far():
            observer(event)

    def send_to(self, relay: Relay, names: list[str]) -> None:
        for name in self.outlets.keys() - names:
            self.observers.remove(self.outlets.pop(name))
        for name in names:
            if name not in self.outlets:
                self.outlets[name] = _Outlet(self, relay, name)
                self.add(self.outlets[name])
            self.outlets[name].flush()


class Broadcasts:
    """An engine's executing runs, and its followers of runs, each by scope and run id.

    A run that nobody follows has no observer, and so makes no events.
    """

    def __init__(self, store: Store) -> None:
        self._relay = relay_of(store)
        self._executing: dict[tuple[str, str], Broadcast] = {}
        self._followers: dict[tuple[str, str], Observer] = {}
        self._subscriptions: dict[tuple[str, str], Subscription] = {}
        self._subscribers: dict[str, list[str]] = {}
        """The names of other processes' subscribers, by their prefix."""
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def open(
        self, lease: Lease, execution: LiveExecution, observers: list[Observer]
    ) -> Iterator[None]:
        """While a run is executed here, keep its followers among its `observers`."""
        key, relay = (lease.scope, execution.run.id), self._relay
        broadcast = self._executing[key] = Broadcast(lease, execution, observers)
        if follower := self._followers.get(key):
            broadcast.add(follower)
        if relay and not self._timer:
            self._scan(relay)
        elif relay and self._subscribers:
            broadcast.send_to(relay, self._subscribers.get(broadcast.prefix, []))
        try:
            yield
        finally:
            for outlet in broadcast.outlets.values():
                outlet.flush()
            if self._executing.get(key) is broadcast:
                del self._executing[key]

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def is_executing(self, scope: str, run: RunRow) -> bool:
        return (scope, run.id) in self._executing

    def _scan(self, relay: Relay) -> None:
        if not self._executing:
            return self.close()
        loop, context = asyncio.get_running_loop(), contextvars.Context()
        self._timer = loop.call_later(SCAN_SECONDS, self._scan, relay, context=context)
        before, self._subscribers = self._subscribers, {}
        for name in {*relay.subscribers()} - {own.name for own in self._subscriptions.values()}:
            self._subscribers.setdefault(name[:_ID_LENGTH], []).append(name)
        for broadcast in self._executing.values() if before or self._subscribers else ():
            if (names := self._subscribers.get(broadcast.prefix, [])) or broadcast.outlets:
                broadcast.send_to(relay, names)

    def follow(self, scope: str, run: RunRow, observer: Observer) -> Callable[[], None]:
        """Tell a run's one `observer` of what happens here. Returns a function that stops it."""

        def stop() -> None:
            del self._followers[key]
            if broadcast := self._executing.get(key):
                broadcast.observers.remove(observer)
            if subscription := self._subscriptions.pop(key, None):
                subscription.stop()

        key = scope, run.id
        self._followers[key] = observer
        if broadcast := self._executing.get(key):
            broadcast.add(observer)
        return stop

    def follow_elsewhere(self, scope: str, run: RunRow, epoch: int) -> None:
        """Tell that observer of what happens in other processes too, from the lease `epoch` on."""
        key = scope, run.id
        if key in self._subscriptions:
            self._subscriptions[key].epoch = max(self._subscriptions[key].epoch, epoch)
        elif self._relay and key not in self._executing:
            channel, observer = channel_of(scope, run), self._followers[key]
            self._subscriptions[key] = Subscription(self._relay, channel, observer)
