"""The HTTP API and the console. FastAPI is imported only when `create_app` is."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from onceward.errors import require

if TYPE_CHECKING:
    from onceward.server.app import create_app
    from onceward.server.background import working
    from onceward.server.webhooks import Webhook

__all__ = ["Webhook", "create_app", "working"]
_HOMES = {"Webhook": "webhooks", "create_app": "app", "working": "background"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(require(f"{__name__}.{_HOMES[name]}", "server"), name)
