"""Builds this folder's programs as engines build. Arguments: the folders of xxHash's, OpenSSL's and hiredis's headers,
and then the cases."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from support.skips import OPTIMISED, has_avx2, needs, on_x86

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
INCLUDE = ROOT / "include"
WINDOWS_OPENSSL = ROOT / "build/windows/Library"
CMAKE = os.environ.get("CMAKE", "cmake")
XXHASH, OPENSSL, HIREDIS = (Path(sys.argv.pop(1)) for _ in range(3))
MINGW = "x86_64-w64-mingw32-g++-posix"
FLAGS = ["-std=c++20", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Werror", f"-I{INCLUDE}", f"-I{HERE.parent}"]
KERNEL_FLAGS = f"-DKERNEL_FLAGS={';'.join(OPTIMISED)}"
PROGRAMS = [HERE.parent / "cpu/instruction_sets.cpp", HERE / "core.cpp", HERE / "tiers.cpp"]


class Case(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)
        self.environment = dict(os.environ)

    def call(self, *command, status=0):
        result = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, cwd=self.folder, env=self.environment, check=False
        )
        self.assertEqual(result.returncode, status, result.stdout + result.stderr)
        return result.stdout + result.stderr

    def build(self, compiler, flags, *options):
        self.call(
            CMAKE, "-S", HERE, "-B", ".", f"-DCMAKE_CXX_COMPILER={compiler}", f"-DCMAKE_CXX_FLAGS={flags}", *options
        )
        self.call(CMAKE, "--build", ".")

    def run_tests(self, *options):
        """Returns the names of those that passed."""
        output = self.call(Path(shutil.which(CMAKE)).with_name("ctest"), "--output-on-failure", *options)
        return set(re.findall(r"Test +#\d+: (\w+) \.+ +Passed", output))

    def libraries(self):
        """A folder of the tiers' libraries' headers, with none of this system's own beside them."""
        folder = self.folder / "libraries/include"
        shutil.copytree(HIREDIS / "hiredis", folder / "hiredis")
        shutil.copy(XXHASH / "xxhash.h", folder)
        for part in [OPENSSL / "openssl", *OPENSSL.glob("*-linux-gnu/openssl")]:
            shutil.copytree(part, folder / "openssl", dirs_exist_ok=True)
        return folder

    def everything(self):
        """A file with every header but CUDA's."""
        lines = [f'#include "{header}"' for header in sorted(INCLUDE.rglob("*.hpp"), key=lambda x: len(x.parts))]
        (self.folder / "everything.cpp").write_text("\n".join(lines) + "\n", encoding="utf-8")
        return self.folder / "everything.cpp"


@on_x86
@needs(MINGW, "wine", "wineserver")
@unittest.skipUnless(WINDOWS_OPENSSL.exists(), "OpenSSL for Windows is not in build/windows")
class Mingw(Case):
    def test_everything_compiles_after_windows_h(self):
        first = ["-include", "winsock2.h", "-include", HERE / "windows_first.hpp"]
        self.call(MINGW, *FLAGS, "-isystem", self.libraries(), *first, "-fsyntax-only", self.everything())

    def test_the_core_the_kernels_and_the_tiers_run_under_wine(self):
        prefix = self.folder / "xxhash"
        (prefix / "include").mkdir(parents=True)
        header = shutil.copy(XXHASH / "xxhash.h", prefix / "include")
        self.call(MINGW, "-c", "-DXXH_STATIC_LINKING_ONLY", "-DXXH_IMPLEMENTATION", "-xc++", header, "-o", "xxhash.o")
        (prefix / "lib").mkdir()
        self.call("x86_64-w64-mingw32-ar", "rcs", prefix / "lib/libxxhash.a", "xxhash.o")

        self.environment |= {
            "WINEPREFIX": str(self.folder / "wine"),
            "WINEPATH": str(WINDOWS_OPENSSL / "bin"),
            "WINEDEBUG": "-all",
            "LC_ALL": "C.UTF-8",  # for wine to store any file name
        }
        self.call("wineboot", "--init")
        self.addCleanup(self.call, "wineserver", "--wait")
        self.build(
            MINGW,
            "-static",
            "-DCMAKE_SYSTEM_NAME=Windows",
            "-DCMAKE_CROSSCOMPILING_EMULATOR=wine",
            KERNEL_FLAGS,
            "-DKVCACHE_WITH_TIERS=ON",
            f"-DCMAKE_PREFIX_PATH={WINDOWS_OPENSSL};{prefix}",
        )
        self.assertEqual(self.run_tests(), {"core", "kernels", "misuse", "tiers"})


@needs("python-zig")
class Macos(Case):
    def test_everything_compiles_for_arm(self):
        self.environment["ZIG_GLOBAL_CACHE_DIR"] = str(self.folder / "zig")
        zig = ["python-zig", "c++", "-target", "aarch64-macos", *FLAGS, "-g0", "-isystem", self.libraries()]
        for source in (self.everything(), *PROGRAMS):
            self.call(*zig, "-fno-sanitize=undefined", "-c", source, "-o", "object.o")


@needs("clang++")
class Libcxx(Case):
    def setUp(self):
        super().setUp()
        probe = ["clang++", "-stdlib=libc++", "-fsyntax-only", "-include", "version", "-xc++", os.devnull]
        if subprocess.run(probe, capture_output=True, check=False).returncode != 0:
            self.skipTest("libc++ is not installed")

    def test_everything_compiles_and_the_programs_run(self):
        self.call("clang++", "-stdlib=libc++", *FLAGS, "-isystem", self.libraries(), "-fsyntax-only", self.everything())
        tiers = ["-DKVCACHE_WITH_TIERS=ON", f"-DCMAKE_PREFIX_PATH={XXHASH.parent}"]
        self.build("clang++", "-stdlib=libc++ -fno-rtti", *tiers)
        self.assertEqual(self.run_tests(), {"core", "kernels", "misuse", "tiers"})


@needs("g++")
class EngineFlags(Case):
    def test_results_are_right_and_misuse_aborts_with_its_message(self):
        self.build("g++", "-ffast-math -fno-exceptions -fno-rtti", KERNEL_FLAGS)
        self.assertEqual(self.run_tests("--exclude-regex", "misuse"), {"core", "kernels"})
        for how, message in (("scale", "scale must be finite"), ("threads", "threads (-1) must be between 0 and 4096")):
            self.assertEqual(self.call("./core", how, status=-signal.SIGABRT), f"kvcache: {message}\n")


@on_x86
@needs("clang++", "g++")
class Microsoft(Case):
    """Neither compiler is here. clang reads the system's headers as itself, and then the library's as one of them."""

    def disguise(self, *lines):
        texts = [file.read_text(encoding="utf-8") for file in [*INCLUDE.rglob("*.hpp"), *PROGRAMS, HERE / "expect.hpp"]]
        headers = {name for text in texts for name in re.findall(r"#include <((?!kvcache/).+)>", text)}
        start = [
            f"#if __has_include(<{name}>)\n#include <{name}>\n#endif"
            for name in sorted(headers)
            if not re.search("intrin|neon", name)
        ]
        macros = ["#undef __GNUC__", "#define _MSC_VER 1940", "#define _M_X64 100"]
        macros += ["#define min(a, b) windows_min", "#define max(a, b) windows_max"]
        (self.folder / "disguise.hpp").write_text("\n".join([*start, *macros, *lines, ""]), encoding="utf-8")
        return ["clang++", *FLAGS, "-isystem", self.libraries(), "-include", "disguise.hpp"]

    def write_intrinsics(self):
        """As in MSVC's headers, vectors are classes: they have no operators, and no cast turns one into another."""
        expand = ["g++", "-O", "-E", "-P", "-include", "immintrin.h", "-xc++", os.devnull]
        signatures = re.findall(
            r"extern __inline\s+([\w\s]+?)\s+__attribute__.*\s+(_mm\w+) ?(\([^)]*\))", self.call(*expand)
        )
        used = set(re.findall(r"\b_mm\w+", "".join(x.read_text(encoding="utf-8") for x in INCLUDE.rglob("*.[hi]*"))))
        lines = ["#pragma once", "#pragma clang system_header", "#define _MM_HINT_T0 1", "#define _MM_HINT_T2 3"]
        lines += [f"using __mmask{bits} = std::uint{bits}_t;" for bits in (8, 16, 32, 64)]
        for bits in (128, 256, 512):
            lines += [f"union __m{bits}{kind} {{ char bytes[{bits // 8}]; }};" for kind in ("", "i", "d", "bh")]
        lines += [
            re.sub(r"(__m\d+i?)_u", r"\1", f"{kind} {name}{rest};")
            for kind, name, rest in signatures
            if name in used - {"_mm_prefetch"}
        ]
        lines += re.findall(r"#define (?:_mm512_setr|_MM_FROUND|_CMP)_.*", self.call(*expand, "-dM"))
        lines += [
            f"{kind} {name}{rest};" for kind, name, rest in signatures if re.fullmatch("_mm512_set_(ps|epi32)", name)
        ]
        lines += ["void __cpuidex(int*, int, int);", "unsigned long long _xgetbv(unsigned);"]
        (self.folder / "immintrin.h").write_text("\n".join(lines) + "\n", encoding="utf-8")
        (self.folder / "intrin.h").write_text("#include <immintrin.h>\n", encoding="utf-8")

    def test_msvc_meets_no_gnu_extension_and_gets_the_vector_kernels(self):
        self.write_intrinsics()
        foreign = ["gnu", "asm", "__asm__", "__attribute__", "__builtin_prefetch", "__builtin_cpu_supports", "__int128"]
        compiler = self.disguise(
            "#undef __clang__",
            "#undef __x86_64__",
            *(f"#define {word} @" for word in foreign),
            "#include <kvcache/kvcache.hpp>",
            "static_assert(kvcache::detail::cpu::avx2::lanes + kvcache::detail::cpu::avx512::lanes == 24);",
        )
        quiet = [
            "-Wno-unknown-attributes",
            "-Wno-unknown-pragmas",
            "-Wno-keyword-macro",
            "-Wno-builtin-macro-redefined",
        ]
        for source in (self.everything(), *PROGRAMS):
            self.call(*compiler, *quiet, "-I.", "-fsyntax-only", source)

    def test_clang_cl_runs_the_vector_kernels(self):
        self.call("clang++", *FLAGS, "-c", HERE.parent / "support/reference.cpp")
        compiler = self.disguise("#define __XSAVEINTRIN_H")  # whose types are right only for Windows
        self.call(
            *compiler, "-fms-extensions", "-fdelayed-template-parsing", PROGRAMS[0], "reference.o", "-o", "kernels"
        )
        self.assertEqual("avx2" in self.call("./kernels").split(), has_avx2())


if __name__ == "__main__":
    unittest.main(verbosity=2)
