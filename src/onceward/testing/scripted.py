"""A model that says what a test tells it to."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from onceward import jsontext
from onceward.errors import OncewardError
from onceward.models.config import Price
from onceward.models.protocol import (
    Media,
    Message,
    ModelError,
    OnText,
    Part,
    ProviderBlock,
    Reasoning,
    Reply,
    Request,
    Text,
    ToolCall,
    ToolResult,
)
from onceward.records import Usage

_CHARS_PER_TOKEN = 4
_MEDIA_TOKENS = 85


class ScriptedModel:
    """Replies from a list, in order, or from a sync or async function of the `Request`.

    A reply is text, a pydantic model or dict (sent as JSON), `call(...)`, a list of calls,
    a `Reply`, or an exception to raise. `price` is a `Price`, or dollars per million tokens
    as `(input, output)`.
    """

    def __init__(
        self,
        script: Iterable[Any] | Callable[[Request], Any],
        *,
        id: str = "scripted:test",
        price: Price | tuple[float, float] | None = None,
    ) -> None:
        if isinstance(script, str | dict):
            raise OncewardError(
                "model.script", "A script is a list of replies or a function. Put it in a list."
            )
        self.id = id
        self.price = Price(*price) if isinstance(price, tuple) else price
        self.requests: list[Request] = []
        self._script = script if callable(script) else self._in_order(list(script))

    async def complete(self, request: Request, on_text: OnText | None = None) -> Reply:
        self.requests.append(kept := replace(request, messages=_Snapshot(request.messages)))
        said = self._script(kept)
        if type(said) is not str and inspect.isawaitable(said):
            said = await said
        reply = as_reply(said, request)
        if on_text and (text := reply.text):
            on_text(text)
        return reply

    def _in_order(self, replies: list[Any]) -> Callable[[Request], Any]:
        remaining = iter(replies)

        def next_reply(request: Request) -> Any:
            for reply in remaining:
                return reply
            raise ModelError(
                "model.script",
                f"The script ran out after {len(replies)} replies, at the prompt "
                f"{prompt_of(request)[:80]!r}. Add a reply, or use a function.",
            )

        return next_reply


def call(tool: str, /, **arguments: Any) -> ToolCall:
    """A reply that calls a tool."""
    return ToolCall("", tool, jsontext.dumps(arguments).decode())


def prompt_of(request: Request) -> str:
    """The latest text from the user's side; tool results do not count."""
    for message in reversed(request.messages):
        texts = [part.text for part in message.parts if isinstance(part, Text)]
        if texts and message.role == "user":
            return "\n".join(texts)
    return ""


def results_of(request: Request) -> list[str]:
    """The results of the calls in the model's last turn, in order. Empty if it made none."""
    return [part.text for part in request.messages[-1].parts if isinstance(part, ToolResult)]


def turn_of(request: Request) -> int:
    """How many times the model has spoken in this conversation, given that roles alternate."""
    return len(request.messages) // 2


def as_reply(said: Any, request: Request) -> Reply:
    """What a script gave, as a `Reply` with call ids and token counts."""
    if isinstance(said, BaseException):
        raise said
    if isinstance(said, Reply) and said.usage.tokens:
        return replace(said, parts=_parts(said.parts, request))
    parts = _parts(said.parts if isinstance(said, Reply) else said, request)
    read = _input_tokens(request.messages) + len(request.instructions) // _CHARS_PER_TOKEN
    written = min(_tokens(parts), request.settings.max_tokens or 1 << 62)
    return Reply(parts, said.stop if isinstance(said, Reply) else "end", Usage(1, read, written))


def _parts(said: Any, request: Request) -> tuple[Part, ...]:
    if isinstance(said, str):
        return (Text(said),)
    several = isinstance(said, tuple) or (
        isinstance(said, list) and any(isinstance(item, Part) for item in said)
    )
    # Ids depend on the conversation alone, so a script behaves alike in every process.
    turn = len(request.messages)
    return tuple(
        _part(item, f"call_{turn}_{index}")
        for index, item in enumerate(said if several else [said])
    )


def _part(said: Any, call_id: str) -> Part:
    if isinstance(said, str):
        return Text(said)
    if isinstance(said, ToolCall):
        return said if said.id else ToolCall(call_id, said.name, said.arguments)
    if isinstance(said, Text | Reasoning | ProviderBlock):
        return said
    if hasattr(said, "model_dump_json"):
        return Text(said.model_dump_json(by_alias=True))
    if said is None:
        raise ModelError("model.script", "The script gave None. Return a reply on every path.")
    return Text(jsontext.dumps(said).decode())


def _tokens(parts: Iterable[Part]) -> int:
    total = 1
    for part in parts:
        if isinstance(part, Media):
            total += _MEDIA_TOKENS
        else:
            text = part.arguments if isinstance(part, ToolCall) else part.text
            total += len(text) // _CHARS_PER_TOKEN
    return total


def _input_tokens(messages: Sequence[Message]) -> int:
    """Counts only what is new: each message keeps its position, and the total up to it."""
    known, total = len(messages), 0
    while known:
        position, counted = messages[known - 1].__dict__.get("scripted", (-1, 0))
        if position == known - 1:
            total = counted
            break
        known -= 1
    for index in range(known, len(messages)):
        total += _tokens(messages[index].parts)
        messages[index].__dict__["scripted"] = index, total
    return total


class _Snapshot(Sequence[Message]):
    """The present length of a list that only grows, without a copy."""

    __slots__ = ("_length", "_messages")

    def __init__(self, messages: Sequence[Message]) -> None:
        self._messages = messages
        self._length = len(messages)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        at = range(self._length)[index]
        return [self._messages[i] for i in at] if isinstance(at, range) else self._messages[at]

    def __iter__(self) -> Iterator[Message]:
        return map(self._messages.__getitem__, range(self._length))

    def __reversed__(self) -> Iterator[Message]:
        return map(self._messages.__getitem__, range(self._length - 1, -1, -1))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))
