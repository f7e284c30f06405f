"""Fail if a test was skipped for any reason but missing hardware.

Usage: check_skips.py RESULTS, the file of CTest's --output-junit
"""

import re
import sys
from xml.etree import ElementTree


def lacks_hardware(name: str, output: str) -> bool:
    if name.startswith("gpu/"):  # They need one, or two, or in a few cases the emulator, where they do run.
        return name != "gpu/not built"
    reasons = re.findall(r" \.\.\. skipped (.*)", output) or [output]  # unittest gives one for each case
    return all("missing hardware" in reason for reason in reasons)


def main(results: str) -> int:
    status = 0
    for case in ElementTree.parse(results).iter("testcase"):
        name, output = case.attrib["name"], case.findtext("system-out") or ""
        if case.attrib["status"] in ("notrun", "disabled") and not lacks_hardware(name, output):
            print(f"error: '{name}' was skipped, and not for missing hardware:\n{output}", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
