"""A paged KV cache for LLM inference. The calls are those of the C++ library, and tensors are passed by DLPack."""

from pathlib import Path as _Path
from typing import TYPE_CHECKING

from kvcache import _core
from kvcache._core import *  # noqa: F403

__version__: str = _core.version


def get_include() -> str:
    """The folder to put on a compiler's include path, for `<kvcache/kvcache.hpp>`."""
    return str(_Path(_core.__file__).parent / "include")


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for component, names in _NAMES.items():
            if name in names:
                raise AttributeError(f"kvcache.{name} is missing: {_core.why_missing(component)}")
        raise AttributeError(f"module 'kvcache' has no attribute '{name}'")


_NAMES = {
    "tiers": ("Tiers", "ModelIdentity", "HostStore", "DiskStore", "StoreError", "save_sequence", "restore_sequence"),
    "remote": ("RemoteStore",),
    "cuda": ("CudaContext", "CudaError"),
}
