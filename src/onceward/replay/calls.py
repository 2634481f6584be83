"""What replay knows of a call, and of the place in a workflow that makes it."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextvars import Context, ContextVar
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

from msgspec import Struct

from onceward.clock import Clock
from onceward.errors import OncewardError
from onceward.journal.entries import (
    Begin,
    Cleanup,
    IndexedIntent,
    IndexedRecord,
    Record,
    StepFunction,
    Upgrade,
)
from onceward.journal.gates import Gates
from onceward.journal.runs import RunRow
from onceward.records import GateKind
from onceward.replay.branches import Branch, Influence
from onceward.replay.index import ReplayIndex
from onceward.replay.loop import WorkflowLoop, in_workflow
from onceward.replay.memory import Memory, Reach
from onceward.replay.signals import JournaledSignals
from onceward.values.codecs import plain
from onceward.values.fingerprints import Fingerprint
from onceward.values.keys import digest, token
from onceward.values.stored_errors import thaw

Policy = Literal["read", "idempotent", "once", "fact", "pure"]
"""When a record may be reused. The first three are a step's effects. A "fact" needs its history to
match but is never rechecked or voided, and a "pure" call needs only its key."""
Identified = tuple[StepFunction, Reach | None]
"""A step's function, and the memory that it can change, if there is any."""


class Comparison(NamedTuple):
    """How a step's function differs from that of a stored call."""

    other: str
    """Why it is another function, if it is."""
    outdated: str
    """Why that call's result is stale, if it is."""


class Code(Protocol):
    """The code of the program that a run executes."""

    def format_1_code(self) -> str:
        """The hash by which format 1 knew it."""


class Execution(ABC):
    """One pass of a workflow's body over its line's journal, as the calls in it see it."""

    run: RunRow
    index: ReplayIndex
    gates: Gates
    clock: Clock
    loop: WorkflowLoop
    host_loop: asyncio.AbstractEventLoop
    main: asyncio.Task[Any]
    """The task of the body itself."""
    program: Code
    body: Fingerprint
    """Of the program's body, without the steps that it calls."""
    open_branches: set[str]
    """The paths of the branches that have been forked and have not ended."""
    positional: set[str]
    """The paths of the branches that are named by nothing but their position."""
    tools: set[str]
    """The names of the steps and tools that it has called, or offered to a model."""
    functions: dict[object, Identified]
    """What it has found out about the function of each step."""
    comparisons: dict[tuple[str, str], Comparison]
    """By the ids of a stored function and a present one that is no edit of it."""
    tool_objects: dict[str, dict[object, tuple[int, object]]]
    """Numbers the step objects whose functions look alike, in the order of their first calls."""
    fingerprints: set[Fingerprint]
    """Those of the steps that it has called."""
    after_replay: dict[object, Callable[[], Coroutine[Any, Any, None]]]
    """Work that brings the world up to the reused records, before any call starts live."""
    held_bytes: dict[str, int]
    """By session: the memory of the history that a task under way has loaded."""
    closed = False
    """True once the run has parked or stopped here. The body is then only being unwound."""
    can_stay_warm = True
    """False if its body holds something, such as a thread or a process, that a park must free."""
    releases = 0
    """How many results the body has received."""
    is_busy_elsewhere = False
    """Whether code that runs off the workflow's loop may yet make a call, or return."""
    is_replaying_elsewhere = False
    """Whether such code has records left to reach. The body then waits, and nothing starts live."""

    @cached_property
    def arguments_hash(self) -> str:
        return digest(self.run.arguments)[:12]

    @cached_property
    def signals(self) -> JournaledSignals:
        return JournaledSignals(self.index, self.open_branches)

    @cached_property
    def memory(self) -> Memory:
        return Memory(self.body)

    @cached_property
    def version(self) -> str:
        """A hash of the workflow's code and arguments."""
        return digest(self.body.code, self.body.constants, self.arguments_hash)[:12]

    @cached_property
    def format_1_version(self) -> str:
        return digest(self.program.format_1_code(), self.run.arguments)[:12]

    def has_version_of(self, run: Begin) -> bool:
        return run.version == (self.format_1_version if run.format == 1 else self.version)

    def has_tool(self, name: str) -> bool:
        """Whether the code still has a step or tool of this name."""
        return name in self.tools or name in self.body.steps

    def task_id(self, id: str, site: CallSite, label: str, prompt: str) -> str:
        """The id of a task that begins: `id`, unless it stands for one from before an edit."""
        return self.index.kept_tasks.get(id, id)

    def close_branch(self, path: str) -> None:
        self.open_branches.discard(path)
        self.index.executions.wake(path)
        self.signals.wake()

    def check_again(self) -> None:  # noqa: B027
        """Code off the loop has missed records, which are back in the index. The run diverges."""

    @abstractmethod
    def schedule(self) -> None:
        """Go on with the body at the host loop's next turn."""

    @abstractmethod
    def request(self, call: ReplayedCall, site: CallSite) -> asyncio.Future[Any]:
        """Give the call its key. The future gets its result, from a record or from a live call."""

    @abstractmethod
    def classify(self, call: ReplayedCall) -> None:
        """If it is made in an `except` or `finally` block: is that because of a failure?"""

    @abstractmethod
    def abandon(self, call: ReplayedCall) -> None:
        """The workflow no longer waits for `call`."""

    @abstractmethod
    def blame(self, branch: Branch, error: BaseException) -> None:
        """`error` ends `branch`. If a timer caused it, a retry of the run restarts that timer."""

    @abstractmethod
    def fault(self, error: BaseException) -> None:
        """The run cannot go on."""

    @abstractmethod
    def note(self, type: Literal["phase", "log"], text: str, site: CallSite) -> None:
        """Record a phase or a log line."""


class CallSite(Struct, frozen=True):
    """Where in a workflow code is running. Only the branch is part of a call's key."""

    execution: Execution
    branch: Branch
    phase: str = ""
    label: str = ""
    task: str = ""
    item: str = ""
    forks: tuple[int, ...] = ()


CALL_SITE: ContextVar[CallSite] = ContextVar("onceward.call_site")


def here() -> CallSite:
    if not in_workflow():
        raise OncewardError(
            "workflow.outside",
            "This can only be used in a workflow's body, not in a step or outside a run.",
        )
    return CALL_SITE.get()


def began_in_format_1() -> bool:
    """Whether this line holds what 0.1.0 wrote, and so must make the calls that it made."""
    return here().execution.index.format_1_until > 0


class ReplayedCall:
    """One thing that a workflow waits for. `await call.run()` gives its decoded result."""

    kind = "value"
    effect: Policy = "fact"
    influence: Influence = "none"
    is_narrow = False
    """Whether it depends on its branch's `basis` alone, and not on the whole history."""
    is_from_elsewhere = False
    """Whether code off the workflow's loop makes it. Such code gets a recorded result at once."""
    inputs = ""
    function: StepFunction | None = None
    name: str
    spec: str
    """A hash of what the call asks for."""
    arguments: Any = None
    """JSON data that shows the call to a person, and names what changed after an edit."""
    # The execution sets the rest when the call is made.
    key: str
    history: int
    basis: int
    site: CallSite
    future: asyncio.Future[Any]
    variables: Context
    """The context variables that the body had set when it made the call."""
    seq = 0
    """The position of its record, once the body has received its result."""
    previous: IndexedRecord | None = None
    """The record that it replaces, when that cannot be reused."""
    doubt: IndexedIntent | None = None
    """This very call's intent, when its result was never recorded."""
    why = ""
    """Why it runs live although an earlier run made it."""
    cure = ""
    """Special advice, in case the run diverges at this call. `{run}` stands for the run's id."""
    is_retry = False
    """Whether it failed in a run that has since ended, and is being tried again."""
    is_recheck = False
    """Whether it is a read that runs only to see if `previous` still holds."""
    cause: BaseException | None = None
    """For an effect, or any call after a cancel: the exception that is being handled."""
    is_cleanup = False
    """Whether that exception comes from a failed call, or from the run's cancellation."""
    raised: type[BaseException] | None = None
    """The class of the exception that it raised, if it ran live in this execution."""

    async def run(self) -> Any:
        site = here()
        execution = site.execution
        future = execution.request(self, site)
        try:
            if execution.loop.has_thrown and not (self.cause or future.done()):
                await asyncio.sleep(0)  # After it, the exceptions being handled are visible again.
                execution.classify(self)
            return await future
        except asyncio.CancelledError:
            future.cancel()
            execution.abandon(self)
            raise

    def decode(self, record: Record) -> Any:
        """The value that the workflow sees. A `ValueError` makes the record unusable."""
        return record.value

    def throw(self, record: Record) -> Any:
        """The outcome of a record that holds an error: an exception to raise, or a value."""
        assert record.error
        return thaw(record.error, self.raised)

    def mismatch(self, stored: IndexedRecord | IndexedIntent) -> str:
        """Why what is stored under its key belongs to another call, if it does."""
        return ""

    def code(self) -> str:
        """A version that a record from an earlier run must share."""
        return ""

    def outdates(self, record: IndexedRecord) -> str:
        """Why an earlier run's record is stale although its key and history match, if it is."""
        return "" if record.code == self.code() else "its code changed"

    def upgrade(self, record: IndexedRecord) -> Upgrade | None:
        """What a record of format 1 that it has reused would hold in the present format."""
        return Upgrade(record.seq, self.basis, record.code, "") if self.is_narrow else None

    def gate_id(self, kind: GateKind) -> str:
        """The id of its gate of this kind."""
        return ""

    def as_cleanup(self) -> Cleanup:
        """The entry which says that it ran because of a failure."""
        earlier_forks = self.site.branch.take_earlier_forks()
        return Cleanup(self.key, self.name, self.arguments, self.seq, earlier_forks)

    def check_changes(self, record: Record) -> None:
        """Its record lists changes to memory. Raises if the run may miss them."""

    def restarts(self, record: IndexedRecord) -> bool:
        """Asked when the matched record's turn comes: whether to run live after all."""
        return False

    def token(self, record: Record) -> int:
        """What its result adds to a history. By default that is its value."""
        return token(
            self.key, plain(record.value), record.error and record.error.message, record.edited
        )


class Timeout(ReplayedCall):
    """A call that cuts short the calls that are made inside it."""

    def cover(self, call: ReplayedCall) -> None:
        """`call`, which has no record, was made inside this timeout."""


TIMEOUTS: ContextVar[tuple[Timeout, ...]] = ContextVar("onceward.timeouts", default=())
"""The timeouts that the running task is inside."""
