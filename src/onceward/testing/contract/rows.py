"""What a store promises about rows."""

from __future__ import annotations

import pytest
from msgspec.structs import replace

from onceward.errors import OncewardError
from onceward.stores.protocol import MAX_ENTRY_BYTES, Conflict, Put, Query, Remove, Row, Store
from onceward.testing.contract.helpers import (
    NAMES,
    SCOPE,
    SPLITS,
    VALUES,
    commit,
    keys,
    outcomes,
    text_of_size,
)

GATE = Row("gate", "g", b"{}", parent="run", state="open", topic="t", at=1_700_000_000.123456)


class RowContract:
    async def test_a_put_stores_every_field_at_the_next_revision(self, store: Store) -> None:
        assert await store.get(SCOPE, "gate", "g") is None
        await commit(store, Put(GATE))
        assert await store.get(SCOPE, "gate", "g") == replace(GATE, rev=1)
        changed = Row("gate", "g", b"2", 1, "other", "decided", "u", 2.5)
        await commit(store, Put(changed))
        assert await store.get(SCOPE, "gate", "g") == replace(changed, rev=2)
        assert await store.find(SCOPE, Query("gate")) == [replace(changed, rev=2)]

    async def test_a_put_at_another_revision_conflicts(self, store: Store) -> None:
        with pytest.raises(Conflict):
            await commit(store, Put(replace(GATE, rev=1)))
        await commit(store, Put(GATE))
        for rev in (0, 2):
            with pytest.raises(Conflict):
                await commit(store, Put(replace(GATE, rev=rev, data=b"1")))
        assert await store.get(SCOPE, "gate", "g") == replace(GATE, rev=1)

    async def test_of_writers_at_one_revision_exactly_one_wins(self, store: Store) -> None:
        for rev in (0, 1):
            rivals = [replace(GATE, rev=rev, data=b"%d" % n) for n in range(12)]
            results = await outcomes(commit(store, Put(row)) for row in rivals)
            assert (results.count(None), results.count(Conflict)) == (1, 11)
            winner = rivals[results.index(None)]
            assert await store.get(SCOPE, "gate", "g") == replace(winner, rev=rev + 1)

    async def test_a_remove_checks_the_revision_it_is_given(self, store: Store) -> None:
        await commit(store, Put(GATE))
        with pytest.raises(Conflict):
            await commit(store, Remove("gate", "g", 2))
        await commit(store, Remove("gate", "g", 1))
        assert await store.get(SCOPE, "gate", "g") is None
        assert await keys(store, Query("gate", parent="run")) == []
        with pytest.raises(Conflict):
            await commit(store, Remove("gate", "g", 1))

    async def test_a_remove_without_a_revision_never_conflicts(self, store: Store) -> None:
        await commit(store, Remove("gate", "g"))
        await commit(store, Put(GATE))
        await commit(store, Remove("gate", "g"), scope="acme2")
        assert await keys(store, Query("gate")) == ["g"]
        await commit(store, Remove("gate", "g"))
        await commit(store, Put(GATE))
        assert await store.get(SCOPE, "gate", "g") == replace(GATE, rev=1)

    async def test_row_data_comes_back_byte_for_byte(self, store: Store) -> None:
        values = [*VALUES, b' {\r\n"a": 1}\n']
        await commit(store, *(Put(Row("v", str(n), v, at=n)) for n, v in enumerate(values)))
        found = [row.data for row in await store.find(SCOPE, Query("v"))]
        assert found == values
        assert {type(data) for data in found} == {bytes}

    async def test_a_row_is_stored_up_to_the_cap_and_refused_past_it(self, store: Store) -> None:
        with pytest.raises(OncewardError) as caught:
            await commit(store, Put(replace(GATE, data=text_of_size(MAX_ENTRY_BYTES + 1))))
        assert caught.value.code == "workflow.journal_oversize"
        full = replace(GATE, data=text_of_size(MAX_ENTRY_BYTES))
        await commit(store, Put(full))
        intact = await store.get(SCOPE, "gate", "g") == replace(full, rev=1)
        assert intact

    async def test_scopes_kinds_and_keys_are_matched_exactly(self, store: Store) -> None:
        names = [(x, "kind", "key") for x in NAMES] + [("s", x, "key") for x in NAMES]
        names += [("s", "kind", x) for x in NAMES]
        names += [(a, b, "key") for a, b in SPLITS] + [("t", a, b) for a, b in SPLITS]
        for n, (scope, kind, key) in enumerate(names):
            await commit(store, Put(Row(kind, key, b"%d" % n)), scope=scope)
        for n, (scope, kind, key) in enumerate(names):
            assert await store.get(scope, kind, key) == Row(kind, key, b"%d" % n, 1)
        for name in NAMES:
            assert await keys(store, Query("kind"), name) == ["key"]
            assert await keys(store, Query(name), "s") == ["key"]

    async def test_filters_are_matched_exactly(self, store: Store) -> None:
        names = ["", *NAMES]
        await commit(
            store, *(Put(Row("k", f"k{n}", b"0", 0, x, x, x)) for n, x in enumerate(names))
        )
        for n, x in enumerate(names):
            for query in (Query("k", parent=x), Query("k", state=x), Query("k", topic=x)):
                assert await keys(store, query) == [f"k{n}"], query

    async def test_filters_combine_and_apply_before_the_limit(self, store: Store) -> None:
        rows = [Row("k", p + s + t, b"0", 0, p, s, t) for p in "ab" for s in "cd" for t in "ef"]
        await commit(store, *map(Put, rows))
        assert await keys(store, Query("k", "b", "c")) == ["bce", "bcf"]
        assert await keys(store, Query("k", "b", "d", "f")) == ["bdf"]
        assert await keys(store, Query("k", state="d", topic="f", limit=1)) == ["adf"]
        assert await keys(store, Query("k", limit=0)) == []

    async def test_a_prefix_is_literal_and_combines_with_filters(self, store: Store) -> None:
        await commit(store, *(Put(Row("k", key, b"0")) for key in (*NAMES, "acme3")))
        await commit(store, Put(Row("k", "acme4", b"0")), scope="acme2")
        await commit(store, Remove("k", "acme3"), Put(Row("k", "acme2", b"0", 1, state="open")))
        for prefix in ("", "acme", "acme ", "A", "acm_", "acm%", "a\\", "\U0001f600", "none"):
            found = await keys(store, Query("k", prefix=prefix))
            assert sorted(found) == sorted(x for x in NAMES if x.startswith(prefix)), prefix
        assert await keys(store, Query("k", state="open", prefix="acme", limit=1)) == ["acme2"]
        assert len(await keys(store, Query("k", prefix="acme", limit=2))) == 2

    async def test_a_rewritten_row_moves_between_listings(self, store: Store) -> None:
        await commit(store, Put(GATE), Put(replace(GATE, key="h")))
        await commit(store, Put(replace(GATE, rev=1, parent="next", state="done", at=GATE.at + 1)))
        assert await keys(store, Query("gate", state="open")) == ["h"]
        assert await keys(store, Query("gate", parent="run")) == ["h"]
        assert await keys(store, Query("gate", "next", "done")) == ["g"]
        assert await keys(store, Query("gate")) == ["h", "g"]

    async def test_a_listing_pages_both_ways_through_ties(self, store: Store) -> None:
        ordered = [(GATE.at + n // 4 * 0.001, f"k{9 - n // 4}{n % 4}") for n in range(14)]
        await commit(store, *(Put(Row("k", key, b"0", at=at)) for at, key in reversed(ordered)))
        for newest_first in (False, True):
            seen: list[tuple[float, str]] = []
            for _ in range(6):
                past = seen[-1] if seen else None
                query = Query("k", newest_first=newest_first, past=past, limit=3)
                seen += [(row.at, row.key) for row in await store.find(SCOPE, query)]
            assert seen == sorted(ordered, reverse=newest_first)

    async def test_a_page_may_start_past_a_row_that_is_gone(self, store: Store) -> None:
        await commit(store, Put(Row("k", "a", b"0", at=1)), Put(Row("k", "c", b"0", at=1)))
        assert await keys(store, Query("k", past=(1, "b"))) == ["c"]
        assert await keys(store, Query("k", past=(1, "b"), newest_first=True)) == ["a"]

    async def test_ties_are_ordered_by_code_point(self, store: Store) -> None:
        names = ["B", "_", "a", "a ", "ab", "z", "\u00e9"]
        await commit(store, *(Put(Row("k", key, b"0")) for key in reversed(names)))
        assert await keys(store, Query("k")) == names
