"""Turns a model's calls to its cache, its mask and its attention to one object, for one forward pass."""

import contextlib
import contextvars
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from transformers import AttentionInterface, AttentionMaskInterface, Cache

from kvcache.transformers._masks import Mask

IMPLEMENTATION = "kvcache"
CACHE_KEYWORDS = ("cache", "past_key_values")  # the second is that of older versions of Transformers

_current: contextvars.ContextVar["Pass"] = contextvars.ContextVar("kvcache_pass")
_locks: "weakref.WeakKeyDictionary[Any, threading.RLock]" = weakref.WeakKeyDictionary()


class UnsupportedModelError(ValueError):
    """`PagedCache` cannot give this model's exact answer. The message names the model and the reason."""


def refuse(model: Any, reason: str) -> NoReturn:
    raise UnsupportedModelError(f"PagedCache cannot serve {type(model).__name__} ({model.config.model_type}): {reason}")


class Pass:
    """One forward pass over `width` columns of a padded batch, which follow `past` others.

    A *slot* is the index under which the model updates its cache.
    """

    def __init__(self, model: Any, past: int, width: int) -> None:
        self.model, self.past, self.width = model, past, width
        self.slots: set[int] = set()
        self.masks: dict[int, Mask] = {}

    def update(self, slot: int, first: torch.Tensor, second: torch.Tensor) -> None:
        if slot in self.slots:
            refuse(self.model, f"it updates layer {slot} twice in one pass")
        self.slots.add(slot)

    def attend(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Mask, options: Any
    ) -> torch.Tensor:
        """From [row][head][column][channel] to [row][column][head][channel]."""
        raise NotImplementedError

    def columns(self, slot: int) -> int:
        return self.past + (self.width if slot in self.slots else 0)

    @contextlib.contextmanager
    def routed(self, cache: "RoutedCache") -> Iterator[None]:
        # The public setter would reach an image tower's config too.
        configs = (self.model.config, self.model.config.get_text_config(decoder=True))
        with _lock_of(self.model), torch.no_grad():
            usual = [config._attn_implementation_internal for config in configs]
            token = _current.set(self)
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
        if self._pass is None:
            raise ValueError("this PagedCache was made for another model")
        self._pass.update(layer_idx, key_states, value_states)
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0 if self._pass is None else self._pass.columns(layer_idx)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self.get_seq_length() if self._pass is None else self._pass.past

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        return self.get_query_offset() + query_length, 0

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def _serve(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        raise NotImplementedError


class Forward:
    """Stands in for `model.forward` while a cache of that model lives, and hands a cache the passes that name it.

    Hooks would not do: PyTorch runs none after a `KeyboardInterrupt`.
    """

    def __init__(self, model: Any) -> None:
        self.inner, self.was_replaced = model.forward, "forward" in vars(model)
        functools.update_wrapper(self, self.inner, updated=())
        self.names = list(inspect.signature(self.inner).parameters)
        self.lock = _lock_of(model)
        self.caches: set[int] = set()

    @classmethod
    def attach(cls, model: Any, cache: RoutedCache) -> None:
        with _lock_of(model):
            if not isinstance(forward := model.forward, cls):
                forward = cls(model)
            forward.caches.add(id(cache))
            model.forward = forward
            weakref.finalize(cache, forward.detach, model, id(cache))

    def detach(self, model: Any, cache: int) -> None:
        with self.lock:
            self.caches.remove(cache)
            if self.caches or model.forward is not self:
                return
            if self.was_replaced:
                model.forward = self.inner
            else:
                del model.forward

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        inputs = dict(zip(self.names, arguments, strict=False)) | keywords
        with self.lock:  # since a pass changes the config, which other threads read
            for name in CACHE_KEYWORDS:
                if id(inputs.get(name)) in self.caches:
                    return inputs[name]._serve(self.inner, inputs)
            return self.inner(*arguments, **keywords)

    def __reduce__(self) -> Any:
        """A copy of the model gets a plain `forward`."""
        return self.inner.__reduce__()


def _lock_of(model: Any) -> "threading.RLock":
    return _locks.setdefault(model, threading.RLock())


def _current_pass() -> Pass:
    if (current := _current.get(None)) is None:
        raise RuntimeError("another thread took this model's config for a PagedCache: make one before threads share it")
    return current


def _mask(**request: Any) -> torch.Tensor:
    mask = Mask(request)
    _current_pass().masks[mask.placeholder.data_ptr()] = mask
    return mask.placeholder


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    current = _current_pass()
    mask = current.masks.get(attention_mask.data_ptr()) if isinstance(attention_mask, torch.Tensor) else None
    if mask is None:
        refuse(current.model, f"{type(module).__name__} makes or edits its own attention mask")
    return current.attend(module, query, key, value, mask, options), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
