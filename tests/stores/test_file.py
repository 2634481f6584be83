import asyncio
import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from onceward.errors import OncewardError
from onceward.stores.file import FileStore, log
from onceward.stores.protocol import Append, Drop, Put, Query, Row, Wake
from onceward.testing.contract.helpers import (
    NAMES,
    SCOPE,
    commit,
    entry,
    keys,
    outcomes,
    positions,
)
from tests.support.file_store import contents, files, opened

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and limits")

PRELUDE = """
import asyncio, os, sys
import concurrent.futures.thread, encodings.utf_8_sig
from onceward.errors import OncewardError
from onceward.stores.file import FileStore, log
from onceward.stores.protocol import *

def numbered(n):
    entries = [Entry(n, "run", "step", b"{}")]
    return Batch("acme", [Append("line", entries), Put(Row("k", "count", b"0", n - 1))])

async def main(store):
"""


def spawn(root, body):
    script = PRELUDE + textwrap.indent(textwrap.dedent(body), "    ")
    script += "\nasyncio.run(main(FileStore(sys.argv[1])))"
    return subprocess.Popen(
        [sys.executable, "-uc", script, root], stdout=subprocess.PIPE, text=True
    )


async def code_of(awaitable):
    with pytest.raises(OncewardError) as caught:
        await awaitable
    return caught.value.code


async def test_instances_share_one_state_however_the_path_is_spelled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with opened(tmp_path / "store") as first:
        (tmp_path / "link").symlink_to("store")
        async with opened("link") as second, opened("store/../store/") as third:
            third.listen((hinted := asyncio.Event()).set)
            put = Put(Row("k", "a", b"0"))
            results = await outcomes(commit(x, put, Wake("l", "t")) for x in (first, second, third))
            assert results.count(None) == 1
            await hinted.wait()
            assert await keys(third, Query("k")) == ["a"]


async def test_the_last_close_frees_the_directory_and_the_next_open_reads_the_disk(tmp_path):
    async with opened(tmp_path / "store") as first, opened(tmp_path / "store") as second:
        await first.close()
        await first.close()
        await commit(second, Append("line", [entry(1)]))
        assert await code_of(commit(first)) == "store.closed"
        assert await code_of(positions(first)) == "store.closed"
        assert await code_of(first.compact()) == "store.closed"
    journal = Path(first.locate(SCOPE, "line", "run"))
    journal.write_text(journal.read_text().replace('"step"', '"edited"'))
    async with opened(first.path) as store:
        assert [x.kind for x in await store.load(SCOPE, "line")] == ["edited"]


async def test_instances_on_different_threads_share_a_directory(tmp_path):
    async def write(start):
        async with opened(tmp_path) as store:
            for n in range(start, 41, 4):
                await commit(store, Append("line", [entry(n)]))

    await asyncio.gather(*(asyncio.to_thread(asyncio.run, write(n)) for n in (1, 2, 3, 4)))
    async with opened(tmp_path) as store:
        assert await positions(store) == list(range(1, 41))


async def test_a_second_process_is_refused_until_the_holder_is_killed(tmp_path):
    body = """
        log.COMPACT_AT = 20_000
        await store.open()
        for n in range(1, 10**6):
            await store.commit(numbered(n))
            print(n)
            await asyncio.sleep(0.001)
    """
    with spawn(tmp_path, body) as writer:
        try:
            writer.stdout.readline()
            with pytest.raises(OncewardError) as caught:
                await FileStore(tmp_path).open()
            assert caught.value.code == "store.locked"
            for fact in (str(tmp_path), f":{writer.pid})", "SQLite"):
                assert fact in caught.value.message
            async with opened(
                tmp_path, read_only=True, on_corrupt_read=(bad := []).append
            ) as reader:
                for _ in range(300):
                    acknowledged = int(writer.stdout.readline())
                    streams, rows, _ = await contents(reader)
                    assert (
                        len(streams[SCOPE, "line"]) == rows[SCOPE, "k", "count"].rev >= acknowledged
                    )
            assert bad == []
        finally:
            writer.kill()
        acknowledged += len(writer.stdout.readlines())
    async with opened(tmp_path) as store:
        count = (await store.get(SCOPE, "k", "count")).rev
        assert count - acknowledged in (0, 1)
        assert await store.load(SCOPE, "line") == [entry(n) for n in range(1, count + 1)]


async def test_a_reader_follows_commits_and_compactions_and_writes_nothing(tmp_path):
    async with opened(tmp_path / "store", read_only=True) as reader:
        assert (await positions(reader), os.listdir(tmp_path)) == ([], [])
        async with opened(reader.path) as writer:
            for n in range(1, 7):
                await commit(writer, Append("line", [entry(n)]))
                if n % 3 == 0:
                    await writer.compact()
                assert await positions(reader) == list(range(1, n + 1))
            await commit(writer, Drop("line"))
            assert await positions(reader) == []
        assert await code_of(commit(reader)) == "store.read_only"
        assert await code_of(reader.compact()) == "store.read_only"


@posix
async def test_a_disk_that_takes_no_more_refuses_and_then_goes_on(tmp_path):
    body = """
        import resource
        await store.open()
        hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, hard))
        try:
            for n in range(1, 100):
                await store.commit(numbered(n))
        except OncewardError as error:
            print(error.code, n)
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
        await store.commit(numbered(n))
        os._exit(0)
    """
    code, last = spawn(tmp_path, body).communicate()[0].split()
    assert code == "store.full"
    async with opened(tmp_path, on_corrupt_read=(damage := []).append) as store:
        assert await positions(store) == list(range(1, int(last) + 1))
    assert damage == []


@posix
async def test_a_read_only_directory_can_be_read_but_not_written(tmp_path):
    async with opened(tmp_path / "store") as store:
        await commit(store, Append("line", [entry(1)]))
    for path in (store.path, *store.path.rglob("*")):
        path.chmod(0o555)
    # Root ignores permissions, so the child gives it up, inside the store: tmp_path is private.
    body = """
        os.chdir(store.path)
        if os.getuid() == 0:
            os.setuid(65534)
        reader = FileStore(".", read_only=True)
        store.path = reader.path = type(store.path)(".")
        try:
            await store.open()
        except OncewardError as error:
            print(error.code)
        await reader.open()
        print(len(await reader.load("acme", "line")))
    """
    before = files(store.path)
    assert spawn(store.path, body).communicate()[0].split() == ["store.read_only", "1"]
    assert files(store.path) == before


async def test_a_file_in_place_of_the_directory_is_refused(tmp_path):
    (tmp_path / "runs.db").write_text("mine")
    for read_only in (False, True):
        with pytest.raises(OncewardError, match="is a directory"):
            await FileStore(tmp_path / "runs.db", read_only=read_only).open()
    assert files(tmp_path) == {"runs.db": b"mine"}


@posix
async def test_files_are_private_to_their_owner(tmp_path):
    async with opened(tmp_path / "new" / "store") as store:
        await commit(store, Append("line", [entry(1)]))
    modes = {(p.is_dir(), p.stat().st_mode & 0o777) for p in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


async def test_names_neither_escape_nor_collide_where_case_is_ignored(tmp_path):
    names = [*NAMES, "../../../outside", "/tmp/outside", ".", "", "CON", "con"]
    async with opened(tmp_path / "store") as store:
        for name in names:
            await commit(store, Append("line", [entry(1)]), scope=name)
            await commit(store, Append(name, [entry(1, name)]), scope="fixed")
    assert os.listdir(tmp_path) == ["store"]
    journals = [Path(name) for name in files(store.path / "journals")]
    assert len({str(path).casefold() for path in journals}) == 2 * len(names)
    for path in journals:
        assert len(path.parts) == 2 and str(path).isascii() and path.parts[0] not in ("con", "nul")


@pytest.mark.skipif(not shutil.which("jq"), reason="install jq")
async def test_jq_reads_a_journal_as_soon_as_it_is_committed(tmp_path):
    def jq(program, path):
        return json.loads(subprocess.check_output(["jq", "-s", program, path]))

    async with opened(tmp_path) as store:
        await commit(store, Append("line", [entry(1, "a", b'{"x":1}'), entry(2, "b", b'{"x":2}')]))
        await commit(store, Put(Row("k", "a", b'{"y":3}')))
        assert jq("map([.seq, .data.x])", store.locate(SCOPE, "line", "b")) == [[2, 2]]
        assert jq(".[1].changes[0].data.y", tmp_path / "ledger.jsonl") == 3
    assert jq('map(select(.op == "row").data.y)', tmp_path / "snapshot.jsonl") == [3]


async def test_dropped_data_leaves_the_disk(tmp_path):
    async with opened(tmp_path) as store:
        await commit(store, Append("line", [entry(1, data=b'"private"')]))
        await commit(store, Drop("line"))
        assert not os.path.exists(store.locate(SCOPE, "line", "run"))
    assert b"private" not in b"".join(files(tmp_path).values())


async def test_a_long_ledger_is_compacted(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "COMPACT_AT", 1000)
    async with opened(tmp_path) as store:
        for rev in range(100):
            await commit(store, Put(Row("k", "a", b"0", rev)))
            assert (tmp_path / "ledger.jsonl").stat().st_size < 1500


async def test_data_that_would_break_a_line_is_kept_or_refused_alone(tmp_path):
    odd = [
        b"NaN",
        b"",
        b'1},{"op":"x"',
        b"1\n2",
        *(b"[" * n + b"]" * n for n in range(900, 1010, 3)),
    ]
    bad = [Row("k", "a", b'"\xff"'), Row("k", "a", b"0", at=float("nan")), Row("k", "\ud800", b"0")]
    async with opened(tmp_path) as store:
        await commit(store, *(Put(Row("k", str(n), x, at=n)) for n, x in enumerate(odd)))
        for row in bad:
            assert await code_of(commit(store, Put(row))) == "store.batch_invalid"
        async with opened(tmp_path, read_only=True) as reader:
            assert [row.data for row in await reader.find(SCOPE, Query("k"))] == odd
