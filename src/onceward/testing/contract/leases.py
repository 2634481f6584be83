"""What a store promises about leases, and about handing out work."""

from __future__ import annotations

import asyncio
from typing import Any

import pytest
from msgspec.structs import replace

from onceward.stores.protocol import (
    Acquire,
    Append,
    Batch,
    Conflict,
    Forget,
    Lease,
    LeaseLost,
    Release,
    Store,
    Wake,
)
from onceward.testing.contract.helpers import (
    LONG,
    NAMES,
    PATIENCE,
    SCOPE,
    SPLITS,
    commit,
    entry,
    lease_of,
    outcomes,
    positions,
    take,
    until_due,
)

BRIEF = 0.01
FIRST = ("line", 1)
SOON: Any = pytest.approx(LONG, abs=60)


async def _claim(store: Store, limit: int = 100) -> list[str]:
    return [lease.line for lease in await store.claim("worker", ["topic"], LONG, limit)]


class LeaseContract:
    async def test_a_grant_is_visible_once_it_is_reported(self, store: Store) -> None:
        assert await store.leases([]) == []
        await commit(store, Acquire("line", "topic", 0, "one", "run", LONG))
        (lease,) = await store.leases([(SCOPE, "line"), (SCOPE, "other"), ("acme2", "line")])
        assert replace(lease, due_in=None) == Lease(SCOPE, "line", "topic", 1, "one", "run")
        assert lease.due_in == SOON

    async def test_a_live_lease_is_refused_to_others(self, store: Store) -> None:
        await commit(store, take())
        for epoch in (0, 1, 2):
            with pytest.raises(Conflict):
                await commit(store, take(epoch=epoch, holder="two"))
        assert (await lease_of(store)).run == "run-one"

    async def test_a_missing_lease_stands_at_epoch_zero(self, store: Store) -> None:
        with pytest.raises(Conflict):
            await commit(store, take(epoch=1, steal=True))
        assert await store.leases([(SCOPE, "line")]) == []

    async def test_of_many_contenders_exactly_one_is_granted(self, store: Store) -> None:
        for epoch in (0, 1):
            results = await outcomes(commit(store, take("line", epoch, f"h{n}")) for n in range(12))
            assert (results.count(None), results.count(Conflict)) == (1, 11)
            lease = await lease_of(store)
            assert (lease.epoch, lease.holder) == (epoch + 1, f"h{results.index(None)}")
            await commit(store, Release(), fence=("line", epoch + 1))

    async def test_no_two_pairs_of_scope_and_line_collide(self, store: Store) -> None:
        pairs = [*((x, "line") for x in NAMES), *((SCOPE, x) for x in NAMES), *SPLITS]
        for n, (scope, line) in enumerate(pairs):
            await commit(store, take(line, holder=f"h{n}"), scope=scope)
        found = {(x.scope, x.line): x.holder for x in await store.leases(pairs)}
        assert found == {pair: f"h{n}" for n, pair in enumerate(pairs)}
        assert (await lease_of(store)).scope == SCOPE

    async def test_an_expired_lease_can_be_taken_and_fences_its_old_holder(
        self, store: Store
    ) -> None:
        await commit(store, take(ttl=BRIEF))
        await until_due(store)
        await commit(store, take(epoch=1, holder="two"))
        with pytest.raises(LeaseLost):
            await commit(store, Append("line", [entry(1)]), fence=FIRST)
        await commit(store, Append("line", [entry(2)]), fence=("line", 2))
        assert await positions(store) == [2]

    async def test_expiry_alone_does_not_fence(self, store: Store) -> None:
        await commit(store, take(ttl=BRIEF))
        await until_due(store)
        await commit(store, Append("line", [entry(1)]), fence=FIRST)
        assert await positions(store) == [1]

    async def test_a_steal_needs_the_epoch_and_keeps_the_signals(self, store: Store) -> None:
        await commit(store, take(), Wake("line"))
        with pytest.raises(Conflict):
            await commit(store, take(holder="two", steal=True))
        await commit(store, Acquire("line", "new", 1, "two", "next", LONG, steal=True))
        lease = replace(await lease_of(store), due_in=None)
        assert lease == Lease(SCOPE, "line", "new", 2, "two", "next", signals=1)
        with pytest.raises(LeaseLost):
            await commit(store, Append("line", [entry(1)]), fence=FIRST)

    async def test_a_fence_needs_that_scope_line_and_epoch(self, store: Store) -> None:
        await commit(store, take(), Wake("free", "topic"))
        wrong = [(x, FIRST) for x in ("acme2", "Acme", "acme ")]
        wrong += [(SCOPE, x) for x in (("Line", 1), ("line", 0), ("line", 2), ("free", 0))]
        for scope, fence in wrong:
            with pytest.raises(LeaseLost):
                await commit(store, Append("line", [entry(1)]), scope=scope, fence=fence)
            assert await positions(store, scope=scope) == []

    async def test_a_release_frees_the_lease_and_ends_its_fence(self, store: Store) -> None:
        await commit(store, Acquire("line", "topic", 0, "one", "run", LONG))
        await commit(store, Release(), Append("line", [entry(1)]), fence=FIRST)
        lease = await lease_of(store)
        assert (lease.epoch, lease.holder, lease.due_in) == (1, "", None)
        with pytest.raises(LeaseLost):
            await commit(store, Append("line", [entry(2)]), fence=FIRST)
        assert await positions(store) == [1]

    async def test_a_late_release_never_frees_the_next_holder(self, store: Store) -> None:
        await commit(store, take())
        await commit(store, Release(), fence=FIRST)
        await commit(store, take(epoch=1, holder="two"))
        for write in (Release(), Forget()):
            with pytest.raises(LeaseLost):
                await commit(store, write, fence=FIRST)
        assert (await lease_of(store)).holder == "two"

    async def test_a_forgotten_lease_is_gone(self, store: Store) -> None:
        await commit(store, take(ttl=BRIEF))
        await until_due(store)
        await commit(store, Forget(), fence=FIRST)
        assert await store.leases([(SCOPE, "line")]) == []
        assert await store.held("") == []
        assert await _claim(store) == []
        await commit(store, take())
        assert (await lease_of(store)).epoch == 1

    async def test_a_lease_that_is_made_again_fences_its_old_holder(self, store: Store) -> None:
        await commit(store, take())
        await commit(store, Forget(), fence=FIRST)
        await commit(store, take(holder="two"))
        for holder in ("one", "Two", "two "):
            for write in (Append("line", [entry(1)]), Release(), Forget()):
                with pytest.raises(LeaseLost):
                    await store.commit(Batch(SCOPE, [write], FIRST, holder))
        rivals = enumerate(("one", "two", "one", "two"), 1)
        batches = [Batch(SCOPE, [Append("line", [entry(n)])], FIRST, who) for n, who in rivals]
        assert await outcomes(map(store.commit, batches)) == [LeaseLost, None, LeaseLost, None]
        await store.commit(Batch(SCOPE, [Append("line", [entry(5)]), Release()], FIRST, "two"))
        assert await positions(store) == [2, 4, 5]

    async def test_a_renewal_keeps_a_lease_from_others(self, store: Store) -> None:
        await commit(store, take(ttl=BRIEF), take("other", ttl=BRIEF))
        await until_due(store)
        await store.renew([(SCOPE, "line", 1), (SCOPE, "other", 1)], LONG)
        assert (await lease_of(store)).due_in == SOON
        assert await _claim(store) == []
        with pytest.raises(Conflict):
            await commit(store, take(epoch=1, holder="two"))

    async def test_a_renewal_skips_what_is_not_held_at_that_epoch(self, store: Store) -> None:
        await commit(store, take(), take("free"))
        await commit(store, Release(), fence=("free", 1))
        await store.renew([], LONG)
        stale = [(SCOPE, "line", 2), ("Acme", "line", 1), (SCOPE, "free", 1), (SCOPE, "none", 0)]
        await store.renew(stale, LONG * 10)
        assert (await lease_of(store)).due_in == SOON
        assert (await lease_of(store, "free")).due_in is None
        assert await store.leases([(SCOPE, "none")]) == []

    async def test_held_matches_a_literal_prefix_in_every_scope(self, store: Store) -> None:
        holders = ["host_1:a", "host_1:\U0001f600", "hostx1:a", "Host_1:a", "host%:a", "h\\:a"]
        for n, holder in enumerate(holders):
            await commit(store, take(holder=holder), scope=f"scope{n}")
        await commit(store, take(holder="host_1:gone"))
        await commit(store, Release(), fence=FIRST)
        for prefix in ("host_1:", "host%", "h\\", "host_1:a", "", "none"):
            found = sorted(lease.holder for lease in await store.held(prefix))
            assert found == sorted(x for x in holders if x.startswith(prefix)), prefix


class WorkContract:
    async def test_a_wake_creates_a_lease_only_when_given_a_topic(self, store: Store) -> None:
        await commit(store, Wake("line"))
        assert await store.leases([(SCOPE, "line")]) == []
        await commit(store, Wake("line", "topic"))
        lease = await lease_of(store)
        assert (lease.topic, lease.epoch, lease.holder) == ("topic", 0, "")
        assert lease.due_in is not None and lease.due_in <= 0

    async def test_a_wake_makes_a_parked_line_due(self, store: Store) -> None:
        for line, due_in in (("never", None), ("later", LONG)):
            await commit(store, take(line))
            await commit(store, Release(due_in), fence=(line, 1))
            await commit(store, Wake(line), scope="acme2")
            assert await _claim(store) == []
            await commit(store, Wake(line))
            assert await _claim(store) == [line]

    async def test_wakes_of_a_held_lease_only_raise_its_signals(self, store: Store) -> None:
        await commit(store, take())
        await asyncio.gather(*(commit(store, Wake("line", "topic")) for _ in range(10)))
        lease = await lease_of(store)
        assert (lease.signals, lease.holder, lease.epoch, lease.due_in) == (10, "one", 1, SOON)

    async def test_a_release_that_missed_a_signal_conflicts(self, store: Store) -> None:
        await commit(store, take(), Wake("line"))
        with pytest.raises(Conflict):
            await commit(store, Append("line", [entry(1)]), Release(signals=0), fence=FIRST)
        assert ((await lease_of(store)).holder, await positions(store)) == ("one", [])
        await commit(store, Release(signals=1), fence=FIRST)
        assert (await lease_of(store)).holder == ""

    async def test_a_wake_that_races_a_release_is_never_lost(self, store: Store) -> None:
        for n in range(10):
            line = f"line{n}"
            await commit(store, take(line))
            race = [Batch(SCOPE, [Release(signals=0)], (line, 1)), Batch(SCOPE, [Wake(line)])]
            results = await outcomes(map(store.commit, race[:: 1 if n % 2 else -1]))
            assert await _claim(store) == ([] if Conflict in results else [line])

    async def test_a_timer_falls_due(self, store: Store) -> None:
        await commit(store, take(), take("later"))
        await commit(store, Release(BRIEF), fence=FIRST)
        await commit(store, Release(LONG), fence=("later", 1))
        await until_due(store)
        assert await _claim(store) == ["line"]
        assert (await lease_of(store, "later")).due_in == SOON

    async def test_a_claim_is_returned_as_granted(self, store: Store) -> None:
        await commit(store, take(ttl=BRIEF), Wake("line"))
        await until_due(store)
        (lease,) = await store.claim("worker", ["topic"], LONG, 5)
        expected = Lease(SCOPE, "line", "topic", 2, "worker", "run-one", signals=1)
        for seen in (lease, await lease_of(store)):
            assert (replace(seen, due_in=None), seen.due_in) == (expected, SOON)
        assert await _claim(store) == []
        with pytest.raises(LeaseLost):
            await commit(store, Release(), fence=FIRST)

    async def test_every_claim_raises_the_epoch(self, store: Store) -> None:
        await commit(store, Wake("line", "topic"))
        for epoch in (1, 2, 3):
            await until_due(store)
            (lease,) = await store.claim("worker", ["topic"], BRIEF, 1)
            assert lease.epoch == epoch
        await commit(store, Release(0), fence=("line", 3))
        (lease,) = await store.claim("worker", ["topic"], LONG, 1)
        assert lease.epoch == 4

    async def test_the_longest_overdue_is_claimed_first_across_topics(self, store: Store) -> None:
        for line, topic in (("c", "t2"), ("a", "t1"), ("d", "t2"), ("b", "t1")):
            await commit(store, Wake(line, topic))
            await asyncio.sleep(0.02)
        claims = [await store.claim("worker", ["t1", "t2"], LONG, n) for n in (0, 1, 2, 5)]
        assert [{x.line for x in claim} for claim in claims] == [set(), {"c"}, {"a", "d"}, {"b"}]

    async def test_a_claim_takes_only_its_topics(self, store: Store) -> None:
        await commit(store, *(Wake(f"line{n}", topic) for n, topic in enumerate(NAMES)))
        assert await store.claim("worker", [], LONG, 100) == []
        for topic in NAMES:
            assert [x.topic for x in await store.claim("w", [topic, topic], LONG, 100)] == [topic]

    async def test_a_claim_keeps_to_its_scope_and_skips_before_the_limit(
        self, store: Store
    ) -> None:
        for scope in ("acme", "acme2", "Acme", "acme "):
            await commit(store, Wake("line", "topic"), scope=scope)

        async def scopes(limit: int, scope: str | None, *skip: str) -> list[str]:
            return [x.scope for x in await store.claim("w", ["topic"], LONG, limit, scope, skip)]

        assert await scopes(9, "acme", "acme") == []
        assert await scopes(1, None, "acme", "acme2", "Acme") == ["acme "]
        assert await scopes(9, "acme") == ["acme"]
        assert await scopes(9, None, "acme2") == ["Acme"]

    async def test_rival_workers_never_claim_the_same_line(self, store: Store) -> None:
        lines = [f"line{n:02}" for n in range(40)]
        await commit(store, *(Wake(line, "topic") for line in lines))
        claims = await asyncio.gather(*(_claim(store, 7) for _ in range(8)))
        assert max(map(len, claims)) <= 7
        assert sorted([x for claim in claims for x in claim] + await _claim(store)) == lines

    async def test_a_worker_and_a_resume_are_never_both_granted(self, store: Store) -> None:
        for n in range(6):
            line = f"line{n}"
            await commit(store, Wake(line, "topic"))
            worker = asyncio.ensure_future(_claim(store))
            for _ in range(n):
                await asyncio.sleep(0)
            (resume,) = await outcomes([commit(store, take(line))])
            assert (resume, await worker) in ((None, []), (Conflict, [line]))

    async def test_wakes_and_due_releases_are_hinted_until_stopped(self, store: Store) -> None:
        hinted, stopped = asyncio.Event(), asyncio.Event()
        stop = store.listen(hinted.set)
        store.listen(stopped.set)()
        for kind in ("wake", "release"):
            hinted.clear()
            # Any one hint may be lost, so the cause is repeated until one arrives.
            async with asyncio.timeout(PATIENCE):
                epoch = 0
                while not hinted.is_set():
                    if kind == "wake":
                        await commit(store, Wake("woken", "topic"))
                    else:
                        await commit(store, take(epoch=epoch))
                        epoch += 1
                        await commit(store, Release(0), fence=("line", epoch))
                    await asyncio.sleep(0.02)
        stop()
        assert not stopped.is_set()
