"""What a fork has added to sessions. A replay rebuilds it, and a restart carries it over."""

from __future__ import annotations

from typing import Any

import msgspec

from onceward.agents.sessions.rows import Head, Segment
from onceward.jsontext import dumps, loads


class ForkedSessions(msgspec.Struct):
    heads: dict[str, Head] = {}
    """Where each session stands."""
    added: dict[int, tuple[Head, Segment]] = {}
    """By position, which is negative."""

    @staticmethod
    def carried(data: Any) -> ForkedSessions:
        return loads(dumps(data or {}), ForkedSessions)

    def to_carry(self) -> Any:
        """As JSON data, without the segments that a summary has replaced."""
        needed = {x[0].position: x for head in self.heads.values() for x in self.chain(head)[1]}
        return loads(dumps(ForkedSessions(self.heads, needed)))

    def chain(
        self, head: Head, known: Head | None = None
    ) -> tuple[Head, list[tuple[Head, Segment]]]:
        """The stored or `known` head that `head` goes back to, and the segments since, in order."""
        segments = list[tuple[Head, Segment]]()
        while head.position < 0 and head != known:
            segments.append(self.added[head.position])
            head = segments[-1][1].base
        return head, segments[::-1]
