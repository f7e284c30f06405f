"""Times llama.cpp with and without the plug-in, in turns, and prints the ratios."""

import argparse
import json
import math
import os
import signal
import statistics
import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Setting:
    keys: str
    values: str
    flash: bool = True
    plugin: bool = False

    @property
    def name(self) -> str:
        types = self.keys if self.keys == self.values else f"{self.keys} keys"
        return f"kvcache {types}" if self.plugin else f"stock {types}, -fa {int(self.flash)}"

    def flags(self) -> list[str]:
        return ["-ctk", self.keys, "-ctv", self.values, "-fa", "on" if self.flash else "off"]

    def check(self, log: str) -> None:
        if self.plugin and ("kvcache: computing" not in log or "kvcache: left attention" in log):
            raise SystemExit(f"The plug-in did not compute attention:\n{log[-2000:]}")

    def environment(self, programs: Path) -> dict[str, str]:
        stock = {name: value for name, value in os.environ.items() if name != "GGML_BACKEND_PATH"}
        return stock | {"GGML_BACKEND_PATH": str(programs / "libggml-kvcache.so")} if self.plugin else stock


TYPES = ("f16", "q8_0", "q4_0")
DEFAULT = Setting("f16", "f16")
# Without flash attention, llama.cpp cannot quantize values.
STOCK = [Setting(kind, kind) for kind in (*TYPES, "bf16")] + [Setting(kind, "f16", flash=False) for kind in TYPES]
OURS = [Setting(kind, kind, plugin=True) for kind in TYPES]

Rates = dict[Setting, list[float]]  # tokens a second, in each round


class Bench:
    """One llama-bench, stopped between its tests, so that it fills its cache once and still takes turns."""

    def __init__(self, command: list[str], setting: Setting, environment: dict[str, str]) -> None:
        self.setting = setting
        self.log = ""
        self.process = subprocess.Popen(
            [*command, *setting.flags(), "--progress", "-o", "jsonl", "-r", "1"],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def next_rate(self) -> float:
        """A test ends with its result. The next then loads a context before it starts its clock."""
        assert self.process.stdout is not None
        self.process.send_signal(signal.SIGCONT)
        for line in self.process.stdout:
            if line.startswith("{"):
                self.process.send_signal(signal.SIGSTOP)
                self.setting.check(self.log)
                return float(json.loads(line)["avg_ts"])
            self.log += line
        raise SystemExit(f"llama-bench failed:\n{self.log[-2000:]}")


def at_depth(options: argparse.Namespace, settings: list[Setting], depth: int) -> dict[str, Rates]:
    tests = {"prompt": [512] * options.prompt_rounds, "decode": [32] * options.rounds}
    command = [str(options.programs / "llama-bench"), "-m", str(options.model), "-t", str(options.threads)]
    command += ["-d", str(depth), "-p", ",".join(map(str, tests["prompt"] or [0]))]
    command += ["-n", ",".join(map(str, tests["decode"]))]
    rates: dict[str, Rates] = {test: {setting: [] for setting in settings} for test in tests if tests[test]}
    skipping = {}
    if options.skip_fill and depth > 0:  # one graph warms up, and then each reads 512 tokens
        skipping = {
            "LD_PRELOAD": "skip-graphs.so",
            "LD_LIBRARY_PATH": str(options.programs),
            "SKIPPED_GRAPHS": str(1 + math.ceil(depth / 512)),
        }
    benches: dict[Setting, Bench] = {}
    try:
        for test in rates:
            for _ in tests[test]:
                for setting in settings:
                    if setting not in benches:
                        benches[setting] = Bench(command, setting, setting.environment(options.programs) | skipping)
                    rates[test][setting].append(benches[setting].next_rate())
    finally:
        for bench in benches.values():
            bench.process.kill()
            bench.process.wait()
    return rates


def four_sequences(options: argparse.Namespace, settings: list[Setting]) -> Rates:
    """llama-bench has one sequence. These share a unified cache, as in the server."""
    command = [str(options.programs / "llama-batched-bench"), "-m", str(options.model), "-t", str(options.threads)]
    command += ["-c", "1024", "-kvu", "-npl", "4", "-npp", "32", "-ntg", "32", "--output-format", "jsonl"]
    rates: Rates = {setting: [] for setting in settings}
    for _ in range(options.rounds):
        for setting in settings:
            environment = setting.environment(options.programs)
            run = subprocess.run(command + setting.flags(), env=environment, capture_output=True, text=True, check=True)
            setting.check(run.stderr)
            rates[setting] += [json.loads(line)["speed_tg"] for line in run.stdout.splitlines() if line.startswith("{")]
    return rates


def report(options: argparse.Namespace, case: str, depth: int, rates: Rates) -> None:
    def ratio(ours: Setting, theirs: Setting) -> float:
        return statistics.median(a / b for a, b in zip(rates[ours], rates[theirs], strict=True))

    best = max((setting for setting in rates if not setting.plugin), key=lambda setting: ratio(setting, DEFAULT))
    print(f"\n{case + ' at depth ' + str(depth):<32}{'tokens/s':>10}{'÷ default':>11}{'÷ best':>8}")
    for setting, found in rates.items():
        rate = statistics.median(found)
        print(
            f"  {setting.name:<30}{rate:>10.1f}{ratio(setting, DEFAULT):>11.2f}{ratio(setting, best):>8.2f}", flush=True
        )
        if options.record:
            line = {"model": options.model.stem, "case": case, "depth": depth, "setting": setting.name, "rate": rate}
            with options.record.open("a") as record:
                print(json.dumps(line | {"over_best": ratio(setting, best)}), file=record)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/llama-cpp", description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--depths", type=int, nargs="+", default=[0, 8192])
    parser.add_argument("--threads", type=int, default=min(8, os.cpu_count() or 1))
    parser.add_argument("--rounds", type=int, default=9, help="of 32 decoded tokens")
    parser.add_argument("--prompt-rounds", type=int, default=3, help="of a prompt of 512 tokens")
    parser.add_argument(
        "--stock", nargs="+", choices=[setting.name for setting in STOCK], help="only these of its settings"
    )
    parser.add_argument("--skip-fill", action="store_true", help="reach the depth at once, with a cache of zeros")
    parser.add_argument("--record", type=Path, help="a file to append the figures to, as JSON lines")
    options = parser.parse_args()

    chosen = [setting for setting in STOCK if setting == DEFAULT or not options.stock or setting.name in options.stock]
    for depth in options.depths:
        for case, rates in at_depth(options, chosen + OURS, depth).items():
            report(options, case, depth, rates)
        if depth == 0:
            report(options, "four sequences", depth, four_sequences(options, chosen + OURS))


if __name__ == "__main__":
    main()
