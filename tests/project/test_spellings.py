"""What the headers must not say, since some engine's build cannot read it. A failure names each line."""

import re
import unittest
from fnmatch import fnmatchcase
from pathlib import Path

LIBRARY = Path(__file__).resolve().parents[2] / "include/kvcache"


def code_of(file):
    """Its lines, without comments, strings, and what only g++ and clang read."""
    text = re.sub(r'//.*|"(?:[^"\\\n]|\\.)*"', "", file.read_text(encoding="utf-8"))
    condition = r"defined\((?:__GNUC__|__clang__|__aarch64__)\)|.*__CUDA_ARCH__"
    guarded = rf"^#(?:el)?if(?:def)? (?:{condition})[\s\S]*?(?=^#(?:el|endif))"
    text = re.sub(guarded, lambda found: "\n" * found[0].count("\n"), text, flags=re.M)
    return re.sub(r"KVCACHE_GNU_ONLY\(.*", "", text).splitlines()


class Spellings(unittest.TestCase):
    def forbid(self, pattern, remedy, but=()):
        """`but` has patterns for the paths that are exempt, from include/kvcache on. Their `*` also matches a `/`."""
        files = {file.relative_to(LIBRARY).as_posix(): file for file in sorted(LIBRARY.rglob("*.*"))}
        for allowed in but:
            self.assertTrue(any(fnmatchcase(name, allowed) for name in files), f"no header matches {allowed}")
        found = [
            f"{name}:{number}: {line.strip()}"
            for name, file in files.items()
            if not any(fnmatchcase(name, allowed) for allowed in but)
            for number, line in enumerate(code_of(file), 1)
            if re.search(pattern, line)
        ]
        self.assertFalse(bool(found), "\n".join([remedy, *found]))

    def test_no_macro_of_windows_h_is_met(self):
        self.forbid(r"\b(min|max)\s*\(", "use lesser or greater, or put the name in brackets")
        self.forbid(r"\b(near|far|small|hyper|interface|pascal|IN|OUT)\b", "use another name")

    def test_msvc_meets_no_gnu_extension(self):
        extension = r"gnu::|__attribute__|__builtin_(?!bit_cast)|__int128|__x86_64__|\[\[no_unique_address"
        self.forbid(extension, "use core/detail/compiler.hpp", but=["core/detail/compiler.hpp"])
        self.forbid(r"\b(asm|__asm__|__restrict__)\b", "use KVCACHE_GNU_ONLY", but=["*.cuh", "cpu/detail/simd/neon*"])

    def test_only_the_tiers_need_exceptions(self):
        self.forbid(r"\b(throw|try|catch)\b", "use require or throw_or_abort", but=["tier/*", "core/error.hpp"])

    def test_nothing_needs_rtti(self):
        self.forbid(r"\b(typeid|dynamic_cast|dynamic_pointer_cast)\b", "use a virtual function")

    def test_fast_math_removes_no_check(self):
        self.forbid(r"std::is(nan|inf|finite)\b", "use is_finite or is_nan")


if __name__ == "__main__":
    unittest.main()
