"""The server's side of the three wire protocols, sharing no code with the adapters.

`signed` maps each call id that was issued to its model and the reasoning that came with it.
"""

import hashlib
import json
import re
import uuid

from onceward.models.protocol import (
    Media,
    Message,
    Reasoning,
    Request,
    Settings,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
)


class Rejected(Exception):
    pass


def demand(condition, complaint):
    if not condition:
        raise Rejected(complaint)


def signature(model, text):
    return hashlib.sha256(f"{model} {text}".encode()).hexdigest()


def pieces(text):
    third = len(text) // 3 + 1
    return [text[at : at + third] for at in range(0, len(text), third)]


def of_kind(parts, kind):
    return [part for part in parts if isinstance(part, kind)]


def signed_thought(text, mark, model):
    demand(mark == signature(model, text), "a reasoning block has an invalid signature")
    return Reasoning(model, {}, text)


def issue(reply, body, signed):
    """The reply's parts, with call ids that are unique across conversations."""
    thoughts = [part.text for part in of_kind(reply.parts, Reasoning)]
    for part in reply.parts:
        if isinstance(part, ToolCall):
            part = ToolCall(f"call_{uuid.uuid4().hex[:20]}", part.name, part.arguments)
            signed[part.id] = body["model"], thoughts
        yield part


def conversation(turns, body, signed):
    """Join `(role, parts)` pairs into messages, and refuse a malformed history."""
    merged = []
    for role, parts in turns:
        demand(role in ("user", "assistant"), f"unknown role {role}")
        demand(parts, "a message is empty")
        if merged and merged[-1][0] == role:
            merged[-1][1].extend(parts)
        else:
            merged.append((role, list(parts)))
    demand(merged and merged[0][0] == merged[-1][0] == "user", "a user must open and close")
    waiting = []
    for role, parts in merged:
        if role == "user":
            answered = [part.call_id for part in of_kind(parts, ToolResult)]
            demand(sorted(answered) == sorted(waiting), "each call needs exactly one result")
            demand(len(of_kind(parts[: len(waiting)], ToolResult)) == len(waiting), "results first")
            continue
        demand(not isinstance(parts[-1], Reasoning), "reasoning has no following item")
        waiting = [part.id for part in of_kind(parts, ToolCall)]
        demand(len(set(waiting)) == len(waiting), "call ids repeat")
        thoughts = [part.text for part in of_kind(parts, Reasoning)]
        for id in waiting:
            model, issued = signed.get(id, (None, None))
            demand(model != body["model"] or thoughts == issued, "reasoning was changed or lost")
    return [Message(role, tuple(parts)) for role, parts in merged]


def check_strict(node, *, all_required, banned):
    demand(not node.keys() & banned, f"Invalid schema: {sorted(node.keys() & banned)}")
    demand(node.keys() & {"type", "anyOf", "$ref", "enum", "const"}, "Invalid schema: no type")
    demand(
        "$ref" not in node or len(node) == 1 or not all_required,
        "Invalid schema: $ref has siblings",
    )
    fields = node.get("properties", {})
    if node.get("type") == "object":
        demand(node.get("additionalProperties") is False, "Invalid schema: an open object")
        demand(not all_required or set(node["required"]) == set(fields), "Invalid schema: required")
    items = [node["items"]] if "items" in node else []
    for child in (
        *fields.values(),
        *node.get("$defs", {}).values(),
        *node.get("anyOf", []),
        *items,
    ):
        check_strict(child, all_required=all_required, banned=banned)


def tool_spec(tool, schema_field):
    demand(re.fullmatch(r"[\w-]{1,64}", tool["name"], re.ASCII), "a tool's name is invalid")
    demand(tool[schema_field].get("type") == "object", "a tool's parameters are not an object")
    return ToolSpec(tool["name"], tool.get("description", ""), tool[schema_field])


def settings(body, cap):
    return Settings(cap, body.get("temperature"), stream=bool(body.get("stream")))


class OpenAI:
    overflow = "This model's maximum context length is 128000 tokens. Your messages have 130000."
    too_many_tokens = (
        "max_tokens is too large: {cap}. This model supports at most {most} completion tokens."
    )

    def error(self, message, code):
        return {"error": {"message": message, "type": "api_error", "code": code or None}}

    def schema(self, wanted):
        if wanted and wanted.get("strict"):
            banned = {"oneOf", "allOf", "default", "prefixItems", "uniqueItems"}
            check_strict(wanted["schema"], all_required=True, banned=banned)
        return wanted.get("schema") if wanted else None

    def call(self, id, function):
        demand(len(id) <= 40, "a call id is too long")
        demand(isinstance(json.loads(function["arguments"]), dict), "arguments are not an object")
        return ToolCall(id, function["name"], function["arguments"])

    def content(self, content):
        if isinstance(content, str):
            return [Text(content)]
        return [
            Text(x["text"]) if "text" in x else Media(self.media[x["type"]]) for x in content or []
        ]

    def usage(self, usage, read, written):
        cached = {"cached_tokens": usage.cache_read_tokens}
        return {
            read: usage.input_tokens,
            written: usage.output_tokens,
            "total_tokens": usage.tokens,
            f"{read}_details": cached | {"cache_write_tokens": usage.cache_write_tokens},
        }


class Chat(OpenAI):
    def __init__(self):
        self.media = {"image_url": "image", "file": "document"}
        self.failure = {"error": {"message": "The server had an error", "type": "server_error"}}

    def read(self, body, signed):
        demand(body.get("stream") or "stream_options" not in body, "options without a stream")
        demand(body.get("tools") or "parallel_tool_calls" not in body, "no tools to call")
        instructions, turns = [], []
        for message in body["messages"]:
            role = message["role"]
            if role in ("system", "developer"):
                instructions += [part.text for part in self.content(message["content"])]
            elif role == "tool":
                turns.append(("user", [ToolResult(message["tool_call_id"], message["content"])]))
            else:
                thought = message.get("reasoning_content")
                parts = [Reasoning(body["model"], {}, thought)] if thought else []
                parts += self.content(message.get("content"))
                parts += [self.call(c["id"], c["function"]) for c in message.get("tool_calls", [])]
                turns.append((role, parts))
        return Request(
            conversation(turns, body, signed),
            "\n".join(instructions),
            [tool_spec(tool["function"], "parameters") for tool in body.get("tools", [])],
            self.schema(body.get("response_format", {}).get("json_schema")),
            settings(body, body.get("max_completion_tokens") or body.get("max_tokens")),
        )

    def write(self, reply, body, signed):
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in of_kind(issue(reply, body, signed), ToolCall)
        ]
        message = {"role": "assistant", "content": reply.text or None}
        if thoughts := of_kind(reply.parts, Reasoning):
            message["reasoning_content"] = "".join(part.text for part in thoughts)
            signed.update({c["id"]: (body["model"], [message["reasoning_content"]]) for c in calls})
        if calls:
            message["tool_calls"] = calls
        endings = {"length": "length", "refusal": "content_filter"}
        finish = endings.get(reply.stop, "tool_calls" if calls else "stop")
        return {
            "id": "chatcmpl-1",
            "object": "chat.completion",
            "created": 1,
            "model": body["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": self.usage(reply.usage, "prompt_tokens", "completion_tokens"),
        }

    def events(self, response, body):
        message = response["choices"][0]["message"]
        deltas = [{"role": "assistant"}]
        for field in ("reasoning_content", "content"):
            deltas += [{field: piece} for piece in pieces(message.get(field) or "")]
        for index, call in enumerate(message.get("tool_calls", [])):
            opening = {**call, "function": {"name": call["function"]["name"], "arguments": ""}}
            rest = [{"function": {"arguments": x}} for x in pieces(call["function"]["arguments"])]
            deltas += [{"tool_calls": [{"index": index, **piece}]} for piece in (opening, *rest)]
        choices = [{"delta": delta, "finish_reason": None} for delta in deltas]
        choices.append({"delta": {}, "finish_reason": response["choices"][0]["finish_reason"]})
        base = {**response, "object": "chat.completion.chunk"}
        events = [{**base, "usage": None, "choices": [{"index": 0, **c}]} for c in choices]
        if body.get("stream_options", {}).get("include_usage"):
            events.append({**base, "choices": []})
        return [*events, "[DONE]"]


class Responses(OpenAI):
    def __init__(self):
        self.media = {"input_image": "image", "input_file": "document"}
        error = {"code": "server_error", "message": "The server had an error"}
        self.failure = {"type": "response.failed", "response": {"status": "failed", "error": error}}

    def read(self, body, signed):
        demand(not body.keys() & {"seed", "stop", "max_tokens"}, "an unknown parameter")
        turns = []
        for item in body["input"]:
            kind = item.get("type", "message")
            if kind == "reasoning":
                text = item["summary"][0]["text"]
                thought = signed_thought(text, item["encrypted_content"], body["model"])
                turns.append(("assistant", [thought]))
            elif kind == "function_call":
                turns.append(("assistant", [self.call(item["call_id"], item)]))
            elif kind == "function_call_output":
                turns.append(("user", [ToolResult(item["call_id"], item["output"])]))
            else:
                turns.append((item["role"], self.content(item["content"])))
        return Request(
            conversation(turns, body, signed),
            body.get("instructions") or "",
            [tool_spec(tool, "parameters") for tool in body.get("tools", [])],
            self.schema(body.get("text", {}).get("format")),
            settings(body, body.get("max_output_tokens")),
        )

    def write(self, reply, body, signed):
        output = []
        for part in issue(reply, body, signed):
            if isinstance(part, Reasoning):
                item = {
                    "type": "reasoning",
                    "summary": [{"type": "summary_text", "text": part.text}],
                }
                if "reasoning.encrypted_content" in body.get("include", []):
                    item["encrypted_content"] = signature(body["model"], part.text)
            elif isinstance(part, ToolCall):
                item = {"type": "function_call", "call_id": part.id, "name": part.name}
                item["arguments"] = part.arguments
            else:
                content = [{"type": "output_text", "text": part.text, "annotations": []}]
                item = {"type": "message", "role": "assistant", "content": content}
                item["status"] = "completed"
            output.append({"id": f"item_{len(output)}", **item})
        reason = {"length": "max_output_tokens", "refusal": "content_filter"}.get(reply.stop)
        usage = self.usage(reply.usage, "input_tokens", "output_tokens")
        return {
            "id": "resp_1",
            "object": "response",
            "created_at": 1,
            "model": body["model"],
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "error": None,
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": usage | {"output_tokens_details": {"reasoning_tokens": 0}},
        }

    def events(self, response, body):
        opening = {**response, "status": "in_progress", "output": [], "usage": None}
        events = [{"type": "response.created", "response": opening}]
        for index, item in enumerate(response["output"]):
            at = {"output_index": index}
            events.append({"type": "response.output_item.added", "item": item, **at})
            for piece in pieces(item["content"][0]["text"] if "content" in item else ""):
                where = {"item_id": item["id"], "content_index": 0, "logprobs": [], **at}
                events.append({"type": "response.output_text.delta", "delta": piece, **where})
            events.append({"type": "response.output_item.done", "item": item, **at})
        events.append({"type": f"response.{response['status']}", "response": response})
        return [{**event, "sequence_number": n} for n, event in enumerate(events)]


class Messages:
    overflow = "prompt is too long: 210000 tokens > 200000 maximum"
    too_many_tokens = (
        "max_tokens: {cap} > {most}, which is the maximum allowed number of output tokens "
        "for claude-3-5-haiku-20241022"
    )

    def __init__(self):
        self.failure = self.error("Overloaded", "overloaded_error")

    def error(self, message, code):
        return {"type": "error", "error": {"type": code or "api_error", "message": message}}

    def read(self, body, signed):
        demand("seed" not in body, "an unknown parameter")
        turns = [
            (message["role"], [self.part(block, body["model"]) for block in message["content"]])
            for message in body["messages"]
        ]
        if schema := body.get("output_config", {}).get("format", {}).get("schema"):
            banned = {"oneOf", "minimum", "maximum", "minLength", "maxLength", "prefixItems"}
            check_strict(schema, all_required=False, banned=banned)
        return Request(
            conversation(turns, body, signed),
            "".join(block["text"] for block in body.get("system", [])),
            [tool_spec(tool, "input_schema") for tool in body.get("tools", [])],
            schema,
            settings(body, body["max_tokens"]),
        )

    def part(self, block, model):
        kind = block["type"]
        if kind == "text":
            demand(block["text"].strip(), "text blocks must contain non-whitespace text")
            return Text(block["text"])
        if kind == "thinking":
            return signed_thought(block["thinking"], block["signature"], model)
        if kind == "tool_use":
            demand(re.fullmatch(r"[\w-]+", block["id"], re.ASCII), "a call id is invalid")
            demand(isinstance(block["input"], dict), "input is not an object")
            return ToolCall(block["id"], block["name"], json.dumps(block["input"]))
        if kind == "tool_result":
            said = block["content"]
            text = said if isinstance(said, str) else "".join(piece["text"] for piece in said)
            return ToolResult(block["tool_use_id"], text, block.get("is_error", False))
        demand(kind in ("image", "document") and block["source"], f"unknown block {kind}")
        return Media(kind)

    def write(self, reply, body, signed):
        content = []
        for part in issue(reply, body, signed):
            if isinstance(part, Reasoning):
                mark = signature(body["model"], part.text)
                content.append({"type": "thinking", "thinking": part.text, "signature": mark})
            elif isinstance(part, ToolCall):
                # A stream carries the arguments as text, which the token limit may have cut.
                given = part.arguments if body.get("stream") else json.loads(part.arguments)
                content.append(
                    {"type": "tool_use", "id": part.id, "name": part.name, "input": given}
                )
            else:
                content.append({"type": "text", "text": part.text})
        used, endings = reply.usage, {"length": "max_tokens", "refusal": "refusal"}
        return {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
            "content": content,
            "stop_reason": endings.get(reply.stop, "tool_use" if reply.calls else "end_turn"),
            "usage": {
                "input_tokens": used.input_tokens
                - used.cache_read_tokens
                - used.cache_write_tokens,
                "output_tokens": used.output_tokens,
                "cache_read_input_tokens": used.cache_read_tokens,
                "cache_creation_input_tokens": used.cache_write_tokens,
            },
        }

    def events(self, response, body):
        usage = response["usage"]
        opening = {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
        events = [{"type": "message_start", "message": response | opening}]
        streamed = {
            "text": ("text_delta", "text", ""),
            "thinking": ("thinking_delta", "thinking", ""),
            "signature": ("signature_delta", "signature", ""),
            "input": ("input_json_delta", "partial_json", {}),
        }
        for index, block in enumerate(response["content"]):
            fields = [field for field in streamed if field in block]
            empty = block | {field: streamed[field][2] for field in fields}
            events.append({"type": "content_block_start", "index": index, "content_block": empty})
            for field in fields:
                kind, name, _ = streamed[field]
                for piece in [block[field]] if field == "signature" else pieces(block[field]):
                    delta = {"type": kind, name: piece}
                    events.append({"type": "content_block_delta", "index": index, "delta": delta})
            events.append({"type": "content_block_stop", "index": index})
        closing = {"input_tokens": None, "output_tokens": usage["output_tokens"]}
        delta = {"stop_reason": response["stop_reason"]}
        events.append({"type": "message_delta", "delta": delta, "usage": closing})
        return [*events, {"type": "message_stop"}]


PROTOCOLS = {
    "/v1/chat/completions": Chat(),
    "/v1/responses": Responses(),
    "/v1/messages": Messages(),
}
