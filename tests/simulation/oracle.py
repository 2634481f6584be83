"""What really happened, and what that forbids. It imports nothing from the engine.

Every execution has a unique stamp, which is its result. So whenever a workflow receives a result,
the oracle knows which execution made it, when, for whom and after which effects.
"""

import itertools
import math
import re
from collections import Counter
from dataclasses import dataclass, field

STAMP = re.compile(r"x\d+#")
EFFECTS = ("idempotent", "once", "approved")
ONCE = ("once", "approved")


class Violation(Exception):
    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


@dataclass(frozen=True)
class Caller:
    """One logical call."""

    kind: str
    identity: str
    """Its statement, with the items and iterations that it is inside."""
    name: str
    """The part of its arguments that survives an edit."""
    text: str
    """Its arguments."""
    branch: tuple
    """Named branches are strings. One that only has a position is an object equal to no other."""
    after: frozenset
    """The effects that truly precede it."""
    flaky: bool = False
    position: int = 0
    """How much its pass had received when it was made."""

    @property
    def items(self):
        return [part for part in self.branch if isinstance(part, str)]


@dataclass
class Execution:
    caller: Caller
    stamp: str
    run: int
    started: int
    finished: float = math.inf
    failed: bool = False
    vouched: bool = False
    """A person chose it as the result of some call."""


@dataclass
class Pass:
    """One execution of the workflow's body, from its start."""

    trace: list = field(default_factory=list)
    received: set = field(default_factory=set)
    requests: Counter = field(default_factory=Counter)


class Oracle:
    def __init__(self):
        self.violations = []
        self.executions = {}
        self.recorded = set()
        """The stamps that the store's journal holds."""
        self.decided = set()
        """The stamps that the store's gates hold."""
        self.run = 0
        self.rechecked = self.retried = 0
        """The latest runs that had to read again, and to retry failures."""
        self.revised = False
        self.troubled = False
        """Whether anything has failed, so that resuming an ended run has something to retry."""
        self._ticks = itertools.count()
        self._settled = []
        """What the next pass must receive first, in this order."""
        self._first_asked = {}
        self._most_asked = Counter()
        self._repeats = Counter()
        self._approved = set()
        self._homes = {}

    def fail(self, kind, detail):
        self.violations.append(Violation(kind, detail))

    def resume(self, *, edited, recheck, ended):
        self.run += 1
        self.rechecked = self.run if recheck else self.rechecked
        self.retried = self.run if ended else self.retried
        if edited or recheck or (ended and self.troubled):
            self.revised, self._settled = True, []

    def approve(self, name, *, repeat):
        self._approved.add(name)
        self._repeats[name] += repeat

    def reuse(self, name, result):
        """The execution called `name` now belongs to another call, so its own may run again."""
        self._repeats[name] += 1
        for stamp in STAMP.findall(str(result)):
            self.executions[stamp].vouched = True

    def supply(self, kind, text):
        """A result that a person makes up."""
        execution = self._add(Caller(kind, "", "", text, (), frozenset()))
        execution.vouched = True
        return self.finish(execution)

    def ask(self, current, caller):
        current.requests[caller.name] += 1
        most = max(self._most_asked[caller.name], current.requests[caller.name])
        self._most_asked[caller.name] = most
        self._first_asked.setdefault((self.run, caller.text), next(self._ticks))

    def start(self, current, caller):
        """A step, tool or model request begins."""
        earlier = [e for e in self.executions.values() if e.caller.name == caller.name]
        if caller.kind in ONCE:
            allowed = self._most_asked[caller.name] + self._repeats[caller.name]
            if len(earlier) >= allowed:
                self.fail("repeated", f"{caller.text} ran again without a gate")
        if caller.kind == "approved" and caller.name not in self._approved:
            self.fail("repeated", f"{caller.text} ran without approval")
        for other in earlier:
            same = (other.caller.identity, other.caller.text) == (caller.identity, caller.text)
            if same and caller.identity and other.stamp in self.recorded:
                # A reply depends on nothing but its request and its branch.
                pure = caller.kind == "model" and len(caller.items) == len(caller.branch)
                if not self.revised or (pure and not other.failed):
                    self.fail("paid again", f"{caller.text} was recorded as {other.stamp}")
        if caller.kind in EFFECTS and caller.position > len(self._settled):
            self._settled = current.trace[: caller.position]
        return self._add(caller)

    def _add(self, caller):
        stamp = f"x{len(self.executions)}#"
        self.executions[stamp] = Execution(caller, stamp, self.run, next(self._ticks))
        return self.executions[stamp]

    def finish(self, execution, failed=False):
        execution.finished, execution.failed = next(self._ticks), failed
        self.troubled |= failed
        return execution.stamp

    def observe(self, current, identity, outcome):
        """The workflow learns something. Without a revision, every pass learns the same."""
        at, event = len(current.trace), (identity, outcome)
        current.trace.append(event)
        if at < len(self._settled):
            if self._settled[at] != event:
                self.fail("replayed differently", f"{self._settled[at]} became {event}")
        elif not self.revised:
            self._settled.append(event)

    def rest(self, current):
        """The pass ended or parked, so all that it saw must hold from now on."""
        if len(current.trace) < len(self._settled):
            self.fail("replayed differently", f"{self._settled[len(current.trace)]} never came")
        self._settled = list(current.trace)

    def receive(self, current, caller, stamp):
        """The workflow gets `stamp` as the result, or the failure, of `caller`."""
        execution, twice = self.executions[stamp], stamp in current.received
        current.received.add(stamp)
        if stamp not in self.recorded and not (caller.kind == "ask" and stamp in self.decided):
            self.fail("not durable", f"{caller.text} saw {stamp} before the store had it")
        if execution.vouched and caller.kind != "ask":
            return
        if (execution.caller.kind, execution.caller.text) != (caller.kind, caller.text):
            self.fail("misplaced", f"{caller.text} got the result of {execution.caller.text}")
        if twice:
            self.fail("misplaced", f"{stamp} went to two calls of {caller.text}")
        known = execution.caller if execution.caller.identity else caller
        if self._homes.setdefault(stamp, known.items) != caller.items:
            self.fail("misplaced", f"{stamp} of {self._homes[stamp]} went to {caller.items}")
        if execution.failed and execution.run < self.retried and caller.flaky:
            self.fail("not retried", f"{caller.text} got the old failure {stamp}")
        if caller.kind not in ("model", "ask") and (why := self._stale(current, caller, execution)):
            self.fail("stale", f"{caller.text} got {stamp}, although {why}")

    def _stale(self, current, caller, execution):
        if caller.kind == "read" and execution.run < self.rechecked:
            return "reads were rechecked"
        for stamp in sorted(caller.after):
            if self.executions[stamp].finished > execution.started:
                return f"it must follow {stamp}"
        if gone := execution.caller.after - current.received:
            return f"it followed {sorted(gone)}, which no longer come first"
        for other in self.executions.values():
            if other.caller.kind in EFFECTS and other.caller.identity and other.run > execution.run:
                asked = self._first_asked.get((other.run, caller.text), math.inf)
                pairs = zip(other.caller.branch, execution.caller.branch, strict=False)
                if asked > other.started and all(a == b for a, b in pairs):
                    return f"{other.stamp} overtook it"
        return ""
