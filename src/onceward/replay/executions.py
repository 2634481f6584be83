"""A line's earlier `once` executions, and which of them a live call may be repeating."""

from __future__ import annotations

import asyncio
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from onceward.journal.entries import IndexedIntent, Intent
from onceward.jsontext import dumps
from onceward.replay.branches import branch_of, spec_of

_COMPARED_BYTES = 4000
_WORD = re.compile(r"[a-zA-Z0-9]+|\w")
"""Other scripts go letter by letter, since some have no spaces."""
Concerns = Callable[[IndexedIntent], bool]


def _likeness(old: Any, new: Any) -> tuple[int, int]:
    """Greater when `new` keeps more words of `old`, and then when it adds fewer."""
    before, after = (
        Counter(_WORD.findall(dumps(data)[:_COMPARED_BYTES].decode(errors="ignore")))
        for data in (old, new)
    )
    return (before & after).total(), -(after - before).total()


class Executions:
    """An execution is *open* until this run reuses its result or knowingly repeats it.

    An open one is *accounted for* once a call has taken its place. From then on it concerns only
    its own branch, and calls that ask for the very same thing.
    """

    def __init__(self, ended_before: float) -> None:
        """Runs that were created before `ended_before` have ended."""
        self.all: dict[int, IndexedIntent] = {}
        """With those that were since repeated, which an open gate may still show."""
        self.by_idempotency_key: dict[str, IndexedIntent] = {}
        self._ended_before = ended_before
        self._open: set[int] = set()
        self._successors: dict[int, Intent | None] = {}
        """For an execution that a person has decided about: the call that took its place."""
        self._by_key: dict[str, IndexedIntent] = {}
        self._by_branch: defaultdict[str, dict[int, IndexedIntent]] = defaultdict(dict)
        self._unaccounted: defaultdict[str, OrderedDict[int, IndexedIntent]]
        self._unaccounted = defaultdict(OrderedDict)
        """By tool."""
        self._by_spec: defaultdict[str, dict[int, IndexedIntent]] = defaultdict(dict)
        """The open ones whose place no identical call has taken."""
        self._displaced: dict[int, IndexedIntent] = {}
        """The open ones whose place a different call has taken, since a run last ended."""
        self._watchers: defaultdict[int | str, list[asyncio.Future[None]]] = defaultdict(list)

    def add(self, intent: IndexedIntent) -> None:
        self.follow(intent)
        seq = intent.seq
        self.all[seq] = self._by_key[intent.key] = intent
        self.by_idempotency_key[intent.idempotency_key] = intent
        self._open.add(seq)
        self._by_branch[branch_of(intent.key)][seq] = self._by_spec[intent.spec][seq] = intent
        self._unaccounted[intent.name][seq] = intent

    def follow(self, intent: Intent) -> None:
        """Take note of what a new execution repeats or replaces."""
        self.close(intent.repeats)
        self.replace(intent.replaces or intent.repeats, intent.key, intent)
        if (same := self._by_key.get(intent.key)) and not self.is_unaccounted(same):
            self.account_for(same, intent.key)

    def replace(
        self, seq: int, key: str, successor: Intent | None, is_replayed: bool = True
    ) -> None:
        """A person has decided about the call at `key`, whose gate showed the execution `seq`.

        Until a denial `is_replayed`, an identical call elsewhere may still be that one repeated.
        """
        if (intent := self.all.get(seq)) is None:
            return
        is_own = branch_of(intent.key) == branch_of(key)
        ended = (
            isinstance(successor, IndexedIntent) and successor.run.created_at < self._ended_before
        )
        if is_own:
            self._successors[seq] = successor or self._successors.get(seq)
        # From another branch this holds once the run has ended, since the real repeat may follow.
        if (is_own or ended) and (is_replayed or spec_of(key) != intent.spec):
            self.account_for(intent, key)
        elif is_own:
            self._unaccounted[intent.name].pop(seq, None)
        if ended:
            self._displaced.pop(seq, None)

    def close(self, seq: int) -> None:
        if seq in self._open:
            self._open.remove(seq)
            intent = self.all[seq]
            del self._by_branch[branch_of(intent.key)][seq]
            self.account_for(intent, intent.key)

    def account_for(self, intent: IndexedIntent, key: str) -> None:
        """The call at `key` takes the place of `intent`."""
        if spec_of(key) == intent.spec:
            self._by_spec[intent.spec].pop(intent.seq, None)
            self._displaced.pop(intent.seq, None)
        elif intent.seq in self._by_spec[intent.spec]:
            self._displaced[intent.seq] = intent
        if self._unaccounted[intent.name].pop(intent.seq, None):
            self.wake(intent.seq)

    def is_open(self, intent: IndexedIntent) -> bool:
        return intent.seq in self._open

    def is_unaccounted(self, intent: IndexedIntent) -> bool:
        return intent.seq in self._unaccounted[intent.name]

    def tools(self) -> list[str]:
        """The tools that have an execution which nothing accounts for."""
        return [name for name, intents in self._unaccounted.items() if intents]

    def under_key(self, key: str, concerns: Concerns) -> IndexedIntent | None:
        """The open execution of this very call, or the one that has since taken its place."""
        same = self._by_key.get(key)
        if not (same and same.seq in self._open and concerns(same)):
            return None
        # After edits from A to B and back, B is what the world has seen last.
        while isinstance(later := self._successors.get(same.seq), IndexedIntent):
            if later.seq not in self._open or not concerns(later):
                break
            same = later
        return same

    def identical(self, spec: str, concerns: Concerns) -> IndexedIntent | None:
        """An open execution, in any branch, that asked for the very same thing."""
        return next(filter(concerns, reversed(self._by_spec.get(spec, {}).values())), None)

    def counterpart(self, key: str, arguments: Any, concerns: Concerns) -> IndexedIntent | None:
        """The open execution in the call's own branch that it most likely takes the place of."""
        fallback = None
        for intent in filter(concerns, self._by_branch.get(branch_of(key), {}).values()):
            if self.is_unaccounted(intent):
                return intent
            if intent.seq not in self._successors or self._is_nearer(arguments, intent):
                fallback = intent
        return fallback

    def _is_nearer(self, arguments: Any, intent: IndexedIntent) -> bool:
        """Whether a call is more like `intent` than the one that was approved in its place.

        That one may have been a new call, inserted before the reworded form of `intent`.
        """
        successor = self._successors[intent.seq]
        return successor is None or (
            _likeness(intent.arguments, arguments)
            > _likeness(intent.arguments, successor.arguments)
        )

    def stray(self, tools: Iterable[str], concerns: Concerns) -> IndexedIntent | None:
        """An execution of one of `tools`, in any branch, that nothing accounts for."""
        for tool in tools:
            if found := next(filter(concerns, reversed(self._unaccounted[tool].values())), None):
                return found
        return None

    def displaced(self, concerns: Concerns) -> IndexedIntent | None:
        return next(filter(concerns, reversed(self._displaced.values())), None)

    def show_others_first(self, intent: IndexedIntent) -> None:
        """A gate shows this stray, so the next gate should show another."""
        if self.is_unaccounted(intent):
            self._unaccounted[intent.name].move_to_end(intent.seq, last=False)

    def watch(self, intent: IndexedIntent, path: str) -> asyncio.Future[None]:
        """Resolves when `intent` is accounted for, or when the branch at `path` has ended."""
        changed = asyncio.Future[None]()
        self._watchers[intent.seq].append(changed)
        self._watchers[path].append(changed)
        return changed

    def wake(self, what: int | str) -> None:
        for changed in self._watchers.pop(what, ()) if self._watchers else ():
            if not changed.done():
                changed.set_result(None)
