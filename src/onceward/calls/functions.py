"""Which function a step runs, and how that differs from the function of a stored call."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from msgspec.structs import replace

from onceward.journal.entries import StepFunction
from onceward.jsontext import dumps
from onceward.replay.calls import Execution, Identified
from onceward.replay.memory import Reach
from onceward.values.classes import may_be_one_name
from onceward.values.contents import Composite, Contents
from onceward.values.fingerprints import Fingerprint, fingerprint_of
from onceward.values.keys import digest
from onceward.values.settings import called_among, counted
from onceward.values.sources import package_of

_CURE = "what differs in each process, such as a client or a token, should come through Depends"


class _Sighting(NamedTuple):
    """What `identify` last found for a step, and all that this depends on."""

    identified: Identified
    function: Any
    classes: Sequence[Any]
    contents: Contents
    reached: Fingerprint
    body: Fingerprint
    other_steps: Fingerprint | None
    """The body with its steps, if what they read or change bears on this one."""
    arguments_hash: str
    """The run's, if it matters."""
    is_plain: bool
    """Whether it is a function that holds nothing, and so stays the same through an execution."""

    def holds(self, step: Subject, classes: Sequence[Any], execution: Execution) -> bool:
        return (
            self.function is step.function
            and self.classes == classes
            and self.body is execution.body
            and (not self.arguments_hash or self.arguments_hash == execution.arguments_hash)
            and self.contents.is_current
            and self.reached.is_current
            and (self.other_steps is None or self.other_steps.is_current)
        )

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A deep copy of a step starts with none, since this holds modules."""
        return type(None), ()


class Subject(Composite):
    """What `identify` needs to know of a step."""

    is_step = True
    function: Any
    effect: str
    defined_at: float
    is_closure: bool
    """Whether it was defined inside a run."""
    sighting: _Sighting | None = None

    def parts(self) -> list[Any]:
        return [self.function]


def exact_arguments(values: dict[str, Any], plain: bool) -> tuple[str, list[Any]]:
    """A hash of all that a function can see in its arguments, and the classes among them."""
    ordered = [values[name] for name in sorted(values)]
    if plain:
        return digest(dumps(ordered))[:12], []
    contents = Contents("", arguments=True)
    return digest(contents.of(ordered))[:12], list(dict.fromkeys(contents.code))


def identify(step: Subject, classes: Sequence[Any], execution: Execution) -> Identified:
    """`classes` are those of its arguments, whose methods it can run."""
    if known := execution.functions.get((step, *classes)):
        return known
    seen = step.sighting
    if not (seen and seen.holds(step, classes, execution)):
        seen = step.sighting = _sighting(step, classes, execution)
    execution.fingerprints.add(seen.reached)
    if seen.is_plain:
        execution.functions[step, *classes] = seen.identified
    return seen.identified


def _sighting(step: Subject, classes: Sequence[Any], execution: Execution) -> _Sighting:
    contents = Contents(home := package_of(step.function), apart=True)
    shape = contents.of(step.function)
    is_plain = isinstance(step.function, FunctionType) and not shape[1][1]
    reached = fingerprint_of([*contents.code, *classes], step.defined_at)
    data = "" if is_plain else digest(shape, contents.held)[:12]
    holder = step.function.__self__ if isinstance(step.function, MethodType) else step
    is_the_runs = step.is_closure or (holder is not step and not execution.memory.names(holder))
    variable = execution.body.names.get(id(holder), "")
    key = (
        reached,
        data,
        variable,
        is_the_runs,
        step.effect,
        step.is_closure,
        contents.mutable,
        contents.opaque,
        *contents.holders,
        *contents.settings,
    )
    if not (known := execution.functions.get(key)):
        mutables = execution.body.mutables
        both = [place for x, place in reached.mutables.items() if x in mutables]
        function = _function_of(step, contents, reached, execution, bool(both), data, variable)
        names = {f"self{x}" if x[0] == "." else x: digest(part)[:12] for x, part in contents.held}
        function = replace(function, id=digest(function)[:12], held=names)
        filled = both and _changed_for_the_body(both, reached, execution.body)
        filled += _changed_for_other_steps(reached, execution.body)
        reach = Reach(step.function, home, reached, filled)
        is_watched = filled or (is_the_runs and (contents.mutable or contents.variables))
        known = execution.functions[key] = function, reach if is_watched else None
    identified = known[0], known[1] and known[1]._replace(function=step.function)
    arguments = execution.arguments_hash if known[0].arguments or known[0].version else ""
    is_affected = contents.settings or reached.settings or reached.of_cells
    others = execution.body.with_steps() if is_affected or _changed_globals(reached) else None
    seen = step.function, classes, contents, reached, execution.body, others, arguments, is_plain
    return _Sighting(identified, *seen)


def _changed_for_the_body(
    shared: list[tuple[Any, str]], step: Fingerprint, body: Fingerprint
) -> list[tuple[Any, str]]:
    """The `shared` globals that the step's own code changes: all, if it changes an attribute.

    What a helper of both changes, such as its cache, the body changes for itself.
    """
    changes = {name for own in step.functions - body.functions for name in own.changes}
    if any(f".{name}" in changes for facts in body.functions for name in facts.attributes):
        return shared
    return [place for place in shared if place[1] in changes]


def _changed_globals(step: Fingerprint) -> list[tuple[Any, str]]:
    return [place for place in step.mutables.values() if place[1] in step.changes]


def _changed_for_other_steps(step: Fingerprint, body: Fingerprint) -> list[tuple[Any, str]]:
    """The globals that the step changes, and that the code of another step only reads."""
    changed = _changed_globals(step)
    others = body.with_steps().functions - step.functions - body.functions if changed else ()
    read = {name for facts in others for name in facts.globals - facts.changes}
    return [place for place in changed if place[1] in read]


def _constants(contents: Contents, step: Fingerprint, body: Fingerprint) -> dict[str, str]:
    """With the settings that count, and without a notebook's globals that the run assigns."""
    if not (contents.settings or step.settings or step.of_cells):
        return step.constants
    whole = body.with_steps()
    by_run = called_among(step.running | whole.running, step.entries | whole.entries)
    assigned = step.of_cells.keys() & {name for facts in by_run for name in facts.reassigned}
    constants = {name: item for name, item in step.constants.items() if name not in assigned}
    settings = [*contents.settings, *step.settings]
    return constants | counted(settings, called_among(step.running, step.entries), by_run)


def _function_of(
    step: Subject,
    contents: Contents,
    reached: Fingerprint,
    execution: Execution,
    shares_a_global: bool,
    data: str,
    variable: str,
) -> StepFunction:
    body, is_unseen = execution.body, contents.opaque or contents.variables
    shared = shares_a_global or not contents.variables.isdisjoint(body.changes)
    shared &= step.effect != "pure"
    follows_body = shared or (step.is_closure and (contents.mutable or contents.variables))
    return StepFunction(
        id="",
        origin=" ".join(_origin(x) for x in contents.code if isinstance(x, FunctionType)),
        code=reached.code,
        constants=_constants(contents, reached, body),
        data=data,
        variable=variable if is_unseen else "",
        arguments=execution.arguments_hash if is_unseen else "",
        holders=digest(contents.holders)[:12] if contents.holders and not contents.opaque else "",
        version=execution.version if follows_body else "",
        body_constants=body.constants if follows_body else {},
        keeps_history=shared or step.is_closure,
    )


def with_passed(step: Subject, reach: Reach | None, passed: list[Any]) -> Reach:
    """`reach`, for a call that also gets objects as they are, and can run their methods."""
    contents = Contents(home := package_of(step.function))
    contents.of((step.function, *passed))
    reached = fingerprint_of(contents.code, step.defined_at)
    return Reach(step.function, home, reached, reach.shared if reach else [], passed)


def _origin(function: FunctionType) -> str:
    module, code = str(function.__globals__.get("__name__")), function.__code__
    if module.startswith(("__main__", "_onceward_")):
        file = function.__globals__.get("__file__") or ""
        module = os.path.splitext(os.path.basename(file))[0]
    return f"{module}:{code.co_qualname}"


def other_function(old: StepFunction, new: StepFunction) -> str:
    """Why `new` is not `old` or an edit of its code, if it is not."""
    if old.id == new.id:
        return ""
    if old.data != new.data or (old.variable and new.variable and old.variable != new.variable):
        names = _changed(old.held, new.held)
        return _changed_constants(old, new, ()) or (
            f"the data that its function holds changed{f': {names}' if names else ''}; {_CURE}"
        )
    before, now = old.origin.split(), new.origin.split()
    if len(before) == len(now) and all(map(may_be_one_name, before, now)):
        return ""
    unchanged = (old.code, old.constants) == (new.code, new.constants)
    if unchanged and not any(_still_exists(origin) for origin in before if origin not in now):
        return ""  # It has moved.
    return f"it is now {new.origin.partition(' ')[0]}, and was {old.origin.partition(' ')[0]}"


def _still_exists(origin: str) -> bool:
    module, _, name = origin.partition(":")
    found: Any = sys.modules.get(module)
    for part in name.partition(".<locals>")[0].split("."):
        found = vars(found).get(part) if hasattr(found, "__dict__") else None
    function = found.function if isinstance(found, Subject) else found
    return isinstance(function, FunctionType) and function.__module__ == module


def edit_between(old: StepFunction, new: StepFunction, results: Collection[str] = ()) -> str:
    """What was edited in the code that it names, if anything was.

    A new field in one of the classes named in `results` is no edit, since old records still load.
    """
    constants = _changed_constants(old, new, results)
    if old.code != new.code:
        return "its code changed"
    return constants


def _changed_constants(old: StepFunction, new: StepFunction, results: Collection[str]) -> str:
    names = [
        name
        for name in sorted(old.constants.keys() | new.constants.keys())
        if old.constants.get(name) != new.constants.get(name)
        and (name in old.constants or name.partition(".")[0] not in results)
    ]
    return f"{', '.join(names[:5])} changed" if names else ""


def _changed(old: dict[str, str], new: dict[str, str]) -> str:
    return ", ".join([x for x in sorted(old.keys() & new.keys()) if old[x] != new[x]][:5])


def changed_values(old: StepFunction, new: StepFunction, said: str) -> str:
    """Sentences for a gate that has `said` this so far: which values differ, and the cure."""
    before, now = (x.body_constants | x.constants | x.held for x in (old, new))
    names = _changed(before, now)
    if not names or old.code != new.code or (_CURE in said and names in said):
        return ""
    return f" If {names} was not edited: {_CURE}."


def change_around(old: StepFunction, new: StepFunction) -> str:
    """What changed in the run that the function might see, although it is not passed to it."""
    if new.version and old.version != new.version:
        why = "it shares a variable with the workflow, whose code or arguments changed"
        names = _changed(old.body_constants, new.body_constants) if old.version else ""
        return f"{why}: {names}" if names else why
    if old.arguments != new.arguments and not (new.holders and old.holders == new.holders):
        return "the workflow's arguments changed, and it holds an object that cannot be compared"
    return ""
