"""From a model's name to a GGUF file on disk: download and convert, each only once."""

from __future__ import annotations

import fnmatch
import hashlib
import os
import sys
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants

from onceward.errors import OncewardError
from onceward.models.local.source import Hub, choose_gguf, locate

# Raise it when the converter's output changes, so that older files are not used.
_FORMAT = 1
_DESCRIPTION = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.*"]
_WEIGHTS = ["model*.safetensors"]


def fetch(name: str) -> Path:
    source = locate(name)
    if isinstance(source, Hub):
        return _from_hub(source)
    if not source.is_dir():
        return source
    files = choose_gguf(name, os.listdir(source))
    return source / files[0] if files else _converted(source, source.name)


def _matching(names: list[str], patterns: list[str]) -> list[str]:
    return sorted(name for pattern in patterns for name in fnmatch.filter(names, pattern))


def _cached(identity: object, title: str, suffix: str) -> Path:
    folder = Path(constants.HF_ASSETS_CACHE, "onceward")
    folder.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256(ascii((_FORMAT, identity)).encode()).hexdigest()
    return folder / f"{title.replace('/', '--')}-{digest[:16]}{suffix}"


def _from_hub(source: Hub) -> Path:
    """A name stays with the file that it first led to, so later starts need no network."""
    pointer = _cached(tuple(source), source.repo, ".path")
    with FileLock(pointer.with_suffix(".lock")):
        if pointer.exists() and (known := Path(os.fsdecode(pointer.read_bytes()))).is_file():
            return known
        path = _download(source).absolute()
        pointer.write_bytes(os.fsencode(path))
        return path


def _download(source: Hub) -> Path:
    from huggingface_hub import hf_hub_download, model_info

    from onceward.models.local.convert import Description

    repo = source.repo
    try:
        info = model_info(repo, timeout=30)
        names = [file.rfilename for file in info.siblings or ()]
        files = choose_gguf(repo, names, source.choice)
        print(f"Downloading {repo}, once.", file=sys.stderr)

        def download(files: list[str]) -> list[Path]:
            return [Path(hf_hub_download(repo, file, revision=info.sha)) for file in files]

        if files:
            return download(files)[0]
        folder = download(_matching(names, _DESCRIPTION))[0].parent
        # What cannot be converted is refused before its weights are downloaded.
        Description.read(folder, repo)
        download(_matching(names, _WEIGHTS))
    except OncewardError:
        raise
    except Exception as error:
        # The hub client lets through the errors of its HTTP library and of the disk.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise OncewardError(
            "model.download_failed",
            f"Could not download {repo} from the model hub ({reason}). Check the name and the "
            "network; a gated repository needs HF_TOKEN.",
        ) from error
    return _converted(folder, repo)


def _converted(folder: Path, title: str) -> Path:
    from onceward.models.local.convert import Description, convert

    names = os.listdir(folder)
    weights = [folder / name for name in _matching(names, _WEIGHTS)]
    stamps = [
        (str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns)
        for file in [*(folder / name for name in _matching(names, _DESCRIPTION)), *weights]
    ]
    target = _cached(stamps, title, ".gguf")
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            description = Description.read(folder, title)
            print(f"Converting {title} to GGUF, once.", file=sys.stderr)
            # The name is fixed, so the next attempt overwrites what a killed one left.
            partial = target.with_suffix(".partial")
            try:
                convert(description, weights, partial)
                with partial.open("rb+") as file:
                    os.fsync(file.fileno())
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
    return target
