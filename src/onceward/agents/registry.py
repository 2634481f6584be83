"""Which of the workflows or agents that share a name a run means.

A run stores a mark of the definition that it started with. The process that made that definition
finds it again, or its edit. Any other process takes one only if it captured the same data, or if
both are *fixed*: made once by their source, so that a difference between them is an edit.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import os
import sys
from collections import OrderedDict
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import msgspec
from msgspec import Struct

from onceward.agents.captured import Captured, captured, traits_of
from onceward.journal.keys import digest, new_id

T = TypeVar("T")
MARK = "definition"
"""Its key in a run's `extra`."""
MAX_KEPT = 1000
_IMPORT = new_id()[:8]
_ticks = itertools.count(1)


class Mark(Struct, frozen=True, array_like=True):
    process: str
    number: int
    since: int
    """Only a definition made later than this is an edit of it."""
    traits: str
    """Empty if its data does not tell it from another definition."""
    home: str
    """Where its source is, if it is fixed."""
    place: str
    """The same without the folder, which a deploy may change."""
    alone: bool
    """Whether its name had no other home."""


def mark_in(extra: Mapping[str, Any]) -> Mark | None:
    return msgspec.convert(extra[MARK], Mark) if extra.get(MARK) else None


def _process() -> str:
    return f"{_IMPORT}{os.getpid():x}"


def maker() -> FrameType:
    """The frame of the user's code that is making a definition."""
    frame = sys._getframe(2)
    inner = ("onceward.workflows.definition", "typing")
    while frame.f_back and frame.f_globals.get("__name__") in inner:
        frame = frame.f_back
    return frame


def is_top(frame: FrameType) -> bool:
    return not frame.f_code.co_flags & inspect.CO_OPTIMIZED


def has_arguments(code: CodeType) -> bool:
    starred = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return bool(code.co_argcount or code.co_kwonlyargcount or starred)


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


@functools.lru_cache(maxsize=1024)
def target(code: CodeType, offset: int) -> str:
    """The variable, key or attribute to which the call at `offset` is assigned, if any."""
    names = []
    for step in itertools.dropwhile(lambda step: step.offset <= offset, _instructions(code)):
        names.append(
            str(step.argval[0] if type(step.argval) is tuple and step.argval else step.argval)
        )
        if step.opname.startswith("STORE_"):
            return ".".join(names)
        if not step.opname.startswith("LOAD_"):
            break
    return ""


def file_of(code: CodeType) -> str:
    return os.path.realpath(code.co_filename) if os.path.isfile(code.co_filename) else ""


class Definition(Generic[T]):
    """`code` is the source that made `value`, and `within` the function and variable that have it.

    `frame` is the call that made it, unless the top of a file did. `data` is what it holds.
    `written` is what it holds that may as well be part of the source.
    """

    def __init__(
        self,
        value: T,
        code: CodeType,
        file: str,
        within: str,
        frame: FrameType | None,
        data: Mapping[str, Any],
        written: Mapping[str, Any],
    ) -> None:
        self.value, self.code = value, code
        self.process, self.number = _process(), next(_ticks)
        self.home, self.place = (digest(f, within)[:8] for f in (file, os.path.basename(file)))
        own = None
        if frame:
            own = f"{frame.f_code.co_qualname}." if has_arguments(frame.f_code) else ""
        self.data, self._written = captured(data, not frame, own), captured(written)
        if frame and any(item.may_hide for item in self.data.values()):
            # What a connection hides, the arguments from which it was opened may show.
            given = inspect.getargvalues(frame)
            self.data |= captured({f"argument {n}": given.locals.get(n) for n in given.args})
        self.traits = traits_of(self.data, within if "instructions" in written else "")
        self._once = not (frame and self.data)
        self.varies = False
        """Whether its source has made another of this name, with other data."""
        self.twinned = False
        """Whether such another has the same traits."""
        self.rivals: Mapping[str, Definition[T]] = {}

    @property
    def fixed(self) -> bool:
        return self._once and not self.varies

    def mark(self) -> Mark:
        """For a run that is starting with it."""
        _keep(self)
        traits, home = "" if self.twinned else self.traits, self.home if self.fixed else ""
        alone = len(self.rivals) == 1
        return Mark(self.process, self.number, next(_ticks), traits, home, self.place, alone)

    def equals(self, other: Definition[T]) -> bool:
        pairs = (self.data, other.data), (self._written, other._written)
        return all(len(ours) == len(theirs) and _agree(ours, theirs) for ours, theirs in pairs)

    def edits(self, old: Definition[T]) -> bool:
        if self.code is old.code or self.home != old.home:
            return False
        return (self.fixed and old.fixed) or (not self.twinned and _agree(self.data, old.data))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a deep copy of its value is not the definition


def _agree(one: Mapping[str, Captured], other: Mapping[str, Captured]) -> bool:
    fewer, more = sorted((one, other), key=len)
    return all(name in more and item.is_same(more[name]) for name, item in fewer.items())


_KEPT: OrderedDict[Definition[Any], None] = OrderedDict()
"""The latest to be made or used. Any other lives as long as the program holds it."""


def _keep(definition: Definition[Any]) -> None:
    _KEPT.pop(definition, None)
    _KEPT[definition] = None
    if len(_KEPT) > MAX_KEPT:
        _KEPT.popitem(last=False)


class Registry(Generic[T]):
    def __init__(self) -> None:
        self._homes: dict[str, dict[str, Definition[T]]] = {}
        """The newest of each name from each home."""
        self._by_id = WeakValueDictionary[tuple[str, int], Definition[T]]()
        self._by_traits = WeakValueDictionary[tuple[str, str], Definition[T]]()

    def add(self, name: str, new: Definition[T]) -> None:
        homes = new.rivals = self._homes.setdefault(name, {})
        last, alike = homes.get(new.home), self._by_traits.get((name, new.traits))
        if last and last.code is new.code and (last.varies or not last.equals(new)):
            last.varies = new.varies = True
        rivals = alike and not new.fixed and (alike.code is new.code or alike.home != new.home)
        if alike and rivals and (alike.twinned or not alike.equals(new)):
            alike.twinned = new.twinned = True
        homes[new.home] = self._by_traits[name, new.traits] = new
        self._by_id[new.process, new.number] = new
        _keep(new)

    def only(self, name: str) -> T | None:
        """The definition of a name that has no other."""
        found = list(self._homes.get(name, {}).values())
        return found[0].value if len(found) == 1 and not found[0].varies else None

    def latest(self, name: str, own: Definition[T], since: int) -> Definition[T]:
        later = own.rivals.get(own.home), self._by_traits.get((name, own.traits))
        return next((new for new in later if new and new.number > since and new.edits(own)), own)

    def find(self, name: str, mark: Mark | None, newest: T | None) -> T | None:
        """`newest` is what the name alone gives, which is all that a run with no mark has."""
        homes = self._homes.get(name, {})
        if newest is None or mark is None:
            varies = any(known.value is newest and known.varies for known in homes.values())
            return None if varies else newest
        if own := self._by_id.get((mark.process, mark.number)):
            found: Definition[T] | None = self.latest(name, own, mark.since)
        else:
            found = _fixed(homes, mark) or self._alike(name, mark)
        if found:
            _keep(found)
        return found.value if found else None

    def _alike(self, name: str, mark: Mark) -> Definition[T] | None:
        found = self._by_traits.get((name, mark.traits))
        if found is None or found.twinned or (mark.home and not found.data):
            return None
        # This process made the run's own and then let it go, so this one may hold other objects.
        unsure = found.process == mark.process and any(x.unseen for x in found.data.values())
        return None if unsure else found


def _fixed(homes: Mapping[str, Definition[T]], mark: Mark) -> Definition[T] | None:
    if not mark.home:
        return None
    near = [known for known in homes.values() if known.home == mark.home]
    near = near or [known for known in homes.values() if known.place == mark.place]
    near = near or (list(homes.values()) if mark.alone else [])
    return near[0] if len(near) == 1 and near[0].fixed else None


def ambiguity(what: str, remedy: str) -> str:
    return (
        f"This process has {what}, but cannot tell that it is the same one: it captured other "
        f"data, or several have that name. Nothing was changed. {remedy}"
    )
