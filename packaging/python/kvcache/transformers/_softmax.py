"""The parts of a softmax that are not in the pool, computed in PyTorch."""

import torch


def with_more_keys(
    output: torch.Tensor, log_sum_exp: torch.Tensor, logits: torch.Tensor, values: torch.Tensor | None = None
) -> torch.Tensor:
    """Goes on with a softmax, whose `output` is [row][column][head][channel].

    `logits` is [row][head][column][key], and `values` [row][KV head][key][channel]. Sinks have no values.
    """
    weights = torch.cat([log_sum_exp.mT[..., None], logits.float()], -1).softmax(-1)
    total = weights[..., :1] * output.transpose(1, 2)
    if values is not None:
        total += grouped_product(weights[..., 1:], values)
    return total.transpose(1, 2).to(output.dtype).contiguous()


def grouped_product(of_query_heads: torch.Tensor, of_kv_heads: torch.Tensor) -> torch.Tensor:
    """In float32. Both are [row][head], and then a matrix."""
    groups = of_query_heads.float().unflatten(1, (of_kv_heads.shape[1], -1))
    return (groups @ of_kv_heads.float()[:, :, None]).flatten(1, 2)
