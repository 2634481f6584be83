"""Forking branches and joining them."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from onceward.errors import OncewardError
from onceward.execution.context import Call, CallContext
from onceward.jsontext import dumps
from onceward.replay.branches import Branch, Forked
from onceward.replay.calls import CALL_SITE, here
from onceward.replay.limits import Limit, Slot
from onceward.values.keys import describe, digest

MAX_OPEN_BRANCHES = 2_000
MAX_TITLE = 60


def name_of(item: Any) -> str:
    """The part of a branch's name that comes from its item."""
    return name_and_title(item)[0]


def name_and_title(item: Any) -> tuple[str, str]:
    """That part, and the start of the item as a person reads it."""
    types: list[str] = []
    data = describe(item, types, "An item (give key= to name it otherwise)")
    title = data if isinstance(data, str) else dumps(data).decode()
    return digest(data, types), title if len(title) <= MAX_TITLE else f"{title[:MAX_TITLE]}…"


async def resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def run_branches(
    names: Sequence[str],
    start: Callable[[int], Any],
    limit: int | None = None,
    return_exceptions: bool = False,
    *,
    positional: bool = False,
    titles: Sequence[str] = (),
) -> list[Any]:
    """Run `start(i)` in a branch per name. All finish before the first failure is raised."""
    if limit is not None and limit < 1:
        raise OncewardError("workflow.invalid", f"limit must be at least 1, not {limit}.")
    fork = _Fork(names, start, limit or MAX_OPEN_BRANCHES, titles, positional)
    if positional:
        here().execution.positional.update(fork.paths)
    await fork.run()
    if fork.failures and not return_exceptions:
        error = fork.failures[min(fork.failures)]
        if len(fork.failures) > 1:
            error.add_note(f"{len(fork.failures)} of {len(names)} branches failed")
        raise error
    return fork.results


class _EarlyStart(Call):
    """A branch begins past its fork's `limit`, because others are waiting for a person.

    When that happens depends on the person, so it is recorded, and replays in order.
    """

    name = "start a branch early"
    spec = "start"
    effect = "pure"
    needs_slot = False

    def __init__(self) -> None:
        self.arguments = {}

    async def perform(self, context: CallContext) -> None:
        return None


class _Fork:
    def __init__(
        self,
        names: Sequence[str],
        start: Callable[[int], Any],
        width: int,
        titles: Sequence[str],
        positional: bool,
    ) -> None:
        self._site, self._start, self._width, self._titles = here(), start, width, titles
        self._forks = (*self._site.forks, self._site.branch.occurrence("fork"))
        self.paths = [self._site.branch.child_path(name) for name in names]
        # Every branch starts from `_origin`. What they receive reaches the parent at the join.
        self._origin = Branch("", self._site.branch)
        self._gained = Branch("", self._site.branch)
        self._items = () if positional else names
        self._forked = Forked(self._site.branch, self._items)
        self._effects: dict[str, list[int]] = {}
        """By item, the positions of the effects in the branches that have ended."""
        self._variables = self._site.execution.loop.variables_for_task()
        self._unstarted = dict.fromkeys(range(len(names)))
        self._in_turn, self._out_of_turn = iter(range(len(names))), iter(range(len(names)))
        self._early: set[int] = set()
        """The branches whose `_EarlyStart` is under way."""
        self._running: dict[asyncio.Task[None], None] = {}
        self._joined: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._limit: Limit | None = None
        self.results: list[Any] = [None] * len(names)
        self.failures: dict[int, BaseException] = {}

    async def run(self) -> None:
        execution, paths, width = self._site.execution, self.paths, self._width
        execution.open_branches.update(paths)
        execution.index.steps.forked(self._site.branch.path, self._forks[-1], paths)
        if len(paths) > width:
            self._limit = Limit(width, self._start_early)
            recorded = execution.index
            for index, path in enumerate(paths if recorded.records else ()):
                key = f"{path}:{_EarlyStart.spec}:0"
                if key in recorded.own or key in recorded.earlier:
                    self._request_start(index)
        self._start_in_turn()
        try:
            if self._running:
                await self._joined
        except asyncio.CancelledError:
            await self._cancel()
            raise
        finally:
            self._site.branch.join(self._gained)
            execution.index.steps.joined(self._site.branch.path, paths)
            if self._effects:
                self._site.branch.forks.append(self._effects)

    async def _cancel(self) -> None:
        """Cancel the branches, and let their cleanup finish."""
        for index in self._unstarted:
            self._site.execution.close_branch(self.paths[index])
        self._unstarted.clear()
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _start_in_turn(self) -> None:
        while self._unstarted and len(self._running) < self._width:
            self._begin(next(self._in_turn))

    def _start_early(self) -> None:
        """Start one more branch for each that waits for a person."""
        lent = len(self._limit.lenders) if self._limit else 0
        while lent and len(self._running) + len(self._early) - lent < self._width:
            if (index := next(self._out_of_turn, None)) is None:
                return
            if index in self._unstarted and index not in self._early:
                self._request_start(index)

    def _request_start(self, index: int) -> None:
        def start(_: object) -> None:
            self._early.remove(index)
            if not execution.closed:
                self._begin(index)
                self._start_early()

        self._early.add(index)
        execution, variables = self._site.execution, contextvars.Context()
        site = replace(self._site, branch=Branch(self.paths[index]))
        future = variables.run(execution.request, _EarlyStart(), site)
        future.add_done_callback(start, context=variables)
        execution.schedule()

    def _begin(self, index: int) -> None:
        if index not in self._unstarted:
            return
        del self._unstarted[index]
        branch = Branch(self.paths[index], self._origin)
        branch.forked, branch.item = self._forked, self._items[index] if self._items else ""
        if self._limit:
            branch.slots += (Slot(self._limit),)
        work = self._run_branch(index, branch)
        task = self._site.execution.loop.create_task(work, context=self._variables.copy())
        task.add_done_callback(partial(self._end, branch))
        self._running[task] = None

    async def _run_branch(self, index: int, branch: Branch) -> None:
        item = self._titles[index] if self._titles else self._site.item
        CALL_SITE.set(replace(self._site, branch=branch, item=item, forks=self._forks))
        try:
            value = self._start(index)
            self.results[index] = await value if inspect.isawaitable(value) else value
            self._site.execution.index.steps.ended(branch.path, has_failed=False)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            self.results[index] = self.failures[index] = error
            if isinstance(error, Exception):
                self._site.execution.index.steps.ended(branch.path, has_failed=True)
                self._site.execution.blame(branch, error)

    def _end(self, branch: Branch, task: asyncio.Task[None]) -> None:
        del self._running[task]
        self._gained.join(branch)
        if effects := branch.effects_received():
            self._effects.setdefault(branch.item, []).extend(effects)
        self._site.execution.close_branch(branch.path)
        if self._limit:
            branch.slots[-1].end()
            self._start_in_turn()
            self._start_early()
        if not self._running and not self._joined.done():
            self._joined.set_result(None)
