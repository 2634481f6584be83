"""Schedules, and the batches of model requests that scheduled jobs often use."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from onceward.records.usage import Budget


class Tick(Struct, frozen=True, kw_only=True):
    """One time that a schedule fell due."""

    at: float
    run_id: str = ""
    """The run that it started, or the unfinished one because of which it was skipped."""
    skipped: str = ""
    """Why it started no run."""
    missed: int = 0
    """How many later ticks had fallen due too, when a worker came. This one stands for them."""
    manual: bool = False


BatchState = Literal["submitting", "running", "cancelling", "in_doubt"]


class ModelBatch(Struct, frozen=True, kw_only=True):
    """Model requests that a provider's batch API has not returned yet."""

    id: str
    """The provider's id for it, once that is known."""
    line: str
    model: str
    state: BatchState
    requests: int
    done: int
    """How many the provider had run when it was last asked."""
    created_at: float
    problem: str
    """Why the provider could not be asked the last time."""


class Schedule(Struct, frozen=True, kw_only=True):
    name: str
    workflow: str
    arguments: dict[str, Any]
    cron: str
    timezone: str
    refresh: bool
    batch: bool
    paused: bool
    next_at: float | None
    """`None` while it is paused. A time in the past means that no worker serves its scope."""
    ticks: list[Tick]
    """The latest ones, newest first."""
    skipped: int
    """How many ticks it has ever skipped."""
    tags: dict[str, str]
    budget: Budget | None
    timeout: float | None
    file: str
