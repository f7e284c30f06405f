"""What CTest makes of a script that skips, and what CI then makes of that."""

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
        ctest = Path(shutil.which(CMAKE)).with_name("ctest")
        subprocess.run([ctest, "--output-junit", "results.xml"], cwd=folder, capture_output=True, check=False)
        check = [sys.executable, ROOT / "scripts/lib/check_skips.py", "results.xml"]
        accepted = subprocess.run(check, cwd=folder, capture_output=True, check=False).returncode == 0
        return ElementTree.parse(folder / "results.xml").find("testcase").get("status"), accepted


class Skips(unittest.TestCase):
    def test_one_skipped_case_makes_a_skip_and_hides_no_failure(self):
        self.assertEqual(outcome(PASS), ("run", True))
        self.assertEqual(outcome(PASS, NO_TOOL), ("notrun", False))
        self.assertEqual(outcome(FAIL, NO_CPU)[0], "fail")

    def test_ci_accepts_only_missing_hardware(self):
        self.assertEqual(outcome(*[PASS] * 40, NO_CPU), ("notrun", True))
        self.assertEqual(outcome(NO_CPU, NO_TOOL), ("notrun", False))
        self.assertEqual(outcome("self.skipTest('no CUDA device')", label="gpu"), ("notrun", True))
        self.assertEqual(outcome("self.skipTest('no CUDA device')", label="emulated"), ("notrun", False))


if __name__ == "__main__":
    unittest.main()
