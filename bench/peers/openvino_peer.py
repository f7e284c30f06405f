"""OpenVINO's PagedAttention as a contender. It has no public constructor, and its inputs change between versions."""

import time
from typing import Any

import numpy as np
import openvino as ov
from contenders import Array, Contender, Problem, Shape

BLOCK_SIZE = 32  # the only one that its CPU plugin takes
CACHES = ("key_cache.0", "value_cache.0")
FILL_TOKENS = 1024


def attention_model(shape: Shape) -> Any:
    """One operator, with every optional feature turned off."""
    parameters = []

    def given(name: str, dimensions: list[int], element: Any = ov.Type.i32) -> Any:
        parameters.append(ov.opset13.parameter(dimensions, element, name=name))
        parameters[-1].output(0).set_names({name})
        return parameters[-1]

    def empty(element: Any = np.int32, rank: int = 1) -> Any:
        return ov.opset13.constant(np.empty((0,) * rank, element))

    off = ov.opset13.constant(np.int32(0))
    inputs = [
        given("queries", [-1, shape.query_heads * shape.head_size], ov.Type.f32),
        *(given(name, [-1, shape.kv_heads * shape.head_size], ov.Type.f32) for name in ("keys", "values")),
        *(given(name, [-1, -1, -1, -1], ov.Type.dynamic) for name in CACHES),
        *(given(name, [-1]) for name in ("past_lengths", "token_starts", "blocks", "block_starts")),
        ov.opset13.constant(np.float32(shape.head_size**-0.5)),
        off,  # sliding window
        empty(np.float32),  # ALiBi
        given("longest", []),
        *(empty(), empty(), empty(), empty(np.float32)),  # scores and rotated blocks
        *(empty(np.float32), off, off),  # sparse attention
        empty(np.float32, 4),  # sinks
        *(off, empty(), empty(), empty()),  # eviction
        *(empty(), empty(np.uint8), empty()),  # other masks
    ]
    node = ov.op._PagedAttentionExtension([each.output(0) for each in inputs])
    for plane in "kv":
        node.get_rt_info()[f"num_{plane}_heads"] = shape.kv_heads
        node.get_rt_info()[f"{plane}_head_size"] = shape.head_size
    return ov.Model([node.output(0)], parameters)


def by_token(tensor: Array, first: int, end: int) -> Array:
    """[token][head and channel], from [head][token][channel]."""
    return np.ascontiguousarray(tensor[:, first:end].swapaxes(0, 1)).reshape(end - first, -1)


def give(request: Any, **arrays: Any) -> None:
    for name, array in arrays.items():
        request.set_tensor(name, ov.Tensor(np.array(array, np.float32 if np.ndim(array) == 2 else np.int32)))


def write_first_layer(request: Any, problem: Problem) -> None:
    """It writes only while it attends. As a sequence of its own, a block costs little of that."""
    shape = problem.shape
    for first in range(0, shape.context, FILL_TOKENS):
        blocks = FILL_TOKENS // BLOCK_SIZE
        give(
            request,
            queries=np.zeros((FILL_TOKENS, shape.query_heads * shape.head_size)),
            keys=by_token(problem.keys, first, first + FILL_TOKENS),
            values=by_token(problem.values, first, first + FILL_TOKENS),
            past_lengths=np.zeros(blocks),
            token_starts=np.arange(blocks + 1) * BLOCK_SIZE,
            blocks=np.arange(blocks) + first // BLOCK_SIZE,
            block_starts=np.arange(blocks + 1),
            longest=BLOCK_SIZE,
        )
        request.infer(share_outputs=True)


class Openvino:
    def __init__(self, threads: int) -> None:
        self.core = ov.Core()
        self.threads = threads
        self.name = f"OpenVINO {ov.get_version().split('-')[0]}"
        has_bf16 = "BF16" in self.core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        self.ways = [(storage, "f32 products") for storage in ("f32", "f16", "u8", "u4")]
        self.ways += [(storage, "bf16 products") for storage in ("bf16", "u8", "u4") if has_bf16]

    def make(self, problem: Problem, storage: str, method: str) -> Contender:
        shape = problem.shape
        options = {
            "KV_CACHE_PRECISION": storage,
            "INFERENCE_PRECISION_HINT": method.split()[0],
            "INFERENCE_NUM_THREADS": self.threads,
        }
        model = self.core.compile_model(attention_model(shape), "CPU", options)
        request = model.create_infer_request()
        ports = [model.input(name) for name in CACHES]
        block_shapes = [[each.get_length() for each in list(port.partial_shape)[1:]] for port in ports]
        block_bytes = [
            int(np.prod(dimensions)) * port.element_type.bitwidth // 8
            for port, dimensions in zip(ports, block_shapes, strict=True)
        ]
        blocks = shape.context // BLOCK_SIZE
        layers = problem.rotation_bytes // (blocks * sum(block_bytes)) + 1
        # NumPy asks for huge pages.
        pools = [np.zeros((layers * blocks, size), np.uint8) for size in block_bytes]
        for port, pool, dimensions in zip(ports, pools, block_shapes, strict=True):
            request.set_tensor(port, ov.Tensor(pool, ov.Shape([len(pool), *dimensions]), port.element_type))

        write_first_layer(request, problem)
        order = np.random.default_rng(1).permutation(layers * blocks).reshape(layers, blocks)
        for pool in pools:
            pool[order] = pool[:blocks].copy()
        tables = [ov.Tensor(row.astype(np.int32)) for row in order]
        past = shape.context - shape.new_tokens
        give(
            request,
            queries=by_token(problem.queries, 0, shape.new_tokens),
            keys=by_token(problem.keys, past, shape.context),
            values=by_token(problem.values, past, shape.context),
            past_lengths=[past],
            token_starts=[0, shape.new_tokens],
            block_starts=[0, blocks],
            longest=shape.context,
        )

        def seconds() -> float:
            tables.append(tables.pop(0))
            chosen = tables if shape.new_tokens == 1 else tables[:1]
            total = 0.0
            for table in chosen:
                request.set_tensor("blocks", table)
                start = time.perf_counter()
                request.infer(share_outputs=True)
                total += time.perf_counter() - start
            return total / len(chosen)

        def output() -> Array:
            return request.get_output_tensor(0).data.reshape(shape.new_tokens, shape.query_heads, -1).swapaxes(0, 1)

        return Contender(f"OpenVINO {storage}, {method}", storage, seconds, output, pools.clear)
