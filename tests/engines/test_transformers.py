"""examples/transformers, against the stock cache."""

import gc
import sys
import unittest
from pathlib import Path

import torch
import transformers as hf

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples/transformers"))
from paged_cache import PagedCache  # noqa: E402

PROMPTS = [
    "The keeper of the lighthouse climbed the stairs every night, lit the lamp, and wrote in his book that",
    "def fibonacci(n):",
    "The keeper of the lighthouse climbed the stairs every night, lit the lamp, and slept. Où est le café?",
]
SMALL = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "head_dim": 16}
SMALL |= {"num_key_value_heads": 2, "initializer_range": 0.3, "pad_token_id": 0, "eos_token_id": None}


def generate(model, inputs, **options):
    return model.generate(**inputs, **{"max_new_tokens": 24, "do_sample": False, "pad_token_id": 0} | options).tolist()


def random_model(config):
    torch.manual_seed(1)
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()


def random_prompts(*lengths):
    ids = torch.randint(1, 99, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(2))
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


class RealModels(unittest.TestCase):
    def test_two_families_give_the_stock_tokens_cold_padded_and_reused(self):
        for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"):
            model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
            tokenizer.pad_token = tokenizer.eos_token
            one, padded = (tokenizer(rows, padding=True, return_tensors="pt") for rows in (PROMPTS[:1], PROMPTS))
            lengths = padded["attention_mask"].sum(1).tolist()
            expected = generate(model, padded)
            cache = PagedCache(model, storage="f32")

            self.assertEqual(generate(model, one, cache=cache), generate(model, one))
            self.assertEqual(cache.cached_tokens, [0])
            cache.reset()
            self.assertEqual(generate(model, padded, cache=cache), expected)
            self.assertEqual(cache.cached_tokens[:2], [lengths[0] - 1, 0])
            self.assertGreater(cache.cached_tokens[2], 10)
            cache.reset()
            self.assertEqual(generate(model, padded, cache=cache), expected)
            self.assertEqual(cache.cached_tokens, [length - 1 for length in lengths])


class RandomModels(unittest.TestCase):
    def setUp(self):
        self.model = random_model(hf.LlamaConfig(num_hidden_layers=2, **SMALL))
        self.inputs = random_prompts(40, 7)

    def test_windows_soft_caps_and_sink_logits(self):
        shared = SMALL | {"num_hidden_layers": 4, "sliding_window": 9}
        for config in (
            hf.MistralConfig(**shared),
            hf.Gemma2Config(attn_logit_softcapping=1.0, query_pre_attn_scalar=7, tie_word_embeddings=False, **shared),
            hf.GptOssConfig(num_local_experts=2, num_experts_per_tok=1, **shared),
        ):
            model = random_model(config)
            found = generate(model, self.inputs, cache=PagedCache(model, storage="f32"))
            self.assertEqual(found, generate(model, self.inputs), config.model_type)

    def test_beams_drafts_and_chunks(self):
        for inputs, options in (
            (self.inputs, {"num_beams": 3}),
            (self.inputs, {"prefill_chunk_size": 16}),
            (random_prompts(90), {"prompt_lookup_num_tokens": 4}),
        ):
            found = generate(self.model, inputs, cache=PagedCache(self.model, storage="f32"), **options)
            self.assertEqual(found, generate(self.model, inputs, **options), options)

    def test_every_policy_gives_logits_within_its_precision(self):
        ids = random_prompts(40)["input_ids"]
        with torch.no_grad():
            expected = self.model(ids).logits
            for storage, least, most in (
                ("f32", 0, 1e-5),
                ("f16", 1e-5, 5e-3),
                ("bf16", 1e-3, 5e-2),
                ("int8", 1e-3, 0.1),
                ("fp8", 1e-2, 0.4),
                ("int4", 1e-2, 0.5),
            ):
                for eviction in ("lru", "lfu", "fifo", "sink-window"):
                    found = self.model(ids, cache=PagedCache(self.model, storage, eviction)).logits
                    self.assertTrue(least <= (found - expected).norm() / expected.norm() < most, (storage, eviction))

    def test_sink_window_equals_a_fresh_run_over_the_kept_tokens(self):
        model = random_model(hf.LlamaConfig(num_hidden_layers=1, **SMALL))
        ids = random_prompts(60)["input_ids"]
        with torch.no_grad():
            found = model(ids, cache=PagedCache(model, "f32", "sink-window", budget=12, sinks=3)).logits[0, -1]
            expected = model(torch.cat([ids[:, :3], ids[:, -9:]], 1)).logits[0, -1]
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)

    def test_a_salt_isolates_prompts(self):
        cache = PagedCache(self.model)
        for salt, reused in (("a", [0, 0]), ("b", [0, 0]), ("a", [39, 6])):
            cache.reset()
            cache.salt = salt
            generate(self.model, self.inputs, cache=cache, max_new_tokens=2)
            self.assertEqual(cache.cached_tokens, reused)

    def test_errors_name_their_cause_and_leave_the_model_as_it_was(self):
        expected = generate(self.model, self.inputs)
        self.assertRaisesRegex(ValueError, r"storage \(int3\)", PagedCache, self.model, storage="int3")
        cache = PagedCache(self.model, storage="f32", pool_mib=0.04)
        self.assertRaisesRegex(MemoryError, "raise pool_mib", generate, self.model, self.inputs, cache=cache)
        self.assertEqual(cache.pool.used_bytes(), 0)
        self.assertEqual(generate(self.model, self.inputs), expected)
        del cache
        gc.collect()
        self.assertEqual(len(self.model._forward_pre_hooks), 0)


if __name__ == "__main__":
    unittest.main()
