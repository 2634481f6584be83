"""A run's events as server-sent events."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Iterator

from onceward.engine import EventBatch
from onceward.errors import OncewardError
from onceward.jsontext import dumps
from onceward.records import Event
from onceward.server.brief import brief_event

log = logging.getLogger("onceward")
RECHECK_SECONDS = 5.0
"""How long a revoked token may go on reading a stream."""
SEND_BYTES = 256 * 1024
"""Frames are sent together up to this size, which a slow client can take within its time limit."""


async def frames(
    batches: AsyncGenerator[EventBatch, None],
    brief: bool,
    authenticate: Callable[[], Awaitable[object]],
) -> AsyncIterator[bytes]:
    """Only a stored event has an id, so a client that reconnects goes on from the journal."""
    checked = time.monotonic()
    yield b"retry: 1000\n\n"
    try:
        async with contextlib.aclosing(batches):
            async for batch in batches:
                for data in _encoded(batch, brief):
                    if time.monotonic() - checked > RECHECK_SECONDS:
                        await authenticate()
                        checked = time.monotonic()
                    yield data
    except OncewardError as error:
        # The stream has no `end` event, so the client reconnects and learns of any error.
        log.info("An event stream stopped: %s", error)
    else:
        yield b"event: end\ndata: {}\n\n"


def _encoded(batch: EventBatch, brief: bool) -> list[bytes]:
    events = map(brief_event, batch) if brief else batch
    return batch.once(("frames", brief), lambda: list(_joined(events)))


def _joined(events: Iterable[Event]) -> Iterator[bytes]:
    data = bytearray()
    for event in events:
        if event.cursor:
            data += b"id: %s\n" % event.cursor.encode()
        data += b"data: %s\n\n" % dumps(event)
        if len(data) >= SEND_BYTES:
            yield bytes(data)
            data.clear()
    if data:
        yield bytes(data)
