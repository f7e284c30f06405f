"""What a run leaves out. Of reasons to skip a case, CI accepts only those that say "missing hardware"."""

import os
import platform
import shutil
import unittest
from pathlib import Path
from typing import Any

IS_QUICK = os.environ.get("KVCACHE_QUICK") == "ON"
"""Whether to compile fewer combinations, as CONTRIBUTING.md lists."""
OPTIMISED = ["-O2", "-DFEW_FORMATS"] if IS_QUICK else ["-O2"]
"""The flags for an optimised build of cpu/instruction_sets.cpp."""

on_x86 = unittest.skipUnless(platform.machine() == "x86_64", "missing hardware: an x86-64 CPU")


def needs(*programs: str) -> Any:
    missing = [program for program in programs if shutil.which(program) is None]
    return unittest.skipIf(missing, f"not installed: {', '.join(missing)}")


def has_avx2() -> bool:
    return "avx2" in Path("/proc/cpuinfo").read_text(encoding="utf-8").split()
