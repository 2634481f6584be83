import asyncio
import threading
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from onceward import Engine, OncewardError, tool, workflow
from onceward.models.protocol import ToolCall
from onceward.testing import call
from tests.support.toolsets import calling, results, use

DOCSTRINGS = {
    "google": "Find a book.\n\nArgs:\n    title: Its name.\n\nReturns:\n    A shelf.",
    "numpy": "Find a book.\n\nParameters\n----------\ntitle : str\n    Its name.\n\n"
    "Returns\n-------\nstr\n    A shelf.",
    "sphinx": "Find a book.\n\n:param title: Its name.\n:returns: A shelf.",
}


class Address(BaseModel):
    city: str
    floor: int = 0


@dataclass
class Parcel:
    grams: int
    to: Address


@pytest.mark.parametrize("style", DOCSTRINGS)
def test_a_docstring_describes_the_tool_and_its_parameters(style):
    def find(title: str): ...

    find.__doc__ = DOCSTRINGS[style]
    spec = tool(find).spec
    assert (spec.name, spec.description) == ("find", "Find a book.\n\nReturns: A shelf.")
    assert spec.parameters["properties"] == {
        "title": {"type": "string", "description": "Its name."}
    }


def test_other_sections_of_a_docstring_do_not_describe_parameters_or_get_lost():
    @tool
    def find(title: str):
        """Find a book.

        Args:
            title: Its name.

        Examples:
            find("Emma")
        """

    assert 'find("Emma")' in find.spec.description and "Its name" not in find.spec.description


def test_the_schema_follows_the_signature():
    @tool(name="search")
    def find(
        text,
        limit: Annotated[int, Field(ge=1, description="How many.")] = 5,
        *,
        order: Literal["new", "old"] = "new",
    ): ...

    assert (find.spec.name, find.spec.description) == ("search", "")
    assert find.spec.parameters == {
        "type": "object",
        "properties": {
            "text": {},
            "limit": {"type": "integer", "minimum": 1, "description": "How many.", "default": 5},
            "order": {"type": "string", "enum": ["new", "old"], "default": "new"},
        },
        "required": ["text"],
        "additionalProperties": False,
    }


def test_a_name_that_providers_refuse_is_refused_first():
    with pytest.raises(OncewardError, match="name="):
        tool(lambda: None).spec  # noqa: B018


async def test_models_and_dataclasses_arrive_typed_with_their_defaults():
    @tool
    def ship(parcel: Parcel, fast: bool = True) -> Address:
        assert (parcel, fast) == (Parcel(5, Address(city="Oslo")), True)
        return parcel.to

    (result,) = await use([ship], call("ship", parcel={"grams": 5, "to": {"city": "Oslo"}}))
    assert (result.text, result.is_error) == ('{"city":"Oslo","floor":0}', False)
    assert ship.spec.parameters["$defs"]["Address"]["required"] == ["city"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("{}", "'count' is missing"),
        ('{"count": "many"}', "argument 'count'"),
        ('{"count": null}', "argument 'count'"),
        ('{"cuont": 1}', "Did you mean 'count'"),
        ('{"count": 1, "to": {"floor": 2}}', "city: Field required"),
        ("[1]", "must be a JSON object"),
        ('{"count": ', "not valid JSON"),
    ],
)
async def test_bad_arguments_run_nothing_open_no_gate_and_are_explained(arguments, cause):
    @tool(approval=True)
    def order(count: int, to: Address | None = None) -> None: ...

    (result,) = await use([order], ToolCall("", "order", arguments))
    assert result.is_error and "was not run" in result.text and cause in result.text


async def test_an_exception_and_a_timeout_are_results_for_the_model():
    @tool(effect="read")
    def broken() -> str:
        raise KeyError("shelf")

    @tool(effect="read", timeout=0.01)
    async def slow() -> None:
        await asyncio.sleep(60)

    found = await use([broken, slow], [call("broken"), call("slow")])
    assert [(result.text, result.is_error) for result in found] == [
        ("KeyError: 'shelf'", True),
        ("TimeoutError: slow took over 0.01 s", True),
    ]


async def test_sync_tools_run_together_off_the_loop():
    barrier = threading.Barrier(3, timeout=30)

    @tool(effect="read")
    def meet() -> bool:
        barrier.wait()
        return threading.current_thread() is threading.main_thread()

    assert [result.text for result in await use([meet], [call("meet")] * 3)] == ["false"] * 3


@pytest.mark.parametrize(
    "predicate",
    [
        lambda amount: amount > 100,
        lambda amount, currency: amount > 100 and currency == "EUR",
        lambda arguments: arguments["amount"] > 100,
        lambda **arguments: arguments["amount"] > 100,
    ],
)
async def test_a_predicate_gates_only_the_calls_that_it_picks(predicate):
    paid = []

    @tool(approval=predicate)
    def pay(amount: int, currency: str = "EUR") -> None:
        paid.append(amount)

    model = calling([call("pay", amount=5), call("pay", amount=500)])
    async with Engine("memory:", model=model) as engine:
        run = await engine.task("Go", tools=[pay])
        assert ([gate.arguments for gate in run.gates], paid) == ([{"amount": 500}], [5])
        await engine.deny(run.gates[0], "Too much")
        await engine.resume(run)
    assert paid == [5] and "Too much" in results(model)[1].text


async def test_a_predicate_that_raises_runs_nothing():
    paid = []

    @tool(approval=lambda amount: 1 / amount > 1)
    def pay(amount: int) -> None:
        paid.append(amount)

    async with Engine("memory:", model=calling(call("pay", amount=0))) as engine:
        run = await engine.task("Go", tools=[pay])
    assert (run.status, paid) == ("failed", []) and "ZeroDivisionError" in run.error.message


async def test_a_workflow_awaits_a_tool_like_a_step():
    @tool(effect="read")
    def locate(city: str) -> Address:
        return Address(city=city)

    @workflow
    async def direct(ctx) -> str:
        return (await locate("Oslo")).city

    async with Engine("memory:") as engine:
        assert (await engine.run(direct())).output == "Oslo"
