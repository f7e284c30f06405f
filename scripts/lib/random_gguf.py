"""Writes a llama.cpp model with random weights: random_gguf.py SHAPE TOKENIZER.gguf OUT.gguf"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np


@dataclass(frozen=True)
class Shape:
    architecture: str
    width: int
    heads: int
    kv_heads: int
    hidden: int
    layers: int
    weights: str


SHAPES = {
    "llama3-8b-layers": Shape("llama", 4096, 32, 8, 14336, layers=2, weights="Q4_0"),
    "gemma2": Shape("gemma2", 256, 4, 2, 512, layers=4, weights="Q8_0"),  # windows and a soft cap
}
VOCABULARY = 49152


def write(shape: Shape, tokenizer: Path, path: Path) -> None:
    writer = gguf.GGUFWriter(path, shape.architecture)
    for name, field in gguf.GGUFReader(tokenizer).fields.items():
        if name.startswith("tokenizer."):
            writer.add_key_value(name, field.contents(), *field.types)
    head_size = shape.width // shape.heads
    writer.add_context_length(1 << 17)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    norms = ["attn_norm", "ffn_norm"]
    if shape.architecture == "gemma2":
        writer.add_sliding_window(100)
        writer.add_attn_logit_softcapping(2.0)
        norms += ["post_attention_norm", "post_ffw_norm"]

    random = np.random.default_rng(1)
    kind = gguf.GGMLQuantizationType[shape.weights]

    def add_matrix(name: str, rows: int, columns: int) -> None:
        values: Any = random.standard_normal((rows, columns), dtype=np.float32) * np.float32(columns**-0.5)
        writer.add_tensor(f"{name}.weight", gguf.quants.quantize(values, kind), raw_dtype=kind)

    def add_norm(name: str) -> None:
        writer.add_tensor(f"{name}.weight", np.ones(shape.width, dtype=np.float32))

    add_matrix("token_embd", VOCABULARY, shape.width)
    add_norm("output_norm")
    for layer in (f"blk.{index}" for index in range(shape.layers)):
        for norm in norms:
            add_norm(f"{layer}.{norm}")
        for name, rows, columns in [
            ("attn_q", shape.width, shape.width),
            ("attn_k", shape.kv_heads * head_size, shape.width),
            ("attn_v", shape.kv_heads * head_size, shape.width),
            ("attn_output", shape.width, shape.width),
            ("ffn_gate", shape.hidden, shape.width),
            ("ffn_up", shape.hidden, shape.width),
            ("ffn_down", shape.width, shape.hidden),
        ]:
            add_matrix(f"{layer}.{name}", rows, columns)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    unfinished = Path(sys.argv[3] + ".unfinished")
    write(SHAPES[sys.argv[1]], Path(sys.argv[2]), unfinished)
    unfinished.replace(sys.argv[3])
