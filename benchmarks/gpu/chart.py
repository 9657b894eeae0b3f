"""Draws the chart of docs/performance.md from a run's figures.

python -m benchmarks.gpu.chart FIGURES.json docs/speeds.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.gpu.report import ENGINES, SIZES, floor

_COLOURS = ("#b0b0b0", "#808080", "#505050", "#9ecae1", "#4292c6", "#08519c")


def main(figures_path: str, chart_path: str) -> None:
    figures = json.loads(Path(figures_path).read_text())
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "speeds"}
    chart, panels = plt.subplots(1, len(SIZES), figsize=(11, 2.9), sharey=True, layout="constrained")
    for panel, size in zip(panels, SIZES, strict=True):
        bars = panel.barh(ENGINES, [1e3 / figures[f"{size} 1x128 {engine}"] for engine in ENGINES], color=_COLOURS)
        panel.bar_label(bars, fmt="{:,.0f}", padding=3, bbox={"color": "white", "pad": 0.5})
        limit = 1e3 / floor(figures, size)
        panel.axvline(limit, color="#cb181d", linestyle="--", zorder=0)
        panel.set(title=f"Qwen3-{size.upper()}", xlim=(0, 1.22 * limit))
        panel.spines[["top", "right"]].set_visible(False)
    chart.supxlabel("Tokens a second at batch 1 on an H100. Dashed: the limit that memory bandwidth sets.", size=10)
    chart.savefig(chart_path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
