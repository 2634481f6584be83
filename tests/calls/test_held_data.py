"""What a step holds is looked at anew for each call, although its description is kept."""

import functools
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, PrivateAttr

from onceward import Engine, step, workflow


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
