"""What a store is: streams of entries, rows with revisions, and leases.

A store knows nothing of workflows. Everything is bounded by a scope, and every name (scope,
stream, kind, key, line, topic) is compared exactly: case, accents and trailing spaces count.
Callers keep names to `MAX_NAME` characters of valid Unicode with no NUL.

* A **stream** is an append-only list. Its one writer numbers the entries. A line's journal is a
  stream, and each run of the line is one *part* of it.
* A **row** is a small record, replaced by compare-and-set on its revision.
* A **lease** says who may execute a line, and when the line next needs a worker.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, runtime_checkable

from msgspec import Struct

from onceward.errors import OncewardError

MAX_ENTRY_BYTES = 5 * 1024 * 1024
MAX_NAME = 128
GAP = "gap"
"""The kind of the entry that a store puts, with data `{}`, where it finds that one was lost."""


class Entry(Struct, frozen=True, gc=False):
    seq: int
    """Position in the stream, from 1. Appending a position that is taken changes nothing."""
    part: str
    kind: str
    data: bytes
    """One JSON value, on one line. It comes back as equal JSON."""


class Row(Struct, frozen=True, gc=False):
    kind: str
    key: str
    data: bytes
    """One JSON value, which comes back byte for byte."""
    rev: int = 0
    """The stored revision, from 1. In a write, the revision expected there: 0 for none."""
    parent: str = ""
    state: str = ""
    topic: str = ""
    at: float = 0.0
    """With `key`, the order of a listing."""


class Query(Struct, frozen=True):
    """Rows of one kind, ordered by `(at, key)`. `parent` and `state` are indexed."""

    kind: str
    parent: str | None = None
    state: str | None = None
    topic: str | None = None
    newest_first: bool = False
    past: tuple[float, str] | None = None
    """Only rows that come strictly after this `(at, key)` in the order asked for."""
    limit: int | None = None
    prefix: str | None = None
    """Only keys that start so, found through the key's index; they may come in any order."""


class Lease(Struct, frozen=True, gc=False):
    scope: str
    line: str
    topic: str
    """What a worker must have loaded to execute the line."""
    epoch: int = 0
    """Raised by every grant."""
    holder: str = ""
    """Empty when free."""
    run: str = ""
    due_in: float | None = None
    """Seconds, by the store's clock, until it expires (held) or wants a worker (free)."""
    signals: int = 0
    """Raised by every `Wake`."""

    def batch(self, writes: Sequence[Write]) -> Batch:
        """A batch that is refused once this grant has ended."""
        return Batch(self.scope, writes, (self.line, self.epoch), self.holder)


class Snapshot(Struct, frozen=True):
    lease: Lease | None
    entries: list[Entry]
    rows: list[list[Row]]
    """For each query, what `find` would give."""


class Append(Struct, frozen=True, gc=False):
    stream: str
    entries: Sequence[Entry]


class Drop(Struct, frozen=True):
    """Remove a stream's entries: all, or those of `part`, apart from the positions in `keep`."""

    stream: str
    part: str | None = None
    keep: frozenset[int] = frozenset()


class Put(Struct, frozen=True, gc=False):
    """Store `row` at revision `row.rev + 1`. Conflicts unless it stands at `row.rev`."""

    row: Row


class Remove(Struct, frozen=True, gc=False):
    """Delete a row. Conflicts unless it stands at `rev`; with `None`, never conflicts."""

    kind: str
    key: str
    rev: int | None = None


class Acquire(Struct, frozen=True, gc=False):
    """Take a lease for `ttl` seconds, creating it if need be, at epoch `epoch + 1`.

    Conflicts unless it stands at `epoch` (a missing lease stands at 0) and is free, expired or
    being stolen. Sets `topic`, `holder` and `run`; keeps `signals`.
    """

    line: str
    topic: str
    epoch: int
    holder: str
    run: str
    ttl: float
    steal: bool = False


class Release(Struct, frozen=True, gc=False):
    """Free the batch's fenced lease; it is due in `due_in`, or never.

    Conflicts if `signals` is given and is not the stored count, so that no wake-up is lost.
    """

    due_in: float | None = None
    signals: int | None = None


class Wake(Struct, frozen=True, gc=False):
    """Raise a lease's signals and, if it is free, make it due now.

    A missing lease is created, free at epoch 0, when `topic` is given; otherwise nothing happens.
    """

    line: str
    topic: str = ""


class Forget(Struct, frozen=True):
    """Delete the batch's fenced lease."""


Write = Append | Drop | Put | Remove | Acquire | Release | Wake | Forget


class Batch(Struct, frozen=True, gc=False):
    """Writes that happen in order, all or none. No row is written twice in one batch."""

    scope: str
    writes: Sequence[Write]
    fence: tuple[str, int] | None = None
    """A line and an epoch. The batch is refused unless that lease is held at that epoch.

    Expiry alone does not refuse it: only a later grant or a release does.
    """
    holder: str = ""
    """If given, the fenced lease must also have this holder.

    A lease that is deleted and made again repeats its epochs, but never a holder.
    """


class Conflict(OncewardError):
    """A compare-and-set lost. Nothing in the batch was written."""

    def __init__(self, what: str) -> None:
        super().__init__("store.conflict", f"{what} was changed by another writer. Try again.")


class LeaseLost(OncewardError):
    """The batch's fence is stale. Nothing in the batch was written."""

    def __init__(self, line: str) -> None:
        super().__init__(
            "workflow.lease_lost", f"Another owner has taken over {line}, so this one stopped."
        )


class Unavailable(OncewardError):
    """The store cannot be reached or is full. A commit may have landed, and a retry may work."""

    def __init__(self, message: str, code: str = "store.unavailable") -> None:
        super().__init__(code, message)


def check_sizes(batch: Batch) -> None:
    """Refuse an oversize entry or row. Every store calls this before touching its medium."""
    for write in batch.writes:
        if isinstance(write, Append):
            for entry in write.entries:
                if len(entry.data) > MAX_ENTRY_BYTES:
                    raise oversize(f"{write.stream}#{entry.seq}", len(entry.data))
        elif isinstance(write, Put) and len(write.row.data) > MAX_ENTRY_BYTES:
            raise oversize(f"{write.row.kind} {write.row.key}", len(write.row.data))


def oversize(what: str, size: int, cap: int = MAX_ENTRY_BYTES) -> OncewardError:
    return OncewardError(
        "workflow.journal_oversize",
        f"{what} is {size} bytes, over the cap of {cap}. "
        "Keep large data in a file and pass its path.",
    )


class Store(Protocol):
    """Used from one event loop, between `open` and `close`. Every failure is an `OncewardError`."""

    async def open(self) -> None:
        """Connect, creating or migrating the store. A newer format is refused untouched."""

    async def close(self) -> None:
        """Finish the commits under way and disconnect. Closing twice is harmless."""

    def commit(self, batch: Batch) -> Awaitable[None]:
        """Start writing `batch`, and resolve once it is durable and visible to every reader.

        The write goes ahead whether or not the result is awaited or cancelled. Waiting batches
        are committed together, and one that is refused does not affect the others.
        """

    async def load(
        self, scope: str, stream: str, after: int = 0, limit: int | None = None
    ) -> list[Entry]:
        """A new list of a stream's entries past position `after`, in order."""

    async def get(self, scope: str, kind: str, key: str) -> Row | None: ...

    async def find(self, scope: str, query: Query) -> list[Row]: ...

    async def leases(self, lines: Sequence[tuple[str, str]]) -> list[Lease]:
        """The leases that exist among these `(scope, line)` pairs, in any order."""

    async def snapshot(self, scope: str, line: str, wanted: Sequence[Query]) -> Snapshot:
        """A line's lease, the stream of its name and some rows, all as they were at one moment."""

    async def held(self, prefix: str) -> list[Lease]:
        """The held leases, in any scope, whose holder starts with `prefix`."""

    async def renew(self, leases: Sequence[tuple[str, str, int]], ttl: float) -> None:
        """Extend each `(scope, line, epoch)` that is still held at that epoch."""

    async def claim(
        self,
        holder: str,
        topics: Sequence[str],
        ttl: float,
        limit: int,
        scope: str | None = None,
        skip: Sequence[str] = (),
    ) -> list[Lease]:
        """Take up to `limit` leases that are due or expired, longest overdue first.

        Only those with one of `topics`, in `scope` if given and in none of the scopes in `skip`.
        Each is returned as granted, with its epoch raised by one.
        """

    def listen(self, hint: Callable[[], None]) -> Callable[[], None]:
        """Call `hint` on the loop soon after any process commits a `Wake` or a due `Release`.

        Hints may be spurious or lost, so listeners poll as well. Returns a function that stops it.
        """

    def locate(self, scope: str, stream: str, part: str) -> str | None:
        """Where a person can read that part: a path or a command. `None` for an unsafe id."""


@runtime_checkable
class Scrubbable(Protocol):
    """A store that can clear deleted data out of its files."""

    async def scrub(self) -> None:
        """Return once no file holds what was deleted, even if other processes have it open."""


@runtime_checkable
class Tidyable(Protocol):
    """A store that can clear most of what was just deleted out of its files, at little cost."""

    async def tidy(self) -> None:
        """Unlike `scrub`, this promises nothing and never fails."""


@runtime_checkable
class Reopenable(Protocol):
    """A store that can also be reached while its own event loop is blocked."""

    async def open_another(self) -> Store:
        """An open store with the same contents, for the calling thread's event loop."""
