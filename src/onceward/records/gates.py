"""Gates, and the decisions on them."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from onceward.jsontext import dumps

GateKind = Literal["approval", "question", "in_doubt", "repeat", "budget"]
Verdict = Literal["approve", "deny", "answer", "reuse"]
Difference = Literal["tool", "arguments", "data", "code", "history", "undone"]
VERDICTS: dict[GateKind, tuple[Verdict, ...]] = {
    "approval": ("approve", "deny"),
    "question": ("answer", "deny"),
    "in_doubt": ("approve", "answer", "deny"),
    "repeat": ("approve", "reuse", "deny"),
    "budget": ("answer", "deny"),
}


class Decision(Struct, frozen=True):
    verdict: Verdict
    by: str
    at: float
    value: Any = None
    """The answer."""
    arguments: dict[str, Any] | None = None
    """The arguments to run with, when the approval edited them."""
    reason: str = ""
    whole_tool: bool = False
    """Whether it stands for the tool's later calls in the run too."""


class Earlier(Struct, frozen=True):
    """The execution that a `repeat` or `in_doubt` gate is about."""

    id: str
    run_id: str
    arguments: dict[str, Any]
    outcome: Literal["returned", "failed", "unknown"]
    result: Any = None
    counterpart: bool = False
    """Whether it had the same arguments, or was the tool's only execution in the same branch."""
    tool: str = ""
    """The step or tool that ran, which is another one after a renaming."""
    differs: list[Difference] = []
    """How the waiting call differs from it. "data" is what the step's function holds, and with
    "undone" an effect that followed a failure may have undone it."""

    @property
    def unchanged(self) -> bool:
        """Whether the waiting call asks for the very same effect."""
        return bool(self.tool) and not set(self.differs) - {"code", "history"}


class Gate(Struct, frozen=True, kw_only=True):
    """A call that waits for a person."""

    id: str
    run_id: str
    line: str
    kind: GateKind
    tool: str
    arguments: dict[str, Any]
    message: str
    """The question, or what is being asked and why."""
    state: Literal["open", "decided", "withdrawn"] = "open"
    label: str = ""
    opened_at: float = 0.0
    expires_at: float | None = None
    arguments_schema: dict[str, Any] | None = None
    answer_schema: dict[str, Any] | None = None
    in_fork: bool = False
    """Whether its run is a fork, which only tries a change and should not act by accident."""
    plain_answer: bool = False
    """Whether every answer that fits the schema is valid, so that no code need check it."""
    earlier: Earlier | None = None
    decision: Decision | None = None
    refusal: str = ""
    """If it was opened again: what the last decision gave, and why that could not be used."""
    stamp: str = ""
    """The version of the run that opened it, which bounds a decision for the whole tool."""

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        """The decisions that it takes. Only a known result of the same kind can be reused."""
        earlier = self.earlier
        unrelated = earlier is None or ("tool" in earlier.differs and not earlier.counterpart)
        has_result = earlier is not None and earlier.outcome != "unknown" and not unrelated
        return tuple(v for v in VERDICTS[self.kind] if v != "reuse" or has_result)

    @property
    def unchanged(self) -> bool:
        """Whether it is a `repeat` gate whose call asks for the very same effect as before."""
        if self.kind != "repeat" or self.earlier is None:
            return False
        if self.earlier.tool:
            return self.earlier.unchanged
        # Format 1 did not store what differs. As JSON, 1 and true are not equal.
        return dumps(self.earlier.arguments) == dumps(self.arguments)


class Skipped(Struct, frozen=True):
    """A gate that a decision for many left as it was, and why."""

    gate: str
    code: str
    message: str


class Decided(Struct, frozen=True):
    """What a decision for many gates did."""

    decided: list[Gate]
    skipped: list[Skipped]
