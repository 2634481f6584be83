"""The app on a loopback port, in this process, and the ways that tests talk to it."""

import asyncio
import contextlib
import json
import shutil

import httpx2
import uvicorn


@contextlib.asynccontextmanager
async def listening(app):
    """Serve an ASGI app, and give its URL."""
    server = uvicorn.Server(
        uvicorn.Config(app, port=0, log_config=None, timeout_graceful_shutdown=0.2)
    )
    server.capture_signals = contextlib.nullcontext
    task = asyncio.create_task(server.serve())
    while not server.started and not task.done():
        await asyncio.sleep(0.005)
    try:
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        await task


def client(url, token=None):
    return httpx2.AsyncClient(
        base_url=f"{url}/v1",
        headers={"authorization": f"Bearer {token}"} if token else {},
        limits=httpx2.Limits(max_connections=None),
        timeout=30,
        trust_env=False,
        verify=False,  # loading the system's roots is slow, and nothing here speaks TLS
    )


async def eventually(check, seconds=20):
    """The first true value of the async `check`."""
    async with asyncio.timeout(seconds):
        while not (value := await check()):
            await asyncio.sleep(0.02)
    return value


async def reaches(api, id, status):
    async def check():
        run = (await api.get(f"/runs/{id}")).json()
        assert run["status"] in (status, "queued", "running", "parked"), run
        return run["status"] == status and run

    return await eventually(check)


async def server_events(response):
    """Each event of a stream as `(id, name, data)`."""
    fields = {}
    async for line in response.aiter_lines():
        name, _, value = line.partition(": ")
        if line:
            fields[name] = value
            continue
        if "data" in fields:
            yield fields.get("id"), fields.get("event"), json.loads(fields["data"])
        fields = {}


@contextlib.asynccontextmanager
async def chromium():
    from playwright.async_api import async_playwright

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        try:
            yield browser
        finally:
            await browser.close()
