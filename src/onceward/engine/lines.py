"""Starting, resuming, recovering and cancelling: each is one compare-and-set on a line."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from onceward.engine.host import Host, version_of
from onceward.errors import OncewardError, clamp, suggest
from onceward.journal.gates import Gates, put_gate
from onceward.journal.keys import identifier, new_id
from onceward.journal.leases import is_available
from onceward.journal.preview import DryRun
from onceward.journal.runs import CANCEL, RunRow, newest_run
from onceward.jsontext import dumps
from onceward.records import ENDED, UNFINISHED, Budget, Failure, Preview, Usage
from onceward.stores.protocol import (
    Acquire,
    Conflict,
    Lease,
    Put,
    Release,
    Remove,
    Row,
    Wake,
    Write,
)
from onceward.workflows.programs import Invocation, Program, program_of, require_program


class Revision(Struct, frozen=True):
    """What a resume changes."""

    arguments: dict[str, Any] | None = None
    recheck: bool = False
    redo: Sequence[str] = ()
    budget: Budget | None = None
    program: Program[Any] | None = None


class Lines:
    def __init__(self, host: Host, scope: str) -> None:
        self.host, self.scope, self.store = host, scope, host.store

    def new_run(
        self,
        invocation: Invocation[Any],
        owner: str,
        budget: Budget | None,
        timeout: float | None,
        idempotency_key: str | None,
    ) -> RunRow:
        if timeout is not None and not 0 < timeout < math.inf:
            raise OncewardError("run.invalid", f"A timeout must be over 0 seconds, not {timeout}.")
        id = new_id() if idempotency_key is None else identifier(self.scope, str(idempotency_key))
        now = self.host.clock.now()
        return RunRow(
            id=id,
            line=id,
            workflow=invocation.program.name,
            status="queued",
            created_at=now,
            arguments=invocation.arguments,
            owner=owner,
            file=invocation.program.file,
            cwd=os.getcwd(),
            model=self.host.model_word(),
            budget=budget,
            timeout=timeout,
            deadline=None if timeout is None else now + timeout,
            extra={"nonce": new_id()} if idempotency_key is not None else {},
        )

    async def existing(self, run: RunRow) -> RunRow | None:
        """The newest run of the line that an idempotency key already started."""
        head = await self.head(run.line)
        if head and head.resumed_from is None:
            same = head.workflow == run.workflow and head.arguments == run.arguments
            if not same:
                raise OncewardError(
                    "run.key_reused",
                    f"That idempotency key started run {head.id} with another workflow or other "
                    "arguments. Use a new key for new work.",
                )
        return head

    async def enqueue(self, run: RunRow) -> None:
        await self.host.commit(self.scope, *run.put("arguments"), Wake(run.line, run.workflow))
        run.rev += 1

    async def begin(self, run: RunRow, program: Program[Any]) -> asyncio.Task[RunRow]:
        lease = await self.acquire(None, run, lambda: run.put("arguments"))
        return self.host.launch(lease, run, program, fresh=True)

    async def lease(self, line: str) -> Lease | None:
        return next(iter(await self.store.leases([(self.scope, line)])), None)

    async def head(self, line: str) -> RunRow | None:
        run = await newest_run(self.store, self.scope, line)
        return await run.fill(self.store, self.scope) if run else None

    async def acquire(
        self, seen: Lease | None, run: RunRow, writes: Callable[[], list[Write]] | None = None
    ) -> Lease:
        """Take the line's lease as last `seen`. With `writes`, `run` starts in that batch."""
        host = self.host
        seen = seen or Lease(self.scope, run.line, run.workflow)
        # An expired lease is not stolen, so that a renewal which comes first still counts.
        dead = bool(seen.holder) and (seen.due_in or 0) > 0
        attempts = seen.attempts + 1 if seen.holder else 0
        take = Acquire(
            run.line,
            run.workflow,
            seen.epoch,
            host.holder,
            run.id,
            host.timing.lease,
            dead,
            attempts,
        )
        granted = replace(
            seen, epoch=seen.epoch + 1, holder=host.holder, run=run.id, attempts=attempts
        )
        if writes is None:
            await host.commit(self.scope, take)
            return granted
        run.status, run.epoch = "running", granted.epoch
        await host.commit(self.scope, take, *writes())
        run.rev += 1
        return granted

    async def resume(self, line: str, revision: Revision) -> asyncio.Task[RunRow]:
        """Supersede the line's newest run, and execute its successor."""
        first_seen = None
        while True:
            seen, source = await self.lease(line), await self.head(line)
            assert source
            if seen and not is_available(seen):
                raise _claimed(source)
            if first_seen not in (None, source.id):
                raise _claimed(source)
            first_seen = source.id
            program = revision.program or require_program(source)
            run = await self._successor(source, program, revision)
            writes = await self._supersede(source, run)
            with contextlib.suppress(Conflict):
                lease = await self.acquire(seen, run, lambda: [*writes, *run.put("arguments")])  # noqa: B023
                return self.host.launch(lease, run, program)

    async def _successor(self, source: RunRow, program: Program[Any], asked: Revision) -> RunRow:
        host = self.host
        now = max(host.clock.now(), math.nextafter(source.created_at, math.inf))
        ended = source.status in ENDED
        arguments = source.arguments
        if asked.arguments is not None:
            arguments = program.revise_arguments(arguments, asked.arguments)
        revised = ended or asked.recheck or asked.redo
        run = replace(
            source,
            id=new_id(),
            workflow=program.name,
            file=program.file or source.file,
            created_at=now,
            resumed_from=source.id,
            arguments=arguments,
            model=host.model_word() if host.model or not source.model else source.model,
            budget=asked.budget or source.budget,
            deadline=now + source.timeout if ended and source.timeout else source.deadline,
            retry_from=now if ended else source.retry_from,
            recheck_from=now if asked.recheck else source.recheck_from,
            redo_from=source.redo_from | dict.fromkeys(asked.redo, now),
            revised_at=now if revised else source.revised_at,
            **_BLANK,
        )
        if asked.redo:
            records = (await host.read_ledger(self.scope, run)).records.values()
            labels = {name for record in records for name in (record.label, record.name) if name}
            for label in set(asked.redo) - labels:
                raise OncewardError(
                    "run.unknown_label",
                    f"No agent, step or tool of this line is called {label!r}."
                    + suggest(label, labels),
                )
        return run

    async def _supersede(self, source: RunRow, run: RunRow) -> list[Write]:
        gates = await self.host.open_gates(self.scope, source.line)
        writes: list[Write] = [
            put_gate(replace(gate, run_id=run.id), gates.revision(gate.id)) for gate in gates.open()
        ]
        if source.status == "running":
            # Its owner died before it could store what it had spent.
            ledger = await self.host.read_ledger(self.scope, source)
            source.usage, source.saved = ledger.paid.get(source.id, Usage()), ledger.saved
        if source.status in UNFINISHED:
            source.status, source.ended_at = "superseded", run.created_at
            source.waiting, source.wakes_at = "", None
            writes.append(Remove(CANCEL, source.id))
        # Written even when unchanged, so that a run which moved on meanwhile is a conflict.
        return [*writes, *source.put()]

    async def preview(self, line: str, revision: Revision) -> Preview:
        host, source, gates = self.host, await self.head(line), Gates()
        assert source
        program = revision.program or require_program(source)
        run = await self._successor(source, program, revision)
        await gates.load(self.store, self.scope, line)
        ledger = await host.read_ledger(self.scope, run)
        dry = DryRun(run, ledger, gates, host.clock, version_of(program, run))
        host.equip(dry)
        return await dry.preview(source.id, lambda: program.execute(run.arguments))

    async def recover(self, line: str) -> asyncio.Task[RunRow] | None:
        """Go on with the line's unfinished run here, unless someone else has it."""
        while True:
            seen, run = await self.lease(line), await self.head(line)
            if not run or run.status not in UNFINISHED or (seen and not is_available(seen)):
                return None
            program = require_program(run)
            run.waiting, run.wakes_at = "", None
            with contextlib.suppress(Conflict):
                if run.status == "running":  # its owner died, and the host counts that
                    return await self.take(await self.acquire(seen, run))
                return self.host.launch(await self.acquire(seen, run, run.put), run, program)

    async def take(self, lease: Lease) -> asyncio.Task[RunRow] | None:
        """Execute the line whose lease was just granted, or free it if nothing is left to do."""
        run = await self.head(lease.line)
        if run is None or run.status not in UNFINISHED:
            await self.host.commit(self.scope, Release(), fence=lease)
            return None
        if program := program_of(run):
            return self.host.launch(lease, run, program)
        await self.host.commit(self.scope, Release(self.host.timing.lease), fence=lease)
        return None

    async def cancel(self, line: str, by: str) -> None:
        """Ask the line's newest run to stop. With no owner to see that, stop it here."""
        failure = Failure("run.cancelled", f"Cancelled by {clamp(by)}.")
        while True:
            seen, run = await self.lease(line), await self.head(line)
            if run is None or (run.status not in UNFINISHED and run.status != "diverged"):
                return
            free = seen is None or is_available(seen)
            with contextlib.suppress(Conflict):
                if free and (run.status == "diverged" or not run.epoch or not program_of(run)):
                    # The write of the row shows that it is still as it was read.
                    lease = await self.acquire(seen, replace(run), replace(run).put)
                    run.rev += 1
                    return await self.host.end(lease, run, "cancelled", failure)
                if not await self.store.get(self.scope, CANCEL, run.id):
                    request = Put(Row(CANCEL, run.id, dumps(failure), parent=line))
                    await self.host.commit(self.scope, request, Wake(line))
                if free and (task := await self.recover(line)):
                    await asyncio.wait([task])
                return


_BLANK: dict[str, Any] = {
    "output": None,
    "spilled": [],
    "error": None,
    "usage": Usage(),
    "saved": Usage(),
    "ended_at": None,
    "wakes_at": None,
    "waiting": "",
    "progress": 0,
    "stalls": 0,
    "rev": 0,
}


def _claimed(holder: RunRow) -> OncewardError:
    return OncewardError(
        "workflow.resume_claimed",
        f"Run {clamp(holder.id)} holds this line. Wait for it to end or park, or cancel it.",
    )
