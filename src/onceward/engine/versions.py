"""A version names a workflow's code, as far as that decides which calls a run makes.

It is a label, and never proof: only a replay shows whether code can follow a run.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from onceward.agents.definition import Agent
from onceward.agents.tools import Tool
from onceward.journal.runs import RunRow
from onceward.values.fingerprints import Fingerprint
from onceward.values.keys import digest, identifier
from onceward.workflows.programs import Program
from onceward.workflows.task import TaskProgram


def version_of(program: Program[Any], body: Fingerprint | None = None) -> str:
    """A hash of its `body`, and of what a model is told by the agents and tools that it names."""
    body = body or program.fingerprint()
    named = [program.agent] if isinstance(program, TaskProgram) else body.values
    return identifier(program.name, body.code, body.constants, _told(named))[:8]


def note_version(run: RunRow, body: Fingerprint, version: str) -> None:
    run.version, run.has_no_handlers = version, not body.may_handle_errors


def _told(values: Iterable[Any]) -> list[str]:
    told = []
    for value in values:
        if isinstance(value, Agent):
            model = getattr(value.model, "id", value.model)
            options = value.instructions, model, value.settings
            told.append(digest(value.name, *options, _told(value.tools)))
        elif isinstance(value, Tool):
            told.append(digest(value.name, value.__doc__, [*value.signature.parameters]))
    return sorted(told)
