"""Rules that the headers keep, under the compiler given as the first argument. The second chooses the cases."""

import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COMPILER = sys.argv.pop(1)
FLAGS = ["-std=c++20", f"-I{ROOT / 'include'}", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Wpedantic", "-Werror"]
FLAGS += ["-isystem", str(ROOT / "build/deps/include")]  # where the scripts put the tiers' libraries


def compile_text(source, *flags):
    command = [COMPILER, *FLAGS, *flags, "-x", "c++", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True, check=False)


class Alone(unittest.TestCase):
    def test_every_header_compiles_alone(self):
        for header in sorted((ROOT / "include").rglob("*.hpp")):
            result = compile_text(f"#include <{header.relative_to(ROOT / 'include')}>\n", "-fsyntax-only")
            self.assertEqual(result.returncode, 0, result.stderr)

    @unittest.skipUnless("clang" in COMPILER, "one compiler is enough")
    def test_every_cuda_header_compiles_alone_for_the_emulator(self):
        emulator = [f"-I{ROOT / 'tests/emulator/include'}", f"-I{ROOT / 'tests'}"]
        for header in sorted((ROOT / "include").rglob("*.cuh")):
            command = [COMPILER, *emulator, *FLAGS, "-Wno-unknown-pragmas", "-fsyntax-only", "-x", "c++", "-"]
            source = f"#include <{header.relative_to(ROOT / 'include')}>\n"
            result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
            self.assertEqual(result.returncode, 0, result.stderr)


class Together(unittest.TestCase):
    def test_two_translation_units_link_and_run_unoptimised(self):
        sources = [ROOT / "tests/project/consumers/plain" / name for name in ("main.cpp", "second.cpp")]
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([COMPILER, *FLAGS, "-O0", "-pthread", *sources, "-o", f"{folder}/program"], check=True)
            self.assertEqual(subprocess.run([f"{folder}/program"], check=False).returncode, 0)

    def test_a_wrong_policy_is_named_by_its_concept(self):
        arguments = ["kv<f16>", "lru", "cpu_backend", "free_list", "flat_table"]
        concepts = ["storage_policy", "eviction_policy", "cache_backend", "block_allocator", "block_table"]
        source = "#include <kvcache/kvcache.hpp>\nusing namespace kvcache;\nstruct mine {};\n"
        for index in range(len(arguments)):
            source += f"cache<{', '.join([*arguments[:index], 'mine', *arguments[index + 1 :]])}>* wrong{index};\n"
        errors = compile_text(source + "kv<mine>* format;\n", "-fsyntax-only").stderr
        for concept in [*concepts, "storage_format"]:
            self.assertIn(concept, errors)
        self.assertLess(len(errors.splitlines()), 400)


if __name__ == "__main__":
    if shutil.which(COMPILER) is None:
        print(f"skipped: {COMPILER} is not installed")
        sys.exit(77)
    unittest.main()
