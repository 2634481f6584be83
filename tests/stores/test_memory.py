import asyncio

import pytest

from onceward.clock import Clock
from onceward.errors import OncewardError
from onceward.stores.memory import MemoryStore
from onceward.stores.protocol import Append, Release
from onceward.testing.contract import StoreContract
from onceward.testing.contract.helpers import commit, entry, lease_of, positions, take


class TestMemoryStore(StoreContract):
    @pytest.fixture
    async def store(self):
        return MemoryStore()


async def test_leases_follow_the_clock_it_is_given():
    clock = Clock()
    clock.now = lambda: 100.0
    store = MemoryStore(clock)
    await commit(store, take(ttl=30))
    assert await store.claim("worker", ["topic"], 30, 1) == []
    clock.now = lambda: 131.0
    assert (await lease_of(store)).due_in == -1
    assert len(await store.claim("worker", ["topic"], 30, 1)) == 1


async def test_a_commit_lets_other_tasks_run():
    ran = []
    asyncio.get_running_loop().call_soon(ran.append, True)
    await commit(MemoryStore())
    assert ran


async def test_a_release_without_a_fence_is_refused():
    with pytest.raises(OncewardError, match=r"store\.batch_invalid"):
        await commit(MemoryStore(), Release())


def test_one_store_serves_successive_loops():
    store = MemoryStore()

    async def visit(seq):
        await store.open()
        await commit(store, Append("line", [entry(seq)]))
        found = await positions(store)
        await store.close()
        return found

    assert [asyncio.run(visit(seq)) for seq in (1, 2)] == [[1], [1, 2]]
