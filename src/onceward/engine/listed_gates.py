"""What a gate must pass to be decided as one of many, when nobody looks at it by itself."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from onceward.errors import OncewardError
from onceward.records import Gate


class ListedGates:
    def __init__(self, listed: Iterable[Gate | str], forks: bool) -> None:
        self._forks = forks
        self._shown = {gate.id: gate for gate in listed if isinstance(gate, Gate)}
        self._reused_by: dict[tuple[str, str], str] = {}
        """For a line's earlier execution, the gate that takes its result."""

    def check(self, gate: Gate) -> None:
        """Raises unless `gate`, which holds its decision, may be decided with the others."""
        shown = self._shown.get(gate.id, gate)
        # A resume moves an open gate to the new run, which changes nothing that it asks.
        if replace(shown, run_id=gate.run_id, state=gate.state, decision=gate.decision) != gate:
            raise OncewardError("gate.changed", "It has changed since it was listed. Look again.")
        if (
            gate.in_fork
            and not self._forks
            and gate.decision
            and gate.decision.verdict == "approve"
        ):
            raise OncewardError(
                "gate.in_fork",
                "It is a fork's, and the call would really run. Approve it by its id or its run.",
            )
        if not (gate.decision and gate.decision.verdict == "reuse" and gate.earlier):
            return
        if "undone" in gate.earlier.differs:
            raise OncewardError(
                "gate.call_differs",
                "The earlier call may have been undone since. Approve it, or reuse it by its id.",
            )
        if not gate.unchanged:
            raise OncewardError(
                "gate.call_differs",
                "The call is not the same as the earlier one, so reuse would drop the change. "
                "Approve it, or reuse it by its id.",
            )
        if self._reused_by.setdefault((gate.line, gate.earlier.id), gate.id) != gate.id:
            raise OncewardError(
                "gate.result_taken",
                "Another listed call took the same earlier result, so this one may be new. "
                "Approve it, or reuse it by its id.",
            )
