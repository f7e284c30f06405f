"""The layering of the headers, and the code samples of the docs."""

import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LIBRARY = ROOT / "include/kvcache"

# A folder includes only from itself and from the rows above its own.
ROWS = [
    ["core"],
    ["alloc", "table", "eviction", "prefix", "storage"],
    ["manager", "view"],
    ["cache.hpp", "conformance"],
    ["cpu", "cuda"],
    ["interop", "tier"],
    ["kvcache.hpp", "conformance.hpp", "tiers.hpp"],
    ["cuda.cuh"],
]
ROW_OF = {name: index for index, row in enumerate(ROWS) for name in row}
GUARDED_SYSTEM_HEADERS = {"arm_neon.h", "sched.h", "sys/auxv.h", "sys/mman.h"}


def squeezed(text):
    return " ".join(text.split())


class Structure(unittest.TestCase):
    def test_folders_include_only_from_rows_above(self):
        for file in LIBRARY.rglob("*.*"):
            own = file.relative_to(LIBRARY).parts[0]
            for other in re.findall(r'#include "kvcache/([^/"]+)', file.read_text(encoding="utf-8")):
                self.assertTrue(other == own or ROW_OF[other] < ROW_OF[own], f"{file} includes {other}")

    def test_the_core_needs_only_the_standard_library(self):
        for file in [*LIBRARY.rglob("*.hpp"), *LIBRARY.rglob("*.inl")]:
            if file.parent.name == "tier":  # which is opt-in, and which kvcache.hpp does not include
                self.assertNotIn("tier", (LIBRARY / "kvcache.hpp").read_text(encoding="utf-8"))
                continue
            for header in re.findall(r"#include <(.+)>", file.read_text(encoding="utf-8")):
                self.assertTrue(
                    re.fullmatch(r"[a-z_]+|\w*intrin\.h", header) or header in GUARDED_SYSTEM_HEADERS, (file, header)
                )

    def test_every_macro_has_the_librarys_prefix(self):
        texts = [file.read_text(encoding="utf-8") for file in LIBRARY.rglob("*.*")]
        macros = set()
        for text in texts:
            restored = re.findall(r'^#pragma pop_macro\("(\w+)"\)', text, re.MULTILINE)
            macros |= set(re.findall(r"^\s*#\s*(?:define|undef)\s+(\w+)", text, re.MULTILINE)) - set(restored)
        self.assertIn("KVCACHE_HOST_DEVICE", macros)
        self.assertEqual([name for name in macros if not name.startswith("KVCACHE_")], [])

    def test_no_compiler_trace_is_left_at_the_root(self):
        # With no object file to name it after, clang's -ftime-trace writes `.json` into the working folder.
        self.assertEqual([file for file in ROOT.glob("*.json") if b'"traceEvents"' in file.read_bytes()], [])

    def test_the_version_is_stated_once(self):
        header = LIBRARY / "core/version.hpp"
        (version,) = re.findall(r'version = "(.+)"', header.read_text(encoding="utf-8"))
        folders = ("cmake", "docs", "include", "packaging", "scripts")
        files = [
            ROOT / "CMakeLists.txt",
            ROOT / "README.md",
            *(file for name in folders for file in (ROOT / name).rglob("*")),
        ]
        files = [file for file in files if file.is_file() and "build" not in file.relative_to(ROOT).parent.parts]
        pattern = rf"(?<![\d.]){re.escape(version)}(?!\d)".encode()
        self.assertEqual([file for file in files if re.search(pattern, file.read_bytes())], [header])

    def test_every_code_sample_is_taken_from_a_compiled_file(self):
        files = [file for folder in ("examples", "tests/docs") for file in (ROOT / folder).rglob("*.[ch]*")]
        compiled = [squeezed(file.read_text(encoding="utf-8")) for file in files]
        for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
            for sample in re.findall(r"```cpp\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
                self.assertTrue(any(squeezed(sample) in source for source in compiled), f"{page.name}:\n{sample}")


if __name__ == "__main__":
    unittest.main()
