"""Waiting for a session among other lines, in the order in which their tasks were started."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

from onceward.agents.sessions import rows as sessions
from onceward.agents.sessions.histories import Histories
from onceward.agents.sessions.rows import Segment, SessionRow
from onceward.agents.sessions.tickets import OnBusy, Ticket
from onceward.agents.transcripts import History
from onceward.agents.waiting import ChildRuns, LineWaiter, Pollers, is_due
from onceward.clock import growing_pauses
from onceward.execution.context import CallContext
from onceward.journal.leases import is_available, lease_of
from onceward.journal.runs import RUN
from onceward.journal.writer import unless_conflict
from onceward.jsontext import dumps
from onceward.models.protocol import Message, Part
from onceward.stores.protocol import Query, Store, Wake, Write

RIVALS = 16
"""How many of the runs that were started just before it a run looks at."""
RIVAL_SECONDS = 1.0
"""How long it waits for them to come as far as it has."""
CLAIM_SECONDS = 0.05
"""How long a worker may take to claim a line that is due."""
EARLY_RESULTS = 8
"""A run that has received more results than this is no longer racing those that began with it."""
_MAX_PASSED = 10_000


class SessionMemory:
    """What an engine keeps about sessions between runs. The store stays the authority."""

    def __init__(self) -> None:
        self.histories = Histories()
        self.passed: set[tuple[str, str]] = set()
        """The lines that no later run needs to wait for."""
        self._writing: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._pollers: WeakValueDictionary[tuple[str, str], Pollers] = WeakValueDictionary()

    def pollers(self, scope: str, id: str) -> Pollers:
        return self._pollers.setdefault((scope, id), Pollers())

    def writing(self, scope: str, id: str) -> asyncio.Lock:
        """Runs that change one row at once would conflict, again and again."""
        return self._writing.setdefault((scope, id), asyncio.Lock())


class Place:
    """One task's place in a session's queue."""

    def __init__(
        self, id: str, memory: SessionMemory, child_runs: ChildRuns, first: bool, prompt_id: str
    ) -> None:
        """With `first`, it is its run's first task in a session, and started when the run did."""
        self._id, self._memory, self._child_runs, self._first = id, memory, child_runs, first
        self._prompt_id, self.was_taken = prompt_id, False
        """Whether this execution may have put the line in the queue, or found it there."""

    async def wait(
        self, context: CallContext, prompt: Sequence[Part], on_busy: OnBusy = "queue"
    ) -> SessionRow:
        """The row, once it is this line's turn, or once the task that it steered has ended."""
        pollers = self._memory.pollers(context.scope, self._id)
        with contextlib.closing(LineWaiter(context, pollers)) as waiter:
            return await self._wait(context, waiter, prompt, on_busy)

    async def _wait(
        self, context: CallContext, waiter: LineWaiter, prompt: Sequence[Part], on_busy: OnBusy
    ) -> SessionRow:
        line, attended = context.run.line, set[str]()
        rivals: list[str] | None = None
        while True:
            row = await self._read(context)
            ticket = row.ticket(line)
            self.was_taken |= ticket is not None
            if ticket and ticket.prompt_id != self._prompt_id:  # An edit has replaced its prompt.
                await self._change(context, lambda row: row.leave(line))
                continue
            if row.holder == line or (ticket and ticket.ended):
                return row
            if rivals is None:
                rivals = await context.read(self._rivals, context) if not ticket else []
            if ticket is None and (row.first or rivals):
                await self._enter(context, prompt, on_busy)
            elif row.first not in ("", line):
                ahead = row.first
                needs_a_hand = on_busy == "interrupt" or ahead != row.holder
                if (
                    needs_a_hand
                    and ahead not in attended
                    and is_due(await context.read(lease_of, ahead))
                ):
                    # There may be no worker, and then nothing else would execute that line.
                    attended.add(ahead)
                    self._child_runs.attend(ahead)
                    await asyncio.sleep(CLAIM_SECONDS)
                else:
                    await waiter.watch(ahead)
            elif rivals:
                await self._let_pass(context, rivals)
                rivals = []
            else:
                return row

    async def leave(self, context: CallContext) -> None:
        """Give up the place, and the session if this line has it."""
        line, row = context.run.line, await context.read(sessions.fetch, self._id)
        await context.read(row.read_ticket, line)
        if removal := row.forget_answer(line):
            context.writes, context.protected = removal, True
            return

        def change(row: SessionRow) -> Sequence[Write]:
            return row.leave(line) if row.holder == line or row.ticket(line) else ()

        while not await self._change(context, change):
            pass

    async def _read(self, context: CallContext) -> SessionRow:
        row = await context.read(sessions.fetch, self._id)
        if row.deleted:
            raise sessions.not_found(self._id, context.scope)
        await context.read(sessions.admit, row, context.run)
        await context.read(sessions.read_front, row, context.run.line)
        return row

    async def _change(
        self, context: CallContext, change: Callable[[SessionRow], Sequence[Write]]
    ) -> bool:
        async with self._memory.writing(context.scope, self._id):
            row = await context.read(sessions.fetch, self._id)
            await context.read(sessions.read_front, row, context.run.line, spare=2)
            return not (writes := change(row)) or await unless_conflict(context.commit(*writes))

    async def _enter(self, context: CallContext, prompt: Sequence[Part], on_busy: OnBusy) -> None:
        run, self.was_taken = context.run, True
        started = run.created_at if self._first else context.clock.now()
        async with self._memory.writing(context.scope, self._id):
            row = await self._read(context)
            stored, span = row.store(Segment(said=History([Message("user", tuple(prompt))])))
            row.enqueue([Ticket(run.line, started, span, on_busy, prompt_id=self._prompt_id)])
            wakes = [Wake(row.holder)] if row.holder and on_busy == "interrupt" else []
            # The entry shows other lines that this one has come this far, and shows a resume that
            # a steering prompt may be in the session.
            entry = dumps(self._prompt_id or self._id)
            await unless_conflict(context.append("queued", entry, stored, *row.put(), *wakes))

    async def _rivals(self, store: Store, scope: str, context: CallContext) -> list[str]:
        """Earlier runs of the same workflow that may be about to ask for this session.

        Workers take several runs at once, so a later one can get here first.
        """
        run = context.run
        if (
            not self._first
            or run.agent_task
            or context.call.site.execution.releases > EARLY_RESULTS
        ):
            return []
        lines, past = list[str](), (run.created_at, run.id)
        for state in ("queued", "running"):  # In this order, so that one which moves is not missed.
            earlier = Query(RUN, None, state, run.workflow, True, past, RIVALS)
            lines += [row.parent for row in await store.find(scope, earlier)]
        return await self._behind(store, scope, context, lines, patient=True)

    async def _behind(
        self, store: Store, scope: str, context: CallContext, lines: list[str], patient: bool
    ) -> list[str]:
        """Those of `lines` that are on their way, and have not come as far as this run."""
        passed, results = self._memory.passed, context.call.site.execution.releases
        if len(passed) > _MAX_PASSED:
            passed.clear()
        behind, most = [], 4 * results + 4
        unknown = [(scope, line) for line in set(lines) if (scope, line) not in passed]
        for lease in await store.leases(unknown) if unknown else ():
            if not is_available(lease) or (patient and is_due(lease)):
                kinds = [entry.kind for entry in await store.load(scope, lease.line, 0, most)]
                if "queued" in kinds or kinds.count("result") > results or len(kinds) == most:
                    passed.add((scope, lease.line))
                else:
                    behind.append(lease.line)
        return behind

    async def _let_pass(self, context: CallContext, rivals: list[str]) -> None:
        began, pauses = time.monotonic(), growing_pauses(0.002, 0.05)
        while rivals and (waited := time.monotonic() - began) < RIVAL_SECONDS:
            await asyncio.sleep(next(pauses))
            rivals = await context.read(self._behind, context, rivals, waited < CLAIM_SECONDS)
        self._memory.passed.update((context.scope, line) for line in rivals)
