"""Text that describes runs, gates and spend."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from onceward.cli.context import CommandContext
from onceward.cli.output import brief, json_text

if TYPE_CHECKING:
    from onceward.records import Earlier, Gate, Run, Usage

GATES_SHOWN = 5
REASONS_SHOWN = 10
DIFFERENCES = {
    "tool": "the step or tool",
    "arguments": "its arguments",
    "data": "the data that its function holds",
    "code": "its code",
    "history": "what came before it",
    "undone": "a later effect may have undone it",
}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def when(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def dollars(usage: Usage) -> str:
    if usage.unpriced and usage.unpriced >= usage.requests:
        return "no price"
    return f"${usage.usd:,.4f}" + (f" + {usage.unpriced:,} unpriced" if usage.unpriced else "")


def spend(usage: Usage) -> str:
    if not usage.requests:
        return "0 requests"
    return f"{count(usage.requests, 'request')}, {count(usage.tokens, 'token')}, {dollars(usage)}"


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else json_text(value, indent=2)


def call_name(kind: str, name: str, label: str) -> str:
    what = "reply" if kind == "model" else brief(name, 40)
    return f"{brief(label, 60)} / {what}" if label else what


def reason_lines(
    reasons: Counter[tuple[str, str]], limit: int | None = REASONS_SHOWN
) -> Iterator[str]:
    """`reasons` counts calls by their name and the reason that they were live."""
    shown = reasons.most_common(limit)
    for (name, why), calls in shown:
        times = f" ({calls:,} calls)" if calls > 1 else ""
        yield f"  {name}{times}{': ' if why else ''}{brief(why, 1000)}"
    if rest := reasons.total() - sum(calls for _, calls in shown):
        yield f"  and {count(rest, 'more call')}"


def gate_card(gate: Gate) -> Iterator[str]:
    """Arguments are never shortened: what is shown is what runs."""
    label = f" ({brief(gate.label)})" if gate.label else ""
    yield f"Gate {gate.id}: {gate.kind}, in run {gate.run_id}{label}"
    yield from (f"  | {line}" for line in gate.message.splitlines())
    if gate.kind not in ("question", "budget"):
        yield f"  this call:    {brief(gate.tool)} {json_text(gate.arguments)}"
    if earlier := gate.earlier:
        outcome = f"outcome {earlier.outcome}"
        if earlier.outcome == "returned":
            outcome = f"returned {brief(json_text(earlier.result), 400)}"
        yield f"  earlier call: {brief(earlier.tool or gate.tool)} {json_text(earlier.arguments)}"
        yield f"                in run {earlier.run_id}: {outcome}"
        if gate.kind == "repeat":
            yield f"  what differs: {brief(_differences(gate, earlier), None)}"
    if gate.answer_schema:
        yield f"  answer type:  {json_text(gate.answer_schema)}"
    if gate.expires_at:
        yield f"  expires:      {when(gate.expires_at)}"


def _differences(gate: Gate, earlier: Earlier) -> str:
    # A gate of format 1 does not list what differs, so only its arguments can be compared.
    differs = earlier.differs if earlier.tool or gate.unchanged else ["arguments"]
    now, before = (
        {name: json_text(value) for name, value in arguments.items()}
        for arguments in (gate.arguments, earlier.arguments)
    )
    names = ", ".join(name for name in now | before if now.get(name) != before.get(name))
    words = DIFFERENCES | ({"arguments": f"its arguments ({names})"} if names else {})
    found = ", ".join(words[what] for what in differs) or "nothing in the call"
    return found if "arguments" in differs else f"{found}; the arguments are the same"


def gate_lines(context: CommandContext, gate: Gate) -> Iterator[str]:
    """A gate's card, and the commands that decide it."""
    yield from gate_card(gate)
    for verdict in gate.verdicts:
        words = (verdict, gate.id, "JSON") if verdict == "answer" else (verdict, gate.id)
        yield f"  {context.command_line(*words)}"


def next_lines(context: CommandContext, *words: str) -> list[str]:
    if (context.store_url or "").strip().lower().startswith("memory:"):
        return ["The memory store keeps nothing, so no later command can see this run."]
    return [f"Next: {context.command_line(*words)}"]


def status_lines(context: CommandContext, run: Run[Any]) -> Iterator[str]:
    waiting = f": {run.waiting}" if run.waiting else ""
    until = f", until {when(run.wakes_at)}" if run.wakes_at else ""
    yield f"Run {run.id} ({run.workflow}) {run.status}{waiting}{until}."
    yield f"Paid: {spend(run.usage)}."
    if run.resumed_from or run.forked_from:
        yield f"Saved by reuse: {spend(run.saved)}."
    if run.error:
        yield from ("", *run.error.traceback.splitlines(), f"error: {run.error}")
    for gate in run.gates[:GATES_SHOWN]:
        yield from gate_lines(context, gate)
    if len(run.gates) > GATES_SHOWN:
        more = count(len(run.gates) - GATES_SHOWN, "more gate")
        yield f"And {more}: {context.command_line('gates', run.id)}"


def advice(context: CommandContext, run: Run[Any]) -> list[str]:
    """The command that moves a run on."""
    if run.gates and run.status != "diverged":
        gate = run.gates[0]
        if gate.kind in ("question", "budget"):
            return next_lines(context, "answer", gate.id, "JSON")
        # Repeating an effect is never the suggested choice.
        if gate.kind != "approval":
            return next_lines(context, "gates", run.id)
        return next_lines(context, "approve", gate.id)
    if run.signals:
        return next_lines(context, "signal", run.id, run.signals[0], "JSON")
    if run.status == "completed":
        return next_lines(context, "show", run.id)
    # A plain resume would stop again at a request that a clock has changed.
    rechecks = run.status == "diverged" and run.error and run.error.message.endswith("--recheck")
    return next_lines(context, *resume_words(run.id, run.batch), *["--recheck"] * bool(rechecks))


def resume_words(run_id: str, batch: bool) -> tuple[str, ...]:
    """Without `--batch`, a resume would cancel the run's batches and pay the full price."""
    return ("resume", run_id, "--batch", "--wait") if batch else ("resume", run_id)
