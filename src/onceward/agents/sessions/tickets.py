"""A session's queue in the store: a row for each line that waits, so that a turn reads only a few.

A ticket belongs to its line, and is exported and deleted with it. The line also removes it once
it has read its answer. Otherwise tickets change only together with their session's row, whose
compare-and-set therefore covers them.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from msgspec import Struct

from onceward.journal.rows import pack, unpack
from onceward.stores.protocol import Put, Query, Remove, Row, Store, Write
from onceward.values.keys import identifier

TICKET = "ticket"
OnBusy = Literal["queue", "steer", "interrupt"]
Stage = Literal[OnBusy, "joined", "answered"]


class Span(NamedTuple):
    """The positions of a first and a last entry."""

    first: int
    last: int


class Ticket(Struct, array_like=True, gc=False):
    """A line's place in a session's queue."""

    line: str
    started: float = 0.0
    prompt: Span = Span(0, 0)
    on_busy: OnBusy = "queue"
    joined: bool = False
    """Whether its prompt has joined the task under way."""
    ended: Span | None = None
    """The segment with the outcome of the task that it joined, once that has ended."""
    prompt_id: str = ""
    """Of a prompt that steers. It is the same in every run of the line."""

    @property
    def stage(self) -> Stage:
        return "answered" if self.ended else "joined" if self.joined else self.on_busy

    @property
    def place(self) -> tuple[float, int]:
        """Tasks that started at the same moment are in the order in which they came."""
        return self.started, self.prompt.last


class _TicketRow(Struct):
    ticket: Ticket


class StoredTickets:
    """The rows of one session's tickets, as far as they have been read.

    They name the session by its stream, so a later session with the same id has none of them.
    """

    def __init__(self) -> None:
        self._rows: dict[str, Row] = {}
        """By line."""
        self._read_to: dict[Stage, tuple[float, str]] = {}
        self.empty: set[Stage] = set()
        """The stages in which the store has no ticket."""

    async def of_line(self, store: Store, scope: str, stream: str, line: str) -> list[Ticket]:
        """The line's ticket, if it has one that was not read before."""
        return self._new(await store.find(scope, Query(TICKET, parent=line, topic=stream)))

    async def next_in(
        self, store: Store, scope: str, stream: str, stage: Stage, limit: int | None
    ) -> list[Ticket]:
        """Those of the next `limit` tickets in a stage that were not read before."""
        past = self._read_to.get(stage)
        query = Query(TICKET, state=identifier(stream, stage), past=past, limit=limit)
        if rows := await store.find(scope, query):
            self._read_to[stage] = rows[-1].at, rows[-1].key
        elif past is None:
            self.empty.add(stage)
        return self._new(rows)

    def _new(self, rows: list[Row]) -> list[Ticket]:
        new = {row.parent: row for row in rows if row.parent not in self._rows}
        self._rows |= new
        return [unpack(row, _TicketRow).ticket for row in new.values()]

    def removal_of(self, line: str) -> Remove:
        return Remove(TICKET, self._rows[line].key)

    def changes_to(self, stream: str, tickets: list[Ticket]) -> list[Write]:
        """The writes that replace the tickets that were read with `tickets`."""
        left = self._rows.copy()
        writes: list[Write] = []
        for ticket in tickets:
            old, data = left.pop(ticket.line, None), pack(_TicketRow(ticket))
            if old is None or old.data != data:
                key = f"{ticket.prompt.last:016}.{identifier(stream, ticket.line)}"
                state, rev = identifier(stream, ticket.stage), old.rev if old else 0
                row = Row(TICKET, key, data, rev, ticket.line, state, stream, ticket.started)
                writes.append(Put(row))
        return [*writes, *(Remove(TICKET, row.key) for row in left.values())]
