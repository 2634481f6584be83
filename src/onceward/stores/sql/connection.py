"""A database connection, and the few pieces of SQL in which the dialects differ."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from typing import Any, ClassVar, NamedTuple, TypeVar

T = TypeVar("T")
Args = list[Any]
Values = Sequence[Sequence[Any]]


class Table(NamedTuple):
    name: str
    key: tuple[str, ...]
    rest: tuple[str, ...]
    types: tuple[str, ...]
    """Of every column, key first. A `due` is written in seconds from now, and stored as a time."""


@cache
def _upsert(table: Table) -> str:
    changes = ", ".join(f"{column} = excluded.{column}" for column in table.rest)
    return f" ON CONFLICT ({', '.join(table.key)}) DO UPDATE SET {changes}"


class Connection(ABC):
    """Methods that take `args` return SQL and append its parameters, so call them in text order."""

    column_types: ClassVar[dict[str, str]]
    """This dialect's words for the placeholders in the schema."""
    has_meta: ClassVar[str]
    """A query that returns a row if the `onceward_meta` table exists."""
    appends_in_one_statement: ClassVar[bool] = True
    """Whether a subquery of an insert can hold the fence until the insert commits."""
    announce: ClassVar[str] = "UPDATE onceward_meta SET wakes = wakes + 1"
    skip_locked = " FOR UPDATE SKIP LOCKED"
    clock = 0.0

    @abstractmethod
    async def fetch(self, sql: str, args: Sequence[Any] = ()) -> Values: ...

    @abstractmethod
    async def execute(self, sql: str, args: Sequence[Any] = ()) -> int:
        """Run a statement and return the number of rows that it wrote."""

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
    def bind(self, args: Args, value: Any) -> str: ...

    @abstractmethod
    def now(self, args: Args) -> str:
        """The store's clock, in seconds."""

    @abstractmethod
    def values(self, args: Args, types: Sequence[str], rows: Values) -> str:
        """`rows` as the source of an insert."""

    def among(self, args: Args, table: Table, keys: Values) -> str:
        """A condition that holds for the rows with these keys."""
        source = self.values(args, table.types[: len(table.key)], keys)
        return f"({', '.join(table.key)}) IN (SELECT * FROM ({source}) AS wanted)"

    @abstractmethod
    def lookup(self, args: Args, table: Table, keys: Values, lock: bool) -> str:
        """What follows FROM to read the rows with these sorted keys, locking them in order."""

    def past(self, args: Args, sign: str, at: float, key: str) -> str:
        return f"(sort_at, name) {sign} ({self.bind(args, at)}, {self.bind(args, key)})"

    def on_conflict(self, table: Table, replace: bool) -> str:
        return _upsert(table) if replace else " ON CONFLICT DO NOTHING"

    async def end(self, how: str) -> None:
        await self.execute(how)

    async def atomically(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` in a transaction, again from the start if it loses a race."""
        while True:
            await self.begin()
            try:
                result = await work()
                await self.end("COMMIT")
            except Exception as error:
                if not self.lost_race(error):
                    raise  # The caller abandons the transaction, whose connection may be gone.
                await self.end("ROLLBACK")
            else:
                return result

    def _flatten(self, args: Args, types: Sequence[str], rows: Values) -> None:
        """Append `rows` as parameters, for dialects that know the clock and have no arrays."""
        if types[-1] == "due":
            rows = [(*row[:-1], None if row[-1] is None else self.clock + row[-1]) for row in rows]
        for row in rows:
            args += row


Operation = Callable[[Connection], Awaitable[T]]
