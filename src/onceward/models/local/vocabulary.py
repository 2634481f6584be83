"""A byte-level BPE tokenizer and its chat template, as GGUF metadata."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import gguf
import msgspec

_LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_DIGITS = {"type": "Digits", "individual_digits": True}
_SPLIT = {
    "type": "Split",
    "pattern": {"Regex": _LLAMA3_PATTERN},
    "behavior": "Isolated",
    "invert": False,
}

# llama.cpp knows each way of splitting text by a name: its steps, and whether it ignores merges.
_SPLITTERS: dict[str, tuple[list[Any], bool]] = {
    "gpt-2": ([_BYTES], False),
    "smollm": ([_DIGITS, _BYTES], False),
    "llama-bpe": ([_SPLIT, _BYTES | {"use_regex": False}], True),
}


class _Added(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class _Algorithm(msgspec.Struct):
    vocab: Any
    type: str = "BPE"
    byte_fallback: bool = False
    ignore_merges: bool = False


class _Tokenizer(msgspec.Struct):
    model: _Algorithm
    added_tokens: list[_Added] = []
    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None


class Vocabulary:
    """Raises `ValueError`, with the reason, for a tokenizer that llama.cpp would not match."""

    def __init__(self, folder: Path, size: int) -> None:
        try:
            text = (folder / "tokenizer.json").read_text("utf-8")
            tokenizer = msgspec.convert(json.loads(text), _Tokenizer)
            self._splitter = _splitter(tokenizer)
            self._special = gguf.SpecialVocab(folder, load_merges=True, n_vocab=size)
        except ValueError as error:
            raise ValueError(f"in its tokenizer files, {error}") from error
        if not self._special.chat_template:
            raise ValueError("it has no chat template, so it is not an instruction-tuned model")
        self._special.add_special_token.setdefault("bos", False)

        kinds = gguf.TokenType
        tokens = {id: (token, kinds.NORMAL) for token, id in tokenizer.model.vocab.items()}
        for added in tokenizer.added_tokens:
            tokens[added.id] = added.content, kinds.CONTROL if added.special else kinds.USER_DEFINED
        if max(tokens, default=size) >= size:
            raise ValueError(f"its tokenizer does not fit vocab_size, which is {size}")
        self._tokens = [tokens.get(id, (f"[PAD{id}]", kinds.UNUSED)) for id in range(size)]

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self._splitter)
        writer.add_token_list([token for token, _ in self._tokens])
        writer.add_token_types([kind for _, kind in self._tokens])
        self._special.add_to_gguf(writer, quiet=True)


def _splitter(tokenizer: _Tokenizer) -> str:
    algorithm = tokenizer.model
    if algorithm.type != "BPE" or algorithm.byte_fallback:
        kind = "SentencePiece" if algorithm.byte_fallback else algorithm.type
        raise ValueError(f"the tokenizer is {kind}, and only byte-level BPE is supported")
    if tokenizer.normalizer:
        raise ValueError(f"the normalizer {tokenizer.normalizer.get('type')!r} is not supported")
    outer = tokenizer.pre_tokenizer or {}
    steps = [
        {field: value for field, value in step.items() if field != "trim_offsets"}
        for step in outer.get("pretokenizers", [outer])
    ]
    for name, known in _SPLITTERS.items():
        if known == (steps, algorithm.ignore_merges):
            return name
    raise ValueError(
        f"the pre-tokenizer {[step.get('type') for step in steps]} "
        "is not that of GPT-2, SmolLM or Llama 3"
    )
