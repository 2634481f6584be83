"""What a store promises about batches, and about opening and closing."""

from __future__ import annotations

import asyncio

import pytest
from msgspec.structs import replace

from onceward.errors import OncewardError
from onceward.stores.protocol import (
    MAX_ENTRY_BYTES,
    Append,
    Conflict,
    Drop,
    LeaseLost,
    Put,
    Query,
    Release,
    Remove,
    Row,
    Snapshot,
    Store,
    Wake,
    Write,
)
from onceward.testing.contract.helpers import (
    PATIENCE,
    SCOPE,
    commit,
    entry,
    keys,
    lease_of,
    outcomes,
    positions,
    take,
    text_of_size,
)


class BatchContract:
    async def test_a_conflict_undoes_every_kind_of_write_around_it(self, store: Store) -> None:
        await commit(store, take(), Append("line", [entry(1)]), Put(Row("k", "old", b"0")))
        writes: list[Write] = [
            Drop("line"),
            Append("line", [entry(2)]),
            Put(Row("k", "new", b"0")),
            Remove("k", "old"),
            take("taken"),
            Wake("woken", "topic"),
            Release(),
        ]
        for loser in (Put(Row("k", "x", b"0", 7)), Remove("k", "x", 7), take("x", 7)):
            for batch in ([*writes, loser], [loser, *writes]):
                with pytest.raises(Conflict):
                    await commit(store, *batch, fence=("line", 1))
                assert await positions(store) == [1]
                assert await keys(store, Query("k")) == ["old"]
                assert await store.leases([(SCOPE, "taken"), (SCOPE, "woken")]) == []
                assert (await lease_of(store)).holder == "one"

    async def test_a_snapshot_is_what_the_single_reads_give(self, store: Store) -> None:
        wanted = [Query("k", parent="line"), Query("k", newest_first=True, limit=2), Query("none")]
        assert await store.snapshot(SCOPE, "line", wanted) == Snapshot(None, [], [[], [], []])
        rows = [Row("k", f"é{n}", b"%d" % n, 0, "line", "s", "t", 0.5 - n) for n in range(3)]
        await commit(store, Append("line", [entry(2)]), Append("other", [entry(3)]))
        await commit(store, take(), Wake("line"), Append("line", [entry(1)]), *map(Put, rows))
        found, lease = await store.snapshot(SCOPE, "line", wanted), await lease_of(store)
        assert found.entries == await store.load(SCOPE, "line")
        assert found.rows == [await store.find(SCOPE, query) for query in wanted]
        assert found.lease
        assert replace(found.lease, due_in=lease.due_in) == lease
        assert found.lease.due_in == pytest.approx(lease.due_in, abs=PATIENCE)
        assert await store.snapshot("another", "line", wanted) == Snapshot(None, [], [[], [], []])

    async def test_a_decision_and_its_wake_land_together(self, store: Store) -> None:
        await commit(store, take(), Put(Row("gate", "g", b"0")))
        decisions = [Put(Row("gate", "g", b"%d" % n, 1)) for n in range(6)]
        results = await outcomes(commit(store, Wake("line"), put) for put in decisions)
        assert results.count(None) == 1
        assert (await lease_of(store)).signals == 1

    async def test_a_reader_never_sees_half_a_batch(self, store: Store) -> None:
        async def write() -> None:
            for rev in range(20):
                await commit(store, *(Put(Row("k", key, b"0", rev)) for key in "abc"))

        writer = asyncio.ensure_future(write())
        while not writer.done():
            revisions = [row.rev for row in await store.find(SCOPE, Query("k"))]
            assert revisions == revisions[:1] * 3
            await asyncio.sleep(0.001)
        await writer

    async def test_a_refused_batch_does_not_harm_those_committed_with_it(
        self, store: Store
    ) -> None:
        await commit(store, take())
        big = Append("big", [entry(1, data=text_of_size(MAX_ENTRY_BYTES + 1))])

        async def attempt(n: int) -> None:
            extras: dict[int, list[Write]] = {5: [Put(Row("k", "x", b"0", 7))], 15: [big]}
            fence = ("line", 2 if n == 10 else 1)
            await commit(store, Append("line", [entry(n)]), *extras.get(n, []), fence=fence)

        refused = {5: Conflict, 10: LeaseLost, 15: OncewardError}
        numbers = range(1, 21)
        assert await outcomes(map(attempt, numbers)) == [refused.get(n) for n in numbers]
        assert await positions(store) == [n for n in numbers if n not in refused]

    async def test_an_append_that_races_a_steal_lands_only_if_acknowledged(
        self, store: Store
    ) -> None:
        await commit(store, take())
        appends = [
            commit(store, Append("line", [entry(n)]), fence=("line", 1)) for n in range(1, 9)
        ]
        await commit(store, take(epoch=1, holder="two", steal=True))
        seen_by_thief = await positions(store)
        results = await outcomes(appends)
        assert set(results) <= {None, LeaseLost}
        assert seen_by_thief == [n for n, result in enumerate(results, 1) if result is None]
        assert await positions(store) == seen_by_thief

    async def test_an_empty_batch_still_checks_its_fence(self, store: Store) -> None:
        await commit(store)
        await commit(store, take())
        await commit(store, fence=("line", 1))
        with pytest.raises(LeaseLost):
            await commit(store, fence=("line", 2))

    async def test_a_commit_goes_ahead_unawaited_or_cancelled(self, store: Store) -> None:
        unawaited = commit(store, Append("line", [entry(1)]))
        asyncio.ensure_future(commit(store, Append("line", [entry(2)]))).cancel()
        async with asyncio.timeout(PATIENCE):
            while len(await positions(store)) < 2:
                await asyncio.sleep(0.01)
        await unawaited
        await commit(store, Append("line", [entry(3)]))
        assert await positions(store) == [1, 2, 3]

    async def test_text_in_a_refusal_is_clamped(self, store: Store) -> None:
        odd = "x\x1b[2J\ny"
        with pytest.raises(LeaseLost) as lost:
            await commit(store, fence=(odd, 1))
        with pytest.raises(Conflict) as conflict:
            await commit(store, take(odd, 7))
        assert lost.value.message.isprintable() and conflict.value.message.isprintable()

    async def test_closing_finishes_the_commits_under_way(self, store: Store) -> None:
        pending = [commit(store, Append("line", [entry(n)])) for n in range(1, 21)]
        await store.close()
        await store.close()
        assert await outcomes(pending) == [None] * 20

    async def test_everything_outlasts_closing_and_opening(self, store: Store) -> None:
        await commit(store, take(), Put(Row("k", "a", b"1")), Append("line", [entry(1), entry(2)]))
        await commit(store, Drop("line", keep=frozenset({2})), Wake("queued", "topic"))
        await store.close()
        await store.open()
        assert await store.load(SCOPE, "line") == [entry(2)]
        assert await store.find(SCOPE, Query("k")) == [Row("k", "a", b"1", 1)]
        assert [x.line for x in await store.claim("worker", ["topic"], 1, 9)] == ["queued"]
        await commit(store, Release(), fence=("line", 1))
