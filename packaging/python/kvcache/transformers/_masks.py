"""Checks the mask that a model asks for against what the kernels do without one."""

from typing import Any, NamedTuple

import torch
from transformers.masking_utils import sdpa_mask

_QUERIES_AT_ONCE = 256


class Reach(NamedTuple):
    """How far back a layer's queries see. With neither number, it is to the first token."""

    window: int = 0
    chunk: int = 0

    def first_seen(self, positions: torch.Tensor) -> torch.Tensor:
        if self.chunk:
            return positions - positions % self.chunk
        return positions - (self.window - 1) if self.window else torch.zeros_like(positions)


class Mask:
    """A model's request for a mask. The model gets a placeholder of the right shape, which takes no memory."""

    def __init__(self, request: dict[str, Any], is_dense: bool) -> None:
        """With `is_dense`, the model gets the mask itself."""
        self.request = request
        if is_dense:
            self.placeholder = additive(self.seen(), request["dtype"])
            return
        # NaN, so that it shows if the model computes anything from it.
        number = torch.full((), torch.nan, dtype=request["dtype"], device=request["device"])
        self.placeholder = number.expand(request["batch_size"], 1, request["q_length"], request["kv_length"])

    @property
    def is_plain(self) -> bool:
        """Whether Transformers vouches that it is causal, within at most a window or a chunk."""
        return bool(self.request.get("allow_is_causal_skip"))

    def plain_reach(self) -> Reach:
        size = self.request.get("local_size")
        if size is None:
            return Reach()
        row, query = torch.tensor([0, size], device=self.placeholder.device)
        sees_before = size == 1 or bool(self.request["mask_function"](row, row, query, query - 1))
        return Reach(window=size) if sees_before else Reach(chunk=size)

    def seen(self, **changes: int) -> torch.Tensor:
        """[row][1][query][key]: the mask itself, or a part of it."""
        skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        seen: torch.Tensor = sdpa_mask(**self.request | changes | skips)
        return seen

    def shows_new_keys_to_old_queries(self, real: torch.Tensor) -> bool:
        width = self.request["q_length"]
        past = real.shape[1] - width
        seen = self.seen(q_offset=0, q_length=past, kv_offset=past, kv_length=width)
        return bool((seen[:, 0].any(2).cpu() & real[:, :past]).any())

    def last_seen(self, reach: Reach, real: torch.Tensor, fed: torch.Tensor) -> torch.Tensor | None:
        """[row][column of the pass]: the last cache position that each token sees, as in an image.

        It is None if a token that is `fed` sees anything but one run of keys, from where `reach` says to at least its
        own. `real` is false for padding, in all columns so far.
        """
        real, fed = real.to(self.placeholder.device), fed.to(self.placeholder.device)
        positions = real.cumsum(1) - 1
        keys, past, parts = positions[:, None], real.shape[1] - fed.shape[1], []
        for first in range(past, real.shape[1], _QUERIES_AT_ONCE):
            own = positions[:, first : first + _QUERIES_AT_ONCE, None]
            seen = self.seen(q_offset=first, q_length=own.shape[1])[:, 0] & real[:, None]
            last = torch.where(seen, keys, own).amax(-1, keepdim=True).maximum(own)
            run = (reach.first_seen(own) <= keys) & (keys <= last) & real[:, None]
            if (seen != run).any(-1)[fed[:, first - past : first - past + _QUERIES_AT_ONCE]].any():
                return None
            parts.append(last[..., 0])
        return torch.cat(parts, 1)


def additive(seen: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)
