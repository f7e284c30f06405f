"""What PagedCache does from call to call, on a small random Llama."""

import copy
import gc
import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kvcache
import pytest
import torch
from kvcache.transformers import PagedCache
from small_models import error, generate, prompts, small, uncached_error, using

CLOSE = 1e-4


@pytest.fixture
def model():
    return small("llama", num_hidden_layers=2)


@pytest.fixture
def cache(model):
    return PagedCache(model, storage="f32", pool_mib=4)


def reused(model, inputs, cache, **options):
    """Checks the logits too."""
    assert uncached_error(model, inputs, generate(model, inputs, cache, **options)) < CLOSE
    return cache.cached_tokens


def whole(ids):
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def test_calls_of_any_shape_follow_each_other_without_a_reset(model, cache):
    assert reused(model, prompts(40), cache) == [0]
    assert reused(model, prompts(12, 70, seed=1), cache) == [0, 0]
    assert reused(model, prompts(40, 3), cache) == [39, 0]
    assert reused(model, prompts(1), cache) == [0]
    assert reused(model, prompts(40), cache, use_cache=False)[0] >= 39
    assert cache.pool.statistics().sequences == 1


def test_a_chat_reuses_its_answers(model, cache):
    turn = generate(model, prompts(30), cache).sequences
    assert reused(model, whole(torch.cat([turn, prompts(9, seed=1)["input_ids"]], 1)), cache) == [37]


@pytest.mark.parametrize("family", ["llama", "mamba2"])  # the second takes no positions
@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 4}, {"prompt_lookup_num_tokens": 3}])
def test_generate_goes_on_from_only_the_new_tokens(family, options):
    model = small(family, num_hidden_layers=2)
    cache = PagedCache(model, "f32", pool_mib=4)
    turn = generate(model, prompts(30), cache).sequences
    chat = whole(torch.cat([turn, prompts(9, seed=1)["input_ids"]], 1))
    found = generate(model, chat | {"input_ids": chat["input_ids"][:, 37:]}, cache, **options)
    assert error(torch.stack(found.logits), torch.stack(generate(model, chat).logits)) < CLOSE


def test_generate_goes_on_from_only_the_new_embeddings(model, cache):
    chat = prompts(47)
    model(chat["input_ids"][:, :37], **using(model, cache))
    new = {"inputs_embeds": model.get_input_embeddings()(chat["input_ids"][:, 37:])}
    found = generate(model, new | {"attention_mask": chat["attention_mask"]}, cache)
    assert error(torch.stack(found.logits), torch.stack(generate(model, chat).logits)) < CLOSE


def test_a_generate_that_fails_before_its_first_pass_leaves_the_rows(model, cache):
    ids = prompts(50)["input_ids"]
    model(ids[:, :20], **using(model, cache))
    with pytest.raises(ValueError, match="bad_words_ids"):
        generate(model, prompts(9), cache, bad_words_ids=[[-1]])
    assert error(model(ids[:, 20:], **using(model, cache)).logits, model(ids).logits[:, 20:]) < CLOSE


def test_another_model_drafts(model, cache):
    for expected in ([0], [29]):
        assert reused(model, prompts(30), cache, assistant_model=small("qwen3", num_hidden_layers=1)) == expected


def test_a_loop_over_forward_appends_crops_and_forks(model, cache):
    ids = prompts(50)["input_ids"]
    expected = model(ids).logits
    found = [model(part, **using(model, cache)).logits for part in ids.split([30, 1, 19], 1)]
    assert error(torch.cat(found, 1), expected) < CLOSE
    cache.crop(-25)
    cache.batch_repeat_interleave(2)
    assert cache.get_seq_length() == 25
    assert error(model(ids[:, 25:].repeat(2, 1), **using(model, cache)).logits, expected[:, 25:]) < CLOSE
    with pytest.raises(ValueError, match="holds 2 sequences, not 1"):
        model(ids, **using(model, cache))
    cache.reset()
    assert error(model(ids, **using(model, cache)).logits, expected) < CLOSE


def test_what_ids_do_not_describe_is_never_shared(model, cache):
    inputs = prompts(40)
    for seed in (0, 1):
        embeds = model.get_input_embeddings()(prompts(40, seed=seed)["input_ids"])
        shifted = inputs | {"position_ids": 2 * torch.arange(40, device=model.device)[None]}
        for odd in (inputs | {"inputs_embeds": embeds}, {"inputs_embeds": embeds}, shifted):
            assert error(*(torch.stack(generate(model, odd, each).logits) for each in (cache, None))) < CLOSE
            assert cache.cached_tokens == [0]
    assert reused(model, inputs, cache) == [0]

    # Embeddings that follow text count as zeros in no later prompt.
    cache.reset()
    model(inputs["input_ids"][:, :16], **using(model, cache))
    model(inputs_embeds=embeds, **using(model, cache))
    assert reused(model, whole(torch.nn.functional.pad(inputs["input_ids"][:, :16], (0, 40))), cache) == [16]


def test_a_model_that_does_not_count_from_zero_shares_only_given_positions():
    model, inputs = small("roberta", is_decoder=True, num_hidden_layers=2), prompts(40)
    cache, expected = PagedCache(model, "f32", pool_mib=4), torch.stack(generate(model, inputs).logits)
    for cached in ([0], [39]):
        found = model(**inputs, logits_to_keep=1, **using(model, cache)).logits
        assert error(found, model(**inputs, use_cache=False).logits[:, -1:]) < CLOSE
        assert error(torch.stack(generate(model, inputs, cache).logits), expected) < CLOSE
        assert cache.cached_tokens == cached


def test_hidden_states_cover_the_whole_prompt(model, cache):
    for _ in range(2):
        assert generate(model, prompts(40), cache, output_hidden_states=True).hidden_states[0][-1].shape[1] == 40


def test_a_salt_isolates_prompts(model, cache):
    for cache.salt, expected in (("a", [0, 0]), ("b", [0, 0]), ("a", [39, 6])):
        assert reused(model, prompts(40, 7), cache) == expected


def test_new_weights_forget_the_old_keys(model, cache):
    assert reused(model, prompts(40), cache) == [0]
    model.model.layers[0].self_attn.k_proj.weight.mul_(2)
    assert reused(model, prompts(40), cache) == [0]
    assert reused(model, prompts(40), cache) == [39]


def test_a_buffer_is_a_weight_too():
    model = small("deepseek_v3", n_routed_experts=4, num_hidden_layers=3)
    cache = PagedCache(model, "f32", pool_mib=4)
    assert reused(model, prompts(40), cache) == [0]
    model.model.layers[1].mlp.gate.e_score_correction_bias[::2] = 9
    assert [reused(model, prompts(40), cache) for _ in range(2)] == [[0], [39]]


def test_invalidate_names_the_weights_in_cache_dir_again(model, tmp_path):
    cache = PagedCache(model, "f32", pool_mib=4, cache_dir=tmp_path)
    assert reused(model, prompts(40), cache) == [0]
    model.model.layers[0].self_attn.k_proj.weight.data.mul_(2)
    cache.pool.invalidate()
    assert reused(model, prompts(40), cache) == [0]
    assert reused(model, prompts(40), PagedCache(model, "f32", pool_mib=4, cache_dir=tmp_path)) == [32]


def test_keys_from_training_mode_serve_no_evaluation():
    model = small("gpt2", attn_pdrop=0.0)
    cache = PagedCache(model, "f32", pool_mib=4)
    generate(model.train(), prompts(40), cache)
    assert reused(model.eval(), prompts(40), cache) == [0]


@pytest.mark.parametrize(
    ("storage", "least", "most"),
    [("f16", 1e-5, 5e-3), ("bf16", 1e-3, 5e-2), ("int8", 1e-3, 0.1), ("fp8", 1e-2, 0.3), ("int4", 2e-2, 0.5)],
)
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_every_format_is_within_its_precision_with_hits_and_drafts(family, storage, least, most):
    model, inputs = small(family, num_hidden_layers=2), prompts(150)
    cache = PagedCache(model, storage, pool_mib=4)
    inputs["input_ids"][:, -2:] = inputs["input_ids"][:, 3:5]
    for options in ({}, {"prompt_lookup_num_tokens": 30, "max_new_tokens": 33}):
        assert least < uncached_error(model, inputs, generate(model, inputs, cache, **options)) < most
    assert cache.cached_tokens[0] >= 128


@pytest.mark.parametrize("eviction", ["window", "sink-window", "budget-attention", "budget-position"])
def test_a_budget_is_exact_until_it_is_spent_and_then_frees_blocks(model, eviction):
    cache = PagedCache(model, "f32", eviction, 4, kvcache.TokenBudget(tokens=96, recent=16))
    assert reused(model, prompts(60), cache) == [0]
    assert uncached_error(model, prompts(400), generate(model, prompts(400), cache)) > 1e-3
    assert cache.pool.used_bytes() <= 160 * 2 * 2 * 2 * 16 * 4


def test_the_default_pool_holds_many_contexts(model):
    assert PagedCache(model).pool.fits(8 * model.config.max_position_embeddings)


def test_a_request_that_does_not_fit_fails_alone_and_says_what_it_needs(model):
    cache, large = PagedCache(model, "f32", pool_mib=0.1), prompts(150, 140, seed=1)
    assert reused(model, prompts(40), cache) == [0]
    with pytest.raises(MemoryError, match="290 tokens need .* raise pool_mib") as failure:
        generate(model, large, cache)
    assert cache.pool.used_bytes() == 0
    assert reused(model, prompts(40), cache) == [39]

    needed = float(re.search(r"need ([\d.]+) MiB", str(failure.value))[1])
    assert needed == pytest.approx((math.ceil(150 / 16) + math.ceil(140 / 16)) * 16 * 512 / 2**20, abs=0.01)
    assert reused(model, large, PagedCache(model, "f32", pool_mib=needed), max_new_tokens=1) == [0, 0]
    with pytest.raises(MemoryError, match="193 tokens need"):
        generate(model, prompts(190), cache)
    assert reused(model, prompts(40), cache) == [39]


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_failed_pass_leaves_the_model_and_the_cache_as_they_were(model, cache, failure):
    def fail(*_):
        raise failure

    ids = prompts(50)["input_ids"]
    model(ids[:, :20], **using(model, cache))
    with model.model.layers[1].register_forward_pre_hook(fail), pytest.raises(failure):
        model(ids[:, 20:], **using(model, cache))
    assert model.config._attn_implementation == "eager"
    assert error(model(ids[:, 20:], **using(model, cache)).logits, model(ids).logits[:, 20:]) < CLOSE
    with model.model.layers[1].register_forward_pre_hook(fail), pytest.raises(failure):
        generate(model, prompts(60, seed=1), cache)
    assert reused(model, prompts(60, seed=1), cache) == [0]


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}])
def test_an_interrupt_at_any_line_of_the_bookkeeping_spares_later_requests(options):
    model, inputs = small("llama", num_hidden_layers=1), prompts(20)
    inputs["input_ids"][:, -2:] = inputs["input_ids"][:, 3:5]
    expected, struck = model(**inputs).logits[:, -1], set()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith("_sequences.py"):
            return None
        if event == "line" and (place := (frame.f_lineno, frame.f_back.f_lineno)) not in struck:
            struck.add(place)
            raise KeyboardInterrupt
        return trace

    cache, is_done, usual = PagedCache(model, "f32", pool_mib=4), False, sys.gettrace()
    generate(model, inputs, cache, max_new_tokens=1)
    while not is_done:
        sys.settrace(trace)
        try:
            is_done = bool(generate(model, inputs, cache, max_new_tokens=2, **options))
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(usual)
        assert error(generate(model, inputs, cache, max_new_tokens=1).logits[0], expected) < CLOSE
    assert len(struck) > 50


def test_nothing_stays_on_the_model_or_its_copies(model):
    before = set(vars(model))
    caches = [PagedCache(model, "f32", pool_mib=1) for _ in range(2)]
    other = copy.deepcopy(model)
    other.lm_head.weight.zero_()
    assert not other(prompts(3)["input_ids"]).logits.any()
    with pytest.raises(ValueError, match="made for another model"):
        generate(other, prompts(3), caches[0])
    del caches[0]
    assert reused(model, prompts(9), caches[0]) == [0]
    del caches
    gc.collect()
    assert set(vars(model)) == before


def test_threads_share_a_model(model):
    def run(seed):
        inputs = prompts(30, seed=seed)
        cache = [None, first, PagedCache(model, "f32", pool_mib=1)][min(seed, 2)]
        return uncached_error(model, inputs, generate(model, inputs, cache, max_new_tokens=20))

    first = PagedCache(model, "f32", pool_mib=1)
    with ThreadPoolExecutor(4) as threads:
        assert all(each < CLOSE for each in threads.map(run, range(4)))


def test_bad_input_names_its_cause(model, cache):
    ids = prompts(8)["input_ids"]
    for options, message in (
        ({"storage": "int3"}, r"storage \(int3\)"),
        ({"eviction": "mru"}, r"eviction \(mru\)"),
        ({"pool_mib": 0}, r"pool_mib \(0\)"),
    ):
        with pytest.raises(ValueError, match=message):
            PagedCache(model, **options)
    with pytest.raises(ValueError, match=r"attention_mask of \[row\]\[column\]"):
        model(ids, attention_mask=torch.zeros(1, 1, 8, 8), **using(model, cache))
    for odd in (ids[0], ids[:, :0]):
        with pytest.raises(ValueError, match=r"must be \[row\]\[column\], with at least one of each"):
            model(odd, **using(model, cache))
    with pytest.raises(ValueError, match="output_attentions"):
        generate(model, prompts(8), cache, output_attentions=True)
    with pytest.raises(ValueError, match="3 rows, but limits.sequences is 2"):
        generate(model, prompts(4, 4, 4), PagedCache(model, limits=kvcache.SequenceLimits(sequences=2), pool_mib=1))
    cache.salt = None
    with pytest.raises(TypeError, match="salt must be str or bytes, and not NoneType"):
        generate(model, prompts(8), cache)


def test_padding_between_tokens_is_exact_or_refused(model, cache):
    inputs = prompts(40)
    inputs["attention_mask"][:, 10:14] = 0
    assert error(*(torch.stack(generate(model, inputs, each).logits) for each in (cache, None))) < CLOSE
    windowed = small("mistral")
    with pytest.raises(ValueError, match="pad on the left"):
        generate(windowed, inputs, PagedCache(windowed, pool_mib=1))


def test_cache_dir_keeps_prompts_across_processes_for_the_same_weights(model, tmp_path):
    program = f"""from small_models import *
from kvcache.transformers import PagedCache
model = small("llama", num_hidden_layers=2)
generate(model, prompts(100), PagedCache(model, "f32", pool_mib=4, cache_dir={str(tmp_path)!r}))"""
    subprocess.run([sys.executable, "-B", "-c", program], cwd=Path(__file__).parent, check=True)
    assert reused(model, prompts(100), PagedCache(model, "f32", pool_mib=4, cache_dir=tmp_path)) == [96]
    model.model.layers[0].self_attn.v_proj.weight[3, 5] += 1
    assert reused(model, prompts(100), PagedCache(model, "f32", pool_mib=4, cache_dir=tmp_path)) == [0]


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="only Linux lists a process's threads")
def test_kernels_start_no_threads_beside_pytorchs(model):
    torch.ones(1 << 20).sum()
    generate(model, prompts(200))
    before = set(Path("/proc/self/task").iterdir())
    cache = PagedCache(model, pool_mib=4)
    generate(model, prompts(200), cache)
    assert set(Path("/proc/self/task").iterdir()) <= before
    assert kvcache.CpuContext().threads() == torch.get_num_threads()


@pytest.mark.parametrize("chunk", [None, 64, 299])
def test_read_share_reads_a_prompt_in_full_and_never_shares_the_answer(model, chunk):
    cache, inputs = PagedCache(model, "f32", pool_mib=4, read_share=kvcache.SelectiveReading(0.25, 64)), prompts(300)
    output = generate(model, inputs, cache, prefill_chunk_size=chunk, max_new_tokens=30)
    expected = model(output.sequences[:, :-1]).logits[0, -30:]
    assert error(output.logits[0], expected[:1]) < CLOSE < error(output.logits[1], expected[1:2])
    assert reused(model, whole(output.sequences), cache, max_new_tokens=1) in ([288], [300])
    assert reused(model, prompts(200), PagedCache(model, "f32", pool_mib=4, read_share=0.25)) == [0]
    with pytest.raises(ValueError, match="share must be above 0"):
        PagedCache(model, read_share=0)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_context_outgrows_the_pool_into_slow_memory(family, tmp_path):
    model, inputs = small(family), prompts(400)
    cache = PagedCache(model, "f32", pool_mib=0.09, slow_memory=kvcache.SlowMemoryConfig(1 << 20, tmp_path))
    assert [reused(model, inputs, cache, prefill_chunk_size=48)[0] > 0 for _ in range(2)] == [False, True]
    assert cache.pool.used_bytes() > 0.09 * 2**20
