"""What calls change in memory, which a replay does not change again.

A live call's record lists the variables that it changed. A run that replays the record stops,
unless it still has the very object, or the object belongs to the world outside the run.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from onceward.errors import OncewardError
from onceward.values.contents import has_token, token_of
from onceward.values.fingerprints import Fingerprint
from onceward.values.keys import ATOMS
from onceward.values.objects import is_scalar
from onceward.values.variables import (
    Changed,
    Snapshot,
    Variable,
    Variables,
    is_data,
    reachable_from,
)

Snapshots = dict[tuple[str, str], tuple[Variable, Snapshot]]


class Reach(NamedTuple):
    """The memory that a step's function can change."""

    function: Any
    home: str
    code: Fingerprint
    shared: list[tuple[Any, str]]
    """The globals that it changes and other code reads, each after its namespace or class."""
    passed: Sequence[Any] = ()
    """Objects that it gets as they are and not as copies, such as a library's `deps`."""

    def variables(self) -> Variables:
        found = Variables(self.home)
        for holder, name in self.shared:
            if isinstance(holder, dict):
                found.add("", name, holder, holder.get(name))
            else:
                found.add(holder.__name__, f".{name}", holder, vars(holder).get(name))
        found.open("", self.function)
        for value in self.passed:
            found.add("()", type(value).__name__, value, value)
        return found

    def shared_holders(self) -> Iterator[Any]:
        for holder, name in self.shared:
            yield from (holder, (holder if isinstance(holder, dict) else vars(holder)).get(name))

    def snapshots(self) -> Snapshots:
        return {key: (x, Snapshot(x.value, self.home)) for key, x in self.variables().items()}

    def changes(self, before: Snapshots, alone: bool) -> tuple[Changed, ...]:
        """What a call has changed. Unless it ran `alone`, the body has moved meanwhile."""
        found, nothing = [], Snapshot(None, "")
        for key, (variable, new) in self.snapshots().items():
            differs = new.state != (before[key][1] if key in before else nothing).state
            # Where two looks cannot tell, it counts if the step's own code changes that name.
            is_own = variable.name in self.code.changes
            changed = (alone or is_own) if differs else (new.is_partial and is_own)
            if changed and is_data(variable.value):
                in_place = key in before and before[key][0].value is variable.value
                token = token_of(variable.value if in_place else variable.holder)
                found.append(Changed(*key, token))
        return tuple(found)


class Memory:
    """Of one execution."""

    def __init__(self, body: Fingerprint) -> None:
        self._body = body

    def names(self, value: Any) -> bool:
        """Whether the body names it outside itself, so that it was there before the run."""
        return id(value) in self._surroundings

    def replay(self, call: str, reach: Reach, changes: Iterable[Changed]) -> None:
        """A call that made `changes` is being reused. Raises if the run would miss one."""
        variables = reach.variables()
        for change in changes:
            variable = variables.get((change.owner, change.name))
            variable = variable or variables.get((change.owner, ""))
            if not variable or has_token(change.holder, variable.holder, variable.value):
                continue  # The function no longer has it, or has the very object that it changed.
            is_shared = any(variable.holder is x for x in reach.shared_holders())
            if is_shared or not any(map(self._is_outside, (variable.holder, variable.value))):
                raise _missed(call, change)

    def _is_outside(self, value: Any) -> bool:
        """Whether it was there before the run, as opposed to being made by the body."""
        kind = type(value)
        is_immutable = kind in ATOMS or issubclass(kind, tuple | frozenset) or is_scalar(kind)
        return not is_immutable and id(value) in self._outside

    @cached_property
    def _surroundings(self) -> dict[int, Any]:
        return {id(value): value for value in self._body.surroundings}

    @cached_property
    def _outside(self) -> dict[int, Any]:
        return reachable_from(self._surroundings.values())


def _missed(call: str, change: Changed) -> OncewardError:
    name = change.owner + change.name if change.name[0] == "." else change.name
    return OncewardError(
        "step.changed_memory",
        f"{call} changed {name} in memory, and that change is gone, because a recorded call is not "
        f"run again. Have {call} return the value and let the workflow keep it, or get a client or "
        "a cache through Depends. Then resume the run.",
    )
