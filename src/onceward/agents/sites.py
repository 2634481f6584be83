"""Where in a user's program a definition is made, read from the frames and their bytecode."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import os
import sys
from types import CodeType, FrameType
from typing import NamedTuple


class Site(NamedTuple):
    code: CodeType
    offset: int


def maker() -> FrameType:
    """The frame of the user's code that is making a definition."""
    frame = sys._getframe(2)
    inner = ("onceward.workflows.definition", "typing")
    while frame.f_back and frame.f_globals.get("__name__") in inner:
        frame = frame.f_back
    return frame


def is_top(code: CodeType) -> bool:
    return not code.co_flags & inspect.CO_OPTIMIZED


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


def arguments_of(frame: FrameType) -> dict[str, object]:
    given = inspect.getargvalues(frame)
    names = filter(None, [*given.args, given.varargs, given.keywords])
    return {f"argument {name}": given.locals.get(name) for name in names}


def rebinds(new: Site, old: Site) -> bool:
    """Whether both assign one variable, and `new` is a later cell, or is further down."""
    if not target(*new) or target(*new) != target(*old):
        return False
    if new.code is not old.code:
        return is_top(new.code) and is_top(old.code)
    # A jump out of the stretch between them means another branch, or another round of a loop.
    return old.offset < new.offset and all(
        old.offset < step.argval <= new.offset
        for step in _instructions(new.code)
        if old.offset < step.offset < new.offset and step.opcode in dis.hasjrel
    )


def is_startup(frame: FrameType) -> bool:
    """Whether it is the top of a file, a call from there, or the program's main coroutine.

    A request's handler is none of these: a task of its own, or a framework, lies above it.
    """
    if is_top(frame.f_code):
        return True
    caller, main = frame.f_back, False
    while caller and (module := str(caller.f_globals.get("__name__"))).startswith("asyncio."):
        if module == "asyncio.runners":
            main |= any(getattr(x, "cr_frame", None) is frame for x in caller.f_locals.values())
        caller = caller.f_back
    if not main:
        caller = frame.f_back
    while main and caller and not is_top(caller.f_code) and not has_arguments(caller.f_code):
        caller = caller.f_back
    return caller is not None and is_top(caller.f_code)
