"""kvcache as the cache and the attention of a Hugging Face Transformers model, on the CPU."""

import functools
import weakref
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension
from transformers import AttentionInterface, Cache, DynamicCache

HERE = Path(__file__).resolve().parent
ATTENTION = "kvcache"


@functools.cache
def extension() -> Any:
    """Compiled on first use, into PyTorch's folder of extensions."""
    return cpp_extension.load(
        "kvcache_extension",
        [str(HERE / "extension.cpp")],
        extra_include_paths=[str(HERE.parents[1] / "include")],
        extra_cflags=["-std=c++20", "-O2", "-DNDEBUG", "-fopenmp"],
    )


def windows_of(config: Any) -> list[int]:
    """Each layer's sliding window, as the stock cache reads it from the config."""
    kinds = set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}
    if kinds:
        raise ValueError(f"PagedCache does not serve layers of type {', '.join(sorted(kinds))}")
    return [getattr(layer, "sliding_window", 0) for layer in DynamicCache(config=config).layers]


def rotary_frequencies(model: Any) -> torch.Tensor:
    """Empty for a model without rotary positions."""
    found = [buffer for name, buffer in model.named_buffers() if name.endswith("inv_freq")]
    if not all(torch.equal(buffer, found[0]) for buffer in found):
        raise ValueError("sink-window needs a model whose layers share their rotary frequencies")
    return found[0].double() if found else torch.empty(0)


class PagedCache(Cache):  # type: ignore[misc]
    """Pass it to `generate` as `cache`. `reset` ends its sequences, whose tokens later prompts reuse.

    Transformers counts the columns of a padded batch, and the pool counts each row's real tokens.
    """

    def __init__(
        self,
        model: Any,
        storage: str = "f16",
        eviction: str = "lru",
        pool_mib: float = 1024,
        budget: int = 1024,
        sinks: int = 4,
    ) -> None:
        super().__init__(layers=[])
        config = self.config = model.config
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        shape = (config.num_hidden_layers, heads, kv_heads, head_size, windows_of(config))
        self.pool = extension().Pool(*shape, int(pool_mib * 2**20), storage, eviction, sinks, budget - sinks)
        self.frequencies = rotary_frequencies(model) if eviction == "sink-window" else torch.empty(0)
        self.salt = ""
        """Prompts share tokens only if this was equal when they came."""
        self.cached_tokens: list[int] = []
        """For each row of the latest prompts: the tokens that were reused."""
        self.sequences: list[Any] = []
        self.columns = 0
        self.pending: list[list[int]] | None = None

        # Hooks show the cache each step's token ids. They do nothing for other caches, and go when it does.
        me = weakref.proxy(self)
        hooks = (
            model.register_forward_pre_hook(lambda _, *inputs: me.begin_step(*inputs), with_kwargs=True),
            model.register_forward_hook(lambda _, __, output: me.end_step(output is not None), always_call=True),
        )
        for hook in hooks:
            weakref.finalize(self, hook.remove)

    def begin_step(self, arguments: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        if inputs.get("cache", inputs.get("past_key_values")) is not self:
            return None
        ids = arguments[0] if arguments else inputs.get("input_ids")
        if ids is None:
            raise ValueError("PagedCache needs input_ids, to tell which tokens it holds")
        mask = inputs.get("attention_mask")
        self.fed = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask[:, -ids.shape[1] :] != 0
        # Tokens that come from the cache have no logits, so they are reused only when just the last are wanted.
        self.reserve(
            [row[fed].tolist() for row, fed in zip(ids, self.fed, strict=True)], inputs.get("logits_to_keep") == 1
        )
        self.pool.prepare()
        self.pending = [row[fed].tolist() for row, fed in zip(ids, self.fed, strict=True)]

        skipped = int(self.fed.any(0).int().argmax()) if inputs.get("logits_to_keep") == 1 else 0
        self.columns += skipped
        self.fed = self.fed[:, skipped:]
        self.sink_turn = self.turn_to_sinks()
        inputs = inputs | {"input_ids": ids, "paged_cache": self}
        for name in ("input_ids", "position_ids", "token_type_ids"):
            if inputs.get(name) is not None:
                inputs[name] = inputs[name][..., skipped:]
        self.usual_attention, self.config._attn_implementation = self.config._attn_implementation, ATTENTION
        return arguments[1:], inputs

    def reserve(self, rows: list[list[int]], may_reuse: bool) -> None:
        """Takes whatever the cache already holds out of `fed`."""
        if self.sequences and len(rows) != len(self.sequences):
            raise ValueError(f"the cache holds {len(self.sequences)} sequences, not {len(rows)}: reset it first")
        is_new = not self.sequences
        if is_new:
            self.cached_tokens = []
        for index, row in enumerate(rows):
            if is_new:
                admitted = self.granted(self.pool.admit(row if may_reuse else [], self.salt))
                self.sequences.append(admitted.id)
                self.cached_tokens.append(admitted.cached_tokens)
                self.fed[index] &= self.fed[index].cumsum(0) > admitted.cached_tokens
            if not (is_new and may_reuse):
                self.granted(self.pool.reserve(self.sequences[index], len(row)))

    def granted(self, result: Any) -> Any:
        if not result:
            self.reset()
            raise MemoryError("the pool is full, so its sequences were ended: raise pool_mib, or use fewer rows")
        return result

    def end_step(self, succeeded: bool) -> None:
        if self.pending is None:
            return
        rows, self.pending = self.pending, None
        self.config._attn_implementation = self.usual_attention
        if not succeeded:
            return self.reset()
        for sequence, row in zip(self.sequences, rows, strict=True):
            self.pool.commit(sequence, row)
        self.columns += self.fed.shape[1]

    def turn_to_sinks(self) -> torch.Tensor | None:
        """[token][1][pair]: the angles from each query's position to the one at which it sees the sinks."""
        positions, sink_positions = self.pool.positions()
        if positions == sink_positions:
            return None
        return (torch.tensor(sink_positions) - torch.tensor(positions))[:, None, None] * self.frequencies

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any
    ) -> torch.Tensor:
        """From [row][head][column][channel] to [row][column][head][channel]."""
        queries, keys, values = (tensor.transpose(1, 2)[self.fed].contiguous() for tensor in (query, key, value))
        sink_queries = None
        if (turn := self.sink_turn) is not None:
            x, y, rest = queries.tensor_split([turn.shape[-1], 2 * turn.shape[-1]], -1)
            parts = [x * turn.cos() - y * turn.sin(), y * turn.cos() + x * turn.sin(), rest]
            sink_queries = torch.cat(parts, -1).to(queries.dtype)
        sink_logits = [] if options.get("s_aux") is None else options["s_aux"].tolist()
        scale, soft_cap = options.get("scaling") or 0, options.get("softcap") or 0
        attended = self.pool.attend(layer, queries, sink_queries, keys, values, scale, soft_cap, sink_logits)
        output = attended.new_zeros(*self.fed.shape, *attended.shape[1:])
        output[self.fed] = attended
        return output

    # What Transformers calls.

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if self.pending is None:
            raise ValueError("this PagedCache was made for another model")
        return keys, values  # `attend` writes them

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.columns

    def reset(self) -> None:
        while self.sequences:
            self.pool.release(self.sequences.pop())
        self.columns = 0

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        parents = len(self.sequences)
        for index in beam_idx.tolist():
            self.sequences.append(self.granted(self.pool.fork(self.sequences[index])))
        for _ in range(parents):
            self.pool.release(self.sequences.pop(0))

    def crop(self, tokens_to_remove: int) -> None:
        """A negative count is taken off the end, and a positive one is the length to keep."""
        count = -tokens_to_remove if tokens_to_remove <= 0 else max(0, self.columns - tokens_to_remove)
        for sequence in self.sequences:
            length = max(0, self.pool.length(sequence) - count)
            if self.pool.truncate(sequence, length) != length:
                self.reset()
                raise ValueError(f"int8 and int4 storage can take back 16 tokens, not {count}; the cache was reset")
        self.columns -= count


def paged_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    _mask: Any,
    *,
    paged_cache: PagedCache,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    return paged_cache.attend(module.layer_idx, query, key, value, **options), None


AttentionInterface.register(ATTENTION, paged_attention)
