import pytest

from tests.support.fleet import Site


@pytest.fixture(scope="session")
def shared_urls(request):
    """One database on each server, since a new scope is much quicker than a new database."""
    urls = {}

    def url_of(name):
        if name not in urls:
            server = request.getfixturevalue(f"{name}_server")
            server.sql(f"CREATE DATABASE shared_{name}")
            urls[name] = server.url(f"shared_{name}")
        return urls[name]

    return url_of


@pytest.fixture(params=["memory", "file", "sqlite", "postgres", "mysql"])
async def site(request, tmp_path, shared_urls):
    """A scope of its own on each kind of store."""
    local = {
        "memory": "memory:",
        "file": (tmp_path / "store").as_uri(),
        "sqlite": f"sqlite:///{tmp_path / 'store.db'}",
    }
    async with Site(local.get(request.param) or shared_urls(request.param)) as site:
        yield site


@pytest.fixture
async def memory():
    async with Site("memory:") as site:
        yield site
