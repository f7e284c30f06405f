"""Reads fixtures by docs/tiers.md alone, and fuzzes the reader. The arguments are the libraries' flags."""

import hashlib
import io
import shutil
import struct
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
FIXTURES = TESTS / "tier/fixtures"
FLAGS = sys.argv[1:]


def digest(*fields):
    parts = [field.encode() if isinstance(field, str) else field for field in fields]
    return hashlib.sha256(
        b"".join(struct.pack("<q", x) if isinstance(x, int) else struct.pack("<q", len(x)) + x for x in parts)
    ).digest()


def payload(name, version, kind, key):
    record = (FIXTURES / f"version-{version}" / name).read_bytes()
    header = struct.unpack("<8sIIQq32s", record[:64])
    if header != (b"kvcache\n", version, kind, len(record) - 72, 0, key):
        raise ValueError(f"{name} has the header {header}")
    return io.BytesIO(record[64:-8])


def stored(version, kind, key):
    return payload(f"blocks/{key.hex()}.kv", version, kind, key)


def take(stream, layout):
    return list(struct.unpack("<" + layout, stream.read(struct.calcsize("<" + layout))))


def take_array(stream, count, code):
    return take(stream, f"{count}{code}{-struct.calcsize(f'<{count}{code}') % 16}x")


def made(position, layer, channel):
    """What the stand-in for a model in rig.hpp writes, when each token is its position."""
    return ((48 * position + 7 * layer + channel**2) % 257 - 128) / 16


def made_states(length):
    def recurrent(words):
        return [sum((token + word) * 3 ** (length - 1 - token) for token in range(length)) for word in range(words)]

    return [*recurrent(330), *range(length - 3, length), *recurrent(6)]


def e4m3(code):
    exponent, fraction = code >> 3 & 15, code & 7
    return (-1) ** (code >> 7) * (fraction + (8 if exponent else 0)) * 2.0 ** (max(exponent, 1) - 10)


def bf16(bits):
    return struct.unpack("<f", struct.pack("<I", bits << 16))[0]


# hybrid_config of rig.hpp: the keep rule and keys_from, the heads, the index plane, and the two states.
HYBRID = digest(
    *("cache with index planes or states", "test", 0, 1, "f16", "f16", 0, 4, 2, 16, 16),
    *(0, "all", -1, 2, 16, 16, 5, 1, "fp8-e4m3", 0, 0, 0, 0),
    *(0, "all", -1, 0, 0, 0, 0, 30, 44, 3, 4),
    *(0, "all", -1, 2, 16, 16, 6, 3, "f16", 2, 12, 0, 0),
    *(0, "all", -1, 0, 0, 0, 3, 8, "f32", 0, 0, 0, 0),
)
ONE_LAYER = digest("cache", "test", 0, 1, "f16", "f16", 0, 16, 2, 16, 16, 0)
NEVER = 2**31 - 1


class Format(unittest.TestCase):
    def test_a_block_is_where_and_what_the_docs_say(self):
        cache = digest("cache", "test", 0, 1, "f16", "f16", 0, 16, 2, 16, 16, 0, 0, 0)
        prefix = digest("prefix", digest("scope", cache, "a", "b"), struct.pack("<16i", *range(16)), 3, 7, "image")
        block = stored(1, 1, digest("block", prefix, 0))
        for layer in range(3):
            self.check_keys(block, layer, range(16), 16)
        self.assertEqual(block.read(), b"")

    def test_so_are_index_planes_and_a_checkpoint(self):
        prefix = digest("scope", HYBRID, "", "")
        for first, media in ((0, (3, 7, "image", "bidirectional")), (4, ())):
            prefix = digest("prefix", prefix, struct.pack("<4i", *range(first, first + 4)), *media)
            block = stored(2, 1, digest("block", prefix, 0))
            self.check_hybrid_block(block, range(first, first + 4))
            self.assertEqual(block.read(), b"")
        self.assertEqual(stored(2, 3, digest("checkpoint", prefix)).read(), struct.pack("<339I", *made_states(8)))

    def test_so_is_the_last_block_of_an_encoder(self):
        prefix = digest("prefix", digest("scope", ONE_LAYER, "", ""), struct.pack("<5i", *range(5)), 0, 5, "audio")
        self.check_keys(stored(2, 1, digest("block", prefix, 0)), 0, range(5), 16)

    def test_so_is_a_sequence_with_states(self):
        saved = payload("hybrid.kv", 2, 2, digest("scope", HYBRID, "a", ""))
        self.assertEqual(take(saved, "if5i"), [NEVER, 1, 0, 0, 1, 3, 7])
        self.assertEqual(take(saved, "10i"), [10, 0, 0, 0, 0, 0, 1, 3, 0, 3])
        self.assertEqual([take(saved, "4i2f")[0] for _ in range(3)], [0, 4, 8])
        for positions in (range(4), range(4, 8), range(8, 10)):
            self.check_hybrid_block(saved, positions)
        self.assertEqual(saved.read(), struct.pack("<339I", *made_states(10)))

    def test_so_is_one_that_reads_selectively(self):
        saved = payload("selective.kv", 2, 2, digest("scope", ONE_LAYER, "a", ""))
        self.assertEqual(take(saved, "if4i"), [17, 0.25, 16, 0, 0, 20])

    def check_keys(self, stream, layer, positions, block_size):
        for head in (0, 0, 1, 1):  # keys, and then values
            written = [made(position, layer, 16 * head + channel) for position in positions for channel in range(16)]
            self.assertEqual(take_array(stream, 16 * block_size, "e"), written + [0] * (16 * block_size - len(written)))

    def check_hybrid_block(self, stream, positions):
        def entries(layer, width, tokens):
            written = [made(last, layer, i) for last in positions if (last + 1) % tokens == 0 for i in range(width)]
            return written + [0] * (-(-4 // tokens) * width - len(written))

        self.check_keys(stream, 0, positions, 4)
        codes, scales = take_array(stream, 20, "B"), take_array(stream, 4, "H")
        for index, expected in enumerate(entries(0, 5, 1)):
            self.assertAlmostEqual(e4m3(codes[index]) * bf16(scales[index // 5]), expected, delta=abs(expected) / 16)
        self.check_keys(stream, 2, positions, 4)
        self.assertEqual(take_array(stream, 12, "e"), entries(2, 6, 3))
        self.assertEqual(take_array(stream, 3, "f"), entries(3, 3, 8))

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
