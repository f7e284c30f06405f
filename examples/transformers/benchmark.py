"""Speed and memory of `generate` at long context: the stock cache beside the paged one, in one process."""

import argparse
import statistics
import time
from typing import Any

import torch
from paged_cache import PagedCache
from transformers import AutoModelForCausalLM, DynamicCache


def timed_generate(model: Any, prompt: torch.Tensor, cache: Any, new_tokens: int) -> tuple[float, float]:
    """Seconds to the first token, and the median for each later one."""
    times = [time.perf_counter()]
    hook = model.register_forward_hook(lambda *_: times.append(time.perf_counter()))
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    model.generate(prompt, attention_mask=torch.ones_like(prompt), cache=cache, do_sample=False, **lengths)
    hook.remove()
    steps = [end - start for start, end in zip(times, times[1:], strict=False)]
    return steps[0], statistics.median(steps[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=8000, help="in the prompt")
    parser.add_argument("--storage", nargs="+", default=["f32", "f16"])
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    prompt = torch.randint(model.config.vocab_size, (1, options.tokens), generator=torch.Generator().manual_seed(1))
    timed_generate(model, prompt[:, :64], DynamicCache(config=model.config), 4)

    print(
        "| cache | first token, s | the same prompt again, s | tokens a second | MiB held |\n|---|---:|---:|---:|---:|"
    )
    stock = DynamicCache(config=model.config)
    first, later = timed_generate(model, prompt, stock, 48)
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in stock.layers)
    print(f"| stock, f32 | {first:.1f} | | {1 / later:.1f} | {held / 2**20:.0f} |", flush=True)
    del stock
    for storage in options.storage:
        cache = PagedCache(model, storage=storage, pool_mib=2 * held / 2**20 + 64)
        first, later = timed_generate(model, prompt, cache, 48)
        used = cache.pool.used_bytes()
        cache.reset()
        again, _ = timed_generate(model, prompt, cache, 2)
        print(f"| paged, {storage} | {first:.1f} | {again:.2f} | {1 / later:.1f} | {used / 2**20:.0f} |", flush=True)


if __name__ == "__main__":
    main()
