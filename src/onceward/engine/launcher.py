"""Starting, resuming and recovering: each is one compare-and-set on a line."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from onceward.agents.budget_rows import restated
from onceward.agents.waiting import ChildRuns
from onceward.engine.batches import check_batch
from onceward.engine.decided_values import check_values
from onceward.engine.executing import launch
from onceward.engine.programs import topic_of
from onceward.engine.revisions import (
    Revision,
    is_unwinding,
    refusal_while_cancelling,
    successor,
    supersede,
    with_labels_checked,
)
from onceward.engine.runtime import Runtime, why_not_taken
from onceward.engine.snapshots import Known, LineSnapshot, snapshot_of
from onceward.engine.versions import note_version, version_of
from onceward.errors import OncewardError, clamp
from onceward.execution.format1_cleanups import Format1Cleanups, began_in_format_1
from onceward.execution.keeping import Keeping
from onceward.execution.preview import CleanupCheck, DryRun
from onceward.journal.gates import Gates, decide, gate_of, stored_by
from onceward.journal.leases import is_available, lease_of, new_holder
from onceward.journal.runs import (
    CANCEL,
    RUN,
    RunRow,
    cancel_reason,
    cancel_request,
    keyed_id,
    newest_run,
    run_of,
)
from onceward.journal.writer import retry_conflicts
from onceward.records import OPEN, Budget, Decision, Preview, Usage
from onceward.replay.index import ReplayIndex
from onceward.stores.protocol import (
    Acquire,
    Append,
    Conflict,
    Drop,
    Forget,
    Lease,
    Release,
    Remove,
    Wake,
    Write,
)
from onceward.tags import check_tags
from onceward.values.keys import new_id
from onceward.workflows.programs import Invocation, Program

T = TypeVar("T")
D = TypeVar("D", bound=DryRun)


class Launcher:
    def __init__(self, runtime: Runtime, scope: str) -> None:
        self.runtime, self.scope, self.store = runtime, scope, runtime.store

    def new_run(
        self,
        invocation: Invocation[Any],
        owner: str,
        budget: Budget | None,
        timeout: float | None,
        idempotency_key: str | None,
        tags: Mapping[str, str] | None = None,
        batch: bool = False,
    ) -> RunRow:
        if timeout is not None and not (
            isinstance(timeout, int | float) and 0 < timeout < math.inf
        ):
            raise OncewardError(
                "run.invalid", f"A timeout is a number of seconds over 0, not {timeout!r}."
            )
        id = new_id() if idempotency_key is None else keyed_id(self.scope, idempotency_key)
        now = self.runtime.clock.now()
        run = RunRow(
            id=id,
            line=id,
            workflow=invocation.program.name,
            status="queued",
            created_at=now,
            arguments=invocation.arguments,
            owner=owner,
            tags=check_tags(tags),
            file=invocation.program.file_for(),
            cwd=os.getcwd(),
            model=self.runtime.model_name(),
            batch=check_batch(self.runtime, batch, invocation.program.model),
            budget=budget,
            timeout=timeout,
            deadline=None if timeout is None else now + timeout,
            nonce="" if idempotency_key is None else new_id(),
        )
        invocation.program.identify(run)
        return run

    async def existing(self, run: RunRow) -> RunRow | None:
        """The newest run of the line that an idempotency key already started."""
        head = await self.head(run.line)
        if head and (row := await self.store.get(self.scope, RUN, run.line)):
            first = await run_of(row).fill(self.store, self.scope)
            if first.work() != run.work():
                raise OncewardError(
                    "run.key_reused",
                    f"That idempotency key started run {first.id} with another workflow, or other "
                    "arguments or tags. Use a new key for new work.",
                )
        return head

    async def enqueue(self, run: RunRow) -> None:
        """Conflicts if a run of this id exists, which may be this one, already taken up."""
        await self.runtime.commit(self.scope, *run.put("arguments"), Wake(run.line, run.workflow))
        run.rev += 1

    async def begin(self, run: RunRow, program: Program[Any]) -> asyncio.Task[RunRow]:
        body = program.fingerprint()
        note_version(run, body, version_of(program, body))
        lease = await self.acquire(None, run, lambda: run.put("arguments"))
        return launch(self.runtime, lease, run, program, known=Known(ReplayIndex(run), Gates()))

    async def create(
        self, run: RunRow, keyed: bool, attempt: Callable[[], Awaitable[T]]
    ) -> T | RunRow:
        """What `attempt` gives, or else the newest run of the line, if that exists already."""
        if keyed and (known := await self.existing(run)):
            return known
        try:
            return await attempt()
        except Conflict:
            return await self.create(run, True, attempt)

    async def lease(self, line: str) -> Lease | None:
        return await lease_of(self.store, self.scope, line)

    async def head(self, line: str) -> RunRow | None:
        run = await newest_run(self.store, self.scope, line)
        return await run.fill(self.store, self.scope) if run else None

    async def acquire(
        self, seen: Lease | None, run: RunRow, writes: Callable[[], list[Write]] | None = None
    ) -> Lease:
        """Take the line's lease as last `seen`. With `writes`, `run` starts in that batch."""
        seen = seen or Lease(self.scope, run.line, run.workflow)
        seen = replace(seen, topic=run.workflow, run=run.id)
        if writes is None:
            return await self.grant(seen, self.runtime.holder)
        run.status, run.epoch, run.waiting, run.wakes_at = "running", seen.epoch + 1, "", None
        lease = await self.grant(seen, self.runtime.holder, *writes())
        run.rev += 1
        return lease

    async def grant(self, seen: Lease, to: str, *writes: Write) -> Lease:
        """Raise the epoch of a lease whose holder, if it has one, is known to have stopped."""
        holder = new_holder(to)
        # An expired lease is not stolen, so that a renewal which comes first still counts.
        steal = bool(seen.holder) and (seen.due_in or 0) > 0
        ttl = self.runtime.timing.lease
        take = Acquire(seen.line, seen.topic, seen.epoch, holder, seen.run, ttl, steal)
        await self.runtime.commit(self.scope, take, *writes)
        return replace(seen, epoch=seen.epoch + 1, holder=holder)

    async def _source(self, line: str) -> tuple[RunRow, LineSnapshot]:
        snapshot = await snapshot_of(self.store, self.scope, line)
        if snapshot.run:
            return await snapshot.run.fill(self.store, self.scope), snapshot
        raise OncewardError(
            "run.not_found",
            f"Scope '{clamp(self.scope)}' has no run of line {clamp(line)}. "
            "Check the scope, and whether it was deleted.",
        )

    async def resume(self, line: str, revision: Revision) -> asyncio.Task[RunRow]:
        """Supersede the line's newest run, and execute its successor."""
        first_seen = None

        @retry_conflicts
        async def attempt() -> asyncio.Task[RunRow]:
            nonlocal first_seen
            source, snapshot = await self._source(line)
            if revision.only not in (None, source.id):
                raise OncewardError(
                    "run.replaced", f"Run {revision.only} was resumed, as {source.id}."
                )
            seen = snapshot.lease
            if (seen and not is_available(seen)) or first_seen not in (None, source.id):
                raise _claimed(source)
            first_seen = source.id
            stopped = is_unwinding(source, snapshot, revision)
            if stopped and not revision.keep:
                if task := await self.recover(line, revision.program):
                    return task
                raise _claimed(source)
            program = revision.program or self.runtime.programs.require(source)
            stored = len(snapshot.entries)
            run = await self._successor(source, snapshot, program, revision)
            if source.status == "running":  # Its process died before storing what it had spent.
                index = await ReplayIndex.of(list(snapshot.entries), source)
                source.usage, source.saved = index.paid.get(source.id, Usage()), index.saved
            # The journal is read first, so that one which cannot be understood changes nothing.
            writes: list[Write] = []
            if revision.keep:
                keeping = await self._dry_run(Keeping, run, program, snapshot.copy(), revision)
                await keeping.preview(source.id)
                snapshot.entries.extend(keeping.entries())
                if stopped:
                    writes += await self._stop_again(source, run, keeping)
            if opening := snapshot.entries[stored:]:
                writes.append(Append(line, opening))
            known = with_labels_checked(await snapshot.known_to(run), revision)
            writes += supersede(source, run, known.gates)
            if revision.budget:
                writes += await restated(self.store, self.scope, line, revision.budget)
            lease = await self.acquire(seen, run, lambda: [*writes, *run.put("arguments")])
            known.cancelling = stopped
            # Until this grant, a holder whose lease had expired could still append.
            settled = None if seen and seen.holder else known
            return launch(self.runtime, lease, run, program, known=settled)

        return await attempt()

    async def _stop_again(self, source: RunRow, run: RunRow, keeping: Keeping) -> list[Write]:
        """Pass a cancel on to `run`, if its code comes to where `source` stood."""
        if not all(record.taken for record in keeping.last_used()):
            raise refusal_while_cancelling(source)
        reason = await cancel_reason(self.store, self.scope, source.id)
        # With no request, it timed out, and `run` has the same deadline.
        return await cancel_request(self.store, self.scope, run, reason) if reason else []

    async def preview(self, line: str, revision: Revision) -> Preview:
        return await self.preview_from(*await self._source(line), revision)

    async def preview_from(
        self, source: RunRow, snapshot: LineSnapshot, revision: Revision
    ) -> Preview:
        if is_unwinding(source, snapshot, revision) and not revision.keep:
            raise refusal_while_cancelling(source)
        program = revision.program or self.runtime.programs.require(source)
        run = await self._successor(source, snapshot, program, revision)
        kind = Keeping if revision.keep else DryRun
        dry_run = await self._dry_run(kind, run, program, snapshot, revision)
        plan = await dry_run.preview(source.id)
        # What comes after the place where a run stopped has never been recorded.
        return (
            replace(plan, open_ended=True) if plan.live and source.status != "completed" else plan
        )

    async def _successor(
        self, source: RunRow, line: LineSnapshot, program: Program[Any], asked: Revision
    ) -> RunRow:
        """If an edit may avoid a failure that was cleaned up after, the run is a retry.

        What that cleanup undid is then not reused, although `source` has not ended. Cleanups that
        format 1 did not mark are added to the entries of `line`.
        """
        run = successor(self.runtime, source, program, asked)
        if began_in_format_1(line.entries):
            finder = await self._dry_run(Format1Cleanups, source, program, line.copy(), Revision())
            line.entries.extend(await finder.entries())
        if run.retry_from < run.created_at and any(x.kind == "cleanup" for x in line.entries):
            check = await self._dry_run(CleanupCheck, run, program, line.copy(), asked)
            if await check.misses_a_cleanup():
                run.retry_from = run.created_at
        return run

    async def _dry_run(
        self, kind: type[D], run: RunRow, program: Program[Any], line: LineSnapshot, asked: Revision
    ) -> D:
        known = with_labels_checked(await line.known_to(run), asked)
        workload = self.runtime.workload(program, run, ChildRuns())
        return kind(run, known.index, known.gates, self.runtime.clock, workload)

    @retry_conflicts
    async def recover(
        self, line: str, program: Program[Any] | None = None
    ) -> asyncio.Task[RunRow] | None:
        """Go on with the line's unfinished run here, unless someone else has it."""
        seen, run = await self.lease(line), await self.head(line)
        if not run or run.status not in OPEN or (seen and not is_available(seen)):
            return None
        program = self._program_for(run, program)
        if run.status in (
            "running",
            "diverged",
        ):  # The runtime counts a death, or clears the error.
            return await self.take(await self.acquire(seen, run), program)
        return launch(self.runtime, await self.acquire(seen, run, run.put), run, program)

    def _program_for(self, run: RunRow, given: Program[Any] | None) -> Program[Any]:
        if given is None:
            return self.runtime.programs.require(run)
        given.identify(run)
        return given

    async def proceed(
        self, line: str, decisions: Mapping[str, Decision], program: Program[Any] | None
    ) -> asyncio.Task[RunRow] | None:
        """Decide gates and `recover`: in one commit, if they are those of a parked run."""
        seen, run, gates, snapshot = await self._parked(line)
        free = seen is not None and not seen.holder
        if free and run.status == "parked" and decisions.keys() <= gates.known.keys():
            program = self._program_for(run, program)
            puts = [gates.decision(*item) for item in decisions.items()]
            for put in puts:
                await check_values(self.runtime, self.scope, gate_of(put.row), program)
            known = await snapshot.known_to(run) if snapshot else None
            uncancelled = Remove(CANCEL, run.id, 0)  # It conflicts with a request to stop.
            with contextlib.suppress(Conflict):
                lease = await self.acquire(seen, run, lambda: [*puts, uncancelled, *run.put()])
                gates.fetched += map(stored_by, puts)
                return launch(self.runtime, lease, run, program, known=known)
        check = partial(check_values, self.runtime, self.scope, program=program)
        await decide(self.store, self.scope, decisions, check)
        return await self.recover(line, program)

    async def _parked(self, line: str) -> tuple[Lease | None, RunRow, Gates, LineSnapshot | None]:
        """The line's lease, run and gates. Its journal is not read if the run is warm."""
        if self.runtime.warm.has(self.scope, line):
            seen, run = await self.lease(line), await self.head(line)
            if run and (warm := self.runtime.warm.find(seen, run)):
                return seen, run, warm.gates, None
        run, snapshot = await self._source(line)
        return snapshot.lease, run, snapshot.gates, snapshot

    async def take(
        self, lease: Lease, program: Program[Any] | None = None
    ) -> asyncio.Task[RunRow] | None:
        """Execute the line whose lease was just granted, or free it if this process cannot."""
        runtime, run = self.runtime, await self.head(lease.line)
        if run is None:  # An import was cut short.
            await runtime.commit(self.scope, Drop(lease.line), Forget(), fence=lease)
        elif run.status not in OPEN:
            await runtime.commit(self.scope, Release(), fence=lease)
        else:
            try:
                program = self._program_for(run, program)
            except OncewardError as error:
                await self._leave_to_others(lease, run, error)
            else:
                return launch(runtime, lease, run, program, claimed=True)
        return None

    async def _leave_to_others(self, lease: Lease, run: RunRow, why: OncewardError) -> None:
        """Queue a run whose definition this worker lacks, though it has one of the same name.

        Under its exact topic the run is due at once, and only a worker that has it will claim it.
        """
        pause, topic = self.runtime.timing.lease, topic_of(run)
        if topic != lease.topic and run.definition and run.definition.file is not None:
            held = replace(lease, topic=topic, due_in=pause)
            lease, pause = await self.grant(held, self.runtime.holder), 0.0
        await self.runtime.put_off(lease, run, pause, why_not_taken(why))


def _claimed(holder: RunRow) -> OncewardError:
    return OncewardError(
        "workflow.resume_claimed",
        f"Run {clamp(holder.id)} holds this line. Wait for it to end or park, or cancel it.",
    )
