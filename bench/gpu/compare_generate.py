"""Compare `generate` with PagedCache and with the stock cache, on a random Llama: logits, and tokens a second."""

import argparse
import inspect
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from kvcache.transformers import PagedCache
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

# The relative error of logits that a format may add to the model's own. A wrong kernel gives more than 1.
ALLOWED = {"f32": 1e-4, "f16": 0.02, "bf16": 0.05, "int8": 0.1, "fp8": 0.3, "int4": 0.6}
NEW_TOKENS = 32


def random_llama(layers: int, hidden_size: int, dtype: torch.dtype, device: str) -> Any:
    """With heads of 128 in groups of four, as in Llama 3."""
    heads = hidden_size // 128
    config = LlamaConfig(
        vocab_size=4096,
        num_hidden_layers=layers,
        hidden_size=hidden_size,
        intermediate_size=2 * hidden_size,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        max_position_embeddings=1 << 15,
        initializer_range=hidden_size**-0.5,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def generate(model: Any, prompt: torch.Tensor, cache: Any) -> tuple[torch.Tensor, float]:
    """Each step's logits, and tokens a second after the first. Tokens are fixed, so that all caches see the same."""
    times: list[float] = []

    def choose(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if len(times) in (0, NEW_TOKENS - 1) and scores.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter())
        return torch.zeros_like(scores).scatter_(1, prompt[:, len(times), None], 1)

    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    options = {keyword: cache, "max_new_tokens": NEW_TOKENS, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt), logits_processor=[choose], **options)
    return torch.stack(output.logits), len(prompt) * (NEW_TOKENS - 1) / (times[NEW_TOKENS - 1] - times[0])


def compare(model: Any, rows: int, tokens: int, formats: list[str]) -> list[dict[str, Any]]:
    prompt = torch.randint(3, model.config.vocab_size, (rows, tokens), device=model.device)
    generate(model, prompt[:, :64], DynamicCache(config=model.config))
    expected, stock_rate = generate(model, prompt, DynamicCache(config=model.config))
    results = []
    for storage in formats:
        cache = PagedCache(model, storage=storage)
        generate(model, prompt[:, :64].flip(1), cache)
        logits, rate = generate(model, prompt, cache)
        again, _ = generate(model, prompt, cache)
        error = max(float((found - expected).norm() / expected.norm()) for found in (logits, again))
        is_right = error < ALLOWED[storage] and min(cache.cached_tokens) >= tokens - 128
        print(
            f"{rows} x {tokens} tokens, {storage}: error {error:.1e}, {min(cache.cached_tokens)} reused, {rate:.0f} "
            f"tokens/s against the stock cache's {stock_rate:.0f}{'' if is_right else '  WRONG'}",
            flush=True,
        )
        case = {"rows": rows, "tokens": tokens, "storage": storage, "error": error, "is_right": is_right}
        results.append(case | {"tokens_per_second": rate, "stock_tokens_per_second": stock_rate})
        del cache
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--device", default="cuda", help="on the CPU, only a small model runs")
    options = parser.parse_args()
    results = compare(random_llama(2, 512, torch.float32, options.device), 2, 200, list(ALLOWED))
    if options.device != "cpu":
        model = random_llama(8, 4096, torch.float16, options.device)
        for rows, tokens in ((1, 64), (1, 8192), (16, 8192)):
            options.results.write_text(json.dumps(results, indent=1))
            results += compare(model, rows, tokens, ["f16", "int8", "int4"])
    options.results.write_text(json.dumps(results, indent=1))
    return 0 if all(each["is_right"] for each in results) else 1


if __name__ == "__main__":
    sys.exit(main())
