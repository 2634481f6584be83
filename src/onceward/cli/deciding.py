"""`gates`, and the four ways to decide one."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from onceward.cli.options import read_arguments, read_json
from onceward.cli.session import Session, os_user
from onceward.cli.wording import gate_lines, next_lines

if TYPE_CHECKING:
    from onceward.engine import Engine
    from onceward.records import Gate

GateId = Annotated[str, Argument(metavar="GATE", help="A gate's id, or the start of it.")]
By = Annotated[str | None, Option(metavar="NAME", help="Who decides. Default: the OS user.")]
WholeTool = Annotated[
    bool, Option("--whole-tool", help="Decide this tool's other calls in the run the same way.")
]
_PAST = {"approve": "Approved", "deny": "Denied", "answer": "Answered", "reuse": "Reused at"}


async def gates(
    session: Session,
    run: Annotated[str | None, Argument(metavar="[RUN]", help="Only this run's line.")] = None,
) -> None:
    """List the calls that wait for a person, oldest first."""
    async with session.engine(read_only=True) as engine:
        found = await engine.gates(run)
    session.out.result(found, (line for gate in found for line in gate_lines(session, gate)))
    if not found and not session.out.as_json:
        session.out.say(f"No open gates in scope {session.scope!r}.")


async def approve(
    session: Session,
    gate: GateId,
    args: Annotated[
        str | None, Option(metavar="JSON|@FILE", help="Replace the arguments that it names.")
    ] = None,
    whole_tool: WholeTool = False,
    by: By = None,
) -> None:
    """Let a gated call run."""
    edits = read_arguments(args)
    await _decide(session, by, lambda engine: engine.approve(gate, edits, whole_tool=whole_tool))


async def deny(
    session: Session,
    gate: GateId,
    reason: Annotated[str, Option(metavar="TEXT", help="Told to the model or the workflow.")] = "",
    whole_tool: WholeTool = False,
    by: By = None,
) -> None:
    """Refuse a gated call."""
    await _decide(session, by, lambda engine: engine.deny(gate, reason, whole_tool=whole_tool))


async def answer(
    session: Session,
    gate: GateId,
    value: Annotated[str, Argument(metavar="JSON", help="The answer, as JSON or @FILE.")],
    by: By = None,
) -> None:
    """Answer a question, settle a call in doubt, or raise a budget."""
    data = read_json(value, "The answer")
    await _decide(session, by, lambda engine: engine.answer(gate, data))


async def reuse(
    session: Session, gate: GateId, whole_tool: WholeTool = False, by: By = None
) -> None:
    """Take the earlier result at a repeat gate, and run nothing."""
    await _decide(session, by, lambda engine: engine.reuse(gate, whole_tool=whole_tool))


async def _decide(
    session: Session, by: str | None, decide: Callable[[Engine], Awaitable[Gate]]
) -> None:
    async with session.engine(session.store(create=False), owner=by or os_user()) as engine:
        gate = await decide(engine)
        assert gate.decision
        said = f"{_PAST[gate.decision.verdict]} gate {gate.id} ({gate.tool}) as {gate.decision.by}."
        session.out.result(gate, [said])
        if await engine.gates(gate.run_id, limit=1) and not gate.decision.whole_tool:
            session.out.say(f"Other gates are open: {session.command_line('gates', gate.run_id)}")
    session.out.say(*next_lines(session, "resume", gate.run_id))
