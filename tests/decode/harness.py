"""Runs the program that KVCACHE_DECODE names."""

import json
import os
import subprocess
from pathlib import Path

EXPECTED = json.loads(Path(__file__).with_name("expected.json").read_text(encoding="utf-8"))
EXACT = ["--storage", "f32", "--max-tokens", "64", "--ignore-eos"]


def run(*arguments, stdin="", cwd=None, **environment):
    command = [os.environ["KVCACHE_DECODE"], *arguments]
    return subprocess.run(
        command,
        input=stdin,
        cwd=cwd,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=os.environ | environment,
        check=False,
    )


def decode(prompts, *arguments, **environment):
    result = run("--json", *arguments, *(word for prompt in prompts for word in ("--prompt", prompt)), **environment)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.split("\n")[:-1]]  # splitlines() also cuts at U+0085


def column(rows, name):
    return [row[name] for row in rows]
