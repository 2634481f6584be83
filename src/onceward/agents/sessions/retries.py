"""Trying a steered task again, without adding its steering prompts to the session again.

A prompt that joins a task stays in the session however that task ends. Both the line that sent it
and the line whose task it joined may then be resumed, in either order.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from onceward.agents.messages import append, show, size_of
from onceward.agents.sessions import histories
from onceward.agents.sessions.rows import Addition, Head, Outcome, SessionRow
from onceward.agents.sessions.tickets import Span
from onceward.agents.transcripts import History
from onceward.models.protocol import Message, Part, Text, ToolCall, ToolResult
from onceward.stores.protocol import Store

TAKE_UP = "[Take up this earlier message again. Some of it may have been done already.]\n"
WENT_ON = "[A task that had stopped earlier went on here.]"
MAX_QUOTED = 200


async def last_outcome(store: Store, scope: str, row: SessionRow, prompt_id: str) -> Outcome | None:
    """How the task that a prompt joined last ended, or None if the session lacks the prompt."""
    found = (
        await histories.segments(store, scope, row.stream, Span(1, row.last)) if row.last else {}
    )
    if not (joined := [position for position in found if prompt_id in found[position].heard]):
        return None
    return found[min(position for position in found if position > max(joined))].outcome


def reminder(prompt: Sequence[Part], shown: Sequence[Message]) -> list[Part]:
    """What a task says in place of a prompt that the session already has."""
    asked = [x for x in shown if x.role == "user" and all(part in x.parts for part in prompt)]
    if not asked:  # It was refused or summarised, so the model no longer sees it.
        texts = "\n".join(part.text for part in prompt if isinstance(part, Text))
        return [Text(TAKE_UP + texts), *(part for part in prompt if not isinstance(part, Text))]
    if asked[-1] is shown[-1]:
        return []
    text = "\n".join(map(show, prompt))
    return [Text(TAKE_UP + text[:MAX_QUOTED] + "…" * (len(text) > MAX_QUOTED))]


async def without_repeats(
    store: Store, scope: str, addition: Addition, seen: Head, base: Head
) -> Addition:
    """What a task that began at `seen` adds after `base`, when others have written since."""
    new, earlier = addition.whole or addition.said.messages, list[Message]()
    if addition.heard:
        chain = await histories.chain(store, scope, base, seen.position + 1)
        attempts = (x for _, x in chain if not set(x.heard).isdisjoint(addition.heard))
        earlier = next((x.whole or x.said.messages for x in attempts), [])
    # A task with no prompt of its own also needs the note, since it follows other turns now.
    if not earlier and new[0].parts:
        return addition
    rest = _beyond(earlier or [Message("user", ())], new)
    size = size_of(rest)
    return replace(addition, said=History(rest, addition.said.wholes), whole=[], size=size)


def _beyond(earlier: Sequence[Message], new: Sequence[Message]) -> list[Message]:
    """The messages that a new attempt has and the earlier one had not, after a note."""
    same = 0
    while same < min(len(earlier), len(new)) and earlier[same] == new[same]:
        same += 1
    if same == len(new):
        return []
    rest, first = [Message("user", (Text(WENT_ON),))], new[same]
    if first.role == "user" and same < len(earlier):
        known = earlier[same].parts
        parts = (x for x in first.parts if isinstance(x, ToolResult) or x not in known)
        first = Message("user", tuple(parts))
    if same and any(isinstance(part, ToolCall) for part in new[same - 1].parts):
        rest.append(new[same - 1])  # A result has to follow its call.
    for message in (first, *new[same + 1 :]):
        append(rest, message)
    return rest
