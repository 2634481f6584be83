"""What a step holds is looked at anew for each call, although its description is kept."""

import copy
import functools
import linecache
import sys
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, PrivateAttr

from onceward import Agent, Engine, step, tool, workflow


class Private(BaseModel):
    _word: str = PrivateAttr("old")


class Vault:
    word = "old"

    def get_secret_value(self):
        return self.word


def put(holder, name):
    """Not an assignment, which would make the name a variable in all of this file."""
    return lambda: setattr(holder, name, "new")


def holding(value, read):
    async def look() -> str:
        return read(value)

    return look


def in_an_attribute():
    held = SimpleNamespace(word="old")
    return holding(held, lambda x: x.word), put(held, "word")


def in_a_new_attribute():
    held = SimpleNamespace()
    return holding(held, lambda x: getattr(x, "word", "old")), put(held, "word")


def deep_in_a_tuple():
    held = SimpleNamespace(word="old")
    return holding(SimpleNamespace(pair=(1, held)), lambda x: x.pair[1].word), put(held, "word")


def in_a_private_attribute():
    held = Private()
    return holding(held, lambda x: x._word), put(held, "_word")


def in_a_secret():
    held = Vault()
    return holding(held, lambda x: x.get_secret_value()), put(held, "word")


def in_a_cell():
    look = holding("old", str)
    return look, put(look.__closure__[1], "cell_contents")


def in_a_partial():
    held = functools.partial(dict, word="old")
    return holding(held, lambda x: x()["word"]), lambda: held.keywords.update(word="new")


@pytest.mark.parametrize(
    "make",
    [
        *(in_an_attribute, in_a_new_attribute, deep_in_a_tuple, in_a_private_attribute),
        *(in_a_secret, in_a_cell, in_a_partial),
    ],
)
async def test_a_change_makes_the_record_stale(make):
    function, change = make()
    look = step(effect="pure")(function)

    @workflow
    async def looks(ctx) -> str:
        return await look()

    async with Engine("memory://") as engine:
        run = await engine.run(looks())
        assert (run.output, (await engine.resume(run, dry_run=True)).live) == ("old", [])
        change()
        assert (await engine.resume(run)).output == "new"


async def test_an_agent_can_be_copied_after_its_tool_has_run(engine):
    @tool(effect="read")
    async def name() -> str:
        """Name a module."""
        return functools.__name__

    @workflow
    async def names(ctx) -> str:
        return await name()

    await engine.run(names())
    [copied] = copy.deepcopy(Agent("", tools=[name])).tools
    assert await copied.function() == "functools"


JOB = """
import config
from onceward import step, workflow

class Job:
    def __init__(self): self.counters, self.size = [config.Counter()], 3
    async def scale(self, n: int) -> int: return n * self.size

scale = step(Job().scale)

@workflow
async def other(ctx): return await scale(5)

@workflow
async def priced(ctx): return await scale(1), await ctx.ask("Go on?")
"""


async def test_a_step_is_described_alike_whichever_run_calls_it_first(load, engine):
    counter = "class Counter:\n    size = 0\n    def add(self): self.size += 1"
    priced = load(app=JOB, config=counter)
    await engine.run(sys.modules["app"].other())
    run = await engine.run(priced())
    load()
    assert (await engine.recover(run, answer={run.gates[0].id: "yes"})).output == (3, "yes")


TRANSLATOR = """
import dataclasses, os, numpy
from onceward import step, workflow

class Translator:
    def __init__(self, language): self.language, self.calls = language, 0
    def set_language(self, language): self.language = language
    async def translate(self) -> str: return self.language
    async def count(self) -> str:
        self.calls += 1
        return self.language

@dataclasses.dataclass(frozen=True)
class Frozen:
    language: str

class Guarded:
    def __init__(self, language): self._code = language
    @property
    def code(self): return self._code
    @code.setter
    def code(self, code): self._code = code
    async def translate(self) -> str: return self.code

class Listed:
    def __init__(self, language): self.languages = [language]
    def set_languages(self, languages): self.languages = languages
    async def translate(self) -> str: return self.languages[0]

class Defaults:
    language = os.environ["LANGUAGE"]

CHOSEN = ""
def choose():
    global CHOSEN
    CHOSEN = os.environ["LANGUAGE"]

def configured(translator):
    translator.language = os.environ["LANGUAGE"]
    return translator

def naming(read):
    async def translate() -> str: return read()
    return translate

{}

@workflow
async def priced(ctx): return await translate()
"""
NAMED = "\n@step\nasync def translate() -> str: return "
SETTINGS = {
    "self": "translate = step(Translator(os.environ['LANGUAGE']).translate)",
    "beside a counter": "translate = step(Translator(os.environ['LANGUAGE']).count)",
    "set by a function": "translate = step(configured(Translator('')).translate)",
    "a property": "translate = step(Guarded(os.environ['LANGUAGE']).translate)",
    "a list": "translate = step(Listed(os.environ['LANGUAGE']).translate)",
    "a class's": f"{NAMED}Defaults.language",
    "a global that is assigned": f"[choose()]{NAMED}CHOSEN",
    "an array": f"A = numpy.array([os.environ['LANGUAGE']]){NAMED}str(A[0])",
    "a global": f"T = Translator(os.environ['LANGUAGE']){NAMED}T.language",
    "a frozen global": f"T = Frozen(os.environ['LANGUAGE']){NAMED}T.language",
    "a method of text": f"render = os.environ['LANGUAGE'].format{NAMED}render()",
    "a held method of text": "translate = step(naming(os.environ['LANGUAGE'].lower))",
    "a method of a dict": f"find = {{1: os.environ['LANGUAGE']}}.get{NAMED}find(1)",
}


@pytest.mark.parametrize("case", SETTINGS)
async def test_a_setting_counts_although_some_function_assigns_its_name(
    case, load, engine, monkeypatch
):
    monkeypatch.setenv("LANGUAGE", "fr")
    run = await engine.run(load(app=TRANSLATOR.format(SETTINGS[case]))())
    assert (await engine.resume(run)).status == "completed"
    load()
    assert (await engine.resume(run)).status == "completed"
    monkeypatch.setenv("LANGUAGE", "de")
    load()
    [gate] = (await engine.resume(run)).gates
    assert (await engine.recover(run, approve=gate)).output == "de"


UNCHANGED = {
    "an attribute that no step reads": (
        "T = Translator('fr')\nT.calls = os.urandom(8).hex()\ntranslate = step(T.translate)"
    ),
    "in a global": f"T = Translator('fr'); T.calls = os.urandom(8).hex(){NAMED}T.language",
    "objects in an array": f"A = numpy.array([object(), {{1}}]){NAMED}str(len(A))",
    "no array": f"P = numpy.poly1d([1, 2]){NAMED}str(P(1))",
    "data that holds itself": (
        "T = Listed('fr')\nT.languages.append(T)\ntranslate = step(T.translate)"
    ),
}


@pytest.mark.parametrize("case", UNCHANGED)
async def test_a_resume_in_a_new_process_asks_nothing(case, load, engine, monkeypatch):
    monkeypatch.setenv("LANGUAGE", "fr")
    run = await engine.run(load(app=TRANSLATOR.format(UNCHANGED[case]))())
    load()
    assert (run.status, (await engine.resume(run)).status) == ("completed", "completed")


CELL = """
CONFIG, NOTES, LOG, SENT = {"word": "a"}, SimpleNamespace(word="b"), [], 0
class Mail:
    def __init__(self): self.outbox = []
    def send(self): self.outbox.append(1)
CLIENTS = {"mail": Mail()}
import numpy
ARRAY = numpy.array([0])

class Sayer:
    def __init__(self): self.words = ["c"]

    @step
    async def say(self) -> str:
        global SENT
        SENT += 1
        LOG.append(1)
        CLIENTS["mail"].send()
        return CONFIG["word"] + NOTES.word + self.words[-1] + "!" * int(ARRAY[0])

sayer = Sayer()

@workflow
async def says(ctx): return await sayer.say()
"""
EDITS = {
    "CONFIG['word'] = 'x'": "xbc",
    "NOTES.word = 'x'": "axc",
    "sayer.words.append('x')": "abx",
    "ARRAY[0] = 1": "abc!",
    "LOG.clear()": "abc",
}


@pytest.mark.parametrize("edit", EDITS)
async def test_a_cell_may_change_data_in_place(edit, engine, monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, CELL.splitlines(True), "<cell>"))
    names = {**globals(), "__name__": "cell"}
    del names["__file__"]
    exec(compile(CELL, "<cell>", "exec"), names)
    run = await engine.run(names["says"]())
    exec(edit, names)
    gates = (await engine.resume(run)).gates
    assert bool(gates) == (EDITS[edit] != "abc")
    assert (await engine.recover(run, approve=gates)).output == EDITS[edit]
