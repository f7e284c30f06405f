"""Turns a model's calls to its cache, its mask and its attention to one object, for one forward pass."""

import contextlib
import contextvars
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from transformers import AttentionInterface, AttentionMaskInterface, Cache

from kvcache.transformers._masks import Mask, Reach
from kvcache.transformers._states import StateName, States

IMPLEMENTATION = "kvcache"
CACHE_KEYWORDS = ("cache", "past_key_values")  # the second is that of older versions of Transformers

_current: contextvars.ContextVar["Pass"] = contextvars.ContextVar("kvcache_pass")
_locks: "weakref.WeakKeyDictionary[Any, threading.RLock]" = weakref.WeakKeyDictionary()


class UnsupportedModelError(ValueError):
    """`PagedCache` cannot give this model's exact answer. The message names the model and the reason."""


def refuse(model: Any, reason: str) -> NoReturn:
    raise UnsupportedModelError(f"PagedCache cannot serve {type(model).__name__} ({model.config.model_type}): {reason}")


def cache_keyword(model: Any) -> str:
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in CACHE_KEYWORDS if name in parameters), None) or refuse(
        model, "its forward pass takes no cache"
    )


class Pass:
    """One forward pass over `width` columns of a padded batch, which follow `past` others.

    A *slot* is the index under which the model updates its cache.
    """

    def __init__(self, model: Any, past: int, width: int) -> None:
        self.model, self.past, self.width = model, past, width
        self.slots: set[int] = set()
        self.masks: dict[int, Mask] = {}
        self.has_dense_masks = False
        self.states = States()
        self.usual = ""
        """The implementation of attention that the pass stands in for."""

    def update(self, slot: int, first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if slot in self.slots:
            refuse(self.model, f"it updates layer {slot} twice in one pass")
        self.slots.add(slot)
        return first, second

    def update_cross(self, slot: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        refuse(self.model, f"layer {slot} computes the encoder's keys again")

    def update_stream(
        self, slot: int, name: str, entries: torch.Tensor, counts: torch.Tensor, size: int
    ) -> torch.Tensor:
        """Takes the entries of the groups of `size` tokens that the pass touches, and returns all: [row][entry].

        `counts` is [row][column]: the tokens before the pass, and then up to each of its columns.
        """
        raise NotImplementedError

    def attend(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, options: Any
    ) -> torch.Tensor:
        """From [row][head][column][channel] to [row][column][head][channel]."""
        raise NotImplementedError

    def columns(self, slot: int) -> int:
        return self.past + (self.width if slot in self.slots else 0)

    def offset(self) -> int:
        return self.past

    def mask_of(self, module: Any, mask: Any) -> Mask:
        """The request behind a placeholder."""
        request = self.masks.get(mask.data_ptr()) if isinstance(mask, torch.Tensor) else None
        return request or refuse(self.model, f"{type(module).__name__} makes or edits its own attention mask")

    def mask_before_more_keys(self, module: Any, mask: torch.Tensor, reach: Reach) -> None:
        """Checks that a mask begins with a copy of a plain placeholder, which is all NaN."""
        front, rest = mask.tensor_split([self.past + self.width], -1)
        is_known = all(each.is_plain and each.plain_reach() == reach for each in self.masks.values())
        if not (is_known and front.isnan().all() and not rest.isnan().any()):
            refuse(self.model, f"{type(module).__name__} makes or edits its own attention mask")

    @contextlib.contextmanager
    def routed(self, cache: "RoutedCache") -> Iterator[None]:
        # The public setter would reach an image tower's config too.
        whole = self.model.config
        is_paired = whole.is_encoder_decoder
        configs = (whole, self.model.get_decoder().config if is_paired else whole.get_text_config(decoder=True))
        with _lock_of(self.model), torch.no_grad():
            usual = [config._attn_implementation_internal for config in configs]
            self.usual, token = usual[-1], _current.set(self)
            try:
                cache._pass = self
                for config in configs:
                    config._attn_implementation_internal = IMPLEMENTATION
                yield
            finally:
                for config, implementation in zip(configs, usual, strict=True):
                    config._attn_implementation_internal = implementation
                cache._pass = None
                _current.reset(token)


class Prompt(NamedTuple):
    """What `generate` was given. If it is not whole, its mask also covers the columns that the cache holds."""

    columns: int = 0
    is_whole: bool = True
    is_embedded: bool = False

    @classmethod
    def of(cls, first: Any, named: dict[str, Any]) -> "Prompt":
        given: list[Any] = [first, *map(named.get, ("input_ids", "inputs_embeds", "attention_mask"))]
        *widths, masked = (each.shape[1] if getattr(each, "ndim", 0) > 1 else 0 for each in given)
        return cls(max(*widths, masked), masked <= max(widths), named.get("inputs_embeds") is not None)


class RoutedCache(Cache):  # type: ignore[misc]
    """Holds no tensors: `update` returns what it is given, and the pass's attention reads the pool."""

    def __init__(self) -> None:
        super().__init__(layers=[])
        self._pass: Pass | None = None

    def __bool__(self) -> bool:
        return True

    @property
    def is_initialized(self) -> bool:
        return self.get_query_offset() > 0

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._running().update(layer_idx, key_states, value_states)

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor | None:
        return self._running().states.get(StateName("recurrent", layer_idx, state_idx))

    def update_recurrent_state(
        self, recurrent_states: Any, layer_idx: int, state_idx: int = 0, **_: Any
    ) -> torch.Tensor:
        return self._running().states.update_recurrent(StateName("recurrent", layer_idx, state_idx), recurrent_states)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor | None:
        return self._running().states.get(StateName("convolution", layer_idx, state_idx))

    def update_conv_state(
        self,
        conv_states: torch.Tensor,
        layer_idx: int,
        state_idx: int = 0,
        conv_kernel_size: int | None = None,
        **_: Any,
    ) -> torch.Tensor:
        name = StateName("convolution", layer_idx, state_idx)
        return self._running().states.update_convolution(name, conv_states, conv_kernel_size)

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        refuse(self._running().model, "it takes states from its cache's layers, and not as in Transformers 5.27")

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        pass

    def is_recording_past(self, layer_idx: int) -> bool:
        return self.get_recurrent_states_to_keep() > 0

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0 if self._pass is None else self._pass.states.stepwise

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> torch.Tensor | None:
        return self._running().states.get(StateName("tail", layer_idx, name))

    def update_compressed_states(
        self,
        states: torch.Tensor,
        layer_idx: int,
        attention_mask: torch.Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: torch.Tensor | None = None,
        groups: torch.Tensor | None = None,
    ) -> torch.Tensor:
        running, counts = self._running(), attention_mask[:, -query_length - 1 :]
        if tail is not None:
            running.states.update_tail(StateName("tail", layer_idx, name), tail, groups, counts, group_size)
        return running.update_stream(layer_idx, name, states, counts, group_size)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0 if self._pass is None else self._pass.columns(layer_idx)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self.get_seq_length() if self._pass is None else self._pass.offset()

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        return self.get_query_offset() + query_length, 0

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def _running(self) -> Pass:
        if self._pass is None:
            raise ValueError("this PagedCache was made for another model")
        return self._pass

    def _expect(self, prompt: Prompt | None) -> None:
        raise NotImplementedError

    def _serve(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _Method:
    """Stands in for a method of a model while a cache of that model lives."""

    name: str

    def __init__(self, model: Any) -> None:
        self.inner, self.was_replaced = getattr(model, self.name), self.name in vars(model)
        functools.update_wrapper(self, self.inner, updated=())
        self.names = list(inspect.signature(self.inner).parameters)
        self.lock = _lock_of(model)
        self.caches: set[int] = set()

    @classmethod
    def attach(cls, model: Any, cache: RoutedCache) -> None:
        if not hasattr(model, cls.name):
            return
        with _lock_of(model):
            if not isinstance(method := getattr(model, cls.name), cls):
                method = cls(model)
            method.caches.add(id(cache))
            setattr(model, cls.name, method)
            weakref.finalize(cache, method.detach, model, id(cache))

    def detach(self, model: Any, cache: int) -> None:
        with self.lock:
            self.caches.remove(cache)
            if self.caches or getattr(model, self.name) is not self:
                return
            if self.was_replaced:
                setattr(model, self.name, self.inner)
            else:
                delattr(model, self.name)

    def cache_in(self, inputs: dict[str, Any]) -> RoutedCache | None:
        return next((inputs[name] for name in CACHE_KEYWORDS if id(inputs.get(name)) in self.caches), None)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    def __reduce__(self) -> Any:
        """A copy of the model gets the plain method."""
        return self.inner.__reduce__()


class Forward(_Method):
    """Hands a cache the passes that name it. Hooks would not do: PyTorch runs none after a `KeyboardInterrupt`."""

    name = "forward"

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        inputs = dict(zip(self.names, arguments, strict=False)) | keywords
        with self.lock:  # since a pass changes the config, which other threads read
            cache = self.cache_in(inputs)
            return self.inner(*arguments, **keywords) if cache is None else cache._serve(self.inner, inputs)


class Generate(_Method):
    """Tells a cache of the prompt, whose mask the passes may never get, and of the call's end, even if it fails."""

    name = "generate"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.has_encoder = model.config.is_encoder_decoder

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if (cache := self.cache_in(keywords)) is None:
            return self.inner(*arguments, **keywords)
        first = arguments[0] if arguments else keywords.get("inputs")
        try:
            cache._expect(None if self.has_encoder else Prompt.of(first, keywords))
            return self.inner(*arguments, **keywords)
        finally:
            cache._expect(None)


class Positions(_Method):
    """Tells a cache of the prompt before it is numbered, also in a `generate` that was bound before there was one."""

    name = "_prepare_position_ids_for_generation"

    def __call__(self, inputs_tensor: torch.Tensor, model_kwargs: dict[str, Any]) -> Any:
        if (cache := self.cache_in(model_kwargs)) is not None:
            cache._expect(Prompt.of(inputs_tensor, model_kwargs))
        return self.inner(inputs_tensor, model_kwargs)


def _lock_of(model: Any) -> "threading.RLock":
    return _locks.setdefault(model, threading.RLock())


def current_pass() -> Pass:
    if (current := _current.get(None)) is None:
        raise RuntimeError("another thread took this model's config for a PagedCache: make one before threads share it")
    return current


def _mask(**request: Any) -> torch.Tensor:
    mask = Mask(request, current_pass().has_dense_masks)
    current_pass().masks[mask.placeholder.data_ptr()] = mask
    return mask.placeholder


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    return current_pass().attend(module, query, key, value, attention_mask, options), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
