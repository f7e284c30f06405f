"""Draw the figures that llama_compare.py recorded, in the first argument, into the second."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

TITLES = {"model": "SmolLM2-135M", "llama3-8b-layers": "Two layers of Llama 3 8B"}


def main(records_file: Path, file: Path) -> None:
    records = [json.loads(line) for line in records_file.read_text(encoding="utf-8").splitlines()]
    records.sort(key=lambda record: record["depth"])
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kvcache", "font.size": 9})
    cases = [("model", "decode"), ("llama3-8b-layers", "decode"), ("model", "prompt")]
    figure, axes = plt.subplots(1, len(cases), figsize=(10, 3), layout="constrained", sharey=True)
    for panel, (model, case) in zip(axes, cases, strict=True):
        shown = [record for record in records if (record["model"], record["case"]) == (model, case)]
        depths = sorted({record["depth"] for record in shown})
        for setting in ("kvcache f16", "kvcache q8_0", "kvcache q4_0", "stock f16, -fa 1"):
            ratios = {record["depth"]: record["over_best"] for record in shown if record["setting"] == setting}
            style = {"color": "0.5", "label": "stock's default"} if "stock" in setting else {"label": setting}
            panel.plot([depths.index(depth) for depth in ratios], list(ratios.values()), marker="o", **style)
        panel.axhline(1, color="0.2", linestyle=":", label="stock's best")
        panel.set_xticks(range(len(depths)), [f"{depth // 1024}K" if depth else "0" for depth in depths])
        panel.set(title=f"{TITLES[model]}: {case}", xlabel="depth, tokens")
    axes[0].set(ylabel="tokens a second ÷ stock's best", ylim=(0, None))
    axes[0].legend(frameon=False)
    figure.savefig(file, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
