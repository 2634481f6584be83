"""The `Engine`'s methods for changing code: checking it, trying it, and acting on many runs."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from onceward.agents.budget import check_budget, check_priced
from onceward.agents.definition import Agent
from onceward.engine import cancelling, diffs, forking
from onceward.engine.batches import check_batch, waiting_for_batches
from onceward.engine.bulk import for_each
from onceward.engine.checking import Progress, check
from onceward.engine.client import Client, RunRef, ids_of
from onceward.engine.forking import SharedBudget, Variation
from onceward.engine.listing import is_replaced
from onceward.engine.programs import chosen_for
from onceward.engine.revisions import Revision
from onceward.engine.views import views
from onceward.errors import OncewardError
from onceward.journal.runs import RunRow
from onceward.models.protocol import Model
from onceward.records import (
    OPEN,
    Budget,
    Checked,
    Diff,
    Outcomes,
    Run,
)
from onceward.workflows.programs import Program

T = TypeVar("T")


class Changes(Client):
    async def resume_all(
        self,
        runs: Iterable[RunRef],
        *,
        keep: bool = False,
        recheck: bool = False,
        redo: str | Sequence[str] = (),
        args: dict[str, Any] | None = None,
        budget: Budget | None = None,
        workflow: Program[Any] | None = None,
        wait: bool = True,
        batch: bool = False,
        wait_for_batches: bool = False,
        progress: Progress | None = None,
    ) -> Outcomes:
        """Resume each of `runs` alike. One that refuses, or was resumed already, is skipped."""
        revision = self._revision(keep, recheck, redo, args, budget, workflow, batch)

        async def resume(id: str) -> Run[Any]:
            row = await self._row(id)
            resuming = self.launcher.resume(row.line, replace(revision, only=row.id))
            with waiting_for_batches(wait_for_batches):
                return await self._outcome(resuming, wait, raw=True)

        return await for_each(ids_of(runs), resume, progress)

    def _revision(
        self,
        keep: bool,
        recheck: bool,
        redo: str | Sequence[str],
        args: dict[str, Any] | None,
        budget: Budget | None,
        workflow: Program[Any] | None,
        batch: bool,
    ) -> Revision:
        if self.runtime.model:
            self.runtime.catalog.resolve(self.runtime.model)
        labels = [redo] if isinstance(redo, str) else list(redo)
        batch = check_batch(self.runtime, batch, workflow.model if workflow else None)
        fields = {"batch": batch, "started_by": self.owner}
        return Revision(args, recheck, labels, check_budget(budget), workflow, fields, keep=keep)

    async def _outcome(
        self,
        launching: Awaitable[asyncio.Task[RunRow]],
        wait: bool,
        program: Program[Any] | None = None,
        raw: bool = False,
    ) -> Run[Any]:
        # Shielded, so that a caller who goes away leaves the run going.
        task = await asyncio.shield(launching)
        if not wait and (lease := self.runtime.tasks.get(task)):
            return await self.get(lease.run, raw=raw)
        ended = await asyncio.shield(task)
        return (await views(self.runtime, self.scope, [ended], raw=raw, program=program))[0]

    async def check(
        self,
        runs: Iterable[RunRef] | None = None,
        *,
        workflows: Iterable[Program[Any]] = (),
        progress: Progress | None = None,
    ) -> Checked:
        """Replay `runs`, or else the unfinished ones, against this process's code. Nothing runs.

        Each of `workflows` stands in for the runs of its name and key, whatever their file.
        """
        runs = await self.select("check") if runs is None else runs
        lines = [await self._line(run) for run in ([runs] if isinstance(runs, str | Run) else runs)]
        return await check(self.launcher, [*dict.fromkeys(lines)], list(workflows), progress)

    async def cancel_all(
        self, runs: Iterable[RunRef], *, force: bool = False, progress: Progress | None = None
    ) -> Outcomes:
        """Cancel each of `runs`. One that has ended, or was resumed meanwhile, is skipped."""

        async def cancel(id: str) -> Run[Any]:
            row = await self._row(id)
            if row.status not in OPEN or await is_replaced(self.store, self.scope, row):
                raise OncewardError("run.ended", f"Run {row.id} has ended, or been resumed.")
            await cancelling.cancel_and_wait(self.launcher, row.line, self.owner, force)
            return await self.get(row.id, raw=True)

        return await for_each(ids_of(runs), cancel, progress)

    async def fork(
        self,
        run: Run[T] | str,
        *,
        args: dict[str, Any] | None = None,
        model: str | Model | None = None,
        budget: Budget | None = None,
        workflow: Program[Any] | Agent[Any] | None = None,
        wait: bool = True,
    ) -> Run[T]:
        """Start a new line that reuses what it can of `run`, and leaves that untouched.

        `model` replaces the run's default model. An effect that `run` made too takes its recorded
        result, and any other waits at a gate.
        """
        source = await self._row(run)
        program = chosen_for(source, workflow) if workflow else None
        asked = Variation(args, self._usable(model, budget), program, budget)
        return await self._outcome(forking.fork(self.launcher, source, asked), wait, program)

    async def fork_all(
        self,
        runs: Iterable[RunRef],
        *,
        args: dict[str, Any] | None = None,
        model: str | Model | None = None,
        budget: Budget | SharedBudget | None = None,
        workflow: Program[Any] | None = None,
        wait: bool = True,
        progress: Progress | None = None,
    ) -> Outcomes:
        """Fork each of `runs` alike, under one `budget`. A `SharedBudget` can span calls."""
        shared = (
            budget if budget is None or isinstance(budget, SharedBudget) else SharedBudget(budget)
        )
        asked = Variation(
            args, self._usable(model, shared.limit if shared else None), workflow, None, shared
        )

        async def fork(id: str) -> Run[Any]:
            starting = forking.fork(self.launcher, await self._row(id), asked)
            return await self._outcome(starting, wait, raw=True)

        return await for_each(ids_of(runs), fork, progress)

    def _usable(self, model: str | Model | None, budget: Budget | None) -> str | Model | None:
        """Refuse a bad model or budget before any fork is stored."""
        check_budget(budget)
        if model:
            (bound := self.runtime.catalog.resolve(model)).check()
            if budget:
                check_priced(budget, bound)
        return model

    async def diff(self, a: RunRef, b: RunRef) -> Diff:
        """The calls in which two runs differ, with the output, cost and time of each run."""
        one, other = [await self.get(run, raw=True) for run in (a, b)]
        return diffs.diff(one, await self.report(one), other, await self.report(other))
