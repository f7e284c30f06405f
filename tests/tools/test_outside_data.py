"""kvcache-size and kvcache-replay on published files, which are not part of the project.

They are looked for in KVCACHE_DATA, or else in shared/data beside the checkout.
"""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SIZE, REPLAY = sys.argv.pop(1), sys.argv.pop(1)
DATA = Path(os.environ.get("KVCACHE_DATA") or Path(__file__).resolve().parents[3] / "shared/data")
SKIPPED = 77


def lines(*command):
    output = subprocess.run([*map(str, command), "--json"], stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


class OutsideData(unittest.TestCase):
    def test_published_configs(self):
        for name, figure, expected in (
            ("deepseek-v3.1", "total_bytes", 2_302_672_896),
            ("gemma-3-27b", "total_bytes", 3_120_562_176),
            ("gpt-oss-20b", "total_bytes", 808_452_096),
            ("qwen3-next-80b", "total_bytes", 805_306_368),
            ("glm-5.2-nvfp4", "bytes_per_token", 89_856),
            ("glm-5.2-nvfp4", "index_bytes", 21 * 128 * 2 * 32768),
            ("qwen3-next-80b", "recurrent_bytes", 36 * 32 * 128 * 128 * 4),
            ("mimo-v2-flash", "bytes_per_token", 222_720),
            ("nemotron-super-49b", "bytes_per_token", 200_704),
        ):
            (found,) = lines(SIZE, DATA / f"configs/{name}.json", "--tokens", "32K")
            self.assertEqual(found[figure], expected, name)

    def test_adaptive_is_far_above_lru_on_the_chat_trace_and_repeats_itself(self):
        trace = DATA / "traces/conversation_trace.jsonl"
        found = lines(REPLAY, trace, "--eviction", "lru,adaptive,adaptive", "--capacity-blocks", 2000)
        lru, adaptive, again = (line["hit_rate"] for line in found)
        self.assertAlmostEqual(lru, 0.0564, delta=0.002)
        self.assertGreater(adaptive, 1.5 * lru)
        self.assertEqual(adaptive, again)

    def test_checkpoints_get_twice_the_hits_of_a_state_in_every_block(self):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text('{"model_type": "qwen3_5", "text_config": {}}', encoding="utf-8")
            flags = ["--model", folder, "--eviction", "lru", "--capacity-blocks", 8000, "--checkpoint-spacing", "0,512"]
            checkpoints, everywhere = lines(REPLAY, DATA / "traces/conversation_trace.jsonl", *flags)
        self.assertGreater(checkpoints["hit_rate"], 2 * everywhere["hit_rate"])


if __name__ == "__main__":
    if not DATA.is_dir():
        print(f"skipped: there is no outside data in {DATA}")
        sys.exit(SKIPPED)
    unittest.main()
