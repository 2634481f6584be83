"""Replies in the forms that particular servers give them."""

import json

import pytest

from onceward.models.config import Endpoint
from onceward.models.protocol import ModelError, Reply, Text
from onceward.records import Usage
from tests.support.protocols import PROTOCOLS
from tests.support.requests import ADD, answered, ask


@pytest.fixture
def rewrite(monkeypatch):
    """Makes the provider answer on a path with this response."""

    def rewrite(path, response):
        monkeypatch.setattr(PROTOCOLS[path], "write", lambda *_: response)

    return rewrite


async def test_calls_that_share_an_index_keep_their_signatures(provider, bind, monkeypatch):
    signature = {"google": {"thought_signature": "c2ln"}}
    pieces = [
        {"id": "a", "function": {"name": "add", "arguments": "{}"}, "extra_content": signature},
        {"id": "b", "function": {"name": "add", "arguments": {"a": 1}}},
    ]
    events = [{"choices": [{"delta": {"tool_calls": [{"index": 0, **p}]}}]} for p in pieces]
    events.append({"choices": [{"finish_reason": "stop"}]})
    monkeypatch.setattr(PROTOCOLS["/v1/chat/completions"], "events", lambda *_: events)
    model, request = bind("openai-chat:x"), ask(tools=[ADD])
    reply = await model.complete(request)
    assert [(made.id, made.arguments) for made in reply.calls] == [("a", "{}"), ("b", '{"a":1}')]
    assert reply.usage.input_tokens > 0, "a server that reports no usage is not free"
    await model.complete(answered(request, reply))
    assert provider.bodies[1]["messages"][1]["tool_calls"][0]["extra_content"] == signature


async def test_commentary_goes_back_but_is_not_the_answer(provider, bind, rewrite):
    said = [("commentary", "Let me see."), ("final_answer", "4")]
    output = [
        {"type": "message", "phase": phase, "content": [{"type": "output_text", "text": text}]}
        for phase, text in said
    ]
    rewrite("/v1/responses", {"status": "completed", "output": output})
    model, request = bind("openai:x"), ask(stream=False)
    reply = await model.complete(request)
    await model.complete(answered(request, reply))
    assert reply.text == "4"
    assert [(item["phase"], item["content"]) for item in provider.bodies[1]["input"][1:3]] == said


async def test_a_self_hosted_responses_server_is_not_taken_at_its_word(provider, bind):
    provider.reply = lambda _: Reply((Text("Once upon"),), usage=Usage(1, 9, 2))
    endpoints = {"lab": Endpoint(f"{provider.url}/v1", "openai", "OPENAI_API_KEY")}
    request = ask(max_tokens=2, schema={"type": "object", "title": "Story"})
    assert (await bind("lab:x", endpoints=endpoints).complete(request)).stop == "length"
    assert "Story" in provider.requests[0].instructions


@pytest.mark.parametrize("word", ["openai-chat:x", "openai:x", "anthropic:x"])
@pytest.mark.parametrize("response", ['"Welcome"', "[]", "{}", '{"choices": [], "content": 1}'])
async def test_a_reply_in_no_protocol_is_a_coded_error(provider, bind, rewrite, word, response):
    for path in PROTOCOLS:
        rewrite(path, json.loads(response))
    with pytest.raises(ModelError, match="bad_reply"):
        await bind(word, attempts=1).complete(ask(stream=False))
