"""Shorthand for the contract's tests."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Iterable

from onceward.stores.protocol import (
    MAX_NAME,
    Acquire,
    Batch,
    Entry,
    Lease,
    Query,
    Store,
    Write,
)

SCOPE = "acme"
LONG = 600.0
"""A lifetime that no test outlasts."""
PATIENCE = 20.0

NAMES = (
    *("acme", "acme2", "Acme", "acme ", " acme", "acm_", "acm%", "acm\u00e9", "acme\u0301"),
    *("a/b", "a\\b", "a:b", "a.b", "a%2Fb", "..", "../x", "nul", "it's", 'a"; --', "a\nb", "$1 ?"),
    *("\U0001f600", "\U0001f601", "\U0001f600" * MAX_NAME, "x" * MAX_NAME, "x" * (MAX_NAME - 1)),
)
"""Names that a careless collation, pattern, quote or file path would confuse."""

SPLITS = tuple(pair for glue in ":/.-_ |" for pair in ((f"a{glue}b", "c"), ("a", f"b{glue}c")))
"""Pairs that become equal when joined with a separator."""

VALUES = (
    b'"a\\u0000b"',
    b"1180591620717411303424",
    b"-1180591620717411303425",
    b"0.1",
    b'"\\ud800"',
    '{"\u00e9":"\U0001f600\u2028"}'.encode(),
    b'"\\\\ \\" \' \\n"',
    b'{"b": 1,  "a": [1.0, 1e3]}',
    b"null",
    b'""',
    b"[" * 150 + b"]" * 150,
)
"""JSON that a database's own JSON type or text encoding tends to alter or refuse."""


def entry(seq: int, part: str = "run", data: bytes = b"{}") -> Entry:
    return Entry(seq, part, "step", data)


def text_of_size(size: int) -> bytes:
    """A JSON string of `size` bytes, and about half as many characters."""
    return b'"' + "\u00e9".encode() * (size // 2 - 1) + b"x" * (size % 2) + b'"'


def take(
    line: str = "line", epoch: int = 0, holder: str = "one", ttl: float = LONG, steal: bool = False
) -> Acquire:
    return Acquire(line, "topic", epoch, holder, f"run-{holder}", ttl, steal)


def commit(
    store: Store, *writes: Write, scope: str = SCOPE, fence: tuple[str, int] | None = None
) -> Awaitable[None]:
    return store.commit(Batch(scope, writes, fence))


async def positions(store: Store, stream: str = "line", scope: str = SCOPE) -> list[int]:
    return [found.seq for found in await store.load(scope, stream)]


async def keys(store: Store, query: Query, scope: str = SCOPE) -> list[str]:
    return [row.key for row in await store.find(scope, query)]


async def lease_of(store: Store, line: str = "line", scope: str = SCOPE) -> Lease:
    (lease,) = await store.leases([(scope, line)])
    return lease


async def until_due(store: Store, line: str = "line") -> None:
    async with asyncio.timeout(PATIENCE):
        while (due_in := (await lease_of(store, line)).due_in) is None or due_in >= 0:
            await asyncio.sleep(0.01)


async def outcomes(commits: Iterable[Awaitable[None]]) -> list[type[BaseException] | None]:
    """Run commits at once. Gives the class of each one's error, or `None` where it landed."""
    results = await asyncio.gather(*commits, return_exceptions=True)
    return [None if result is None else type(result) for result in results]
