import pytest

from onceward import Engine
from onceward.models.config import Config
from tests.support.provider import Provider


@pytest.fixture
def provider(monkeypatch):
    """The strict loopback provider. Whatever a test does, no request may be malformed."""
    with Provider() as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        yield provider
        assert provider.rejected == []


@pytest.fixture
def engine(sqlite_url):
    """Makes engines on one store, as separate processes would have."""
    return lambda model=None, store=sqlite_url, config=None, **options: Engine(
        store, model=model, config=config or Config(), **options
    )
