"""What the name of a local model points at. Nothing here reads weights or uses the network."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from onceward.errors import OncewardError

_HUB_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[\w.-]+)|/(?P<file>.+\.gguf))?", re.I | re.A
)
_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)", re.I)
_PREFERRED = ("Q4_K_M", "Q8_0")


class Hub(NamedTuple):
    repo: str
    choice: str
    """A quantisation, a file's name, or nothing."""


def locate(name: str) -> Path | Hub:
    """A file or folder that holds a model, or else a repository that may."""
    path = Path(os.path.expanduser(name))
    if name and os.path.exists(path):
        _check_path(path)
        return path.absolute()
    match = _HUB_NAME.fullmatch(name)
    mistyped_path = is_gguf(name) and (name.count("/") == 1 or os.path.isdir(path.parent))
    if not match or mistyped_path:
        raise OncewardError(
            "model.not_found",
            f"There is no file or folder {name!r}. After 'local:', give a GGUF file, a model's "
            "folder, or a hub repository as OWNER/NAME, OWNER/NAME:QUANT or OWNER/NAME/FILE.gguf.",
        )
    return Hub(match["repo"], match["quant"] or match["file"] or "")


def _check_path(path: Path) -> None:
    try:
        if path.is_dir():
            choose_gguf(str(path), os.listdir(path))
            return
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise OncewardError("model.not_found", f"Cannot read the model: {error}.") from error
    if magic != b"GGUF":
        raise OncewardError(
            "model.unsupported",
            f"{path} is not a GGUF file: it starts with {magic!r}. If it was downloaded, fetch it "
            "again; for safetensors weights, name their folder.",
        )


def is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf")


def choose_gguf(where: str, files: Iterable[str], choice: str = "") -> list[str]:
    """The files of one GGUF model, first shard first; empty if safetensors need converting."""
    names = sorted(files)
    models: dict[str, list[str]] = {}
    for file in names:
        if is_gguf(file) and "mmproj" not in file.lower():
            models.setdefault(_SHARD.sub("", file), []).append(file)
    if not models:
        if choice:
            raise OncewardError(
                "model.not_found", f"{where} has no GGUF files, so leave out {choice!r}."
            )
        if "config.json" in names and any(file.endswith(".safetensors") for file in names):
            return []
        raise OncewardError(
            "model.not_found",
            f"{where} holds neither a GGUF file nor config.json with safetensors weights. "
            "Name a repository or folder that does.",
        )
    if not choice and len(models) == 1:
        return next(iter(models.values()))
    for wanted in [choice] if choice else _PREFERRED:
        # Anchored on both sides, so that F16 is not BF16 and Q4_K is not Q4_K_M.
        quant = re.compile(rf"(^|[-._/]){re.escape(wanted)}\.gguf$", re.I)
        found = [shards for model, shards in models.items() if wanted in (model, *shards)] or [
            shards for model, shards in models.items() if quant.search(model)
        ]
        if len(found) == 1:
            return found[0]
    problem = f"no single GGUF file for {choice!r}" if choice else "several GGUF files"
    raise OncewardError(
        "model.not_found",
        f"{where} has {problem}. Add '/' and one of these to its name: "
        f"{', '.join(repr(shards[0]) for shards in models.values())}.",
    )
