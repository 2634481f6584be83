"""A value or a type that cannot be stored is refused by name."""

import dataclasses
import sys
import threading
from collections import defaultdict
from datetime import datetime, timedelta, tzinfo
from typing import Any

import pytest
from pydantic import (
    BaseModel,
    PrivateAttr,
    SecretStr,
)

from onceward import OncewardError, workflow
from onceward.journal import entries
from onceward.values.codecs import Codec
from tests.support.values import first_and_replayed, returning


@dataclasses.dataclass
class Cat:
    name: str


@dataclasses.dataclass
class Dog:
    name: str


class Summer(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=4 < moment.month < 10)

    def dst(self, moment):
        return None


class Login(BaseModel):
    password: SecretStr


class Holder(BaseModel):
    _lock: Any = PrivateAttr(default_factory=threading.Lock)


def looped():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("annotation", "value", "said"),
    [
        (dict, {"a": [object()]}, "['a'][0] is a object"),
        (int, "5", "it is not a int"),
        (Cat, {"name": "a"}, "it is not a"),
        (list[Cat], [Dog("a")], "it is not a"),
        (dict, defaultdict(lambda: 1), "Convert it with dict()"),
        (datetime, datetime(2027, 1, 2, tzinfo=Summer()), "ZoneInfo"),
        (Login, Login(password="a"), ".password is a SecretStr"),
        (Holder, Holder(), "['_lock'] is a lock"),
        (Any, iter([1]), "Convert it with list()"),
        (Any, looped(), "contains itself"),
        (
            dataclasses.make_dataclass("Twice", [("n", int)]),
            dataclasses.make_dataclass("Twice", [("n", int)])(1),
            "Twice was defined again",
        ),
    ],
)
async def test_a_refused_value_is_named_and_its_call_counts_as_run(engine, annotation, value, said):
    log = []
    make = returning(annotation, value, log)

    @workflow
    async def refused(ctx) -> None:
        await make()

    run = await engine.run(refused())
    assert run.error.code == "value.refused" and said in run.error.message
    assert ([g.kind for g in (await engine.resume(run)).gates], log) == (["repeat"], ["ran"])


class Connection:
    pass


@dataclasses.dataclass
class Session:
    connection: Connection


@pytest.mark.parametrize("annotation", [Connection, list[Connection | None], Session])
def test_a_type_that_is_not_data_is_refused_where_the_step_is_defined(annotation):
    with pytest.raises(OncewardError, match="Connection is not data"):
        returning(annotation, None, [])


async def test_a_type_that_only_pydantic_can_judge_is_refused_before_the_step_runs(engine):
    log = []
    first, _ = await first_and_replayed(engine, returning(threading.Thread, None, log))
    assert (first.code, log) == ("value.unsupported_type", [])


def test_a_stored_name_is_never_imported_or_called(tmp_path):
    made = tmp_path / "made"
    for flat in (
        ["object", "this:X", {}],
        ["enum", "subprocess:Popen", ["touch", str(made)]],
        ["subclass", "pathlib:Path", str(made), ["dict"]],
        ["mkdir", str(made)],
    ):
        with pytest.raises(ValueError):
            Codec(Any).decode({"$onceward": {"is": flat}, "json": None})
    assert "this" not in sys.modules and not made.exists()


async def test_a_value_past_the_cap_leaves_a_tombstone(engine):
    log = []
    make = returning(str, "x" * (entries.MAX_VALUE_BYTES + 1), log)

    @workflow
    async def huge(ctx) -> None:
        await make()

    run = await engine.run(huge())
    assert run.error.code == "workflow.journal_oversize"
    [planned] = (await engine.resume(run, dry_run=True)).live
    assert (planned.why, planned.gate) == ("its result was too large to store", "repeat")
