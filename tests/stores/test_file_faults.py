"""A fault at every call that changes the disk. The memory store says what must survive."""

import asyncio
import errno
import itertools
import os
import stat

import pytest

from onceward.clock import Clock
from onceward.errors import OncewardError
from onceward.stores.file import FileStore, disk, log
from onceward.stores.memory import MemoryStore
from onceward.stores.protocol import (
    Append,
    Batch,
    Drop,
    Forget,
    Put,
    Release,
    Remove,
    Row,
    Wake,
)
from onceward.testing.contract.helpers import commit, entry, positions, take
from tests.support.file_store import contents, files, opened

CLOCK = Clock()
CLOCK.now = lambda: 1000.0

BATCHES = [
    Batch("a", [take(), Put(Row("run", "r1", b"1")), Append("line", [entry(1, "r1")])]),
    Batch("a", [Append("line", [entry(2, "r1"), entry(3, "r1")])], ("line", 1)),
    Batch("b", [Append("x", [entry(1)]), Append("y", [entry(1)]), Wake("x", "topic")]),
    Batch("a", [Put(Row("run", "r1", b"2", 1)), Append("line", [entry(4, "r2")])], ("line", 1)),
    Batch("a", [Drop("line", "r1", frozenset({2})), Remove("run", "r1"), Release(5)], ("line", 1)),
    Batch("b", [Drop("x"), Append("x", [entry(1, "again", b"2")]), Put(Row("k", "k", b"0"))]),
    Batch("a", [take(epoch=1), Append("line", [entry(5, "r2")])]),
    Batch("a", [Drop("line", "r2"), Forget()], ("line", 2)),
    Batch("b", [Append("y", [entry(2)]), Put(Row("k", "k", b"1", 1))]),
]


class Tap:
    """Stands in for `os`, and calls `before(name, *arguments)` ahead of each change."""

    def __init__(self, before):
        self.before = before

    def __getattr__(self, name):
        real = getattr(os, name)
        if name not in ("open", "write", "fsync", "replace", "ftruncate", "unlink"):
            return real

        def call(*arguments):
            self.before(name, *arguments)
            return real(*arguments)

        return call


class Platter:
    """What a power cut is sure to leave: each file, and each directory, as last synced."""

    def __init__(self, root):
        self.root = root
        self.data, self.entries = {}, {}
        self.pinned = []

    def sync(self, fd):
        inode = os.fstat(fd).st_ino
        paths = [self.root.parent, *self.root.parent.rglob("*")]
        (path,) = [p for p in paths if p.stat().st_ino == inode]
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            self.entries[path] = {p: p.stat().st_ino for p in path.iterdir()}
            # An open file's inode is never given to another.
            self.pinned += [os.open(p, os.O_RDONLY) for p in path.iterdir()]
        else:
            self.data[inode] = path.read_bytes()
            self.pinned.append(os.dup(fd))

    def synced_names(self, folder):
        found = {}
        for path, inode in self.entries.get(folder, {}).items():
            if path.is_dir():
                found |= self.synced_names(path)
            else:
                found[str(path.relative_to(self.root))] = self.data.get(inode, b"")
        return found

    def wrecks(self, name, *arguments):
        """The directories that a crash during this call could leave."""
        now = files(self.root)
        inodes = {x: (self.root / x).stat().st_ino for x in now}
        yield now
        yield self.synced_names(self.root.parent)
        yield {x: self.data.get(inode, b"") for x, inode in inodes.items()}
        if name == "write":
            fd, data = arguments
            (target,) = [x for x, inode in inodes.items() if inode == os.fstat(fd).st_ino]
            for cut in (len(data) // 2, len(data) - 1):
                yield now | {target: now[target] + bytes(data[:cut])}


@pytest.fixture(autouse=True)
def frequent_compaction(monkeypatch):
    monkeypatch.setattr(log, "COMPACT_AT", 600)


@pytest.fixture
async def history():
    """The contents after each number of batches."""
    model = MemoryStore(CLOCK)
    states = [await contents(model)]
    for batch in BATCHES:
        await model.commit(batch)
        states.append(await contents(model))
    return states


def lay_out(root, wreck):
    for name, data in wreck.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


async def recovered(root):
    """What a directory holds. It must agree with itself, report nothing, and take new writes."""
    damage = []
    options = {"on_corrupt_read": damage.append, "fsync": False}
    async with opened(root, read_only=True, **options) as reader:
        found = await contents(reader)
    async with opened(root, **options) as store:
        assert await contents(store) == found
        await commit(store, Append("probe", [entry(1)]))
    async with opened(root, **options) as store:
        assert await positions(store, "probe") == [1]
        await commit(store, Drop("probe"))
        assert await contents(store) == found
    assert damage == []
    assert not [name for name in files(root) if name.endswith(".tmp")]
    return found


async def crashes(root, monkeypatch, work):
    """Run `work(progress)`. Returns each distinct wreck, with the progress made by then."""
    platter, progress, wrecks = Platter(root), [], {}
    for path in (root.parent, *root.parent.rglob("*")):
        platter.sync(fd := os.open(path, os.O_RDONLY))
        os.close(fd)

    def before(name, *arguments):
        for wreck in platter.wrecks(name, *arguments):
            wrecks[len(progress), tuple(sorted(wreck.items()))] = None
        if name == "fsync":
            platter.sync(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(disk, "os", Tap(before))
        await work(progress)
        before("end")
    for fd in platter.pinned:
        os.close(fd)
    return [(done, dict(wreck)) for done, wreck in wrecks]


async def test_a_crash_at_any_call_keeps_every_acknowledged_batch_and_no_half(
    tmp_path, monkeypatch, history
):
    root = tmp_path / "live" / "store"
    root.parent.mkdir()

    async def work(progress):
        async with opened(root, clock=CLOCK) as store:
            for batch in BATCHES:
                await store.commit(batch)
                progress.append(batch)

    wrecks = await crashes(root, monkeypatch, work)
    assert {done for done, _ in wrecks} == set(range(len(BATCHES) + 1))
    assert len({wreck.get("snapshot.jsonl") for _, wreck in wrecks}) > 4, "too few compactions"
    for n, (done, wreck) in enumerate(wrecks):
        assert await recovered(lay_out(tmp_path / str(n), wreck)) in history[done : done + 2], n


async def test_a_crash_during_recovery_loses_nothing(tmp_path, monkeypatch, history):
    monkeypatch.setattr(log, "COMPACT_AT", 10**9)
    async with opened(tmp_path / "first", clock=CLOCK) as store:
        for n, batch in enumerate(BATCHES):
            await store.commit(batch)
            if n == 2:
                await store.compact()
        killed = files(store.path)
    killed["ledger.jsonl"] += b'{"op":"commit","n":10,"chan'
    root = lay_out(tmp_path / "live" / "store", killed)

    async def work(progress):
        async with opened(root):
            pass

    wrecks = await crashes(root, monkeypatch, work)
    assert len(wrecks) > 10
    for n, (_, wreck) in enumerate(wrecks):
        assert await recovered(lay_out(tmp_path / str(n), wreck)) == history[-1], n


class Outage:
    """Fails `length` calls in a row, from call number `start`. A failing write is half done."""

    def __init__(self, start, length, code):
        self.failing, self.code = range(start, start + length), code
        self.calls, self.hit = 0, []

    def __call__(self, name, *arguments):
        self.calls += 1
        if self.calls - 1 in self.failing:
            self.hit.append(name)
            if name == "write":
                os.write(arguments[0], arguments[1][: len(arguments[1]) // 2])
            raise OSError(self.code, os.strerror(self.code))


@pytest.mark.parametrize(
    ("code", "length", "expected"),
    [(errno.ENOSPC, 1, {"store.full"}), (errno.EIO, 3, {"store.failed", "store.unavailable"})],
)
async def test_an_error_at_any_call_loses_nothing_and_the_store_goes_on(
    tmp_path, monkeypatch, history, code, length, expected
):
    failed, codes = set(), set()
    for start in itertools.count():
        outage = Outage(start, length, code)
        store = FileStore(tmp_path / str(start), clock=CLOCK)
        with monkeypatch.context() as patch:
            patch.setattr(disk, "os", Tap(outage))
            for done, batch in enumerate([None, *BATCHES]):
                for _ in range(length + 1):
                    try:
                        await (store.commit(batch) if batch else store.open())
                        break
                    except OncewardError as error:
                        codes.add(error.code)
                        assert not batch or await contents(store) == history[done - 1]
                assert await contents(store) == history[done]
            await store.close()
        assert await recovered(store.path) == history[-1], start
        failed.update(outage.hit)
        if not outage.hit:
            break
    assert failed == {"open", "write", "fsync", "replace", "ftruncate", "unlink"}
    assert codes == expected


async def test_a_failed_compaction_fails_no_commit(tmp_path, monkeypatch, history, caplog):
    def no_renames(name, *_):
        if name == "replace":
            raise OSError(errno.ENOSPC, "No space left on device")

    async with opened(tmp_path, clock=CLOCK) as store:
        monkeypatch.setattr(disk, "os", Tap(no_renames))
        for batch in BATCHES:
            await store.commit(batch)
    assert "Could not compact" in caplog.text
    async with opened(tmp_path) as store:
        assert await contents(store) == history[-1]
    monkeypatch.undo()
    assert await recovered(tmp_path) == history[-1]


async def test_memory_changes_only_once_the_append_is_synced(tmp_path, monkeypatch):
    loop, seen = asyncio.get_running_loop(), []

    def look(name, *_):
        if name == "fsync" and not seen:
            seen.append(asyncio.run_coroutine_threadsafe(positions(store), loop).result())

    async with opened(tmp_path) as store:
        with monkeypatch.context() as patch:
            patch.setattr(disk, "os", Tap(look))
            await commit(store, Append("line", [entry(1)]))
        assert (seen, await positions(store)) == ([[]], [1])


async def test_waiting_appends_to_many_runs_share_one_sync(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "COMPACT_AT", 10**9)
    loop, syncs, waiting = asyncio.get_running_loop(), [], []

    async def enqueue():
        waiting.extend(
            commit(store, Append(f"s{n}", [entry(1)]), fence=("line", 1)) for n in range(50)
        )

    def count(name, *_):
        if name == "fsync":
            syncs.append(name)
            if not waiting:
                asyncio.run_coroutine_threadsafe(enqueue(), loop).result()

    async with opened(tmp_path) as store:
        await commit(store, take(), Append("line", [entry(1)]))
        monkeypatch.setattr(disk, "os", Tap(count))
        await commit(store, Append("line", [entry(2)]), fence=("line", 1))
        await asyncio.gather(*waiting)
        assert (len(waiting), len(syncs)) == (50, 2)


async def test_fsync_is_off_only_while_every_instance_asked_for_that(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(disk, "os", Tap(lambda name, *_: calls.append(name)))
    async with opened(tmp_path, fsync=False) as store:
        await commit(store, Append("line", [entry(1)]))
        await store.compact()
        assert "write" in calls and "fsync" not in calls
        async with opened(tmp_path) as careful:
            await commit(careful, Append("line", [entry(2)]))
        assert "fsync" in calls
