"""What the oracle knows of calls and executions."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field

STAMP = re.compile(r"x\d+#")
ONCE = ("once", "approved", "threaded", "keyed")
EFFECTS = ("idempotent", "shared", *ONCE)
REPLY_TOKENS = 2000


class Violation(Exception):
    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


@dataclass(frozen=True)
class Caller:
    """One logical call."""

    kind: str
    identity: str
    """Its statement, with the items and iterations that it is inside. Empty if that is unknown."""
    name: str
    """The part of its arguments that survives an edit."""
    text: str
    """Its arguments."""
    branch: tuple = ()
    """Named branches are strings. One that only has a position is an object equal to no other."""
    after: frozenset = frozenset()
    """The effects that truly precede it."""
    keyed: frozenset = frozenset()
    """The `once_per` calls before it. Several may have got the same effect's result."""
    spared: frozenset = frozenset()
    """The effects that an earlier fork made for the other items of its own fork."""
    seen: frozenset | None = None
    """The answers before it, and the reads that count for it. None if the order leaves doubt."""
    tool: str = ""
    """The name of its step or tool, or the label of its agent."""
    variant: int = 0
    """Which of the steps of that name it calls."""
    note: str = ""
    """What the body has left for it in a shared variable."""
    flaky: bool = False
    nests: bool = False
    handling: bool = False
    """Whether it is made in an `except` or `finally` block, with an exception under way."""
    cleanup: bool = False
    """Whether that exception is a call's failure, or the run's cancellation."""
    asked_by: str = ""
    """For a tool, the reply that asks for it."""
    position: int = 0
    """How much its pass had received when it was made."""

    @property
    def items(self):
        return [part for part in self.branch if isinstance(part, str)]

    @property
    def has_a_fixed_key(self):
        """Whether no edit elsewhere can change its branch, or its count among identical calls."""
        named = len(self.items) == len(self.branch)
        return bool(self.identity) and named and not self.name.endswith("same")

    @property
    def undoes(self):
        """The effects that it may undo."""
        return self.after - self.spared if self.cleanup and self.kind in EFFECTS else frozenset()

    @property
    def past(self):
        return self.seen, self.after, self.keyed

    @property
    def request(self):
        return self.text, self.tool, self.variant

    def is_related_to(self, other):
        """Whether one's branch is certainly the other's, or around it."""
        return all(a == b for a, b in zip(self.branch, other.branch, strict=False))

    def may_be_related_to(self, other):
        return all(a == b for a, b in zip(self.items, other.items, strict=False))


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
    kept: bool = False
    """A decision for many gates may have chosen it as the result of an identical call."""
    restores: tuple = ()
    """If it may only put back what a cleanup undid: the executions that it stands for."""


@dataclass
class Pass:
    """One execution of the workflow's body, from its start."""

    trace: list = field(default_factory=list)
    received: set = field(default_factory=set)
    requests: Counter = field(default_factory=Counter)
    waiting: list = field(default_factory=list)
    """The step calls that have had no outcome yet."""
    callers: dict = field(default_factory=dict)
    """By text."""
