"""Chat Completions, spoken to a server on this machine."""

from __future__ import annotations

from typing import Any

from onceward.models.local.process import Endpoint
from onceward.models.openai_chat import OpenAIChatModel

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

    def _open(self, sdk: Any, **options: Any) -> Any:
        # Prompts stay on this machine, whatever HTTP_PROXY says.
        import httpx2

        return super()._open(sdk, http_client=httpx2.AsyncClient(trust_env=False), **options)
