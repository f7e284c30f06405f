"""Add the times of PyTorch's unpaged attention to the f16 cases in the results of bench_gpu."""

import json
import statistics
import sys
from pathlib import Path

try:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention
except ModuleNotFoundError:
    print("it is not installed")
    sys.exit(77)

QUERY_HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
ROTATION_BYTES = 2 << 30
ROUNDS, REPEATS = 7, 5
BACKENDS = {"pytorch": ("FlashAttention 2", SDPBackend.FLASH_ATTENTION), "cudnn": ("cuDNN", SDPBackend.CUDNN_ATTENTION)}


def microseconds(backend: SDPBackend, sequences: int, context: int, is_prefill: bool) -> float:
    def noise(heads: int, tokens: int) -> torch.Tensor:
        return torch.randn(sequences, heads, tokens, HEAD_SIZE, dtype=torch.float16, device="cuda")

    layers = min(ROTATION_BYTES // (4 * sequences * KV_HEADS * context * HEAD_SIZE) + 1, 128)
    cache = [(noise(KV_HEADS, context), noise(KV_HEADS, context)) for _ in range(layers)]
    # In decoding, a query group is one matrix, so that its keys are read once.
    queries = noise(QUERY_HEADS, context) if is_prefill else noise(KV_HEADS, QUERY_HEADS // KV_HEADS)

    def step() -> None:
        with sdpa_kernel(backend):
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
    if not torch.cuda.is_available():
        print("it was not built for this GPU")
        sys.exit(77)
    cases = json.loads(results.read_text(encoding="utf-8"))
    for key, (name, backend) in BACKENDS.items():
        for case in cases:
            is_prefill = case["kind"] == "prefill" and case["tokens"] == case["context"]
            if case["format"] != "f16" or not (is_prefill or case["kind"] == "decode"):
                continue
            time = microseconds(backend, case["sequences"], case["context"], is_prefill)
            case[f"{key}_microseconds"] = round(time, 2)
            results.write_text(json.dumps(cases, indent=2) + "\n", encoding="utf-8")
            shape = f"{case['sequences']:3} x {case['context']:<6}"
            print(
                f"{case['kind']:10}f16  {shape}{time / case['microseconds']:6.2f}x PyTorch's {name}, of {time:.1f} us"
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
