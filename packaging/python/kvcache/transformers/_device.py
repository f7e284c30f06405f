"""All that differs between the CPU and CUDA: where kernels run."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

import kvcache


class Cpu:
    backend = "cpu"

    def __init__(self) -> None:
        self.context = kvcache.CpuContext()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Inside this, `context` has PyTorch's threads."""
        if self.context.threads() != (threads := torch.get_num_threads()):
            shared = kvcache.CpuContext()
            self.context = shared if shared.threads() == threads else kvcache.CpuContext(threads)
        yield

    def prepare(self, pool: kvcache.Cache) -> kvcache.Batch:
        return pool.prepare()


class Cuda:
    backend = "cuda"

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.current_stream(device)
        with torch.cuda.device(device):
            self.context: Any = kvcache.CudaContext(self.stream.cuda_stream)  # type: ignore[attr-defined,unused-ignore]

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Inside this, the device is current, and `context` has PyTorch's current stream."""
        with torch.cuda.device(self.device):
            if (stream := torch.cuda.current_stream(self.device)) != self.stream:
                stream.wait_stream(self.stream)
                self.stream = stream
                self.context.set_stream(stream.cuda_stream)
            yield

    def prepare(self, pool: kvcache.Cache) -> kvcache.Batch:
        return pool.prepare(self.stream.cuda_stream)
