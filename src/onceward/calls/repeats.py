"""Calls that must not be repeated unasked: finding the execution that a live one may repeat."""

from __future__ import annotations

from onceward.errors import Denied
from onceward.execution.context import Call, CallContext
from onceward.journal.entries import Cleanup, IndexedIntent, Record
from onceward.jsontext import dumps
from onceward.records import Decision, Difference, Earlier, Gate, GateKind
from onceward.replay.branches import branch_of, lineage, parting
from onceward.replay.explain import changes
from onceward.replay.matching import follows_the_same
from onceward.values.codecs import plain
from onceward.values.stored_errors import freeze

MAX_SHOWN_RESULT = 64 * 1024
_WORDS: dict[Difference, str] = {
    "tool": "the tool",
    "arguments": "its arguments",
    "data": "the function, or the data that it holds",
    "code": "its code",
    "history": "what came before it",
}


class Unrepeatable(Call):
    undone_by: Cleanup | None = None
    """An effect that followed a failure, and may have undone this call's earlier execution."""
    _earlier: IndexedIntent | None = None
    _searched = False

    def concerns(self, intent: IndexedIntent) -> bool:
        """Whether this call could be a repeat of `intent`, wherever that was made."""
        raise NotImplementedError

    def concerns_in_branch(self, intent: IndexedIntent) -> bool:
        """The same for an execution in its own branch."""
        return self.concerns(intent)

    def stray_tools(self) -> list[str]:
        """The tools whose executions in other branches may concern it."""
        raise NotImplementedError

    async def is_harmless(self, context: CallContext, intent: IndexedIntent) -> bool:
        return False

    def differences(self, intent: IndexedIntent) -> list[Difference]:
        same = (intent.edited or intent.arguments) == self.arguments
        found: list[Difference] = []
        if not same or (
            intent.name == self.name and intent.spec != self.spec and not intent.edited
        ):
            found.append("arguments")
        return found if follows_the_same(self, intent) else [*found, "history"]

    @property
    def earlier(self) -> IndexedIntent | None:
        """The execution that it may repeat. Before `search`, only what is certain already."""
        if self._searched:
            return self._earlier
        intent = self._candidate(self._counterpart(set()), set())
        return None if intent is None or self._awaited_branch(intent) is not None else intent

    async def search(self, context: CallContext) -> None:
        """Find `earlier`. This waits while another branch may yet account for an execution."""
        executions = context.index.executions
        if not executions.all:
            self._earlier, self._searched = None, True
            return
        harmless: set[int] = set()
        shown = self.opened("repeat")
        if shown and shown.earlier and shown.earlier.id:
            own = intent = executions.all.get(int(shown.earlier.id))
            if not (own and self._is_in_own_branch(own)):
                own = self._counterpart(harmless)
            if own:
                executions.account_for(own, self.key)
        else:
            while own := self._counterpart(harmless):
                is_harmless = await self.is_harmless(context, own)
                executions.account_for(own, self.key)
                if not is_harmless:
                    break
                harmless.add(own.seq)
            intent = await self._search_around(context, own, harmless)
        if intent:
            executions.show_others_first(intent)
        context.record.replaces = own.seq if own else 0
        self._earlier, self._searched = intent, True

    async def _search_around(
        self, context: CallContext, own: IndexedIntent | None, harmless: set[int]
    ) -> IndexedIntent | None:
        executions = context.index.executions
        while (intent := self._candidate(own, harmless)) and intent is not own:
            if (path := self._awaited_branch(intent)) is not None:
                await context.step_aside(executions.watch(intent, path), yields=True)
                if self._awaited_branch(intent) != path:
                    continue
            if not await self.is_harmless(context, intent):
                break
            harmless.add(intent.seq)
        return intent

    def _counterpart(self, harmless: set[int]) -> IndexedIntent | None:
        """The execution in its own branch whose place it takes."""

        def concerns(intent: IndexedIntent) -> bool:
            return intent.seq not in harmless and self.concerns_in_branch(intent)

        executions = self.site.execution.index.executions
        if not executions.all:
            return None
        return executions.under_key(self.key, concerns) or executions.counterpart(
            self.key, self.arguments, concerns
        )

    def _candidate(self, own: IndexedIntent | None, harmless: set[int]) -> IndexedIntent | None:
        """An identical execution comes before a counterpart that asked for something else."""

        def concerns(intent: IndexedIntent) -> bool:
            return intent.seq not in harmless and self.concerns(intent)

        def may_have_moved(intent: IndexedIntent) -> bool:
            """One more job in a `parallel` shifts the others, so a position proves nothing."""
            parted = parting(self.site.branch.path, branch_of(intent.key))
            return bool(parted) and execution.positional.issuperset(parted) and concerns(intent)

        execution = self.site.execution
        executions = execution.index.executions
        if not executions.all or (own and executions.under_key(self.key, self.concerns)):
            return own
        return (
            executions.identical(self.spec, concerns)
            or own
            or executions.stray(self.stray_tools(), concerns)
            or (executions.displaced(may_have_moved) if execution.positional else None)
        )

    def _is_in_own_branch(self, intent: IndexedIntent) -> bool:
        return branch_of(intent.key) == self.site.branch.path

    def _awaited_branch(self, intent: IndexedIntent) -> str | None:
        """The unfinished branch, beside this call's own, that may yet account for `intent`."""
        if not self.site.execution.index.executions.is_unaccounted(intent):
            return None
        unfinished = self.site.execution.open_branches
        path = next((x for x in lineage(branch_of(intent.key)) if x in unfinished), "")
        return None if self.site.branch.path.startswith(path) else path

    def standing(self, gate: Gate) -> Gate | None:
        found = super().standing(gate)
        reuses = found and found.decision and found.decision.verdict == "reuse"
        executions = self.site.execution.index.executions
        # One result goes to one call.
        return None if reuses and self._earlier and not executions.is_open(self._earlier) else found

    def opened(self, kind: GateKind) -> Gate | None:
        """Its gate of that kind, if the line has one that is open or decided."""
        gates = self.site.execution.gates
        gate = gates.get(self.gate_id(kind)) if gates.known else None
        return gate if gate and gate.state != "withdrawn" else None

    def undoing_of(self, intent: IndexedIntent) -> Cleanup | None:
        index = self.site.execution.index
        return index.cleanups.undoing(intent.last_taken) if intent.last_taken else None

    def shown(self, intent: IndexedIntent) -> Earlier:
        record, differs = intent.record, self.differences(intent)
        self.undone_by = self.undone_by or self.undoing_of(intent)
        result = record and (str(record.error) if record.error else plain(record.value))
        known = record is not None and not is_denial(record)
        return Earlier(
            str(intent.seq or ""),
            intent.run_id,
            intent.edited or intent.arguments,
            "unknown" if not known else "failed" if record and record.error else "returned",
            result if len(dumps(result)) <= MAX_SHOWN_RESULT else "(too large to show)",
            self.concerns(intent) and (self._is_in_own_branch(intent) or intent.spec == self.spec),
            intent.name,
            [*differs, "undone"] if self.undone_by else differs,
        )

    def explain_repeat(self, earlier: Earlier) -> str:
        """The sentences of a `repeat` gate that say what differs."""
        words = [_WORDS[difference] for difference in earlier.differs if difference in _WORDS]
        text = f"What differs: {', '.join(words)}." if words else "Nothing differs."
        if "arguments" in earlier.differs and earlier.arguments != self.arguments:
            text = f"{text[:-1]} ({changes(earlier.arguments, self.arguments)})."
        elif self.why not in ("", "its code changed") and not {"history", "undone"} & {
            *earlier.differs
        }:
            text = f"{text[:-1]} ({self.why})."
        return f"But {undoing(self.undone_by)}. {text}" if self.undone_by else text


def undoing(cleanup: Cleanup) -> str:
    arguments = dumps(cleanup.arguments).decode()
    return f"after a failure {cleanup.name} ran with {arguments:.200}, which may have undone it"


def deny(record: Record, decision: Decision) -> None:
    reason = f": {decision.reason}" if decision.reason else "."
    error = Denied(f"{record.name} was denied by {decision.by}{reason}", decision.reason)
    record.error, record.handled = freeze(error), True


def is_denial(record: Record) -> bool:
    return record.error is not None and record.error.attributes.get("code") == "gate.denied"
