"""Latent attention, computed on the latent itself: the expansion moves onto the queries and the output."""

from typing import Any

import torch


class Expansion:
    """The matrices by which a layer's `kv_b_proj` turns a latent into keys and values: [head][channel][latent]."""

    def __init__(self, module: Any, heads: int, width: int, value: torch.Tensor) -> None:
        """`width` is the latent's, and `value` is one that the layer expanded."""
        projection, value_size = module.kv_b_proj, value.shape[-1]
        if type(projection) is torch.nn.Linear and type(projection.weight.data) is torch.Tensor:
            matrix = projection.weight
        else:  # such as a quantized one, or one with an adapter
            matrix = projection(torch.eye(width, dtype=value.dtype, device=value.device)).T
        matrix = matrix.to(value.dtype).unflatten(0, (heads, -1))
        self.keys, self.values = matrix[:, :-value_size], matrix[:, -value_size:]

    def absorb(self, queries: torch.Tensor, width: int) -> torch.Tensor:
        """From [token][head][key size] to [token][head][latent, then rotary, or else zeros up to `width`]."""
        plain, rotary = queries.tensor_split([self.keys.shape[1]], -1)
        if rotary.shape[2] == 0:
            rotary = plain.new_zeros(*plain.shape[:2], width - self.keys.shape[2])
        return torch.cat([torch.einsum("thc,hcl->thl", plain, self.keys), rotary], -1)

    def expand(self, output: torch.Tensor) -> torch.Tensor:
        """From [token][head][latent] to [token][head][value size]."""
        return torch.einsum("thl,hcl->thc", output, self.values).contiguous()

    def error(self, latent: torch.Tensor, rotary: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> float:
        """How far the model's own keys and values are from these, relatively. All are [row][head][column][channel]."""
        keys, values = (latent.float() @ matrix.float().mT for matrix in (self.keys, self.values))
        ours = torch.cat([keys, rotary.expand(-1, keys.shape[1], -1, -1), values], -1)
        theirs = torch.cat([key, value], -1)
        return relative_error(ours, theirs) if ours.shape == theirs.shape else torch.inf


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm().clamp_min(1e-30))
