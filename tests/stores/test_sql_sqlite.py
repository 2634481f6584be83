import asyncio
import json
import os
import re
import sqlite3
from contextlib import closing

import pytest

from onceward.errors import OncewardError
from onceward.stores import store_from
from onceward.stores.protocol import Append, Put, Query, Release, Remove, Row, Unavailable
from onceward.stores.sql import sqlite
from onceward.stores.sql.compression import Compressor
from onceward.testing.contract.helpers import PATIENCE, SCOPE, commit, entry, positions, take


@pytest.fixture
async def store(tmp_path):
    store = store_from(tmp_path / "new" / "store.db")
    await store.open()
    yield store
    await store.close()


def on_writer(store, sql):
    return store._write(lambda db: db.fetch(sql))


async def trace(store):
    statements = []

    async def install(db):
        db.raw.set_trace_callback(statements.append)

    await store._write(install)
    await store._read(install)
    return statements


def noise(seq):
    return Append("line", [entry(seq, data=f'"{os.urandom(4000).hex()}"'.encode())])


async def test_a_batch_that_cannot_be_encoded_fails_alone(store):
    bad = Append("line", [entry(2, data="not bytes" * 50)])
    outcomes = await asyncio.gather(
        commit(store, noise(1)), commit(store, bad), return_exceptions=True
    )
    assert (outcomes[0], outcomes[1].code, await positions(store)) == (None, "store.failed", [1])


async def test_commits_are_synced_to_a_write_ahead_log(store):
    assert await on_writer(store, "PRAGMA journal_mode") == [("wal",)]
    assert await on_writer(store, "PRAGMA synchronous") == [(2,)]


async def test_only_a_holder_of_the_write_lock_checkpoints(tmp_path, opened, monkeypatch):
    """SQLite before 3.51.3 can lose a commit that comes just as a checkpoint begins."""

    def connect(path):
        raw = real_connect(path)
        automatic.append(raw.execute("PRAGMA wal_autocheckpoint").fetchone()[0])
        raw.set_trace_callback(lambda sql: "wal_checkpoint" in sql and try_to_write(path))
        return raw

    def try_to_write(path):
        with closing(sqlite3.connect(path, timeout=0)) as rival:
            try:
                rival.execute("BEGIN IMMEDIATE")
                rival_outcomes.append("wrote")
            except sqlite3.OperationalError as error:
                rival_outcomes.append(error.sqlite_errorname)

    real_connect, automatic, rival_outcomes = sqlite._connect, [], []
    monkeypatch.setattr(sqlite, "_connect", connect)
    store = await opened(tmp_path / "store.db")
    for seq in range(1, 3 * sqlite.CHECKPOINT_WRITES):
        await commit(store, noise(seq))
    assert rival_outcomes == ["SQLITE_BUSY"] * 3
    assert set(automatic) == {0}


@pytest.mark.parametrize(("commits", "size"), [(600, 1), (40, 100)])
async def test_the_log_stays_short_under_two_writers(tmp_path, opened, monkeypatch, commits, size):
    async def write(store, first):
        for seq in range(first, commits * size, 2 * size):
            await commit(store, *(noise(seq + n) for n in range(size)))
            sizes.append((tmp_path / "store.db-wal").stat().st_size)

    monkeypatch.setattr(sqlite, "WAL_BYTES", 2**20)
    (tmp_path / "link.db").symlink_to(tmp_path / "store.db")
    sizes, stores = [], [await opened(tmp_path / "link.db") for _ in range(2)]
    await asyncio.gather(write(stores[0], 0), write(stores[1], size))
    assert len(await positions(stores[0])) == commits * size - 1
    assert max(sizes) < 5 * 2**20


async def test_files_are_private_to_their_owner(store):
    await commit(store, take())
    modes = {file.name: file.stat().st_mode & 0o777 for file in store.path.parent.iterdir()}
    assert modes == dict.fromkeys(["store.db", "store.db-wal", "store.db-shm"], 0o600)
    assert store.path.parent.stat().st_mode & 0o777 == 0o700


async def test_reading_a_missing_store_creates_nothing(tmp_path):
    store = store_from(tmp_path / "new" / "store.db", read_only=True)
    await store.open()
    assert await store.find(SCOPE, Query("run")) == []
    with pytest.raises(OncewardError, match=r"store\.read_only"):
        await commit(store, take())
    await store.close()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("trouble", "cure", "code"),
    [
        ("max_page_count = 1", "max_page_count = 100000", "store.full"),
        ("query_only = ON", "query_only = OFF", "store.read_only"),
    ],
)
async def test_a_failed_write_loses_nothing_and_can_be_retried(store, trouble, cure, code):
    await commit(store, noise(1))
    await on_writer(store, f"PRAGMA {trouble}")
    for writes in ([noise(2)], [take(), noise(2)]):
        with pytest.raises(OncewardError, match=code):
            await commit(store, *writes)
    assert await positions(store) == [1]
    await on_writer(store, f"PRAGMA {cure}")
    await commit(store, take(), noise(2))
    assert await positions(store) == [1, 2]


async def test_a_crowd_of_writes_that_all_fail_at_once_is_told(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "QUICK_SECONDS", 60)
    store = store_from(tmp_path / "store.db")
    await store.open()
    await on_writer(store, "PRAGMA query_only = ON")
    commits = [commit(store, take(f"line{n}")) for n in range(500)]
    await asyncio.wait(commits, timeout=PATIENCE)
    assert {committed.exception().code for committed in commits} == {"store.read_only"}
    await store.close()


async def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("Dear diary. " * 100)
    with pytest.raises(OncewardError, match=r"store\.damaged"):
        await store_from(path).open()
    assert path.read_text() == "Dear diary. " * 100


async def test_a_folder_is_refused(tmp_path):
    with pytest.raises(OncewardError, match="is a folder"):
        await store_from(tmp_path).open()


async def test_a_flipped_bit_in_a_compressed_entry_is_noticed(store):
    await commit(store, noise(1))
    with closing(sqlite3.connect(store.path)) as db, db:
        data = bytearray(db.execute("SELECT data FROM onceward_entries").fetchone()[0])
        data[2000] ^= 1
        db.execute("UPDATE onceward_entries SET data = ?", [data])
    with pytest.raises(OncewardError, match=r"store\.damaged"):
        await positions(store)


def test_frames_of_format_one_stay_readable():
    frame = bytes.fromhex(
        "28b52ffd24ec4d030004055050564b48524936534c6c45356b734666584b636f70656e61693a6770742d3522"
        "2c223739383835383236392e363936333534343330313231376165393132373336313465306662376466653831"
        "227d0700095b00b15c1457ee4c965cbfec14b78a6a5f13730da70de650"
    )
    (found,) = Compressor().entries([(1, "run", "sent", frame)])
    assert json.loads(found.data)["usage"]["input_tokens"] == 3012


async def test_a_stuck_rival_is_reported_while_reads_go_on(store, monkeypatch):
    monkeypatch.setattr(sqlite, "BUSY_SECONDS", 0.02)
    with closing(sqlite3.connect(store.path, isolation_level=None)) as rival:
        rival.execute("BEGIN IMMEDIATE")
        with pytest.raises(Unavailable, match="another process"):
            await commit(store, noise(1))
        assert await positions(store) == []


async def test_two_hundred_runs_share_a_few_statements(store):
    async def run(line):
        await commit(store, take(line), Put(Row("run", line, b"1")))
        await commit(store, Append(line, [entry(1)]), fence=(line, 1))
        await commit(store, Put(Row("run", line, b"2", 1)), Release(), fence=(line, 1))

    statements = await trace(store)
    await asyncio.gather(*(run(f"line{n}") for n in range(200)))
    # Alone, each run would take 13.
    assert len(statements) <= 4 * 13


async def test_no_query_scans_or_sorts_a_table(store):
    statements = await trace(store)
    await commit(store, take(), take("other"), Put(Row("run", "a", b"1")))
    await commit(store, noise(1), fence=("line", 1))
    await commit(store, Remove("run", "a"), Release(0), fence=("line", 1))
    await store.claim("me", ["topic", "other"], 5, 10, SCOPE, ["busy"])
    await store.held("")
    await store.held("m")
    await store.find(SCOPE, Query("run", prefix="a", limit=2))
    await positions(store)
    await store.snapshot(SCOPE, "line", [Query("run", "line", newest_first=True, limit=1)])
    for filters in ({}, {"state": "s"}, {"parent": "p"}, {"parent": "p", "state": "s"}):
        await store.find(SCOPE, Query("run", newest_first=True, past=(1, "a"), limit=5, **filters))
    with closing(sqlite3.connect(store.path)) as db:
        plans = [
            " | ".join(step[3] for step in db.execute(f"EXPLAIN QUERY PLAN {sql}"))
            for sql in statements
        ]
    assert [plan for plan in plans if re.search("SCAN onceward_(?!meta)|TEMP B-TREE", plan)] == []
    indexes = [plan.split("onceward_rows_")[1].split()[0] for plan in plans[-4:]]
    assert indexes == ["listed", "state", "parent", "parent"]
