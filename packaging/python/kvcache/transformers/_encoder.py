"""An encoder's keys: a sequence of their own in the pool, for each distinct output of the encoder."""

import hashlib
import inspect
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from transformers import Cache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

import kvcache
from kvcache.transformers._columns import Columns
from kvcache.transformers._layers import Layer, Views
from kvcache.transformers._routing import Pass, RoutedCache, cache_keyword, current_pass


class StandIn(Cache):  # type: ignore[misc]
    """Its layers have keys and values of the right shape, which take no memory. Others go to the current pass."""

    def __init__(self, layers: list[Layer], rows: int, columns: int) -> None:
        super().__init__(layers=[])
        self.columns, nothing = columns, torch.tensor(torch.nan)
        self.layers = [
            SimpleNamespace(
                keys=nothing.expand(rows, layer.kv_heads, columns, layer.head_size),
                values=nothing.expand(rows, layer.kv_heads, columns, layer.value_size),
            )
            for layer in layers
            if layer.is_cross
        ]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.columns

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        current_pass().update_cross(layer_idx, key_states, value_states)
        return key_states, value_states


@dataclass
class _Encoded(BaseModelOutput):  # type: ignore[misc]
    """Stands for any family's output, whose other fields are None."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


def encoder_width(model: Any) -> int:
    config = model.get_encoder().config
    return int(getattr(config, "hidden_size", None) or config.get_text_config().hidden_size)


def first_pass_inputs(model: Any, cache: RoutedCache, hidden: torch.Tensor, ids: torch.Tensor) -> dict[str, Any]:
    """With these, the decoder computes the keys of the encoder's output, `hidden`."""
    return {
        "encoder_outputs": _Encoded(last_hidden_state=hidden),
        "decoder_input_ids": ids,
        cache_keyword(model): EncoderDecoderCache(cache, StandIn([], 0, 0)),
        "use_cache": True,
    }


def encoded(model: Any, named: dict[str, Any]) -> Any:
    """The encoder's output: the one in a pass's inputs, or else a new one."""
    if named.get("encoder_outputs") is not None:
        return named["encoder_outputs"]
    encoder = model.get_encoder()
    wanted = inspect.signature(encoder.forward).parameters.keys() - {cache_keyword(model), "use_cache"}
    with torch.no_grad():
        return encoder(**{name: named[name] for name in wanted & named.keys()} | {"return_dict": True})


def request_of(hidden: torch.Tensor) -> tuple[list[int], dict[str, Any]]:
    """The prompt and the options that stand for one row of the encoder's output."""
    digest = hashlib.sha256(str(hidden.dtype).encode())
    digest.update(hidden.detach().cpu().contiguous().view(torch.uint8).numpy())
    return [0] * len(hidden), {"media": [kvcache.MediaRange(0, len(hidden), digest.digest())], "is_encoder": True}


class EncoderStep(Pass):
    """A pass over one token of the decoder, of which only the encoder's keys are kept."""

    def __init__(self, model: Any, views: Views, context: Any, batch: kvcache.Batch, columns: Columns) -> None:
        super().__init__(model, 0, 1)
        self.context, self.batch, self.layout = context, batch, columns
        self.views = {layer.slot: views.places[layer.place] for layer in views.kept.layers if layer.is_cross}

    def run(self, hidden: torch.Tensor) -> None:
        cache, ids = RoutedCache(), torch.zeros(len(hidden), 1, dtype=torch.long, device=hidden.device)
        with self.routed(cache):
            self.model.forward(**first_pass_inputs(self.model, cache, hidden, ids))

    def update_cross(self, slot: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        kvcache.write(self.context, self.views[slot], self.batch, self.layout.packed(keys), self.layout.packed(values))

    def attend(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, options: Any
    ) -> torch.Tensor:
        return query.new_zeros(len(query), 1, query.shape[1], value.shape[3])
