"""Routes for gates and decisions. A decision is recorded under the token's owner."""

from collections.abc import Awaitable
from typing import Annotated, Any

from msgspec import Meta, Struct

from onceward.engine import Engine
from onceward.errors import OncewardError
from onceward.records import Gate
from onceward.server.access import Scoped
from onceward.server.responses import problem
from onceward.server.routing import Routes, parsed
from onceward.server.runs import Limit, Name

routes = Routes("gates")


class Approval(Struct, forbid_unknown_fields=True):
    arguments: dict[str, Any] | None = None
    whole_tool: bool = False


class Denial(Struct, forbid_unknown_fields=True):
    reason: Annotated[str, Meta(max_length=10_000)] = ""
    whole_tool: bool = False


class Answer(Struct, forbid_unknown_fields=True):
    value: Any


class Reuse(Struct, forbid_unknown_fields=True):
    whole_tool: bool = False


@routes("GET /gates", "view")
async def list_gates(engine: Scoped, run: Name = None, limit: Limit = 100) -> list[Gate]:
    """The open gates of the scope, or of one run's line, oldest first."""
    return await engine.gates(run, limit=limit)


@routes("GET /gates/{id}", "view")
async def get_gate(engine: Scoped, id: str) -> Gate:
    """A gate in any state, with its decision."""
    return await engine.gate(id)


@routes("POST /gates/{id}/approve", "approve", returns=Gate)
async def approve(engine: Scoped, id: str, body: Annotated[Approval, parsed(Approval)]) -> Any:
    """Let the call run. `arguments` replaces those that it names."""
    return await _decide(engine, id, engine.approve(id, body.arguments, whole_tool=body.whole_tool))


@routes("POST /gates/{id}/deny", "approve", returns=Gate)
async def deny(engine: Scoped, id: str, body: Annotated[Denial, parsed(Denial)]) -> Any:
    """Refuse the call. A model is told the reason."""
    return await _decide(engine, id, engine.deny(id, body.reason, whole_tool=body.whole_tool))


@routes("POST /gates/{id}/answer", "approve", returns=Gate)
async def answer(engine: Scoped, id: str, body: Annotated[Answer, parsed(Answer)]) -> Any:
    """Answer a question, supply the result of a call in doubt, or raise a budget."""
    return await _decide(engine, id, engine.answer(id, body.value))


@routes("POST /gates/{id}/reuse", "approve", returns=Gate)
async def reuse(engine: Scoped, id: str, body: Annotated[Reuse, parsed(Reuse)]) -> Any:
    """At a `repeat` gate: take the earlier result, and run nothing."""
    return await _decide(engine, id, engine.reuse(id, whole_tool=body.whole_tool))


async def _decide(engine: Engine, id: str, deciding: Awaitable[Gate]) -> Any:
    try:
        return await deciding
    except OncewardError as error:
        if error.code != "gate.already_decided":
            raise
        return problem(error, (await engine.gate(id)).decision)
