import math

import httpx2
import numpy as np
import pytest

from onceward.errors import OncewardError
from onceward.models.local import LocalModel
from onceward.models.local.convert import Description, convert
from tests.support.tiny_llama import (
    BYTE_LEVEL,
    HEAD,
    next_token_logprobs,
    random_weights,
    write_model,
)


def convert_folder(folder):
    target = folder / "model.gguf"
    convert(Description.read(folder, "tiny"), sorted(folder.glob("*.safetensors")), target)
    return target


def frequencies(theta):
    return theta ** -(np.arange(0, HEAD, 2) / HEAD)


def stretched(frequency):
    blend = min(1, max(0, (64 * frequency / (2 * math.pi) - 1) / 3))
    return (1 - blend) * frequency / 8 + blend * frequency


LLAMA3 = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, frequencies(10_000)),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 50}}, frequencies(50)),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, frequencies(10_000) / 4),
        ({"rope_theta": 500, "rope_scaling": LLAMA3}, [*map(stretched, frequencies(500))]),
    ],
    ids=["plain", "theta", "linear", "llama3"],
)
async def test_llama_cpp_computes_what_the_original_weights_do(tmp_path, config, expected):
    tokens = list(range(5, 250, 2))
    model = LocalModel(str(convert_folder(write_model(tmp_path, config=config))))
    try:
        endpoint = await model.start()
        reply = httpx2.post(
            f"{endpoint.url}/completion",
            headers={"Authorization": f"Bearer {endpoint.api_key}"},
            json={"prompt": tokens, "n_predict": 1, "n_probs": 100, "grammar": 'root ::= "a"'},
            timeout=60,
        ).json()
    finally:
        await model.aclose()
    served = reply["completion_probabilities"][0]["top_logprobs"]

    def distance(rotary):
        reference = next_token_logprobs(tokens, rotary)
        return np.mean([abs(token["logprob"] - reference[token["id"]]) for token in served])

    assert distance(expected) < 0.1
    assert distance(np.array(expected) / 2) > 0.3


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"config": {"model_type": "qwen2"}}, "model_type is 'qwen2'"),
        ({"config": {"hidden_act": "gelu"}}, "hidden_act"),
        ({"config": {"attention_bias": True}}, "attention_bias"),
        ({"config": {"rope_interleaved": True}}, "rope_interleaved"),
        ({"config": {"quantization_config": {"bits": 4}}}, "quantization_config"),
        ({"config": {"rope_scaling": {"type": "yarn"}}}, "'yarn'"),
        ({"config": {"hidden_size": "wide"}}, "config.json.*hidden_size"),
        ({"config": {"num_attention_heads": 0}}, "num_attention_heads"),
        ({"config": {"vocab_size": 100}}, "vocab_size"),
        ({"tokenizer": {"model": {"vocab": {}, "byte_fallback": True}}}, "SentencePiece"),
        ({"tokenizer": {"model": {"vocab": [], "type": "Unigram"}}}, "Unigram"),
        ({"tokenizer": {"normalizer": {"type": "NFKC"}}}, "NFKC"),
        ({"tokenizer": {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}}, "pre-token"),
        ({"tokenizer_config": {"chat_template": None}}, "chat template"),
        ({"weights": {"vision.weight": np.zeros(4, np.float32)}}, "vision.weight"),
        ({"weights": {"lm_head.weight": np.zeros(4, np.int8)}}, "'I8'"),
        ({"weights": dict(list(random_weights().items())[:-1])}, "lm_head.weight"),
    ],
)
def test_what_would_not_convert_exactly_is_refused_by_name(tmp_path, change, named):
    with pytest.raises(OncewardError, match=named) as refusal:
        convert_folder(write_model(tmp_path, **change))
    assert refusal.value.code == "model.unsupported"


@pytest.mark.parametrize(("keep", "named"), [(-10, "cut short"), (20, "not a safetensors file")])
def test_a_half_downloaded_weights_file_is_named(tmp_path, keep, named):
    weights = write_model(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:keep])
    with pytest.raises(OncewardError, match=f"model.safetensors is {named}"):
        convert_folder(tmp_path)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_byte_order_mark_is_named(tmp_path, file):
    path = write_model(tmp_path) / file
    path.write_text(path.read_text(), "utf-8-sig")
    with pytest.raises(OncewardError, match="BOM"):
        convert_folder(tmp_path)
