"""`cancel`, `worker`, `versions` and `demo`."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from onceward.cli.context import CommandContext, os_user
from onceward.cli.options import amount
from onceward.cli.origin import return_to
from onceward.cli.output import brief, table
from onceward.cli.selecting import RunSelection, by_origin, report
from onceward.cli.wording import count
from onceward.errors import OncewardError

if TYPE_CHECKING:
    from onceward.engine import Engine
    from onceward.records import Event, Run

COUNT_SECONDS = 2.0
NO_CLEANUP = "Its `finally` blocks cannot run here"


async def cancel(
    context: CommandContext,
    which: RunSelection,
    force: Annotated[
        bool, Option("--force", help="End a run that nothing is executing, without its cleanup.")
    ] = False,
) -> int:
    """Stop a run, or all that match, and let their `finally` blocks finish."""
    from onceward.records import OPEN, UNFINISHED

    if (run := which.one()) is None:
        return await _cancel_all(context, which, force)
    store = context.store()
    async with context.engine(read_only=True) as engine:
        origin = await engine.origin(run)
        found: Run[Any] = await engine.get(origin.id, raw=True)
    if found.status in OPEN and not force:
        try:
            return_to(origin)
        except OncewardError as error:
            context.out.say(f"{NO_CLEANUP}: {error}")
    async with context.engine(store, owner=os_user()) as engine:
        found = await engine.get((await engine.cancel(found.id, force=force)).id, raw=True)
    if found.status == "diverged" and found.error:
        raise OncewardError("run.cancelling", found.error.message)
    if found.status == "parked":
        raise OncewardError(
            "run.cancelling",
            f"Run {found.id} is {found.waiting}. See: {context.command_line('show', found.id)}. "
            f"To end it without its cleanup: {context.command_line('cancel', found.id)} --force",
        )
    if found.status in UNFINISHED:
        raise OncewardError(
            "run.still_running",
            f"Run {found.id} was asked to stop, but its owner has not done so yet. "
            f"Watch it with: {context.command_line('show', found.id)}",
        )
    if found.status != "cancelled":
        raise OncewardError("run.ended", f"Run {found.id} had already {found.status}.")
    context.out.result(found, [f"Run {found.id} cancelled."])
    return 0


async def _cancel_all(context: CommandContext, which: RunSelection, force: bool) -> int:
    done = await by_origin(
        context,
        await which.confirmed(context, "cancel"),
        "Cancelling",
        lambda engine, runs, _, advance: engine.cancel_all(runs, force=force, progress=advance),
        without_code=lambda error: context.out.say(f"{NO_CLEANUP}: {error}"),
        owner=os_user(),
    )
    report(context, done, "Stopped", spent=False)
    return 1 if done.skipped or any(run.status != "cancelled" for run in done.runs) else 0


async def worker(
    context: CommandContext,
    files: Annotated[
        list[str], Argument(metavar="FILE.py...", help="The files whose workflows it executes.")
    ],
    all_scopes: Annotated[
        bool, Option("--all-scopes", help="Serve every tenant, and not only --scope.")
    ] = False,
    concurrency: Annotated[int, Option(metavar="N", min=1, help="Runs at once.")] = 100,
    per_scope: Annotated[
        int | None, Option(metavar="N", min=1, help="Runs at once for any one scope.")
    ] = None,
    until_idle: Annotated[
        bool, Option("--until-idle", help="Exit when nothing is left to do now.")
    ] = False,
    grace: Annotated[
        float,
        Option(metavar="SECONDS", callback=amount, help="Time for `once` effects at SIGTERM."),
    ] = 25,
    finish_only: Annotated[
        bool, Option("--finish-only", help="Take only runs that other workers cannot follow.")
    ] = False,
) -> None:
    """Execute queued, woken and abandoned runs.

    It serves one scope, like every other command. SIGTERM or Ctrl-C hands its runs back.
    """
    from onceward.workflows.loading import loaded_names, workflows_of

    store, out = context.store(), context.out
    for file in files:
        workflows_of(file)
    if not loaded_names():
        raise OncewardError(
            "workflow.not_found", f"There is no @workflow, @tool or Agent in {' or '.join(files)}."
        )
    counts: dict[str, int] = {}

    def on_event(event: Event) -> None:
        if event.type != "status":
            return
        if event.text != "running":
            counts[event.text] = counts.get(event.text, 0) + 1
        state = "stopped here" if event.text == "running" and event.error else event.text
        out.say(f"Run {event.run_id} {state}. {brief(event.error, 300)}".rstrip())

    names = ", ".join(loaded_names("workflow"))
    async with context.engine(store, on_event=on_event) as engine:
        if context.model:
            engine.check_model()
        stop = context.drain_on_signal()
        serves = "every scope" if all_scopes else f"scope {context.scope!r}"
        out.say(f"Worker {os.getpid()} serves {serves}: {names or 'agents and scripts'}.")
        await _say_versions(context, engine)
        await engine.work(
            all_scopes=all_scopes,
            concurrency=concurrency,
            per_scope=per_scope,
            until_idle=until_idle,
            stop=stop,
            grace=grace,
            finish_only=finish_only,
        )
        await _say_versions(context, engine)
    out.say("Worker stopped.")
    out.result({"runs": counts})


async def _say_versions(context: CommandContext, engine: Engine) -> None:
    import asyncio

    try:
        # A store that is away must not keep a worker from starting or stopping.
        async with asyncio.timeout(COUNT_SECONDS):
            needed, loaded = await engine.versions(), engine.loaded_versions()
    except (OncewardError, TimeoutError, ValueError):
        return
    for x in needed:
        whose = "this worker's" if x.version in loaded else "not this worker's"
        whose = whose if x.version else "not recorded"
        context.out.say(
            f"Version {x.version or 'unknown'} of {brief(x.workflow)} ({whose}): "
            f"{count(x.runs, 'unfinished run')}, {x.diverged:,} diverged."
        )


async def versions(context: CommandContext) -> None:
    """Count the unfinished runs that still need each version of the code."""
    async with context.engine(read_only=True) as engine:
        found = await engine.versions()
    rows = [(x.workflow, x.version or "unknown", x.runs, x.diverged, x.workers) for x in found]
    header = ("WORKFLOW", "VERSION", "UNFINISHED", "DIVERGED", "WORKERS")
    context.out.result(found, table(header, rows) if found else ())
    if not found and not context.out.as_json:
        context.out.say(f"No run in scope {context.scope!r} has begun and not finished.")


def demo(context: CommandContext) -> int:
    """Watch a run get killed, resume and pass an approval."""
    from onceward.demo import main

    out = context.out
    with contextlib.redirect_stdout(out.stream):
        return main(
            model=context.model,
            store=context.store_url,
            scope=context.scope,
            json_output=out.as_json,
        )
