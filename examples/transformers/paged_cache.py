"""`PagedCache` is part of the Python package, which `pip install .` at the root of the repository installs."""

from kvcache.transformers import PagedCache

__all__ = ["PagedCache"]
