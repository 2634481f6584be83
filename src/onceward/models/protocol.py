"""What a model is, and the provider-neutral messages that the journal stores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, runtime_checkable

import msgspec
from msgspec import Struct

from onceward.errors import OncewardError
from onceward.records import Usage

DEFAULT_MAX_TOKENS = 16_000
STORED_MEDIA = "onceward.media"
"""A `Media` among a user's values is stored as an object with this one key."""

Stop = Literal["end", "length", "refusal", "pause"]
"""Why a reply ended. After a "pause", the model goes on when it is sent its own reply back."""


class Citation(Struct, frozen=True, omit_defaults=True):
    """A source that the provider names for a piece of text."""

    url: str = ""
    title: str = ""
    quote: str = ""


# Request keys are hashes of these structs, so a field that is added must be omitted by default.
class Text(Struct, frozen=True, tag="text", omit_defaults=True, gc=False):
    text: str
    citations: tuple[Citation, ...] = ()


class Media(Struct, frozen=True, tag="media", omit_defaults=True):
    """An image or a document, as bytes or by URL."""

    media_type: str
    data: bytes = b""
    url: str = ""
    name: str = ""

    def as_text(self, errors: str = "strict") -> str | None:
        """A plain-text document, decoded as UTF-8 or by the `charset` in its type."""
        if self.url or not self.media_type.lower().startswith(("text/", "application/json")):
            return None
        import email.message

        header = email.message.Message()
        header["content-type"] = self.media_type
        return self.data.decode(header.get_content_charset("utf-8"), errors).removeprefix("\ufeff")

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """Lets a step's or tool's annotation name `Media`."""
        from pydantic_core import core_schema as schema

        def load(stored: dict[str, Any]) -> Media:
            return msgspec.convert(stored[STORED_MEDIA], Media)

        def dump(value: Any) -> Any:
            return {STORED_MEDIA: msgspec.to_builtins(value)} if isinstance(value, cls) else value

        stored = schema.typed_dict_schema(
            {STORED_MEDIA: schema.typed_dict_field(schema.dict_schema())}
        )
        loaded = schema.no_info_after_validator_function(load, stored)
        return schema.json_or_python_schema(
            loaded,
            schema.union_schema([schema.is_instance_schema(cls), loaded]),
            serialization=schema.plain_serializer_function_ser_schema(dump),
        )


class Reasoning(Struct, frozen=True, tag="reasoning", omit_defaults=True):
    """A thinking block. `block` is the provider's own, sent back unchanged to `model` alone."""

    model: str
    block: dict[str, Any]
    text: str = ""


class ProviderBlock(Struct, frozen=True, tag="provider", omit_defaults=True):
    """A call or a result of a tool that the provider ran. It goes back to `model` alone."""

    model: str
    block: dict[str, Any]
    text: str = ""
    """For a call, the tool's name and what it was asked."""


class ToolCall(Struct, frozen=True, tag="call"):
    id: str
    name: str
    arguments: str
    """JSON text exactly as the model wrote it, which may be invalid."""


class ToolResult(Struct, frozen=True, tag="result", omit_defaults=True):
    call_id: str
    text: str
    is_error: bool = False
    media: tuple[Media, ...] = ()


Part = Text | Media | Reasoning | ProviderBlock | ToolCall | ToolResult


class Message(Struct, frozen=True, dict=True):
    """One turn. The results of an assistant's calls open the next user message, in order.

    An adapter may keep a message's wire form in its `__dict__`, to encode each only once.
    """

    role: Literal["user", "assistant"]
    parts: tuple[Part, ...]


class ToolSpec(Struct, frozen=True):
    name: str
    description: str
    parameters: dict[str, Any]


class Settings(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Sampling settings. `None` leaves the provider's default."""

    max_tokens: int | None = None
    """The cap on a reply: `DEFAULT_MAX_TOKENS` unless set."""
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    reasoning: str | None = None
    """Reasoning effort, in the provider's words, such as "low" or "high"."""
    parallel_tool_calls: bool | None = None
    cache: bool = True
    stream: bool = True
    extra: dict[str, Any] | None = None
    """Merged into the request body as it is. Its `tools` are added to the agent's."""
    provider_tools: tuple[str | dict[str, Any], ...] = ()
    """Tools that the provider runs: a name such as "web_search", or its own definition of one."""


class Request(Struct, frozen=True):
    messages: Sequence[Message]
    instructions: str = ""
    tools: Sequence[ToolSpec] = ()
    output_schema: dict[str, Any] | None = None
    """A JSON Schema, with an object at its root, that the final text must follow."""
    settings: Settings = Settings()


class ItemisedUsage(Usage, frozen=True):
    """Usage with what else the provider charges for, under the names of the price tables."""

    web_searches: int = 0
    storage_searches: int = 0
    cache_write_1h_tokens: int = 0


class Reply(Struct, frozen=True, omit_defaults=True):
    parts: tuple[Part, ...]
    stop: Stop = "end"
    usage: Usage = Usage()

    @property
    def text(self) -> str:
        """The answer. Text that leads up to a provider's tool, such as "I will search", is not."""
        answer, superseded = "", False
        for part in self.parts:
            if isinstance(part, ProviderBlock):
                superseded = True
            elif isinstance(part, Text):
                answer, superseded = part.text if superseded else answer + part.text, False
        return answer

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]


class ModelError(OncewardError):
    """An attempt failed. The code `model.context_overflow` means that the request was too long.

    `usage` is what the provider reported for the attempt. Without it, an attempt that may have
    been `billed` counts at the most that it can cost, and any other as free.
    """

    def __init__(
        self,
        code: str,
        message: str,
        *,
        retryable: bool = False,
        retry_after: float | None = None,
        billed: bool = False,
        usage: Usage | None = None,
    ) -> None:
        super().__init__(code, message)
        self.retryable = retryable
        self.retry_after = retry_after
        self.billed = billed
        self.usage = usage


OnText = Callable[[str], None]


@runtime_checkable
class Model(Protocol):
    @property
    def id(self) -> str:
        """`provider:name`. It is part of every request's identity in the journal."""

    async def complete(self, request: Request, on_text: OnText | None = None) -> Reply:
        """Make one attempt, and return a whole reply or raise `ModelError`."""
