"""The OpenAI Agents SDK with no durability and no tracing."""

import json

import agents
from openai.types.responses import (
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
)

from benchmarks.speed.subject import Subject, probe


class FakeModel(agents.Model):
    async def get_response(self, system_instructions, input, *args, **kwargs):
        turn = len(input) // 2
        if turn < int(input[0]["content"]):
            arguments = json.dumps({"index": turn})
            item = ResponseFunctionToolCall(
                type="function_call", name="lookup", call_id=f"call{turn}", arguments=arguments
            )
        else:
            text = ResponseOutputText(type="output_text", text="done", annotations=[])
            item = ResponseOutputMessage(
                id="answer", type="message", role="assistant", status="completed", content=[text]
            )
        return agents.ModelResponse(output=[item], usage=agents.Usage(), response_id=None)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError


@agents.function_tool
async def lookup(index: int) -> str:
    """Return a document."""
    return probe.work(index)


class Runner(Subject):
    async def open(self, agentic):
        agents.set_tracing_disabled(True)
        self.agent = agents.Agent(name="agent", model=FakeModel(), tools=[lookup])

    async def converse(self, turns):
        await agents.Runner.run(self.agent, str(turns), max_turns=turns + 1)
