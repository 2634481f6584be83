import socket
import subprocess
import sys
import traceback

import pytest

from onceward.errors import OncewardError
from onceward.stores import store_from
from onceward.testing.contract.helpers import commit, lease_of, take


@pytest.mark.parametrize(
    ("url", "path"),
    [
        (None, ".onceward/store.db"),
        ("", ".onceward/store.db"),
        ("sqlite:///runs.db", "runs.db"),
        (" SQLite:///runs.db\r\n", "runs.db"),
        ("sqlite:///my%20runs/a b%3F.db", "my runs/a b?.db"),
        ("sqlite:///{here}/runs.db", "runs.db"),
    ],
)
async def test_a_sqlite_path_is_fixed_when_it_is_named(url, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = store_from(url and url.format(here=tmp_path))
    monkeypatch.chdir(tmp_path.parent)
    await store.open()
    await store.close()
    assert (tmp_path / path).is_file()
    assert store_from(store.url).path == store_from(tmp_path / path).path


async def test_each_url_names_a_working_store(store_url):
    store = store_from(store_url)
    await store.open()
    await commit(store, take())
    assert (await lease_of(store)).holder == "one"
    await store.close()


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("runs.db", "sqlite:///path"),
        ("sqlite://runs.db", "three slashes"),
        ("sqlite:///", "three slashes"),
        ("sqlite:///:memory:", "memory:"),
        ("sqlite:///runs.db?mode=ro", "no options"),
        ("file://runs", "absolute path"),
        ("file:///runs?fsync=no", "fsync=off"),
        ("postgress://me:hunter2@127.0.0.1/db", "Did you mean"),
        ("me:hunter2@127.0.0.1/db", "Not a URL"),
        ("postgresql:me:hunter2@127.0.0.1/db", "malformed"),
        ("postgresql://me:hunter2", "malformed"),
        *((f"postgresql://me:12{c}hunter2@127.0.0.1/db", "percent-encode") for c in "@/?#["),
        ("mysql://me:hunter2@127.0.0.1", "no database"),
        ("mysql://me:hunter2@127.0.0.1:99999/db", "port"),
        ("mysql://me:hunter2@127.0.0.1/db?sslmode=require", "ssl=on"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, advice):
    with pytest.raises(OncewardError, match=advice) as caught:
        store_from(url)
    assert caught.value.code == "store.url_invalid"
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "url",
    [
        "postgres://me:hunter2@127.0.0.1:{}/db",
        "postgresql://me@127.0.0.1:{}/db?password=hunter2",
        "mysql://me:hunter2@127.0.0.1:{}/db",
    ],
)
async def test_a_server_that_is_down_is_named_without_its_password(url):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        store = store_from(url.format(deaf.getsockname()[1]))
        with pytest.raises(OncewardError, match=r"me@127.*store\.unavailable") as caught:
            await store.open()
    shown = [*traceback.format_exception(caught.value), repr(store), store.locate("a", "b", "c")]
    assert "hunter2" not in "".join(shown)


def test_sqlite_loads_no_other_driver(tmp_path):
    code = "import sys, onceward.stores as s; s.store_from(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert not {"asyncpg", "asyncmy"} & set(loaded.split())
