"""Which reply asked for a tool call, and which conversation a request goes on with.

A function may run several agents at once, in any order. So what identifies a tool call comes from
its conversation, and never from when it is made.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from onceward.durable.wire import WireRequest
from onceward.models.protocol import ToolCall
from onceward.models.wire import arguments_object
from onceward.replay.branches import Branch
from onceward.values.keys import token

CALLS_EACH = 10**9
"""A tool call's occurrence is its conversation's number times this, plus its count there."""


def number_of(key: str) -> int:
    """Of the conversation whose first request has this key. Calls outside any have the number 0."""
    return token(key) % 10**9 + 1


class Conversation:
    """A request, and those that follow it with the results of the tools that its replies call."""

    def __init__(self, request: WireRequest, start: Branch) -> None:
        self.prompt, self.instructions = request.prompts[:1], request.instructions
        self.received = Branch("", start)
        """The results of its tools so far."""
        self.received.reads = start.reads
        self.number = self.turns = 0
        self.began_in = 0.0
        """When the run that paid for its first reply was created."""
        self.last_key = ""
        self.said: dict[str, str] = {}
        """The instructions and the prompt of the last request that was answered."""
        self.call_ids: list[bytes] = []
        self.counts = Counter[str]()


class Asked(NamedTuple):
    """A tool call in a reply."""

    conversation: Conversation
    name: str
    arguments: dict[str, Any]
    reply_key: str
    reply_seq: int
    basis: int


class Conversations:
    def __init__(self) -> None:
        self._open: list[Conversation] = []
        self.unclaimed: list[Asked] = []
        """What replies have asked for, and the function has not called yet."""

    def of(self, request: WireRequest) -> Conversation | None:
        """The one whose last tool calls `request` answers."""
        find = request.content.rfind  # The newest messages come last.
        found = [c for c in self._open if all(find(id) >= 0 for id in c.call_ids)]
        if len(found) > 1:  # Some servers use the same ids in every conversation.
            prompt, instructions = request.prompts[:1], request.instructions
            found.sort(key=lambda c: (c.prompt != prompt, c.instructions != instructions))
        if not found:
            return None
        self._open.remove(found[0])
        self.unclaimed = [x for x in self.unclaimed if x.conversation is not found[0]]
        return found[0]

    def reopen(self, conversation: Conversation) -> None:
        """Its request has failed, and may be sent again."""
        if conversation.call_ids:
            self._open.append(conversation)

    def would_clash(self, calls: list[ToolCall]) -> bool:
        """Whether a call of one of these could not be told from one that is already asked for."""
        waiting = [(x.name, x.arguments) for x in self.unclaimed]
        return bool(waiting) and any((c.name, _arguments(c)) in waiting for c in calls)

    def note_reply(self, talk: Conversation, key: str, seq: int, calls: list[ToolCall]) -> None:
        talk.turns, talk.last_key = talk.turns + 1, key
        talk.call_ids = [call.id.encode() for call in calls]
        self.reopen(talk)
        basis = talk.received.basis
        self.unclaimed += [Asked(talk, c.name, _arguments(c), key, seq, basis) for c in calls]

    def claim(self, is_named: Callable[[str], bool], arguments: dict[str, Any]) -> Asked | None:
        """The request for a call that is being made. A library may have converted its arguments."""

        def distance(asked: Asked) -> int:
            return sum(arguments.get(name) != item for name, item in asked.arguments.items())

        named = [asked for asked in self.unclaimed if is_named(asked.name)]
        if found := min(named, key=distance, default=None):
            self.unclaimed.remove(found)
        return found


def _arguments(call: ToolCall) -> dict[str, Any]:
    return arguments_object(call.arguments) or {}
