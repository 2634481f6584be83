"""What a task's requests hold apart from messages: the model, instructions, tools and settings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from onceward.agents.messages import Size, text_bytes
from onceward.jsontext import dumps
from onceward.models.protocol import Settings, ToolSpec
from onceward.values.keys import digest

HIDDEN_PROMPT_BYTES = 800
"""Providers add instructions of their own to a request that has tools or a schema."""
MAX_KEPT = 64


class Preamble(NamedTuple):
    hash: str
    size: Size
    shown: dict[str, Any]
    """What the first turn's record shows of it. Empty values are left out."""


class Preambles:
    """Those of one execution. The tasks of a `map` mostly share one."""

    def __init__(self) -> None:
        self._kept: dict[bytes, Preamble] = {}

    def of(
        self,
        model: str,
        instructions: str,
        specs: Sequence[ToolSpec],
        keyed: Sequence[ToolSpec],
        schema: dict[str, Any] | None,
        settings: Settings,
    ) -> Preamble:
        """`keyed` stands for `specs` in the hash. They differ in a line that format 1 began."""
        key = dumps((model, instructions, specs, keyed is specs or keyed, schema, settings))
        if known := self._kept.get(key):
            return known
        # How a reply travels or is cached does not change what it says.
        sampling = msgspec.to_builtins(replace(settings, stream=True, cache=True))
        tools = {tool.name: digest(tool.description, tool.parameters)[:8] for tool in keyed}
        parts = {
            "instructions": instructions,
            "tools": tools,
            "output": schema,
            "settings": sampling,
        }
        shown = {"model": model} | {name: part for name, part in parts.items() if part}
        hidden = HIDDEN_PROMPT_BYTES + len(dumps([specs, schema])) if specs or schema else 0
        size = Size(0, text_bytes(instructions) + hidden)
        if len(self._kept) >= MAX_KEPT:
            self._kept.clear()
        self._kept[key] = Preamble(
            digest(model, instructions, keyed, schema, sampling), size, shown
        )
        return self._kept[key]
