"""The library as another CMake project uses it."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def cmake(*arguments):
    result = subprocess.run([os.environ["CMAKE"], *map(str, arguments)], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


class Consumers(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)

    def build_and_run(self, *options):
        cmake("-S", ROOT / "tests/project/consumer", "-B", self.folder / "build", *options)
        cmake("--build", self.folder / "build")
        self.assertEqual(subprocess.run([self.folder / "build/consumer"], check=False).returncode, 0)

    def test_as_a_subproject_it_builds_and_installs_nothing(self):
        self.build_and_run(f"-DKVCACHE_SOURCE={ROOT}")
        self.assertEqual(list((self.folder / "build/kvcache").rglob("*.o")), [])
        cmake("--install", self.folder / "build", "--prefix", self.folder / "prefix")
        self.assertFalse((self.folder / "prefix").exists())

    def test_an_installed_tree_is_found_after_it_is_moved(self):
        cmake("-S", ROOT, "-B", self.folder / "library")
        cmake("--install", self.folder / "library", "--prefix", self.folder / "first")
        (self.folder / "first").rename(self.folder / "moved")
        self.build_and_run(f"-DCMAKE_PREFIX_PATH={self.folder / 'moved'}")


if __name__ == "__main__":
    unittest.main()
