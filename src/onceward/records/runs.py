"""Runs, and what is sent to them or done to many at once."""

from __future__ import annotations

from typing import Any, Generic, Literal, TypeVar, get_args

from msgspec import Struct

from onceward.records.gates import (
    Gate,
)
from onceward.records.usage import Usage

T_co = TypeVar("T_co", covariant=True)
Effect = Literal["pure", "read", "idempotent", "once"]
Status = Literal[
    "queued", "running", "parked", "completed", "failed", "cancelled", "diverged", "superseded"
]
STATUSES: tuple[Status, ...] = get_args(Status)
UNFINISHED: frozenset[Status] = frozenset({"queued", "running", "parked"})
OPEN: frozenset[Status] = UNFINISHED | {"diverged"}
"""The statuses of the runs that a worker may yet go on with."""
ENDED: frozenset[Status] = frozenset({"completed", "failed", "cancelled"})


class Failure(Struct, frozen=True):
    """Why a run did not complete."""

    code: str
    message: str
    traceback: str = ""
    """The user's own frames, when their code raised."""

    def __str__(self) -> str:
        return f"{self.message} [{self.code}]"


class RunInfo(Struct, frozen=True):
    """What is the same for every run of a line. A provider of `Depends` can take one."""

    line: str
    workflow: str
    scope: str
    owner: str
    tags: dict[str, str]


class Run(Struct, Generic[T_co], frozen=True, kw_only=True):
    id: str
    line: str
    """The id of the first run of its line."""
    workflow: str
    status: Status
    output: T_co
    """The workflow's value once completed; until then `None`."""
    error: Failure | None = None
    usage: Usage = Usage()
    """What this run paid for."""
    saved: Usage = Usage()
    """What it reused from earlier runs in its line."""
    gates: list[Gate] = []
    """Its open gates."""
    resumed_from: str | None = None
    resumed_as: str | None = None
    """The run that a resume of this one began."""
    forked_from: str | None = None
    arguments: dict[str, Any] = {}
    owner: str = ""
    started_by: str = ""
    """Who resumed it, or else its owner."""
    tags: dict[str, str] = {}
    batch: bool = False
    """Whether it sends its requests in batches."""
    created_at: float = 0.0
    ended_at: float | None = None
    wakes_at: float | None = None
    waiting: str = ""
    """Why it is not moving, when queued or parked or when its owner is gone."""
    signals: list[str] = []
    """While it is parked: the names of the signals that it waits for."""
    restarts: int = 0
    """How many times it has gone on with a fresh journal."""
    key: str = ""
    """The `key=` of its workflow or agent."""
    file: str = ""
    cwd: str = ""
    version: str = ""
    """Of the code that last executed it."""


class Signal(Struct, frozen=True, kw_only=True):
    """An event that was sent to a run from outside."""

    id: str
    line: str
    name: str
    value: Any
    number: int
    """Its place among the signals of its line, from 1."""
    sent_at: float
    refusal: str = ""
    """Why a `receive` set it aside, if one did."""


class Erased(Struct, frozen=True, kw_only=True):
    """What an erasure removed, or would remove, and what was beyond its reach."""

    runs: int
    sessions: int
    agents: int
    mail: int
    schedules: int
    effects: int
    """The `once_per` keys of which only a digest stays."""
    shared_sessions: list[str]
    """Sessions that the runs used and that stay, since they do not carry the tags."""
    open_batches: list[str]
    """Batches whose requests the provider may still hold."""
    scrubbed: bool
    """Whether the store has also cleared what was deleted out of its files."""


class SkippedRun(Struct, frozen=True):
    """A run that an action on many left as it was, and why."""

    run: str
    code: str
    message: str


class Outcomes(Struct, frozen=True):
    """What an action on many runs did."""

    runs: list[Run[Any]]
    skipped: list[SkippedRun]
