"""Turn the results of scripts/plot-formats, in the first argument, into a table and into a plot, the second."""

import json
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

LENGTHS = (2048, 8192)
Results = dict[int, dict[str, dict[str, Any]]]


def print_table(quality: Results) -> None:
    print("| format | bits | KL | perplexity | same top token | bits, 8K | KL, 8K |")
    print("|---|" + "---:|" * 6)
    for name, short in sorted(quality[LENGTHS[0]].items(), key=lambda item: (item[0].startswith("q"), item[1]["kl"])):
        cells = [f"`{name}`", f"{short['bits_per_value']:.2f}", f"{short['kl']:.1e}", f"{short['perplexity']:.2f}"]
        cells.append(f"{short['top1_agreement']:.1%}")
        long = quality[LENGTHS[1]].get(name)
        cells += [f"{long['bits_per_value']:.2f}", f"{long['kl']:.1e}"] if long else ["", ""]
        print(f"| {' | '.join(cells)} |")


def draw(quality: Results, file: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kvcache", "font.size": 9})
    figure, panels = plt.subplots(1, len(LENGTHS), figsize=(9, 4), sharey=True, layout="constrained")
    for panel, length in zip(panels, LENGTHS, strict=True):
        for name, line in quality[length].items():
            if line["bits_per_value"] >= 16:
                continue
            point = (line["bits_per_value"], line["kl"])
            is_baseline = name.startswith("q")
            panel.plot(*point, "s" if is_baseline else "o", color="#888888" if is_baseline else "#1565c0")
            panel.annotate(name, point, xytext=(6, -3), textcoords="offset points")
        panel.set(title=f"{length:,} tokens", xlabel="bits a value", yscale="log", xlim=(4, 10))
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("KL divergence from an f32 cache (lower is better)")
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def main(folder: Path, file: Path) -> None:
    quality: Results = {}
    for length in LENGTHS:
        lines = map(json.loads, (folder / f"{length}.jsonl").read_text(encoding="utf-8").splitlines())
        quality[length] = {line["storage"]: line for line in lines}
    print_table(quality)
    draw(quality, file)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
