"""What a change of code would do to runs, and how two runs differ."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from onceward.records.gates import (
    GateKind,
)
from onceward.records.runs import (
    Failure,
    SkippedRun,
    Status,
)
from onceward.records.usage import Cost, Usage


class Version(Struct, frozen=True):
    """The unfinished runs that were last executed with one version of a workflow's code."""

    workflow: str
    version: str
    """Empty if it is not known, as for a run that 0.1.0 stored."""
    runs: int
    diverged: int
    """How many of them no live worker can follow."""
    workers: int
    """How many live workers have this version."""


class Planned(Struct, frozen=True, kw_only=True):
    """One call in a preview."""

    kind: str
    name: str
    label: str = ""
    item: str = ""
    why: str = ""
    gate: GateKind | None = None
    usage: Usage | None = None
    """What it, or the call that it replaces, cost before."""


class Preview(Struct, frozen=True, kw_only=True):
    """What a resume would do, found without running or writing anything."""

    run_id: str
    reused: list[Planned]
    live: list[Planned]
    """Calls that will run or wait at a gate. Nothing that depends on them can be seen."""
    unseen: list[Planned]
    """Recorded calls that were not reached: behind a live call, or no longer made."""
    saved: Usage
    least: Usage = Usage()
    """About what the live model calls will cost."""
    likely: Usage
    """That, with new items of a fan-out and every unseen call that may yet be made again."""
    open_ended: bool = False
    """Whether it goes where no earlier run went, so that the whole cost is unknown."""
    error: Failure | None = None
    """Set when the workflow fails on recorded results alone."""


class Divergence(Struct, frozen=True, kw_only=True):
    """Runs that new code cannot follow, for the same reason."""

    workflow: str = ""
    version: str = ""
    call: str = ""
    """The recorded call that the code no longer makes."""
    change: str = ""
    diff: str = ""
    """This and `change` are those of the first of the runs."""
    runs: list[str] = []
    likely: Usage = Usage()
    """What resuming them all would probably pay for again."""
    repeats: int = 0
    """How many of their `once` effects those resumes may ask about."""
    keepable: int = 0
    """How many of them can be resumed with `keep`."""


class Checked(Struct, frozen=True):
    """What a check found."""

    checked: int
    diverging: int
    groups: list[Divergence]
    skipped: list[SkippedRun]


class Side(Struct, frozen=True, kw_only=True):
    """One of two runs that are compared."""

    run_id: str
    status: Status
    arguments: dict[str, Any]
    output: Any
    error: Failure | None
    cost: Cost
    models: list[str]
    seconds: float | None
    """From its start to its end, if it has ended."""
    model_seconds: float
    """How long its replies took in all, the reused ones included."""


class CallChange(Struct, frozen=True):
    """A call that differs between two runs."""

    branch: str
    kind: str
    name: str
    label: str
    before: dict[str, Any] | None
    after: dict[str, Any] | None
    """What it was given and what came of it, or None in a run that did not make it."""
    diff: str


class Diff(Struct, frozen=True):
    a: Side
    b: Side
    same: int
    """How many calls are the same in both."""
    changes: list[CallChange]
    """The runs part at the first."""
    same_output: bool
