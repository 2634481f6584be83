"""Helpers for the file store's tests."""

import contextlib

from onceward.stores.file import FileStore


@contextlib.asynccontextmanager
async def opened(path, **options):
    store = FileStore(path, **options)
    await store.open()
    try:
        yield store
    finally:
        await store.close()


async def contents(store):
    """Everything in a memory or file store, in every scope."""
    state = await store._current()
    return {k: list(v) for k, v in state.streams.items()}, dict(state.rows), dict(state.leases)


def files(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}
