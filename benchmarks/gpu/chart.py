"""Draws a chart of docs/performance.md from a run's figures.

python -m benchmarks.gpu.chart FIGURES.json docs/speeds.svg
python -m benchmarks.gpu.chart FIGURES.json docs/levels.svg
"""

import json
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from benchmarks.gpu.harness import Figures
from benchmarks.gpu.report import ENGINES, SIZES, floor

_ENGINE_COLOURS = dict(zip(ENGINES, ("#b0b0b0", "#808080", "#505050", "#9ecae1", "#4292c6", "#08519c"), strict=True))
_WEIGHT_COLOURS = {"bfloat16": "#808080", "int8": "#9ecae1", "fp8": "#4292c6", "int4": "#08519c"}


def speeds(figures: Figures) -> Any:
    chart, panels = plt.subplots(1, len(SIZES), figsize=(11, 2.9), sharey=True, layout="constrained")
    for panel, size in zip(panels, SIZES, strict=True):
        limit = 1e3 / floor(figures, size)
        _bars(panel, size, {engine: figures[f"{size} 1x128 {engine}"] for engine in ENGINES}, _ENGINE_COLOURS, limit)
        panel.axvline(limit, color="#cb181d", linestyle="--", zorder=0)
    chart.supxlabel("Tokens a second at batch 1 on an H100. Dashed: the limit that memory bandwidth sets.", size=10)
    return chart


def levels(figures: Figures) -> Any:
    sizes = [size for size in ("0.6b", "8b", "30b-a3b", "32b") if f"{size} bfloat16 megakernel" in figures]
    chart, panels = plt.subplots(1, len(sizes), figsize=(8, 2.2), layout="constrained")
    for panel, size in zip(panels, sizes, strict=True):
        times = {name: time for name in _WEIGHT_COLOURS if (time := figures.get(f"{size} {name} megakernel"))}
        _bars(panel, size, times, _WEIGHT_COLOURS, 1e3 / min(times.values()))
    chart.supxlabel("Tokens a second at batch 1 on an H100, with the megakernel, by the type of the weights.", size=10)
    return chart


def _bars(panel: Any, size: str, milliseconds: Figures, colours: dict[str, str], longest: float) -> None:
    rates = [1e3 / time for time in milliseconds.values()]
    bars = panel.barh(list(milliseconds), rates, color=[colours[name] for name in milliseconds])
    panel.bar_label(bars, fmt="{:,.0f}", padding=3, bbox={"color": "white", "pad": 0.5})
    panel.set(title=f"Qwen3-{size.upper()}", xlim=(0, 1.22 * longest))
    panel.spines[["top", "right"]].set_visible(False)


def main(figures_path: str, chart_path: str) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "speeds"}
    draw = {"speeds": speeds, "levels": levels}[Path(chart_path).stem]
    draw(json.loads(Path(figures_path).read_text())).savefig(chart_path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
