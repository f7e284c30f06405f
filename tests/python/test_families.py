"""PagedCache on small random models of each family, against a pass without a cache."""

import sys

import kvcache
import pytest
import torch
from kvcache.transformers import PagedCache, UnsupportedModelError
from small_models import LATENT, error, generate, prompts, small, uncached_error, using

FAMILIES = ["llama", "qwen3", "ministral3", "minimax_m2", "hy_v3", "gpt_oss", "muse_glimmer", "deepseek_v3"]
FAMILIES += ["gemma3", "llama4_text", "gemma4_text", "mimo_v2_flash", "mistral", "gemma2", "gpt2"]
FAMILIES += ["deepseek_v32", "glm_moe_dsa", "mistral_large4", "minimax_m3_vl_text", "kolibri1_1", "doge"]
CLOSE = 1e-4


@pytest.fixture(scope="module", params=FAMILIES)
def model(request):
    return small(request.param)


def paged(model, **options):
    return PagedCache(model, **{"storage": "f32", "pool_mib": 8} | options)


def test_cold_from_a_hit_and_in_chunks(model):
    cache, first, other = paged(model), prompts(61), prompts(61, seed=1)
    second = first | {"input_ids": torch.cat([first["input_ids"][:, :53], other["input_ids"][:, :8]], 1)}
    for inputs, options, reused in (
        (first, {}, 0),
        (first, {}, 60),
        (second, {}, 53),
        (other, {"prefill_chunk_size": 17}, 0),
        (other, {"prefill_chunk_size": 17}, 57),  # all but each chunk's last
    ):
        assert uncached_error(model, inputs, generate(model, inputs, cache, **options)) < CLOSE
        assert cache.cached_tokens == [reused]


@pytest.mark.parametrize("chunk", [None, 16])
def test_a_padded_batch_cold_and_from_hits(model, chunk):
    cache, inputs = paged(model), prompts(47, 5, 30)
    expected = torch.stack(generate(model, inputs).logits)
    for _ in range(2):
        assert error(torch.stack(generate(model, inputs, cache, prefill_chunk_size=chunk).logits), expected) < CLOSE
    # What a padded row left behind is right for the same prompt alone.
    alone = {name: tensor[2:, -30:] for name, tensor in inputs.items()}
    assert uncached_error(model, alone, generate(model, alone, cache)) < CLOSE
    counts_padding = model.config.model_type in ("llama4_text", "minimax_m3_vl_text", "kolibri1_1", "doge")
    assert cache.cached_tokens == [0 if counts_padding else 29]


def test_beams(model):
    inputs, options = prompts(33, 9), {"num_beams": 3, "num_return_sequences": 2, "output_scores": True}
    found, expected = generate(model, inputs, paged(model), **options), generate(model, inputs, **options)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.sequences_scores, expected.sequences_scores, rtol=CLOSE, atol=0)


def test_drafts_longer_than_the_rewind_margin_are_taken_back(model):
    cache, inputs = paged(model), prompts(70)
    inputs["input_ids"][:, -2:] = inputs["input_ids"][:, 3:5]
    for reused in (0, 69):
        output = generate(model, inputs, cache, prompt_lookup_num_tokens=40, max_new_tokens=45)
        assert uncached_error(model, inputs, output) < CLOSE
        assert cache.cached_tokens[0] >= reused


def test_bfloat16_is_as_close_to_float32_as_the_stock_cache():
    for family in ("llama", "deepseek_v3", "gpt_oss"):
        model, ids = small(family), prompts(50)["input_ids"]
        expected = model(ids).logits.flatten()
        stock = error(model.bfloat16()(ids).logits.flatten(), expected)
        assert error(model(ids, **using(model, PagedCache(model, pool_mib=8))).logits.flatten(), expected) < 1.5 * stock


def test_a_latent_model_stores_only_the_latent():
    model = small("deepseek_v3")
    cache = paged(model)
    model(prompts(64)["input_ids"], **using(model, cache))
    assert cache.pool.used_bytes() == 64 * 4 * (LATENT["kv_lora_rank"] + LATENT["qk_rope_head_dim"]) * 4


def test_a_latent_projection_may_be_any_linear_map():
    model, inputs = small("deepseek_v3"), prompts(20)
    for layer in model.model.layers:
        layer.self_attn.kv_b_proj = torch.nn.Sequential(layer.self_attn.kv_b_proj)
    assert uncached_error(model, inputs, generate(model, inputs, paged(model))) < CLOSE
    model.model.layers[2].self_attn.kv_b_proj.append(torch.nn.Tanh())
    with pytest.raises(UnsupportedModelError, match="layer 2 attends to keys or values that are not those in its"):
        paged(model)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "cohere", "stablelm", "smollm3"])
def test_sinks_and_a_window_equal_a_fresh_run_over_the_kept_tokens(family):
    """These pair and place their rotary channels differently, and the last has none."""
    model = small(family, num_hidden_layers=1, **{"no_rope_layers": [0]} if family == "smollm3" else {})
    ids = prompts(60)["input_ids"]
    found = model(ids, **using(model, paged(model, eviction="sink-window", budget=12, sinks=3))).logits
    assert error(found[0, -1], model(torch.cat([ids[:, :3], ids[:, -9:]], 1)).logits[0, -1]) < CLOSE


def test_keys_are_not_shared_across_a_change_of_rotary_frequencies():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 100.0}
    model = small("llama", rope_parameters=rope | {"original_max_position_embeddings": 40, "factor": 2.0})
    cache, long = paged(model), prompts(60)
    short = {name: tensor[:, :25] for name, tensor in long.items()}
    for inputs, reused in ((short, 0), (long, 0), (short, 24)):
        assert uncached_error(model, inputs, generate(model, inputs, cache)) < CLOSE
        assert cache.cached_tokens == [reused]


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("recurrent_gemma", {}, "a recurrent state outside its cache"),
        ("minimax", {}, "cache of its own"),
        ("bloom", {}, "its own code for attention"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "is not causal"),
    ],
)
def test_other_models_are_refused_by_name(family, changes, reason):
    model = small(family, **changes)
    with pytest.raises(UnsupportedModelError, match=rf"{type(model).__name__} \({family}\): .*{reason}"):
        PagedCache(model)
    assert model.config._attn_implementation == "eager" and "forward" not in vars(model)


def test_float64_is_refused():
    with pytest.raises(UnsupportedModelError, match="float64"):
        PagedCache(small("llama").double())


def test_a_models_own_attention_must_do_only_what_its_options_say(monkeypatch):
    model = small("inkling2_text")
    code = sys.modules[type(model).__module__]
    plain = code.eager_attention_forward
    monkeypatch.setattr(
        code, "eager_attention_forward", lambda layer, query, *rest, **more: plain(layer, query.tanh(), *rest, **more)
    )
    with pytest.raises(UnsupportedModelError, match="its own code for attention"):
        PagedCache(model)


def test_a_sparse_layer_reads_its_chosen_keys_with_no_mask(monkeypatch):
    calls, attend = [], kvcache.attend
    monkeypatch.setattr(kvcache, "attend", lambda *given, **options: calls.append(options) or attend(*given, **options))
    for family, shape, run in (("deepseek_v32", (50, 1, 12), 1), ("minimax_m3_vl_text", (50, 2, 4), 4)):
        model = small(family)
        calls.clear()
        model(prompts(50)["input_ids"], **using(model, paged(model)))
        assert (calls[0]["chosen"].shape, calls[0]["run_tokens"], calls[0].get("mask")) == (shape, run, None)
    with pytest.raises(ValueError, match=r"eviction \(window\) drops tokens"):
        paged(model, eviction="window")
