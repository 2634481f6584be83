"""A real model from the hub, and the three wire protocols against a real llama.cpp server."""

import asyncio
import json

import httpx2
import pytest

from onceward.models.anthropic_messages import AnthropicModel
from onceward.models.local import LocalModel
from onceward.models.openai_chat import OpenAIChatModel
from onceward.models.openai_responses import OpenAIModel
from onceward.models.protocol import (
    Message,
    ModelError,
    Request,
    Settings,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
)

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
QUESTION = Message("user", (Text("What is the capital of France?"),))


def ask(*messages, tokens=16, stream=True, **fields):
    settings = Settings(max_tokens=tokens, temperature=0, stream=stream)
    return Request(messages or [QUESTION], "Be brief.", settings=settings, **fields)


@pytest.fixture(scope="module")
def smollm():
    model = LocalModel("HuggingFaceTB/SmolLM2-135M-Instruct", context_window=512)
    asyncio.run(model.start())
    yield model
    asyncio.run(model.aclose())


@pytest.fixture(params=[OpenAIChatModel, OpenAIModel, AnthropicModel], ids=lambda a: a.protocol)
async def adapter(request, smollm):
    endpoint = await smollm.start()
    url = endpoint.url if request.param is AnthropicModel else endpoint.base_url
    model = request.param("smollm", base_url=url, api_key=endpoint.api_key)
    yield model
    await model.aclose()


async def test_text_is_tokenised_and_framed_as_the_original_does(smollm):
    endpoint = await smollm.start()
    key = {"Authorization": f"Bearer {endpoint.api_key}"}
    text = "Order 12345 costs $6.70, doesn't it?\n\n  naïve 日本語 🙂"
    with httpx2.Client(base_url=endpoint.url, headers=key) as server:
        tokens = server.post("/tokenize", json={"content": text, "add_special": True})
        chat = [{"role": "system", "content": "A"}, {"role": "user", "content": "B"}]
        framed = server.post("/apply-template", json={"messages": chat})
    # What the `tokenizers` package gives for the model's own tokenizer.json.
    expected = (
        "22977 216 33 34 35 36 37 3499 1885 38 30 39 32 28 2761 982 357 47 8866 15486 46494 "
        "17097 241 115 40993 179 120 248 47526"
    )
    assert tokens.json()["tokens"] == [*map(int, expected.split())]
    assert framed.json()["prompt"] == (
        "<|im_start|>system\nA<|im_end|>\n<|im_start|>user\nB<|im_end|>\n<|im_start|>assistant\n"
    )


async def test_the_model_follows_a_schema_and_stops_by_itself(smollm):
    reply = await smollm.complete(ask(output_schema=CITY))
    assert (json.loads(reply.text), reply.stop) == ({"city": "Paris"}, "end")


@pytest.mark.parametrize("stream", [True, False])
async def test_each_protocol_gets_the_answer(adapter, stream):
    pieces = []
    reply = await adapter.complete(ask(stream=stream), pieces.append)
    assert "Paris" in reply.text and "".join(pieces) == reply.text
    assert reply.stop == "end"
    assert reply.usage.input_tokens > 15 and 0 < reply.usage.output_tokens < 16


async def test_each_protocol_sends_a_tool_history_that_is_accepted(adapter):
    call = Message("assistant", (ToolCall("call_1", "weather", '{"city": "Paris"}'),))
    result = Message("user", (ToolResult("call_1", "Sunny"),))
    tools = [ToolSpec("weather", "Today's weather.", CITY)]
    reply = await adapter.complete(ask(QUESTION, call, result, tokens=2, tools=tools))
    assert reply.usage.output_tokens > 0


async def test_each_protocol_recognises_an_overflow(adapter):
    with pytest.raises(ModelError) as error:
        await adapter.complete(ask(Message("user", (Text("word " * 600),))))
    assert error.value.code == "model.context_overflow"
