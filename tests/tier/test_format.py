"""Reads a fixture by docs/tiers.md alone, and fuzzes the reader. The arguments are the libraries' flags."""

import hashlib
import shutil
import struct
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
FIXTURES = TESTS / "tier/fixtures/version-1"
FLAGS = sys.argv[1:]


def digest(*fields):
    parts = [field.encode() if isinstance(field, str) else field for field in fields]
    return hashlib.sha256(
        b"".join(struct.pack("<q", x) if isinstance(x, int) else struct.pack("<q", len(x)) + x for x in parts)
    ).digest()


class Format(unittest.TestCase):
    def test_a_block_is_where_and_what_the_docs_say(self):
        cache = digest("cache", "test", 0, 1, "f16", "f16", 0, 16, 2, 16, 16, 0, 0, 0)
        prefix = digest("prefix", digest("scope", cache, "a", "b"), struct.pack("<16i", *range(16)), 3, 7, "image")
        key = digest("block", prefix, 0)
        record = (FIXTURES / "blocks" / f"{key.hex()}.kv").read_bytes()
        self.assertEqual(struct.unpack("<8sIIQq32s", record[:64]), (b"kvcache\n", 1, 1, 6144, 0, key))
        expected = [
            ((48 * token + 7 * layer + (16 * head + channel) ** 2) % 257 - 128) / 16
            for layer in range(3)
            for head in range(2)
            for _plane in range(2)
            for token in range(16)
            for channel in range(16)
        ]
        self.assertEqual(list(struct.unpack("<3072e", record[64:-8])), expected)

    @unittest.skipUnless(shutil.which("clang++"), "libFuzzer needs clang")
    def test_a_short_run_of_the_fuzzer_finds_nothing(self):
        with tempfile.TemporaryDirectory() as folder:
            checks = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
            includes = [f"-I{TESTS}", f"-I{TESTS.parent / 'include'}"]
            source = TESTS / "tier/fuzz_record.cpp"
            subprocess.run(
                ["clang++", "-std=c++20", *checks, *includes, source, *FLAGS, "-o", "fuzz"], cwd=folder, check=True
            )
            shutil.copytree(FIXTURES, f"{folder}/corpus")
            limits = ["-seed=1", "-runs=20000", "-malloc_limit_mb=64"]
            result = subprocess.run(
                ["./fuzz", *limits, "corpus"], cwd=folder, capture_output=True, text=True, check=False
            )
            self.assertEqual(result.returncode, 0, result.stderr[-4000:])
            self.assertIn("Done 20000 runs", result.stderr)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
