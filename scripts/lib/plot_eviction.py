"""Turn one part of the results of scripts/plot-eviction into tables, and the part `recall` also into a plot.

The arguments are the part, the folder of results and the plot's file.
"""

import json
import sys
from fractions import Fraction
from pathlib import Path
from statistics import median
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.ticker import NullLocator, PercentFormatter

Line = dict[str, Any]
DEPTHS = (10, 30, 50, 70, 90)


def read(folder: Path, *names: str) -> list[Line]:
    texts = ((folder / f"{name}.jsonl").read_text(encoding="utf-8") for name in names)
    lines = [json.loads(line) for text in texts for line in text.splitlines()]
    for line in lines:
        line["name"] = line["eviction"] if "budget" in line else line["storage"]
    return lines


def setting(line: Line) -> str:
    if "budget" in line:
        return f"{line['budget']:,}"
    return "all" if line["read_share"] == 1 else str(Fraction(line["read_share"]))


def print_table(heads: list[str], rows: list[list[str]]) -> None:
    for row in (heads, ["---"] + ["---:"] * (len(heads) - 1), *rows):
        print(f"| {' | '.join(row)} |")
    print()


def print_dropping(folder: Path) -> None:
    def ends(line: Line, field: str) -> str:
        values = [sample[field] for sample in line["samples"]]
        quarter = len(values) // 4
        return f"{median(values[:quarter]):.1f} → {median(values[-quarter:]):.1f}"

    print_table(
        ["cache", "perplexity", "MiB", "ms a token"],
        [
            [x["name"], f"{x['perplexity']:,.2f}", ends(x, "mib"), ends(x, "ms_per_token")]
            for x in read(folder, "streaming")
        ],
    )
    print_table(
        ["policy", "budget", "MiB", "KL", "perplexity"],
        [
            [x["name"], setting(x), f"{x['peak_mib']:.1f}", f"{x['kl']:.4f}", f"{x['perplexity']:.2f}"]
            for x in read(folder, "closest", "others")
        ],
    )
    print_table(
        ["cache", "MiB", *(f"{depth}%" for depth in DEPTHS)],
        [
            [x["name"], f"{x['mib']:.1f}", *(f"{x[f'depth_{depth}']:.1f}" for depth in DEPTHS)]
            for x in read(folder, "depths")
        ],
    )


def draw(lines: list[Line], file: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kvcache", "font.size": 10})
    figure, axes = plt.subplots(figsize=(8, 4.4), layout="constrained")
    # A series' name, its legend, its line, and how far above a point its setting is written.
    for name, label, style, rise in (
        ("f16", "f16, reading this share", "C0o-", -15),
        ("int4", "int4, reading this share", "C2o-", 7),
        ("sink-window", "sink_window, keeping so many tokens", "C3s--", 7),
        ("budget-attention", "budget, keeping so many tokens", "C1x:", None),
    ):
        own = [line for line in lines if line["name"] == name]
        points = [(line["read_mib"], line["recall"]) for line in own]
        axes.plot(*zip(*points, strict=True), style, label=label)
        for line, point in zip(own, points, strict=True):
            if rise is not None:
                axes.annotate(setting(line), point, (0, rise), textcoords="offset points", ha="center", color=style[:2])
    axes.set(xscale="log", ylim=(0, 1), xlabel="MiB that one query reads, summaries included", ylabel="facts recalled")
    axes.set_title(f"Facts buried in {lines[0]['tokens']:,} tokens, and asked for at the end")
    ticks = (3, 5, 10, 20, 45)
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)
    axes.legend(loc=(0.01, 0.3))
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def main(part: str, folder: Path, file: Path) -> None:
    if part == "recall":
        lines = read(folder, "recall-read", "recall-dropped")
        print_table(
            ["cache", "share or budget", "MiB read", "facts recalled"],
            [[x["name"], setting(x), f"{x['read_mib']:.1f}", f"{x['recall']:.0%}"] for x in lines],
        )
        draw(lines, file)
    elif part == "selective":
        print_table(["share", "KL"], [[setting(x), f"{x['kl']:.4f}"] for x in read(folder, "selective")])
    else:
        print_dropping(folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
