"""Chat Completions, spoken to a server on this machine."""

from __future__ import annotations

import logging
from typing import Any

from msgspec.structs import replace

from onceward.models.local.process import Endpoint
from onceward.models.openai_chat import OpenAIChatModel
from onceward.models.protocol import OnText, Reply, Request
from onceward.models.schemas import with_schema
from onceward.models.wire import encode

# A small model can repeat itself without end, and on a CPU the usual cap takes many minutes.
_MAX_TOKENS = 1024
# A CPU can spend many silent minutes on reading a long prompt.
_STALL_SECONDS = 3600


class LocalClient(OpenAIChatModel):
    def __init__(self, id: str, endpoint: Endpoint) -> None:
        super().__init__(
            "local",
            base_url=endpoint.base_url,
            api_key=endpoint.api_key,
            id=id,
            timeout=_STALL_SECONDS,
        )
        self.endpoint = endpoint
        self._warned = False

    async def complete(self, request: Request, on_text: OnText | None = None) -> Reply:
        if request.settings.max_tokens is None:
            request = replace(request, settings=replace(request.settings, max_tokens=_MAX_TOKENS))
        if request.tools and not self.endpoint.shows_tools:
            request = replace(request, tools=())
            if not self._warned:
                self._warned = True
                logging.getLogger("onceward").warning(
                    "%s answers without its tools, because its chat template has no place for "
                    "them. Use a model that was trained to call tools.",
                    self.id,
                )
        if schema := request.output_schema:
            # llama.cpp enforces a schema without showing it, and then allows no tool call.
            request = replace(
                request,
                instructions=with_schema(request.instructions, encode(schema)),
                output_schema=None if request.tools else schema,
            )
        return await super().complete(request, on_text)

    def _open(self, sdk: Any, **options: Any) -> Any:
        import httpx2

        # llama.cpp offers keep-alive and then closes after a stream, which races the next request.
        limits = httpx2.Limits(max_keepalive_connections=0)
        # Prompts stay on this machine, whatever HTTP_PROXY says.
        client = httpx2.AsyncClient(trust_env=False, limits=limits)
        return super()._open(sdk, http_client=client, **options)
