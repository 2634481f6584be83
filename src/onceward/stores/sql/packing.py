"""How entries are made small: a digest for the stream's key, and zstd for the data."""

from __future__ import annotations

from functools import lru_cache
from hashlib import blake2b

import zstandard

from onceward.errors import OncewardError
from onceward.stores.protocol import Entry
from onceward.stores.sql.connection import Values

_WORTH_COMPRESSING = 256
_FRAME = zstandard.FRAME_HEADER[0]  # "(", which starts no JSON value.


@lru_cache(maxsize=1024)
def stream_key(scope: str, stream: str) -> bytes:
    """Stands for a stream within its scope. Names hold no NUL, so the pair is unambiguous."""
    return blake2b(f"{scope}\0{stream}".encode(), digest_size=16).digest()


class Packer:
    """Holds zstd's contexts, which only one thread may use."""

    def __init__(self) -> None:
        self._compress = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
        self._decompress = zstandard.ZstdDecompressor().decompress

    def pack(self, data: bytes) -> bytes:
        if len(data) < _WORTH_COMPRESSING:
            return data
        packed = self._compress(data)
        return packed if len(packed) < len(data) else data

    def unpack(self, rows: Values) -> list[Entry]:
        decompress = self._decompress
        try:
            return [
                Entry(seq, part, kind, decompress(data) if data and data[0] == _FRAME else data)
                for seq, part, kind, data in rows
            ]
        except zstandard.ZstdError as error:
            raise OncewardError(
                "store.damaged",
                f"A journal entry is damaged ({error}). Restore the store from a backup.",
            ) from error
