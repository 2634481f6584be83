"""Short ways to write a model request."""

from onceward.models.protocol import Message, Request, Settings, Text, ToolResult, ToolSpec

ADD = ToolSpec("add", "Add up.", {"type": "object", "properties": {"a": {"type": "integer"}}})


def user(*parts):
    return Message("user", tuple(Text(part) if isinstance(part, str) else part for part in parts))


def ask(*parts, tools=(), schema=None, instructions="", **settings):
    return Request([user(*parts or ["Hello"])], instructions, tools, schema, Settings(**settings))


def answered(request, reply, text="done"):
    """The request that follows `reply`, with `text` as each call's result or as the next prompt."""
    results = [ToolResult(call.id, text) for call in reply.calls]
    messages = [*request.messages, Message("assistant", reply.parts), user(*results or [text])]
    return Request(messages, request.instructions, request.tools, None, request.settings)
