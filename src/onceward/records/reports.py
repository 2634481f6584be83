"""What a run did: its events, its costs and its transcripts."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from onceward.records.usage import Cost, Usage

EventType = Literal[
    "started", "text", "result", "reused", "gate", "phase", "log", "status", "failed"
]


class Event(Struct, frozen=True, kw_only=True):
    """Something that happened in a run. Fields that do not apply to its type are empty."""

    type: EventType
    run_id: str
    at: float
    cursor: str = ""
    """Pass it as `after` to go on from here. Empty on events that are not stored."""
    call: str = ""
    """The call's key, the same in every event about it."""
    kind: str = ""
    """The kind of call: "model", "step", "question", "timer", "value" and so on."""
    name: str = ""
    """The step, tool or model."""
    branch: str = ""
    item: str = ""
    """In a `map` or a `pipeline`: the start of its item, or of the item's key."""
    phase: str = ""
    task: str = ""
    label: str = ""
    text: str = ""
    """A text delta, a log line, a phase's name, a gate's id or a status."""
    why: str = ""
    """Why a call of a resumed run is live."""
    arguments: Any = None
    value: Any = None
    error: str = ""
    usage: Usage | None = None
    seconds: float = 0.0


class Report(Struct, frozen=True, kw_only=True):
    """Everything that a run did."""

    run_id: str
    events: list[Event]
    """Its stored events in order, and "started" for model requests now in flight."""
    total: Cost
    by_agent: dict[str, Cost]
    by_phase: dict[str, Cost]
    by_model: dict[str, Cost]
    cursor: str
    """Pass it to `Engine.events` to follow on from here."""


class Turn(Struct, frozen=True, kw_only=True):
    """One line of a task's transcript."""

    role: Literal["system", "user", "assistant", "reasoning", "call", "result"]
    text: str
    name: str = ""
    """The model or the tool."""
    is_error: bool = False
    reused: bool = False
    usage: Usage | None = None
