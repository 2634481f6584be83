"""What is read from an SDK's model request, and from the response to it."""

from __future__ import annotations

import contextlib
import re
from functools import cached_property
from typing import Any

from onceward.agents.messages import BYTES_PER_TOKEN
from onceward.jsontext import dumps, loads
from onceward.models.anthropic_reader import MessagesReader
from onceward.models.failures import Refused
from onceward.models.openai_chat_reader import ChatReader
from onceward.models.openai_responses import OpenAIModel
from onceward.models.protocol import DEFAULT_MAX_TOKENS, ModelError, OnText, Reply
from onceward.models.reader import Reader
from onceward.records import Usage
from onceward.values.keys import digest

# By the end of the path: the protocol, the field that holds the input, and the reply's reader.
_ROUTES: dict[str, tuple[str, str, type[Reader] | None]] = {
    "/chat/completions": ("openai-chat", "messages", ChatReader),
    "/responses": ("openai", "input", OpenAIModel.reader),
    "/messages": ("anthropic", "messages", MessagesReader),
    "/embeddings": ("openai", "input", None),
    "/moderations": ("openai", "input", None),
}
_CAPS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
# Fields that hold a conversation, or that label one request. The others are its settings.
_NOT_SETTINGS = (
    *("messages", "input", "system", "instructions", "previous_response_id", "conversation"),
    *("metadata", "user", "safety_identifier", "prompt_cache_key", "seed"),
)
_SYSTEM = ("system", "developer")
# The types of tool that the program runs. The provider runs any other.
_LOCAL_TOOLS = re.compile(
    "function|custom|bash|text_editor|computer|memory|(local_)?shell|apply_patch"
)
_EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\n\r\n)")
_LAST_WORDS = re.compile(rb'"(?:finish|stop)_reason":\s*"')
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


class WireRequest:
    """A model request. Its identity is its path and its body, without the host or any header."""

    def __init__(self, request: Any, route: str, body: dict[str, Any]) -> None:
        self.http, self.route, self.body = request, route, body
        self.protocol, field, self.reader = _ROUTES[route]
        self.content: bytes = request.content
        self.model = str(body.get("model") or "unknown")
        self.spec = digest(request.url.path, body)
        given = body.get(field)
        self._input: list[Any] = given if isinstance(given, list) else [given]

    @classmethod
    def parse(cls, request: Any) -> WireRequest | None:
        path = request.url.path
        route = next(filter(path.endswith, _ROUTES), None) if request.method == "POST" else None
        body = json_of(request) if route else {}
        # Other services have a /messages too.
        names_model = "model" in body or "anthropic_version" in body or "/deployments/" in path
        takes_input = route and (_ROUTES[route][1] in body or "prompt" in body)
        return cls(request, route, body) if route and names_model and takes_input else None

    @property
    def base_url(self) -> str:
        url = str(self.http.url).partition("?")[0].removesuffix(self.route)
        return url.removesuffix("/v1") if self.protocol == "anthropic" else url

    @property
    def key(self) -> str:
        headers = self.http.headers
        given = headers.get("x-api-key") or headers.get("api-key") or headers.get("authorization")
        return str(given or "").removeprefix("Bearer ")

    @property
    def cap(self) -> int:
        """The most tokens that its reply is taken to have."""
        if not self.reader:
            return 1
        caps = (cap for name in _CAPS if type(cap := self.body.get(name)) is int)
        samples = self.body.get("n")
        return next(caps, DEFAULT_MAX_TOKENS) * (samples if type(samples) is int else 1)

    @property
    def settings(self) -> str:
        """A hash of its model, its tools and its options."""
        return digest({n: x for n, x in self.body.items() if n not in _NOT_SETTINGS})[:8]

    @property
    def instructions(self) -> str:
        said = [self.body.get("instructions"), self.body.get("system")]
        said += [item for item in self._input[:8] if _role(item) in _SYSTEM]
        return "\n".join(filter(None, map(_text, said)))

    @property
    def prompts(self) -> list[str]:
        """What the user has said, in order."""
        said = (_text(x) for x in self._input if isinstance(x, str) or _role(x) == "user")
        return [text for text in said if text]

    @cached_property
    def tools(self) -> list[dict[str, Any]]:
        """Every tool that it offers, each with its `name` at the top."""
        offered = [x for x in self.body.get("tools") or () if isinstance(x, dict)]
        offered += [x for group in offered for x in group.get("tools") or ()]
        offered += self.body.get("functions") or ()
        return [
            {"name": x.get("type"), **x, **(x.get("function") or x.get("custom") or {})}
            for x in offered
            if x.get("type") != "namespace"
        ]

    @property
    def forced_tool(self) -> str:
        choice = self.body.get("tool_choice")
        return choice.get("function", choice).get("name", "") if isinstance(choice, dict) else ""


def is_local(tool: dict[str, Any]) -> bool:
    return bool(_LOCAL_TOOLS.match(tool.get("type") or "function"))


def json_of(request: Any) -> dict[str, Any]:
    """The body, if it is a JSON object that is in memory."""
    with contextlib.suppress(ValueError, RuntimeError):
        if isinstance(body := loads(request.content), dict):
            return body
    return {}


def _role(item: Any) -> Any:
    return item.get("role") if isinstance(item, dict) else None


def _text(item: Any) -> str:
    if isinstance(item, list):
        return "\n".join(filter(None, map(_text, item)))
    if isinstance(item, dict):
        return _text(item.get("content") if "role" in item else item.get("text"))
    return item if isinstance(item, str) else ""


class ResponseReader:
    """Follows a 2xx response, and says which of its bytes may be passed on before the commit."""

    def __init__(self, request: WireRequest, model: str, on_text: OnText, is_stream: bool) -> None:
        self._request, self._is_stream = request, is_stream
        self._reader = request.reader(model, on_text, request.cap) if request.reader else None
        self._chunks: list[bytes] = []
        self._partial, self._is_closing = b"", False
        self._refusal: Refused | None = None
        self._usage: Usage | None = None

    @property
    def content(self) -> bytes:
        return b"".join(self._chunks)

    def feed(self, chunk: bytes) -> bytes:
        """Whole events, up to the one that says that the reply is finished."""
        self._chunks.append(chunk)
        if not self._is_stream:
            return b""
        *events, self._partial = _EVENT_END.split(self._partial + chunk)
        early = []
        for event in events:
            self._event(event)
            early += [] if self._is_closing else [event]
        return b"".join(early)

    def _event(self, event: bytes) -> None:
        lines = (line[5:].strip() for line in event.splitlines() if line.startswith(b"data:"))
        if (data := b"\n".join(lines)) and (reader := self._reader):
            if data == b"[DONE]":
                reader.ended = True
            else:
                self._read(data)
            self._is_closing |= bool(reader.ended or self._refusal or _LAST_WORDS.search(data))

    def _read(self, data: bytes) -> None:
        # What cannot be understood is still passed on and recorded. The SDK is its judge.
        try:
            value, reader = loads(data), self._reader
            if value.get("error") or value.get("type") == "error":
                raise Refused(None, value)
            if reader is None:
                self._usage = Usage(1, int(value["usage"]["prompt_tokens"]))
            elif self._is_stream:
                reader.event(value)
            else:
                reader.whole(value)
        except Refused as refusal:
            self._refusal = refusal
        except (*_MALFORMED, ModelError):
            pass

    def reply(self) -> Reply:
        """Raises `Refused` for a provider's error, and `ModelError` for a stream that was cut."""
        if self._is_stream:
            self._event(self._partial)
        else:
            self._read(self.content)
        if self._refusal:
            raise self._refusal
        reply, reader = Reply(()), self._reader
        try:
            reply = reader.reply() if reader else reply
        except (*_MALFORMED, ModelError):
            if self._is_stream and not (reader and reader.ended):
                raise ModelError("model.cut", "The stream ended early.", billed=True) from None
        usage = self._usage or reply.usage
        if not usage.tokens:  # As when a stream was not asked for its usage.
            sizes = len(self._request.content), len(dumps(reply.parts))
            usage = Usage(1, *(size // BYTES_PER_TOKEN + 1 for size in sizes))
        return Reply(reply.parts, reply.stop, usage)
