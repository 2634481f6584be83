"""A record is never used for other arguments, or for a function that holds other data."""

import dataclasses
import sqlite3
from collections import OrderedDict
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, SecretStr

from onceward import step, workflow


class Patch(BaseModel):
    name: str | None = None


class Login(BaseModel):
    password: SecretStr


NOON = datetime(2027, 1, 2, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    "pair",
    [
        (SecretStr("a"), SecretStr("b")),
        (Login(password="a"), Login(password="b")),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ([OrderedDict(a=1, b=2)], [OrderedDict(b=2, a=1)]),
        (1, 1.0),
        (1, True),
        (0.0, -0.0),
        ([(1,), [1]], [[1], (1,)]),
        (Decimal("1.0"), Decimal("1.00")),
        (Patch(), Patch(name=None)),
        (NOON, NOON.astimezone(ZoneInfo("Europe/London"))),
    ],
    ids=repr,
)
async def test_arguments_that_differ_in_any_way_get_no_old_record(pair, engine, log):
    @step(effect="read")
    async def look(value) -> None:
        log.append(value)

    @workflow
    async def flow(ctx, which: int) -> None:
        await look(pair[which])

    run = await engine.run(flow(0))
    await engine.resume(run)
    assert len(log) == 1
    await engine.resume(run, args={"which": 1})
    assert len(log) == 2


def greet(tenant: str) -> str:
    return tenant


def closure(tenant):
    @step(effect="read")
    def greet() -> str:
        return tenant

    return greet


def default(tenant):
    @step(effect="read")
    def greet(whom: str = tenant) -> str:
        return whom

    return greet


class Client:
    def __init__(self, tenant):
        self.settings = {"tenant": tenant}

    @step(effect="read")
    def greet(self) -> str:
        return self.settings["tenant"]


@dataclasses.dataclass
class Greeter:
    tenant: str

    def __call__(self) -> str:
        return self.tenant


HOLDERS = {
    "closure": closure,
    "default": default,
    "method": lambda tenant: Client(tenant).greet,
    "partial": lambda tenant: step(effect="read")(partial(greet, tenant)),
    "a library's function": lambda tenant: step(effect="read", name="greet")(
        partial(lambda read, *args: read(*args), getattr, Greeter(tenant), "tenant")
    ),
    "callable": lambda tenant: step(effect="read")(Greeter(tenant)),
}


@pytest.mark.parametrize("holder", HOLDERS)
async def test_a_function_that_holds_other_data_gets_no_old_record(holder, engine):
    steps = {tenant: HOLDERS[holder](tenant) for tenant in ("acme", "globex")}

    @workflow
    async def flow(ctx, tenants: list[str]) -> list[str]:
        return [await steps[tenant]() for tenant in tenants]

    run = await engine.run(flow(["acme", "globex"]))
    assert (await engine.resume(run, dry_run=True)).live == []
    swapped = ["globex", "acme"]
    assert (await engine.resume(run, args={"tenants": swapped})).output == swapped


async def test_a_step_that_holds_a_connection_is_stale_when_the_arguments_change(engine):
    def reader(number):
        db = sqlite3.connect(":memory:", check_same_thread=False)
        db.execute(f"PRAGMA user_version = {number}")

        @step(effect="read")
        def version() -> int:
            return db.execute("PRAGMA user_version").fetchone()[0]

        return version

    readers = [reader(1), reader(2)]

    @workflow
    async def flow(ctx, which: int) -> int:
        return await readers[which]()

    run = await engine.run(flow(0))
    assert (await engine.resume(run, dry_run=True)).live == []
    assert (await engine.resume(run, args={"which": 1})).output == 2


NOTES = {}


@step(effect="read")
def noted() -> str:
    return NOTES["summary"]


async def test_a_step_that_shares_a_global_with_the_body_follows_what_the_body_put_there(engine):
    @workflow
    async def flow(ctx, text: str) -> str:
        NOTES["summary"] = (await ctx.agent(text)).output
        return await noted()

    run = await engine.run(flow("a"))
    assert (await engine.resume(run, args={"text": "b"})).output == "B"


async def test_a_pure_step_depends_on_its_arguments_alone(engine, log):
    @step(effect="pure")
    async def parse(text: str) -> int:
        log.append(text)
        return len(text)

    @step(effect="idempotent")
    async def write(value: int) -> None: ...

    @workflow
    async def flow(ctx, value: int, text: str) -> int:
        await write(value)
        return await parse(text)

    run = await engine.run(flow(1, "a"))
    await engine.resume(run, args={"value": 2}, recheck=True)
    assert log == ["a"]
    assert (await engine.resume(run, args={"text": "bb"})).output == 2
