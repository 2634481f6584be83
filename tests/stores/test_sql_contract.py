"""The store contract on each database, and on PostgreSQL behind a transaction pooler."""

import pytest

from onceward.stores import store_from
from onceward.testing.contract import StoreContract


class TestSqlStores(StoreContract):
    @pytest.fixture(params=["sqlite", "postgres", "pgbouncer", "mysql"])
    def url(self, request):
        return request.getfixturevalue(f"{request.param}_url")

    @pytest.fixture
    async def store(self, url):
        store = store_from(url)
        await store.open()
        yield store
        await store.close()
