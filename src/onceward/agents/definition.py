"""`Agent`, and what a task gives back."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

from msgspec import Struct

from onceward.agents.budget import check_budget
from onceward.agents.tools import Toolset, Usable
from onceward.definitions.registry import DEFINITIONS, Definition, origin_of_caller
from onceward.errors import OncewardError, suggest
from onceward.journal.runs import Reference
from onceward.models.protocol import Citation, Media, Model, Settings, Text
from onceward.records import Budget, Failure, Usage
from onceward.replay.loop import in_workflow
from onceward.values.codecs import Codec, codec_for
from onceward.values.contents import Composite

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Prompt = str | Sequence[str | Media]

_LEAST = {"max_turns": 1, "output_retries": 0, "compact_at": 1, "max_result": 500}


class Options(TypedDict, total=False):
    instructions: str
    model: str | Model | None
    tools: Sequence[Usable | Toolset]
    settings: Settings | dict[str, Any]
    max_turns: int
    timeout: float | None
    output_retries: int
    budget: Budget | None
    compact_at: int | None
    max_result: int
    description: str
    batch: bool | None


class Agent(Composite, Generic[T_co]):
    """A task's options under a name. `output` is a type, or a JSON Schema as a dict.

    `key` tells apart agents of one name that a function makes, such as one for each tenant.
    """

    instructions = ""
    model: str | Model | None = None
    tools: Sequence[Usable | Toolset] = ()
    output: Any = str
    settings: Settings = Settings()
    max_turns = 50
    timeout: float | None = None
    output_retries = 2
    budget: Budget | None = None
    """For each of its tasks, with everything that the task delegates."""
    compact_at: int | None = None
    """Tokens. By default, most of the model's context window."""
    max_result = 30_000
    """How many characters of a tool's result the model sees at once."""
    description = ""
    """What a model that can delegate to it is told."""
    batch: bool | None = None
    """Whether its requests go through the provider's batch API. By default, as its run's do."""
    definition: Definition[Agent[Any]] | None = None
    """Of the named agent that it is, or is a copy of."""

    @overload
    def __init__(
        self: Agent[str], name: str, *, key: str | None = None, **options: Unpack[Options]
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[T],
        name: str,
        *,
        output: type[T],
        key: str | None = None,
        **options: Unpack[Options],
    ): ...
    @overload
    def __init__(
        self: Agent[Any],
        name: str,
        *,
        output: Any,
        key: str | None = None,
        **options: Unpack[Options],
    ): ...
    def __init__(self, name: str, *, key: str | None = None, **options: Any) -> None:
        self.name = name
        self._configure(options)
        # Without a key, nothing could find an agent again that a workflow's body has made.
        if name and (key is not None or not in_workflow()):
            definition = Definition(self, "agent", name, origin_of_caller(), key, named=True)
            self.definition = DEFINITIONS.add(definition)

    def parts(self) -> Sequence[Any]:
        return self.tools

    def using(self, **options: Any) -> Agent[Any]:
        """A copy with some options replaced."""
        if not options:
            return self
        agent = copy.copy(self)
        agent._configure(options)
        return agent

    @property
    def codec(self) -> Codec:
        """How its output is stored."""
        return codec_for(Any if isinstance(self.output, dict) else self.output)

    def _configure(self, options: dict[str, Any]) -> None:
        known = {"output", *Options.__annotations__}
        for name, value in options.items():
            if name not in known:
                raise OncewardError(
                    "agent.invalid", f"An agent has no option {name!r}.{suggest(name, known)}"
                )
            if name == "tools" and not isinstance(value, Iterable | None):
                raise OncewardError("agent.invalid", "tools is a list, as in tools=[read_file].")
            if name == "tools" and value is not None:
                value = value if isinstance(value, Sequence) else list(value)
            if name == "settings" and isinstance(value, dict):
                value = _settings(value)
            if value is not None or name == "timeout":
                setattr(self, name, value)
        for name, least in _LEAST.items():
            value = options.get(name)
            if value is not None and (type(value) is not int or value < least):
                raise OncewardError(
                    "agent.invalid",
                    f"{name} is a whole number from {least} up: {value!r:.80}.",
                )
        if not isinstance(self.batch, bool | None):
            raise OncewardError("agent.invalid", f"batch is True or False: {self.batch!r:.80}.")
        check_budget(self.budget)

    def __repr__(self) -> str:
        return f"Agent({self.name!r})"


def find_agent(reference: Reference) -> Agent[Any] | None:
    agent: Agent[Any] | None = DEFINITIONS.find("agent", reference)
    return agent


def agent_named(name: str, key: str) -> Agent[Any]:
    """The one agent of this name: with `key` if there is one, and otherwise with no key."""
    found = DEFINITIONS.named("agent", name, key) or DEFINITIONS.named("agent", name)
    if not found:
        hint = suggest(name, {definition.name for definition in DEFINITIONS.all("agent")})
        raise OncewardError("agent.invalid", f"No Agent is named {name!r}.{hint}")
    if len(found) > 1 or found[0].has_rival:
        raise OncewardError(
            "agent.ambiguous",
            f"Several agents are named {name!r}. Give the Agent in place of its name, or give it "
            "the same key= as the agent that delegates to it.",
        )
    agent: Agent[Any] = found[0].value
    return agent


def _settings(values: dict[str, Any]) -> Settings:
    import msgspec

    try:
        return msgspec.convert(values, Settings)
    except msgspec.ValidationError as error:
        unknown = next((name for name in values if name not in Settings.__struct_fields__), "")
        hint = suggest(unknown, Settings.__struct_fields__)
        raise OncewardError("agent.invalid", f"Bad settings: {error}.{hint}") from None


class TaskResult(Struct, Generic[T_co], frozen=True):
    output: T_co
    task_id: str
    session_id: str
    usage: Usage
    """What its replies cost when they were made, whether or not this run paid."""
    error: Failure | None = None
    citations: tuple[Citation, ...] = ()
    """The sources that the provider named in its replies."""


class TaskFailed(OncewardError):
    """An agent could not finish. `result` has its ids and usage, and the `error`."""

    def __init__(self, result: TaskResult[None]) -> None:
        assert result.error
        super().__init__(result.error.code, result.error.message)
        self.result = result


def parts_of(prompt: Prompt) -> list[Text | Media]:
    if type(prompt) is str:
        return [Text(prompt)]
    items = prompt if isinstance(prompt, list | tuple) else [prompt]
    if not items or not all(isinstance(item, str | Media) for item in items):
        raise OncewardError(
            "agent.invalid", f"A prompt is text, or a list of text and Media; got {prompt!r:.80}."
        )
    return [_readable(item) if isinstance(item, Media) else Text(str(item)) for item in items]


def _readable(media: Media) -> Media:
    with contextlib.suppress(UnicodeError, LookupError):
        if "\0" not in (media.as_text() or ""):  # UTF-16 can pass for UTF-8, with NULs
            return media
    raise OncewardError(
        "agent.invalid",
        f"{media.name or 'A document in the prompt'} cannot be read as {media.media_type}. Save it "
        "as UTF-8, or name its encoding in the type, as in 'text/plain; charset=cp1252'.",
    )
