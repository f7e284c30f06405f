"""What a model keeps, and the pool's layers that hold it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

import kvcache
from kvcache.transformers._masks import Reach
from kvcache.transformers._states import StateName

_LONGEST_STATE_ROW = 256


@dataclass(frozen=True)
class Layer:
    """One of a pass's calls to attention."""

    slot: int
    place: int
    """Its index among the pool's layers. Cross-attention has that of its slot's self-attention."""
    query_heads: int
    kv_heads: int
    head_size: int
    value_size: int
    reach: Reach = Reach()
    is_latent: bool = False
    keys_from: int | None = None
    """The place of the earlier layer whose keys it reads, if it has none of its own."""
    is_cross: bool = False
    has_bias: bool = False
    has_more_keys: bool = False
    """The model appends keys from elsewhere, such as compressed ones, and their mask."""
    is_gathered: bool = False
    """The kernels cannot stand in for it. So it keeps every token, and gets a copy of them for its own attention."""

    def spec(self) -> kvcache.LayerSpec:
        window, chunk = self.reach
        keeps = kvcache.keep_window(window) if window else kvcache.keep_chunk(chunk) if chunk else kvcache.keep_all()
        shape = (self.query_heads, self.kv_heads, self.head_size, self.value_size)
        return kvcache.LayerSpec(*shape, keeps, -1 if self.keys_from is None else self.keys_from)


class Stream(NamedTuple):
    """Entries that the model scores itself, one for each group of `tokens`."""

    width: int
    tokens: int


class State(NamedTuple):
    """Of one sequence."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape) * int(self.dtype.itemsize)


@dataclass
class Description:
    device: torch.device
    dtype: torch.dtype
    layers: list[Layer] = field(default_factory=list)
    streams: dict[tuple[int, str], Stream] = field(default_factory=dict)
    """By slot and name."""
    states: dict[StateName, State] = field(default_factory=dict)
    asides: set[type] = field(default_factory=set)
    """The modules that attend to something else than tokens, such as earlier layers' outputs, and keep nothing."""
    counts_columns: bool = False
    """The model counts a row's padding, which may therefore change its keys."""
    has_own_positions: bool = False
    """Given no positions, the model does not count from 0, as `generate` does."""
    longest_continuation: int | None = None
    """Set if the model scans several tokens from zero, whatever its state: the most that it can take one by one."""

    @property
    def places(self) -> int:
        return sum(not layer.is_cross for layer in self.layers) or 1

    @property
    def is_gathered(self) -> bool:
        """Then the model may compute with its masks, so it gets real ones."""
        return any(layer.is_gathered for layer in self.layers)

    def shape(self, index_format: kvcache.IndexFormat) -> kvcache.ModelShape:
        """The attention layers, and then a layer for each stream and each state."""
        specs = [layer.spec() for layer in self.layers if not layer.is_cross] or [self._stand_in()]
        specs += [kvcache.LayerSpec(index=kvcache.IndexShape(*each, index_format)) for each in self.streams.values()]
        for name, state in self.states.items():
            row_bytes = math.gcd(state.size, _LONGEST_STATE_ROW)
            rows = kvcache.StateShape(state.size // row_bytes, row_bytes)
            is_recurrent = name.kind == "recurrent"
            specs.append(kvcache.LayerSpec(recurrent=rows) if is_recurrent else kvcache.LayerSpec(convolution=rows))
        return kvcache.ModelShape(layer_specs=specs)

    def _stand_in(self) -> kvcache.LayerSpec:
        """For a model without attention, since a pool's blocks are sized by tokens. A state takes a few hundred."""
        width = sum(state.size for state in self.states.values()) >> 14
        return kvcache.LayerSpec(1, 1, min(max(width // 16 * 16, 16), 4096), keeps=kvcache.keep_window(1))


class Views:
    """Where each part of a description is in a pool of its `shape`."""

    def __init__(self, kept: Description, pool: kvcache.Cache) -> None:
        self.kept = kept
        layers = map(pool.view().layer, range(pool.view().layers()))
        self.places = [next(layers) for _ in range(kept.places)]
        self.streams = {name: next(layers) for name in kept.streams}
        self.states = {
            name: layer.recurrent if name.kind == "recurrent" else layer.convolution
            for name, layer in zip(kept.states, layers, strict=True)
        }
