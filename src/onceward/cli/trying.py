"""`fork` and `diff`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from onceward.cli import wording
from onceward.cli.context import CommandContext
from onceward.cli.options import budget_of, read_arguments
from onceward.cli.origin import return_to
from onceward.cli.output import brief, fields_of, json_text, table
from onceward.cli.running import EXIT_STATUS, Tokens, Usd, execute
from onceward.cli.selecting import (
    Advance,
    RunSelection,
    by_origin,
    exit_status,
    skipped_lines,
)

if TYPE_CHECKING:
    from onceward.engine import Engine
    from onceward.records import Budget, CallChange, Diff, Outcomes, Run, Side, Usage
    from onceward.workflows.programs import Program

CHANGES_SHOWN = 50
LINES_SHOWN = 40


async def fork(
    context: CommandContext,
    which: RunSelection,
    args: Annotated[
        str | None, Option(metavar="JSON|@FILE", help="Replace the arguments that it names.")
    ] = None,
    limit: Annotated[
        int | None, Option(metavar="N", min=1, help="With --all, only the newest N.")
    ] = None,
    budget_usd: Usd = None,
    budget_tokens: Tokens = None,
    file: Annotated[
        str | None, Option(metavar="FILE.py[:NAME]", help="Try this code in place of the run's.")
    ] = None,
) -> int:
    """Try a change on a run, or on all that match, and leave them untouched.

    The change is an edit to the code, --args or --model. An effect takes its recorded result, or
    else waits at a gate. With --all, the forks share one budget.
    """
    run, store = which.one(), context.store()
    if run is not None and limit is not None:
        raise BadParameter("--limit goes with --all.")
    changes: dict[str, Any] = {"args": read_arguments(args), "model": context.model}
    budget = budget_of(budget_usd, budget_tokens)
    if run is None:
        runs = await which.confirmed(context, "fork", limit=limit)
        return await _fork_all(context, runs, file, budget, changes)
    async with context.engine(read_only=True) as engine:
        source: Run[Any] = await engine.get(run, raw=True)
        origin = await engine.origin(run)
    changes |= {"budget": budget, "workflow": return_to(origin, file)}
    ended = await execute(context, store, lambda engine: engine.fork(source, **changes), False)
    chosen = context.model not in (None, os.environ.get("ONCEWARD_MODEL"))
    if chosen and ended.status == "completed" and not ended.usage.requests:
        context.out.say(
            "No request changed. A @durable function, and an agent that names its own model, "
            "ignore --model."
        )
    context.out.say(*wording.next_lines(context, "diff", source.id, ended.id))
    return EXIT_STATUS.get(ended.status, 1)


async def _fork_all(
    context: CommandContext,
    runs: list[Run[Any]],
    file: str | None,
    budget: Budget | None,
    changes: dict[str, Any],
) -> int:
    from onceward.engine import SharedBudget

    changes["budget"] = SharedBudget(budget) if budget else None
    diffs: list[Diff] = []

    async def fork_some(
        engine: Engine, some: list[Run[Any]], flow: Program[Any] | None, advance: Advance
    ) -> Outcomes:
        done = await engine.fork_all(some, workflow=flow, progress=advance, **changes)
        diffs.extend([await engine.diff(run.forked_from or run, run) for run in done.runs])
        return done

    done = await by_origin(context, runs, "Forking", fork_some, file=file)
    lines = [*_comparison_lines(diffs, done.runs), *skipped_lines(done.skipped)]
    context.out.result(fields_of(done) | {"diffs": diffs}, lines)
    return exit_status(done)


def _comparison_lines(diffs: list[Diff], forks: list[Run[Any]]) -> Iterator[str]:
    from onceward.records import Usage

    def row(diff: Diff, fork: Run[Any]) -> tuple[object, ...]:
        a, b = diff.a, diff.b
        if fork.status == "completed":
            verdict = "same" if diff.same_output else f"differs: {brief(json_text(b.output), 40)}"
        elif fork.gates:
            gate = fork.gates[0]
            verdict = f"{gate.kind} gate: {brief(f'{gate.tool} {json_text(gate.arguments)}', 60)}"
        else:
            verdict = brief(fork.error.message if fork.error else fork.waiting, 60)
        tokens = f"{_whole(a).tokens:,} -> {_whole(b).tokens:,}"
        cost = f"{wording.dollars(_whole(a))} -> {wording.dollars(_whole(b))}"
        time = f"{a.model_seconds:.1f} -> {b.model_seconds:.1f} s"
        return a.run_id, b.run_id, b.status, tokens, cost, time, verdict

    if not diffs:
        yield "No run was forked."
        return
    header = "SOURCE", "FORK", "STATUS", "TOKENS", "COST", "MODEL TIME", "OUTPUT"
    yield from table(header, map(row, diffs, forks))
    ended = [diff for diff in diffs if diff.b.status == "completed"]
    same, forked = sum(diff.same_output for diff in diffs), wording.count(len(diffs), "fork")
    yield ""
    unfinished = len(diffs) - len(ended)
    yield f"{same:,} of {forked} gave the same output, and {unfinished:,} did not complete."
    before, after = (sum((_whole(getattr(x, side)) for x in ended), Usage()) for side in "ab")
    yield f"The completed ones: {wording.spend(before)} -> {wording.spend(after)}."
    yield f"Paid for this trial: {wording.spend(sum((x.usage for x in forks), Usage()))}."


def _whole(side: Side) -> Usage:
    """What the run would cost with nothing to reuse."""
    return side.cost.paid + side.cost.reused


async def diff(
    context: CommandContext,
    a: Annotated[str, Argument(metavar="RUN", help="A run's id, or the start of it.")],
    b: Annotated[str, Argument(metavar="OTHER", help="Another, such as a fork of it.")],
) -> None:
    """Show where two runs part, what each said, and what each cost."""
    async with context.engine(read_only=True) as engine:
        found = await engine.diff(a, b)
    context.out.result(found, _diff_lines(found))


def _diff_lines(diff: Diff) -> Iterator[str]:
    sides = {"-": diff.a, "+": diff.b}
    yield from table(
        ("", "RUN", "STATUS", "COST", "OF WHICH PAID", "MODEL TIME", "TIME"),
        (
            (
                *(sign, side.run_id, side.status),
                *(wording.spend(_whole(side)), wording.spend(side.cost.paid)),
                f"{side.model_seconds:.1f} s",
                "" if side.seconds is None else f"{side.seconds:.1f} s",
            )
            for sign, side in sides.items()
        ),
    )
    if diff.a.arguments != diff.b.arguments:
        yield from ("", "Arguments:")
        yield from (f"  {sign}{brief(json_text(x.arguments), 1000)}" for sign, x in sides.items())
    yield ""
    yield f"Calls: {diff.same:,} the same, {len(diff.changes):,} different."
    for number, change in enumerate(diff.changes[:CHANGES_SHOWN]):
        yield from _change_lines(change, "Then" if number else "They part at")
    if len(diff.changes) > CHANGES_SHOWN:
        yield f"And {len(diff.changes) - CHANGES_SHOWN:,} more, which --json lists."
    yield from ("", "Output, the same in both:" if diff.same_output else "Output:")
    for sign, side in ({"": diff.a} if diff.same_output else sides).items():
        ended = side.status == "completed"
        text = wording.value_text(side.output) if ended else f"({side.error or side.status})"
        yield from (f"  {sign}{line}" for line in text.split("\n"))


def _change_lines(change: CallChange, lead: str) -> Iterator[str]:
    only = ", only in +" if change.before is None else ", only in -" if change.after is None else ""
    yield from ("", f"{lead} {wording.call_name(change.kind, change.name, change.label)}{only}:")
    lines = change.diff.split("\n")
    yield from (f"  {brief(line, 1000)}" for line in lines[:LINES_SHOWN])
    if len(lines) > LINES_SHOWN:
        yield f"  and {wording.count(len(lines) - LINES_SHOWN, 'more line')}, which --json has"
