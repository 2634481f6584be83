"""The outbox of webhooks.

A notice is a lease that falls due in the batch that opens the gate or ends the run. So it is as
durable as its cause, and one server at a time claims it.
"""

from __future__ import annotations

import os
from typing import Literal

from onceward.stores.protocol import Wake, Write

NOTICE = "notice:"
"""Their topic. No workflow has this name, so no worker claims one."""
URL_VARIABLE = "ONCEWARD_WEBHOOK_URL"


class Notices:
    """Whether this process leaves notices: only when some server is there to deliver them."""

    def __init__(self) -> None:
        self.enabled = bool(os.environ.get(URL_VARIABLE))

    def of(self, type: Literal["gate.opened", "run.ended"], id: str) -> list[Write]:
        return [Wake(f"{type}.{id}", NOTICE)] if self.enabled else []
