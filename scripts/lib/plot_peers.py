"""Draw the results of scripts/bench --peers, in the first argument, into the second."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def main(results_file: Path, file: Path) -> None:
    results = json.loads(results_file.read_text(encoding="utf-8"))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kvcache", "font.size": 9})
    figure, axes = plt.subplots(1, len(results), figsize=(12, 2.8), layout="constrained", sharey=True, squeeze=False)
    for panel, (name, result) in zip(axes[0], results.items(), strict=True):
        times = {f"{way.split()[0]}, best": ms for way, ms in result["peers"].items()}
        colors = ["0.6"] * len(times) + ["C0"] * len(result["kvcache"])
        times |= {f"kvcache {storage}": figures["ms"] for storage, figures in result["kvcache"].items()}
        panel.bar_label(panel.barh(list(times), list(times.values()), color=colors), fmt="%.3g", padding=2)
        panel.set(title=name, xlabel="ms a layer", xlim=(0, 1.25 * max(times.values())))
    axes[0][0].invert_yaxis()
    figure.savefig(file, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
