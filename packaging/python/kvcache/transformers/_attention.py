"""What a model's call for attention asks, and the model's own code for it."""

import sys
from typing import Any

import torch

from kvcache.transformers._routing import UnsupportedModelError


def own_attention(module: Any) -> Any:
    return getattr(sys.modules.get(type(module).__module__), "eager_attention_forward", None)


def choice_of(module: Any, options: Any) -> tuple[torch.Tensor, int] | None:
    """The runs of columns that an indexer chose, [row][1 or KV head][column][choice], and their length."""
    if (indices := options.get("indices")) is not None:
        return indices[:, None] if indices.ndim == 3 else indices, 1
    if (indices := options.get("block_indices")) is not None:
        # Transformers' own kernel for these looks there too.
        return indices, getattr(getattr(module, "indexer", None), "block_size", 0)
    return None


def says_causal(module: Any, options: Any) -> bool:
    said = options.get("is_causal")
    return bool(getattr(module, "is_causal", True) if said is None else said)


def attend_by_model(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, options: Any
) -> torch.Tensor:
    output: torch.Tensor = own_attention(module)(module, query, key, value, mask, **options)[0]
    return output


def refuse_dropout(options: Any) -> None:
    if options.get("dropout"):
        raise UnsupportedModelError("PagedCache does not train, so it takes no dropout: call model.eval()")
