"""kvcache as the cache and the attention of a Hugging Face Transformers model."""

from kvcache.transformers._cache import PagedCache
from kvcache.transformers._routing import UnsupportedModelError

__all__ = ["PagedCache", "UnsupportedModelError"]
