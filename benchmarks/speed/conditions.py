"""What the subjects are measured under: a slow disk, and a database that is not on loopback."""

import asyncio
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from unittest.mock import patch

import psutil

from tests.support.databases import Postgres

DELAY_MICROSECONDS = 1000


def _compile(stack, name, *options):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    folder.chmod(0o755)  # PostgreSQL may run as another user.
    source = Path(__file__).with_name(f"{name}.c")
    subprocess.run(["cc", "-O2", *options, "-o", folder / name, source], check=True)
    return str(folder / name)


def slow_sync(stack):
    """The environment in which every sync takes 1 ms longer."""
    return {"LD_PRELOAD": _compile(stack, "slow_fsync", "-shared", "-fPIC")}


def start_postgres(stack, environment):
    with patch.dict("os.environ", environment):
        server = stack.enter_context(Postgres())
    if "LD_PRELOAD" in server.log():
        sys.exit(f"PostgreSQL could not load the slow sync:\n{server.log()}")
    return server


class DistantPostgres:
    """A running PostgreSQL, reached through a proxy that adds 1 ms to each round trip.

    Many kernels of virtual machines lack netem, and a proxy needs no privileges.
    """

    def __init__(self, server):
        self.server = server

    def __enter__(self):
        with ExitStack() as stack, socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
            command = _compile(stack, "delay", "-pthread"), self.server.port, DELAY_MICROSECONDS
            self.proxy = subprocess.Popen(list(map(str, command)), stdin=listener)
        return self

    def __exit__(self, *_):
        self.proxy.kill()
        self.proxy.wait()

    @contextmanager
    def database(self):
        with self.server.database() as url:
            yield self._through_proxy(url)

    def describe(self, queries=500):
        """The round trips as measured, and what the proxy costs, as a line of text."""
        direct = asyncio.run(_round_trip(self.server.url(), queries))
        before = self._proxy_seconds()
        delayed = asyncio.run(_round_trip(self._through_proxy(self.server.url()), queries))
        used = (self._proxy_seconds() - before) / queries
        return (
            f"Round trip: `SELECT 1` takes {delayed * 1e3:.2f} ms through the delaying proxy, and "
            f"{direct * 1e3:.2f} ms without it. The proxy uses about {used * 1e6:.0f} µs of "
            "processor time for each."
        )

    def _through_proxy(self, url):
        return url.replace(f":{self.server.port}/", f":{self.port}/")

    def _proxy_seconds(self):
        return sum(psutil.Process(self.proxy.pid).cpu_times()[:2])


async def _round_trip(url, queries):
    import asyncpg

    connection, times = await asyncpg.connect(url), []
    for _ in range(queries):
        start = time.perf_counter()
        await connection.execute("SELECT 1")
        times.append(time.perf_counter() - start)
    await connection.close()
    return median(times)
