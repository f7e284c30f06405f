"""kvcache-size and kvcache-replay on published files, which are not part of the project.

They are looked for in KVCACHE_DATA, or else in shared/data beside the checkout.
"""

import json
import os
import subprocess
import sys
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


if __name__ == "__main__":
    if not DATA.is_dir():
        print(f"skipped: there is no outside data in {DATA}")
        sys.exit(SKIPPED)
    unittest.main()
