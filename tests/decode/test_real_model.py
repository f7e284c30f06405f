"""The default model, against the ids that record_expected.py took from Transformers."""

import re
import sys
import unittest

from harness import EXACT, EXPECTED, column, decode, run

PROMPTS = column(EXPECTED["chat"], "prompt")
ANSWERS = column(EXPECTED["chat"], "output_ids")
SKIPPED = 77


class RealModel(unittest.TestCase):
    def test_batched_runs_equal_transformers(self):
        for name, flags in (("chat", []), ("raw", ["--raw"])):
            results = decode(column(EXPECTED[name], "prompt"), *EXACT, *flags)
            for field in ("prompt_ids", "output_ids", "text"):
                self.assertEqual(column(results, field), column(EXPECTED[name], field), field)

    def test_a_reused_prefix_gives_the_answer_of_a_cold_run(self):
        (cold,) = decode(PROMPTS[1:2], *EXACT, "--threads", "1")
        self.assertEqual((cold["cached_tokens"], cold["output_ids"]), (0, ANSWERS[1]))
        results = decode([PROMPTS[1]] * 2, *EXACT, "--chunk", "7")
        self.assertGreaterEqual(results[1]["cached_tokens"], len(cold["prompt_ids"]) - 16)
        self.assertEqual(column(results, "output_ids"), [ANSWERS[1]] * 2)

    def test_preempted_runs_equal_transformers(self):
        results = decode(PROMPTS, *EXACT, "--pool-mib", "10")
        self.assertGreater(sum(column(results, "preemptions")), 0)
        self.assertEqual(column(results, "output_ids"), ANSWERS)

    def test_preemption_changes_no_token_in_a_lossy_format_either(self):
        flags = ["--storage", "int8", "--max-tokens", "80", "--ignore-eos"]
        crowded = decode(PROMPTS[:2], *flags, "--pool-mib", "3.8", "--chunk", "9")
        self.assertGreater(sum(column(crowded, "preemptions")), 0)
        self.assertEqual(column(crowded, "output_ids"), column(decode(PROMPTS[:2], *flags), "output_ids"))

    def test_streams_text_and_stops_at_the_end_of_the_answer(self):
        output = run("--prompt", "What is the capital of France? Answer in one sentence.").stdout
        self.assertIn("Paris", output)
        self.assertRegex(output, r"first token \d+ ms \| \d\d? tokens at [\d.]+/s \| 0 of \d+ prompt tokens")


if __name__ == "__main__":
    probe = run("--prompt", "a", "--max-tokens", "1", HF_HUB_OFFLINE="1")
    if re.search(r"not in the Hugging Face cache|has no \S+\.(json|safetensors)", probe.stderr):
        print("skipped: the default model is not cached; scripts/demo fetches it")
        sys.exit(SKIPPED)
    unittest.main()
