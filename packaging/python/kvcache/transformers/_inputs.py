"""Reads a forward pass's inputs: which columns are tokens, and whether their ids say all there is to say of them."""

import itertools
from typing import Any

import numpy as np
import torch

from kvcache.transformers._routing import CACHE_KEYWORDS

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
_BY_COLUMN = ("input_ids", "position_ids", "cache_position", *_TOKEN_TYPES)
_KNOWN = {*CACHE_KEYWORDS, *_BY_COLUMN, "attention_mask", "labels", "logits_to_keep"}
_OF_EVERY_COLUMN = ("output_hidden_states", "output_router_logits", "return_shared_kv_states")


class Inputs:
    def __init__(self, named: dict[str, Any], config: Any) -> None:
        self.named = named
        self.ids = named.get("input_ids")
        given = self.ids if named.get("inputs_embeds") is None else named["inputs_embeds"]
        if given is None:
            raise ValueError("PagedCache needs input_ids or inputs_embeds")
        self.rows, self.width = given.shape[:2]
        mask = named.get("attention_mask")
        if mask is not None and getattr(mask, "ndim", 0) != 2:
            raise ValueError("PagedCache takes an attention_mask of [row][column], which marks the padding")
        if named.get("output_attentions"):
            raise ValueError("PagedCache never forms the attention weights that output_attentions asks for")
        self.mask: torch.Tensor | None = None if mask is None else mask.cpu() != 0
        self.positions: torch.Tensor | None = named.get("position_ids")
        self.token_types = [name for name in _TOKEN_TYPES if named.get(name) is not None]
        """Some models embed a type of 0, so it matters that they were given."""

        kept = named.get("logits_to_keep")
        wants_all = named.get("labels") is not None or any(
            named.get(name, vars(config).get(name, vars(config).get("_" + name))) for name in _OF_EVERY_COLUMN
        )
        self.unwanted = max(self.width - kept, 0) if isinstance(kept, int) and kept and not wants_all else 0
        """The leading columns of which the caller gets nothing, and which may therefore come from the cache."""

    def follow(self, columns: int) -> bool:
        """Whether they say that they come after earlier columns."""
        if self.mask is not None:
            return bool(self.mask.shape[1] > self.width)
        return self.positions is not None and 0 < int(self.positions.flatten()[0]) == columns

    def real(self, held: torch.Tensor) -> torch.Tensor:
        """[row][column]: false for padding, in the columns that are `held` and in these."""
        past = held.shape[1]
        if past and len(held) != self.rows:
            raise ValueError(f"the cache holds {len(held)} sequences, not {self.rows}: reset it first")
        real = torch.ones(self.rows, past + self.width, dtype=torch.bool) if self.mask is None else self.mask
        if real.shape != (self.rows, past + self.width):
            raise ValueError(
                f"attention_mask is {list(real.shape)}, but there are {self.rows} rows, of {past} columns in the cache "
                f"and {self.width} new ones"
            )
        if past and not torch.equal(real[:, :past], held):
            raise ValueError("attention_mask must mark the same padding as when those columns entered the cache")
        return real

    def are_plain(self, real: torch.Tensor) -> bool:
        """Whether the keys depend on nothing but the token ids: there is no image, and positions count from 0."""
        if any(_holds_data(value) for name, value in self.named.items() if name not in _KNOWN):
            return False
        if any(self.named[name].any() for name in self.token_types):
            return False
        marks = real.numpy()  # which costs a decode step much less than PyTorch's operators
        columns = np.arange(marks.shape[1] - self.width, marks.shape[1])
        given = columns if self.positions is None else self.positions.cpu().numpy()
        return bool(((given == marks.cumsum(1)[:, columns] - 1) | ~marks[:, columns]).all())

    def tokens(self, real: torch.Tensor) -> list[list[int]]:
        """Each row's, without its padding. Embeddings count as zeros."""
        rows: list[list[int]] = [[0] * self.width] * self.rows if self.ids is None else self.ids.tolist()
        if self.mask is None:
            return rows
        return [list(itertools.compress(*pair)) for pair in zip(rows, real[:, -self.width :].tolist(), strict=True)]

    def without(self, columns: int) -> dict[str, Any]:
        """All the inputs, less that many leading columns."""
        cut = {name: self.named[name] for name in _BY_COLUMN if columns and self.named.get(name) is not None}
        return self.named | {name: tensor[..., columns - self.width :] for name, tensor in cut.items()}


def _holds_data(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_data, value.values()))
    return not (value is None or isinstance(value, bool))
