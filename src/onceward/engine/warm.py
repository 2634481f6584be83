"""Parked runs that stay in memory, so that waking one does not replay its journal again.

A warm run is only a shortcut. It goes on if the store shows that nobody has had its line since it
parked, and if its code is still the code that this process would load. Otherwise it is dropped,
and the run is replayed as in any other process.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections import OrderedDict
from typing import Any, NamedTuple

from onceward.agents.waiting import ChildRuns
from onceward.engine.slots import Slot
from onceward.errors import OncewardError
from onceward.execution.live import LiveExecution
from onceward.journal.runs import RunRow
from onceward.jsontext import dumps
from onceward.stores.protocol import Lease
from onceward.workflows.programs import Program

WARM_BYTES = 256 * 1024 * 1024
KEEP_SECONDS = 900.0
# A run's size is estimated from what is stored of it, and from the calls that are waiting.
_RUN_BYTES, _WAITING_CALL_BYTES, _COPIES_OF_STORED = 40_000, 12_000, 5


class Launch(NamedTuple):
    """What a body takes from whoever launched it. It can go on only under the same."""

    definition: object
    slot: Slot | None
    waits_for_batches: bool
    child_runs: ChildRuns

    def continues(self, earlier: Launch) -> bool:
        same_kind = (self.slot is None) == (earlier.slot is None)
        same_options = self.waits_for_batches == earlier.waits_for_batches
        return self.definition is earlier.definition and same_kind and same_options


class _WarmRun(NamedTuple):
    execution: LiveExecution
    launch: Launch
    size: int
    expires_at: float


class WarmRuns:
    """An engine's warm runs. The one that parked longest ago is the first to be dropped."""

    def __init__(self, limit: int = WARM_BYTES) -> None:
        if type(limit) is not int or limit < 0:
            raise OncewardError("engine.invalid", f"warm_bytes is 0 or more, not {limit!r:.80}.")
        self.limit, self._size = limit, 0
        self._runs: OrderedDict[tuple[str, str], _WarmRun] = OrderedDict()
        self._timer: asyncio.TimerHandle | None = None

    def keep(self, execution: LiveExecution, launch: Launch) -> None:
        state, size = execution.state, _size_of(execution)
        self.drop(state.lease.scope, state.lease.line)
        if size > self.limit:
            return execution.close()
        warm = _WarmRun(execution, launch, size, execution.host_loop.time() + KEEP_SECONDS)
        self._runs[state.lease.scope, state.lease.line] = warm
        self._size += size
        self._trim()

    def find(self, lease: Lease | None, run: RunRow) -> LiveExecution | None:
        """The execution that parked `run`, if nobody has taken its `lease` since."""
        warm = self._runs.get((lease.scope, lease.line)) if lease else None
        if warm and lease and _is_last_owner(warm.execution, lease.epoch, run):
            return warm.execution
        return None

    def take(
        self, lease: Lease, run: RunRow, program: Program[Any], launch: Launch
    ) -> tuple[LiveExecution, Launch] | None:
        """The execution that can go on under a new grant, and how it was first launched."""
        if not (warm := self._remove((lease.scope, lease.line))):
            return None
        execution = warm.execution
        usable = _is_last_owner(execution, lease.epoch - 1, run) and launch.continues(warm.launch)
        if usable and runs_code_of(execution, program):
            return execution, warm.launch
        execution.close()
        return None

    def has(self, scope: str, line: str) -> bool:
        return (scope, line) in self._runs

    def drop(self, scope: str, line: str) -> None:
        if warm := self._remove((scope, line)):
            warm.execution.close()

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._runs:
            for key in list(self._runs):
                self.drop(*key)
            await asyncio.sleep(0)  # The bodies are unwound at the loop's next turn.

    def _remove(self, key: tuple[str, str]) -> _WarmRun | None:
        if warm := self._runs.pop(key, None):
            self._size -= warm.size
        return warm

    def _trim(self) -> None:
        loop = asyncio.get_running_loop()
        while self._runs:
            key, oldest = next(iter(self._runs.items()))
            if self._size > self.limit or oldest.expires_at <= loop.time():
                self.drop(*key)
                continue
            if not self._timer:
                context = contextvars.Context()
                self._timer = loop.call_at(oldest.expires_at, self._expire, context=context)
            return

    def _expire(self) -> None:
        self._timer = None
        self._trim()


def _size_of(execution: LiveExecution) -> int:
    state = execution.state
    stored = state.writer.extent.size + state.gates.size + len(dumps(state.run.arguments))
    waiting = _WAITING_CALL_BYTES * len(state.resting)
    return _RUN_BYTES + waiting + _COPIES_OF_STORED * stored + sum(execution.held_bytes.values())


def _is_last_owner(execution: LiveExecution, epoch: int, run: RunRow) -> bool:
    """An epoch can recur, after a restore from a backup, but the id of an execution cannot."""
    state = execution.state
    return (state.lease.epoch, state.execution_id, state.run.id) == (epoch, run.parked_by, run.id)


def runs_code_of(execution: LiveExecution, program: Program[Any]) -> bool:
    """False once the workflow, or anything that it or its steps name, has been defined anew."""
    is_current = all(fingerprint.is_current for fingerprint in execution.fingerprints)
    return is_current and program.fingerprint() is execution.body
