"""The least of an engine, in NumPy, and attention in float64 to compare with."""

from typing import Any

import kvcache
import numpy as np

SHAPE = kvcache.ModelShape(layers=1, query_heads=4, kv_heads=2, head_size=32)


def tensors(tokens: list[int], heads: int, salt: int, width: int = 32) -> Any:
    """[token][head][channel], the same for the same token."""
    rows = [np.random.default_rng([token, salt]).standard_normal((heads, width), np.float32) for token in tokens]
    return np.stack(rows)


def step(cache: kvcache.Cache, tokens: list[int], **options: Any) -> Any:
    """Runs the tokens that are reserved, and returns the output of attention."""
    cpu, batch, layer = kvcache.CpuContext(2), cache.prepare(), cache.view().layer(0)
    output = np.full((len(tokens), 4, 32), np.nan, np.float32)
    kvcache.write(cpu, layer, batch, tensors(tokens, 2, 1), tensors(tokens, 2, 2))
    kvcache.attend(cpu, layer, batch, tensors(tokens, 4, 0), output, **options)
    return output


def serve(cache: kvcache.Cache, prompt: list[int], **options: Any) -> tuple[kvcache.Admission, Any]:
    request = cache.admit(prompt, **options)
    assert request is not None
    output = step(cache, prompt[request.cached_tokens :])
    cache.commit(request.id, prompt[request.cached_tokens :])
    return request, output


def reference(tokens: list[int], bias: Any = 0.0, scale: float = 32**-0.5, is_causal: bool = True) -> Any:
    """`bias` is [head][query][key]."""
    queries, keys, values = (tensors(tokens, heads, salt).astype(float) for salt, heads in enumerate((4, 2, 2)))
    weights = np.exp(np.einsum("qhc,khc->hqk", queries, keys.repeat(2, 1)) * scale + bias)
    weights = np.tril(weights) if is_causal else weights
    return np.einsum("hqk,khc->qhc", weights / weights.sum(-1, keepdims=True), values.repeat(2, 1))


def error(found: Any, expected: Any) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
