"""What nvcc made of the tuned kernels, in the program given as the first argument."""

import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from support.skips import IS_QUICK

PROGRAM = sys.argv.pop(1)
TUNED = re.compile("(decode|prefill)_attention|write_tokens(?!.*(formats|backwards))")  # not with a user's format
# All attention of int4, latent attention in f16, and in each format write and decoding at a width of 128.
SAMPLE = re.compile(r"(?=.*flat_table).*(2kvINS_4int4ES|decode_tuningELi128E|6latentINS_3f16|write_tokens)")


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def assemble_sample(folder):
    """A quick build holds only PTX. Returns a file with machine code for some of its kernels."""
    subprocess.run(["cuobjdump", "--extract-ptx", "all", PROGRAM], cwd=folder, capture_output=True, check=True)
    (ptx,) = Path(folder).glob("*.ptx")
    names = re.findall(r"\.entry (\w+)", ptx.read_text(encoding="utf-8"))
    sample = [name for name in names if TUNED.search(name) and SAMPLE.match(name)]
    code = ["-gencode=arch=compute_80,code=[sm_80,sm_90]", "--entries", ",".join(sample)]
    output_of("nvcc", "--fatbin", *code, ptx, "-o", f"{folder}/sample.fatbin")
    return f"{folder}/sample.fatbin"


def kernels(*flags):
    """The architecture, name and text of each tuned kernel in cuobjdump's output."""
    for section in output_of("cuobjdump", *flags, PROGRAM).split("Fatbin elf code:")[1:]:
        architecture = re.search(r"arch = (sm_\d+)", section)[1]
        for text in re.split(r"Function :? ?", section)[1:]:
            name = text.split()[0].rstrip(":")
            if TUNED.search(name):
                yield architecture, name, text


class MachineCode(unittest.TestCase):
    def test_no_tuned_kernel_spills(self):
        found = list(kernels("--dump-resource-usage"))
        self.assertGreaterEqual({architecture for architecture, _, _ in found}, {"sm_80", "sm_90"})
        for architecture, name, text in found:
            self.assertRegex(text, r"STACK:0 .*LOCAL:0 ", f"{name} for {architecture}")

    def test_they_hold_the_instructions_that_were_meant(self):
        names = {name for _, name, _ in kernels("--dump-resource-usage") if re.search("flat_table.*Li(128|512)E", name)}
        found = list(kernels("--dump-sass", "--function", ",".join(names)))
        self.assertGreaterEqual(len(found), 12)
        for architecture, name, text in found:
            product = r"HMMA\.16816\.F32\.BF16 " if "4bf16" in name else r"HMMA\.16816\.F32 "
            for instruction in (product, r"LDGSTS\.E\.BYPASS\S*\.128", r"LDSM\.16\.M88\.4", r"LDSM\.16\.MT88\.4"):
                self.assertTrue(re.search(instruction, text), f"{name} for {architecture} has no {instruction}")

    def test_write_stores_16_bytes_at_once(self):
        names = {
            name for _, name, _ in kernels("--dump-resource-usage") if re.search("write_tokens.*(int4|int8|3f16)", name)
        }
        found = list(kernels("--dump-sass", "--function", ",".join(names)))
        self.assertGreaterEqual(len(found), 6)
        for architecture, name, text in found:
            self.assertTrue(re.search(r"STG\.E\.128", text), f"{name} for {architecture}")


if __name__ == "__main__":
    if shutil.which("cuobjdump") is None or shutil.which("nvdisasm") is None:
        print("skipped: cuobjdump and nvdisasm are not installed")
        sys.exit(77)
    with tempfile.TemporaryDirectory() as scratch:
        if IS_QUICK:
            PROGRAM = assemble_sample(scratch)
        unittest.main()
