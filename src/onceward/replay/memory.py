"""What calls change in memory, which a replay does not change again.

A live call's record lists the variables that it changed. A run that replays the record stops if it
may read one of them, since it would go on with a wrong value.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from onceward.errors import OncewardError
from onceward.values.contents import has_token, token_of
from onceward.values.fingerprints import Fingerprint
from onceward.values.keys import ATOMS
from onceward.values.objects import (
    attributes_of,
    is_scalar,
)
from onceward.values.uses import Uses, covers
from onceward.values.variables import (
    Changed,
    Snapshot,
    Variable,
    Variables,
    is_data,
    reachable_from,
)


class Reach(NamedTuple):
    """The memory that a step's function can change, and that the run might read."""

    function: Any
    home: str
    code: Fingerprint
    shared: list[tuple[Any, str]]
    """The globals that the body names too, each with its namespace, class or function."""
    passed: Sequence[Any] = ()
    """Objects that it gets as they are and not as copies, such as a library's `deps`."""

    def variables(self) -> Variables:
        uses = self.code.uses
        found = Variables(self.home, None if uses.is_dynamic else uses.mentions)
        for holder, name in self.shared:
            if isinstance(holder, dict):
                found.add("", name, holder, holder.get(name))
            else:
                found.add(holder.__name__, f".{name}", holder, vars(holder).get(name))
        found.open("", self.function)
        for value in self.passed:
            found.add("()", type(value).__name__, value, value)
        return found

    def snapshots(self) -> dict[tuple[str, str], tuple[Variable, Snapshot]]:
        return {key: (x, Snapshot(x.value, self.home)) for key, x in self.variables().items()}


class _Lost(NamedTuple):
    call: str
    change: Changed
    holder: Any
    is_the_runs: bool
    """If it is not, steps that read it look at the world, as they would at a database."""


class Memory:
    """Of one execution."""

    def __init__(self, body: Fingerprint) -> None:
        self._body = body
        self.lost: dict[int, dict[str, _Lost]] = {}
        """The changes that only a later step could miss, by the id of their holder and by name."""

    def names(self, value: Any) -> bool:
        """Whether the body names it outside itself, so that it was there before the run."""
        return id(value) in self._surroundings

    def matters(self, reach: Reach) -> bool:
        """For a step from outside the run: whether the body looks at anything that it holds."""
        body, variables = self._body.uses_beside(reach.code), reach.variables().values()
        names = {x.name for x in variables} | {x.partition("[")[0] for x in reach.code.uses.changes}
        names.update(name for x in variables for name in self._body.names_of(x.value))
        wholes = {name for x in variables for name in self._body.names_of(x.holder)}
        looks = {name.partition("[")[0] for name in body.reads | body.resets}
        return not (names.isdisjoint(looks) and wholes.isdisjoint(body.passed | body.shown))

    def changes(
        self, reach: Reach, before: dict[tuple[str, str], tuple[Variable, Snapshot]], alone: bool
    ) -> tuple[Changed, ...]:
        """What a call has changed. Unless it ran `alone`, the body has moved meanwhile."""
        found, nothing = [], Snapshot(None, "")
        for key, (variable, new) in reach.snapshots().items():
            old, name = before[key][1] if key in before else nothing, variable.name
            if old.state == new.state and not new.is_partial:
                continue
            if not covers(reach.code.uses.changes, name) and (
                old.state == new.state
                or (not alone and covers(self._body.uses_beside(reach.code).changes, name))
            ):
                continue
            in_place = key in before and before[key][0].value is variable.value
            token = token_of(variable.value if in_place else variable.holder)
            keys = old.changed_keys(new)
            found.append(Changed(variable.owner, name, token, keys, is_data(variable.value)))
        return tuple(found)

    def replay(self, call: str, reach: Reach, changes: Iterable[Changed]) -> None:
        """A call that made `changes` is being reused. Raises if the body may miss one."""
        variables, body = reach.variables(), self._body.uses_beside(reach.code)
        for change in changes:
            owner, name, keys = change.owner, change.name, change.keys
            if not (variable := variables.get((owner, name)) or variables.get((owner, ""))):
                continue  # The function has been edited, and no longer has it.
            names = {name, *self._body.names_of(variable.value)}
            is_reset = any(covers(body.resets, x, keys) for x in names)
            if not is_reset and has_token(change.holder, variable.holder, variable.value):
                continue  # This process still has the very object that it changed.
            is_the_runs, reads = not self._is_outside(variable.holder, reach), body.reads
            if is_the_runs and self._is_outside(variable.value, reach):
                # The body has handed an object from outside to one of its own.
                is_the_runs, reads = False, body.direct_reads
            if any(covers(reads, x, keys) for x in names) or self._is_shown(variable, body):
                raise _missed(call, change, "The workflow reads it")
            is_private = name in (body.built - body.given) | reach.code.uses.caches
            if is_the_runs and (not is_private or covers(body.result_reads, name, keys)):
                raise _missed(call, change, "The workflow made it, and may read it")
            lost = _Lost(call, change, variable.holder, is_the_runs or is_reset)
            self.lost.setdefault(id(variable.holder), {})[name] = lost

    def admit(self, call: str, reach: Reach | None, is_once: bool, passed: Iterable[Any]) -> None:
        """A call is about to run live. Raises if it may read what a reused call had changed."""
        for lost in (x for value in passed for x in self.lost.get(id(value), {}).values()):
            raise _missed(lost.call, lost.change, f"{call} is given it, and was not run")
        if reach is None:
            return
        uses, holders = reach.code.uses, {id(x.holder) for x in reach.variables().values()}
        for lost in (x for holder in holders for x in self.lost.get(holder, {}).values()):
            name, keys = lost.change.name, lost.change.keys
            # Filling a cache again does no harm, unless what fills it is a `once` effect.
            refills = name in uses.caches and not (is_once and lost.change.is_data)
            reads = covers(uses.reads, name, keys) or covers(uses.result_reads, name, keys)
            if lost.is_the_runs and reads and not refills:
                raise _missed(lost.call, lost.change, f"{call} reads it, and was not run")

    def _is_shown(self, variable: Variable, body: Uses) -> bool:
        names = self._body.names_of(variable.holder)
        return bool(attributes_of(variable.holder)) and not body.shown.isdisjoint(names)

    def _is_outside(self, value: Any, reach: Reach) -> bool:
        """Whether it was there before the run, as opposed to being made by the body."""
        is_global = any(value is holder for holder, _ in reach.shared)
        return is_global or (id(value) in self._outside and not _is_immutable(value))

    @cached_property
    def _surroundings(self) -> dict[int, Any]:
        return {id(value): value for value in self._body.surroundings}

    @cached_property
    def _outside(self) -> dict[int, Any]:
        return reachable_from(self._surroundings.values())


def _is_immutable(value: Any) -> bool:
    return type(value) in ATOMS or isinstance(value, tuple | frozenset) or is_scalar(type(value))


def _missed(call: str, change: Changed, reader: str) -> OncewardError:
    name = change.owner + change.name if change.name[0] == "." else change.name
    return OncewardError(
        "step.changed_memory",
        f"{call} changed {name} in memory, and that change is gone, because a recorded call is not "
        f"run again. {reader}. Have {call} return the value, let the workflow keep it, and "
        "resume the run.",
    )
