"""Measuring, joining and showing messages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from onceward.jsontext import dumps
from onceward.models.protocol import (
    STORED_MEDIA,
    Media,
    Message,
    Part,
    ProviderBlock,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from onceward.records import Turn
from onceward.values.keys import digest

BYTES_PER_TOKEN = 4
PART_BYTES = 16
IMAGE_BYTES = 6_000
DOCUMENT_BYTES = 60_000
UNANSWERED = "The task ended before this call's result was recorded. It may or may not have run."
NOT_RUN = "The task ended before this call could start. It did not run."
WITHHELD = "This result is left out, because the provider refused the request that held it."
SUMMARY = "[What came before, in summary. The task that you are on follows.]\n"


class Size(Struct, frozen=True, array_like=True, gc=False):
    """How long a conversation is: what a provider has counted, and what was added since."""

    tokens: int = 0
    fresh: int = 0
    """In bytes."""

    @property
    def likely(self) -> int:
        return self.tokens + self.fresh // BYTES_PER_TOKEN

    @property
    def most(self) -> int:
        """No token is shorter than a byte."""
        return self.tokens + self.fresh

    def __add__(self, other: Size) -> Size:
        return Size(self.tokens + other.tokens, self.fresh + other.fresh)


def text_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-8", "surrogatepass"))


def weigh(parts: Iterable[Part]) -> int:
    """Their bytes. An image or a document weighs an allowance, since its tokens are unknown."""
    total = 0
    for part in parts:
        if isinstance(part, Text):
            total += text_bytes(part.text)
        elif isinstance(part, ToolResult):
            total += text_bytes(part.text) + weigh(part.media)
        elif not isinstance(part, Media):
            total += len(dumps(part))
        elif part.media_type.startswith("image/"):
            total += IMAGE_BYTES
        elif part.media_type.startswith("text/") and part.data:
            total += len(part.data)
        else:
            total += max(DOCUMENT_BYTES, len(part.data) // 8)
        total += PART_BYTES
    return total


def size_of(messages: Iterable[Message]) -> Size:
    """Their size before any provider has counted them."""
    return Size(0, sum(weigh(message.parts) for message in messages))


def append(messages: list[Message], message: Message) -> None:
    """Add a message. The rest of a paused turn joins its start, so that roles alternate."""
    if messages and messages[-1].role == message.role:
        message = Message(message.role, (*messages.pop().parts, *message.parts))
    messages.append(message)


def extend(messages: list[Message], more: Sequence[Message]) -> list[Message]:
    """Add a later task's messages, so that roles alternate and every call has its result."""
    if not messages or not more:
        messages += more
        return messages
    if messages[-1].role == "user":
        before = messages.pop().parts
    else:
        said = messages[-1].parts
        if said and isinstance(said[-1], ProviderBlock):
            # The task ended in a pause, and providers refuse a call of theirs that has no result.
            kept = tuple(part for part in said if isinstance(part, Text | ToolCall))
            messages[-1] = Message("assistant", kept)
        calls = [part for part in messages[-1].parts if isinstance(part, ToolCall)]
        before = tuple(ToolResult(call.id, UNANSWERED, True) for call in calls)
    messages += [Message("user", (*before, *more[0].parts)), *more[1:]]
    return messages


def without_unanswered(messages: list[Message]) -> None:
    """Leave out the last message, if it is the user's. Each call still has a result."""
    if not messages or messages[-1].role != "user":
        return
    kept: list[Part] = []
    for part in messages.pop().parts:
        if isinstance(part, ToolResult):
            is_ours = part.text.endswith((UNANSWERED, NOT_RUN))
            kept.append(part if is_ours else ToolResult(part.call_id, WITHHELD, part.is_error))
        elif isinstance(part, Text) and part.text.startswith(SUMMARY):
            kept.append(part)
    messages += [Message("user", tuple(kept))] if kept else []


def without_media(message: Message) -> Message:
    """The same message, with each image or document replaced by its name."""

    def plain(part: Part) -> Part:
        if isinstance(part, Media):
            return Text(show(part))
        return replace(part, media=()) if isinstance(part, ToolResult) else part

    return Message(message.role, tuple(map(plain, message.parts)))


def turns_of(messages: Iterable[Message]) -> Iterator[Turn]:
    """As a person reads them."""
    tools: dict[str, str] = {}
    for message in messages:
        for part in message.parts:
            if isinstance(part, ToolCall):
                tools[part.id] = part.name
                yield Turn(role="call", text=part.arguments, name=part.name)
            elif isinstance(part, ToolResult):
                name = tools.get(part.call_id, "")
                yield Turn(role="result", text=part.text, name=name, is_error=part.is_error)
            elif isinstance(part, Media):
                yield Turn(role=message.role, text=f"[{part.name or part.media_type}]")
            elif part.text:
                role = "reasoning" if isinstance(part, Reasoning) else message.role
                yield Turn(role=role, text=part.text)


def show(part: Part) -> str:
    if isinstance(part, Media):
        return f"[{part.media_type} {part.name or part.url or digest(part.data)[:8]}]"
    return f"{part.name}({part.arguments})" if isinstance(part, ToolCall) else part.text


def readable(value: Any) -> tuple[str, tuple[Media, ...]]:
    """A tool's stored value as a model gets it: text that names each `Media` in it, and those."""
    text = value if isinstance(value, str) else dumps(value).decode()
    if isinstance(value, str) or STORED_MEDIA not in text:
        return text, ()
    media: list[Media] = []

    def named(item: Any) -> Any:
        if isinstance(item, list):
            return [named(member) for member in item]
        if not isinstance(item, dict):
            return item
        with suppress(msgspec.ValidationError):
            if item.keys() == {STORED_MEDIA}:
                media.append(msgspec.convert(item[STORED_MEDIA], Media))
                return show(media[-1])
        return {key: named(member) for key, member in item.items()}

    shown = named(value)
    if not media:
        return text, ()
    lines = shown if isinstance(shown, list) else [shown]
    plain = all(isinstance(line, str) for line in lines)
    return "\n".join(lines) if plain else dumps(shown).decode(), tuple(media)


def render(messages: Iterable[Message]) -> str:
    """As plain text, in which a call and its result are no longer a provider's concern."""
    speakers = {ToolCall: "call", ProviderBlock: "call", ToolResult: "result"}
    return "\n\n".join(
        f"{speakers.get(type(part), message.role)}: {show(part)}"
        for message in messages
        for part in message.parts
        if not isinstance(part, Reasoning) and (not isinstance(part, ProviderBlock) or part.text)
    )
