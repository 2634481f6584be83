"""What must be true before a live step may touch the world: gates, voiding and the intent."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from msgspec.structs import replace

from onceward.calls.forked import fork_message, take_recorded
from onceward.calls.repeats import Unrepeatable, deny, undoing
from onceward.execution.context import CallContext
from onceward.journal.entries import (
    MAX_VALUE_BYTES,
    IndexedIntent,
    IndexedRecord,
    Intent,
    Marked,
    Record,
)
from onceward.jsontext import dumps
from onceward.records import Decision, Difference, Earlier, Effect, Gate, GateKind
from onceward.replay.branches import Influence
from onceward.stores.protocol import Write, oversize
from onceward.values.keys import MASK, identifier, new_id

INFLUENCES: dict[Effect, Influence] = {
    "pure": "none",
    "read": "read",
    "idempotent": "effect",
    "once": "effect",
}
ASKED_AT: ContextVar[int] = ContextVar("onceward.asked_at", default=0)
"""In an agent's task: the position of the last reply, which asks for the tool calls that follow."""


class EffectCall(Unrepeatable):
    """A call that observes or changes the world: a step or a tool."""

    kind = "step"
    rests_empty_handed = True
    hands_over_errors = False
    """Whether an exception is a result for a model to read, and not a failure."""
    asked_at = 0
    """If it looks at the world for a model: the position of the reply that asks for it."""
    once_key = ""
    intent_key = ""
    intent: Intent
    """Set once it has committed one."""
    edited: dict[str, Any] | None = None
    """Its `arguments` after a person's edits, as the function gets them."""
    _edits: dict[str, Any] | None = None
    _repeats = 0

    async def prepare(self, context: CallContext) -> None:
        """Wait for whatever the function needs in order to start at once."""

    async def execute(self, context: CallContext) -> Any:
        """Run the function and return JSON data."""
        raise NotImplementedError

    def finish(self) -> None:
        """Give back what `prepare` took."""

    def needs_approval(self) -> bool:
        return False

    def schemas(self) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
        """The JSON Schemas of its arguments and its result."""
        return None, None

    def edit(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Take a person's edits, and give their stored form. Raises `ValueError` on a misfit."""
        raise ValueError("its arguments cannot be edited")

    def accept_answer(self, value: Any) -> Any:
        """The stored form of a person's `value` for its result. Raises `ValueError` on a misfit."""
        return value

    @property
    def idempotency_key(self) -> str:
        if self.intent_key:
            return self.intent_key
        execution = self.site.execution
        records = execution.index.earlier.get(self.key, ())
        done = max((record.seq for record in records if not record.failed), default=0)
        # A line that 0.1.0 began keeps its keys, since any attempt may be retried after a crash.
        began_then = execution.index.format_1_until > 0
        history = self.basis if self.is_narrow and not began_then else self.history
        identity = [self.identity] if self.identity and not began_then else []
        return identifier(execution.run.line, self.key, history, done, *identity)

    def token(self, record: Record) -> int:
        """An effect counts by execution, so that what follows a repeated one runs again."""
        if self.influence != "effect":
            return super().token(record)
        return int.from_bytes(os.urandom(8)) & MASK

    def outdates(self, record: IndexedRecord) -> str:
        index = self.site.execution.index
        if record.seq < self.asked_at > index.format_1_until:
            return "a new reply asks for it"
        if index.cleanups.retried and self.influence == "effect":
            self.undone_by = index.cleanups.undoing(record)
        return undoing(self.undone_by) if self.undone_by else ""

    def concerns(self, intent: IndexedIntent) -> bool:
        if intent.delegated or self.effect != "once":
            return False
        if self.once_key and intent.once_key not in ("", self.once_key):
            # The very same call under another key means that `once_per` itself was edited.
            return (intent.key, intent.inputs) == (self.key, self.inputs)
        if intent.name == self.name:
            return not (self.once_key and intent.once_key)  # Its key's row decides.
        return self._is_gone(intent)

    def concerns_in_branch(self, intent: IndexedIntent) -> bool:
        if self.concerns(intent):
            return True
        index = self.site.execution.index
        # What followed a failure may have undone earlier work, also outside an `except` block.
        retried = self.followed_a_failure(intent) and intent.run.created_at < index.run.retry_from
        suspect = intent.delegated and self.effect == "once"
        suspect |= retried and intent.name != self.name
        return suspect and index.executions.is_unaccounted(intent) and not self.once_key

    def followed_a_failure(self, intent: IndexedIntent) -> bool:
        """Whether it came after a failure and an effect, and is not known as a cleanup."""
        index = self.site.execution.index
        if intent.key in index.cleanups.retried:
            return False
        if intent.run.format == 1 and intent.record:
            return index.format_1_failures.precede(intent.record)
        return intent.after_failure

    def stray_tools(self) -> list[str]:
        if self.effect != "once":
            return []
        execution = self.site.execution
        names = execution.index.executions.tools()
        return [self.name, *(name for name in names if not execution.has_tool(name))]

    def _is_gone(self, intent: IndexedIntent) -> bool:
        if self.site.execution.has_tool(intent.name):
            return False
        # A toolset's tools cannot be seen in the code. One that has been renamed asks for the same.
        from_toolset = not intent.code and not (intent.record and intent.record.code)
        return not from_toolset or intent.arguments == self.arguments

    async def is_harmless(self, context: CallContext, intent: IndexedIntent) -> bool:
        if not (intent.delegated and intent.record):
            return False
        tools = await context.tools_run_by(intent.record)
        return tools is not None and self.name not in tools

    def differences(self, intent: IndexedIntent) -> list[Difference]:
        found = super().differences(intent)
        return found if intent.name == self.name else ["tool", *found]

    def gate(self) -> Gate | None:
        """The gate that stands before this call, if any."""
        if self.doubt:
            return self.doubt_gate(self.shown(self.doubt))
        # A gate that was shown stands, even when its cause has gone, since a denial must hold.
        if repeat := self.opened("repeat"):
            return repeat
        earlier = self.earlier if self.influence == "effect" else None
        approval = self.opened("approval")
        if approval and (
            not earlier or (approval.decision and approval.decision.verdict == "deny")
        ):
            return approval
        if earlier:
            return self.repeat_gate(self.shown(earlier), "in this line")
        if self.effect == "once" and self.site.execution.index.damaged:
            return self.make_gate(
                "in_doubt", f"The journal lost entries, so {self.name} may have run."
            )
        return self._approval_gate()

    def doubt_gate(self, earlier: Earlier) -> Gate:
        message = (
            f"{self.name} was started, but its result was never recorded. It may have happened, "
            "and if its owner was only frozen it may still happen."
        )
        return self.make_gate("in_doubt", message, earlier)

    def repeat_gate(self, earlier: Earlier, where: str) -> Gate:
        if earlier.tool == self.name or earlier.counterpart:
            ran = f"already ran {where}" + (
                f" as {earlier.tool}" if earlier.tool != self.name else ""
            )
            message = f"{self.name} {ran}, and this call may repeat it. "
            message += self.explain_repeat(earlier)
        else:
            message = (
                f"An earlier run called {earlier.tool}, and this run has not. "
                f"{self.name} may repeat what that did, or rely on something that it undid."
            )
        message = f"{fork_message(self)} {message}".lstrip()
        return self.make_gate(
            "repeat", message + " It needs approval too." * self.needs_approval(), earlier
        )

    def _approval_gate(self) -> Gate | None:
        if self.influence == "effect" and (message := fork_message(self)):
            return self.make_gate("approval", message)
        if not self.needs_approval():
            return None
        return self.make_gate("approval", f"{self.name} needs approval.")

    def make_gate(self, kind: GateKind, message: str, earlier: Earlier | None = None) -> Gate:
        arguments_schema, answer_schema = self.schemas()
        return self.new_gate(
            kind,
            message,
            arguments=(self.doubt and self.doubt.edited) or self.arguments,
            arguments_schema=arguments_schema if kind != "in_doubt" else None,
            answer_schema=answer_schema if kind == "in_doubt" else None,
            earlier=earlier,
        )

    def accept(self, decision: Decision) -> Decision:
        if decision.verdict == "answer":
            return replace(decision, value=self.accept_answer(decision.value))
        if decision.verdict == "approve" and decision.arguments:
            return replace(decision, arguments=self.edit(decision.arguments))
        if decision.verdict == "reuse" and self.earlier and self.earlier.record:
            self.decode(self.earlier.record)
        return decision

    async def perform(self, context: CallContext) -> Any:
        if await self.pass_gates(context):
            return await self.start(context)
        return context.record.value

    async def pass_gates(self, context: CallContext) -> bool:
        """Whether the call may run. If it may not, the record holds what a person decided."""
        if self.influence == "effect":
            if take_recorded(context):
                return False
            if not self.doubt:
                await self.search(context)
        gate = self.gate()
        return gate is None or await self.pass_gate(context, gate, self._earlier)

    async def pass_gate(
        self, context: CallContext, gate: Gate, earlier: IndexedIntent | None
    ) -> bool:
        record, decision = context.record, await context.ask(gate)
        if decision.verdict == "reuse" and earlier and gate.earlier:
            now = self.shown(earlier)
            if "data" in now.differs and "data" not in gate.earlier.differs:
                # An edit since the decision has put another function in its place.
                again = self.repeat_gate(now, "in this line")
                gate = replace(again, id=identifier(gate.id, self.code()))
                decision = await context.ask(gate)
        # A decision for the tool's `repeat` gates is no approval, since nobody has seen this call.
        unseen = gate.kind == "repeat" and decision.verdict == "approve" and record.gate != gate.id
        if unseen and (approval := self.opened("approval") or self._approval_gate()):
            decision = await context.ask(approval)
        if decision.verdict != "approve":
            self._settle(context, decision, earlier)
            return False
        if self.doubt and self.doubt.edited:
            self._edits = self.edit(self.doubt.edits or self.doubt.edited)
            record.edited = self.doubt.edited
        elif self.edited and self.edited != self.arguments:
            self._edits, record.edited = decision.arguments, self.edited
        if self.doubt:
            self._repeats = self.doubt.seq
        elif earlier and not record.edited:
            is_same = not set(self.differences(earlier)) - {"code", "history"}
            self._repeats = earlier.seq if is_same else 0
        if earlier and not record.replaces:
            record.replaces = earlier.seq
        return True

    def _settle(
        self, context: CallContext, decision: Decision, earlier: IndexedIntent | None
    ) -> None:
        record = context.record
        record.intent = self.doubt.seq if self.doubt else 0
        record.why = f"it did not run, since {decision.by} decided its gate: {decision.verdict}"
        if decision.verdict == "answer":
            record.value = decision.value
        elif decision.verdict == "reuse" and earlier and earlier.record:
            self.take_result(context, earlier)
            record.intent = earlier.seq
            context.index.executions.close(earlier.seq)
        else:
            deny(record, decision)
            context.index.executions.replace(record.replaces, self.key, None)

    def take_result(self, context: CallContext, earlier: IndexedIntent) -> None:
        record, source = context.record, earlier.record
        assert source
        record.value, record.token, record.error = source.value, source.token, source.error
        record.changed = source.changed
        record.handled = source.error is not None and self.hands_over_errors
        if (ran_with := earlier.edited or earlier.arguments) != self.arguments:
            record.edited = ran_with

    async def start(
        self, context: CallContext, claim: Callable[[Intent], Sequence[Write]] | None = None
    ) -> Any:
        """Run the function. `claim` gives writes that commit with its intent."""
        self.rests_empty_handed = False
        try:
            await self.prepare(context)
            await context.may_start()
            if self.influence == "effect" and (context.index.earlier or self.is_cleanup):
                await self._announce(context)
            if self.effect == "once":
                await self._intend(context, claim)
            value = await self.execute(context)
            if restored := self._restored:
                # The body may pass a new result on, to a question or through a shared variable.
                same = not context.record.error and dumps(value) == dumps(restored.value)
                context.record.token = restored.token
                context.record.drift = restored.drift if same else self.token(context.record)
            return value
        finally:
            self.finish()

    @property
    def _restored(self) -> IndexedRecord | None:
        """The undone record that an idempotent effect puts back. Later steps may then stand."""
        return self.previous if self.undone_by and self.effect == "idempotent" else None

    async def _announce(self, context: CallContext) -> None:
        """Journal what this effect is about to make stale."""
        index, path = context.index, self.site.branch.path
        overtaken = index.overtake(path, self._restored)
        if index.earlier and not self._restored:
            if not index.has_overwritten:
                context.before_effects("overwriting", {})
            overtaken += index.overwrite(path)
            if left := index.left_behind():
                context.before_effects("left", Marked(left))
        if overtaken:
            context.before_effects("void", Marked(overtaken))
        if self.is_cleanup:
            context.before_effects("cleanup", self.as_cleanup())
        await context.may_start()

    async def _intend(
        self, context: CallContext, claim: Callable[[Intent], Sequence[Write]] | None
    ) -> None:
        record, branch = context.record, self.site.branch
        is_troubled = branch.failures or self.cause  # A denial, for one, is no failure.
        intent = Intent(
            self.key,
            self.name,
            self.spec,
            self.arguments,
            self.doubt.idempotency_key if self.doubt else self.intent_key or new_id(),
            context.clock.now(),
            self.history,
            record.edited,
            self._repeats,
            self._edits,
            replaces=record.replaces,
            basis=record.basis,
            code=record.code,
            inputs=record.inputs,
            once_key=self.once_key,
            after_failure=bool(is_troubled and branch.effects and not self.is_cleanup),
        )
        data = dumps(intent)
        if len(data) > MAX_VALUE_BYTES:
            raise oversize(f"The call of {self.name}", len(data), MAX_VALUE_BYTES)
        context.protected = True
        record.intent = await context.append("intent", data, *(claim(intent) if claim else ()))
        self.intent_key, self.intent = intent.idempotency_key, intent
        context.index.executions.follow(intent)
