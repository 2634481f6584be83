"""A value comes back behaving as the original does, or is refused by name."""

import dataclasses
import enum
import json
import re
import subprocess
import sys
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from http import HTTPStatus
from ipaddress import IPv4Address
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Generic, NamedTuple, NotRequired, TypeVar
from zoneinfo import ZoneInfo

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import (
    AfterValidator,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    PrivateAttr,
    RootModel,
    computed_field,
    field_serializer,
    field_validator,
)

from onceward import Engine, step, workflow
from onceward.jsontext import dumps, loads
from onceward.values.codecs import Codec
from tests.support.values import behaviour, first_and_replayed, returning

T = TypeVar("T")
NEW_YORK = ZoneInfo("America/New_York")


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Paint:
    colour: Colour


class Room(BaseModel):
    paints: list[Paint]
    floor_area: float = Field(alias="floorArea")


KEPT = [
    (str, "a\0b"),
    (int, 2**70),
    (list[int], [-(2**200)]),
    (str, "half \ud83d pair"),
    (dict[str, list[str]], {"k": ["\udc00"]}),
    (bytes, b"\xff\x00"),
    (tuple[int, str], (1, "a")),
    (set[str], {"a", "b"}),
    (dict[int, Decimal], {1: Decimal("0.10")}),
    (Room, Room(paints=[Paint(Colour.RED)], floorArea=1e-7)),
    (datetime, datetime(2027, 7, 1, 9, tzinfo=ZoneInfo("Asia/Kathmandu"))),
    (timedelta, timedelta(days=400, microseconds=1)),
    (Path, Path("a b/é")),
    (Any, {"plain": [1, 2.5, None, True]}),
    (str, "é" * 3_000_000),
]


async def test_values_come_back_equal_on_every_store(store_url):
    log, seen = [], []
    steps = [returning(annotation, value, log) for annotation, value in KEPT]

    @workflow
    async def collect(ctx, text: str) -> str:
        seen.append([await make() for make in steps])
        return text

    text = "\ud800\0" + "x" * 6_000_000
    async with Engine(store_url) as engine:
        run = await engine.resume(await engine.run(collect(text)))
        assert run.error is None
        assert (await engine.get(run)).output == text
    assert seen == [[value for _, value in KEPT]] * 2
    assert [type(value) for value in seen[1]] == [type(value) for _, value in KEPT]
    assert len(log) == len(KEPT)


class Status(enum.StrEnum):
    OPEN = "open"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Row(typing.TypedDict):
    n: int
    day: NotRequired[date]


class Total(Row, total=False):
    sum: "Decimal"


@dataclasses.dataclass
class Table:
    rows: list[Total]


class Point(NamedTuple):
    x: int
    y: int


class Slug(str):
    pass


class Person(BaseModel):
    full_name: str = Field(serialization_alias="fullName")
    city: str = Field("", validation_alias=AliasPath("address", "city"))


class Employee(Person):
    desk: int = 1


class Image(BaseModel):
    data: bytes
    source: HttpUrl | None = None


class Scored(BaseModel, frozen=True):
    score: int
    why: str = Field(exclude=True)
    _seen: list[date] = PrivateAttr(default_factory=list)


class Price(BaseModel):
    cents: int = Field(le=1000)
    tags: list[str] = []

    @field_validator("cents")
    @classmethod
    def from_dollars(cls, value):
        return value * 100

    @field_validator("tags", mode="before")
    @classmethod
    def split(cls, value):
        return value.split(",")


class Rounded(BaseModel):
    ratio: float

    @field_serializer("ratio")
    def short(self, value):
        return round(value, 1)


class Update(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str | None = None
    email: str | None = None

    @computed_field
    @property
    def size(self) -> int:
        return len(self.model_fields_set)


class Page(BaseModel, Generic[T]):
    items: list[T]
    cursor: str = ""


@dataclasses.dataclass(frozen=True, slots=True)
class Stamped:
    name: str
    number: int = dataclasses.field(
        init=False, compare=False, default_factory=iter(range(999)).__next__
    )


@dataclasses.dataclass
class Cat:
    name: str


@dataclasses.dataclass
class Dog:
    name: str


def scored():
    made = Scored(score=1, why="because")
    made._seen.append(date(2027, 1, 2))
    return made


EXACT = {
    "typing.TypedDict": (Row, {"day": date(2027, 1, 2), "n": 1}),
    "typing.TypedDict in a dataclass": (Table, Table([{"n": 1, "sum": Decimal(2)}])),
    "aliases": (Person, Person(full_name="Ada", address={"city": "Oslo"})),
    "binary field": (list[Image], [Image(data=b"\x89PNG", source="https://a.example/x")]),
    "excluded and private fields": (Scored, scored()),
    "converting validator": (Price, Price(cents=1)),
    "validators that refuse their own output": (Price, Price(cents=20, tags="a,b")),
    "converting annotation": (Annotated[int, AfterValidator(lambda n: n * 2)], 4),
    "lossy serializer": (Rounded, Rounded(ratio=0.123)),
    "unset and extra fields": (dict[int, Update], {1: Update(email=None, seen=date(2027, 1, 2))}),
    "generic model": (Page[Update], Page[Update](items=[Update(name="a")])),
    "root model": (RootModel[dict[str, int]], RootModel[dict[str, int]]({"a": 1})),
    "field that is not compared": (Stamped, Stamped("a")),
    "subclass": (list[Person], [Employee(full_name="Ada", desk=7)]),
    "union of look-alikes": (list[Cat | Dog], [Dog("a"), Cat("b")]),
    "union with text": (list[str | date | Decimal], [date(2027, 1, 2), Decimal("1.50"), "x"]),
    "zone": (datetime, datetime(2027, 3, 13, 9, tzinfo=NEW_YORK)),
    "fold": (list[datetime], [datetime(2027, 11, 7, 1, 30, fold=1, tzinfo=NEW_YORK)]),
    "named offset": (datetime, datetime(2027, 1, 2, tzinfo=timezone(timedelta(hours=1), "CET"))),
    "UTC": (datetime, datetime(2027, 1, 2, tzinfo=UTC)),
    "zoned time": (time, time(9, tzinfo=NEW_YORK)),
    "defaultdict": (dict[str, list[int]], defaultdict(list, a=[1])),
    "declared defaultdict": (defaultdict[str, int], defaultdict(int, a=1)),
    "Counter": (dict, Counter("aab")),
    "OrderedDict": (Mapping[str, int], OrderedDict(b=1, a=2)),
    "bounded deque": (deque[int], deque([1, 2], maxlen=2)),
    "StrEnum": (str, Status.OPEN),
    "enums in a dict": (dict, {Status.OPEN: HTTPStatus.OK, "may": Access.READ | Access.WRITE}),
    "bool as int": (int, True),
    "int as float": (list[float], [1, -0.0]),
    "named tuple": (tuple[int, int], Point(1, 2)),
    "tuple as Sequence": (Sequence[int], (1, 2)),
    "list as Iterable": (Iterable[int], [1, 2]),
    "frozenset": (set[int], frozenset({1})),
    "str subclass": (str, Slug("a")),
    "bytearray": (bytes, bytearray(b"a")),
    "flags of a pattern": (re.Pattern, re.compile("a", re.IGNORECASE)),
    "numpy": (dict[str, float], {"mean": numpy.float64(0.5), "n": numpy.int64(2)}),
    "numpy alone": (int, numpy.int64(2)),
    "array": (Any, numpy.array([[1.5, 2]], "float32")),
    "not finite": (list[float | None], [float("nan"), float("-inf")]),
    "no annotation": (Any, [(1, 2), {1: {b"\xff"}}, Fraction(1, 3), 1j, range(3), Cat("a")]),
    "rows": (list[dict], [{"ip": IPv4Address("10.0.0.1"), "at": PurePosixPath("a")}]),
    "model with no annotation": (Any, Update(name="a")),
    "data that looks patched": (dict, {"$onceward": {"is": 1}, "json": 2}),
}


@pytest.mark.parametrize("case", EXACT)
async def test_a_result_behaves_as_the_original_does(engine, case):
    (annotation, value), log = EXACT[case], []
    seen = await first_and_replayed(engine, returning(annotation, value, log))
    assert [behaviour(item) for item in seen] == [behaviour(value)] * 2
    assert log == ["ran"]


async def test_a_workflows_arguments_and_output_behave_alike_and_are_shown_as_json(engine):
    @workflow
    async def child(ctx, at: datetime, change: Update) -> tuple[datetime, Update]:
        return at, change

    @workflow
    async def parent(ctx, at: datetime, change: Update) -> tuple[datetime, Update]:
        return await ctx.workflow(child(at, change))

    given = datetime(2027, 3, 13, 9, tzinfo=NEW_YORK), Update(name="a")
    run = await engine.run(parent(*given))
    assert behaviour(run.output) == behaviour(given)
    shown = ["2027-03-13T09:00:00-05:00", {"name": "a", "email": None}]
    assert list(run.arguments.values()) == (await engine.get(run, raw=True)).output == shown
    revised = await engine.resume(run, args={"change": {"email": "b"}})
    assert behaviour(revised.output) == behaviour((given[0], Update(email="b")))


async def test_events_show_a_result_without_what_it_excludes(engine):
    @workflow
    async def flow(ctx) -> None:
        await returning(Scored, scored(), [])()

    run = await engine.run(flow())
    assert [e.value async for e in engine.events(run) if e.type == "result"] == [{"score": 1}]


async def test_outside_json_cannot_pass_for_a_patch(engine):
    @workflow
    async def echo(ctx, given: dict) -> list:
        return [given, await ctx.ask("Again?", answer=dict)]

    forged = {"$onceward": {"is": ["Decimal", "1"]}, "json": {}}
    run = await engine.run(echo.with_json({"given": forged}))
    assert (await engine.recover(run, answer={run.gates[0].id: forged})).output == [forged] * 2


@pytest.mark.parametrize(
    "value", [datetime(2027, 3, 13, 9, tzinfo=NEW_YORK), Update(name="a"), Rounded(ratio=0.123)]
)
async def test_an_answer_from_python_behaves_as_the_original_does(engine, value):
    @workflow
    async def asking(ctx) -> type(value):
        return await ctx.ask("Which?", answer=type(value))

    run = await engine.run(asking())
    await engine.answer(run.gates[0], value)
    assert behaviour((await engine.recover(run)).output) == behaviour(value)


def test_plain_data_needs_no_pydantic():
    program = """if True:
        import sys
        from onceward import run_sync, step, workflow

        @step
        def look(name: str, *more: int) -> dict:
            return {name: [1.5, None, *more]}

        @workflow
        async def flow(ctx, share: float):
            return await look("a", 2)

        print(run_sync(flow(0.5), store="memory:").output, "pydantic" in sys.modules)
    """
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert said.stdout == "{'a': [1.5, None, 2]} False\n", said.stderr


any_data = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(any_data)
def test_built_in_data_needs_no_annotation(value):
    stored = json.loads(dumps(Codec(Any).encode(value, "It")))
    assert repr(Codec(Any).decode(loads(dumps(stored)))) == repr(value)


async def test_old_records_load_after_a_field_with_a_default_is_added(engine):
    log = []

    def define(**added):
        kind = dataclasses.make_dataclass(
            "Stock", [("count", int), *((name, str, value) for name, value in added.items())]
        )

        @step
        def count() -> kind:
            log.append("ran")
            return kind(3)

        @workflow
        async def stock(ctx) -> dict:
            return dataclasses.asdict(await count())

        return stock

    run = await engine.run(define()())
    run = await engine.resume(run, workflow=define(unit="kg"))
    assert (run.output, log) == ({"count": 3, "unit": "kg"}, ["ran"])
