"""`--backend cuda` in the program given as the first argument."""

import os
import sys
import tempfile
import unittest
from pathlib import Path

import tiny_models
from harness import EXPECTED, column, decode, run

os.environ["KVCACHE_DECODE"] = sys.argv.pop(1)


class Cuda(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.scratch = Path(scratch.name)
        folder = tiny_models.write_model(self.scratch / "windowed", "mistral")
        self.model = ["--raw", "--model", str(folder), "--ignore-eos", "--chunk", "16", "--pool-mib", "1"]
        self.flags = [*self.model, "--max-tokens", "12"]
        self.prompts = column(EXPECTED["mistral"], "prompt")[:2]

    def test_equals_transformers(self):
        results = decode(self.prompts, *self.flags, "--backend", "cuda", "--storage", "f32")
        self.assertEqual(column(results, "output_ids"), [case["output_ids"][:12] for case in EXPECTED["mistral"][:2]])

    def test_drafts_change_no_answer(self):
        flags = [*self.model, "--max-tokens", "64", "--storage", "f32"]
        (result,) = decode(self.prompts[:1], *flags, "--backend", "cuda", "--draft", "4")
        (plain,) = decode(self.prompts[:1], *flags)
        self.assertEqual(result["output_ids"], plain["output_ids"])
        self.assertGreater(result["accepted_tokens"], 0)

    def test_equals_the_cpu_with_lossy_policies(self):
        flags = [*self.flags, "--storage", "int8", "--eviction", "sink-window", "--budget", "12"]
        on_cpu, on_cuda = (decode(self.prompts[:1], *flags, "--backend", name) for name in ("cpu", "cuda"))
        self.assertEqual(column(on_cuda, "output_ids"), column(on_cpu, "output_ids"))

    def test_a_budget_follows_attention(self):
        model = ["--raw", "--model", str(tiny_models.write_model(self.scratch / "budget", "llama3"))]
        flags = [*model, "--eviction", "budget-attention", "--budget", "64", "--recent", "8", "--pool-mib", "1"]
        flags += ["--block-size", "8", "--storage", "f32", "--max-tokens", "4", "--ignore-eos"]
        prompt = tiny_models.QUALITY_TEXT[:150]
        on_cpu, on_cuda = (decode([prompt], *flags, "--backend", name) for name in ("cpu", "cuda"))
        self.assertEqual(column(on_cuda, "output_ids"), column(on_cpu, "output_ids"))

    def test_a_cuda_error_is_named(self):
        model = ["--raw", "--model", str(tiny_models.write_model(self.scratch / "full", "llama3"))]
        result = run(*model, "--prompt", "a", "--backend", "cuda", "--storage", "f32", "--pool-mib", "250000")
        self.assertEqual(result.returncode, 1)
        self.assertIn("cudaErrorMemoryAllocation", result.stderr)


if __name__ == "__main__":
    probe = run("--backend", "cuda", "--model", os.devnull, "--prompt", "a")
    if "no CUDA device" in probe.stderr:
        print("skipped:", probe.stderr)
        sys.exit(77)
    unittest.main()
