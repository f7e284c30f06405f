"""What CTest makes of a test that skips, and what CI then makes of that. The argument is Catch2's CMake folder."""

import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
CMAKE = os.environ.get("CMAKE", "cmake")
CTEST = Path(shutil.which(CMAKE)).with_name("ctest")
CATCH = sys.argv.pop(1)
PROJECT = """
cmake_minimum_required(VERSION 3.21)
project(skips NONE)
enable_testing()
add_executable(Python3::Interpreter IMPORTED)
add_executable(kvcache-decode IMPORTED)
set_target_properties(Python3::Interpreter kvcache-decode PROPERTIES IMPORTED_LOCATION "{python}")
include("{root}/tests/support/add_script.cmake")
kvcache_add_script({label} script script.py)
"""
CATCH_PROJECT = """
cmake_minimum_required(VERSION 3.21)
project(skips CXX)
enable_testing()
find_package(Catch2 REQUIRED)
add_executable(cases cases.cpp)
target_link_libraries(cases Catch2::Catch2WithMain)
target_compile_features(cases PRIVATE cxx_std_20)
include("{root}/tests/support/add_cases.cmake")
kvcache_add_cases(cases cpu)
"""
CATCH_CASES = """
#include <catch2/catch_test_macros.hpp>
TEST_CASE("passes") { CHECK(true); }
TEST_CASE("skips") { SKIP(); }
TEST_CASE("skips later") { CHECK(true); SKIP(); }
TEST_CASE("fails four times") { for (int i = 0; i < 4; ++i) CHECK(false); }
TEST_CASE("fails and skips") { CHECK(false); SKIP(); }
"""
PASS, FAIL = "pass", "self.fail()"
NO_TOOL, NO_CPU = "self.skipTest('not installed: wine')", "self.skipTest('missing hardware: AVX2')"


def outcome(*bodies, label="slow"):
    """CTest's status for a script with those cases, and whether CI accepts its skips."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "CMakeLists.txt").write_text(PROJECT.format(python=sys.executable, root=ROOT, label=label))
        cases = "".join(f"  def test_{index}(self): {body}\n" for index, body in enumerate(bodies))
        (folder / "tests").mkdir()
        script = f"import unittest\nclass Cases(unittest.TestCase):\n{cases}unittest.main(verbosity=2)\n"
        (folder / "tests/script.py").write_text(script)
        subprocess.run([CMAKE, "."], cwd=folder, capture_output=True, check=True)
        subprocess.run([CTEST, "--output-junit", "results.xml"], cwd=folder, capture_output=True, check=False)
        check = [sys.executable, ROOT / "scripts/lib/check_skips.py", "results.xml"]
        accepted = subprocess.run(check, cwd=folder, capture_output=True, check=False).returncode == 0
        return ElementTree.parse(folder / "results.xml").find("testcase").get("status"), accepted


class Skips(unittest.TestCase):
    def test_one_skipped_case_makes_a_skip_and_hides_no_failure(self):
        self.assertEqual(outcome(PASS), ("run", True))
        self.assertEqual(outcome(PASS, NO_TOOL), ("notrun", False))
        self.assertEqual(outcome(FAIL, NO_CPU)[0], "fail")

    def test_a_catch2_failure_is_never_taken_for_a_skip(self):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "CMakeLists.txt").write_text(CATCH_PROJECT.format(root=ROOT))
            (folder / "cases.cpp").write_text(CATCH_CASES)
            for arguments in ([".", f"-DCatch2_DIR={CATCH}"], ["--build", "."]):
                subprocess.run([CMAKE, *arguments], cwd=folder, capture_output=True, check=True)
            subprocess.run([CTEST, "--output-junit", "results.xml"], cwd=folder, capture_output=True, check=False)
            cases = ElementTree.parse(folder / "results.xml").iter("testcase")
            found = {case.get("name").removeprefix("cpu/"): case.get("status") for case in cases}
        expected = {"passes": "run", "skips": "notrun", "skips later": "notrun"}
        self.assertEqual(found, expected | {"fails four times": "fail", "fails and skips": "fail"})

    def test_ci_accepts_only_missing_hardware(self):
        self.assertEqual(outcome(*[PASS] * 40, NO_CPU), ("notrun", True))
        self.assertEqual(outcome(NO_CPU, NO_TOOL), ("notrun", False))
        self.assertEqual(outcome("self.skipTest('no CUDA device')", label="gpu"), ("notrun", True))
        self.assertEqual(outcome("self.skipTest('no CUDA device')", label="emulated"), ("notrun", False))


if __name__ == "__main__":
    unittest.main()
