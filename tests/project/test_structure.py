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
    ["kvcache.hpp", "any_cache.hpp", "conformance.hpp", "tiers.hpp"],
    ["any_pool.hpp", "cuda.cuh"],
]
ROW_OF = {name: index for index, row in enumerate(ROWS) for name in row}
GUARDED_SYSTEM_HEADERS = {"arm_neon.h", "fcntl.h", "sched.h", "sys/auxv.h", "sys/mman.h", "sys/resource.h", "unistd.h"}

# Public headers that declare nothing themselves: umbrella headers, a macro's header, and a forwarding header.
WITHOUT_DECLARATIONS = {
    "kvcache.hpp",
    "conformance.hpp",
    "tiers.hpp",
    "cuda.cuh",
    "core/host_device.hpp",
    "cuda/hardware.cuh",
}

# The headers that the docs of the first release named. Programs may include them, so none may move.
RELEASED_HEADERS = """
    alloc/block_allocator.hpp cache.hpp conformance.hpp core/config.hpp core/float16.hpp core/ids.hpp
    core/model_shape.hpp core/rope.hpp core/step_plan.hpp core/visibility.hpp cpu/attend.hpp cpu/cpu_context.hpp
    cpu/executor.hpp cpu/gather.hpp cpu/instruction_set.hpp cpu/thread_team.hpp cpu/write.hpp cuda.cuh
    cuda/cuda_context.cuh cuda/hardware.cuh eviction/adaptive.hpp eviction/block_ranking.hpp eviction/budget.hpp
    eviction/eviction_policy.hpp eviction/orders.hpp eviction/ranked.hpp eviction/sink_window.hpp
    interop/export_table.cuh interop/prometheus.hpp interop/table_forms.hpp kvcache.hpp manager/events.hpp
    manager/manager.hpp manager/requests.hpp prefix/block_key.hpp storage/storage.hpp storage/storage_format.hpp
    table/block_table.hpp table/foreign_tables.hpp table/table_view.hpp tier/block_store.hpp tier/cuda.cuh
    tier/digest.hpp tier/disk_store.hpp tier/host_store.hpp tier/remote_store.hpp tier/saved_sequence.hpp
    tier/tiers.hpp tiers.hpp view/attend_options.hpp view/backend.hpp view/batch_view.hpp view/cache_view.hpp
    view/layer_view.hpp view/plane_view.hpp view/sizing.hpp view/tensor.hpp
"""


def squeezed(text):
    return " ".join(text.split())


def public_code(text):
    """A header's code outside every `detail` namespace, without comments, directives and assertions."""
    text = re.sub(r"""//.*|"(?:[^"\\\n]|\\.)*"|'[{}"]'|^\s*#(?:.*\\\n)*.*""", "", text, flags=re.MULTILINE)
    text = re.sub(r"^static_assert\(.*\);$", "", text, flags=re.MULTILINE)
    scopes = []  # for each open brace, whether it opens a `detail` namespace
    code = ""
    for token in re.findall(r"\bnamespace\s+[\w:]+\s*\{|\S", text):
        if token.endswith("{"):
            scopes.append(re.search(r"\bdetail\b", token) is not None)
        elif token == "}":
            scopes.pop()
        elif not any(scopes):
            code += token
    return code


class Structure(unittest.TestCase):
    def test_folders_include_only_from_rows_above(self):
        for file in LIBRARY.rglob("*.*"):
            own = file.relative_to(LIBRARY).parts[0]
            for other in re.findall(r'#include "kvcache/([^/"]+)', file.read_text(encoding="utf-8")):
                self.assertTrue(other == own or ROW_OF[other] < ROW_OF[own], f"{file} includes {other}")

    def test_the_core_needs_only_the_standard_library(self):
        for file in [*LIBRARY.rglob("*.hpp"), *LIBRARY.rglob("*.inl")]:
            if file.is_relative_to(LIBRARY / "tier"):  # which is opt-in, and which kvcache.hpp does not include
                self.assertNotIn("tier", (LIBRARY / "kvcache.hpp").read_text(encoding="utf-8"))
                continue
            for header in re.findall(r"#include <(.+)>", file.read_text(encoding="utf-8")):
                self.assertTrue(
                    re.fullmatch(r"[a-z_]+|\w*intrin\.h", header) or header in GUARDED_SYSTEM_HEADERS, (file, header)
                )

    def test_a_header_outside_detail_declares_something_public(self):
        self.assertEqual(public_code("namespace kvcache {\nnamespace detail { struct a {}; }  // b\n}"), "")
        internal = {
            file.relative_to(LIBRARY).as_posix()
            for file in LIBRARY.rglob("*.*")
            if "detail" not in file.relative_to(LIBRARY).parts and not public_code(file.read_text(encoding="utf-8"))
        }
        self.assertEqual(internal, WITHOUT_DECLARATIONS, "a header with only internals belongs in a detail/ folder")

    def test_the_headers_that_released_docs_named_still_exist(self):
        self.assertEqual([name for name in RELEASED_HEADERS.split() if not (LIBRARY / name).is_file()], [])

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
