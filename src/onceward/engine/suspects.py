"""Runs that keep killing or blocking their workers: which to keep apart, and which to give up on.

A run's row has two counts. `stalls` is the deaths in a row during the same calls, and is cleared
when those calls finish. `deaths` is the deaths in quick succession wherever the run stood, and is
cleared when it then outlives a lease. The supervisor clears both.
"""

from __future__ import annotations

import math
import time

from onceward.journal.runs import RunRow
from onceward.records import Failure

ISOLATED_STALLS, SUSPECT_STALLS, MAX_STALLS = 2, 3, 6
SUSPECT_DEATHS, MAX_DEATHS = 6, 12
LOOPED = "other runs of its workflow keep blocking a worker; it is tried again shortly"


def is_suspect(run: RunRow) -> bool:
    """A process executes one such run at a time, so that only the culprit goes on dying."""
    return run.stalls >= SUSPECT_STALLS or run.deaths >= SUSPECT_DEATHS


def why_kept_apart(run: RunRow) -> str:
    return f"{_died(run)}; waiting for a worker that has no other such run"


def conviction(run: RunRow) -> Failure | None:
    """Why the run fails, if it has had all of its attempts."""
    if run.stalls < MAX_STALLS and run.deaths < MAX_DEATHS:
        return None
    advice = f"{_died(run)}. Find what kills them, then resume it."
    return Failure("workflow.too_many_attempts", advice)


def _died(run: RunRow) -> str:
    return f"{max(run.stalls, run.deaths)} workers in a row died on this run"


class Loopers:
    """The workflows, each in one scope, whose runs block a worker until they fail.

    A loop cannot be told from honest work before the limit. But from the second such run in close
    succession, the worker puts that workflow off for as long as each blocked, and serves the rest.
    """

    def __init__(self) -> None:
        self._suspected_until: dict[tuple[str, str], float] = {}
        self._paused_until: dict[tuple[str, str], float] = {}

    def note(self, scope: str, workflow: str, blocked: float) -> None:
        """One of its runs has failed, after blocking for that many seconds."""
        key, now = (scope, workflow), time.monotonic()
        suspected = {name: at for name, at in self._suspected_until.items() if at > now}
        paused = {name: at for name, at in self._paused_until.items() if at > now}
        # The watchdog's thread calls this, so what the loop reads is replaced and not changed.
        self._paused_until = paused | ({key: now + blocked} if key in suspected else {})
        self._suspected_until = suspected | {key: now + 4 * blocked}

    def pause(self, scope: str, workflow: str) -> float:
        """For how many more seconds its runs are put off."""
        return max(self._paused_until.get((scope, workflow), 0.0) - time.monotonic(), 0.0)

    @property
    def has_runs_coming_back(self) -> bool:
        """Whether a pause is under way, or has only just ended."""
        return time.monotonic() < max(self._paused_until.values(), default=-math.inf) + 1
