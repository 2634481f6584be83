"""Restate: its server with default settings, and its Python SDK behind Hypercorn.

The server keeps a log of its own, so the store's URL is not used. It listens on loopback only,
with its telemetry off. RESTATE_SERVER is the path of its program.
"""

import asyncio
import os
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import restate
from hypercorn.asyncio import serve
from hypercorn.config import Config

from benchmarks.speed.subject import Subject, probe

service = restate.Service("benchmark")


async def step(index: int) -> str:
    return probe.work(index)


@service.handler()
async def sequence(ctx: restate.Context, count: int) -> int:
    for index in range(count):
        await ctx.run_typed("step", step, index=index)
    return count


@service.handler()
async def fan_out(ctx: restate.Context, count: int) -> int:
    pending = [ctx.run_typed("step", step, index=index) for index in range(count)]
    for result in pending:
        await result
    return count


def free_addresses(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in held]


class Runner(Subject):
    async def open(self, agentic):
        node, admin, self.ingress, endpoint = free_addresses(4)
        self.start_server(node, admin)
        config = Config()
        config.bind, config.loglevel = [endpoint], "ERROR"
        # By default Hypercorn would queue the runs past 100, and close a connection after 1,000.
        config.h2_max_concurrent_streams = config.keep_alive_max_requests = 10**9
        forever = asyncio.Event().wait
        self.serving = asyncio.create_task(
            serve(restate.app([service]), config, shutdown_trigger=forever)
        )
        # The client's pool searches its idle connections for each request, which would be timed.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.client = httpx.AsyncClient(limits=limits, timeout=120, trust_env=False)
        async with asyncio.timeout(60):
            while not await self.register(admin, endpoint):
                assert self.server.poll() is None, Path("restate.log").read_text()
                await asyncio.sleep(0.1)
        # Runs are spread over the server's partitions, each of which is slow on its first use.
        await asyncio.gather(*(self.sequence(3) for _ in range(100)))

    def start_server(self, node, admin):
        settings = {
            "RESTATE_DISABLE_TELEMETRY": "true",
            "RESTATE_LISTEN_MODE": "tcp",
            "RESTATE_BIND_IP": "127.0.0.1",
            "RESTATE_ADVERTISED_HOST": "127.0.0.1",
            "RESTATE_BIND_ADDRESS": node,
            "RESTATE_ADMIN__BIND_ADDRESS": admin,
            "RESTATE_INGRESS__BIND_ADDRESS": self.ingress,
        }
        with open("restate.log", "w") as log:
            self.server = subprocess.Popen(
                os.environ["RESTATE_SERVER"], env=os.environ | settings, stdout=log, stderr=log
            )

    async def register(self, admin, endpoint):
        """Whether the server now knows the service, and runs it."""
        with suppress(httpx.HTTPError):
            body = {"uri": f"http://{endpoint}"}
            (await self.client.post(f"http://{admin}/deployments", json=body)).raise_for_status()
            await self.sequence(1)
            return True
        return False

    def stop(self):
        self.server.kill()
        self.server.wait()

    async def run(self, handler, count):
        reply = await self.client.post(f"http://{self.ingress}/benchmark/{handler}", json=count)
        assert reply.raise_for_status().json() == count

    async def sequence(self, count):
        await self.run("sequence", count)

    async def fan_out(self, count):
        await self.run("fan_out", count)
