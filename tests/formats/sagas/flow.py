"""Runs that met a failure, and what they undid. Under 0.1.0, `write_export` gave export.jsonl."""

from onceward import Engine, step, workflow
from onceward.testing import ScriptedModel

UNDONE = ("except", "finally", "branch", "forks", "caught", "idempotent", "raised", "cancelled")
SHAPES = (*UNDONE, "flag", "failed", "fan-out")
PROMPT = "Pack it"
effects = []


class Warehouse:
    is_down = False


@step
def charge(order: str) -> None:
    effects.append("charge")


@step
def refund(order: str) -> None:
    effects.append("refund")


@step(effect="idempotent")
def void(order: str) -> None:
    effects.append("refund")


@step
def ship(order: str) -> None:
    effects.append("ship")


@step(effect="read")
def reserve(order: str, raises: bool = True) -> bool:
    if Warehouse.is_down and raises and order == "A":
        raise OSError("The warehouse is down.")
    return not Warehouse.is_down


async def reserve_or_refund(ctx, shape):
    reserved = False
    try:
        if shape == "cancelled":
            await ctx.ask("Ship?")
        if not await reserve("A", shape != "raised"):
            raise OSError("It is out of stock.")
        reserved = True
    except OSError:
        if shape == "branch":
            await ctx.parallel(refund("A"))
        elif shape == "idempotent":
            await void("A")
        elif shape in ("except", "forks", "caught", "raised"):
            await refund("A")
        if shape not in ("caught", "flag"):
            raise
    finally:
        if shape in ("finally", "cancelled") and not reserved:
            await refund("A")
    if shape == "flag" and not reserved:
        await refund("A")
    return reserved


async def charge_and_reserve(order):
    await charge(order)
    await reserve(order)


@workflow(name="sagas")
async def sagas(ctx, shape: str) -> None:
    if shape == "fan-out":
        await ctx.map(charge_and_reserve, "ABC", return_exceptions=True)
        await void("stale holds")
        return
    await (ctx.map(charge, "A") if shape == "forks" else charge("A"))
    await ctx.agent(PROMPT)
    if shape == "forks":
        await ctx.map(lambda _: reserve_or_refund(ctx, shape), "A")
    elif not await reserve_or_refund(ctx, shape):
        return
    await ship("A")


def model():
    return ScriptedModel(lambda request: "Packed.")


async def write_export():
    Warehouse.is_down = True
    async with Engine("memory:", model=model()) as engine:
        for shape in SHAPES:
            run = await engine.run(sagas(shape))
            if shape == "cancelled":
                await engine.cancel(run)
        async for line in engine.export():
            print(line.rstrip())
