"""Make a Pydantic AI agent that you already have durable, as a step.

    onceward run examples/existing_agent.py --args '{"cities": ["Oslo", "Lima"]}'

The step is journaled whole: a finished call is never paid for again, and an interrupted one starts
over. Its own requests are outside Onceward's budgets and reports.
"""

from pydantic import BaseModel
from pydantic_ai import Agent

from onceward import Context, step, workflow


class City(BaseModel):
    country: str
    population: int


geographer = Agent("openai-chat:gpt-5-mini", output_type=City, defer_model_check=True)


@step(effect="read", retries=2)  # leave the default, "once", if the agent's tools change anything
async def look_up(city: str) -> City:
    return (await geographer.run(f"Tell me about {city}.")).output


@workflow
async def atlas(ctx: Context, cities: list[str]) -> list[City]:
    return await ctx.map(look_up, cities)
