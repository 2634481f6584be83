"""Finds the effects that 0.1.0 ran because of a failure, which format 1 did not mark."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from msgspec.structs import replace

from onceward.errors import OncewardError
from onceward.execution.preview import DryRun
from onceward.journal.entries import Cleanup, IndexedRecord, read, split
from onceward.jsontext import dumps
from onceward.replay.branches import branch_of, lineage
from onceward.replay.calls import ReplayedCall
from onceward.replay.format1 import is_effect
from onceward.stores.protocol import Entry


def began_in_format_1(entries: Sequence[Entry]) -> bool:
    return any(kind == "begin" and item.format == 1 for _, kind, item in read(entries[:1]))


class Format1Cleanups(DryRun):
    """Replays a run under its own id, failures included, to see which blocks made its effects.

    Where an edit keeps the replay from reaching an effect, the order of the records decides.
    """

    async def entries(self) -> list[Entry]:
        """The `cleanup` entries that the line's journal lacks."""
        index, self._found = self.index, list[Cleanup]()
        self._has_failed = self.run.status in ("failed", "cancelled")
        if not (self._has_failed or index.format_1_failures):
            return []
        with contextlib.suppress(OncewardError):  # The resume itself reports what is wrong.
            await self._replay()
        if self._has_failed and index.format_1_until == index.last:
            self._found += self._by_order(self._suspects())
        entries: list[Entry] = []
        for cleanup in self._found:
            if (
                cleanup.key not in index.cleanups.retried
                and cleanup.key not in index.cleanups.standing
            ):
                seq = index.last + len(entries) + 1
                entries += split(seq, self.run.id, "cleanup", dumps(cleanup))
        return entries

    def replayed(self, call: ReplayedCall, record: IndexedRecord, first_use: bool) -> None:
        if call.is_cleanup:
            self._note(call, record)

    def cleaned_up(self, call: ReplayedCall) -> None:
        self._note(call, self.index.records[call.seq])

    def _note(self, call: ReplayedCall, record: IndexedRecord) -> None:
        intent = self.index.executions.all.get(record.intent)
        if is_effect(record) and (intent or record).run.format == 1:
            self._found.append(replace(call.as_cleanup(), before=record.seq))

    def exhausted(self) -> bool:
        """Format 1 did not store where a cancel reached the body either."""
        timed_out = self.run.error is not None and self.run.error.code == "workflow.timeout"
        if self.cancelled or self.due or not (timed_out or self.run.status == "cancelled"):
            return False
        self.cancel_body()
        return True

    def _suspects(self) -> list[IndexedRecord]:
        """The unreached effects after a failure. If no call failed, the last one is suspect."""
        effects, failures = [*filter(is_effect, self.last_used())], self.index.format_1_failures
        suspects = [*filter(failures.precede, effects)]
        if not failures or self.cancelled:
            suspects += effects[-1:]
        return [record for record in suspects if not record.taken]

    def _by_order(self, suspects: list[IndexedRecord]) -> list[Cleanup]:
        found = [Cleanup(x.key, x.name, x.arguments, x.seq) for x in suspects]
        if suspects:
            # A branch that had ended before the last suspect's began may be of an earlier fork.
            top = {x.seq: _outermost(x) for x in self.index.records.values()}
            began = min(seq for seq, path in top.items() if path == top[suspects[-1].seq])
            later = {path for seq, path in top.items() if seq >= began}
            found[-1].earlier_forks = [seq for seq, x in top.items() if x and x not in later]
        return found


def _outermost(record: IndexedRecord) -> str:
    """The branch of the body's own fork that the record is in, if any."""
    return ["", *lineage(branch_of(record.key))][-2]
