"""PagedCache on prompts with images, against a pass without a cache."""

import sys

import pytest
import torch
from kvcache.transformers import PagedCache, UnsupportedModelError
from small_models import DEVICE, VOCABULARY, error, generate, prompts, small, using

CLOSE = 1e-4
IMAGE = VOCABULARY - 1


@pytest.fixture(scope="module", params=["gemma3", "qwen3_vl", "qwen3_5"])
def model(request):
    """An image's tokens see each other in the first. The others shift the text after it, and the last has states."""
    return small(request.param)


def pictured(model, ids, *images):
    """Puts in an image of 9 tokens for each (row, column, seed)."""
    ids, pixels = ids.clone(), []
    is_gemma = "gemma" in model.config.model_type
    for row, column, seed in images:
        ids[row, column : column + 9] = IMAGE
        shape = (1, 3, 24, 24) if is_gemma else (36, 3 * 2 * 2)
        pixels.append(torch.randn(shape, generator=torch.Generator().manual_seed(seed)))
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long(), "pixel_values": torch.cat(pixels).to(DEVICE)}
    if is_gemma:
        return inputs | {"token_type_ids": (ids == IMAGE).long()}
    grids = torch.tensor([[1, 6, 6]] * len(images), device=DEVICE)
    return inputs | {"mm_token_type_ids": (ids == IMAGE).long(), "image_grid_thw": grids}


def reused(model, inputs, cache, **options):
    """Checks the logits too."""
    output = generate(model, inputs, cache, max_new_tokens=3, suppress_tokens=[0, IMAGE], **options)
    longer = {
        name: torch.nn.functional.pad(tensor, (0, 2), value=int(name == "attention_mask"))
        for name, tensor in inputs.items()
        if name.endswith(("mask", "type_ids"))
    }
    expected = model(**inputs | longer | {"input_ids": output.sequences[:, :-1]}, use_cache=False).logits[:, -3:]
    assert error(torch.stack(output.logits, 1), expected) < CLOSE
    return cache.cached_tokens


def paged(model):
    return PagedCache(model, "f32", pool_mib=8, checkpoint_spacing=16)


def test_an_image_is_reused_and_never_mistaken_for_another(model):
    """An image comes again among as many others, since an encoder's rounding may depend on its batch."""
    cache, ids, has_states = paged(model), prompts(55)["input_ids"], model.config.model_type == "qwen3_5"
    for images, hit in (
        ([(0, 20, 1)], 0),
        ([(0, 20, 1)], 54),
        ([(0, 20, 2)], 20),
        ([(0, 20, 4), (0, 36, 2)], 20),
        ([(0, 20, 4), (0, 36, 3)], 36),
        ([(0, 20, 4), (0, 36, 2)], 54),
    ):
        assert reused(model, pictured(model, ids, *images), cache) == [hit // 16 * 16 if has_states else hit]


def test_text_after_a_request_with_an_image(model):
    cache, ids = paged(model), prompts(40)["input_ids"]
    inputs = pictured(model, ids, (0, 20, 1))
    assert reused(model, inputs, cache) == [0]
    assert reused(model, prompts(30, seed=1), cache) == [0]

    stock = generate(model, inputs)
    turn = generate(model, inputs, cache).sequences
    more = {"input_ids": torch.cat([turn[:, -1:], ids[:, :5]], 1), "attention_mask": turn.new_ones(1, 53)}
    assert error(*(torch.stack(generate(model, more, each).logits) for each in (cache, stock.cache))) < CLOSE


def test_an_image_does_not_shift_a_later_loop_over_forward(model):
    cache, ids = paged(model), prompts(50, seed=1)["input_ids"]
    expected = model(ids, use_cache=False).logits
    generate(model, pictured(model, prompts(40)["input_ids"], (0, 20, 1)), cache)
    cache.reset()
    found = [model(part, **using(model, cache)).logits for part in ids.split(20, 1)]
    assert error(torch.cat(found, 1), expected) < CLOSE
    cache.reset()
    assert error(model(ids, logits_to_keep=1, **using(model, cache)).logits, expected[:, -1:]) < CLOSE
    assert cache.cached_tokens[0] >= 48


def test_rows_with_images_of_their_own(model):
    cache, ids = paged(model), prompts(50, 50, 41)["input_ids"]
    ids[1] = ids[0]
    assert reused(model, pictured(model, ids, (0, 3, 4), (1, 3, 2), (2, 20, 5)), cache) == [0, 0, 0]
    inputs = pictured(model, ids, (0, 3, 1), (1, 3, 2), (2, 20, 1))
    assert reused(model, inputs, cache) == ([0, 48, 0] if model.config.model_type == "qwen3_5" else [3, 49, 11])
    found, expected = (generate(model, inputs, each, num_beams=2).sequences for each in (cache, None))
    assert torch.equal(found, expected) and min(cache.cached_tokens) >= 32


@pytest.mark.parametrize("chunk", [4, 24])
def test_chunks_may_end_inside_an_image(model, chunk):
    cache, inputs = paged(model), pictured(model, prompts(45, 45)["input_ids"], (0, 19, 1), (1, 16, 2))
    assert reused(model, inputs, cache, prefill_chunk_size=chunk) == [0, 0]
    reused(model, inputs, cache, prefill_chunk_size=chunk)
    reused(model, inputs, cache)


def test_a_loop_over_forward_must_not_cut_an_image_whose_tokens_see_each_other():
    model, ids = small("gemma3"), prompts(30)["input_ids"]
    cache, types = paged(model), (torch.arange(30, device=DEVICE) >= 10).long()[None]
    model(ids[:, :20], token_type_ids=types[:, :20], **using(model, cache))
    with pytest.raises(ValueError, match="ended inside an image"):
        model(ids[:, 20:], token_type_ids=types, **using(model, cache))


def test_images_that_see_each_other_across_text_are_refused_from_a_hit_too(monkeypatch):
    model, ids = small("gemma3"), prompts(50)["input_ids"]
    code = sys.modules[type(model).__module__]
    monkeypatch.setattr(code, "get_block_sequence_ids_for_mask", lambda types, device: types - 1)
    cache, both = paged(model), pictured(model, ids, (0, 5, 1), (0, 30, 2))
    assert reused(model, pictured(model, ids, (0, 5, 1)), cache) == [0]
    with pytest.raises(UnsupportedModelError, match="is not causal, with spans"):
        generate(model, both, cache)
    with pytest.raises(ValueError, match="would see this one's image"):
        generate(model, both, cache, prefill_chunk_size=25)


def test_a_prompt_that_sees_all_of_itself_is_never_shared():
    model = small("paligemma")
    cache, inputs = paged(model), pictured(model, prompts(40)["input_ids"], (0, 0, 1))
    inputs["token_type_ids"].zero_()
    for _ in range(2):
        assert error(*(torch.stack(generate(model, inputs, each).logits) for each in (cache, None))) < CLOSE
        assert cache.cached_tokens == [0]
    model.set_attn_implementation("sdpa")
    with pytest.raises(UnsupportedModelError, match="give the token types"):
        generate(model, prompts(9), cache)
