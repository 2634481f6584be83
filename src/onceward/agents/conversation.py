"""A task's messages, and the journaled call that asks the model for the next one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from onceward.journal.calls import Call
from onceward.journal.entries import Record
from onceward.journal.keys import digest, token
from onceward.journal.live import Live
from onceward.models.catalog import BoundModel
from onceward.models.protocol import Media, Message, Part, Reply, Request, Settings, Text, ToolSpec
from onceward.records import Usage


class Conversation:
    """Its hash rolls forward by message, so a turn costs the same however long it is."""

    def __init__(
        self,
        model: BoundModel,
        instructions: str,
        tools: Sequence[ToolSpec],
        output_schema: dict[str, Any] | None,
        settings: Settings,
    ) -> None:
        self.model = model
        self.messages: list[Message] = []
        self.usage = Usage()
        self.turns = 0
        self.request = Request(self.messages, instructions, tools, output_schema, settings)
        # How a reply travels or is cached does not change what it says.
        sampling = msgspec.to_builtins(msgspec.structs.replace(settings, stream=True, cache=True))
        self._shown: dict[str, Any] = {
            "model": model.id,
            "instructions": instructions,
            "tools": {t.name: digest(t.description, t.parameters)[:8] for t in tools},
            "output": output_schema,
            "settings": sampling,
        }
        self.hash = digest(model.id, instructions, tools, output_schema, sampling)

    def add(self, message: Message) -> None:
        self.messages.append(message)
        self.hash = digest(self.hash, message)

    def say(self, parts: Sequence[Part], unrecorded: Sequence[Part] = ()) -> None:
        """Add the user's turn. `unrecorded` are its parts that no other record holds."""
        self.add(Message("user", tuple(parts)))
        if unrecorded:
            self._shown["prompt"] = "\n".join(map(_show, unrecorded))

    async def reply(self) -> Reply:
        arguments = {name: value for name, value in self._shown.items() if value}
        if self.turns:
            arguments["turn"] = self.turns
        self._shown = {}
        reply: Reply = await ModelTurn(self.model, self.request, self.hash, arguments).run()
        self.turns += 1
        self.usage += reply.usage
        self.add(Message("assistant", reply.parts))
        return reply


def _show(part: Part) -> str:
    if isinstance(part, Media):
        return f"[{part.media_type} {part.name or part.url or digest(part.data)[:8]}]"
    return str(getattr(part, "text", ""))


class ModelTurn(Call):
    kind = "model"
    effect = "pure"

    def __init__(self, model: BoundModel, request: Request, spec: str, arguments: Any) -> None:
        self.model, self.request = model, request
        self.name, self.spec, self.arguments = model.id, spec, arguments

    async def perform(self, live: Live) -> Any:
        on_text = live.text if live.owner.observers else None
        reply = await self.model.complete(self.request, on_text, live.sleep)
        live.record.usage = reply.usage
        return msgspec.to_builtins(Reply(reply.parts, reply.stop))

    def decode(self, record: Record) -> Reply:
        reply = msgspec.convert(record.value, Reply)
        return Reply(reply.parts, reply.stop, record.usage or Usage())

    def token(self, record: Record) -> int:
        """By what it says alone, so that an edit which changes no reply makes nothing stale."""
        reply = self.decode(record)
        texts = [part.text for part in reply.parts if isinstance(part, Text)]
        return token(texts, [(call.name, call.arguments) for call in reply.calls], reply.stop)
