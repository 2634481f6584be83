"""The demo's workflow: read orders from emails, find their countries, and ship once approved."""

import csv
from pathlib import Path

from pydantic import BaseModel

from onceward import Agent, Context, Denied, Settings, tool, workflow

EMAILS = [
    "Hi, Priya Nair here. Could you ship 3 desk lamps to our office in Leeds?",
    "We need 12 folding chairs in Porto before the fair opens. Thanks, Tomas Silva",
    "This is Mei Chen. Please send two whiteboards to the Toronto studio.",
    "Our Nairobi team has run out of notebooks. 40 should do. Regards, Amina Otieno",
    "Jonas Weber again: the Hamburg workshop wants 6 toolboxes, same as last year.",
    "Can I get five keyboards delivered to Austin? Best, Carla Ruiz",
    "Good morning! 8 monitors for the new Osaka branch, please. Kenji Sato",
    "My name is Lena Berg and I'd like a dozen coffee mugs sent to Oslo.",
]

READER = """Extract the order from the email.

Email: Please send 4 staplers to Dublin. Thanks, Sam Hill
{"customer": "Sam Hill", "product": "staplers", "quantity": 4, "city": "Dublin"}"""

ROUTER = """Name the country that the city is in.

City: Dublin
{"country": "Ireland"}"""


class Order(BaseModel):
    customer: str
    product: str
    quantity: int
    city: str


class Destination(BaseModel):
    country: str


class Shipment(Destination, Order):
    pass


@tool(approval=True)
def ship(shipments: list[Shipment], ledger: str) -> int:
    """Book the shipments. Running this twice would book them twice."""
    with Path(ledger).open("a", newline="", encoding="utf-8", errors="replace") as file:
        csv.writer(file).writerows(shipment.model_dump().values() for shipment in shipments)
    return len(shipments)


@workflow
async def orders(
    ctx: Context, emails: list[str], ledger: str, temperature: float | None = None
) -> int:
    settings = Settings(temperature=temperature)
    reader = Agent("reader", instructions=READER, output=Order, settings=settings)
    router = Agent("router", instructions=ROUTER, output=Destination, settings=settings)

    async def prepare(email: str) -> Shipment:
        order = (await ctx.agent(reader, f"Email: {email}", label=f"read: {email}")).output
        place = (
            await ctx.agent(router, f"City: {order.city}", label=f"route: {order.city}")
        ).output
        return Shipment(**order.model_dump(), country=place.country)

    shipments = await ctx.map(prepare, emails, limit=2)
    try:
        return await ship(shipments, ledger)
    except Denied:
        return 0
