"""What a store promises about streams."""

from __future__ import annotations

import asyncio
import json

import pytest

from onceward.errors import OncewardError
from onceward.stores.protocol import MAX_ENTRY_BYTES, Append, Drop, Entry, Store
from onceward.testing.contract.helpers import (
    NAMES,
    SCOPE,
    SPLITS,
    VALUES,
    commit,
    entry,
    positions,
    text_of_size,
)


class StreamContract:
    async def test_a_missing_stream_is_empty(self, store: Store) -> None:
        await commit(store, Append("line", []), Drop("other"))
        assert await store.load(SCOPE, "line") == []
        assert await store.load(SCOPE, "other") == []

    async def test_entries_load_in_order_of_position(self, store: Store) -> None:
        await commit(store, Append("line", [entry(10, "a"), entry(2, "b")]))
        await commit(store, Append("line", [entry(1, "b"), entry(9, "a"), entry(2**40, "a")]))
        loaded = [(e.seq, e.part) for e in await store.load(SCOPE, "line") if e.kind == "step"]
        assert loaded == [(1, "b"), (2, "b"), (9, "a"), (10, "a"), (2**40, "a")]

    async def test_a_load_pages_by_position(self, store: Store) -> None:
        await commit(store, Append("line", [entry(n) for n in range(1, 6)]))
        assert await store.load(SCOPE, "line", after=3) == [entry(4), entry(5)]
        assert await store.load(SCOPE, "line", after=1, limit=2) == [entry(2), entry(3)]
        assert await store.load(SCOPE, "line", limit=1) == [entry(1)]
        assert await store.load(SCOPE, "line", limit=0) == []
        assert await store.load(SCOPE, "line", after=5) == []

    async def test_appending_a_taken_position_changes_nothing(self, store: Store) -> None:
        first, rival = entry(1, data=b"1"), Entry(1, "other", "other", b"2")
        await commit(store, Append("line", [first, rival]))
        await commit(store, Append("line", [first]))
        await commit(store, Append("line", [rival, entry(2)]))
        assert await store.load(SCOPE, "line") == [first, entry(2)]

    async def test_a_retry_that_races_its_original_leaves_one_entry(self, store: Store) -> None:
        await asyncio.gather(*(commit(store, Append("line", [entry(1)])) for _ in range(8)))
        assert await store.load(SCOPE, "line") == [entry(1)]

    async def test_a_long_append_lands_whole(self, store: Store) -> None:
        await commit(store, Append("line", [entry(n) for n in range(1, 12_001)]))
        assert await positions(store) == list(range(1, 12_001))

    async def test_entry_data_comes_back_as_equal_json(self, store: Store) -> None:
        await commit(store, Append("line", [entry(n, data=v) for n, v in enumerate(VALUES, 1)]))
        loaded = await store.load(SCOPE, "line")
        assert {type(e.data) for e in loaded} == {bytes}
        assert [json.loads(e.data) for e in loaded] == [json.loads(v) for v in VALUES]

    async def test_a_loaded_list_is_the_callers_own(self, store: Store) -> None:
        await commit(store, Append("line", [entry(1)]))
        (await store.load(SCOPE, "line")).clear()
        assert await positions(store) == [1]

    async def test_an_entry_at_the_cap_is_stored(self, store: Store) -> None:
        data = text_of_size(MAX_ENTRY_BYTES)
        await commit(store, Append("line", [entry(1, data=data)]))
        (loaded,) = await store.load(SCOPE, "line")
        intact = json.loads(loaded.data) == json.loads(data)
        assert intact

    async def test_an_entry_over_the_cap_refuses_its_batch(self, store: Store) -> None:
        big = entry(2, data=text_of_size(MAX_ENTRY_BYTES + 1))
        with pytest.raises(OncewardError) as caught:
            await commit(store, Append("line", [entry(1), big]))
        assert caught.value.code == "workflow.journal_oversize"
        for fact in (str(MAX_ENTRY_BYTES + 1), str(MAX_ENTRY_BYTES), "line#2"):
            assert fact in caught.value.message
        assert await positions(store) == []

    async def test_scopes_and_streams_are_matched_exactly(self, store: Store) -> None:
        pairs = [*((x, "line") for x in NAMES), *((SCOPE, x) for x in NAMES), *SPLITS]
        for n, (scope, stream) in enumerate(pairs):
            await commit(store, Append(stream, [entry(1, data=b"%d" % n)]), scope=scope)
        for n, (scope, stream) in enumerate(pairs):
            assert await store.load(scope, stream) == [entry(1, data=b"%d" % n)], (scope, stream)
        assert await store.load("acm", "line") == []

    async def test_parts_and_kinds_are_kept_and_matched_exactly(self, store: Store) -> None:
        entries = [Entry(n, name, name, b"{}") for n, name in enumerate(NAMES, 1)]
        await commit(store, Append("line", entries))
        while entries:
            assert await store.load(SCOPE, "line") == entries
            await commit(store, Drop("line", entries.pop(0).part))

    async def test_a_drop_empties_one_stream_of_one_scope(self, store: Store) -> None:
        both = [Append(x, [entry(1, "a"), entry(2, "b")]) for x in ("line", "line2")]
        await commit(store, *both)
        await commit(store, *both, scope="acme2")
        await commit(store, Drop("line"))
        assert await positions(store) == []
        assert await positions(store, "line2") == [1, 2]
        assert await positions(store, scope="acme2") == [1, 2]

    async def test_a_drop_spares_what_it_is_told_to_keep_and_leaves_no_gap(
        self, store: Store
    ) -> None:
        await commit(store, Append("line", [entry(n, p) for n, p in enumerate("aaabba", 1)]))
        await commit(store, Drop("line", "a", frozenset({2, 99})))
        assert await store.load(SCOPE, "line") == [entry(2, "a"), entry(4, "b"), entry(5, "b")]
        await commit(store, Drop("line", keep=frozenset({5})))
        assert await store.load(SCOPE, "line") == [entry(5, "b")]

    async def test_a_dropped_position_can_be_written_again(self, store: Store) -> None:
        again = entry(1, "b", b"2")
        await commit(
            store, Append("line", [entry(1), entry(2)]), Drop("line"), Append("line", [again])
        )
        assert await store.load(SCOPE, "line") == [again]

    async def test_a_locator_is_text_or_nothing(self, store: Store) -> None:
        await commit(store, Append("line", [entry(1)]))
        locator = store.locate(SCOPE, "line", "run")
        assert locator is None or (isinstance(locator, str) and locator)

    async def test_an_id_shaped_like_a_path_traversal_has_no_locator(self, store: Store) -> None:
        for unsafe in ("..", "../x", "../../etc/passwd", "/etc/passwd", "..\\x", "a/../../b"):
            assert store.locate(SCOPE, "line", unsafe) is None, unsafe
            assert store.locate(SCOPE, unsafe, unsafe) is None, unsafe
