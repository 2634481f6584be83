"""`once_per`: within a scope, a step runs once for each key."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from msgspec.structs import asdict, replace

from onceward.calls.effects import EffectCall
from onceward.calls.functions import other_function
from onceward.calls.repeats import is_denial
from onceward.clock import growing_pauses
from onceward.execution.context import CallContext
from onceward.journal.entries import IndexedIntent, Intent
from onceward.journal.keyed_effects import KeyedEffect, erased_message, keyed_effect
from onceward.journal.leases import is_available, lease_of
from onceward.journal.writer import retry_conflicts, unless_conflict
from onceward.stores.protocol import Conflict, Write
from onceward.values.keys import identifier
from onceward.values.stored_errors import freeze


class KeyedCall:
    """Performs one call under its key. The key's row is claimed in the commit of the intent."""

    def __init__(self, call: EffectCall, context: CallContext, key_of: Callable[[], str]) -> None:
        """`key_of` hashes the key of the call's present arguments, which a person may edit."""
        assert call.function
        self._call, self._context, self._key_of = call, context, key_of
        self._function = call.function
        self._is_owed = False
        call.rests_empty_handed = False  # Other runs may change the key's row during a park.

    @retry_conflicts
    async def perform(self) -> Any:
        call, context = self._call, self._context
        call.once_key, context.protected = self._key_of(), False
        async with context.turn_at(identifier(call.name, call.once_key)):
            key, row = await self._settled_row()
            earlier = await self._execution_in(row) if row else None
            if row and earlier and earlier.record and row.state == "returned" and row.key == key:
                asked = self._if_undone(earlier) or self._if_cleanup_is_owed(earlier)
                earlier = asked or earlier
                if not (asked or call.undone_by):
                    call.take_result(context, earlier)
                    context.record.intent = call.doubt.seq if call.doubt else 0
                    return context.record.value
            if not await self._pass_gates(row, earlier):
                decided = context.record
                if row and row.key == key and not is_denial(decided) and not decided.error:
                    context.writes = self._settlement(row)
                return decided.value
            if self._key_of() != call.once_key:
                raise Conflict("The key")  # A person's edit has changed it, so look again.
            return await self._run(key, row.rev if row and row.key == key else 0)

    def _if_undone(self, earlier: IndexedIntent) -> IndexedIntent | None:
        """This line's execution of the key, if cleanup after a failure may have undone it.

        A person then decides, since its result may no longer be true.
        """
        call, index = self._call, self._context.index
        executions = index.executions
        own = executions.by_idempotency_key.get(earlier.idempotency_key)
        if own and own.last_taken:
            call.undone_by = call.undoing_of(own) if executions.is_open(own) else None
        elif earlier.record and index.cleanups.retried:
            taken = index.cleanups.sharing(earlier.record.token)
            call.undone_by = index.cleanups.undoing(taken[0]) if taken else None
        return own if call.undone_by else None

    def _if_cleanup_is_owed(self, earlier: IndexedIntent) -> IndexedIntent | None:
        """This line's execution of the key, if it was a cleanup that an effect has overtaken.

        After a second charge, the first refund does not stand for a second one. The key forbids
        running it again unasked, so a person decides.
        """
        index = self._context.index
        own = index.executions.by_idempotency_key.get(earlier.idempotency_key)
        if not (own and own.last_taken and own.last_taken.void and index.executions.is_open(own)):
            return None
        effects = (x for x in index.records.values() if x.effect in ("once", "idempotent"))
        cleaned_up = own.key in index.cleanups.retried and any(x.seq < own.seq for x in effects)
        self._is_owed = cleaned_up or own.after_failure
        return own if self._is_owed else None

    async def _settled_row(self) -> tuple[str, KeyedEffect | None]:
        """The key of this function's row, and the row that bears on the call.

        If another function of the same name has used the key, this one gets a row of its own.
        """
        key = identifier(self._call.name, self._call.once_key)
        row = await self._when_idle(key)
        if row and other_function(row.function, self._function):
            key = identifier(key, self._function.origin, self._function.data)
            row = await self._when_idle(key) or row
        return key, row

    async def _when_idle(self, key: str) -> KeyedEffect | None:
        """The row, once no live process is running its effect."""
        context, pauses = self._context, growing_pauses(0.002, 0.25)
        while (row := await context.read(keyed_effect, key)) and row.state == "started":
            if row.line == context.run.line and row.execution != context.execution_id:
                break  # This execution has the line, so no other does.
            lease = await context.read(lease_of, row.line)
            if lease and lease.epoch == row.epoch and not is_available(lease):
                await asyncio.sleep(next(pauses))
            elif await context.read(keyed_effect, key) == row:  # It did not end in between.
                break
        return row

    async def _execution_in(self, row: KeyedEffect) -> IndexedIntent:
        earlier = IndexedIntent(**asdict(row.intent), run_id=row.run_id)
        earlier.record = None if row.state == "started" else await self._context.read(row.result)
        is_missing = earlier.record is None and row.state in ("returned", "failed")
        if is_missing and await self._context.read(keyed_effect, row.key) != row:
            raise Conflict("The key")  # An erasure came between the two reads.
        return earlier

    async def _pass_gates(self, row: KeyedEffect | None, earlier: IndexedIntent | None) -> bool:
        call, context = self._call, self._context
        if not (row and earlier):
            return await call.pass_gates(context)
        if call.doubt and call.doubt.idempotency_key == earlier.idempotency_key:
            return await call.pass_gates(context)
        shown = call.shown(earlier)
        if other_function(row.function, self._function):
            shown = replace(shown, differs=list(dict.fromkeys([*shown.differs, "data"])))
        if row.state == "erased":
            gate = call.make_gate("repeat", erased_message(call.name), shown)
        elif row.state == "started" and "data" not in shown.differs:
            gate, call.intent_key = call.doubt_gate(shown), earlier.idempotency_key
        else:
            where = f"under the same key, in run {row.run_id}"
            if self._is_owed:
                where += ", but after a failure and before effects that have run since"
                shown = replace(shown, differs=[*shown.differs, "undone"])
            gate = call.repeat_gate(shown, where)
        # A decision is about one state of the row.
        return await call.pass_gate(
            context, replace(gate, id=identifier(gate.id, row.rev)), earlier
        )

    async def _run(self, key: str, rev: int) -> Any:
        call, context, claimed = self._call, self._context, list[KeyedEffect]()

        def claim(intent: Intent) -> list[Write]:
            row = KeyedEffect(
                key=key,
                state="started",
                intent=intent,
                function=self._function,
                line=context.run.line,
                run_id=context.run.id,
                epoch=context.epoch,
                execution=context.execution_id,
                tags=context.run.tags,
            )
            row.rev = rev
            claimed.append(row.changed())
            claimed[0].rev += 1
            return [row.put()]

        try:
            context.record.value = await call.start(context, claim)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if context.record.intent and claimed and not context.abandoned:
                failure = replace(context.record, error=freeze(call.failure_from(error)))
                await unless_conflict(context.commit(*claimed[0].settle(failure)))
            raise
        context.writes = self._settlement(claimed[0])
        return context.record.value

    def _settlement(self, row: KeyedEffect) -> list[Write]:
        record = self._context.record
        record.token = record.token or self._call.token(record)
        return row.settle(record)
