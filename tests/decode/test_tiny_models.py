"""Model variants, scheduling and bad input, on small random models that need no download."""

import json
import tempfile
import unittest
from pathlib import Path

import tiny_models
from harness import EXACT, EXPECTED, column, decode, run

PROMPTS = column(EXPECTED["llama3"], "prompt")


class TinyModels(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = tiny_models.write_model(Path(scratch.name), "llama3")
        self.model = ["--raw", "--model", str(self.folder)]

    def assert_refused(self, cause, *arguments):
        result = run(*arguments)
        self.assertGreater(result.returncode, 0)
        self.assertIn(cause, result.stderr)
        self.assertEqual(result.stdout, "")

    def test_each_variant_equals_transformers(self):
        for variant in tiny_models.VARIANTS:
            folder = tiny_models.write_model(self.folder / variant, variant)
            results = decode(PROMPTS, *EXACT, "--raw", "--model", str(folder), "--chunk", "5")
            for field in ("prompt_ids", "output_ids"):
                self.assertEqual(column(results, field), column(EXPECTED[variant], field), (variant, field))

    def test_preemption_changes_no_answer_under_any_policy_or_format(self):
        pools = {"f32": "0.1", "f16": "0.05", "bf16": "0.05", "fp8": "0.027", "int8": "0.04", "int4": "0.04"}
        for storage, pool in pools.items():
            for eviction in (["lru"], ["lfu"], ["fifo"], ["adaptive"], ["sink-window", "--budget", "100"]):
                flags = [*self.model, "--storage", storage, "--eviction", *eviction, "--ignore-eos"]
                flags += ["--max-tokens", "90", "--temperature", "0.8"]
                crowded = decode(PROMPTS * 2, *flags, "--pool-mib", pool, "--chunk", "11")
                self.assertGreater(sum(column(crowded, "preemptions")), 0)
                self.assertEqual(column(crowded, "output_ids"), column(decode(PROMPTS * 2, *flags), "output_ids"))

    def test_a_request_waits_for_room_rather_than_be_preempted(self):
        prompts = [f"{number} {PROMPTS[number % 3]}" for number in range(12)]
        results = decode(prompts, *self.model, "--ignore-eos", "--max-tokens", "30", "--pool-mib", "0.06")
        self.assertEqual(set(column(results, "preemptions")), {0})

    def test_prompts_that_arrive_together_compute_their_common_prefix_once(self):
        prompts = [" ".join([*PROMPTS, str(number)]) for number in range(8)]
        first, *others = decode(prompts, *self.model, "--max-tokens", "3", "--chunk", "20")
        self.assertEqual(first["cached_tokens"], 0)
        self.assertEqual(column(others, "cache_read_tokens"), column(others, "cached_tokens"))  # its older name
        self.assertGreaterEqual(min(column(others, "cached_tokens")), len(first["prompt_ids"]) - 17)

    def test_drafts_change_no_answer(self):
        for variant in tiny_models.VARIANTS:
            folder = tiny_models.write_model(self.folder / variant, variant)
            results = decode(PROMPTS, *EXACT, "--raw", "--model", str(folder), "--chunk", "5", "--draft", "8")
            self.assertEqual(column(results, "output_ids"), column(EXPECTED[variant], "output_ids"), variant)
        for flags in (
            ["--storage", "int4"],
            ["--storage", "int8", "--temperature", "0.1"],
            ["--storage", "f32", "--eviction", "sink-window", "--budget", "40"],
            ["--storage", "f32", "--pool-mib", "0.2"],
            ["--storage", "f32", "--read-share", "0.5", "--max-tokens", "400"],
        ):
            flags = [*self.model, "--ignore-eos", *flags, *([] if "--max-tokens" in flags else ["--max-tokens", "200"])]
            plain, drafted = (decode(PROMPTS, *flags, "--draft", most) for most in ("0", "64"))
            self.assertEqual(column(drafted, "output_ids"), column(plain, "output_ids"), flags)
            accepted, guessed = (sum(column(drafted, name)) for name in ("accepted_tokens", "drafted_tokens"))
            self.assertTrue(0 < accepted < guessed, flags)
        self.assert_refused(
            "--draft cannot go", *self.model, "--prompt", "a", "--draft", "4", "--eviction", "budget-lru"
        )

    def test_a_share_changes_only_answers_past_the_least_that_is_read(self):
        def answer(prompt, *flags):
            flags = (*self.model, "--storage", "f32", "--max-tokens", "50", "--ignore-eos", *flags)
            return decode([prompt], *flags)[0]["output_ids"]

        self.assertEqual(answer(PROMPTS[0], "--read-share", "0.1"), answer(PROMPTS[0]))
        full, partial = answer(tiny_models.QUALITY_TEXT), answer(tiny_models.QUALITY_TEXT, "--read-share", "0.1")
        self.assertEqual(partial[0], full[0])  # the prompt is read in full
        self.assertNotEqual(partial, full)
        self.assertEqual(answer(tiny_models.QUALITY_TEXT, "--read-share", "0.1", "--no-cache"), partial)
        for share in ("0", "25", "nan", "1/4", ""):
            self.assert_refused("above 0 and at most 1", *self.model, "--prompt", "a", "--read-share", share)
        self.assert_refused(
            "--eviction window", *self.model, "--prompt", "a", "--read-share", ".5", "--eviction", "window"
        )

    def test_slower_memory_changes_no_answer(self):
        prompts = [tiny_models.QUALITY_TEXT]
        slow = ["--pool-mib", "0.1", "--slow-mib", "1", "--slow-dir", str(self.folder)]
        for flags in ([], ["--read-share", "0.5", "--draft", "4"]):
            flags = [*self.model, "--storage", "f32", "--max-tokens", "40", "--ignore-eos", "--chunk", "16", *flags]
            expected = column(decode(prompts, *flags), "output_ids")
            self.assertEqual(column(decode(prompts, *flags, *slow), "output_ids"), expected)
        self.assertRegex(run(*flags, *slow, "--prompt", prompts[0]).stdout, r"[1-9]\d* blocks moved")
        self.assert_refused("can never fit", *flags, *slow[:2], "--prompt", prompts[0])
        self.assert_refused("needs --slow-dir", *flags, *slow[:4], "--prompt", "a")

    def test_no_cache_gives_the_same_tokens(self):
        for storage in ("f16", "int4"):
            flags = [*self.model, "--storage", storage, "--ignore-eos", "--max-tokens", "70", "--temperature", "0.8"]
            fresh = decode(PROMPTS * 2, *flags, "--no-cache")
            self.assertEqual(column(fresh, "output_ids"), column(decode(PROMPTS * 2, *flags), "output_ids"))
            self.assertEqual(set(column(fresh, "cached_tokens")), {0})

    def test_a_sweep_has_a_line_for_each_length_and_format(self):
        lines = decode(["the"], *self.model, "--sweep", "5,90")
        self.assertEqual(column(lines, "context"), [5] * 4 + [90] * 4)
        self.assertEqual(column(lines, "storage"), ["f16", "int8", "fp8-e4m3", "int4"] * 2)
        for share in column(lines, "attention_share"):
            self.assertTrue(0 < share < 1, share)

    def test_a_second_process_reads_its_prefix_from_disk_unless_the_weights_changed(self):
        flags = [*self.model, "--ignore-eos", "--max-tokens", "9", "--cache-dir", str(self.folder / "kept")]
        prompt = [" ".join(PROMPTS * 2)]
        (first,), (second,) = decode(prompt, *flags), decode(prompt, *flags)
        self.assertEqual((first["cached_tokens"], second["output_ids"]), (0, first["output_ids"]))
        self.assertGreaterEqual(second["cached_tokens"], len(first["prompt_ids"]) - 16)
        weights = max(self.folder.glob("*.safetensors"))
        data = bytearray(weights.read_bytes())
        data[-4] ^= 1
        weights.write_bytes(data)
        self.assertEqual(decode(prompt, *flags)[0]["cached_tokens"], 0)

    def test_preempted_requests_come_back_from_host_memory(self):
        flags = [*self.model, "--ignore-eos", "--max-tokens", "70", "--temperature", "0.8"]
        crowded = decode(PROMPTS * 2, *flags, "--pool-mib", "0.045", "--chunk", "11", "--host-mib", "1")
        self.assertGreater(sum(column(crowded, "preemptions")), 0)
        self.assertGreater(sum(column(crowded, "loaded_tokens")), 0)
        self.assertEqual(column(crowded, "output_ids"), column(decode(PROMPTS * 2, *flags), "output_ids"))

    def test_sink_window_streams_past_the_pool_and_the_models_context(self):
        flags = [*self.model, "--ignore-eos", "--max-tokens", "2000", "--pool-mib", "0.03", "--chunk", "16"]
        (streamed,) = decode(["the"], *flags, "--eviction", "sink-window", "--budget", "32")
        (full,) = decode(["the"], *flags)
        self.assertEqual((len(streamed["output_ids"]), full["finish_reason"]), (2000, "pool_full"))
        self.assertEqual(streamed["output_ids"][:28], full["output_ids"][:28])

    def test_every_budget_streams_in_a_small_pool_and_is_exact_until_it_is_reached(self):
        flags = [*self.model, "--storage", "f32", "--ignore-eos", "--chunk", "16", "--temperature", "0.8"]
        (full,) = decode(["the"], *flags, "--max-tokens", "400")
        flags += ["--max-tokens", "1000", "--pool-mib", "0.1", "--budget", "96"]
        answers = set()
        for name in ("fifo", "lru", "lfu", "attention", "position"):
            (kept,) = decode(["the"], *flags, "--eviction", f"budget-{name}", "--recent", "8")
            self.assertEqual((len(kept["output_ids"]), kept["output_ids"][:90]), (1000, full["output_ids"][:90]))
            answers.add(tuple(kept["output_ids"]))
        self.assertGreaterEqual(len(answers), 4)
        self.assertEqual(decode(["the"], *flags, "--eviction", "window")[0]["output_ids"][:90], full["output_ids"][:90])

    def test_a_prompt_is_taken_as_typed(self):
        prompts = ["[a,b]", "a,b", "--x", " ", '"a"']
        results = decode(prompts, *self.model, "--max-tokens", "1")
        self.assertEqual([len(ids) - 1 for ids in column(results, "prompt_ids")], [len(text) for text in prompts])

    def test_a_prompt_that_can_never_fit_is_refused(self):
        self.assert_refused("raise --pool-mib", *self.model, "--pool-mib", "0.01", "--prompt", "x" * 100)
        self.assert_refused("context of 512", *self.model, "--prompt", "x" * 600)
        self.assert_refused("is too small", *self.model, "--pool-mib", "0.001", "--prompt", "x")

    def test_bad_arguments_are_refused(self):
        self.assert_refused("UTF-8", *self.model, "--prompt", b"caf\xe9")
        self.assert_refused("--storage", *self.model, "--prompt", "a", "--storage", "int3")
        self.assert_refused("need --eviction sink-window", *self.model, "--prompt", "a", "--budget", "64")
        self.assert_refused("at least 5", *self.model, "--prompt", "a", "--eviction", "sink-window", "--budget", "4")
        self.assert_refused(
            "minimum is 96", *self.model, "--prompt", "a", "--eviction", "budget-fifo", "--budget", "64"
        )
        self.assert_refused("pass --raw", "--model", str(self.folder), "--prompt", "a")
        self.assert_refused("does not exist", "--model", str(self.folder / "nothing"), "--prompt", "a")

    def test_a_missing_or_truncated_file_is_named(self):
        for name in ("model.safetensors", "tokenizer.json", "config.json"):
            whole = (self.folder / name).read_bytes()
            for size in (0, 5, 100, len(whole) - 1):
                (self.folder / name).write_bytes(whole[:size])
                self.assert_refused(name, *self.model, "--prompt", "a")
            (self.folder / name).unlink()
            self.assert_refused(f"has no {name}", *self.model, "--prompt", "a")

    def test_an_unsupported_config_is_named(self):
        config = json.loads((self.folder / "config.json").read_text())
        for change, cause in (
            ({"model_type": "gpt2"}, "'gpt2' is not supported"),
            ({"rope_scaling": {"type": "yarn"}}, "'yarn' is not supported"),
            ({"hidden_size": 64}, "config.json implies [384,64]"),
            ({"hidden_size": "wide"}, "hidden_size cannot be"),
            ({"num_attention_heads": 0}, "num_attention_heads (0)"),
            ({"num_hidden_layers": 3}, "lack model.layers.2"),
            ({"vocab_size": None}, "vocab_size is missing"),
        ):
            (self.folder / "config.json").write_text(json.dumps(config | change))
            self.assert_refused(cause, *self.model, "--prompt", "a")


if __name__ == "__main__":
    unittest.main()
