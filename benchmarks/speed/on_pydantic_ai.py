"""Pydantic AI with no durability. DBOS runs the same agent durably."""

from pydantic_ai import Agent, Tool, UsageLimits
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from benchmarks.speed.subject import Subject, probe


async def fake_model(messages, info):
    turn, turns = len(messages) // 2, int(messages[0].parts[-1].content)
    part = (
        ToolCallPart("lookup", {"index": turn}, f"call{turn}") if turn < turns else TextPart("done")
    )
    # With usage given, FunctionModel does not scan the history to estimate tokens.
    return ModelResponse([part], usage=RequestUsage(input_tokens=1, output_tokens=1))


def build_agent(lookup, capabilities=()):
    tools = [Tool(lookup, name="lookup", description="Return a document.")]
    return Agent(FunctionModel(fake_model), name="agent", tools=tools, capabilities=capabilities)


async def converse(agent, turns):
    await agent.run(str(turns), usage_limits=UsageLimits(request_limit=turns + 1))


class Runner(Subject):
    async def open(self, agentic):
        async def lookup(index: int) -> str:
            return probe.work(index)

        self.agent = build_agent(lookup)

    async def converse(self, turns):
        await converse(self.agent, turns)
