"""Turn the results of scripts/plot-eviction, in the first argument, into tables and into a plot, the second."""

import json
import sys
from pathlib import Path
from statistics import median
from typing import Any

import matplotlib.pyplot as plt

Line = dict[str, Any]
DEPTHS = (10, 30, 50, 70, 90)
ORDER = ("full cache", "fresh", "int4", "window", "sink-window") + tuple(
    f"budget-{ranking}" for ranking in ("fifo", "position", "lru", "lfu", "attention")
)


def read(folder: Path, *names: str) -> list[Line]:
    lines = [json.loads(text) for name in names for text in (folder / name).read_text(encoding="utf-8").splitlines()]
    for line in lines:
        is_lossless = "budget" not in line
        line["name"] = line["eviction"] if not is_lossless else "full cache" if line["storage"] == "f16" else "int4"
    return sorted(lines, key=lambda line: (ORDER.index(line["name"]), line.get("budget", 0)))


def print_table(heads: list[str], rows: list[list[str]]) -> None:
    for row in (heads, ["---"] + ["---:"] * (len(heads) - 1), *rows):
        print(f"| {' | '.join(row)} |")
    print()


def print_tables(streaming: list[Line], divergence: list[Line], retrieval: list[Line]) -> None:
    def ends(line: Line, field: str) -> str:
        values = [sample[field] for sample in line["samples"]]
        quarter = len(values) // 4
        return f"{median(values[:quarter]):.1f} → {median(values[-quarter:]):.1f}"

    print_table(
        ["cache", "perplexity", "MiB", "ms a token"],
        [[x["name"], f"{x['perplexity']:,.2f}", ends(x, "mib"), ends(x, "ms_per_token")] for x in streaming],
    )
    print_table(
        ["policy", "budget", "MiB", "KL", "perplexity"],
        [
            [x["name"], str(x["budget"]), f"{x['peak_mib']:.1f}", f"{x['kl']:.4f}", f"{x['perplexity']:.2f}"]
            for x in divergence
        ],
    )
    print_table(
        ["cache", "MiB", *(f"{depth}%" for depth in DEPTHS)],
        [[x["name"], f"{x['mib']:.1f}", *(f"{x[f'depth_{depth}']:.1f}" for depth in DEPTHS)] for x in retrieval],
    )


def draw(streaming: list[Line], divergence: list[Line], retrieval: list[Line], file: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kvcache", "font.size": 9})
    figure, (along, cost, depth) = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
    for line in streaming:
        points = [(sample["position"], sample["perplexity"]) for sample in line["samples"]]
        style = "--" if line["name"] == "fresh" else "-"
        along.plot(*zip(*points, strict=True), style, label=line["name"], color=f"C{ORDER.index(line['name'])}")
    along.set(title="Streaming with 1,024 tokens", xlabel="position", ylabel="perplexity", yscale="log")
    along.legend()

    for name in ORDER[ORDER.index("sink-window") :]:  # the plain window is far off the scale
        points = [(line["peak_mib"], line["kl"]) for line in divergence if line["name"] == name]
        cost.plot(*zip(*points, strict=True), "o-", label=name, color=f"C{ORDER.index(name)}", markersize=4)
    cost.set(title="8,192 tokens", xlabel="MiB held", ylabel="KL divergence from a full cache")
    cost.legend()

    shares = [[line[f"depth_{percent}"] for percent in DEPTHS] for line in retrieval]
    depth.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1.4, edgecolors="white")
    for row, values in enumerate(shares):
        for column, share in enumerate(values):
            depth.text(column + 0.5, row + 0.5, f"{share:.0%}", ha="center", va="center")
    depth.set_xticks([column + 0.5 for column in range(len(DEPTHS))], [f"{percent}%" for percent in DEPTHS])
    depth.set_yticks([row + 0.5 for row in range(len(shares))], [line["name"] for line in retrieval])
    depth.invert_yaxis()
    depth.set(title="Facts recalled after 2,048 tokens", xlabel="place of the fact in the text")
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def main(folder: Path, file: Path) -> None:
    results = (
        read(folder, "streaming.jsonl"),
        read(folder, "closest.jsonl", "others.jsonl"),
        read(folder, "retrieval.jsonl", "retrieval-int4.jsonl"),
    )
    print_tables(*results)
    draw(*results, file)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
