"""What the cache must know of rotary positions: when their frequencies change, and how to move a query."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from kvcache.transformers._latent import relative_error
from kvcache.transformers._routing import refuse
from kvcache.transformers._survey import Survey


def steady_length(config: Any) -> int:
    """Past this length, dynamic RoPE and LongRoPE turn the same token at the same position into another key."""
    parameters = getattr(config, "rope_parameters", None) or {}
    lengths = [sys.maxsize]
    for each in (parameters, *(part for part in parameters.values() if isinstance(part, dict))):
        if "dynamic" in each.get("rope_type", ""):
            lengths.append(config.max_position_embeddings - 1)
        if each.get("rope_type") == "longrope":
            lengths.append(each.get("original_max_position_embeddings") or config.original_max_position_embeddings)
    return min(lengths)


class Rotation(NamedTuple):
    """Which of a head's channels are rotary, and how they are paired."""

    frequencies: torch.Tensor
    first_channel: int = 0
    is_interleaved: bool = False

    def turn(self, queries: torch.Tensor, distances: torch.Tensor) -> torch.Tensor:
        """Moves each of [token][head][channel] by its distance."""
        begin, pairs = self.first_channel, len(self.frequencies)
        x, y = slice(begin, begin + pairs), slice(begin + pairs, begin + 2 * pairs)
        if self.is_interleaved:
            x, y = slice(begin, begin + 2 * pairs, 2), slice(begin + 1, begin + 2 * pairs, 2)
        angles = distances[:, None, None] * self.frequencies
        cos, sin, turned = angles.cos().float(), angles.sin().float(), queries.clone()
        turned[..., x] = queries[..., x] * cos - queries[..., y] * sin
        turned[..., y] = queries[..., y] * cos + queries[..., x] * sin
        return turned


def rotations(model: Any) -> list[Rotation]:
    """Each layer's. A token that is alone has the same query at any position, but for its rotation."""
    distance, survey = 7, Survey(model, [[0], [7]])
    device = survey.kept.device
    frequencies = [buffer.double().to(device) for name, buffer in model.named_buffers() if name.endswith("inv_freq")]
    none = Rotation(torch.empty(0, dtype=torch.float64, device=device))
    if not frequencies:
        return [none] * len(survey.layers)

    def candidates(width: int) -> Iterator[Rotation]:
        yield none
        for each in (each for each in frequencies if 2 * len(each) <= width):
            for first in {0, width - 2 * len(each)}:
                yield from (Rotation(each, first, is_interleaved) for is_interleaved in (False, True))

    found = []
    for index, queries in enumerate(survey.queries):
        before, after = queries[:, :, 0].split(1)
        moved = [
            (each, each.turn(before, torch.tensor([distance], device=device))) for each in candidates(before.shape[2])
        ]
        error, rotation = min(((relative_error(query, after), each) for each, query in moved), key=lambda pair: pair[0])
        if error > (1e-3 if queries.dtype == torch.float32 else 5e-2):
            refuse(model, f"sinks need queries that can be moved, and layer {index} has no rotation that is known")
        found.append(rotation)
    return found
