"""kvcache-quality, the first argument, on a small random model."""

import json
import os
import sys
import tempfile
import unittest
from pathlib import Path

import tiny_models
from harness import EXPECTED, run

os.environ["KVCACHE_DECODE"] = sys.argv.pop(1)
TEXT = tiny_models.QUALITY_TEXT


class Quality(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        folder = tiny_models.write_model(Path(scratch.name), "llama3")
        self.file = folder / "text.txt"
        self.file.write_text(TEXT, encoding="utf-8")
        self.flags = ["--model", str(folder), "--text", str(self.file), "--json"]

    def measure(self, *flags):
        result = run(*self.flags, "--tokens", "256", *flags)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn("256 of 256 tokens", result.stderr)
        return {line["storage"]: line for line in map(json.loads, result.stdout.splitlines())}

    def test_figures_equal_those_from_transformers(self):
        (exact,) = self.measure("--storage", "f32").values()
        self.assertEqual((exact["kl"], exact["top1_agreement"], exact["bits_per_value"]), (0, 1, 32))
        self.assertAlmostEqual(exact["perplexity"] / EXPECTED["quality"][0]["perplexity"], 1, delta=1e-4)
        (lossy,) = self.measure("--storage", "bf16").values()
        for name, value in EXPECTED["quality"][1].items():
            self.assertAlmostEqual(lossy[name] / value, 1, delta=0.1 if name == "kl" else 0.01, msg=name)

    def test_coarser_formats_diverge_more(self):
        order = ["f16", "q8_0", "fp8-e4m3", "fp8-e5m2"]
        lines = self.measure("--storage", "f16", "q8_0", "fp8", "fp8_e5m2", "int8", "int8-int4", "int4", "q4_0-rotated")
        self.assertEqual(sorted(order, key=lambda name: lines[name]["kl"]), order)
        self.assertTrue(0 < lines["int8"]["kl"] < lines["int8-int4"]["kl"] < lines["int4"]["kl"])

    def test_bits_count_scales_and_staged_keys(self):
        width = tiny_models.HEAD_SIZE
        block = (4.5 + 4 + 16 / width) / 2
        self.assertAlmostEqual(self.measure("--storage", "int4")["int4"]["bits_per_value"], block * (4 + 2) / 4)

    def test_eviction_loses_tokens_and_holds_fewer(self):
        (line,) = self.measure("--storage", "f32", "--eviction", "sink-window", "--budget", "32").values()
        self.assertGreater(line["kl"], 0.001)
        self.assertLessEqual(line["bits_per_value"], 32 * 64 / 256)

    def lines(self, *flags):
        result = run(*self.flags, *flags)
        self.assertEqual(result.returncode, 0, result.stderr)
        return [json.loads(line) for line in result.stdout.splitlines()]

    def test_a_smaller_share_reads_less_and_diverges_more(self):
        self.file.write_text(2 * TEXT, encoding="utf-8")
        flags = ["--tokens", "512", "--storage"]
        full, most, half, _, _, coarse = self.lines(*flags, "f32", "int4", "--read-share", "1", "0.8", "0.5")
        self.assertEqual((full["kl"], half["read_share"]), (0, 0.5))
        self.assertTrue(0 < most["kl"] < half["kl"])
        self.assertTrue(full["read_mib"] > most["read_mib"] > half["read_mib"] > full["read_mib"] / 2)
        # A reader that was handed another's prompt scores as it does alone.
        (alone,) = self.lines(*flags, "int4", "--read-share", "0.5")
        self.assertAlmostEqual(alone["kl"] / coarse["kl"], 1, delta=0.01)
        self.assertIn("more than the 256", run(*self.flags, "--tokens", "256", "--read-share", "0.5").stderr)

    def test_every_combination_is_measured_and_a_larger_budget_loses_less(self):
        names = ["window", "sink-window", *(f"budget-{n}" for n in ("fifo", "lru", "lfu", "attention", "position"))]
        lines = self.lines("--tokens", "256", "--eviction", *names, "--budget", "64", "192", "--recent", "8")
        self.assertEqual(
            [(line["eviction"], line["budget"]) for line in lines], [(n, b) for n in names for b in (64, 192)]
        )
        for small, large in zip(lines[::2], lines[1::2], strict=True):
            self.assertGreater(small["kl"], large["kl"])
            if small["eviction"].startswith("budget"):
                self.assertTrue(2.6 < large["peak_mib"] / small["peak_mib"] < 3.01)

    def test_streaming_scores_the_same_strides_as_a_fresh_context(self):
        self.file.write_text(TEXT * 8, encoding="utf-8")
        flags = ["--mode", "streaming", "--tokens", "1200", "--budget", "64", "--samples", "3"]
        full, streamed, fresh = self.lines(*flags, "--eviction", "lru", "sink-window")
        self.assertEqual(fresh["eviction"], "fresh")
        for line in (full, streamed, fresh):
            self.assertEqual([sample["position"] for sample in line["samples"]], [256, 768, 1152])
        self.assertEqual(len({sample["mib"] for sample in streamed["samples"]}), 1)
        self.assertGreater(full["mib"], 10 * streamed["mib"])

    def test_a_random_model_retrieves_nothing(self):
        self.file.write_text(TEXT * 2, encoding="utf-8")
        (line,) = self.lines("--mode", "retrieval", "--tokens", "500", "--samples", "2")
        self.assertEqual([line["recall"], *(line[f"depth_{depth}"] for depth in (10, 30, 50, 70, 90))], [0] * 6)

    def test_files_read_the_same_however_they_were_saved(self):
        expected = self.measure()
        for data in (TEXT.encode("utf-8-sig"), TEXT.encode("utf-16"), TEXT.replace("\n", "\r\n").encode()):
            self.file.write_bytes(data)
            self.assertEqual(self.measure(), expected)

    def test_bad_input_is_named(self):
        def assert_refused(cause, *flags):
            result = run(*self.flags, *flags)
            self.assertEqual((result.returncode > 0, result.stdout), (True, ""))
            self.assertIn(cause, result.stderr)

        assert_refused("context of 512", "--tokens", "513")
        assert_refused("int3 not in", "--storage", "int3")
        assert_refused("needs a lossy --eviction", "--tokens", "200", "--mode", "streaming")
        assert_refused("must be more than 1152", "--tokens", "200", "--mode", "streaming", "--eviction", "window")
        assert_refused("too few to bury", "--tokens", "50", "--mode", "retrieval")
        self.file.write_text("short")
        assert_refused("fewer than --tokens (100)", "--tokens", "100")
        self.file.write_bytes(TEXT.encode("cp1252"))
        assert_refused("is not UTF-8", "--tokens", "100")
        self.file.unlink()
        assert_refused("No such file", "--tokens", "100")


if __name__ == "__main__":
    unittest.main()
