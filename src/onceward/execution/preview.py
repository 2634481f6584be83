"""A dry run: replay as far as the records go, and say what a resume would do from there."""

from __future__ import annotations

import asyncio
import contextlib
from typing import cast

from onceward.errors import OncewardError
from onceward.execution.context import Call
from onceward.execution.estimates import estimate
from onceward.journal.entries import IndexedRecord
from onceward.jsontext import dumps, loads
from onceward.records import Failure, Gate, Planned, Preview
from onceward.records.usage import total_of
from onceward.replay.calls import CallSite, ReplayedCall
from onceward.replay.explain import Departure, changes
from onceward.replay.replayer import Replayer
from onceward.values.codecs import plain
from onceward.values.stored_errors import failure_of


class DryRun(Replayer):
    async def preview(self, source: str) -> Preview:
        await self._replay()
        calls = [cast(Call, call) for call in self.unstarted if not call.future.done()]
        live = [self._plan(call) for call in calls]
        replaced = {call.previous.seq for call in self.unstarted if call.previous}
        used, error = self.last_used(), self.error
        unseen = [record for record in used if not record.taken and record.seq not in replaced]
        cost = estimate(calls, used, unseen, self.open_branches)
        return Preview(
            run_id=source,
            reused=self._reused,
            live=live,
            unseen=list(map(_unseen, unseen)),
            saved=total_of(call.usage for call in self._reused),
            least=cost.least,
            likely=cost.likely,
            open_ended=cost.open_ended,
            error=failure_of(error) if error else self._divergence(source),
        )

    def _divergence(self, source: str) -> Failure | None:
        departure = self.departure() if any(call.cure for call in self.unstarted) else None
        return departure.failure(source) if departure and departure.cure else None

    def replayed(self, call: ReplayedCall, record: IndexedRecord, first_use: bool) -> None:
        self._reused.append(
            Planned(kind=call.kind, name=call.name, label=call.site.label, usage=record.usage)
        )

    async def check(self, decided: Gate) -> None:
        """Replay to the call at a gate. Raises `ValueError` if it cannot use the decision."""
        await self._replay()
        for call in cast(list[Call], self.unstarted):
            if decided.decision and call.name == decided.tool and call.is_at(decided):
                call.accept(decided.decision)

    async def _replay(self) -> None:
        self._reused: list[Planned] = []
        self._done: asyncio.Future[None] = self.host_loop.create_future()
        if self.index.cancelled_at:
            self.due = self.index.cancelled_at, self.cancel_body
        self.begin()
        try:
            await self._done
        finally:
            self.close()  # The body is unwound at the loop's next turn, so it can still be read.

    def note(self, type: str, text: str, site: CallSite) -> None:
        """A dry run writes nothing."""

    def settled(self) -> None:
        if not (self._done.done() or self.is_busy_elsewhere):
            self._done.set_result(None)

    def fault(self, error: BaseException) -> None:
        if not self._done.done():
            self._done.set_exception(error)

    def _plan(self, call: Call) -> Planned:
        self.explainer.explain(call)
        why, gate = call.why or "it is new", call.gate()
        if gate:
            known = self.gates.get(gate.id)
            decided = known if known and known.decision else call.standing(gate)
            if decision := decided and decided.decision:
                why, gate = f"{decision.by} decided its gate: {decision.verdict}", None
        return Planned(
            kind=call.kind,
            name=call.name,
            label=call.site.label,
            item=call.site.item,
            why=why,
            gate=gate.kind if gate else None,
            usage=call.previous.usage if call.previous else None,
        )

    def last_used(self) -> list[IndexedRecord]:
        """What the last run that did any work recorded or reused."""
        records = self.index.records.values()
        newest = min((record.rank[0] for record in records), default=0)
        return [record for record in records if record.rank[0] == newest]


class CleanupCheck(DryRun):
    """Finds out whether an edit has taken away a failure that an effect has cleaned up after."""

    async def misses_a_cleanup(self) -> bool:
        self._missed = set(self.index.cleanups.standing)
        if self._missed:
            with contextlib.suppress(OncewardError):  # The run itself reports what is wrong.
                await self._replay()
        return bool(self._missed)

    def classify(self, call: ReplayedCall) -> None:
        super().classify(call)
        if call.cause and not self.closed:
            self._missed.discard(call.key)


class Recovery(DryRun):
    """Replays a run as a worker would, under its own id."""

    async def rehearse(self) -> Departure | None:
        """Where the code leaves the run's path. A completed run must also end as it did."""
        await self._replay()
        if (departure := self.departure()) or self.run.status != "completed":
            return departure
        if self.error:
            return Departure("end of the run", f"the workflow now raises {self.error!r:.200}")
        if not self.main.done():
            calls = [call.name for call in self.unstarted if not call.future.done()]
            detail = f"now also calls {calls[0]}" if calls else "now waits"
            return Departure("end of the run", f"the workflow {detail}")
        before, after = ({"output": plain(x)} for x in (self.run.output, self.main.result()))
        same = loads(dumps(before)) == loads(dumps(after))
        return None if same else Departure("end of the run", changes(before, after), before, after)


def _unseen(record: IndexedRecord) -> Planned:
    return Planned(
        kind=record.kind,
        name=record.name,
        label=record.label,
        item=record.item,
        why="it is reused if the calls before it come out the same",
        gate="repeat" if record.intent else None,
        usage=record.usage,
    )
