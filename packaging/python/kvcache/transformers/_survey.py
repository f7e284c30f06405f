"""Finds what each of a model's layers keeps, and refuses what the pool cannot hold.

The config says what kind a layer is, as it does to the stock cache. Each family derives its shapes in its own way, so
those are watched in a pass over a few tokens.
"""

import inspect
import weakref
from dataclasses import replace
from typing import Any, NoReturn

import torch
from transformers import DynamicCache
from transformers.masking_utils import bidirectional_mask_function

from kvcache.transformers._attention import attend_by_model, choice_of, own_attention, refuse_dropout, says_causal
from kvcache.transformers._encoder import encoder_width, first_pass_inputs
from kvcache.transformers._latent import Expansion, relative_error
from kvcache.transformers._layers import Description, Layer, State, Stream
from kvcache.transformers._masks import Mask, Reach
from kvcache.transformers._routing import Pass, RoutedCache, UnsupportedModelError, cache_keyword, refuse
from kvcache.transformers._softmax import grouped_product
from kvcache.transformers._states import StateName

_SERVED_LAYERS = (
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "DynamicCompressedLayer",
    "DynamicSlidingWindowCompressedLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)
_KNOWN_TENSORS = ("s_aux", "sinks", "position_bias", "indices", "block_indices")
_PASSING_TENSORS = ("position_ids", "cache_position")
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_OWN_CODE = "it runs only with its own code for attention"
_ENCODER_COLUMNS = 5
_LONGEST_STEPWISE = 256  # A layer holds the state after each of these tokens at once.
_LEAST_ROTARY = 8  # A latent without a rotary part is stored with so many zeros.


class Trial(Pass):
    """A pass over a few tokens of text, in which each attends only to itself."""

    def run(self, positions: list[list[int]] | None) -> torch.Tensor:
        """With None, the model numbers one row itself."""
        model, cache = self.model, RoutedCache()
        ids = model.config.get_text_config(decoder=True).vocab_size // 2 + torch.arange(self.width)
        ids = ids.repeat(len(positions) if positions else 1, 1).to(model.device)
        inputs = {"input_ids": ids, cache_keyword(model): cache, "use_cache": True}
        if positions and _takes_positions(model):
            inputs["position_ids"] = torch.tensor(positions, device=model.device)
        try:
            if model.config.is_encoder_decoder:
                shape = (len(ids), _ENCODER_COLUMNS, encoder_width(model))
                hidden = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(model.device, model.dtype)
                inputs = first_pass_inputs(model, cache, hidden, ids)
            with self.routed(cache):
                output: torch.Tensor = model.forward(**inputs, return_dict=True)[0]
        except (UnsupportedModelError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            refuse(model, f"a pass over {self.width} tokens of text failed with {type(error).__name__}: {error}")
        return output

    def update_stream(
        self, slot: int, name: str, entries: torch.Tensor, counts: torch.Tensor, size: int
    ) -> torch.Tensor:
        return entries

    def attend(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, options: Any
    ) -> torch.Tensor:
        own_values = value[:, :, : self.width].repeat_interleave(query.shape[1] // value.shape[1], 1)
        return own_values[:, :, -query.shape[2] :].transpose(1, 2).contiguous()


class Survey(Trial):
    """A trial that notes the layers."""

    def __init__(self, model: Any, positions: list[list[int]], gives_them: bool = True) -> None:
        super().__init__(model, 0, len(positions[0]))
        self.kept = Description(model.device, model.dtype)
        self.layers = self.kept.layers
        self.queries: list[torch.Tensor] = []
        self.reaches = _reaches(model)
        self.updates: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.crossing: tuple[int, torch.Tensor, torch.Tensor] | None = None
        self.attributes = _tensor_attributes(model)
        self.check(self.run(positions if gives_them else None))
        self.kept.states = {name: State(tuple(each.shape[1:]), each.dtype) for name, each in self.states.latest.items()}
        first = [*self.queries, *self.states.latest.values()][0]
        self.kept.device, self.kept.dtype = first.device, first.dtype

    def check(self, output: torch.Tensor) -> None:
        model, states = self.model, self.states.latest.values()
        own = [layer for layer in self.layers if not layer.is_cross]
        has_changed = any(self.attributes.get(name) is not each for name, each in _tensor_attributes(model).items())
        if not states and (getattr(model, "_is_stateful", False) or (has_changed and len(own) < len(self.reaches))):
            refuse(model, "it keeps a recurrent state outside its cache")
        if not (own or states) or self.slots != {layer.slot for layer in own}:
            refuse(model, "its layers do not call Transformers' AttentionInterface")
        if not output.isfinite().all():
            refuse(model, "it computes with its attention mask, or its output is not finite")
        if len({layer.is_latent for layer in self.layers}) > 1:
            refuse(model, "only some of its layers are latent")
        if len(devices := {str(each.device) for each in (*self.queries, *states)}) > 1:
            refuse(model, f"its layers are on several devices: {', '.join(sorted(devices))}")
        if any(len(state) != len(output) for state in states):
            refuse(model, "it keeps a state that has no row for each sequence")
        if model.config.is_encoder_decoder:
            if [layer.slot for layer in self.layers if layer.is_cross] != list(range(len(own))):
                refuse(model, "its layers do not each keep the encoder's keys in an EncoderDecoderCache")
            if states or self.kept.streams:
                refuse(model, "its decoder has an encoder's keys beside a state or index keys")

    def columns(self, slot: int) -> int:
        self.kept.counts_columns |= bool(self.slots)
        return super().columns(slot)

    def offset(self) -> int:
        self.kept.counts_columns |= bool(self.slots)
        return super().offset()

    def update(self, slot: int, first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        self.updates[slot] = (first.clone(), second.clone())
        return super().update(slot, first, second)

    def update_cross(self, slot: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        self.crossing = (slot, keys.clone(), values.clone())

    def update_stream(
        self, slot: int, name: str, entries: torch.Tensor, counts: torch.Tensor, size: int
    ) -> torch.Tensor:
        if (slot, name) in self.kept.streams or entries.shape[1:-1] != (-(-self.width // size),):
            refuse(self.model, f"layer {slot} does not store one {name} key for each {size} tokens")
        if entries.dtype not in _DTYPES:
            refuse(self.model, f"the {name} keys of layer {slot} are of {entries.dtype}")
        self.kept.streams[slot, name] = Stream(entries.shape[2], size)
        return entries

    def attend(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, options: Any
    ) -> torch.Tensor:
        refuse_dropout(options)
        if self.is_aside(module, mask, options):
            self.kept.asides.add(type(module))
            return attend_by_model(module, query, key, value, None, options)
        for name, option in options.items():
            if isinstance(option, torch.Tensor) and name not in _KNOWN_TENSORS + _PASSING_TENSORS:
                self.refuse_layer(f"passes `{name}` to its attention")
        if query.dtype not in _DTYPES:
            self.refuse_layer(f"computes in {query.dtype}, and not in float32, float16 or bfloat16")
        if (sinks := options.get("sinks")) is not None and sinks.shape != (*query.shape[:3], 1):
            self.refuse_layer("has `sinks` that are not one for each query")
        if not _shares_attention(self.model):
            self.check_own_code(module, query, key, value, options)
        if self.crossing is None:
            self.layers.append(self.own_layer(module, query, key, value, mask, options))
        else:
            self.layers.append(self.cross_layer(module, query, key, value, mask, *self.crossing))
        self.queries.append(query.clone())
        self.crossing = None
        return super().attend(module, query, key, value, mask, options)

    def is_aside(self, module: Any, mask: Any, options: Any) -> bool:
        has_new_keys = self.crossing is not None or self.slots != {layer.slot for layer in self.layers}
        is_causal = says_causal(module, options)
        return mask is None and not has_new_keys and not is_causal and own_attention(module) is not None

    def own_layer(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, options: Any
    ) -> Layer:
        layer = self.layer_of(module, query, key[:, :, : self.width], value[:, :, : self.width])
        if layer is None or self.needs_all_keys(layer, module, key, mask, options):
            return self.gathered_layer(layer, module, query, key, mask, options)
        if layer.slot >= len(self.reaches) and key.shape[2] == self.width and mask is not None:
            request = self.masks.get(mask.data_ptr())  # The config does not tell of this slot, as when layers loop.
            layer = replace(layer, reach=request.plain_reach()) if request and request.is_plain else layer
        bias, choice = options.get("position_bias"), choice_of(module, options)
        if bias is not None and (bias.shape[2:] != (self.width, self.width) or layer.is_latent):
            self.refuse_layer("has a `position_bias` that is not one number for each query and stored key")
        if key.shape[2] != self.width:
            others = (bias, choice, options.get("sinks"), options.get("softcap"))
            is_alone = all(each is None for each in others) and not layer.is_latent
            if not is_alone or getattr(mask, "shape", ())[3:] != (key.shape[2],):
                self.refuse_layer("attends to other keys than those of its tokens")
            self.mask_before_more_keys(module, mask, layer.reach)
        elif choice is not None:
            self.check_choice(*choice, mask, layer)
        else:
            self.check_mask(self.mask_of(module, mask), layer.reach, len(query))
        self.kept.counts_columns |= bias is not None
        return replace(layer, has_bias=bias is not None, has_more_keys=key.shape[2] != self.width)

    def needs_all_keys(self, layer: Layer, module: Any, key: torch.Tensor, mask: Any, options: Any) -> bool:
        if any(each.is_gathered and each.place == layer.keys_from for each in self.layers):
            return True
        if self.model.config.is_encoder_decoder and any(layer.reach):  # The encoder's keys would leave the window too.
            return True
        has_own_mask = isinstance(mask, torch.Tensor) and mask.data_ptr() not in self.masks
        return has_own_mask and key.shape[2] == self.width and choice_of(module, options) is None

    def gathered_layer(
        self, layer: Layer | None, module: Any, query: torch.Tensor, key: torch.Tensor, mask: Any, options: Any
    ) -> Layer:
        """`layer` is None if the model changes its keys or values after it has cached them."""
        own = [each for each in self.layers if not each.is_cross]
        new_slots = self.slots - {each.slot for each in own}
        sources = [each for each in own if each.is_gathered and each.keys_from is None]
        is_plain = choice_of(module, options) is None and not hasattr(module, "kv_b_proj")
        if not (is_plain and own_attention(module) and (len(new_slots) == 1 or (sources and not new_slots))):
            reason = "attends to keys or values that are not those in its cache"
            self.refuse_layer(reason if layer is None else "makes or edits its own attention mask")
        if key.shape[2] != self.width or getattr(mask, "shape", ())[2:] != (self.width, self.width):
            self.refuse_layer("attends to other keys than those of its tokens, or has no mask for them")
        self.kept.counts_columns = True
        if not new_slots:  # It takes no memory, and the model hands it the keys.
            return replace(sources[-1], place=len(own), keys_from=sources[-1].place)
        first, second = self.updates[slot := new_slots.pop()]
        if first.shape[:3] != second.shape[:3] or first.shape[2] != self.width or first.ndim != 4:
            self.refuse_layer("does not cache a key and a value for each head and token")
        heads = first.shape[1]
        query_heads = heads if query.shape[1] % heads else query.shape[1]
        return Layer(slot, len(own), query_heads, heads, first.shape[3], second.shape[3], is_gathered=True)

    def layer_of(self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Layer | None:
        own = [layer for layer in self.layers if not layer.is_cross]
        owners = {layer.slot: layer.place for layer in own if layer.keys_from is None}
        heads = query.shape[1]
        for slot, (first, second) in reversed(self.updates.items()):
            source, reach = owners.get(slot), self.reaches[slot] if slot < len(self.reaches) else Reach()
            if torch.equal(first, key) and torch.equal(second, value):
                return Layer(slot, len(own), heads, key.shape[1], key.shape[3], value.shape[3], reach, False, source)
            if first.shape[1] == 1 and hasattr(module, "kv_b_proj"):
                latent, rotary = first.shape[3], second.shape[3] or _LEAST_ROTARY
                error = Expansion(module, heads, latent, value).error(first, second, key, value)
                if error < (1e-2 if query.dtype == torch.float32 else 5e-2):
                    return Layer(slot, len(own), heads, 1, latent + rotary, latent, reach, True, source)
        return None

    def cross_layer(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: Any,
        slot: int,
        *stored: torch.Tensor,
    ) -> Layer:
        if key.shape[2] == self.width + _ENCODER_COLUMNS:
            self.refuse_layer("has one softmax over its own keys and the encoder's")
        if not (torch.equal(stored[0], key) and torch.equal(stored[1], value) and key.shape[2] == _ENCODER_COLUMNS):
            self.refuse_layer("attends to keys or values that are not those of the encoder's output")
        if mask is not None and self.mask_of(module, mask).request["mask_function"] is not bidirectional_mask_function:
            self.refuse_layer("does not see all of the encoder's output")
        sizes = (query.shape[1], key.shape[1], key.shape[3], value.shape[3])
        for own in self.layers:
            if (own.slot, own.query_heads, own.kv_heads, own.head_size, own.value_size) == (slot, *sizes):
                return Layer(slot, own.place, *sizes, is_cross=True)
        self.refuse_layer("has other heads for the encoder's keys than for its own")

    def check_own_code(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: Any
    ) -> None:
        """It must do no more than its options say, with small logits and with large ones."""
        own_code = own_attention(module) or refuse(self.model, _OWN_CODE)
        bias, sinks = options.get("position_bias"), options.get("sinks")
        for queries in (query, 64 * query):
            logits = grouped_product(queries, key.mT) * (options.get("scaling") or query.shape[3] ** -0.5)
            logits = logits if bias is None else logits + bias
            weights = (logits if sinks is None else torch.cat([logits, sinks], -1)).softmax(-1)[..., : key.shape[2]]
            found = own_code(module, queries.float(), key.float(), value.float(), None, **options)[0]
            if not relative_error(found.transpose(1, 2), grouped_product(weights, value)) < 1e-3:
                refuse(self.model, _OWN_CODE)

    def check_choice(self, indices: torch.Tensor, run: int, mask: Any, layer: Layer) -> None:
        if run < 1 or indices.ndim != 4 or indices.shape[1] not in (1, layer.kv_heads):
            self.refuse_layer("chooses neither tokens nor blocks of a known size, for all heads or each KV head")
        self.kept.counts_columns |= run > 1
        if mask is not None:  # then it must only say the same again
            runs = torch.arange(self.width, device=indices.device) // run
            chosen = (indices[..., None] == runs).any(-2)[:, :1]
            if not torch.equal(mask[:, :1] == 0, chosen) or not torch.equal(chosen, chosen.tril()):
                self.refuse_layer("has a mask that is not its causal choice of keys")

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


_described: "weakref.WeakKeyDictionary[Any, tuple[Any, Description]]" = weakref.WeakKeyDictionary()


def describe(model: Any, stamp: Any) -> Description:
    """It runs the model only if that has changed, as its config or `stamp` shows."""
    state = (stamp, model.training, repr(model.config.to_dict()))
    if model not in _described or _described[model][0] != state:
        survey = Survey(model, positions := [[0, 1, 2]])
        kept = survey.kept
        if kept.layers and _takes_positions(model) and not model.config.is_encoder_decoder:
            pairs = zip(Survey(model, positions, gives_them=False).queries, survey.queries, strict=True)
            kept.has_own_positions = any(relative_error(*pair) > 1e-2 for pair in pairs)
        if any(name.kind == "recurrent" for name in kept.states) and not _goes_on_from_states(model, kept, 0):
            kept.longest_continuation = _LONGEST_STEPWISE if _goes_on_from_states(model, kept, 2) else 1
        _described[model] = (state, kept)
    return _described[model][1]


def _goes_on_from_states(model: Any, kept: Description, stepwise: int) -> bool:
    """Whether a pass over two tokens takes in the recurrent states that it is given, here NaN."""

    def read(name: StateName) -> torch.Tensor | None:
        if (state := kept.states.get(name)) is None or name.kind == "tail":
            return None
        fill = torch.nan if name.kind == "recurrent" else 0
        return torch.full((1, *state.shape), fill, dtype=state.dtype, device=kept.device)

    trial = Trial(model, 0, 2)
    trial.states.read, trial.states.stepwise = read, stepwise
    return bool(trial.run([[0, 1]]).isnan().any())


def _takes_positions(model: Any) -> bool:
    return "position_ids" in inspect.signature(model.forward).parameters


def _tensor_attributes(model: Any) -> dict[tuple[str, str], torch.Tensor]:
    """Those that are neither parameters nor buffers."""
    found = ((path, name, each) for path, module in model.named_modules() for name, each in vars(module).items())
    return {(path, name): each for path, name, each in found if isinstance(each, torch.Tensor)}


def _reaches(model: Any) -> list[Reach]:
    """For each slot, from the layers of the stock cache."""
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
    has_attention = not layers or any(hasattr(layer, "keys") for layer in layers)
    if has_attention and not _shares_attention(model) and own_attention(model) is None:
        refuse(model, _OWN_CODE)
    return reaches


def _shares_attention(model: Any) -> bool:
    """A model that runs on any shared implementation has told the interface all that its attention does."""
    kinds = ("sdpa", "flash_attn", "flex_attn", "attention_backend")
    return any(getattr(model, f"_supports_{name}", False) for name in kinds)
