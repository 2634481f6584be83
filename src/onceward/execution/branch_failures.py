"""Noting the error that ended a branch, with the call that it had stopped waiting for."""

from __future__ import annotations

from typing import NamedTuple

from msgspec.structs import replace

from onceward.execution.events import failure_note
from onceward.execution.state import RunState
from onceward.journal.writer import Item
from onceward.jsontext import dumps
from onceward.records import Failure, Gate
from onceward.replay.branches import Branch
from onceward.replay.calls import ReplayedCall, here
from onceward.values.stored_errors import failure_of


class _GivenUp(NamedTuple):
    call: ReplayedCall
    gate: Gate | None
    releases: int
    """How many results the body had received by then."""


class BranchFailures:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self._last: dict[str, _GivenUp] = {}
        """By branch."""
        self._at_gates: list[tuple[Exception, Gate]] = []

    def failure_of(self, error: BaseException) -> Failure:
        """For the run's row. The exception is left as it is, since the body may look at it."""
        failure = failure_of(error)
        if not (gate := next((gate for x, gate in self._at_gates if x is error), None)):
            return failure
        message = (
            f"{failure.message} ({gate.tool} was waiting for a decision at its {gate.kind} gate. "
            "Decide that while the run waits, or allow the call more time.)"
        )
        return replace(failure, message=message)

    def gave_up(self, call: ReplayedCall, gate_id: str) -> None:
        site, gate = call.site, self._state.gates.get(gate_id)
        if call.kind in ("model", "tool", "step"):
            self._last[site.branch.path] = _GivenUp(call, gate, site.execution.releases)

    def forget(self, path: str) -> None:
        self._last.pop(path, None)

    def note(self, branch: Branch, error: Exception) -> None:
        site, last = here(), self._last.get(branch.path)
        cut_short = last if last and last.releases == site.execution.releases else None
        if not (branch.parent or cut_short):
            return
        if cut_short and (gate := cut_short.gate) and gate.state == "open":
            self._at_gates.append((error, gate))
        note = failure_note(site, error, cut_short.call if cut_short else None)
        if note.failure not in (noted := self._state.index.noted_failures):
            noted.add(note.failure)
            self._state.writer.defer(Item("note", dumps(note)))
