"""The file store's format: its files, their names, and the records in them.

This is format 2. Format 1 has the same records. The directory holds:

    journals/SCOPE/LINE.RUN.jsonl   One run's journal, as `entry` records.
    ledger.jsonl                    Every `commit` since the snapshot, numbered from 1.
    snapshot.jsonl                  A `header`, and then the `row`, `lease` and `journal` records.
    lock, holder                    The writer's OS lock, and the process that last took it.
    damaged.txt                     Damaged lines that were set aside, each after its file's name.

Files have mode 600, and directories 700. A name of up to 64 lower-case letters, digits, `_` and
`-` stands in a path as it is. Any other name, and any that Windows reserves, becomes a readable
prefix and a hash.

Each line is one JSON object. Its `op` is the tag of one of the structs below, which give its other
fields. `data` is embedded JSON. Where that would not read back byte for byte, as with a line break,
`data` is null and `text` holds the JSON as a string. Times are Unix times.

All waiting batches go into one line of the ledger, which is synced. The journals are then extended
without a sync, since the ledger can rebuild them. Compaction syncs the journals, replaces the
snapshot atomically and empties the ledger. It runs at the last close, at an open after a crash, and
when the ledger passes 4 MiB, or more in a large store.

A reader cuts a torn last line, and ignores a byte order mark, CRLF and empty lines. It takes a
missing file for an empty one. An entry that is lost, and that the ledger cannot rebuild, loads as
one of kind `gap`. A lost line of the ledger or the snapshot loses its rows and leases. A newer
`format` or an unknown `op` is refused.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import get_args

import msgspec
from msgspec import Raw, Struct

from onceward.errors import OncewardError, clamp
from onceward.stores.protocol import Append, Entry, Lease, Row
from onceward.stores.state import Draft, LineId, RowId, State

FORMAT = 2
SNAPSHOT = "snapshot.jsonl"
LEDGER = "ledger.jsonl"
JOURNALS = "journals"

PartId = tuple[str, str, str]
"""Scope, stream and part."""

_PLAIN = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9_][a-z0-9_-]{0,63}")


def _file_name(name: str) -> str:
    """A name that no other shares, even where case or Unicode form is ignored."""
    if _PLAIN.fullmatch(name):
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
    return f"{re.sub('[^a-z0-9_]', '_', name.lower()[:32])}+{digest}"


@lru_cache(maxsize=4096)
def journal_path(root: Path, name: PartId) -> Path:
    scope, stream, part = map(_file_name, name)
    return root / JOURNALS / scope / f"{stream}.{part}.jsonl"


class _Record(Struct, tag_field="op", omit_defaults=True):
    pass


class EntryRecord(_Record, tag="entry"):
    seq: int
    kind: str
    scope: str
    stream: str
    part: str
    data: Raw
    text: str | None = None

    def entry(self) -> Entry:
        return Entry(self.seq, self.part, self.kind, _extract(self))


class DropRecord(_Record, tag="drop"):
    scope: str
    stream: str
    part: str | None
    keep: frozenset[int]


class RowRecord(_Record, tag="row"):
    scope: str
    kind: str
    key: str
    rev: int
    parent: str
    state: str
    topic: str
    at: float
    data: Raw
    text: str | None = None

    def row(self) -> Row:
        listing = (self.parent, self.state, self.topic, self.at)
        return Row(self.kind, self.key, _extract(self), self.rev, *listing)


class RemoveRecord(_Record, tag="remove"):
    scope: str
    kind: str
    key: str


class LeaseRecord(_Record, tag="lease"):
    """The fields of `Lease`, in its order."""

    scope: str
    line: str
    topic: str
    epoch: int
    holder: str
    run: str
    due_at: float | None
    signals: int

    def lease(self) -> Lease:
        return Lease(*msgspec.structs.astuple(self))


class ForgetRecord(_Record, tag="forget"):
    scope: str
    line: str


Change = EntryRecord | DropRecord | RowRecord | RemoveRecord | LeaseRecord | ForgetRecord


class Commit(_Record, tag="commit"):
    """A group of batches. It is one line of the ledger, so it is there whole or not at all."""

    n: int
    changes: list[Change]


class Header(_Record, tag="header"):
    format: int
    n: int
    """The last commit that the snapshot includes."""
    records: int


class JournalRecord(_Record, tag="journal"):
    """The positions that a journal file must hold, as inclusive ranges."""

    scope: str
    stream: str
    part: str
    positions: list[tuple[int, int]]


Record = Change | Commit | Header | JournalRecord


class _Outline(Struct):
    """As much of a record as every format shares."""

    op: str
    format: int = FORMAT
    changes: list[_Outline] = []


_OPS = {record.__struct_config__.tag for record in get_args(Record)}
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Record).decode
_skim = msgspec.json.Decoder(Raw).decode
_NULL = Raw(b"null")
_MARGIN = 64
_UNREADABLE = (ValueError, RecursionError, msgspec.DecodeError)


def _embed(data: bytes) -> tuple[Raw, str | None]:
    """Data as JSON where that reads back byte for byte, and otherwise as text."""
    text = data.decode()
    try:
        if b"\n" not in data and b"\r" not in data and len(_skim(data)) == len(data):
            # Data nested almost to the parser's limit would be past it inside a record.
            _skim(b"[" * _MARGIN + data + b"]" * _MARGIN)
            return Raw(data), None
    except _UNREADABLE:
        pass
    return _NULL, text


def _extract(record: EntryRecord | RowRecord) -> bytes:
    return bytes(record.data) if record.text is None else record.text.encode()


def _entry(scope: str, stream: str, entry: Entry) -> EntryRecord:
    return EntryRecord(entry.seq, entry.kind, scope, stream, entry.part, *_embed(entry.data))


def _row(name: RowId, row: Row | None) -> Change:
    if row is None:
        return RemoveRecord(*name)
    return RowRecord(*name, row.rev, row.parent, row.state, row.topic, row.at, *_embed(row.data))


def _lease(name: LineId, lease: Lease | None) -> Change:
    return LeaseRecord(*msgspec.structs.astuple(lease)) if lease else ForgetRecord(*name)


def _changes(draft: Draft) -> Iterator[Change]:
    for scope, write in draft.edits:
        if isinstance(write, Append):
            yield from (_entry(scope, write.stream, entry) for entry in write.entries)
        else:
            yield DropRecord(scope, write.stream, write.part, write.keep)
    yield from (_row(name, row) for name, row in draft.rows.items())
    yield from (_lease(name, lease) for name, lease in draft.leases.items())


def encode_changes(draft: Draft) -> list[bytes]:
    """A draft's changes. Each is read back first: one bad change would cost its whole line."""
    try:
        changes = [_encode(change) for change in _changes(draft)]
        for change in changes:
            _decode(change)
    except (TypeError, *_UNREADABLE) as error:
        raise OncewardError(
            "store.batch_invalid",
            f"The batch cannot be written as JSON ({error}). Use valid Unicode and finite numbers.",
        ) from error
    return changes


def encode_commit(n: int, changes: list[bytes]) -> bytes:
    return b'{"op":"commit","n":%d,"changes":[%b]}\n' % (n, b",".join(changes))


def encode_entries(name: PartId, entries: list[Entry]) -> bytes:
    return b"".join(_encode(_entry(name[0], name[1], entry)) + b"\n" for entry in entries)


def by_part(scope: str, stream: str, entries: list[Entry]) -> dict[PartId, list[Entry]]:
    parts: dict[PartId, list[Entry]] = {}
    for part, run in groupby(entries, lambda entry: entry.part):
        parts.setdefault((scope, stream, part), []).extend(run)
    return parts


def _ranges(entries: list[Entry]) -> list[tuple[int, int]]:
    runs = (list(run) for _, run in groupby(enumerate(entries), lambda x: x[1].seq - x[0]))
    return [(run[0][1].seq, run[-1][1].seq) for run in runs]


def encode_snapshot(state: State, n: int) -> bytes:
    records: list[Record] = [_row(name, row) for name, row in state.rows.items()]
    records += (_lease(name, lease) for name, lease in state.leases.items())
    for stream, entries in state.streams.items():
        records += (JournalRecord(*p, _ranges(x)) for p, x in by_part(*stream, entries).items())
    return b"".join(_encode(x) + b"\n" for x in (Header(FORMAT, n, len(records)), *records))


def decode(line: bytes, path: Path) -> Record | None:
    """A line's record, or `None` if it is damaged. What a newer release wrote is refused."""
    try:
        record: Record = _decode(line.decode("utf-8-sig").encode())
    except _UNREADABLE:
        _refuse_newer(line, path)
        return None
    if isinstance(record, Header):
        _refuse_newer(line, path)
    return record


def _refuse_newer(line: bytes, path: Path) -> None:
    try:
        outline = msgspec.json.decode(line.decode("utf-8-sig"), type=_Outline)
    except _UNREADABLE:
        return
    unknown = [x.op for x in (outline, *outline.changes) if x.op not in _OPS]
    if outline.format > FORMAT:
        found = f"is in format {outline.format}, and this release reads up to {FORMAT}"
    elif unknown:
        found = f"holds a record of the unknown kind '{clamp(unknown[0])}'"
    else:
        return
    raise OncewardError("store.format_newer", f"{path} {found}. Upgrade Onceward to open it.")
