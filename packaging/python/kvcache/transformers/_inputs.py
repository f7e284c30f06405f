"""Reads a forward pass's inputs: which columns are tokens, and whether their ids say all there is to say of them."""

import copy
import itertools
from typing import Any, TypeAlias

import numpy as np
import torch

from kvcache.transformers import _media
from kvcache.transformers._pieces import Piece
from kvcache.transformers._routing import CACHE_KEYWORDS

Shifts: TypeAlias = np.ndarray[Any, Any]
"""[axis][row][column]: how far a token's rotary position is from its place in the row."""
NO_SHIFTS: Shifts = np.zeros((1, 1, 1), np.int64)

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
_BY_COLUMN = ("input_ids", "position_ids", "cache_position", *_TOKEN_TYPES)
_KNOWN = {*CACHE_KEYWORDS, *_BY_COLUMN, "attention_mask", "labels", "logits_to_keep"}
_OF_EVERY_COLUMN = ("output_hidden_states", "output_router_logits", "return_shared_kv_states")


class Inputs:
    """Those of the decoder, if there is an encoder. A model without attention has no use for positions."""

    def __init__(self, named: dict[str, Any], config: Any, text_config: Any, has_attention: bool) -> None:
        prefix = "decoder_" * bool(config.is_encoder_decoder)
        self.named, self.has_attention = named, has_attention
        self.ids, embeds = named.get(prefix + "input_ids"), named.get(prefix + "inputs_embeds")
        given = self.ids if embeds is None else embeds
        if given is None:
            raise ValueError(f"PagedCache needs {prefix}input_ids or {prefix}inputs_embeds")
        if given.ndim < 2 or 0 in given.shape:
            raise ValueError(f"the input is {list(given.shape)}, but must be [row][column], with at least one of each")
        self.rows, self.width = given.shape[:2]
        mask = named.get(prefix + "attention_mask")
        if mask is not None and getattr(mask, "ndim", 0) != 2:
            raise ValueError("PagedCache takes an attention_mask of [row][column], which marks the padding")
        if named.get("output_attentions"):
            raise ValueError("PagedCache never forms the attention weights that output_attentions asks for")
        self.mask: torch.Tensor | None = None if mask is None else mask.cpu() != 0
        self.positions: torch.Tensor | None = named.get(prefix + "position_ids")
        self.token_types = [name for name in _TOKEN_TYPES if named.get(name) is not None]
        """Some models embed a type of 0, so it matters that they were given."""
        data = {name for name, value in named.items() if name not in _KNOWN and _holds_data(value)}
        self.are_text = not data and not any(named[name][..., -self.width :].any() for name in self.token_types)
        self.media: _media.Media | None = None
        if not (self.are_text or prefix) and data <= {_media.KEYWORD}:
            self.media = _media.Media.of(given, self._types(), named.get(_media.KEYWORD) or {}, config)
        self.shifts = NO_SHIFTS
        """Of the text that follows the pass, once it is known to be plain."""

        kept = named.get("logits_to_keep")
        wants_all = named.get("labels") is not None or any(
            named.get(name, vars(text_config).get(name, vars(text_config).get("_" + name))) for name in _OF_EVERY_COLUMN
        )
        self.unwanted = max(self.width - kept, 0) if isinstance(kept, int) and kept and not wants_all else 0
        """The leading columns of which the caller gets nothing, and which may therefore come from the cache."""
        self.wants_only_logits = (
            not wants_all and isinstance(kept, int | None) and named.get("return_dict") is not False
        )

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
        if past and not self.has_attention and self.mask is None:
            real[:, :past] = held
        if real.shape != (self.rows, past + self.width):
            raise ValueError(
                f"attention_mask is {list(real.shape)}, but there are {self.rows} rows, of {past} columns in the cache "
                f"and {self.width} new ones"
            )
        if past and not torch.equal(real[:, :past], held):
            raise ValueError("attention_mask must mark the same padding as when those columns entered the cache")
        return real

    def are_plain(self, real: torch.Tensor, shifts: Shifts) -> bool:
        """Whether the keys depend on nothing but `tokens`: only an image moves the positions of the text after it."""
        self.shifts = shifts
        if not (self.are_text or (self.media and self.positions is not None and self.media.can_be_named())):
            return False
        if not self.has_attention:
            return True
        found, is_padding = self._shifts(real), ~real.numpy()[:, -self.width :]
        if len(shifts) not in (1, len(found)):
            return False
        if self.media is not None:
            latest = np.maximum.accumulate(np.where(self.media.in_run.numpy(), np.arange(self.width), -1), 1)
            shifts = np.where(latest < 0, shifts, np.take_along_axis(found, latest[None], 2))
            self.shifts = shifts[..., -1:]
        return bool(((found == shifts) | is_padding).all())

    def tokens(self, real: torch.Tensor, is_shared: bool) -> list[list[int]]:
        """Each row's, without its padding. Embeddings count as zeros."""
        rows: list[list[int]] = [[0] * self.width] * self.rows if self.ids is None else self.ids.tolist()
        if self.media is not None and is_shared:
            shifts = torch.from_numpy(self._shifts(real))
            self.media.name(rows, [self.ids, real[:, -self.width :], shifts, *self._types()])
        if self.mask is None:
            return rows
        return [list(itertools.compress(*pair)) for pair in zip(rows, real[:, -self.width :].tolist(), strict=True)]

    def without(self, columns: int) -> dict[str, Any]:
        """All the inputs, less that many leading columns, which must include every image if there are any."""
        cut = {name: self.named[name] for name in _BY_COLUMN if columns and self.named.get(name) is not None}
        cut = {name: tensor[..., columns - self.width :] for name, tensor in cut.items()}
        return self.named | cut | ({_media.KEYWORD: {}} if columns and self.named.get(_media.KEYWORD) else {})

    def after(self, earlier: "Inputs") -> "Inputs":
        """One pass over the columns of both, which gives the logits of this one."""
        if not (self.media and earlier.media and self.wants_only_logits and self.named.get("logits_to_keep")):
            raise ValueError("the last pass ended inside an image, whose tokens see each other: give it in one pass")
        both = copy.copy(self)
        both.named, both.media = self.named.copy(), earlier.media.followed_by(self.media)
        both.width, both.unwanted = earlier.width + self.width, earlier.width + self.unwanted
        for name in _BY_COLUMN:  # Some models take the types of all columns so far.
            if (tensor := self.named.get(name)) is not None and tensor.shape[-1] == self.width:
                both.named[name] = torch.cat([earlier.named[name], tensor], -1)
        if outputs := both.media.outputs(slice(None), slice(None)):
            both.named[_media.KEYWORD] = outputs
        both.ids, both.positions = both.named["input_ids"], both.named.get("position_ids")
        return both

    def of(self, piece: Piece) -> dict[str, Any]:
        """It asks for the logits that are wanted, and at least one column's."""
        cut: dict[str, Any] = {"logits_to_keep": max(piece.end - max(piece.begin, self.unwanted), 1)}
        columns = slice(piece.begin - self.width, piece.end - self.width or None)
        for name in (*_BY_COLUMN, "attention_mask"):
            if (tensor := self.named.get(name)) is not None:
                tensor = tensor[..., : columns.stop] if name == "attention_mask" else tensor[..., columns]
                cut[name] = tensor[..., piece.rows, :] if tensor.ndim > 1 and tensor.shape[-2] > 1 else tensor
        if self.media is not None and self.named.get(_media.KEYWORD):
            cut[_media.KEYWORD] = self.media.outputs(piece.rows, columns)
        if not self.has_attention and self.mask is not None:
            cut["attention_mask"] = None
        return self.named | cut

    def _types(self) -> list[torch.Tensor]:
        return [self.named[name][..., -self.width :].expand(self.rows, -1) for name in self.token_types]

    def _shifts(self, real: torch.Tensor) -> Shifts:
        marks = real.numpy()  # which costs a decode step much less than PyTorch's operators
        columns = np.arange(marks.shape[1] - self.width, marks.shape[1])
        given = columns if self.positions is None else self.positions.cpu().numpy()
        shifts: Shifts = given - (marks.cumsum(1)[:, columns] - 1)
        return shifts.reshape(-1, self.rows, self.width)


def _holds_data(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_data, value.values()))
    return not (value is None or isinstance(value, bool))
