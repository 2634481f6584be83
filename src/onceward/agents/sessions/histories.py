"""Reading a session's segments: as a model is shown them, and as they were said."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from onceward.agents.messages import extend, without_media, without_unanswered
from onceward.agents.sessions.rows import Head, Segment, SessionRow
from onceward.agents.sessions.tickets import Span
from onceward.agents.transcripts import History
from onceward.errors import OncewardError
from onceward.journal.entries import read
from onceward.jsontext import dumps, loads
from onceward.models.protocol import Message
from onceward.stores.protocol import Store

MAX_KEPT_BYTES = 64 * 1024 * 1024
"""The most memory that an engine spends on keeping the sessions that it used last."""
_SESSION_BYTES, _MESSAGE_BYTES, _PART_BYTES = 2_000, 700, 300
"""What the objects take besides their content, with their wire forms. These are upper figures."""
_ENCODED_COPIES = 4
"""An adapter keeps a message in up to two wire forms, whose buffers have room to spare, and Python
keeps the UTF-8 of a text that is not ASCII."""


async def segments(store: Store, scope: str, stream: str, span: Span) -> dict[int, Segment]:
    """The segments in `span`, by the position of their last entry."""
    entries = await store.load(scope, stream, span.first - 1, span.last - span.first + 1)
    try:
        found = {x.seq: loads(x.data, Segment) for x in entries if x.kind == "value"}
    except ValueError:
        raise OncewardError("session.damaged", "A part of the session cannot be read.") from None
    chunked = read(entry for entry in entries if entry.kind != "value")
    found |= {entry.seq: msgspec.convert(item, Segment) for entry, _, item in chunked if item}
    if span.last not in found:
        raise gone()
    return found


async def segment(store: Store, scope: str, stream: str, span: Span) -> Segment:
    return (await segments(store, scope, stream, span))[span.last]


def gone() -> OncewardError:
    return OncewardError("session.not_found", "The task's session was deleted, or is damaged.")


def _ending_at(position: int, found: dict[int, Segment]) -> Segment:
    if position not in found:
        raise OncewardError("session.damaged", "The store has lost a part of the session.")
    return found[position]


def _chain_in(found: dict[int, Segment], head: Head, start: int) -> list[tuple[Head, Segment]]:
    """The segments from the entry `start` that lead up to `head`, oldest first."""
    links: list[tuple[Head, Segment]] = []
    while head.position >= max(start, 1):
        links.append((head, added := _ending_at(head.position, found)))
        head = added.base
    return links[::-1]


async def chain(store: Store, scope: str, head: Head, start: int) -> list[tuple[Head, Segment]]:
    if head.position < max(start, 1):
        return []
    found = await segments(store, scope, head.stream, Span(start, head.position))
    return _chain_in(found, head, start)


def joined(before: History, links: Iterable[tuple[Head, Segment]]) -> History:
    """A new history, with what each segment adds for a model."""
    messages, wholes = [*before.messages], {**before.wholes}
    for head, added in links:
        extend(messages, added.said.messages)
        wholes |= added.said.wholes
        if head.refusals:
            without_unanswered(messages)
        if head.refusals > 1:
            # Leaving out the newest message did not help. An older link may have expired.
            messages = [without_media(message) for message in messages]
    return History(messages, wholes)


class Contents(NamedTuple):
    shown: list[Message]
    """What a model is shown: all since the last compaction."""
    said: list[Message]
    """Every message, with those that were summarised or refused."""
    waiting: list[Message]
    """The prompts that wait in the queue, as far as that has been read."""


async def contents(store: Store, scope: str, session: SessionRow) -> Contents:
    """All of a session, from one read of its stream."""
    head = session.head
    prompts = [x.prompt.last for x in session.queue if x.prompt.last and not (x.joined or x.ended)]
    last = max([head.position, *prompts])
    found = await segments(store, scope, session.stream, Span(1, last)) if last else {}
    links = _chain_in(found, head, 1)
    return Contents(
        joined(History(), [link for link in links if link[0].position >= head.start]).messages,
        [message for _, added in links for message in added.whole or added.said.messages],
        [_ending_at(position, found).said.messages[0] for position in prompts],
    )


def _memory_of(said: History) -> int:
    total = sum(_PART_BYTES + sys.getsizeof(text) for text in said.wholes.values())
    for message in said.messages:
        total += _MESSAGE_BYTES + _PART_BYTES * len(message.parts)
        total += _content_bytes(msgspec.to_builtins(message)) + _ENCODED_COPIES * len(
            dumps(message)
        )
    return total


def _content_bytes(data: object) -> int:
    """As Python holds it: one wide character makes a whole text take four bytes for each."""
    if isinstance(data, dict):
        return sum(map(_content_bytes, data.values()))
    if isinstance(data, list | tuple):
        return sum(map(_content_bytes, data))
    return sys.getsizeof(data)


class _Kept(NamedTuple):
    head: Head
    history: History
    memory: int


class Histories:
    """The sessions that an engine used last, so that a turn reads only what is new since.

    What is kept is used only if the store has a chain of segments from its head to the one that
    is asked for. A head holds the hash of all that came before it.
    """

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[str, str], _Kept] = OrderedDict()
        self._memory = 0

    async def get(self, store: Store, scope: str, head: Head) -> History:
        """What a model is shown up to `head`. It is shared, so the caller must not change it."""
        if not head.position:
            return History()
        key, links = (scope, head.stream), []
        kept = self._take(key)
        if kept and kept.head == head:
            await segment(store, scope, head.stream, head.span)  # It may have been deleted.
        elif kept and kept.head.start == head.start:
            links = await chain(store, scope, head, kept.head.position + 1)
        if kept is None or kept.head != (links[0][1].base if links else head):
            kept = _Kept(Head(), History(), _SESSION_BYTES)
            links = await chain(store, scope, head, head.start)
        whole = joined(kept.history, links)
        memory = kept.memory + sum(_memory_of(added.said) for _, added in links)
        self._keep(key, _Kept(head, whole, memory))
        return whole

    def memory_of(self, scope: str, head: Head) -> int:
        """What the history takes that `get` has just given. One that was too large is not kept."""
        kept = self._kept.get((scope, head.stream))
        return kept.memory if kept else MAX_KEPT_BYTES * bool(head.position)

    def _keep(self, key: tuple[str, str], kept: _Kept) -> None:
        self._take(key)  # Another task may have read it meanwhile.
        if kept.memory <= MAX_KEPT_BYTES:
            self._kept[key] = kept
            self._memory += kept.memory
        while self._memory > MAX_KEPT_BYTES:
            self._take(next(iter(self._kept)))

    def _take(self, key: tuple[str, str]) -> _Kept | None:
        if kept := self._kept.pop(key, None):
            self._memory -= kept.memory
        return kept
