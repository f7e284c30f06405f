"""Builds instruction_sets.cpp for each CPU, unoptimised and optimised, and runs it there or under qemu."""

import subprocess
import tempfile
import unittest
from pathlib import Path

from support.skips import OPTIMISED, has_avx2, needs, on_x86

TESTS = Path(__file__).resolve().parents[1]
INCLUDE = TESTS.parent / "include"
SOURCES = [TESTS / "cpu/instruction_sets.cpp", TESTS / "support/reference.cpp"]


class Case(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def build(self, compiler, *flags):
        warnings = ["-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Werror"]
        command = [compiler, "-std=c++20", *warnings, *flags, f"-I{INCLUDE}", f"-I{TESTS}", *SOURCES]
        subprocess.run([*command, "-o", self.folder / "program"], check=True)

    def checked(self, *emulator):
        result = subprocess.run([*emulator, self.folder / "program"], capture_output=True, text=True, check=False)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout.split()


@on_x86
@needs("g++", "qemu-x86_64")
class X86(Case):
    def test_each_cpu_runs_its_own_paths(self):
        for flags in (["-O0"], OPTIMISED):
            self.build("g++", *flags)
            self.assertIn("portable", self.checked())
            self.assertEqual(self.checked("qemu-x86_64", "-cpu", "Haswell"), ["portable", "avx2"])
            self.assertEqual(self.checked("qemu-x86_64", "-cpu", "Nehalem"), ["portable"])


@unittest.skipUnless(has_avx2(), "missing hardware: a CPU with AVX2")
@needs("g++")
class Avx512(Case):
    def test_its_source_is_right_on_any_cpu_with_avx2(self):
        """qemu has no AVX-512, so the headers that name it are rewritten."""
        changes = {
            "simd/avx512.hpp": {"avx512f,": "", "_mm512_": "soft::", '"+v"': '"+m"'},
            "simd/avx512_dots.hpp": {
                "avx512f,avx512bw,avx512vnni,": "",
                "avx512bf16,": "",
                "_mm512_": "soft::",
                '"+v"': '"+m"',
            },
            "x86_features.hpp": {"= find_x86_features()": "{true, true, true, true}"},
        }
        for name, replacements in changes.items():
            text = (INCLUDE / "kvcache/cpu/detail" / name).read_text(encoding="utf-8")
            for old, new in replacements.items():
                self.assertIn(old, text)
                text = text.replace(old, new)
            (self.folder / "kvcache/cpu/detail/simd").mkdir(parents=True, exist_ok=True)
            (self.folder / "kvcache/cpu/detail" / name).write_text(text, encoding="utf-8")
        self.build(
            "g++",
            "-O0",
            "-mavx2",
            "-mfma",
            "-mf16c",
            "-w",
            "-Wno-psabi",
            f"-I{self.folder}",
            "-include",
            TESTS / "cpu/soft_avx512.hpp",
        )
        self.assertIn("avx512+dot+bf16", self.checked())


@needs("aarch64-linux-gnu-g++", "qemu-aarch64")
class Arm(Case):
    def test_neon(self):
        for flags in (["-O0"], OPTIMISED):
            self.build("aarch64-linux-gnu-g++", *flags, "-static")
            self.assertEqual(self.checked("qemu-aarch64", "-cpu", "cortex-a72"), ["portable", "neon"])
            self.assertEqual(self.checked("qemu-aarch64", "-cpu", "cortex-a76"), ["portable", "neon+dot"])


if __name__ == "__main__":
    unittest.main(verbosity=2)
