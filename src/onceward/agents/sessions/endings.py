"""Freeing the sessions of a run that ends.

A task adds its own turns as it stops. One that is ended from outside cannot, as after a forced
cancel or when it kills its workers, so its turns are taken from its journal.
"""

from __future__ import annotations

from collections.abc import Sequence

from onceward.agents.mail import collected
from onceward.agents.messages import size_of
from onceward.agents.sessions.rows import (
    CANCELLED,
    MAX_SHOWN_PROMPT,
    SESSION,
    Addition,
    Outcome,
    SessionRow,
    fetch,
    read_front,
)
from onceward.agents.transcripts import History, Transcripts
from onceward.journal.rows import unpack
from onceward.journal.runs import RunRow
from onceward.models.protocol import Message, Text
from onceward.stores.protocol import Query, Store, Write

INTERRUPTED = "[The task that took the above was cut off. It may have done some of it.]"
CUT = "\n[The rest of this message was lost.]"


async def unlock_all(store: Store, scope: str, run: RunRow, mailbox: str) -> Sequence[Write]:
    """The writes that free an ending run's sessions and wake the lines that wait for them.

    `mailbox` is the session whose mail the run took, if it is a background agent's task.
    """
    if run.status == "completed" and not run.resumed_from:
        return []  # each of its tasks freed its own
    rows = await store.find(scope, Query(SESSION, state=run.line))
    held = {row.key: unpack(row, SessionRow) for row in rows}
    writes: list[Write] = []
    if mailbox and not run.resumed_from:
        session = held.get(mailbox) or await fetch(store, scope, mailbox)
        unsaid = session.head.line != run.line and session.holder in ("", run.line)
        if unsaid and (mail := await collected(store, scope, run.line)):
            writes.append(
                _add(session, History([Message("user", (*mail, Text(INTERRUPTED)))]), run)
            )
            held[mailbox], session.task = session, ""
    journal = Transcripts()
    for session in held.values():
        await read_front(store, scope, session, run.line, spare=2)
        if session.holder == run.line and session.task and run.status != "completed":
            prompt = session.prompt + CUT * (len(session.prompt) == MAX_SHOWN_PROMPT)
            said = await journal.cut_off(store, scope, run.line, session.task, prompt)
            if said.messages:
                writes.append(_add(session, said, run, journal.heard[session.task]))
        writes += session.leave(run.line)
    return writes


def _add(session: SessionRow, said: History, run: RunRow, heard: Sequence[str] = ()) -> Write:
    size = session.head.size + size_of(said.messages)
    outcome = Outcome(session.task, error=CANCELLED, cancelled=True)
    return session.append(session.head, Addition(said, size, outcome=outcome, heard=[*heard]), run)
