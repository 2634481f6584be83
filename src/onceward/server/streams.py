"""A run's events as server-sent events."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any

from onceward.engine import Engine
from onceward.errors import OncewardError
from onceward.jsontext import dumps
from onceward.records import UNFINISHED, Event, Run
from onceward.server.brief import brief_event

log = logging.getLogger("onceward")
PARKED_POLL_SECONDS = 0.5
RECHECK_SECONDS = 5.0
"""How long a revoked token may go on reading a stream."""


async def frames(
    engine: Engine,
    run: Run[Any],
    after: str,
    until: str,
    brief: bool,
    authenticate: Callable[[], Awaitable[object]],
) -> AsyncIterator[bytes]:
    """Only a stored event has an id, so a client that reconnects goes on from the journal."""
    checked = time.monotonic()
    yield b"retry: 1000\n\n"
    try:
        async with contextlib.aclosing(_follow(engine, run, after, until)) as events:
            async for event in events:
                if time.monotonic() - checked > RECHECK_SECONDS:
                    await authenticate()
                    checked = time.monotonic()
                id = f"id: {event.cursor}\n".encode() if event.cursor else b""
                yield b"%sdata: %s\n\n" % (id, dumps(brief_event(event) if brief else event))
    except OncewardError as error:
        # With no `end`, the client reconnects, and gets either the error or the rest.
        log.info("The event stream of run %s stopped: %s", run.id, error)
    else:
        yield b"event: end\ndata: {}\n\n"


async def _follow(
    engine: Engine, run: Run[Any], after: str, until: str
) -> AsyncGenerator[Event, None]:
    """`Engine.events`, taken up again whenever a parked run wakes."""
    status, gates = "", set[str]()
    while True:
        epoch = await _epoch(engine, run.line)
        events: Any = engine.events(run.id, after, follow=until != "now")
        async with contextlib.aclosing(events):
            async for event in events:
                after = event.cursor or after
                if event.type == "status":
                    if event.text == status:
                        continue
                    status = event.text
                elif event.type == "gate":
                    if event.text in gates:
                        continue
                    gates.add(event.text)
                yield event
        if until != "ended" or status not in UNFINISHED:
            return
        # Nothing changes a run without first taking its line's lease.
        while await _epoch(engine, run.line) == epoch:
            await asyncio.sleep(PARKED_POLL_SECONDS)


async def _epoch(engine: Engine, line: str) -> int:
    lease = await engine.lines.lease(line)
    return lease.epoch if lease else 0
