"""Small random models, in the variants of the Llama family that the default model does not cover."""

import json
import random
import struct
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

Json = dict[str, Any]

CORPUS = "the cache keeps the keys and the values of each token, then the next token reads them in place "
HIDDEN, INNER, HEADS, KV_HEADS, HEAD_SIZE, LAYERS, VOCABULARY = 32, 48, 4, 2, 16, 2, 384
LLAMA3_WORDS = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

QUALITY_TEXT = "".join(f"Line {line}: the keys and the values, naïve or not.\n" for line in range(12))
VARIANTS: dict[str, Json] = {
    "llama3": {"model_type": "llama", "rope_scaling": LLAMA3_ROPE},
    "llama2": {"model_type": "llama", "attention_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "mistral": {"model_type": "mistral", "sliding_window": 12},
}


def byte_alphabet() -> list[str]:
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    return [chr(point) for point in [*printable, *range(256, 512 - len(printable))]]


def learn_merges(text: str) -> list[tuple[str, str]]:
    parts, merges = list(text), []
    for _ in range(40):
        left, right = Counter(pairwise(parts)).most_common(1)[0][0]
        merges.append((left, right))
        joined: list[str] = []
        for part in parts:
            if joined and (joined[-1], part) == (left, right):
                joined[-1] += right
            else:
                joined.append(part)
        parts = joined
    return merges


def tokenizer(variant: str) -> Json:
    byte_level = variant == "llama3"
    text = CORPUS.replace(" ", "Ġ" if byte_level else "▁")
    merges = learn_merges(text)
    letters = byte_alphabet() if byte_level else [*(f"<0x{byte:02X}>" for byte in range(256)), *sorted(set(text))]
    tokens = dict.fromkeys(["<s>", "</s>", *letters, *("".join(pair) for pair in merges)])
    byte_step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": LLAMA3_WORDS}, "behavior": "Isolated", "invert": False}
    marks = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    steps: dict[str, Json] = {
        "llama3": {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_step]}},
        "llama2": {"normalizer": {"type": "Sequence", "normalizers": marks}},
        "mistral": {"pre_tokenizer": metaspace},
    }
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    template = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return steps[variant] | {
        "added_tokens": [{"id": i, "content": name, "special": True} | flags for i, name in enumerate(["<s>", "</s>"])],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": template,
            "pair": template,
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "BPE",
            "vocab": {token: i for i, token in enumerate(tokens)},
            "merges": merges if byte_level else [" ".join(pair) for pair in merges],
            "byte_fallback": not byte_level,
            "ignore_merges": byte_level,
        },
    }


def shapes(with_bias: bool) -> dict[str, list[int]]:
    tensors = {"model.embed_tokens.weight": [VOCABULARY, HIDDEN], "lm_head.weight": [VOCABULARY, HIDDEN]}
    tensors["model.norm.weight"] = [HIDDEN]
    for layer in range(LAYERS):
        parts = {
            "input_layernorm": [HIDDEN],
            "post_attention_layernorm": [HIDDEN],
            "self_attn.q_proj": [HEADS * HEAD_SIZE, HIDDEN],
            "self_attn.k_proj": [KV_HEADS * HEAD_SIZE, HIDDEN],
            "self_attn.v_proj": [KV_HEADS * HEAD_SIZE, HIDDEN],
            "self_attn.o_proj": [HIDDEN, HEADS * HEAD_SIZE],
            "mlp.gate_proj": [INNER, HIDDEN],
            "mlp.up_proj": [INNER, HIDDEN],
            "mlp.down_proj": [HIDDEN, INNER],
        }
        for name, shape in parts.items():
            tensors[f"model.layers.{layer}.{name}.weight"] = shape
            if with_bias and name.startswith("self_attn"):
                tensors[f"model.layers.{layer}.{name}.bias"] = shape[:1]
    return tensors


def write_safetensors(path: Path, tensors: dict[str, list[int]], dtype: str) -> None:
    header: Json = {"__metadata__": {"format": "pt"}}
    data = b""
    for name, shape in tensors.items():
        numbers = random.Random(name)
        centre = 1.0 if "norm" in name else 0.0
        values = [centre + (numbers.random() - 0.5) * 0.8 for _ in range(shape[0] * (shape + [1])[1])]
        packed = struct.pack(f"<{len(values)}{'f' if dtype == 'F32' else 'e'}", *values)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(packed)]}
        data += packed
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_model(folder: Path, variant: str) -> Path:
    """The Mistral variant is sharded, and in F16."""
    folder.mkdir(parents=True, exist_ok=True)
    config = VARIANTS[variant] | {
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_SIZE,
        "num_hidden_layers": LAYERS,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 512,
        "eos_token_id": 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer(variant)))
    tensors = shapes(bool(config.get("attention_bias")))
    if variant != "mistral":
        write_safetensors(folder / "model.safetensors", tensors, "F32")
        return folder
    shards = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        write_safetensors(folder / shard, {name: tensors[name] for name in tensors if shards[name] == shard}, "F16")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return folder
