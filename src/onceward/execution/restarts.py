"""How a workflow's body asks to go on with a fresh journal."""

from __future__ import annotations

import asyncio
from typing import Any, NamedTuple, NoReturn

from onceward.errors import OncewardError
from onceward.journal.runs import Reference
from onceward.replay.calls import here


class Restart(NamedTuple):
    """What a body that restarts gives in place of an output."""

    arguments: dict[str, Any]
    sessions: Any = None
    """What a fork has added to sessions."""


class Restarting(BaseException):
    """Unwinds the body. `except Exception` does not catch it."""

    def __init__(self, restart: Restart) -> None:
        self.restart = restart


def restart(workflow: str, key: str | None, arguments: dict[str, Any]) -> NoReturn:
    site = here()
    execution, run = site.execution, site.execution.run
    in_body = asyncio.current_task() is execution.main and site.branch.path == execution.index.root
    if not in_body:
        raise OncewardError(
            "workflow.cannot_restart",
            "Only the run's own body can restart, and not a branch, a task or a child workflow. "
            "Return to the body, and restart there.",
        )
    if (workflow, key or "") != (run.workflow, (run.definition or Reference("")).key):
        raise OncewardError(
            "workflow.cannot_restart",
            f"A run of {run.workflow} can restart only as that workflow, with the same key. "
            f"Run {workflow} with ctx.workflow, or pass an argument that chooses what to do.",
        )
    if run.tick_at:
        raise OncewardError(
            "workflow.cannot_restart",
            f"A schedule with refresh started {run.workflow}, and a restart would delete the "
            "journal that its next tick reuses. Use a loop in place of ctx.restart, or put the "
            "schedule again without refresh.",
        )
    raise Restarting(Restart(arguments))


def restart_in(group: BaseExceptionGroup[Restarting]) -> Restart:
    """A task group around the call wraps it, so it is caught with `except*`."""
    found = group.exceptions[0]
    return found.restart if isinstance(found, Restarting) else restart_in(found)
