"""Rules that the headers keep, under the compiler given as the first argument. The second chooses the cases."""

import functools
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from support.skips import IS_QUICK

ROOT = Path(__file__).resolve().parents[2]
COMPILER = sys.argv.pop(1)
FLAGS = ["-std=c++20", f"-I{ROOT / 'include'}", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Wpedantic", "-Werror"]
FLAGS += ["-isystem", str(ROOT / "build/deps/include")]  # where the scripts put the tiers' libraries


def compile_text(source, *flags):
    command = [COMPILER, *FLAGS, *flags, "-x", "c++", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True, check=False)


@functools.cache
def reached_from(header):
    """The library's headers that `header` includes on every platform, itself among them."""
    text = re.sub(r"^#if.*?^#endif", "", (ROOT / "include" / header).read_text(encoding="utf-8"), flags=re.M | re.S)
    return frozenset([header]).union(*map(reached_from, re.findall(r'#include "(.*\.hpp)"', text)))


class Alone(unittest.TestCase):
    def test_every_header_compiles_alone(self):
        """Each starts from the precompiled form of the largest header that it includes anyway. This takes clang."""
        include = ROOT / "include"
        headers = [str(path.relative_to(include)) for path in include.rglob("*.hpp")]
        headers.sort(key=lambda header: (len(reached_from(header)), header))
        with tempfile.TemporaryDirectory() as folder:
            for number, header in enumerate(headers):
                source = Path(folder, f"{number}.hpp")
                source.write_text(f"#include <{header}>\n", encoding="utf-8")
                command = [COMPILER, *FLAGS, "-x", "c++-header", source, "-o", f"{source}.pch"]
                if included := reached_from(header) - {header}:
                    start = ["-include-pch", f"{folder}/{max(map(headers.index, included))}.hpp.pch"]
                    if subprocess.run(command + start, capture_output=True, check=False).returncode == 0:
                        continue  # clang 14 can lose a macro along the chain, so a failure is tried afresh
                result = subprocess.run(command, capture_output=True, text=True, check=False)
                self.assertEqual(result.returncode, 0, result.stderr)

    @unittest.skipUnless(shutil.which("nvcc"), "nvcc is not installed")
    def test_every_cuda_header_compiles_alone(self):
        flags = ["-std=c++20", f"-I{ROOT / 'include'}", "-isystem", ROOT / "build/deps/include", "-arch=compute_80"]
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "alone.cu")
            for header in (ROOT / "include").rglob("*.cuh"):
                if IS_QUICK and "detail" in header.relative_to(ROOT).parts:
                    continue
                source.write_text(f'#include "{header}"\n', encoding="utf-8")
                command = ["nvcc", *flags, "--Werror=all-warnings", "--ptx", source, "-o", f"{source}.ptx"]
                result = subprocess.run(command, capture_output=True, text=True, check=False)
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
    unittest.main(verbosity=2)
