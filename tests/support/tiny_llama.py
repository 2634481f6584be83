"""A random Llama small enough to convert and serve in a moment, and its forward pass in numpy."""

import json

import numpy as np

VOCABULARY, WIDTH, HEADS, KV_HEADS, HEAD = 288, 64, 4, 2, 32
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}


def byte_tokens():
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    return [chr(code) for code in [*printable, *range(256, 512 - len(printable))]]


def random_weights():
    shapes = {
        "model.embed_tokens": (VOCABULARY, WIDTH),
        "model.layers.0.input_layernorm": (WIDTH,),
        "model.layers.0.self_attn.q_proj": (HEADS * HEAD, WIDTH),
        "model.layers.0.self_attn.k_proj": (KV_HEADS * HEAD, WIDTH),
        "model.layers.0.self_attn.v_proj": (KV_HEADS * HEAD, WIDTH),
        "model.layers.0.self_attn.o_proj": (WIDTH, HEADS * HEAD),
        "model.layers.0.post_attention_layernorm": (WIDTH,),
        "model.layers.0.mlp.gate_proj": (80, WIDTH),
        "model.layers.0.mlp.up_proj": (80, WIDTH),
        "model.layers.0.mlp.down_proj": (WIDTH, 80),
        "model.norm": (WIDTH,),
        "lm_head": (VOCABULARY, WIDTH),
    }
    random = np.random.default_rng(1)
    return {
        f"{name}.weight": random.normal(len(shape) == 1, 0.18, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_weights(path, weights):
    header, offset = {}, 0
    for name, values in weights.items():
        span = [offset, offset + values.nbytes]
        kind = {"float32": "F32", "float16": "F16", "int8": "I8"}[values.dtype.name]
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": span}
        offset += values.nbytes
    head = json.dumps(header).encode()
    body = b"".join(values.tobytes() for values in weights.values())
    path.write_bytes(len(head).to_bytes(8, "little") + head + body)


def write_model(folder, *, config=(), tokenizer=(), tokenizer_config=(), weights=None):
    """Write a model's folder. Each dictionary overrides fields of the file of its name."""
    folder.mkdir(parents=True, exist_ok=True)
    vocab = {token: id for id, token in enumerate([*byte_tokens(), "ab"])}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    files = {
        "config.json": {
            "model_type": "llama",
            "vocab_size": VOCABULARY,
            "hidden_size": WIDTH,
            "intermediate_size": 80,
            "num_hidden_layers": 1,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD,
            "max_position_embeddings": 2048,
            **dict(config),
        },
        "tokenizer.json": {
            "model": {"type": "BPE", "vocab": vocab, "merges": ["a b"]},
            "added_tokens": [{"id": 257, "content": "<|end|>", "special": True, **flags}],
            "pre_tokenizer": BYTE_LEVEL,
            **dict(tokenizer),
        },
        "tokenizer_config.json": {
            "eos_token": "<|end|>",
            "chat_template": "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}",
            **dict(tokenizer_config),
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    write_weights(folder / "model.safetensors", weights or random_weights())
    return folder


def next_token_logprobs(tokens, frequencies):
    """The model as Transformers defines it, where a head's two halves rotate together."""
    w = {name.split(".")[-2]: values for name, values in random_weights().items()}

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w[name]

    def rotate(x):
        angles = np.outer(np.arange(len(tokens)), frequencies)[:, None]
        return (x[..., : HEAD // 2] + 1j * x[..., HEAD // 2 :]) * np.exp(1j * angles)

    x = w["embed_tokens"][tokens]
    h = norm(x, "input_layernorm")
    q, k, v = ((h @ w[f"{name}_proj"].T).reshape(len(tokens), -1, HEAD) for name in "qkv")
    k, v = (np.repeat(each, HEADS // KV_HEADS, axis=1) for each in (k, v))
    attention = np.exp((rotate(q)[-1] * rotate(k).conj()).real.sum(-1) / np.sqrt(HEAD))
    x = x[-1] + w["o_proj"] @ np.einsum("th,thd->hd", attention / attention.sum(0), v).ravel()
    h = norm(x, "post_attention_layernorm")
    gate = w["gate_proj"] @ h
    x = x + w["down_proj"] @ (gate / (1 + np.exp(-gate)) * (w["up_proj"] @ h))
    logits = w["lm_head"] @ norm(x, "norm")
    return logits - np.log(np.exp(logits).sum())
