"""Finds what each of a model's attention layers keeps, and refuses what the pool cannot hold.

The config says what kind a layer is, as it does to the stock cache. Each family derives its shapes in its own way, so
those are watched in a pass over a few tokens.
"""

import inspect
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from transformers import DynamicCache

import kvcache
from kvcache.transformers._latent import Expansion
from kvcache.transformers._masks import Mask, Reach
from kvcache.transformers._routing import CACHE_KEYWORDS, Pass, RoutedCache, UnsupportedModelError, refuse

_SERVED_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
_KNOWN_TENSORS = ("s_aux", "position_ids", "cache_position")  # the last two are only passing through
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Layer:
    """One of a pass's calls to attention."""

    slot: int
    query_heads: int
    kv_heads: int
    head_size: int
    value_size: int
    reach: Reach
    is_latent: bool = False
    keys_from: int | None = None
    """The earlier layer whose keys it reads, if it has none of its own."""

    def spec(self) -> kvcache.LayerSpec:
        window, chunk = self.reach
        keeps = kvcache.keep_window(window) if window else kvcache.keep_chunk(chunk) if chunk else kvcache.keep_all()
        shape = (self.query_heads, self.kv_heads, self.head_size, self.value_size)
        return kvcache.LayerSpec(*shape, keeps, -1 if self.keys_from is None else self.keys_from)


class Survey(Pass):
    """A pass in which each token attends only to itself, and the layers are noted."""

    def __init__(self, model: Any, positions: list[list[int]]) -> None:
        super().__init__(model, 0, len(positions[0]))
        self.layers: list[Layer] = []
        self.queries: list[torch.Tensor] = []
        self.counts_columns = False
        """A layer asks the cache for its length, so a row's padding may change its keys."""
        self.reaches = _reaches(model)
        self.updates: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.run(torch.tensor(positions, device=model.device))

    def run(self, positions: torch.Tensor) -> None:
        model, cache = self.model, RoutedCache()
        parameters = inspect.signature(model.forward).parameters
        keyword = next((name for name in CACHE_KEYWORDS if name in parameters), None)
        if keyword is None:
            refuse(model, "its forward pass takes no cache")
        ids = model.config.get_text_config(decoder=True).vocab_size // 2 + torch.arange(self.width)
        inputs = {"input_ids": ids.repeat(len(positions), 1).to(model.device), keyword: cache, "use_cache": True}
        if "position_ids" in parameters:
            inputs["position_ids"] = positions
        try:
            with self.routed(cache):
                output = model.forward(**inputs, return_dict=True)[0]
        except (UnsupportedModelError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            refuse(model, f"a pass over {self.width} tokens of text failed with {type(error).__name__}: {error}")
        if not self.layers or self.slots != {layer.slot for layer in self.layers}:
            refuse(model, "its layers do not call Transformers' AttentionInterface")
        if not output.isfinite().all():
            refuse(model, "it computes with its attention mask, or its output is not finite")
        if len({layer.is_latent for layer in self.layers}) > 1:
            refuse(model, "only some of its layers are latent")
        if len(devices := {str(query.device) for query in self.queries}) > 1:
            refuse(model, f"its layers are on several devices: {', '.join(sorted(devices))}")

    def columns(self, slot: int) -> int:
        self.counts_columns |= bool(self.slots)
        return super().columns(slot)

    def update(self, slot: int, first: torch.Tensor, second: torch.Tensor) -> None:
        super().update(slot, first, second)
        self.updates[slot] = (first.clone(), second.clone())

    def attend(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Mask, options: Any
    ) -> torch.Tensor:
        refuse_dropout(options)
        for name, option in options.items():
            if isinstance(option, torch.Tensor) and name not in _KNOWN_TENSORS:
                self.refuse_layer(f"passes `{name}` to its attention")
        if query.dtype not in _DTYPES:
            self.refuse_layer(f"computes in {query.dtype}, and not in float32, float16 or bfloat16")
        if key.shape[2] != self.width:
            self.refuse_layer("attends to other keys than those of its tokens")
        layer = self.layer_of(module, query, key, value)
        self.check_mask(mask, layer.reach, len(query))
        self.layers.append(layer)
        self.queries.append(query.clone())
        own_values = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
        return own_values[:, :, -query.shape[2] :].transpose(1, 2).contiguous()

    def layer_of(self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Layer:
        owners = {layer.slot: index for index, layer in enumerate(self.layers) if layer.keys_from is None}
        heads = query.shape[1]
        for slot, (first, second) in reversed(self.updates.items()):
            source, reach = owners.get(slot), self.reaches[slot] if slot < len(self.reaches) else Reach()
            if torch.equal(first, key) and torch.equal(second, value):
                return Layer(slot, heads, key.shape[1], key.shape[3], value.shape[3], reach, keys_from=source)
            if source is None and first.shape[1] == 1 and hasattr(module, "kv_b_proj"):
                error = Expansion(module, heads, first, value.shape[3]).error(first, second, key, value)
                if error < (1e-2 if query.dtype == torch.float32 else 5e-2):
                    return Layer(slot, heads, 1, first.shape[3] + second.shape[3], first.shape[3], reach, True)
        self.refuse_layer("attends to keys or values that are not those in its cache")

    def check_mask(self, mask: Mask, reach: Reach, rows: int) -> None:
        if mask.is_plain:
            if mask.plain_reach() != reach:
                self.refuse_layer(f"has a mask of {mask.plain_reach()}, but a cache of {reach}")
            return
        real = torch.ones(rows, self.width, dtype=torch.bool)
        last = mask.last_seen(reach, real, real)
        if last is None or last.tolist() != [list(range(self.width))] * rows:
            self.refuse_layer("is not causal")

    def refuse_layer(self, reason: str) -> NoReturn:
        refuse(self.model, f"attention layer {len(self.layers)} {reason}")


class Description(NamedTuple):
    layers: list[Layer]
    device: torch.device
    dtype: torch.dtype
    counts_columns: bool


_described: "weakref.WeakKeyDictionary[Any, tuple[Any, Description]]" = weakref.WeakKeyDictionary()


def describe(model: Any, stamp: Any) -> Description:
    """It runs the model only if that has changed, as its config or `stamp` shows."""
    state = (stamp, model.training, repr(model.config.to_dict()))
    if model not in _described or _described[model][0] != state:
        survey = Survey(model, [[0, 1, 2]])
        query = survey.queries[0]
        _described[model] = (state, Description(survey.layers, query.device, query.dtype, survey.counts_columns))
    return _described[model][1]


def refuse_dropout(options: Any) -> None:
    if options.get("dropout"):
        raise UnsupportedModelError("PagedCache does not train, so it takes no dropout: call model.eval()")


def _reaches(model: Any) -> list[Reach]:
    """For each slot, from the layers of the stock cache."""
    if model.config.is_encoder_decoder:
        refuse(model, "it is an encoder-decoder model")
    config = model.config.get_text_config(decoder=True)
    try:
        layers = DynamicCache(config=config).layers
    except (AttributeError, KeyError, TypeError) as error:
        refuse(model, f"the stock cache cannot read its config: {type(error).__name__}: {error}")
    windowed = "sliding_attention" if getattr(config, "sliding_window", None) else "chunked_attention"
    kinds = getattr(config, "layer_types", None) or [windowed] * len(layers)
    reaches = []
    for slot, (layer, kind) in enumerate(zip(layers, kinds, strict=False)):
        if type(layer).__name__ not in _SERVED_LAYERS:
            refuse(model, f"layer {slot} is of the type {kind}, which keeps a {type(layer).__name__}")
        size = getattr(layer, "sliding_window", 0)
        reaches.append(Reach(chunk=size) if kind == "chunked_attention" else Reach(window=size))
    if getattr(model, "_is_stateful", False):
        refuse(model, "it keeps a recurrent state")
    # A model that runs on any shared implementation has told the interface all that its attention does.
    if not any(getattr(model, f"_supports_{name}", False) for name in ("sdpa", "flash_attn", "flex_attn")):
        refuse(model, "it runs only with its own code for attention")
    return reaches
