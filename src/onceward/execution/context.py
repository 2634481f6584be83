"""`Call`, the base of every kind of call, and the `CallContext` that one is performed with."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextvars import Context, ContextVar
from typing import Any, Concatenate, ParamSpec, TypeVar

from msgspec.structs import replace

from onceward.clock import Clock
from onceward.errors import OncewardError
from onceward.execution.dependencies import Provider
from onceward.execution.events import call_event
from onceward.execution.limits import SharedLimits
from onceward.execution.state import RunState, Wait
from onceward.execution.threads import Thread
from onceward.journal.entries import IndexedRecord, Record
from onceward.journal.gates import GATE, Gates, reopened
from onceward.journal.runs import RunRow
from onceward.journal.writer import Item
from onceward.jsontext import dumps
from onceward.records import Decision, Event, Gate, GateKind, Usage
from onceward.replay.calls import ReplayedCall
from onceward.replay.index import ReplayIndex
from onceward.stores.protocol import Store, Write
from onceward.values.codecs import summarise
from onceward.values.keys import identifier

P = ParamSpec("P")
T = TypeVar("T")


class Call(ReplayedCall):
    """A call that can be performed live. A subclass sets `name` and `spec`, and says how."""

    needs_slot = True
    """Whether it counts as work under the `limit` of a fork."""
    rests_empty_handed = False
    """Whether it holds no connection, thread or clock of its own, and so can wait out a park."""

    async def perform(self, context: CallContext) -> Any:
        """Do the work, on the host's loop, and return JSON data. An exception is recorded."""
        raise NotImplementedError

    def cut_short(self, context: CallContext, reason: Exception) -> Any:
        """What to record in place of `perform`'s result, if its task is interrupted."""
        raise reason

    def failure_from(self, error: BaseException) -> Exception:
        """What is recorded for `error`. A step that calls `sys.exit` has only failed."""
        if isinstance(error, Exception):
            return error
        return RuntimeError(f"{self.name} raised {error!r}")

    def gate(self) -> Gate | None:
        """The gate that it would wait at if it were performed now."""
        return None

    def accept(self, decision: Decision) -> Decision:
        """Take a decision on its gate. Raises `ValueError` if the values in it do not fit.

        What it returns may add generated defaults to those values, and then replaces the decision.
        """
        return decision

    def suspend(self, context: CallContext, parking: bool) -> None:
        """Called while it rests, just before the run is parked or goes back to the queue."""

    @property
    def identity(self) -> str:
        """Whatever tells it from another call with the same key and history."""
        return self.inputs

    @property
    def tool_identity(self) -> object:
        """What a decision for the whole tool is about, beyond the tool's name."""
        return None

    def gate_id(self, kind: GateKind) -> str:
        """The same in every run of the line, until the gate is used."""
        execution = self.site.execution
        line, generation = execution.run.line, execution.index.generation(self.key)
        if execution.index.format_1_until:
            format_1_id = identifier(line, kind, self.key, self.history, generation)
            if format_1_id in execution.gates.known:
                return format_1_id
        history = self.basis if self.is_narrow else self.history
        identity = [self.identity] if self.is_narrow or self.identity else []
        return identifier(line, kind, self.key, history, generation, *identity)

    def is_at(self, gate: Gate) -> bool:
        return self.gate_id(gate.kind) == gate.id

    def standing(self, gate: Gate) -> Gate | None:
        """The gate whose decision for the whole tool covers `gate`, if one does."""
        execution = self.site.execution
        gates, spent = execution.gates, execution.index.used_gates
        found = gates.standing(gate, gate.stamp, spent)
        if found is None and execution.index.format_1_until:
            stamp = identifier(execution.run.revised_at, execution.format_1_version)
            return gates.standing(gate, stamp, ())
        return found

    def new_gate(self, kind: GateKind, message: str, **fields: Any) -> Gate:
        execution = self.site.execution
        run = execution.run
        defaults = {
            "id": self.gate_id(kind),
            "arguments": self.arguments,
            "stamp": identifier(run.revised_at, execution.version, self.tool_identity),
        }
        return Gate(
            run_id=run.id,
            line=run.line,
            kind=kind,
            tool=self.name,
            message=message,
            label=self.site.label,
            in_fork=run.fork is not None,
            **defaults | fields,
        )


class CallContext:
    """Everything that `Call.perform` may do. A run parks when all of its live calls rest."""

    __slots__ = (
        "_state",
        "call",
        "interrupted",
        "protected",
        "record",
        "task",
        "writes",
        "written",
    )

    def __init__(self, state: RunState, call: Call) -> None:
        self._state, self.call = state, call
        site = call.site
        self.record = Record(
            call.key,
            call.name,
            0.0,
            call.kind,
            call.effect,
            0 if call.effect == "pure" else call.history,
            call.basis if call.is_narrow else None,
            inputs=call.inputs,
            arguments=call.arguments,
            task=site.task,
            label=site.label,
            phase=site.phase,
            item=site.item,
            forks=site.forks,
            why=call.why,
        )
        """What will be journaled. The call may add to it."""
        self.writes: list[Write] = []
        """Committed with the result. If one of them conflicts, the call is performed again."""
        self.protected = False
        """Once set, cancelling the workflow leaves the call to finish and be recorded."""
        self.interrupted = False
        """Whether it is being cancelled only to be recorded as `cut_short`."""
        self.written: list[str] = []
        """The pieces of text that a model has written in its present attempt."""
        self.task: asyncio.Task[None]

    @property
    def run(self) -> RunRow:
        return self._state.run

    @property
    def scope(self) -> str:
        return self._state.lease.scope

    @property
    def store(self) -> Store:
        return self._state.environment.store

    @property
    def clock(self) -> Clock:
        return self._state.environment.clock

    @property
    def limits(self) -> SharedLimits:
        return self._state.environment.limits

    @property
    def index(self) -> ReplayIndex:
        return self._state.index

    @property
    def gates(self) -> Gates:
        return self._state.gates

    @property
    def epoch(self) -> int:
        """Of the lease under which it runs."""
        return self._state.lease.epoch

    @property
    def execution_id(self) -> str:
        return self._state.execution_id

    @property
    def paid(self) -> Usage:
        """What this run has paid so far."""
        return self._state.usage

    @property
    def abandoned(self) -> bool:
        """Whether the call is being cancelled, so that it will have no record."""
        return self.task.cancelling() > 0

    def pay(self, usage: Usage) -> None:
        """Count a cost that the call's own record will not hold."""
        self._state.add_usage(usage)

    def text(self, delta: str) -> None:
        self.written.append(delta)
        if self._state.environment.observers:
            self._state.emit(call_event("text", self.call, delta))

    def report(self, text: str) -> None:
        """Show a line of progress to this process's observers. It is not stored."""
        self._state.emit(Event(type="log", run_id=self.run.id, at=self.clock.now(), text=text))

    def take_back_text(self) -> None:
        """The attempt that wrote it has failed, so whoever shows it must start over."""
        if self.written:
            self.written.clear()
            self._state.emit(call_event("started", self.call))

    def read(
        self,
        query: Callable[Concatenate[Store, str, P], Awaitable[T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Awaitable[T]:
        """Await `query(store, scope, ...)`. A failure of the store stops the run, not the call."""
        return self._state.read(lambda: query(self.store, self.scope, *args, **kwargs))

    def commit(self, *writes: Write) -> Awaitable[object]:
        """Commit `writes` now, after every entry that is waiting. Raises `Conflict`."""
        return self._state.writer.write(writes=writes)

    def append(self, kind: str, data: bytes, *writes: Write) -> Awaitable[int]:
        """Commit an entry now, together with `writes`, and give its position."""
        return self._state.writer.write(kind, data, writes, alone=self._state.performing == 1)

    def append_later(self, kind: str, item: object) -> Item:
        """Add an entry to the next commit. It can be withdrawn until then."""
        return self._state.writer.defer(Item(kind, dumps(item)))

    @property
    def before_step(self) -> Callable[[], Awaitable[None]] | None:
        return self._state.before_step

    def take_thread(self) -> Awaitable[Thread]:
        return self._state.take_thread()

    def provide(self, provider: Provider) -> Awaitable[Any]:
        """The value of a `Depends` parameter."""
        return self._state.dependencies.get(provider)

    def tools_run_by(self, record: IndexedRecord) -> Awaitable[set[str] | None]:
        """The `once` tools that a spawn or a message led an agent to run, or None if unknown."""
        return self.read(self._state.environment.tools_run_by, record)

    def before_effects(self, kind: str, item: object) -> None:
        """Append an entry that must be durable before any later effect starts."""
        self._state.write_before_effects(kind, item)

    def may_start(self) -> Awaitable[None]:
        """An effect waits until those are durable. Once the run is stopping, this never returns."""
        return self._state.ready_for(self.call)

    async def take_slots(self) -> None:
        """Wait until its branch holds a slot under each `limit` around it."""
        for slot in self.call.site.branch.slots:
            if turn := slot.claim():
                # It yields, since the slot's holder may wait for a lock that this branch has.
                await self._state.rest(self.call, Wait(turn, "", yields=True), None)

    def count_as(self, working: int, blocked: int = 0) -> None:
        for slot in self.call.site.branch.slots:
            slot.change(working, blocked)

    async def _block(self, wait: Wait, until: float | None = None) -> None:
        """Rest for as long as a person may take, and let another branch have the slot meanwhile."""
        self.count_as(-1, 1)
        try:
            await self._state.rest(self.call, wait, until)
        finally:
            self.count_as(1, -1)
        await self.take_slots()

    @contextlib.asynccontextmanager
    async def turn_at(self, name: str, *, long: bool = True) -> AsyncIterator[None]:
        """A lock among the run's live calls, which lets the run park while they wait for it.

        With `long`, its holder may wait for a person, so the others lend their slots meanwhile.
        """
        queue = self._state.turns.setdefault(name, deque())
        queue.append(turn := asyncio.Future[None]())
        try:
            if queue[0] is not turn:
                await (self.step_aside(turn) if long else self.rest(turn))
            yield
        finally:
            queue.remove(turn)
            if not queue:
                del self._state.turns[name]
            elif not queue[0].done():
                queue[0].set_result(None)

    def before_parking(self, work: Coroutine[Any, Any, None]) -> asyncio.Future[None]:
        """Start `work` beside the run's calls. The run does not park until it is done."""
        state, task = self._state, asyncio.Task(work, context=Context())
        state.errands.add(task)
        task.add_done_callback(state.errands.remove)
        task.add_done_callback(lambda _: state.on_rest())
        return task

    def while_executing(self, work: Callable[[], Awaitable[None]]) -> None:
        """Like `before_parking`, for a write that is given up when the execution closes."""

        async def write() -> None:
            with contextlib.suppress(OncewardError):  # A store that fails stops the run itself.
                await work()

        if not self._state.writer.closed:
            self._state.expendable.add(task := self.before_parking(write()))
            task.add_done_callback(self._state.expendable.remove)

    def next_signal(self) -> asyncio.Future[None]:
        """Resolves after the next `Wake` of this line. Take it before looking at the store."""
        return self._state.next_signal()

    def rest(self, wake: asyncio.Future[None]) -> Awaitable[None]:
        """Wait for `wake`, and let the run park meanwhile."""
        return self._state.rest(self.call, Wait(wake, self.call.name), None)

    def wait(self, wait: Wait, until: float | None = None) -> Awaitable[None]:
        """Like `rest`, with all the options of `Wait`. It ends at `until`, if not before."""
        return self._state.rest(self.call, wait, until)

    def until_idle(self) -> Awaitable[None]:
        """Wait until the body cannot move, and every other live call rests."""
        self._state.idlers.append(idle := asyncio.Future[None]())
        return self.wait(Wait(idle, ""))

    def step_aside(
        self, wake: asyncio.Future[None], *, line: str = "", yields: bool = False
    ) -> Awaitable[None]:
        """Like `rest`, for a long wait. The arguments are those of `Wait`."""
        return self._block(Wait(wake, "" if yields else self.call.name, line, yields))

    def await_sender(
        self, wake: asyncio.Future[None], signal: str, reason: str, until: float | None
    ) -> Awaitable[None]:
        """Like `step_aside`, while someone outside is to send the run a signal."""
        return self._block(Wait(wake, reason, signal=signal), until)

    def sleep_until(self, time: float) -> Awaitable[None]:
        return self._state.rest(self.call, Wait(asyncio.Future(), "a timer"), time)

    def sleep(self, seconds: float) -> Awaitable[None]:
        return self.sleep_until(self.clock.now() + seconds)

    async def ask(self, gate: Gate) -> Decision:
        """Open `gate`, unless the line already has it, and wait for its decision."""
        decision = await self.ask_until(gate, None)
        assert decision
        return decision

    async def ask_until(self, gate: Gate, signal: asyncio.Future[None] | None) -> Decision | None:
        """Like `ask`, but returns `None` and leaves the gate open once `signal` is done.

        If the call does not `accept` a decision, the gate opens again and says why.
        """
        state, gates = self._state, self.gates
        self.record.gate = gate.id
        try:
            while not (signal and signal.done()):
                known = gates.get(gate.id)
                if known and known.decision:
                    try:
                        accepted = self.call.accept(known.decision)
                        if accepted == known.decision:
                            return accepted
                        await self._change(replace(known, decision=accepted))
                    except ValueError as error:
                        await self._open(reopened(known, summarise(error)))
                elif (standing := self.call.standing(gate)) and standing.decision:
                    self.record.gate = standing.id
                    return replace(standing.decision, arguments=None)
                elif not known or known.state == "withdrawn":
                    await self._open(gate)
                elif known.expires_at is not None and known.expires_at <= self.clock.now():
                    # Withdrawing is a compare-and-set, so an answer that was accepted still wins.
                    if await self._change(replace(known, state="withdrawn")):
                        raise TimeoutError(f"Nobody answered in time: {gate.message}")
                else:
                    if state.environment.observers:
                        state.emit(call_event("gate", self.call, gate.id))
                    decided = gates.wait(gate.id, signal)
                    await self._block(Wait(decided, "a decision"), known.expires_at)
            return None
        finally:
            gates.leave(gate.id)
            known = gates.get(gate.id)
            if known and known.state == "open" and not gates.is_awaited(gate.id) and not signal:
                self._state.store_gate(replace(known, state="withdrawn"))

    async def _open(self, gate: Gate) -> None:
        await self._change(replace(gate, run_id=self.run.id, opened_at=self.clock.now()))

    async def _change(self, gate: Gate) -> bool:
        """Store the gate. If a rival changed it first, learn its new state and return False."""
        if await self._state.store_gate(gate):
            return True
        if row := await self.read(lambda store, scope: store.get(scope, GATE, gate.id)):
            self.gates.learn(row)
        return False


CURRENT_CALL: ContextVar[CallContext] = ContextVar("onceward.current_call")
"""Set in the task of each live call, and so inside every step."""
Around = Callable[[CallContext, Callable[[], Awaitable[Any]]], Awaitable[Any]]
AROUND_CALLS: ContextVar[Around | None] = ContextVar("onceward.around_calls", default=None)
"""Where a body has set it, it is given each live call, and the function that performs it."""
