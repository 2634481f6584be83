"""The `Engine`: its wiring, and the methods that execute runs."""

from __future__ import annotations

import asyncio
import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from msgspec.structs import replace

from onceward.agents.budget import check_budget, check_priced
from onceward.agents.definition import Agent, Prompt
from onceward.agents.roster import Retention, RosterEntry
from onceward.clock import Clock, growing_pauses
from onceward.engine import cancelling
from onceward.engine.agents import Agents
from onceward.engine.batches import LeftBatches, waiting_for_batches
from onceward.engine.changes import Changes
from onceward.engine.children import Children
from onceward.engine.client import GateRef, RunRef, id_of
from onceward.engine.erasure import Erasure
from onceward.engine.feeds import is_settled
from onceward.engine.handoffs import leave_cleanup, refuse
from onceward.engine.outbox import Outbox
from onceward.engine.programs import chosen_for
from onceward.engine.runtime import Runtime
from onceward.engine.schedules import Schedules
from onceward.engine.sessions import Sessions
from onceward.engine.telemetry import Telemetry, configured_observer
from onceward.engine.tokens import TokenRows
from onceward.engine.warm import WARM_BYTES, WarmRuns
from onceward.engine.watchdog import Watchdog
from onceward.engine.worker import Worker
from onceward.errors import OncewardError
from onceward.execution.dependencies import Provider
from onceward.execution.state import Observer, Timing
from onceward.journal.rows import check_key
from onceward.journal.runs import RunRow
from onceward.models.config import Config, load_config
from onceward.models.protocol import Model
from onceward.records import (
    UNFINISHED,
    Budget,
    Decision,
    Erased,
    Gate,
    Preview,
    Run,
)
from onceward.stores import store_from
from onceward.stores.protocol import Store
from onceward.workflows.context import TaskOptions, split_task
from onceward.workflows.programs import Invocation, Program, as_invocation
from onceward.workflows.task import task_invocation

T = TypeVar("T")


class TaskRunOptions(TaskOptions, total=False):
    """The options of `engine.task`: those of `ctx.agent`, and those of the run around it."""

    idempotency_key: str | None
    tags: Mapping[str, str] | None
    wait_for_batches: bool


class Engine(Changes):
    """Runs workflows on a store, within one scope. Use it with `async with`.

    `store` and `model` default to `ONCEWARD_STORE` and `ONCEWARD_MODEL`, and then to
    `onceward.toml`. `lease`, `append_timeout` and `park_after` are seconds. `max_age` (seconds),
    `max_entries` and `on_evicted` bound the roster of named agents. `overrides` replaces
    providers of `Depends`, for tests. `warm_bytes` bounds the parked runs that stay in memory.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Store | None = None,
        *,
        model: str | Model | None = None,
        scope: str = "default",
        owner: str = "default",
        on_event: Observer | None = None,
        overrides: Mapping[Provider, Provider] | None = None,
        config: Config | None = None,
        clock: Clock | None = None,
        lease: float = 30.0,
        append_timeout: float = 30.0,
        park_after: float = 60.0,
        warm_bytes: int = WARM_BYTES,
        max_age: float | None = None,
        max_entries: int | None = None,
        on_evicted: Callable[[RosterEntry], object] | None = None,
    ) -> None:
        config = config or load_config()
        if store is None or isinstance(store, str | os.PathLike):
            store = store_from(store or os.environ.get("ONCEWARD_STORE") or config.store)
        model = model or os.environ.get("ONCEWARD_MODEL") or None
        timing = Timing(lease, append_timeout, park_after)
        retention = Retention(max_age, max_entries, on_evicted)
        runtime = Runtime(store, config, model, clock or Clock(), timing, retention)
        super().__init__(runtime, check_key("scope", scope), check_key("owner", owner))
        runtime.refuse = partial(refuse, runtime)
        runtime.leave_cleanup = partial(leave_cleanup, runtime)
        runtime.warm = WarmRuns(warm_bytes)
        runtime.overrides.update(overrides or {})
        self._children, self._left_batches = Children(self.runtime), LeftBatches(self.runtime)
        self._watchdog: Watchdog | None = None
        if on_event:
            self.runtime.observers.append(on_event)

    async def __aenter__(self) -> Self:
        known = any(isinstance(observer, Telemetry) for observer in self.runtime.observers)
        if not known and (telemetry := configured_observer()):
            self.runtime.observers.append(telemetry)
        if not self.runtime.is_open:
            await self.runtime.open()
            self._watchdog = Watchdog(self.runtime)
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        """Wait for the agents that its runs spawned, unless an exception is leaving the block.

        Runs still in hand then go back to the queue, with everything that they recorded.
        """
        try:
            await self._children.finish(wait=error_type is None)
            await self._left_batches.wait()
        finally:
            await self._left_batches.close()
            await self.runtime.close()
            if self._watchdog:
                self._watchdog.stop()

    def scoped(self, scope: str, owner: str | None = None) -> Self:
        """This engine as another tenant sees it. It shares the connections, and needs no `with`."""
        view = copy.copy(self)
        view.scope, view.owner = check_key("scope", scope), check_key("owner", owner or self.owner)
        return view

    @property
    def agents(self) -> Agents:
        return Agents(self.launcher, self._children, self.owner)

    @property
    def sessions(self) -> Sessions:
        return Sessions(self.launcher, self._children)

    @property
    def schedules(self) -> Schedules:
        return Schedules(self.launcher, self.owner)

    @property
    def tokens(self) -> TokenRows:
        return TokenRows(self.store, self.clock)

    @property
    def outbox(self) -> Outbox:
        return Outbox(self.launcher.runtime)

    def named_models(self) -> list[str]:
        """The default model, and the aliases and tiers of `onceward.toml` with what they mean."""
        config = self.runtime.config
        words, default = {**config.tiers, **config.aliases}, self.runtime.model or config.model
        return sorted({*words, *words.values(), *([default] if isinstance(default, str) else [])})

    def check_model(self) -> None:
        """Raise if the default model cannot be used, as when its API key is missing."""
        if model := self.runtime.model or self.runtime.config.model:
            self.runtime.catalog.resolve(model).check()

    async def run(
        self,
        invocation: Invocation[T],
        *,
        budget: Budget | None = None,
        timeout: float | None = None,
        idempotency_key: str | None = None,
        tags: Mapping[str, str] | None = None,
        batch: bool = False,
        wait_for_batches: bool = False,
    ) -> Run[T]:
        """Execute a workflow here, and return when it ends or parks.

        With `batch`, its requests go through the provider's batch API. It parks until they
        return, unless `wait_for_batches` is set.
        """
        launcher, program = self.launcher, as_invocation(invocation).program
        self.check_model()
        model = program.model or self.runtime.model or self.runtime.config.model
        if (budget := check_budget(budget)) and model:
            check_priced(budget, self.runtime.catalog.resolve(model))
        run = launcher.new_run(
            invocation, self.owner, budget, timeout, idempotency_key, tags, batch
        )
        keyed = idempotency_key is not None
        with waiting_for_batches(wait_for_batches):
            begun = await asyncio.shield(
                launcher.create(run, keyed, lambda: launcher.begin(run, program))
            )
            if isinstance(begun, RunRow):
                return await self._recover(begun.line, {}, program)
        return await self._view(await asyncio.shield(begun), program)

    async def start(
        self,
        invocation: Invocation[T],
        *,
        budget: Budget | None = None,
        timeout: float | None = None,
        idempotency_key: str | None = None,
        tags: Mapping[str, str] | None = None,
        batch: bool = False,
    ) -> Run[T]:
        """Commit a run for any worker to execute, and return at once."""
        launcher = self.launcher
        check_budget(budget)
        run = launcher.new_run(
            as_invocation(invocation), self.owner, budget, timeout, idempotency_key, tags, batch
        )
        if run.model:
            self.runtime.catalog.resolve(self.runtime.model or run.model)
        known = await launcher.create(
            run, idempotency_key is not None, lambda: launcher.enqueue(run)
        )
        return await self._view(known or run)

    @overload
    async def task(self, prompt: Prompt, /, **options: Unpack[TaskRunOptions]) -> Run[str]: ...
    @overload
    async def task(
        self, prompt: Prompt, /, *, output: type[T], **options: Unpack[TaskRunOptions]
    ) -> Run[T]: ...
    @overload
    async def task(
        self, agent: Agent[T], prompt: Prompt, /, **options: Unpack[TaskRunOptions]
    ) -> Run[T]: ...
    @overload
    async def task(self, first: Any, second: Any = None, /, **options: Any) -> Run[Any]: ...
    async def task(self, first: Any, second: Any = None, /, **options: Any) -> Run[Any]:
        """Run one agent, with the options of `ctx.agent`. The run's output is the agent's."""
        key, budget = options.pop("idempotency_key", None), options.pop("budget", None)
        tags, waits = options.pop("tags", None), options.pop("wait_for_batches", False)
        invocation = task_invocation(*split_task(first, second, options))
        return await self.run(
            invocation, budget=budget, idempotency_key=key, tags=tags, wait_for_batches=waits
        )

    @overload
    async def resume(
        self,
        run: Run[T] | str,
        *,
        dry_run: Literal[False] = False,
        keep: bool = False,
        recheck: bool = False,
        redo: str | Sequence[str] = (),
        args: dict[str, Any] | None = None,
        budget: Budget | None = None,
        workflow: Program[Any] | Agent[Any] | None = None,
        wait: bool = True,
        batch: bool = False,
        wait_for_batches: bool = False,
    ) -> Run[T]: ...
    @overload
    async def resume(
        self,
        run: RunRef,
        *,
        dry_run: Literal[True],
        keep: bool = False,
        recheck: bool = False,
        redo: str | Sequence[str] = (),
        args: dict[str, Any] | None = None,
        budget: Budget | None = None,
        workflow: Program[Any] | Agent[Any] | None = None,
        batch: bool = False,
    ) -> Preview: ...
    async def resume(
        self,
        run: RunRef,
        *,
        dry_run: bool = False,
        keep: bool = False,
        recheck: bool = False,
        redo: str | Sequence[str] = (),
        args: dict[str, Any] | None = None,
        budget: Budget | None = None,
        workflow: Program[Any] | Agent[Any] | None = None,
        wait: bool = True,
        batch: bool = False,
        wait_for_batches: bool = False,
    ) -> Run[Any] | Preview:
        """Go on from the newest run of `run`'s line, as a new run, following any edits.

        `args` replaces the arguments that it names, as JSON data. `workflow` stands in for the
        workflow or the agent that the run started with. With `keep`, recorded turns stand although
        their prompt, model or settings changed. With `wait=False` it returns as soon
        as the new run is committed, and this engine goes on executing it. Without `batch`, the
        run's batches are cancelled, and the requests that they had not finished are sent at once.
        """
        if isinstance(workflow, Agent):
            workflow = chosen_for(await self._row(run), workflow)
        revision = self._revision(keep, recheck, redo, args, budget, workflow, batch)
        line = await self._line(run)
        if dry_run:
            return await self.launcher.preview(line, revision)
        with waiting_for_batches(wait_for_batches):
            return await self._outcome(self.launcher.resume(line, revision), wait, workflow)

    async def recover(
        self,
        run: Run[T] | str,
        *,
        approve: Iterable[GateRef] = (),
        answer: Mapping[str, Any] | None = None,
        workflow: Program[Any] | Agent[Any] | None = None,
    ) -> Run[T]:
        """Go on with an unfinished run under its own id, as a worker would, until it ends or parks.

        If another process has it, this waits for that one. The gates to `approve`, and those to
        `answer` (values by id), are decided first, in the commit that takes the run. `workflow`
        says which definition the run means, where this process cannot tell.
        """
        approval = Decision("approve", self.owner, self.runtime.clock.now())
        gates = [approve] if isinstance(approve, str | Gate) else approve
        decisions = dict.fromkeys(map(id_of, gates), approval)
        for gate, value in (answer or {}).items():
            decisions[id_of(gate)] = replace(approval, verdict="answer", value=value)
        program = chosen_for(await self._row(run), workflow) if workflow else None
        return await self._recover(await self._line(run), decisions, program)

    async def _recover(
        self, line: str, decisions: dict[str, Decision], program: Program[Any] | None
    ) -> Run[Any]:
        launcher, pauses = self.launcher, growing_pauses(0.002, 0.05)
        while True:
            taking = (
                launcher.proceed(line, decisions, program)
                if decisions
                else launcher.recover(line, program)
            )
            decisions = {}
            if task := await asyncio.shield(taking):
                return await self._view(await asyncio.shield(task), program)
            found = await self._newest(line)
            if found.status not in UNFINISHED:
                return await self._view(found, program)
            await asyncio.sleep(next(pauses))

    async def wait(self, run: Run[T] | str, timeout: float | None = None) -> Run[T]:
        """Wait until the newest run of the line has ended, or has parked with nothing due."""
        line, pauses = await self._line(run), growing_pauses(0.002, 0.25)
        async with asyncio.timeout(timeout):
            while True:
                lease, found = await self.launcher.lease(line), await self._newest(line)
                if is_settled(found, lease):
                    return await self._view(found)
                await asyncio.sleep(next(pauses))

    async def cancel(self, run: Run[T] | str, *, force: bool = False) -> Run[T]:
        """Stop the newest run of the line, and wait for its `finally` blocks.

        If one of them waits at a gate, the run is parked until that is decided. With `force`, a
        run that no process is executing ends at once, without them.
        """
        line = (await self._row(run)).line
        await cancelling.cancel_and_wait(self.launcher, line, self.owner, force)
        await self._left_batches.wait()
        return await self._view(await self._newest(line))

    async def erase(self, *, tags: Mapping[str, str], dry_run: bool = False) -> Erased:
        """Cancel and delete every run, session, agent and schedule that carries all of `tags`.

        On SQLite and the file store, their text is off the disk when this returns.
        """
        erasure = Erasure(self.launcher, tags, self.owner)
        return await (erasure.preview() if dry_run else erasure.erase())

    async def work(
        self,
        *,
        scope: str | None = None,
        all_scopes: bool = False,
        concurrency: int = 100,
        per_scope: int | None = None,
        until_idle: bool = False,
        stop: asyncio.Event | None = None,
        grace: float = 25.0,
        finish_only: bool = False,
    ) -> None:
        """Execute queued, woken and abandoned runs of the workflows that this process has loaded.

        It serves the engine's scope, or `scope`, or with `all_scopes` every tenant. Setting `stop`,
        or cancelling it, hands its runs back; a `once` effect under way gets `grace` seconds.
        With `finish_only`, it takes only the runs that other workers' code cannot follow.
        """
        self.store  # noqa: B018
        if all_scopes and scope is not None:
            raise OncewardError("worker.invalid", "Give scope or all_scopes, not both.")
        scope = None if all_scopes else check_key("scope", self.scope if scope is None else scope)
        async with self._left_batches.sweeping(scope):
            worker = Worker(self.runtime, scope, concurrency, per_scope, grace, finish_only)
            await worker.work(until_idle, stop)
