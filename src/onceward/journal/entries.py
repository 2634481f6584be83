"""The journal's format: the kinds of entry, and the splitting of large ones.

`SHAPES` gives the data of each kind, and the structs say what they mean. These have no struct:

    cancelled   The body was cancelled here.
    overwriting The run is about to begin its first effect beside earlier runs' records.
    batch       Requests have gone to a provider's batch API.
    queued      A task has taken a place in a session's queue.
    value       Data in a stream other than a journal, such as large arguments or a session's turns.
    chunk       A part of an entry over 3 MiB. A `chunked` entry follows the last part.
    gap         Entries were lost, or an export was taken mid-run, so live `once` calls must ask.
"""

from __future__ import annotations

import base64
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct

from onceward.errors import OncewardError, clamp
from onceward.journal.rows import FORMAT
from onceward.jsontext import dumps, loads
from onceward.records import Usage
from onceward.stores.protocol import GAP, Entry
from onceward.values.keys import identifier
from onceward.values.stored_errors import StoredError
from onceward.values.variables import Changed

CHUNK_BYTES = 3 * 1024 * 1024
MAX_VALUE_BYTES = 64 * 1024 * 1024


class Begin(Struct, frozen=True, gc=False):
    """A run's first entry."""

    format: int
    created_at: float
    version: str
    """A hash of the workflow's code and arguments."""


class Record(Struct, omit_defaults=True, gc=False):
    """How a call came out."""

    key: str
    name: str
    at: float
    kind: str = "step"
    effect: str = "once"
    history: int = 0
    """Every result that came before it, as a sum of tokens."""
    basis: int | None = None
    """The part of `history` that a step may depend on. Format 1 did not store it."""
    token: int = 0
    """What receiving it adds to a branch's history."""
    drift: int = 0
    """What it adds to `history` alone, if it has an undone effect's token but another result."""
    code: str = ""
    """For a step, the id of its `StepFunction`."""
    inputs: str = ""
    """A hash of what its key leaves out of its arguments, such as secrets and the order of keys."""
    arguments: Any = None
    value: Any = None
    error: StoredError | None = None
    handled: bool = False
    """The error is a result and not a failure: a denial, or one handed to the model."""
    lost: bool = False
    """The value was too large to keep."""
    edited: dict[str, Any] | None = None
    intent: int = 0
    replaces: int = 0
    """The execution that its `repeat` gate was about."""
    gate: str = ""
    usage: Usage | None = None
    seconds: float = 0.0
    task: str = ""
    label: str = ""
    phase: str = ""
    item: str = ""
    forks: tuple[int, ...] = ()
    """For each fork around it, the outermost first: how many that branch had made before it."""
    why: str = ""
    worktree: tuple[str, str] | None = None
    """For a call in a git worktree: the version that it found, and the one that it left."""
    changed: tuple[Changed, ...] = ()
    """The variables that the call changed in memory."""


WORKTREE = "worktree"
"""The name of the call that makes a git worktree. Its value starts with the worktree's id."""


def worktree_id(line: str, key: str, arguments: dict[str, str]) -> str:
    branch, _, occurrence = key.split(":")
    return identifier(line, branch, arguments["repository"], arguments["ref"], int(occurrence))


class IndexedRecord(Record, gc=False):
    """A record that has been read, with what the rest of the journal says about it."""

    seq: int = 0
    run: Begin = Begin(FORMAT, 0.0, "")
    rank: tuple[int, int, int] = (0, 0, 0)
    """Its place in the order of release."""
    reused_at: float = 0.0
    """When the last run that reused it was created."""
    void: bool = False
    taken: bool = False
    """Whether the run that is reading the journal has used it."""
    failed: bool = False

    @property
    def used_at(self) -> float:
        """When the last run that recorded or reused it was created."""
        return self.reused_at or self.run.created_at

    def as_execution(self, run_id: str) -> IndexedIntent | None:
        """A spawn or a message sets an agent working, so repeating it may repeat an effect."""
        if self.kind != "agent" or self.name not in ("spawn", "send") or self.error:
            return None
        target = self.arguments["agent"] if self.name == "spawn" else self.value["agent"]
        name, spec = f"{self.name} {target}", self.key.split(":")[1]
        intent = IndexedIntent(self.key, name, spec, self.arguments, "", self.at, self.history)
        intent.seq, intent.run_id, intent.run, intent.record = self.seq, run_id, self.run, self
        intent.replaces, intent.delegated = self.replaces, True
        return intent


class Intent(Struct, omit_defaults=True):
    """A `once` effect is about to start. Each intent counts as one execution."""

    key: str
    name: str
    spec: str
    arguments: Any
    idempotency_key: str
    at: float
    history: int = 0
    edited: dict[str, Any] | None = None
    repeats: int = 0
    """The execution that this one knowingly repeats, and from now on stands for."""
    edits: dict[str, Any] | None = None
    """What a person changed, in the stored form that gives the same values again."""
    replaces: int = 0
    """Its counterpart, if that asked for something else."""
    basis: int | None = None
    code: str = ""
    inputs: str = ""
    once_key: str = ""
    """A hash of its `once_per` key."""
    after_failure: bool = False
    """Whether it followed a failure or an exception, and earlier effects that it might undo."""


class IndexedIntent(Intent):
    """An intent that has been read, with the record of its result if the journal has one."""

    seq: int = 0
    run_id: str = ""
    run: Begin = Begin(FORMAT, 0.0, "")
    record: IndexedRecord | None = None
    last_taken: IndexedRecord | None = None
    """That record, or a later one in which a person chose to reuse its result."""
    delegated: bool = False
    """Whether it stands for the record of a spawn or a message."""


class StepFunction(Struct, frozen=True, omit_defaults=True):
    """The function of a step, as a run saw it. Apart from names, it holds only hashes."""

    id: str
    origin: str
    """Its module and qualified name, and those of the functions that it holds."""
    code: str
    constants: dict[str, str] = {}
    data: str = ""
    """The plain data that it holds through a closure, `self` or a partial."""
    held: dict[str, str] = {}
    """The parts of `data` by name, which only serve to say what differs."""
    variable: str = ""
    """If it holds an opaque object: the global through which the workflow reached it."""
    arguments: str = ""
    """The workflow's arguments, if it holds an opaque object or a variable."""
    holders: str = ""
    """If it holds variables and nothing opaque: the very objects that they live in."""
    version: str = ""
    """The workflow's code and arguments, if it shares a variable with the body."""
    body_constants: dict[str, str] = {}
    """With `version`: the constants that the body names, which only serve to say what differs."""
    keeps_history: bool = False
    """Whether it depends on every result before it, and not only on effects and reads."""
    context: str = ""
    """What a library's context parameter gave it, such as the `deps` of a `RunContext`."""
    context_source: str = ""
    """The code and arguments of the `@durable` function that made that context."""


class Cleanup(Struct):
    """An effect ran because of a failure, so it may have undone the effects `before` it."""

    key: str
    name: str
    arguments: Any
    before: int = 0
    """A position in the journal. With 0 it is this entry's own."""
    earlier_forks: list[int] = []
    """Records that preceded it in branches which are neither around nor inside its own."""


class Upgrade(Struct, array_like=True):
    """What format 1 did not store with the record at `seq`, found when it was first reused."""

    seq: int
    basis: int
    code: str
    inputs: str


class Reused(Struct):
    """Earlier runs' records, in the order released, following this run's record at `after`."""

    after: int
    records: list[int]


class Kept(Struct):
    """Records and tasks that stand for edited calls, after a resume with `keep`."""

    keys: dict[int, str] = {}
    """By a record's position, the key that it has from now on."""
    tasks: dict[str, str] = {}
    """By the id that an edited task would get, the id that it keeps."""


class Marked(Struct):
    """Records that an effect overtook ("void"), or timers that failed a branch ("expired").

    Those that a run passed by ("left") are void for later runs, unless it came to them after all.
    """

    records: list[int]


class Timer(Struct):
    """With no key, it gives the state of all the timers that its run has parked with."""

    key: str
    history: int
    started: float
    delay: float
    state: Literal["set", "parked", "stopped"]


class Sent(Struct, omit_defaults=True):
    """An attempt at a model request starts, and `usage` is the most that it can cost.

    If the attempt gives no reply, a second entry says how it `ended`. That entry counts no
    request if the attempt was free.
    """

    key: str
    name: str
    at: float
    usage: Usage
    task: str = ""
    label: str = ""
    phase: str = ""
    ended: Literal["", "paid", "lost"] = ""
    """It is "paid" if the provider reported this usage, and "lost" if its cost is unknown."""


class Note(Struct, omit_defaults=True):
    """A phase, a log line, or the error that ended a branch or a task."""

    type: Literal["phase", "log", "failed"]
    text: str
    at: float
    phase: str = ""
    branch: str = ""
    item: str = ""
    cut_short: Record | None = None
    """The call that the branch gave up waiting for, which has no record of its own."""

    @property
    def failure(self) -> tuple[str, str]:
        """What tells one failure from another, so that each is noted once."""
        return self.branch, self.cut_short.key if self.cut_short else self.text


class Restarted(Struct):
    """The first entry after a restart. It stands for the entries that were dropped."""

    root: str
    """The path of the body's branch. Keys, gates and ids from before the restart had another."""
    at: float
    paid: dict[str, Usage]
    """By run."""
    spent: Usage
    """What counts against the budget."""
    sessions: Any = None
    """In a fork: what it has added to sessions, which is stored nowhere else."""


class Chunked(Struct):
    """Stands for an entry of `kind` whose data is in the `chunks` entries before it."""

    kind: str
    chunks: int


SHAPES: dict[str, Any] = {
    "begin": Begin,
    "result": IndexedRecord,
    "intent": IndexedIntent,
    "reused": Reused,
    "kept": Kept,
    "void": Marked,
    "left": Marked,
    "expired": Marked,
    "function": StepFunction,
    "cleanup": Cleanup,
    "cancelled": Any,
    "overwriting": Any,
    "upgraded": list[Upgrade],
    "timer": Timer,
    "sent": Sent,
    "batch": str,
    "note": Note,
    "restarted": Restarted,
    "queued": str,
    "value": Any,
    GAP: Any,
}


def split(seq: int, part: str, kind: str, data: bytes) -> list[Entry]:
    """The entries, from position `seq`, that hold `data`. The last one's position names it."""
    if len(data) <= CHUNK_BYTES:
        return [Entry(seq, part, kind, data)]
    entries = [
        Entry(seq + index, part, "chunk", dumps(data[start : start + CHUNK_BYTES]))
        for index, start in enumerate(range(0, len(data), CHUNK_BYTES))
    ]
    return [
        *entries,
        Entry(seq + len(entries), part, "chunked", dumps(Chunked(kind, len(entries)))),
    ]


def read(entries: Iterable[Entry]) -> Iterator[tuple[Entry, str, Any]]:
    """Each whole entry with its kind and decoded data. One that is not understood is an error."""
    chunks: list[bytes] = []
    for entry in entries:
        kind, data = entry.kind, entry.data
        try:
            if kind == "chunk":
                chunks.append(base64.b64decode(loads(data, str)))
                continue
            if kind == "chunked":
                head = loads(data, Chunked)
                whole = len(chunks) >= head.chunks
                kind, data = (head.kind, b"".join(chunks[-head.chunks :])) if whole else (GAP, b"0")
                chunks = []
            item = loads(data, SHAPES[kind])
        except (KeyError, ValueError):
            raise _incompatible(f"entry {entry.seq}, of kind '{clamp(kind)}'") from None
        if kind == "begin" and item.format > FORMAT:
            raise _incompatible(f"format {item.format}")
        yield entry, kind, item


def _incompatible(what: str) -> OncewardError:
    return OncewardError(
        "workflow.journal_incompatible",
        f"This version of Onceward cannot read the journal ({what}). Upgrade Onceward.",
    )
