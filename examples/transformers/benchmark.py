"""Speed, memory and error of decoding: Transformers' own caches beside the paged one, in one process.

Every cache reads the same text, and they take turns at each token. `quanto` needs `pip install optimum-quanto`.
"""

import argparse
import pydoc_data.topics
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from kvcache.transformers import PagedCache
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, QuantizedCache


@dataclass
class Run:
    name: str
    cache: Any
    seconds: list[float] = field(default_factory=list)
    logits: list[torch.Tensor] = field(default_factory=list)

    def step(self, model: Any, ids: torch.Tensor) -> None:
        start = time.perf_counter()
        self.logits.append(model(ids, cache=self.cache, logits_to_keep=1).logits[0, -1].float())
        self.seconds.append(time.perf_counter() - start)

    def held_bytes(self) -> int:
        if isinstance(self.cache, PagedCache):
            return int(self.cache.pool.used_bytes())
        return sum(tensor.nbytes for layer in self.cache.layers for tensor in tensors_in(layer))

    def divergence_from(self, exact: "Run") -> float:
        ours, theirs = (torch.stack(run.logits[1:]).double().log_softmax(-1) for run in (self, exact))
        return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


def tensors_in(holder: Any) -> Iterator[torch.Tensor]:
    """A quantized tensor is made of plain ones."""
    for value in vars(holder).values():
        if type(value) is torch.Tensor:
            yield value
        elif isinstance(value, torch.Tensor):
            yield from tensors_in(value)


def cache_named(name: str, model: Any) -> Any:
    if name == "stock":
        return DynamicCache(config=model.config)
    return QuantizedCache("quanto", model.config, nbits=4) if name == "quanto" else PagedCache(model, storage=name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=8000, help="in the prompt")
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--storage", nargs="+", default=["f32", "f16", "int4"], help="formats, or quanto")
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).requires_grad_(False)
    text = "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))  # Python's language reference
    length = options.tokens + options.new_tokens
    ids = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", truncation=True, max_length=length)
    prompt, rest = ids["input_ids"].tensor_split([options.tokens], 1)
    model(prompt[:, :64])

    runs = [Run(name, cache_named(name, model)) for name in ("stock", *options.storage)]
    for step in (prompt, *rest.split(1, 1)):
        for run in runs:
            run.step(model, step)

    print("| cache | first token, s | the same prompt again, s | tokens a second | MiB held | KL from stock |")
    print("|---|---:|---:|---:|---:|---:|")
    for run in runs:
        figures = f"{1 / statistics.median(run.seconds[1:]):.1f} | {run.held_bytes() / 2**20:.0f}"
        figures += f" | {run.divergence_from(runs[0]):.2g}"
        again = ""
        if isinstance(run.cache, PagedCache):
            run.cache.reset()
            run.step(model, prompt)
            again = f"{run.seconds[-1]:.2f}"
        print(f"| {run.name} | {run.seconds[0]:.2f} | {again} | {figures} |")


if __name__ == "__main__":
    main()
