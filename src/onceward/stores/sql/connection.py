"""A database connection, and the few pieces of SQL in which the dialects differ."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from typing import Any, ClassVar, NamedTuple, TypeVar

T = TypeVar("T")
Args = list[Any]
Values = Sequence[Sequence[Any]]
Statement = tuple[str, Sequence[Any]]


class Table(NamedTuple):
    name: str
    key: tuple[str, ...]
    rest: tuple[str, ...]
    types: tuple[str, ...]
    """Each column's type, keys first. A "due" is given in seconds from now and stored as a time."""


class Connection(ABC):
    """A statement marks each of its parameters with `?`, in every dialect.

    A method that takes `args` returns SQL and appends that SQL's parameters to `args`, so call
    such methods in the order in which their SQL appears in the statement.
    """

    column_types: ClassVar[dict[str, str]]
    """This dialect's words for the placeholders in the schema."""
    has_meta: ClassVar[str]
    """A query that returns a row if the `onceward_meta` table exists."""
    appends_in_one_statement: ClassVar[bool] = True
    """Whether an insert's subquery can lock the leases until the insert commits."""
    announce_wake: ClassVar[str] = "UPDATE onceward_meta SET wakes = wakes + 1"
    skip_locked = " FOR UPDATE SKIP LOCKED"
    clock = 0.0
    """When the open transaction began, in dialects that pass the time as a parameter."""

    @abstractmethod
    async def fetch(self, sql: str, args: Sequence[Any] = ()) -> Values: ...

    @abstractmethod
    async def execute(self, sql: str, args: Sequence[Any] = ()) -> int:
        """Run a statement and return the number of rows that it wrote."""

    async def execute_all(self, writes: Sequence[Statement]) -> None:
        """Run writes that touch different rows, in any order."""
        for write in writes:
            await self.execute(*write)

    @abstractmethod
    async def begin(self) -> None:
        """Start a transaction that will write. `now` stands still until it ends."""

    @abstractmethod
    async def lock_schema(self) -> None:
        """Inside a transaction, wait for any other process that is migrating."""

    @abstractmethod
    def lost_race(self, error: Exception) -> bool:
        """Whether `error` is a duplicate key or a deadlock, after which nothing was written."""

    @abstractmethod
    def now(self, args: Args) -> str:
        """The store's clock, in seconds."""

    def values(self, args: Args, types: Sequence[str], rows: Values) -> str:
        """`rows` as the source of an insert."""
        has_due = types[-1] == "due"
        for row in rows:
            args += row
            if has_due and row[-1] is not None:
                args[-1] += self.clock
        return "VALUES " + ",".join([f"({','.join('?' * len(types))})"] * len(rows))

    def among(self, args: Args, table: Table, keys: Values) -> str:
        """A condition that holds for the rows with these keys."""
        source = self.values(args, table.types[: len(table.key)], keys)
        return f"({', '.join(table.key)}) IN (SELECT * FROM ({source}) AS wanted)"

    @abstractmethod
    def lookup(self, args: Args, table: Table, keys: Values, lock: bool) -> str:
        """What follows FROM to read the rows with these sorted keys, locking them in order."""

    def past(self, args: Args, sign: str, at: float, key: str) -> str:
        """A condition that holds for the rows that are listed after, or before, `(at, key)`."""
        args += at, key
        return f"(sort_at, name) {sign} (?, ?)"

    def on_conflict(self, table: Table, replace: bool) -> str:
        """The end of an insert that replaces the rows that exist, or else leaves them alone."""
        if not replace:
            return " ON CONFLICT DO NOTHING"
        return _replacing(table)

    async def end(self, how: str) -> None:
        await self.execute(how)

    async def atomically(self, work: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Run `work(self, *args)` in a transaction, again from the start if it loses a race."""
        while True:
            await self.begin()
            try:
                result = await work(self, *args)
                await self.end("COMMIT")
            except Exception as error:
                if not self.lost_race(error):
                    raise  # The caller abandons the transaction, whose connection may be gone.
                await self.end("ROLLBACK")
            else:
                return result


Operation = Callable[[Connection], Awaitable[T]]


@cache
def _replacing(table: Table) -> str:
    changes = ", ".join(f"{column} = excluded.{column}" for column in table.rest)
    return f" ON CONFLICT ({', '.join(table.key)}) DO UPDATE SET {changes}"
