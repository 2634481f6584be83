import pytest
from pydantic import BaseModel

from onceward.models.protocol import Message, ModelError, Request
from onceward.testing.scripted import ScriptedModel, call, prompt_of, results_of, turn_of
from tests.support.requests import answered, ask, user


class Score(BaseModel):
    value: int


async def test_a_list_is_said_in_order_until_it_runs_out():
    model = ScriptedModel(["hi", Score(value=1), {"a": [1]}, [1, 2], KeyError("boom")])
    texts = [(await model.complete(ask())).text for _ in range(4)]
    assert texts == ["hi", '{"value":1}', '{"a":[1]}', "[1,2]"]
    with pytest.raises(KeyError):
        await model.complete(ask())
    with pytest.raises(ModelError, match="ran out after 5"):
        await model.complete(ask())


async def test_a_function_sees_the_prompt_and_the_results():
    async def script(request):
        if turn_of(request) == 0:
            return [call("find", tool="saw"), call("find", tool="axe")]
        return f"{prompt_of(request)}: {results_of(request)}"

    model, request = ScriptedModel(script), ask("Look")
    reply = await model.complete(request)
    assert len({made.id for made in reply.calls}) == 2
    assert (await model.complete(answered(request, reply, "ok"))).text == "Look: ['ok', 'ok']"


async def test_requests_stay_as_they_were_and_usage_follows_the_history():
    model, messages, read = ScriptedModel(lambda _: "x" * 40), [user("y" * 400)], []
    for _ in range(3):
        reply = await model.complete(Request(messages))
        read.append(reply.usage.input_tokens)
        messages += [Message("assistant", reply.parts), user("y" * 400)]
    assert [request.messages for request in model.requests] == [messages[:n] for n in (1, 3, 5)]
    assert read == [101, 213, 325]
