"""A model that runs on this machine, with no key."""

from __future__ import annotations

import asyncio
import importlib.util

from onceward.errors import OncewardError, require
from onceward.models.limiter import Limiter
from onceward.models.local.client import LocalClient
from onceward.models.local.process import Endpoint, ServerProcess
from onceward.models.local.source import locate
from onceward.models.protocol import OnText, Reply, Request


class LocalModel:
    """A GGUF file, a model's folder or a hub repository, served from the first request on.

    `context_window` is the most tokens that a request and its reply hold together.
    """

    def __init__(self, name: str, *, context_window: int = 8192) -> None:
        if not isinstance(context_window, int) or not 256 <= context_window <= 2**24:
            raise OncewardError(
                "model.invalid",
                f"context_window is {context_window!r}. Give 256 to {2**24} tokens.",
            )
        self.name = name
        self.context_window = context_window
        self._server: ServerProcess | None = None
        self._client: LocalClient | None = None
        self._turn = Limiter(1, 1)

    @property
    def id(self) -> str:
        return f"local:{self.name}"

    def check(self) -> None:
        """Raise if the extra or the file is missing. Loads nothing and uses no network."""
        for module in ("xllamacpp", "gguf", "huggingface_hub"):
            if importlib.util.find_spec(module) is None:
                require(module, "local")
        locate(self.name)

    async def start(self) -> Endpoint:
        """Fetch and serve the model, unless it is running, and say where it listens."""
        if self._server is None or not self._server.alive:
            self.check()
            if self._server:
                self._server.stop()
            self._server = ServerProcess(self.name, self.context_window)
        return await asyncio.wrap_future(self._server.ready)

    async def complete(self, request: Request, on_text: OnText | None = None) -> Reply:
        # Outside the queue, so that a start which fails does so once for all who wait.
        await self.start()
        # The server answers one request at a time. Waiting here keeps the wait out of its timeout.
        ticket = await self._turn.acquire()
        try:
            client = await self._connect()
            return await client.complete(request, on_text)
        finally:
            self._turn.release(ticket, "served")

    async def aclose(self) -> None:
        """Stop the server. A later request starts it again."""
        if self._server:
            self._server.stop()
        await self._disconnect()

    async def _connect(self) -> LocalClient:
        endpoint = await self.start()
        if self._client is None or self._client.endpoint != endpoint:
            await self._disconnect()
            self._client = LocalClient(self.id, endpoint)
        return self._client

    async def _disconnect(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.aclose()
