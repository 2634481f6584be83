"""Llama-architecture safetensors to GGUF. What is not known to convert exactly is refused."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import gguf
import msgspec
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from onceward.errors import OncewardError
from onceward.models.local.vocabulary import Vocabulary

_Type = gguf.GGMLQuantizationType
_FLOATS = {"F32": _Type.F32, "F16": _Type.F16, "BF16": _Type.BF16}
_Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]


class _Rope(msgspec.Struct):
    rope_type: str = ""
    type: str = "default"
    rope_theta: float | None = None
    partial_rotary_factor: float = 1.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    @property
    def kind(self) -> str:
        return self.rope_type or self.type


class _Config(msgspec.Struct):
    """The fields of config.json, with the defaults that Transformers gives them."""

    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    max_position_embeddings: _Size = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    tie_word_embeddings: bool = False

    @property
    def rope(self) -> _Rope:
        return self.rope_scaling or self.rope_parameters or _Rope()

    @property
    def theta(self) -> float:
        return self.rope.rope_theta or self.rope_theta

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


# Settings that change the arithmetic, each with the only value that is converted.
_FIXED = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
}


def _refusal(title: str, reason: object) -> OncewardError:
    return OncewardError(
        "model.unsupported", f"Cannot convert {title}: {reason}. Use a GGUF build of this model."
    )


@dataclass(frozen=True)
class Description:
    """Everything about a model but its weights."""

    title: str
    config: _Config
    vocabulary: Vocabulary

    @classmethod
    def read(cls, folder: Path, title: str) -> Description:
        try:
            config = _read_config(folder / "config.json")
            return cls(title, config, Vocabulary(folder, config.vocab_size))
        except (OSError, ValueError) as error:
            raise _refusal(title, error) from error


def _read_config(path: Path) -> _Config:
    try:
        fields = msgspec.convert(json.loads(path.read_text("utf-8")), dict[str, Any])
        for field, supported in _FIXED.items():
            if fields.get(field) not in (None, supported):
                raise ValueError(f"{field} is {fields[field]!r}, which is not supported")
        config = msgspec.convert(fields, _Config)
        if config.rope.kind not in ("default", "linear", "llama3"):
            raise ValueError(f"rope scaling is {config.rope.kind!r}, which is not supported")
        if config.rope.partial_rotary_factor != 1:
            raise ValueError("partial_rotary_factor is set, which is not supported")
    except ValueError as error:
        raise ValueError(f"in {path.name}, {error}") from error
    return config


def convert(description: Description, weights: list[Path], target: Path) -> None:
    """Write `target`, with matrices quantised to 8 bits, holding one tensor in memory at a time."""
    config = description.config
    writer = gguf.GGUFWriter(target, "llama")
    try:
        tensors = _tensors(config, weights)
        _add_settings(writer, config)
        description.vocabulary.add_to(writer)
        if config.rope.kind == "llama3":
            factors = _llama3_factors(config)
            writer.add_tensor_info(
                "rope_freqs.weight", factors.shape, factors.dtype, factors.nbytes
            )
        for name, tensor in tensors.items():
            kind = _stored_as(tensor)
            size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        if config.rope.kind == "llama3":
            writer.write_tensor_data(factors)
        for name, tensor in tensors.items():
            raw = np.asarray(tensor.mmap_bytes())
            values = gguf.dequantize(raw.reshape(tensor.shape[0], -1), _FLOATS[tensor.dtype])
            if name.endswith(("attn_q.weight", "attn_k.weight")):
                values = _interleave(values, config.head_size)
            writer.write_tensor_data(
                gguf.quantize(values.reshape(tensor.shape), _stored_as(tensor))
            )
    except ValueError as error:
        raise _refusal(description.title, error) from error
    finally:
        writer.close()


def _tensors(config: _Config, weights: list[Path]) -> dict[str, LocalTensor]:
    """The model's tensors, under their GGUF names."""
    if not weights:
        raise ValueError("it has no model*.safetensors file")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    tensors = {}
    for file in weights:
        try:
            found = SafetensorsLocal(file).tensors
        except ValueError as error:
            raise ValueError(f"{file.name} is not a safetensors file ({error})") from error
        for name, tensor in found.items():
            if name.endswith("rotary_emb.inv_freq"):
                continue
            if tensor.data_range.offset + tensor.data_range.size > file.stat().st_size:
                raise ValueError(f"{file.name} is cut short")
            if tensor.dtype not in _FLOATS:
                raise ValueError(f"the tensor {name!r} has the type {tensor.dtype!r}")
            if not (renamed := names.get_name(name, try_suffixes=(".weight",))):
                raise ValueError(f"the tensor {name!r} is not part of a Llama model")
            tensors[renamed] = tensor
    # Without this check llama.cpp would quietly use the embeddings in its place.
    if "output.weight" not in tensors and not config.tie_word_embeddings:
        raise ValueError("the tensor 'lm_head.weight' is missing")
    return tensors


def _stored_as(tensor: LocalTensor) -> gguf.GGMLQuantizationType:
    block, _ = gguf.GGML_QUANT_SIZES[_Type.Q8_0]
    return _Type.Q8_0 if len(tensor.shape) == 2 and tensor.shape[1] % block == 0 else _Type.F32


def _interleave(rows: NDArray[Any], head_size: int) -> NDArray[Any]:
    """Transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    return rows.reshape(-1, 2, head_size // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def _llama3_factors(config: _Config) -> NDArray[np.float32]:
    """What each rotary frequency is divided by: slow ones by `factor`, fast ones by 1."""
    rope = config.rope
    frequencies = config.theta ** -(np.arange(0, config.head_size, 2) / config.head_size)
    turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
    scale = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1 / rope.factor, 1])
    return np.asarray(1 / scale, np.float32)


def _add_settings(writer: gguf.GGUFWriter, config: _Config) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads or config.num_attention_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.theta)
    if config.rope.kind == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope.factor)
