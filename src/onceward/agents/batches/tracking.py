"""Taking one batch from its submission to its end. Any step can be done again after a crash."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from onceward.agents.batches.rows import BatchRow, appends, batch_row, streams_of
from onceward.journal.writer import commit, unless_conflict
from onceward.models.batches.api import BatchAPI, NotSubmitted, Outcome, Progress
from onceward.models.protocol import ModelError
from onceward.stores.protocol import Batch, Store, Write

Access = Callable[[Callable[[Store, str], Awaitable[Any]]], Awaitable[Any]]
"""Awaits a function of a store and a scope."""
log = logging.getLogger("onceward")
ARRIVAL_SECONDS = 2.0


class _Overtaken(Exception):
    """Another process has changed the row."""


def arrival_time(row: BatchRow) -> float:
    """Seconds that a submission which was cut short is given to show in the provider's listing."""
    return ARRIVAL_SECONDS * (1 + row.count / 1000)


def pause_for(age: float) -> float:
    """Seconds until the next look at a batch of this age."""
    return min(max(age / 4, 0.1), 300.0)


class Tracker:
    def __init__(self, row: BatchRow, api: BatchAPI, access: Access) -> None:
        self.row, self._api, self._access = row, api, access

    async def submit(self, lines: Sequence[bytes]) -> None:
        """Submit a batch whose row has just been stored. This is done at most once for a row."""
        try:
            await self.change(id=await self._api.submit(self.row.name, lines), state="sent")
        except NotSubmitted as refusal:
            error = refusal.error
            log.warning("A batch for %s could not be sent: %s", self.row.model, error.message)
            await self.fail(error, too_large=error.code == "model.context_overflow")
        except ModelError as error:
            await self.change(problem=error.message)

    async def change(self, **fields: Any) -> None:
        while not await self._try_change(fields):
            pass

    async def fail(self, error: ModelError, **fields: Any) -> None:
        """End a batch that the provider does not have."""
        try:
            await self._store([Outcome.of(error)] * self.row.count, **fields)
        except _Overtaken:
            return

    async def advance(self) -> None:
        """Ask the provider about it, and do what can be done now. A failure is noted in the row."""
        try:
            try:
                if self.row.state == "sending":
                    await self._identify()
                if self.row.state == "sent":
                    await self._follow()
                if self.row.state == "collected":
                    await self._api.discard(self.row.name, self.row.files)
                    await self._set(state="closed")
            except ModelError as error:
                await self._note(error)
        except _Overtaken:
            return

    async def _note(self, error: ModelError) -> None:
        # These may pass, or be mended without a decision about the batch.
        passing = error.retryable or error.code in ("model.missing_key", "model.quota")
        passing |= error.code == "model.auth" and self.row.state != "sending"
        if self.row.state == "collected" and error.code == "model.not_found":
            await self._set(state="closed")
        else:
            await self._set(problem=error.message, in_doubt=self.row.is_under_way and not passing)

    async def _identify(self) -> None:
        """Find out what became of a submission whose answer never came."""
        row, api = self.row, self._api
        if not row.candidates:
            found, certain = await api.find(row.name, row.count, row.created_at)
            if found and certain:
                return await self._set(id=found[0], state="sent")
            await self._set(candidates=found)
        running = []
        for id in self.row.candidates:
            batch = await api.progress(id)
            if not batch.ended:
                running.append(id)
            elif row.request_id(0) in (outcomes := await api.outcomes(batch, [])):
                return await self._collect(batch, outcomes)
        if running:
            return await self._set(candidates=running)
        if row.account != api.account:
            message = f"It was sent with another key or address than {row.model} has now."
            raise ModelError("model.not_found", message)
        message = f"A batch for {row.model} never reached the provider. {row.problem}".strip()
        await self.fail(ModelError("model.connection", message, retryable=True))

    async def _follow(self) -> None:
        row, api = self.row, self._api
        batch = await api.progress(row.id)
        if row.unwanted and not (batch.ended or batch.cancelled):
            try:
                await api.cancel(row.id)
            except ModelError as error:
                # A batch that is about to end can no longer be cancelled.
                if error.code != "model.bad_request":
                    raise
            batch = await api.progress(row.id)
        if not batch.ended:
            return await self._set(done=batch.done)
        ids = [*map(row.request_id, range(row.count))]
        await self._collect(batch, await api.outcomes(batch, ids))

    async def _collect(self, batch: Progress, found: dict[str, Outcome]) -> None:
        row = self.row
        if batch.cancelled and not row.unwanted:
            message = f"Batch {batch.id} was cancelled at the provider. Resume to send it again."
            unrun = ModelError("model.batch_cancelled", message)
        else:
            message = f"Batch {batch.id} ended before {row.model} had run this request."
            unrun = ModelError("model.batch_expired", message, retryable=True)
        blank, instead = Outcome(), Outcome.of(unrun)
        outcomes = [found.get(row.request_id(index), blank) for index in range(row.count)]
        await self._store(
            [instead if outcome == blank else outcome for outcome in outcomes],
            id=batch.id,
            done=batch.done,
            files=[*batch.files],
            too_large=batch.too_large,
        )

    async def _store(self, outcomes: Sequence[Outcome], **fields: Any) -> None:
        for append in appends(streams_of(self.row.name)[1], outcomes):
            await self._commit(append)
        await self._set(state="collected", candidates=[], **fields)

    async def _set(self, **fields: Any) -> None:
        if not await self._try_change({"problem": "", "in_doubt": False} | fields):
            raise _Overtaken

    async def _try_change(self, fields: dict[str, Any]) -> bool:
        """If a rival was first, `row` becomes what that one wrote."""
        row = self.row.changed(**fields)
        if row == self.row:
            return True
        if await self._commit(row.put()):
            row.rev += 1
            self.row = row
            return True
        now = await self._access(lambda store, scope: batch_row(store, scope, row.name))
        # A row is gone only if its line was deleted, which leaves nothing to store.
        self.row = now or row
        return now is None

    async def _commit(self, write: Write) -> bool:
        return bool(
            await self._access(
                lambda store, scope: unless_conflict(commit(store, Batch(scope, [write]), None))
            )
        )
