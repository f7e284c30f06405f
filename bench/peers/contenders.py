"""kvcache, ggml and PyTorch behind one interface. Each computes the same causal attention, in many layers."""

import ctypes
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

Array = Any  # of float32
METHODS = ("flash", "flash, grouped", "products, grouped")


@dataclass(frozen=True)
class Shape:
    query_heads: int
    kv_heads: int
    head_size: int
    context: int
    new_tokens: int = 1

    def for_c(self) -> Any:
        return (ctypes.c_int * 5)(*astuple(self))

    def flops(self) -> float:
        return 4 * self.head_size * self.query_heads * self.new_tokens * (self.context - (self.new_tokens - 1) / 2)


class Problem:
    """Random tensors, [head][token][channel]. The peers keep `rotation_bytes` of layers, as kvcache does."""

    def __init__(self, shape: Shape, rotation_bytes: int) -> None:
        random = np.random.default_rng(1)
        self.shape = shape
        self.rotation_bytes = rotation_bytes
        self.keys, self.values = random.standard_normal((2, shape.kv_heads, shape.context, shape.head_size), "f")
        self.queries = random.standard_normal((shape.query_heads, shape.new_tokens, shape.head_size), "f")
        self.checked = sorted({0, shape.new_tokens // 3, shape.new_tokens - 1})
        self.expected = np.stack([self.exact(token) for token in self.checked], axis=1)

    def exact(self, token: int) -> Array:
        shape = self.shape
        seen = shape.context - shape.new_tokens + token + 1
        queries = self.queries[:, token].reshape(shape.kv_heads, -1, shape.head_size).astype(np.float64)
        weights = np.exp(queries @ self.keys[:, :seen].transpose(0, 2, 1) / np.sqrt(shape.head_size))
        return (weights / weights.sum(-1, keepdims=True) @ self.values[:, :seen]).reshape(shape.query_heads, -1)

    def error_of(self, output: Array) -> float:
        found = output.reshape(self.queries.shape)[:, self.checked]
        return float(np.linalg.norm(found - self.expected) / np.linalg.norm(self.expected))


@dataclass
class Contender:
    name: str
    format: str
    seconds: Callable[[], float]  # a layer
    output: Callable[[], Array]  # of the last run, [head][token][channel]
    close: Callable[[], None]
    layer_bytes: float = 0


def pointer(array: Array) -> Any:
    return np.ascontiguousarray(array).ctypes  # which keeps the array alive


def load(file: Path, **results: Any) -> Any:
    library = ctypes.CDLL(str(file))
    for name, result in {"make": ctypes.c_void_p, "seconds": ctypes.c_double, **results}.items():
        getattr(library, name).restype = result
    return library


def read_output(library: Any, handle: Any, rows: int, heads: int, problem: Problem) -> Array:
    """From [row][head][channel]."""
    output = np.empty((rows, heads, problem.shape.head_size), "f")
    library.output(handle, output.ctypes)
    return output.swapaxes(0, 1)


class Kvcache:
    def __init__(self, file: Path) -> None:
        rates = dict.fromkeys(("bytes_per_second", "flops_per_second", "layer_bytes"), ctypes.c_double)
        self.library = load(file, instructions=ctypes.c_char_p, **rates)

    def make(self, problem: Problem, storage: str) -> Contender:
        library, shape = self.library, problem.shape
        tensors = [pointer(tensor.swapaxes(0, 1)) for tensor in (problem.keys, problem.values, problem.queries)]
        handle = ctypes.c_void_p(library.make(storage.encode(), shape.for_c(), *tensors))
        return Contender(
            f"kvcache {storage}",
            storage,
            lambda: library.seconds(handle),
            lambda: read_output(library, handle, shape.new_tokens, shape.query_heads, problem),
            lambda: library.destroy(handle),
            library.layer_bytes(handle),
        )


class Ggml:
    ways = tuple(product(("f16", "bf16", "f32", "q8_0", "q4_0"), METHODS))

    def __init__(self, file: Path, threads: int) -> None:
        self.library = load(file, version=ctypes.c_char_p)
        self.name = f"ggml {self.library.version().decode()}"
        self.threads = threads

    def make(self, problem: Problem, storage: str, method: str) -> Contender:
        library, shape = self.library, problem.shape
        is_flash, is_grouped = "flash" in method, "grouped" in method
        handle = ctypes.c_void_p(library.make(storage.encode(), is_flash, is_grouped, shape.for_c(), self.threads))
        tensors = (problem.keys, problem.values if is_flash else problem.values.swapaxes(1, 2), problem.queries)
        library.fill(handle, *map(pointer, tensors), ctypes.c_size_t(problem.rotation_bytes))
        heads = (shape.kv_heads if is_grouped else shape.query_heads) if is_flash else 1
        return Contender(
            f"ggml {storage}, {method}",
            storage,
            lambda: library.seconds(handle),
            lambda: read_output(library, handle, shape.new_tokens * shape.query_heads // heads, heads, problem),
            lambda: library.destroy(handle),
        )


class Pytorch:
    ways = tuple(product(("f16", "bf16", "f32"), METHODS))

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        self.name = f"PyTorch {torch.__version__.split('+')[0]}"

    def make(self, problem: Problem, storage: str, method: str) -> Contender:
        shape = problem.shape
        dtype = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}[storage]
        layer = torch.from_numpy(np.stack([problem.keys, problem.values])).to(dtype).unsqueeze(1)
        count = problem.rotation_bytes // layer.nbytes + 1
        # NumPy asks for huge pages.
        memory = torch.from_numpy(np.empty(count * layer.nbytes, np.uint8)).view(dtype).view(count, *layer.shape)
        layers = [each.unbind() for each in memory.copy_(layer)]
        heads = shape.kv_heads if "grouped" in method else shape.query_heads
        queries = torch.from_numpy(problem.queries).to(dtype).reshape(1, heads, -1, shape.head_size)
        future = torch.full((shape.new_tokens, shape.context), -torch.inf).triu(shape.context - shape.new_tokens + 1)
        mask = None if shape.new_tokens == 1 else future.repeat(shape.query_heads // heads, 1).to(dtype)
        scaled = queries * shape.head_size**-0.5
        outputs: list[Any] = []

        def attend(keys: Any, values: Any) -> Any:
            if "flash" in method:
                return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True)
            logits = scaled @ keys.mT
            return (logits if mask is None else logits.add_(mask)).softmax(-1) @ values

        def seconds() -> float:
            layers.append(layers.pop(0))
            chosen = layers if shape.new_tokens == 1 else layers[:1]
            start = time.perf_counter()
            for keys, values in chosen:
                outputs[:] = [attend(keys, values)]
            return (time.perf_counter() - start) / len(chosen)

        return Contender(
            f"PyTorch {storage}, {method}", storage, seconds, lambda: outputs[0].float().numpy(), layers.clear
        )
