"""Time vLLM's KVCacheManager on the work of bench_manager, and print the ratio to that program's `lru`.

Usage: vllm_manager.py BENCH_MANAGER. It needs vLLM 0.35, and no GPU.
"""

import itertools
import json
import random
import subprocess
import sys
import time
from statistics import median
from typing import Any

import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, ManagerConfig
from vllm.v1.request import Request

BLOCKS, BLOCK_SIZE, PROMPT, BATCH, STEPS = 10_000, 16, 1024, 32, 32


class Pool:
    def __init__(self, hash_name: str) -> None:
        spec = AttentionSpec(block_size=BLOCK_SIZE, num_kv_heads=1, head_size=1, dtype=torch.float16)
        group = KVCacheGroup(
            {"all": spec}, ManagerConfig(FullAttentionManager, FullAttentionManager.Params()), BLOCK_SIZE
        )
        config = KVCacheConfig(num_blocks=BLOCKS, kv_cache_tensors=[], kv_cache_groups=[group])
        self.manager = KVCacheManager(config, 2 * PROMPT, BLOCK_SIZE, BLOCK_SIZE)
        init_none_hash(get_hash_fn_by_name(hash_name))
        self.hasher = get_request_block_hasher(BLOCK_SIZE, get_hash_fn_by_name(hash_name))
        self.parameters = SamplingParams(max_tokens=PROMPT)
        self.ids = itertools.count()
        self.prompts: list[list[int]] = []
        for _ in range(2 * BLOCKS * BLOCK_SIZE // PROMPT):
            self.manager.free(self.admit(self.new_prompt()))

    def new_prompt(self) -> list[int]:
        self.prompts.append(random.choices(range(128_000), k=PROMPT))
        return self.prompts[-1]

    def admit(self, prompt: list[int]) -> Any:
        """Making the request hashes its blocks, which is part of the work."""
        request = Request(str(next(self.ids)), prompt, self.parameters, None, block_hasher=self.hasher)
        blocks, cached, *_ = self.manager.get_computed_blocks(request)
        if self.manager.allocate_slots(request, PROMPT - cached, cached, blocks) is None:
            raise RuntimeError("the pool is full")
        request.num_computed_tokens = PROMPT
        return request

    def time_round(self) -> dict[str, float]:
        chosen = random.sample(self.prompts[-2 * BATCH :], BATCH)
        start = time.perf_counter()
        requests = [self.admit(prompt) for prompt in chosen]
        admitted = time.perf_counter()
        for request in requests * STEPS:
            request.append_output_token_ids(random.getrandbits(16))
            self.manager.allocate_slots(request, 1)
            request.num_computed_tokens += 1
        stepped = time.perf_counter()
        for request in requests:
            self.manager.free(request)
        released = time.perf_counter()
        for _ in range(BATCH):
            self.manager.free(self.admit(self.new_prompt()))
        return {"admit": admitted - start, "step": (stepped - admitted) / STEPS, "release": released - stepped}


def main(program: str) -> None:
    flags = ["--benchmark_filter=/lru/10000/", "--benchmark_format=json"]
    cases = json.loads(subprocess.run([program, *flags], capture_output=True, check=True).stdout)["benchmarks"]
    ours = {case["name"].split("/")[0]: case["real_time"] for case in cases}
    pool = Pool("sha256")  # its default
    rounds = [pool.time_round() for _ in range(21)]
    for call in rounds[0]:
        theirs = 1e9 * median(each[call] for each in rounds) / BATCH
        print(f"{call}: vLLM {theirs:,.0f} ns, kvcache {ours[call]:,.0f} ns, {theirs / ours[call]:.0f}x")


if __name__ == "__main__":
    main(sys.argv[1])
