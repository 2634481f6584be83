"""A refund agent inside your own FastAPI app. Refunds over $50 wait for a person.

uvicorn refunds:app --app-dir examples
curl localhost:8000/complaints --json '{"order": "A-1002", "text": "It arrived broken."}'
onceward token --role approve --link http://localhost:8000/ops
"""

from contextlib import asynccontextmanager

from fastapi import FastAPI
from pydantic import BaseModel

from onceward import Agent, Context, Engine, tool, workflow
from onceward.server import create_app, working

ORDERS = {"A-1001": ("Tea towel", 12.0), "A-1002": ("Espresso machine", 480.0)}


@tool(effect="read")
def look_up(order: str) -> str:
    """What was ordered, and its price."""
    return "{}, ${:.2f}".format(*ORDERS[order])


@tool(approval=lambda order, dollars: dollars > 50)
def refund(order: str, dollars: float) -> str:
    """Pay money back for an order."""
    with open("refunds.log", "a") as log:
        print(order, dollars, file=log)
    return f"Refunded ${dollars:.2f}"


clerk = Agent("clerk", instructions="Refund what is fair, then reply.", tools=[look_up, refund])


@workflow
async def settle(ctx: Context, order: str, complaint: str) -> str:
    """Answer a complaint, with a refund if one is due."""
    return (await ctx.agent(clerk, f"Order {order}: {complaint}")).output


engine = Engine()


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with engine, working(engine):
        yield


app = FastAPI(lifespan=lifespan)
app.mount("/ops", create_app(engine, [settle]))


class Complaint(BaseModel):
    order: str
    text: str


@app.post("/complaints", status_code=202)
async def complain(complaint: Complaint) -> dict[str, str]:
    # With the key, a complaint that is sent twice starts one run.
    key = complaint.model_dump_json()
    run = await engine.start(settle(complaint.order, complaint.text), idempotency_key=key)
    return {"run": run.id}
