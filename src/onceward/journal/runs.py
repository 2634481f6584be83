"""A run's row in the store, and the request that cancels a run."""

from __future__ import annotations

import re
from typing import Any

import msgspec
from msgspec import Struct

from onceward.errors import OncewardError, clamp
from onceward.journal.entries import MAX_VALUE_BYTES, read, split
from onceward.journal.rows import RowData, pack, unpack
from onceward.jsontext import dumps
from onceward.records import Budget, Failure, Status, Usage
from onceward.stores.protocol import Append, Put, Query, Row, Store, Wake, Write, oversize
from onceward.values.codecs import plain_arguments
from onceward.values.keys import digest, identifier

RUN = "run"
CANCEL = "cancel"
INLINE_BYTES = 32 * 1024
MIN_PREFIX = 4


class Reference(Struct, frozen=True, omit_defaults=True):
    """Names the workflow, agent or tool that a run started with."""

    name: str
    file: str | None = None
    """None if it is not known, as in some rows of format 1."""
    key: str = ""
    portable: bool = True
    """Whether another process may look it up by its name, key and file."""
    id: str = ""
    """Identifies the very object, in the process that made it."""
    process: str = ""


class AgentTask(Struct, frozen=True):
    """What a run needs to know if it is one task of a named agent."""

    agent: str
    first: int
    """The number of the first message that it may answer."""
    starter: str
    """The line whose message began it."""
    depth: int
    hops: int
    root_session: str
    model: str
    """The model that its spawner chose, if any."""


class StoredScript(Struct, frozen=True):
    source: str
    allow: dict[str, Any]


class Fork(Struct, frozen=True):
    source: str
    """The run that it copied."""
    first_line: str
    """The line that it descends from, through any number of forks."""
    at: float
    """Records of runs that were created before this time are the source's."""


class Refusal(Struct, frozen=True):
    """Code that could not follow a run, since that last went on."""

    by: list[str]
    """Versions, and the marks of single workers."""
    error: Failure
    announced: bool = False
    """Whether the run has been reported as diverged."""


class RunRow(RowData, kw_only=True):
    """Written only under its line's lease, apart from its creation."""

    id: str
    line: str
    workflow: str
    status: Status
    created_at: float
    """Rises along a line, so it also orders the line's runs."""
    arguments: Any = None
    output: Any = None
    spilled: list[str] = []
    """Which of "arguments" and "output" are in streams of their own, for their size."""
    error: Failure | None = None
    usage: Usage = Usage()
    saved: Usage = Usage()
    resumed_from: str | None = None
    resumed_as: str | None = None
    owner: str = ""
    started_by: str = ""
    """Who asked for it, if it is a resume that someone asked for."""
    tags: dict[str, str] = {}
    ended_at: float | None = None
    wakes_at: float | None = None
    waiting: str = ""
    unwinding: bool = False
    """Whether it was stopped, and its cleanup waits: for a person, a timer or matching code."""
    parked_by: str = ""
    """The execution that last parked it, if that one has stayed in memory."""
    awaits: list[str] = []
    """The other lines that it last parked waiting for."""
    signals: list[str] = []
    """The names of the signals that it last parked waiting for."""
    file: str = ""
    cwd: str = ""
    model: str = ""
    batch: bool = False
    """Whether its agents' requests go in batches, unless an agent says otherwise."""
    has_batches: bool = False
    """Whether the line may have batches, which its ending must then look for."""
    budget: Budget | None = None
    budget_from: float = 0.0
    """Budgets leave out what runs created before this time spent. A schedule's tick sets it."""
    timeout: float | None = None
    deadline: float | None = None
    retry_from: float = 0.0
    """Failures recorded by runs created before this time are retried."""
    recheck_from: float = 0.0
    redo_from: dict[str, float] = {}
    revised_at: float = 0.0
    """When a resume last asked for something new, which ends decisions for a whole tool."""
    stalls: int = 0
    """How many owners in a row died during the same calls."""
    deaths: int = 0
    """How many owners in a row died, each before the run had gone on for a lease."""
    definition: Reference | None = None
    version: str = ""
    """Of the code that last executed it."""
    has_no_handlers: bool = False
    """Whether that code has no `try` and no `async with`, and so nothing to do after a cancel."""
    refusal: Refusal | None = None
    fork: Fork | None = None
    tools: list[Reference] = []
    """For a task whose agent was made for that one call: its tools, to make the agent again."""
    script: StoredScript | None = None
    agent_task: AgentTask | None = None
    payers: list[str] = []
    """The budgets of other lines that it draws on."""
    wakes: list[str] = []
    """The lines to wake when it ends."""
    ancestors: list[str] = []
    """The lines whose agents started it, directly or through other runs."""
    resumed_by: str = ""
    """The key of the tool call that resumed it, so that a retry of that call finds this run."""
    restarts: int = 0
    first_work: str = ""
    """Once it has restarted: its `work` as it was started."""
    nonce: str = ""
    """Tells apart two processes that store the same run under one idempotency key."""
    epoch: int = 0
    """The grant under which it was written, so that no two owners write the same bytes."""

    @property
    def first_line(self) -> str:
        """Tasks' ids are made from it, so that they are the same in a fork as in its source."""
        return self.fork.first_line if self.fork else self.line

    @property
    def has_users_body(self) -> bool:
        """An agent's task has no `finally` blocks, and a script's do not run after a cancel."""
        return not (self.script or ":" in self.workflow)

    @property
    def tick_at(self) -> float:
        """When a schedule with `refresh` last made a tick of this line, or 0 if none has."""
        return 0.0 if self.fork else self.budget_from

    def is_overdue(self, now: float) -> bool:
        return self.deadline is not None and self.deadline <= now

    def work(self) -> str:
        """A hash of what it was started to do, which its idempotency key stands for."""
        key = self.definition and self.definition.key
        arguments = plain_arguments(self.arguments)
        return self.first_work or digest(self.workflow, arguments, self.tags, key)

    def put(self, *large: str) -> list[Write]:
        """The writes that store it. `large` names the fields that are new and may need a stream."""
        writes: list[Write] = []
        for field in large:
            data = dumps(getattr(self, field))
            if len(data) > MAX_VALUE_BYTES:
                raise oversize(f"The workflow's {field}", len(data), MAX_VALUE_BYTES)
            if len(data) > INLINE_BYTES:
                self.spilled = sorted({*self.spilled, field})
                writes.append(Append(f"{self.id}.{field}", split(1, self.id, "value", data)))
        stored = msgspec.structs.replace(self, **dict.fromkeys(self.spilled))
        row = Row(
            RUN,
            self.id,
            pack(stored),
            self.rev,
            parent=self.line,
            state=self.status,
            topic=self.workflow,
            at=self.created_at,
        )
        return [*writes, Put(row)]

    async def fill(self, store: Store, scope: str) -> RunRow:
        """Read the fields that are stored apart."""
        for field in self.spilled:
            for _, _, value in read(await store.load(scope, f"{self.id}.{field}")):
                setattr(self, field, value)
        return self


def run_of(row: Row) -> RunRow:
    return unpack(row, RunRow)


def keyed_id(scope: str, idempotency_key: object) -> str:
    """The id of the run that this key starts."""
    return identifier(scope, str(idempotency_key))


def is_id(text: str) -> bool:
    return isinstance(text, str) and re.fullmatch(r"[0-9a-f]{20}", text) is not None


async def find_row(store: Store, scope: str, kind: str, id: str) -> Row:
    """The run or gate with this id, or with the one id that starts so."""
    rows: list[Row] = []
    if is_id(id):
        rows = [row] if (row := await store.get(scope, kind, id)) else []
    elif re.fullmatch(rf"[0-9a-f]{{{MIN_PREFIX},19}}", id.lower()):
        rows = await store.find(scope, Query(kind, prefix=id.lower(), limit=2))
    if len(rows) > 1:
        raise OncewardError(
            f"{kind}.ambiguous", f"More than one {kind} starts with '{id}'. Give more of the id."
        )
    if not rows:
        raise OncewardError(
            f"{kind}.not_found",
            f"There is no {kind} '{clamp(id)}' in scope '{clamp(scope)}'. "
            f"Check the store and the scope, or list them with: onceward {kind}s",
        )
    return rows[0]


async def newest_run(store: Store, scope: str, line: str) -> RunRow | None:
    rows = await store.find(scope, Query(RUN, parent=line, newest_first=True, limit=1))
    return run_of(rows[0]) if rows else None


async def cancel_reason(store: Store, scope: str, run_id: str) -> Failure | None:
    row = await store.get(scope, CANCEL, run_id)
    return unpack(row, Failure) if row else None


async def cancel_request(store: Store, scope: str, run: RunRow, reason: Failure) -> list[Write]:
    """The writes that ask a run to stop. If it has been asked already, they only wake it."""
    if await store.get(scope, CANCEL, run.id):
        return [Wake(run.line)]
    return [Put(Row(CANCEL, run.id, pack(reason), parent=run.line)), Wake(run.line)]
