import pytest

from onceward.stores.file import FileStore
from onceward.testing.contract import StoreContract
from tests.support.file_store import contents, opened


class TestFileStore(StoreContract):
    @pytest.fixture
    async def store(self, tmp_path):
        store = FileStore(tmp_path / "store")
        await store.open()
        yield store
        # Whatever a test left in memory must also come back from the ledger, and the snapshot.
        await store.open()
        expected = await contents(store)
        for _ in ("ledger", "snapshot"):
            damage = []
            async with opened(store.path, read_only=True, on_corrupt_read=damage.append) as reader:
                same = await contents(reader) == expected
            await store.close()
            assert same
            assert damage == []
