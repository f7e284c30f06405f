"""The calls of the C++ manual, with NumPy alone."""

import gc
import threading
import time

import kvcache
import numpy as np
import pytest
from engine import SHAPE, error, reference, serve, step, tensors

PROMPT = list(range(100, 250))


def make(**options):
    return kvcache.Cache(**{"model": SHAPE, "pool_bytes": 1 << 20, "storage": "f32"} | options)


@pytest.mark.parametrize(
    ("storage", "least", "most"),
    [
        ("f32", 0, 1e-5),
        ("f16", 1e-5, 1e-3),
        ("bf16", 1e-3, 1e-2),
        ("int8", 1e-3, 2e-2),
        ("fp8-e4m3", 1e-2, 6e-2),
        ("fp8-e5m2", 3e-2, 0.12),
        ("int4", 4e-2, 0.2),
    ],
)
def test_every_format_attends_within_its_precision_cold_and_from_a_hit(storage, least, most):
    cache, expected = make(storage=storage), reference(PROMPT)
    request, output = serve(cache, PROMPT)
    assert least <= error(output, expected) < most
    cache.release(request.id)
    request, again = serve(cache, PROMPT)
    assert request.cached_tokens >= 128
    assert np.array_equal(again, output[request.cached_tokens :])


def test_latent_attention_and_gather():
    model = kvcache.ModelShape(layers=1, query_heads=4, kv_heads=1, head_size=40, value_size=32)
    cache, cpu = make(model=model, storage="latent-f32"), kvcache.CpuContext(1, kvcache.InstructionSet.portable)
    request, batch, layer = cache.admit(PROMPT), cache.prepare(), cache.view().layer(0)
    queries, joined, output = tensors(PROMPT, 4, 0, 40), tensors(PROMPT, 1, 1, 40), np.empty((150, 4, 32), np.float32)
    kvcache.write(cpu, layer, batch, joined[..., :32], joined[..., 32:])
    kvcache.attend(cpu, layer, batch, queries, output)
    weights = np.exp(queries[-1] @ joined[:, 0].T / 40**0.5)
    assert error(output[-1], weights / weights.sum(1, keepdims=True) @ joined[:, 0, :32]) < 1e-5
    found = np.zeros((20, 1, 40), np.float32)
    kvcache.gather(cpu, layer, request.id.index, (7, 27), found[..., :32], found[..., 32:])
    assert np.array_equal(found, joined[7:27])


def test_the_options_of_attend():
    def attended(model=SHAPE, **options):
        cache = make(model=model)
        cache.admit(PROMPT)
        return step(cache, PROMPT, **options)

    back = np.arange(150)[:, None] - np.arange(150)
    mask, slopes = tensors(PROMPT, 4, 5, 150), np.float32([0.5, 0.25, 0.1, 0])
    alibi, ends = -slopes[:, None, None] * abs(back), np.maximum(np.arange(150, dtype=np.int32), 29)
    distances = -abs(back[:, None]).astype(np.float32)
    windowed = kvcache.ModelShape(layer_specs=[kvcache.LayerSpec(4, 2, 32, keeps=kvcache.keep_window(9))])
    for found, expected in (
        (attended(scale=0.1), reference(PROMPT, scale=0.1)),
        (attended(mask=mask), reference(PROMPT, mask.transpose(1, 0, 2))),
        (attended(alibi_slopes=slopes), reference(PROMPT, alibi)),
        (attended(alibi_slopes=slopes, mask=distances, holds_distances=True), reference(PROMPT, alibi)),
        (attended(is_causal=False), reference(PROMPT, is_causal=False)),
        (attended(mask_positions=ends)[:30], reference(PROMPT[:30], is_causal=False)),
        (attended(windowed), reference(PROMPT, np.where(back < 9, 0, -np.inf))),
    ):
        assert error(found, expected) < 1e-5

    sums, sinks = np.zeros((150, 4), np.float32), np.float32([1, 2, 3, 4])
    shrunk = attended(log_sum_exp=sums) / (1 + np.exp(sinks - sums))[..., None]
    assert error(attended(sink_logits=sinks), shrunk) < 1e-5


def test_forks_truncation_and_a_mixed_batch():
    cache = make()
    parent = serve(cache, PROMPT)[0].id
    child = cache.fork(parent)
    assert cache.truncate(child, 140) == 140
    assert cache.reserve([(child, 2), (parent, 1)])
    output, plan = step(cache, [1, 2, 3]), cache.plan()
    assert (plan.sequences, plan.positions, [row.tokens for row in plan.rows]) == (
        [child, parent],
        [140, 141, 150],
        [2, 1],
    )
    assert error(output, np.concatenate([reference([*PROMPT[:140], 1, 2])[-2:], reference([*PROMPT, 3])[-1:]])) < 1e-5
    cache.commit(child, np.array([1, 2]))
    assert (cache.length(child), cache.min_length(child), cache.blocks_freed_by(child)) == (142, 0, 1)
    assert cache.blocks_needed(child, 145) == 1 and cache.blocks_needed([7] * 40, 49) == 4


def test_a_full_pool_is_a_result_and_misuse_an_error():
    cache = make(pool_bytes=4 * 16 * 512, limits=kvcache.SequenceLimits(sequences=1))
    assert cache.admit(PROMPT) is None and not cache.fits(65) and cache.fits(64)
    id = serve(cache, PROMPT[:60])[0].id
    assert not cache.reserve(id, 5) and cache.fork(id) is None
    cache.release(id)
    for call, message in (
        (lambda: cache.release(id), "sequence 0"),
        (lambda: cache.view().layer(1), r"layer \(1\)"),
        (lambda: cache.admit(PROMPT, time_to_live=float("nan")), "time_to_live"),
        (lambda: make(storage="int3"), r"storage \(int3\)"),
        (lambda: make(model=kvcache.ModelShape(1, 10, 4, 8)), r"query_heads \(10\) must be a multiple"),
    ):
        with pytest.raises(kvcache.UsageError, match=message):
            call()


def test_prompt_caching_options_events_and_statistics():
    cache = make(prompts=kvcache.PromptCacheConfig(events=64), eviction="adaptive")
    image = [kvcache.MediaRange(40, 60, b"\x00\xff")]
    usage = cache.release(serve(cache, PROMPT, salt=b"\xfe", media=image, cache_up_to=100)[0].id)
    assert (usage.read_tokens, usage.written_tokens, usage.uncached_tokens) == (0, 96, 54)
    assert [cache.probe(PROMPT, salt=b"\xfe", **more) for more in ({"media": image}, {}, {"adapter": "a"})] == [
        96,
        40,
        0,
    ]
    assert cache.explain(PROMPT, salt=b"\xfe").reason == kvcache.MissReason.diverged
    events, are_complete = cache.take_events()
    assert are_complete and {event.kind for event in events} == {"stored"}
    assert [event.hash for event in events] == kvcache.prefix_hashes(PROMPT[:96], 16, salt=b"\xfe", media=image)
    assert 'kvcache_idle_blocks{model="a"} 6\n' in kvcache.prometheus_text([(cache.statistics(), {"model": "a"})])

    waiting = cache.admit(PROMPT, is_deferred=True, priority=kvcache.CachePriority.high)
    cache.release(serve(cache, PROMPT)[0].id)
    assert cache.catch_up(waiting.id, PROMPT) == 149
    cache.release(serve(cache, PROMPT, salt="brief", time_to_live=1e-6)[0].id)
    assert cache.explain(PROMPT, salt="brief").reason == kvcache.MissReason.expired
    cache.invalidate()
    assert cache.probe(PROMPT) == 0


@pytest.mark.parametrize("eviction", ["window", "budget-fifo", "budget-lru", "budget-lfu", "budget-attention"])
def test_budgets_free_blocks(eviction):
    cache = make(eviction=eviction, budget=kvcache.TokenBudget(tokens=64, recent=16))
    serve(cache, PROMPT)
    assert 3 <= cache.statistics().used_blocks <= 6


def test_sizing():
    llama = kvcache.ModelShape(layers=80, query_heads=64, kv_heads=8, head_size=128)
    assert kvcache.size_of_context(llama, 128_000).bytes == 128_000 * 80 * 2 * 8 * 128 * 2
    assert kvcache.sequences_that_fit(llama, 128_000, 120_000_000_000, storage="int4") == 10
    pool = kvcache.pool_that_fits(llama, 1 << 33, storage="fp8")
    assert 0.99 * 2**33 < pool + kvcache.bookkeeping_bytes(llama, pool, storage="fp8") <= 2**33


def test_borrowed_memory_is_written_in_place_and_kept_alive():
    memory = np.zeros(1 << 18, np.uint8)
    cache = make(pool_bytes=0, memory=memory, layout=kvcache.BlockLayout.token_major)
    serve(cache, PROMPT)
    assert tensors(PROMPT[:16], 2, 1).tobytes() in memory.tobytes()
    cache.admit([1, 2])
    batch, layer = cache.prepare(), cache.view().layer(0)
    del cache, memory
    gc.collect()
    output, cpu = np.empty((2, 4, 32), np.float16), kvcache.CpuContext(1)
    kvcache.write(cpu, layer, batch, tensors([1, 2], 2, 1), tensors([1, 2], 2, 2))
    kvcache.attend(cpu, layer, batch, tensors([1, 2], 4, 0), output)
    assert error(output, reference([1, 2])) < 1e-3


def test_each_tensor_is_checked_exactly():
    cache, cpu = make(), kvcache.CpuContext(1)
    cache.admit([1, 2, 3])
    batch, layer, good = cache.prepare(), cache.view().layer(0), np.zeros((3, 4, 32), np.float32)
    frozen = np.zeros_like(good)
    frozen.flags.writeable = False
    for changes, message in (
        (
            {"queries": np.zeros((3, 4, 64), np.float32)},
            r"queries has the shape \[3, 4, 64\], but must be \[3, 4, 32\]",
        ),
        ({"queries": np.zeros((4, 4, 32), np.float32)}, "queries has the shape"),
        ({"queries": good.reshape(3, -1)}, "queries has the shape"),
        ({"queries": good.astype(float)}, "not float64"),
        ({"queries": good[::-1]}, "queries has the strides"),
        ({"queries": np.broadcast_to(good[:1], good.shape)}, "queries has the strides"),
        ({"queries": np.zeros((3, 4, 64), np.float32)[..., ::2]}, "channels must be packed"),
        ({"queries": good.tolist()}, "queries must be a tensor"),
        ({"output": frozen}, "output is read-only"),
        ({"output": np.lib.stride_tricks.as_strided(good, strides=(128, 128, 4))}, "must not overlap"),
        ({"sink_logits": np.zeros(4, np.float16)}, "sink_logits must be of float32"),
        ({"sink_logits": np.zeros(8, np.float32)[::2]}, "contiguous"),
        ({"mask": np.zeros((3, 1, 2), np.float32)}, r"mask.keys \(2\)"),
        ({"mask_positions": np.arange(3)}, "int32, not int64"),
        ({"layer": make().view().layer(0)}, "different caches"),
    ):
        with pytest.raises((kvcache.UsageError, TypeError), match=message):
            kvcache.attend(cpu, **{"layer": layer, "batch": batch, "queries": good, "output": good.copy()} | changes)
    cache.prepare()
    with pytest.raises(kvcache.UsageError, match="no longer valid"):
        kvcache.attend(cpu, layer, batch, good, good.copy())


def test_other_threads_run_during_a_kernel_and_wait_for_its_cache():
    cache, cpu = make(pool_bytes=1 << 23), kvcache.CpuContext(1)
    cache.admit([0] * 6000)
    batch, layer, output = cache.prepare(), cache.view().layer(0), np.zeros((6000, 4, 32), np.float32)
    kvcache.write(cpu, layer, batch, np.ones_like(output[:, :2]), np.ones_like(output[:, :2]))
    kernel = threading.Thread(target=kvcache.attend, args=(cpu, layer, batch, np.ones_like(output), output))
    kernel.start()
    while kernel.is_alive() and not (written := np.count_nonzero(output[:, 0, 0])):
        time.sleep(0)
    cache.statistics()
    assert 0 < written < 6000 and output.all()
    kernel.join()


def test_structs_are_values():
    assert kvcache.SequenceLimits(rewind=3) == kvcache.SequenceLimits(256, 0, 3) != kvcache.SequenceLimits()
    assert len({SHAPE, kvcache.ModelShape(1, 4, 2, 32)}) == 1
    assert repr(kvcache.keep_chunk(8)) == "KeepRule(name='chunk', tokens=8)"


def test_a_state_is_checkpointed_and_rolled_back():
    """The toy layer computes s = 2s + x."""
    toy = kvcache.LayerSpec(recurrent=kvcache.StateShape(rows=1, row_bytes=8))
    shape = kvcache.ModelShape(layer_specs=[kvcache.LayerSpec(4, 2, 32), toy])
    cache, cpu = make(model=shape, prompts=kvcache.PromptCacheConfig(checkpoint_spacing=16)), kvcache.CpuContext(1)
    state = cache.view().layer(1).recurrent
    assert kvcache.size_of_context(shape, 10).state_bytes == state.bytes() == 8

    def run(tokens):
        batch, value = cache.prepare(), np.full((1, 1), -1, np.int64)
        kvcache.read_state(cpu, state, batch, value.view(np.uint8))
        for index, token in enumerate(tokens):
            value = 2 * value + token
            kvcache.write_state(cpu, state, batch, value.view(np.uint8), back=len(tokens) - 1 - index)
        return int(value[0, 0])

    request = cache.admit([1] * 20)
    assert (request.reserved_tokens, run([1] * 16), cache.plan().checkpoints) == (16, 2**16 - 1, [32])
    cache.commit(request.id, [1] * 16)
    assert cache.next_chunk(request.id, 100) == 4
    second = cache.admit([1] * 17)
    assert (second.cached_tokens, run([1])) == (16, 2**17 - 1)
    assert cache.reserve_drafts(second.id, 3) and run([2, 3, 4]) == 2**20 + 10
    cache.truncate(second.id, 18)
    assert cache.reserve(second.id, 1) and run([5]) == 2**19 + 5
    with pytest.raises(kvcache.UsageError, match="no state there"):
        cache.truncate(second.id, 10)
    with pytest.raises(kvcache.UsageError, match="layer 1 has no convolution state"):
        kvcache.read_state(cpu, cache.view().layer(1).convolution, cache.prepare(), np.zeros((1, 8), np.uint8))


def test_an_index_plane_and_chosen_keys():
    spec = kvcache.LayerSpec(4, 2, 32, index=kvcache.IndexShape(6, tokens=4, format=kvcache.IndexFormat.f32))
    cache, cpu, tokens = make(model=kvcache.ModelShape(layer_specs=[spec])), kvcache.CpuContext(1), PROMPT[:40]
    request, layer = cache.admit(tokens), cache.view().layer(0)
    rows, entries, output = tensors(tokens, 1, 3, 6)[:, 0], np.empty((10, 6), np.float32), tensors(tokens, 4, 9)
    batch = cache.prepare()
    kvcache.write_index(cpu, layer, batch, rows)
    kvcache.gather_index(cpu, layer, request.id.index, (0, 10), entries)
    assert (entries == rows[3::4]).all() and layer.index == spec.index

    kvcache.write(cpu, layer, batch, tensors(tokens, 2, 1), tensors(tokens, 2, 2))
    chosen = np.tile(np.int32([7, -1, 0]), (40, 1, 1))
    kvcache.attend(cpu, layer, batch, tensors(tokens, 4, 0), output, chosen=chosen, run_tokens=4)
    assert error(output, reference(tokens, np.where(np.isin(np.arange(40) // 4, [0, 7]), 0, -np.inf))) < 1e-5
    with pytest.raises(kvcache.UsageError, match=r"rows has the shape \[10, 6\], but must be \[40, 6\]"):
        kvcache.write_index(cpu, layer, batch, entries)


def test_a_path_is_accepted_from_a_tree_of_drafts():
    cache, prompt = make(), PROMPT[:14]
    request, _ = serve(cache, prompt)
    assert cache.reserve_drafts(request.id, [-1, -1, 0, 1])
    assert error(step(cache, [1, 2, 3, 4])[[1, 3]], reference([*prompt, 2, 4])[-2:]) < 1e-5
    cache.accept(kvcache.CpuContext(1), request.id, [1, 3])
    cache.commit(request.id, [2, 4])
    assert cache.reserve(request.id, 1) and error(step(cache, [5]), reference([*prompt, 2, 4, 5])[-1:]) < 1e-5


def test_a_spans_tokens_see_each_other():
    tokens, span = PROMPT[:12], kvcache.MediaRange(3, 9, "an image", is_bidirectional=True)
    seen = np.tri(12, dtype=bool)
    seen[3:9, 3:9] = True
    expected = reference(tokens, np.where(seen, 0, -np.inf), is_causal=False)
    assert error(serve(make(), tokens, media=[span])[1], expected) < 1e-5
    assert make().admit(tokens, media=[span], chunk=6).reserved_tokens == 3


def test_a_decoder_reads_its_encoders_keys():
    cache, tokens = make(), PROMPT[:21]
    options = {"media": [kvcache.MediaRange(0, 21, "a sound")], "is_encoder": True}
    encoder, decoder, output = serve(cache, tokens, **options)[0], cache.admit(tokens[:2]), tensors([0, 0], 4, 9)
    cache.attach_encoder(decoder.id, encoder.id)
    batch, queries = cache.prepare().cross(), tensors(tokens[:2], 4, 0)
    kvcache.attend(kvcache.CpuContext(1), cache.view().layer(0), batch, queries, output, is_causal=False)
    assert error(output, reference(tokens, is_causal=False)[:2]) < 1e-5 and cache.probe(tokens, **options) == 21


def decoded(cache, prompt, tokens):
    """The outputs of `tokens`, each in a step of its own."""
    request, outputs = cache.admit(prompt, is_deferred=True), []
    for chunk in [prompt[begin : begin + 32] for begin in range(0, len(prompt), 32)] + [[each] for each in tokens]:
        assert cache.reserve(request.id, len(chunk))
        outputs.append(step(cache, chunk))
        cache.commit(request.id, chunk)
    return np.concatenate(outputs[-len(tokens) :])


def test_selective_reading_and_its_summaries():
    reading, expected = kvcache.SelectiveReading(share=0.25, min_tokens=64), reference(PROMPT)
    assert error(serve(make(reading=reading), PROMPT)[1], expected) < 1e-5
    output = serve(make(reading=reading), PROMPT, full_read_tokens=140)[1]
    assert error(output[:140], expected[:140]) < 1e-5 and error(output[140:], expected[140:]) > 1e-2
    whole, summed = (
        kvcache.size_of_context(SHAPE, 160, reading=each) for each in (kvcache.SelectiveReading(), reading)
    )
    assert whole.summary_bytes == 0 < summed.summary_bytes == summed.pool_bytes - whole.pool_bytes


@pytest.mark.parametrize("share", [1, 0.25])
def test_a_sequence_outgrows_fast_memory_and_no_bit_changes(share, tmp_path):
    reading, slow = kvcache.SelectiveReading(share, 64), kvcache.SlowMemoryConfig(20 * 8192, tmp_path)
    cache = make(pool_bytes=7 * 8192, reading=reading, slow_memory=slow)
    assert np.array_equal(decoded(cache, PROMPT, [1, 2, 3]), decoded(make(reading=reading), PROMPT, [1, 2, 3]))
    assert cache.statistics().moved_blocks > 0 and cache.used_bytes() > 7 * 8192
    with pytest.raises(FileNotFoundError, match="slow memory in .*missing"):
        make(slow_memory=kvcache.SlowMemoryConfig(1 << 20, tmp_path / "missing"))
