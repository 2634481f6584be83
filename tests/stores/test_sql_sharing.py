"""Several processes on one database, its formats, and a server that fails under them."""

import asyncio
import random
import sys
from contextlib import suppress
from functools import partial

import pytest

from onceward.errors import OncewardError
from onceward.stores import store_from
from onceward.stores.protocol import (
    Append,
    Conflict,
    LeaseLost,
    Put,
    Query,
    Release,
    Row,
    Unavailable,
    Wake,
)
from onceward.stores.sql import postgres, queries, schema
from onceward.testing.contract.helpers import (
    PATIENCE,
    SCOPE,
    commit,
    entry,
    lease_of,
    positions,
    take,
)
from tests.support.databases import PASSWORD

LINES = [f"line{n}" for n in range(6)]
TASKS, ROUNDS = 4, 8


@pytest.fixture(params=["sqlite", "postgres", "pgbouncer", "mysql"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=["postgres", "mysql"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
def server_url(server):
    with server.database() as url:
        yield url


async def contend(url, seed):
    """One process's work: raise shared counters and wake shared lines, in clashing orders."""

    async def bump(lines):
        rows = [await store.get(SCOPE, "count", x) or Row("count", x, b"0") for x in lines]
        puts = [Put(Row("count", x.key, b"%d" % (int(x.data) + 1), x.rev)) for x in rows]
        await commit(store, *puts, *(Wake(line, "topic") for line in lines))

    async def task():
        for _ in range(ROUNDS):
            while True:
                with suppress(Conflict):
                    await bump(chance.sample(LINES, 2))
                    break

    chance, store = random.Random(seed), store_from(url)
    print(flush=True)
    sys.stdin.readline()
    await store.open()
    await asyncio.gather(*(task() for _ in range(TASKS)))
    await store.close()


async def test_processes_that_create_and_fight_over_a_store_lose_no_update(url, opened, request):
    pipes = dict.fromkeys(["stdin", "stdout"], asyncio.subprocess.PIPE)
    command = [sys.executable, "-m", "tests.stores.test_sql_sharing", url]
    root = request.config.rootpath
    rivals = [await asyncio.create_subprocess_exec(*command, n, cwd=root, **pipes) for n in "123"]
    await asyncio.gather(*(rival.stdout.readline() for rival in rivals))
    await asyncio.gather(*(rival.communicate(b"\n") for rival in rivals))
    assert [rival.returncode for rival in rivals] == [0, 0, 0]
    store = await opened(url)
    counts = [int((await store.get(SCOPE, "count", line)).data) for line in LINES]
    assert sum(counts) == 3 * TASKS * ROUNDS * 2
    assert [(await lease_of(store, line)).signals for line in LINES] == counts
    if url.startswith("postgres"):
        assert "deadlock" not in request.getfixturevalue("postgres_server").log()


async def test_rival_connections_never_claim_the_same_line(url, opened):
    async def drain(store):
        taken = []
        while more := await store.claim("me", ["topic"], 600, 7):
            taken += [lease.line for lease in more]
        return taken

    stores = [await opened(url) for _ in range(3)]
    lines = sorted(f"line{n}" for n in range(200))
    await commit(stores[0], *(Wake(line, "topic") for line in lines))
    assert sorted(x for taken in await asyncio.gather(*map(drain, stores)) for x in taken) == lines


async def test_no_append_lands_after_a_rival_connection_steals_the_line(url, opened):
    async def write(line):
        with pytest.raises(LeaseLost):
            for seq in range(1, 10**6):
                await commit(owner, Append(line, [entry(seq)]), fence=(line, 1))

    owner, thief = await opened(url), await opened(url)
    for line in (f"line{n}" for n in range(15)):
        await commit(owner, take(line))
        writer = asyncio.create_task(write(line))
        await asyncio.sleep(0.002)
        await commit(thief, take(line, 1, "thief", steal=True))
        at_takeover = await positions(thief, line)
        await writer
        assert await positions(thief, line) == at_takeover


async def expect_hints(listener, waker):
    """Wake once the listener's opening hint has come, so that only the wake explains the next."""
    hints = asyncio.Queue()
    listener.listen(lambda: hints.put_nowait(None))
    async with asyncio.timeout(PATIENCE):
        await hints.get()
        await commit(waker, Wake("line", "topic"))
        await hints.get()
    return hints


async def test_a_wake_reaches_a_listener_on_another_connection(url, opened):
    listener = await opened(url)
    await expect_hints(listener, await opened(url))
    assert (await lease_of(listener)).signals == 1


async def test_a_lease_that_changed_behind_a_stores_back_is_judged_as_it_stands(url, opened):
    owner, rival = await opened(url), await opened(url)
    await commit(owner, take())
    await commit(rival, Wake("line"))
    with pytest.raises(Conflict):
        await commit(owner, Put(Row("run", "a", b"1")), Release(None, 0), fence=("line", 1))
    assert await rival.get(SCOPE, "run", "a") is None
    await commit(rival, Wake("line"))
    await commit(owner, Release(), fence=("line", 1))
    assert (await lease_of(rival)).signals == 2
    await commit(rival, take("line", 1, "rival"))
    with pytest.raises(Conflict):
        await commit(owner, take("line", 1))
    await commit(rival, Release(), fence=("line", 2))
    await commit(owner, Wake("line"))
    lease = await lease_of(rival)
    assert (lease.epoch, lease.holder, lease.signals) == (2, "", 3)
    assert lease.due_in <= 0


async def test_a_lease_that_was_seen_expired_and_then_renewed_is_kept(url, opened):
    owner, rival = await opened(url), await opened(url)
    await commit(owner, take(ttl=0))
    assert (await lease_of(rival)).due_in <= 0
    await owner.renew([(SCOPE, "line", 1)], 600)
    with pytest.raises(Conflict):
        await commit(rival, take("line", 1, "rival"))
    await owner.renew([(SCOPE, "line", 1)], 6000)
    await commit(rival, Wake("line"))
    assert (await lease_of(owner)).due_in > 600


async def test_a_batch_that_the_database_rejects_fails_alone(url, opened):
    store = await opened(url)
    keys = ["a", "b", "\ud800", "c"]
    commits = [commit(store, Put(Row("run", key, b"1"))) for key in keys]
    results = await asyncio.gather(*commits, return_exceptions=True)
    assert [result and result.code for result in results] == [None, None, "store.failed", None]


async def test_a_group_too_large_for_one_statement_is_split(url, opened):
    store, count = await opened(url), 7000
    await commit(store, Append("line", [entry(seq + 1) for seq in range(count)]))
    await commit(store, *(Wake(f"line{n}", "topic") for n in range(3000)))
    assert len(await positions(store)) == count
    assert len(await store.leases([(SCOPE, f"line{n}") for n in range(3000)])) == 3000


async def test_a_store_is_migrated_once_and_an_older_release_refuses_it(url, opened, monkeypatch):
    await commit(await opened(url), take())
    bump = ["UPDATE onceward_leases SET signals = signals + 1"]
    with monkeypatch.context() as newer:
        newer.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, bump])
        stores = await asyncio.gather(*(opened(url) for _ in range(3)))
    with pytest.raises(OncewardError, match=r"format 3.*store\.format_newer"):
        await opened(url)
    assert (await lease_of(stores[0])).signals == 1


async def test_a_mysql_migration_that_was_cut_short_is_finished(mysql_server, mysql_url, opened):
    await opened(mysql_url)
    undo = "DELETE FROM onceward_meta; DROP TABLE onceward_leases"
    mysql_server.sql(undo, mysql_url.rpartition("/")[2])
    store = await opened(mysql_url)
    await commit(store, take())
    assert (await lease_of(store)).epoch == 1


async def test_a_store_outlives_a_crash_of_its_server(server, server_url, opened):
    store = await opened(server_url)
    hints = await expect_hints(store, await opened(server_url))
    await commit(store, take(), Append("line", [entry(1)]))
    server.stop(crash=True)
    try:
        for _ in range(2):
            with pytest.raises(Unavailable):
                await commit(store, Append("line", [entry(2)]), fence=("line", 1))
            with pytest.raises(Unavailable):
                await positions(store)
    finally:
        server.start()
    await commit(store, Append("line", [entry(3)]), fence=("line", 1))
    assert await positions(store) == [1, 3]
    while not hints.empty():
        hints.get_nowait()
    await commit(await opened(server_url), Wake("line"))
    await asyncio.wait_for(hints.get(), PATIENCE)


async def test_a_frozen_transaction_does_not_block_a_takeover(server_url, opened, monkeypatch):
    async def freeze(db):
        await db.begin()
        await queries.leases(db, [(SCOPE, "line")], lock=True)
        locked.set()
        await thawed.wait()
        await db.end("COMMIT")

    monkeypatch.setattr(postgres, "STALL_SECONDS", 1)
    monkeypatch.setattr("onceward.stores.sql.mysql.STALL_SECONDS", 1)
    locked, thawed = asyncio.Event(), asyncio.Event()
    owner, thief = await opened(server_url), await opened(server_url)
    await commit(owner, take())
    frozen = asyncio.ensure_future(owner._write(freeze))
    await locked.wait()
    try:
        await commit(thief, take("line", 1, "thief", steal=True))
    finally:
        thawed.set()
    with pytest.raises(Unavailable):
        await frozen


async def test_a_wrong_password_or_database_is_refused(server_url, opened):
    for wrong in (server_url.replace(PASSWORD, "hunter2"), f"{server_url}_missing"):
        with pytest.raises(OncewardError, match=r"store\.refused") as caught:
            await opened(wrong)
        assert "hunter2" not in str(caught.value) and PASSWORD not in str(caught.value)


async def test_a_read_only_postgres_still_reads(postgres_url, opened):
    await commit(await opened(postgres_url), Append("line", [entry(1)]))
    replica = await opened(f"{postgres_url}?default_transaction_read_only=on")
    with pytest.raises(OncewardError, match=r"store\.read_only"):
        await commit(replica, Append("line", [entry(2)]))
    assert await positions(replica) == [1]


async def test_a_full_postgres_is_reported(postgres_server, postgres_url, opened):
    store = await opened(postgres_url)
    await commit(store, Append("line", [entry(1)]))
    postgres_server.sql(
        "CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql "
        "AS 'BEGIN RAISE disk_full; END'; "
        "CREATE TRIGGER no_room BEFORE INSERT ON onceward_entries EXECUTE FUNCTION no_room()",
        postgres_url.rpartition("/")[2],
    )
    with pytest.raises(OncewardError, match=r"store\.full"):
        await commit(store, take(), Append("line", [entry(2)]))
    assert (await positions(store), await store.held("")) == ([1], [])


async def test_a_new_postgres_finds_rows_through_the_index_that_suits(postgres_url, opened):
    async def by_key(db):
        keys = [(SCOPE, "run", "a"), (SCOPE, "run", "b")]
        await queries.lock_revisions(db, keys)
        await queries.get(db, SCOPE, "run", "a")
        await db.execute_all(queries.delete(db, schema.ROWS, keys))

    async def by_line(db):
        wanted = [Query("run", "line", newest_first=True, limit=1), Query("gate", "line")]
        await queries.snapshot(db, SCOPE, "line", wanted)

    async def scans(work, db):
        await db.begin()
        await work(db)
        used = await db.fetch(
            "SELECT relname FROM pg_class "
            "WHERE relname LIKE 'onceward_rows%' AND pg_stat_get_xact_numscans(oid) > 0"
        )
        await db.end("COMMIT")
        return [name for (name,) in used]

    await opened(postgres_url)
    for work, index in ((by_key, "onceward_rows_pkey"), (by_line, "onceward_rows_parent")):
        store = await opened(postgres_url)
        assert await store._write(partial(scans, work)) == [index]


if __name__ == "__main__":
    asyncio.run(contend(*sys.argv[1:]))
