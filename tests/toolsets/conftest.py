"""MCP servers for the tests."""

import socket

import pytest

from onceward.toolsets import MCP
from tests.support.mcp_toolsets import AUTH, lines, serve


@pytest.fixture
def log(tmp_path):
    return tmp_path / "first.log"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    log = tmp_path_factory.mktemp("http") / "http.log"
    with socket.create_server(("127.0.0.1", 0)) as listener, serve(log, listener) as process:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", log
        process.kill()


@pytest.fixture
def http(shared):
    """Makes toolsets of one HTTP server, whose log is emptied for each test."""
    url, log = shared
    log.write_text("")

    def make(**options):
        return MCP(url, **{"headers": AUTH, **options})

    make.calls = lambda: [line for line in lines(log) if line != "start"]
    return make
