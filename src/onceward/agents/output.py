"""An agent's typed output: the schema that the model sees, and the check of what it wrote."""

from __future__ import annotations

import re
from typing import Any

from onceward.calls.defaults import Defaults
from onceward.errors import OncewardError, UnknownKey
from onceward.jsontext import loads
from onceward.values.codecs import Codec, codec_for, summarise
from onceward.values.schemas import schema_problem

_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class Output:
    def __init__(self, shape: Any) -> None:
        self.schema: dict[str, Any] | None = None
        if shape is str:
            return
        self._codec = None if isinstance(shape, dict) else codec_for(shape)
        self.plain = self._codec.schema if self._codec else _checked(shape)
        # Providers want an object at the root.
        self._wrapped = self.plain.get("type") != "object"
        self.schema = self.plain
        if self._wrapped:
            inner = {name: item for name, item in self.plain.items() if name != "$defs"}
            self.schema = {
                "type": "object",
                "properties": {"value": inner},
                "required": ["value"],
                **({"$defs": self.plain["$defs"]} if "$defs" in self.plain else {}),
            }

    async def parse(self, text: str, reply: str | None) -> Any:
        """Raises `ValueError`, with words for the model.

        `reply` is a hash of the reply, which generated defaults belong to. It is `None` for a reply
        of format 1, which has no record of them, and was accepted with any unknown key.
        """
        if self.schema is None:
            return text
        fenced = _FENCE.fullmatch(text.strip())
        try:
            data = loads(fenced[1].encode() if fenced else text.encode("utf-8", "replace"))
        except (ValueError, RecursionError):
            raise ValueError("it is not JSON") from None
        if self._wrapped and isinstance(data, dict) and list(data) == ["value"]:
            data = data["value"]
        if self._codec is None:
            if problem := schema_problem(data, self.plain):
                raise ValueError(problem)
            return data
        try:
            value = self._codec.load(data) if reply is None else _parsed(self._codec, data)
        except ValueError as error:
            raise ValueError(summarise(error)) from None
        if reply is None or not self._codec.generates:
            return value
        return await Defaults(reply, self._codec.pin(data), self._codec.decode).run()


def _parsed(codec: Codec, data: Any) -> Any:
    """A key that a model adds of its own is not worth another request, but a misspelt one is."""
    try:
        return codec.parse(data)
    except UnknownKey as error:
        if error.misspelt:
            raise
    return codec.load(data)


def _checked(schema: dict[str, Any]) -> dict[str, Any]:
    import jsonschema

    try:
        jsonschema.Draft202012Validator.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise OncewardError("agent.invalid", f"output is no JSON Schema: {error.message}") from None
    return schema
