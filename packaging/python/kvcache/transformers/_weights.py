"""Tells one model's weights from another's, so that keys are never reused across them."""

import hashlib
import json
from typing import Any

import torch


def stamp(model: Any) -> list[Any]:
    """Changes when PyTorch moves or edits a weight, or a module or an adapter is switched. It reads none of them."""
    marks: list[Any] = []
    for module in model.modules():
        marks.append(type(module))
        marks += [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in _saved(module)]
        if "_active_adapter" in vars(module):  # a layer of PEFT's
            marks.append(_adapters(module))
    return marks


def digest(model: Any) -> str:
    """Of the config and of every weight, for keys that outlive the process."""
    config = {name: value for name, value in model.config.to_dict().items() if not name.startswith("_")}
    adapters = [_adapters(module) for module in model.modules() if "_active_adapter" in vars(module)]
    fields = hashlib.sha256(json.dumps([config, adapters], sort_keys=True, default=str).encode())
    for name, tensor in model.state_dict().items():
        if type(tensor) is not torch.Tensor or tensor.is_meta:
            raise ValueError(f"the bytes of {name} cannot be read, so cache_dir needs an `identity` for the weights")
        fields.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        fields.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return fields.hexdigest()


def _saved(module: Any) -> list[torch.Tensor]:
    """Its part of a `state_dict`. A router's bias and quantized weights may be buffers."""
    buffers = (each for name, each in module._buffers.items() if name not in module._non_persistent_buffers_set)
    return [each for each in (*module._parameters.values(), *buffers) if each is not None]


def _adapters(module: Any) -> str:
    return repr(
        [vars(module).get(name) for name in ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")]
    )
