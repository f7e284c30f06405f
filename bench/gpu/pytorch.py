"""Add the time of PyTorch's unpaged flash attention to each f16 case in the results of bench_gpu."""

import json
import math
import statistics
import sys
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

QUERY_HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
ROTATION_BYTES = 2 << 30
ROUNDS, REPEATS = 9, 10


def microseconds(sequences: int, context: int, is_prefill: bool) -> float:
    def noise(heads: int, tokens: int) -> torch.Tensor:
        return torch.randn(sequences, heads, tokens, HEAD_SIZE, dtype=torch.float16, device="cuda")

    layers = math.ceil(ROTATION_BYTES / (4 * sequences * KV_HEADS * context * HEAD_SIZE))
    cache = [(noise(KV_HEADS, context), noise(KV_HEADS, context)) for _ in range(layers)]
    # In decoding, a query group is one matrix, so that its keys are read once.
    queries = noise(QUERY_HEADS, context) if is_prefill else noise(KV_HEADS, QUERY_HEADS // KV_HEADS)

    def step() -> None:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            for keys, values in cache:
                scaled_dot_product_attention(queries, keys, values, is_causal=is_prefill, enable_gqa=is_prefill)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    times: list[float] = []
    for _ in range(ROUNDS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(REPEATS):
            graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / REPEATS / layers)
    return statistics.median(times)


def main(results: Path) -> None:
    cases = json.loads(results.read_text(encoding="utf-8"))
    for case in cases:
        if case["format"] == "f16":
            time = microseconds(case["sequences"], case["context"], case["kind"] == "prefill")
            case["pytorch_microseconds"] = round(time, 2)
            name = f"{case['kind']:8}f16  {case['sequences']:3} x {case['context']:<6}"
            print(f"{name}{time / case['microseconds']:10.2f}x PyTorch's speed")
    results.write_text(json.dumps(cases, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
