"""The data of rows: its format version, and the migration from format 1.

A row is migrated when it is read, and stored in the new format when it is next written. That is
the same on every store, and for rows that came from an export.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, TypeVar

import msgspec
from msgspec import Struct

from onceward.errors import OncewardError, clamp
from onceward.jsontext import dumps, loads
from onceward.stores.protocol import MAX_NAME, Row

T = TypeVar("T", bound=Struct)
FORMAT = 2
_PREFIX = b'{"format":%d,' % FORMAT


class RowData(Struct, kw_only=True, omit_defaults=True, dict=True):
    """Data that is read, changed and written back by compare-and-set."""

    # Not a field, so it is never stored: the row's revision when this was read, or 0 for no row.
    rev = 0

    def changed(self, **fields: Any) -> Self:
        """A copy with other values, for the same revision of the row."""
        copy = msgspec.structs.replace(self, **fields)
        copy.rev = self.rev
        return copy


def pack(data: Struct) -> bytes:
    return _PREFIX + dumps(data)[1:]


def unpack(row: Row, shape: type[T]) -> T:
    """Raises `ValueError` if the row's data is damaged."""
    if row.data.startswith(_PREFIX):
        data = loads(row.data, shape)
    else:
        data = msgspec.convert(_migrated(row), shape)
    if isinstance(data, RowData):
        data.rev = row.rev
    return data


def _migrated(row: Row) -> dict[str, Any]:
    fields = loads(row.data, dict[str, Any])
    if (version := fields.pop("format", 1)) not in (1, FORMAT):
        raise OncewardError(
            "workflow.journal_incompatible",
            f"This version of Onceward cannot read {clamp(row.kind)} {clamp(row.key)}, which is "
            f"in format {clamp(str(version))}. Upgrade Onceward.",
        )
    if version == 1 and row.kind in _FROM_FORMAT_1:
        _FROM_FORMAT_1[row.kind](fields)
    return fields


def _reference(name: str, mark: list[Any] | None, file: str | None = None) -> dict[str, Any]:
    """Format 1 marked a definition with a list, whose fifth item is set if it was made once."""
    return {"name": name, "file": file or None, "portable": not mark or bool(mark[4])}


def _migrate_run(run: dict[str, Any]) -> None:
    extra = run.pop("extra", {})
    family, _, name = run["workflow"].rpartition(":")
    run |= {field: extra[field] for field in _RUN_FIELDS if field in extra}
    run["ancestors"] = extra.get("above", [])
    if family == "script":
        run["script"] = {"source": extra["source"], "allow": _migrate_allowance(extra["allow"])}
        return
    run["definition"] = _reference(name, extra.get("definition"), "" if family else run.get("file"))
    if family == "agent":
        run["agent_task"] = {"agent": run["arguments"]["agent"], **extra}
    if "holds" in extra:  # The task's tools captured data, so their names do not identify them.
        run["definition"]["portable"] = False


_RUN_FIELDS = ("nonce", "payers", "wakes", "resumed_by")


def _migrate_allowance(allow: dict[str, Any]) -> dict[str, Any]:
    marks = allow.get("marks", {})
    return allow | {
        "definitions": {
            "workflow": [_reference(n, marks.get(n), f) for n, f in allow["workflows"].items()],
            "agent": [_reference(name, marks.get(f"agent:{name}")) for name in allow["agents"]],
            "tool": [_reference(name, None) for name in allow["tools"]],
        }
    }


def _migrate_agent(agent: dict[str, Any]) -> None:
    agent["reference"] = _reference(agent["definition"], agent.get("mark"))


def _migrate_session(session: dict[str, Any]) -> None:
    session["queue"] = [[line, place] for place, line in enumerate(session.pop("waiting", ()))]


_FROM_FORMAT_1: dict[str, Callable[[dict[str, Any]], None]] = {
    "run": _migrate_run,
    "agent": _migrate_agent,
    "session": _migrate_session,
}


def check_key(what: str, value: object) -> str:
    """A scope, an owner or a session's id, each of which is matched exactly."""
    if not isinstance(value, str) or not 0 < len(value) <= MAX_NAME or not value.isprintable():
        rule = f"is named by 1 to {MAX_NAME} printable characters"
        raise OncewardError(f"{what}.invalid", f"Each {what} {rule}: {value!r:.80}.")
    return value
