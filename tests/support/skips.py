"""Reasons to skip a case. CI accepts only those that say "missing hardware"."""

import platform
import shutil
import unittest
from pathlib import Path
from typing import Any

on_x86 = unittest.skipUnless(platform.machine() == "x86_64", "missing hardware: an x86-64 CPU")


def needs(*programs: str) -> Any:
    missing = [program for program in programs if shutil.which(program) is None]
    return unittest.skipIf(missing, f"not installed: {', '.join(missing)}")


def has_avx2() -> bool:
    return "avx2" in Path("/proc/cpuinfo").read_text(encoding="utf-8").split()
