"""PagedCache on small random models with recurrent, convolution or compression states."""

import pytest
import torch
from kvcache.transformers import PagedCache, UnsupportedModelError
from small_models import error, generate, prompts, small, uncached_error, using

FAMILIES = ["qwen3_5_text", "nemotron_h", "granitemoehybrid", "lfm2", "kimi_linear", "qwen4_text", "glm5_next"]
FAMILIES += ["deepseek_v4", "inkling_text", "inkling2_text", "qwen3_next", "bamba", "falcon_h1", "jamba", "mamba2"]
CLOSE = 1e-4


@pytest.fixture(scope="module", params=FAMILIES)
def model(request):
    return small(request.param)


@pytest.fixture(scope="module")
def hybrid():
    return small("qwen3_5_text")


def paged(model, **options):
    return PagedCache(model, **{"storage": "f32", "pool_mib": 8} | options)


def reused(model, inputs, cache, **options):
    """Checks the logits too."""
    assert uncached_error(model, inputs, generate(model, inputs, cache, **{"max_new_tokens": 3} | options)) < CLOSE
    return cache.cached_tokens


def joined(*parts):
    ids = torch.cat(parts, 1)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def test_cold_from_a_checkpoint_and_in_chunks(model):
    cache, first, other = paged(model), prompts(61), prompts(45, seed=1)
    assert reused(model, first, cache) == [0]
    assert reused(model, joined(first["input_ids"][:, :53], other["input_ids"][:, :6]), cache) == [48]
    assert reused(model, other, cache, prefill_chunk_size=19) == [0]
    assert reused(model, other, cache) == [32]


def test_a_padded_batch_in_which_one_row_hits(model):
    cache, inputs = paged(model), prompts(47, 2, 38)
    expected = torch.stack(generate(model, inputs, max_new_tokens=3).logits)
    assert reused(model, {name: tensor[2:, -38:] for name, tensor in inputs.items()}, cache) == [0]
    assert error(torch.stack(generate(model, inputs, cache, max_new_tokens=3).logits), expected) < CLOSE
    counts_padding = model.config.model_type.startswith("inkling")
    assert cache.cached_tokens == [0, 0, 0 if counts_padding else 32]


def test_forks_go_their_own_ways_and_take_back_drafts(model):
    cache, ids, wrong = paged(model), prompts(54, 54)["input_ids"], prompts(6, 6, seed=1)["input_ids"]
    ids[1, :43] = ids[0, :43]
    found = [model(ids[:1, :43], **using(model, cache)).logits.repeat(2, 1, 1)]
    cache.batch_repeat_interleave(2)
    found += [model(ids[:, 43:44], **using(model, cache)).logits]
    cache.activate_past_recording(recurrent_states_to_keep=6)
    for begin, kept in ((44, 3), (47, 0), (47, 6), (53, 1)):  # which cross a block's end, and groups' ends
        logits = model(torch.cat([ids[:, begin : begin + kept], wrong[:, kept:]], 1), **using(model, cache)).logits
        cache.crop(kept - 6)
        found += [logits[:, :kept]]
    assert error(torch.cat(found, 1), model(ids, use_cache=False).logits) < CLOSE


@pytest.mark.parametrize("family", ["qwen3_5_text", "jamba", "deepseek_v4"])
def test_beams_and_drafts_in_generate(family):
    model, inputs = small(family), prompts(21, 9)
    found, expected = (generate(model, inputs, each, num_beams=3) for each in (paged(model), None))
    assert torch.equal(found.sequences, expected.sequences)
    cache, inputs = paged(model), prompts(40)
    inputs["input_ids"][:, -2:] = inputs["input_ids"][:, 3:5]
    assert reused(model, inputs, cache, prompt_lookup_num_tokens=20, max_new_tokens=24) == [0]
    assert reused(model, inputs, cache, assistant_model=small("llama", num_hidden_layers=1), max_new_tokens=6) == [32]


def test_checkpoints_are_at_an_answers_end_at_a_seen_branch_and_at_the_spacing(hybrid):
    cache, ids, other = paged(hybrid), prompts(90)["input_ids"], prompts(20, seed=1)["input_ids"]
    turn = generate(hybrid, joined(ids), cache, max_new_tokens=10).sequences
    assert reused(hybrid, joined(turn, other), cache) == [96]
    assert reused(hybrid, joined(ids[:, :40], other), cache) == [0]
    assert reused(hybrid, joined(ids[:, :40], other.flip(1)), cache) == [32]

    cache = paged(hybrid, checkpoint_spacing=32)
    assert reused(hybrid, joined(ids), cache) == [0]
    assert reused(hybrid, joined(ids[:, :70], other), cache) == [64]


def test_a_padded_row_leaves_a_checkpoint_for_the_same_prompt_alone(hybrid):
    cache, inputs = paged(hybrid), prompts(47, 38)
    assert reused(hybrid, inputs, cache, prefill_chunk_size=23) == [0, 0]
    assert reused(hybrid, joined(inputs["input_ids"][1:, -38:]), cache) == [32]


def test_a_pass_that_cannot_be_cut_is_whole(hybrid):
    cache, inputs = paged(hybrid), prompts(40, 33)
    assert reused(hybrid, inputs, cache) == [0, 0]
    found, expected = (generate(hybrid, inputs, each, output_hidden_states=True) for each in (cache, None))
    assert error(found.hidden_states[0][-1][:, -33:], expected.hidden_states[0][-1][:, -33:]) < CLOSE
    assert error(torch.stack(found.logits), torch.stack(expected.logits)) < CLOSE
    assert cache.cached_tokens == [0, 0]


def test_the_pool_holds_the_states(hybrid):
    cache = paged(hybrid)
    hybrid(prompts(16)["input_ids"], **using(hybrid, cache))
    keys, states = 16 * 2 * 2 * 16 * 4, 2 * (2 * 8 * 12 + (8 + 8 + 24) * 4) * 4
    assert keys + states <= cache.pool.used_bytes() < keys + states + cache.pool.block_bytes()


def test_a_model_that_goes_on_from_a_state_one_token_at_a_time():
    model, inputs = small("zamba"), prompts(36)
    cache = paged(model)
    assert [reused(model, inputs, cache) for _ in range(2)] == [[0], [32]]
    inputs["input_ids"][:, -2:] = inputs["input_ids"][:, 3:5]
    with pytest.raises(UnsupportedModelError, match="only one token at a time"):
        generate(model, inputs, cache, prompt_lookup_num_tokens=3)


def test_a_model_that_asks_for_states_in_the_older_way_is_refused():
    model = small("lfm2")
    model.model.layers[0].register_forward_pre_hook(
        lambda _, __, named: named["cache"].has_previous_state(0) and None, with_kwargs=True
    )
    with pytest.raises(UnsupportedModelError, match="not as in Transformers 5.27"):
        paged(model)


def test_states_go_back_only_over_drafts_and_a_failed_pass_ends_the_request(hybrid):
    def fail(*_):
        raise KeyboardInterrupt

    cache, ids = paged(hybrid), prompts(50)["input_ids"]
    hybrid(ids[:, :20], **using(hybrid, cache))
    with pytest.raises(ValueError, match="its states keep it at 20 or more"):
        cache.crop(-1)
    with hybrid.model.layers[2].register_forward_pre_hook(fail), pytest.raises(KeyboardInterrupt):
        hybrid(ids[:, 20:], **using(hybrid, cache))
    with pytest.raises(ValueError, match="reset the cache"):
        hybrid(ids[:, 20:], **using(hybrid, cache))
    assert cache.pool.used_bytes() == 0
    assert reused(hybrid, joined(ids), cache) == [16]


def test_a_request_that_does_not_fit_says_what_it_needs(hybrid):
    cache = paged(hybrid, pool_mib=0.03)
    with pytest.raises(MemoryError, match="150 tokens need 0.05 MiB"):
        generate(hybrid, prompts(150), cache)
    assert cache.pool.used_bytes() == 0
    assert reused(hybrid, prompts(150), paged(hybrid, pool_mib=0.05), max_new_tokens=1) == [0]


@pytest.mark.parametrize(("storage", "least", "most"), [("f16", 1e-6, 5e-3), ("int4", 1e-3, 0.5)])
@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba2"])
def test_a_format_changes_only_the_keys(family, storage, least, most):
    model, inputs = small(family), prompts(140)
    cache = paged(model, storage=storage)
    for _ in range(2):
        found = uncached_error(model, inputs, generate(model, inputs, cache, max_new_tokens=3))
        assert found < CLOSE if family == "mamba2" else least < found < most
    assert cache.cached_tokens == [128]


@pytest.mark.parametrize("family", ["qwen4_text", "deepseek_v4", "mamba2"])
def test_cache_dir_keeps_checkpoints_and_index_keys(family, tmp_path):
    model = small(family)
    assert [reused(model, prompts(70), paged(model, cache_dir=tmp_path)) for _ in range(2)] == [[0], [64]]
