"""PagedCache on encoder-decoder models, against the stock cache."""

import numpy as np
import pytest
import torch
import transformers
from kvcache.transformers import PagedCache
from small_models import error, generate, prompts, small, using

CLOSE = 1e-4


@pytest.fixture(scope="module", params=["t5", "bart"])
def model(request):
    return small(request.param)


def reused(model, inputs, cache, **options):
    """Checks the logits too."""
    found, expected = (generate(model, inputs, each, **options) for each in (cache, None))
    assert torch.equal(found.sequences, expected.sequences)
    assert error(torch.stack(found.logits), torch.stack(expected.logits)) < CLOSE
    return cache.cached_tokens


def test_an_inputs_keys_are_computed_once_for_all_beams_and_requests(model):
    cache, inputs = PagedCache(model, "f32", pool_mib=4), prompts(37, 20)
    name = "block.1.layer.1.EncDecAttention.k" if model.config.model_type == "t5" else "layers.1.encoder_attn.k_proj"
    rows = []
    with model.get_decoder().get_submodule(name).register_forward_pre_hook(lambda _, given: rows.append(len(given[0]))):
        for _ in range(2):
            generate(model, inputs, cache, num_beams=3)
    assert rows == [2] and cache.pool.statistics().sequences == 6 + 2
    assert reused(model, inputs, cache, num_beams=3, max_new_tokens=20) == [37] * 6
    inputs["input_ids"][1, -1] += 1
    assert reused(model, inputs, cache) == [37, 0]
    cache.salt = "another tenant"
    assert reused(model, inputs, cache) == [0, 0]
    cache.reset()
    assert cache.pool.used_bytes() == 0


def test_a_loop_over_forward_crops_and_forks(model):
    cache, inputs, ids = PagedCache(model, "f32", pool_mib=4), prompts(23), prompts(30, seed=1)["input_ids"]
    expected = model(**inputs, decoder_input_ids=ids, use_cache=False).logits
    output = model(**inputs, decoder_input_ids=ids[:, :20], **using(model, cache))
    assert output.cache is cache and error(output.logits, expected[:, :20]) < CLOSE
    cache.crop(-3)
    cache.batch_repeat_interleave(2)
    twice = {name: tensor.repeat(2, 1) for name, tensor in (inputs | {"decoder_input_ids": ids[:, 17:]}).items()}
    assert error(model(**twice, **using(model, cache)).logits, expected[:, 17:]) < CLOSE


def test_cache_dir_keeps_an_encoders_full_blocks(model, tmp_path):
    for expected in ([0], [32]):
        assert reused(model, prompts(37), PagedCache(model, "f32", pool_mib=4, cache_dir=tmp_path)) == expected


def test_an_input_that_does_not_fit_fails_alone(model):
    cache = PagedCache(model, "f32", pool_mib=0.06)
    with pytest.raises(MemoryError, match="raise pool_mib"):
        generate(model, prompts(60, 60, 60), cache)
    assert cache.pool.statistics().sequences == 0
    assert reused(model, prompts(20), cache) == [0]


def test_each_row_of_the_decoder_needs_one_of_the_encoder(model):
    cache, ids = PagedCache(model, "f32", pool_mib=4), prompts(4, 4)["input_ids"]
    with pytest.raises(ValueError, match=r"rows \(1\) must be as many as the decoder's \(2\)"):
        model(**prompts(9), decoder_input_ids=ids, **using(model, cache))


def test_int4_is_as_close_from_a_hit(model):
    cache, inputs = PagedCache(model, "int4", pool_mib=4), prompts(128)
    expected = generate(model, inputs, max_new_tokens=1).logits[0]
    cold, again = (generate(model, inputs, cache, max_new_tokens=1).logits[0] for _ in range(2))
    assert 1e-3 < error(cold, expected) < 0.3 and error(again, cold) < CLOSE and cache.cached_tokens[0] >= 64


def test_a_decoder_with_windows():
    model = small("t5gemma")
    cache = PagedCache(model, "f32", pool_mib=4)
    assert [reused(model, prompts(37, 20), cache, num_beams=2, max_new_tokens=12)[0] for _ in range(2)] == [0, 37]


def test_flan_t5_gives_the_stock_tokens():
    name = "google/flan-t5-small"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["translate English to German: The house is wonderful.", "What is the capital of France?"]
    inputs, cache = tokenizer(texts, padding=True, return_tensors="pt"), PagedCache(model, pool_mib=32)
    for beams, cached in ((3, 0), (1, inputs["input_ids"].shape[1])):
        found = model.generate(**inputs, num_beams=beams, max_new_tokens=12, cache=cache)
        assert torch.equal(found, model.generate(**inputs, num_beams=beams, max_new_tokens=12))
        assert cache.cached_tokens == [cached] * 2 * beams and "Haus" in tokenizer.decode(found[0])


def test_whisper_gives_the_stock_tokens():
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    time = np.arange(48000) / 16000
    siren = np.sin(2 * np.pi * 600 * time + 200 * np.sin(2 * np.pi * time))
    features = transformers.AutoFeatureExtractor.from_pretrained(name)(siren, sampling_rate=16000, return_tensors="pt")
    options = {"language": "en", "num_beams": 3, "min_new_tokens": 8, "max_new_tokens": 8}
    options |= {"return_dict_in_generate": True, "output_scores": True}
    cache, expected = PagedCache(model, "f32", pool_mib=32), model.generate(**features, **options)
    for cached in (0, 1500):  # The pool has no room for a second copy of the encoder's keys.
        found = model.generate(**features, **options, cache=cache)
        assert torch.equal(found.sequences, expected.sequences) and cache.cached_tokens == [cached] * 3
        torch.testing.assert_close(found.sequences_scores, expected.sequences_scores, rtol=CLOSE, atol=0)
