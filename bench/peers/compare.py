"""Run kvcache, ggml, PyTorch and OpenVINO in turns, and print their ratios. scripts/bench --peers calls this."""

import argparse
import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from contenders import Contender, Ggml, Kvcache, Problem, Pytorch, Shape
from openvino_peer import Openvino

Peer = Ggml | Pytorch | Openvino

SHAPES = {
    "decode 32/8/128, 4K": Shape(32, 8, 128, 4096),
    "decode 32/8/128, 32K": Shape(32, 8, 128, 32768),
    "decode 32/32/128, 4K": Shape(32, 32, 128, 4096),
    "decode 9/3/64, 4K": Shape(9, 3, 64, 4096),
    "prefill 32/8/128, last 512 of 4K": Shape(32, 8, 128, 4096, 512),
}
FORMATS = ("f16", "bf16", "int8", "fp8-e4m3", "fp8-e5m2", "int4", "f16-token-major")
ROTATION_BYTES = 512 << 20
# The relative error that storing unit noise explains. ggml also sums f16 values in f16.
TOLERANCES = {"f32": 1e-4, "f16": 0.06, "f16-token-major": 0.06, "fp8-e4m3": 0.06, "fp8-e5m2": 0.12}
TOLERANCES |= dict.fromkeys(("bf16", "int8", "q8_0", "u8"), 0.02)
FOUR_BIT_TOLERANCE = 0.2


def timed(contender: Contender) -> float:
    time.sleep(0.02)  # for the last contender's threads to stop spinning
    return contender.seconds()


def ratio(above: list[float], below: list[float]) -> float:
    """The median of each round's."""
    return median(a / b for a, b in zip(above, below, strict=True))


def check(contender: Contender, problem: Problem) -> None:
    error = problem.error_of(contender.output())
    if not error < TOLERANCES.get(contender.format, FOUR_BIT_TOLERANCE):
        sys.exit(f"error: the output of {contender.name} is off by {error:.2g}")


def finalists(peer: Peer, problem: Problem) -> list[Contender]:
    """The peer's two fastest configurations. A small problem first rules out those that would take minutes."""
    shape = problem.shape
    small = Problem(replace(shape, context=1024, new_tokens=min(shape.new_tokens, 64)), 0)
    ways = list(peer.ways)
    for trial, slack in ((small, 3), (problem, 3)):
        times = {}
        for way in ways:
            contender = peer.make(trial, *way)
            times[way] = min(timed(contender) for _ in range(2))
            check(contender, trial)
            contender.close()
        ways = sorted((way for way in ways if times[way] <= slack * min(times.values())), key=times.__getitem__)
    return [peer.make(problem, *way) for way in ways[:2]]


def compare(shape: Shape, ours: Kvcache, peers: list[Peer], rounds: int) -> dict[str, Any]:
    problem = Problem(shape, ROTATION_BYTES)
    teams = [finalists(peer, problem) for peer in peers]
    own = [ours.make(problem, storage) for storage in FORMATS]
    everyone = [*(each for team in teams for each in team), *own]
    times: dict[str, list[float]] = {each.name: [] for each in everyone}
    bandwidths, flop_rates = [], []
    for _ in range(rounds):
        flop_rates.append(ours.library.flops_per_second())
        bandwidths.append(ours.library.bytes_per_second())
        for each in everyone:
            times[each.name].append(timed(each))
    for each in everyone:
        check(each, problem)
        each.close()

    best = {
        name: median(times[name])
        for name in (min((x.name for x in team), key=lambda x: median(times[x])) for team in teams)
    }
    rival = times[min(best, key=best.__getitem__)]

    def figures(each: Contender) -> dict[str, float]:
        seconds = times[each.name]
        is_decode = shape.new_tokens == 1
        floors = [each.layer_bytes / b for b in bandwidths] if is_decode else [shape.flops() / f for f in flop_rates]
        return {
            "ms": 1e3 * median(seconds),
            "roofline": ratio(floors, seconds),
            "speedup": ratio(rival, seconds),
            "over f16": ratio(times["kvcache f16"], seconds),
            "over OpenVINO": ratio(times[next(name for name in best if name.startswith("OpenVINO"))], seconds),
        }

    return {
        "peers": {name: 1e3 * seconds for name, seconds in best.items()},
        "kvcache": {each.format: figures(each) for each in own},
        "GB/s": median(bandwidths) / 1e9,
        "GFLOP/s": median(flop_rates) / 1e9,
    }


def print_tables(results: dict[str, Any]) -> None:
    columns = [
        "GB/s",
        "GFLOP/s",
        *(f"{peer}'s best, ms" for peer in ("ggml", "PyTorch", "OpenVINO")),
        "kvcache f16, ms",
    ]
    print(f"\n| shape | {' | '.join(columns)} |\n|---" + "|---:" * len(columns) + "|")
    for name, result in results.items():
        peers = " | ".join(f"{ms:.3g} ({way.split(' ', 1)[1]})" for way, ms in result["peers"].items())
        own = result["kvcache"]["f16"]["ms"]
        print(f"| {name} | {result['GB/s']:.0f} | {result['GFLOP/s']:.0f} | {peers} | {own:.3g} |")
    for title, cell in (
        ("speed-up over the fastest peer (share of the roofline)", "{speedup:.2f}x ({roofline:.2f})"),
        ("speed-up over OpenVINO", "{over OpenVINO:.2f}x"),
        ("speed-up over our f16", "{over f16:.2f}x"),
    ):
        print(f"\n| {title} | {' | '.join(FORMATS)} |\n|---" + "|---:" * len(FORMATS) + "|")
        for name, result in results.items():
            print(f"| {name} | {' | '.join(map(cell.format_map, result['kvcache'].values()))} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench --peers", description="Compare kvcache with its peers.")
    for name in ("--kvcache", "--ggml", "--results"):
        parser.add_argument(name, type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=7, choices=range(1, 1000), metavar="N")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the shapes whose names contain this")
    chosen = parser.parse_args()
    shapes = {name: shape for name, shape in SHAPES.items() if chosen.only in name}
    if not shapes:
        parser.error(f"--only matches none of: {'; '.join(SHAPES)}")

    ours = Kvcache(chosen.kvcache)
    threads = ours.library.threads()
    peers: list[Peer] = [Ggml(chosen.ggml, threads), Pytorch(threads), Openvino(threads)]
    names = ", ".join(peer.name for peer in peers)
    print(f"kvcache with {ours.library.instructions().decode()}, {names}; {threads} threads")
    results = {}
    for name, shape in shapes.items():
        print(name, file=sys.stderr, flush=True)
        results[name] = compare(shape, ours, peers, chosen.rounds)
    chosen.results.write_text(json.dumps(results, indent=1), encoding="utf-8")
    print_tables(results)


if __name__ == "__main__":
    main()
