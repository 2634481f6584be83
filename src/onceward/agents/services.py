"""What agents need from the engine that runs them, and from the task around them."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from onceward.agents.budget import Account, Meter
from onceward.agents.preambles import Preambles
from onceward.agents.resources import Resources
from onceward.agents.roster import Retention
from onceward.agents.sessions.lock import SessionCache
from onceward.agents.sessions.queueing import SessionMemory
from onceward.agents.waiting import ChildRuns
from onceward.definitions.registry import Definition
from onceward.errors import OncewardError
from onceward.models.catalog import BoundModel, Catalog
from onceward.models.protocol import Model
from onceward.replay.calls import Execution

if TYPE_CHECKING:
    from onceward.agents.batches.pool import BatchPool


class Models(Struct, frozen=True):
    catalog: Catalog
    default: str | Model | None
    """The run's."""

    def bind(self, model: str | Model | None) -> BoundModel:
        chosen = model or self.default
        if not chosen:
            raise OncewardError(
                "model.missing",
                "No model is set. Pass model= to the Engine or the agent, use --model or "
                "ONCEWARD_MODEL, or name one in onceward.toml.",
            )
        return self.catalog.resolve(chosen)

    def recall(self, agent: str, name: str) -> str | Model:
        """What a model's name means for a named agent: its own object, the run's, or the name."""
        for model in (self.catalog.of_agents.get(agent), self.default):
            if model and not isinstance(model, str) and model.id == name:
                return model
        return name


class Services:
    """One for each execution of a run: the engine's part, and the state that its tasks share."""

    def __init__(
        self,
        execution: Execution,
        models: Models,
        child_runs: ChildRuns,
        retention: Retention,
        resources: Resources,
    ) -> None:
        self._execution, self.models, self.child_runs = execution, models, child_runs
        self.retention = retention
        self.resources = resources
        """What toolsets keep open until the engine closes."""
        self.run_resources = Resources()
        """What toolsets keep for this execution alone."""
        self.waits_for_batches = False
        """Whether a caller waits for the run's batches, so that it does not park for them."""
        self.spawned: dict[str, str] = {}
        """The id of each agent that the run has spawned, by its normalised name."""
        self.send_turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """By agent, so that the run's messages to one are stored in the order sent."""

    @cached_property
    def meter(self) -> Meter:
        return Meter(self._execution.run, self._execution.index)

    @cached_property
    def preambles(self) -> Preambles:
        return Preambles()

    @cached_property
    def batches(self) -> BatchPool:
        from onceward.agents.batches.pool import BatchPool

        return BatchPool(self.waits_for_batches)

    @cached_property
    def sessions(self) -> SessionCache:
        memory = self.resources.get(SessionMemory, SessionMemory)
        return SessionCache(self._execution.index, memory, self.child_runs)


class Frame(Struct, frozen=True):
    """What a task passes to its tools, and so to the tasks that they start."""

    accounts: Sequence[Account]
    session: str
    root_session: str
    depth: int
    """How many delegations lie between it and a task that a workflow or a person started."""
    hops: int
    """How many agents in a row woke one another to get here."""
    delegated: list[str]
    """The tasks that its tree has started in this run."""


SERVICES: ContextVar[Services] = ContextVar("onceward.services")
"""The engine sets it as a body starts, so the body and its live calls both see it."""
FRAME: ContextVar[Frame | None] = ContextVar("onceward.frame", default=None)
TOOL_USER: ContextVar[Definition[Any] | None] = ContextVar("onceward.tool_user", default=None)
"""While a task asks its toolsets for their tools: the definition of its agent, if it has one."""


def payers() -> Sequence[Account]:
    """The accounts that a request made here is charged to."""
    frame = FRAME.get()
    return frame.accounts if frame else SERVICES.get().meter.accounts
