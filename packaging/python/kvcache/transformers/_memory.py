"""How large a pool to make when the caller does not say."""

import contextlib
import os
from pathlib import Path

import torch

import kvcache

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _kibibytes(path: str, field: str) -> int:
    return int(Path(path).read_text().split(field + ":")[1].split()[0]) << 10


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0])
    try:
        free, held = _kibibytes("/proc/meminfo", "MemAvailable"), _kibibytes("/proc/self/status", "VmRSS")
    except (OSError, IndexError):  # other systems do not say what is free
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 if hasattr(os, "sysconf") else 4 << 30
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            free = min(free, max(int(Path(path).read_text()) - held, 0))
    return free


def default_pool_bytes(shape: kvcache.ModelShape, storage: str, context: int, device: torch.device) -> int:
    """Room for eight whole contexts, or 256K tokens if more, and 256 states, but at most half of the free memory."""
    tokens = min(max(8 * context, 1 << 18), 1 << 22)
    size = kvcache.size_of_context(shape, tokens, storage=storage)
    wanted = size.bytes_per_token * tokens + size.index_bytes + 256 * size.state_bytes
    return min(wanted, kvcache.pool_that_fits(shape, free_bytes(device) // 2, storage=storage))
