"""Plots the searches against each other: speedup, error and runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from matplotlib.figure import Figure

from benchmarks.comparison import METHODS, Result

#: Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = dict(zip(METHODS, ("#999999", "#E69F00", "#F0E442", "#56B4E9", "#0072B2"), strict=True))


def plot(path: Path, title: str, groups: Mapping[str, Sequence[Result]], paper_speedup: float) -> None:
    """One cluster of bars per group. A bar is the geometric mean of a method's results, or for errors the worst."""
    panels = {
        "Speedup over our FP32": lambda results: geometric_mean(x.precision_speedup for x in results),
        "Fresh error ÷ budget": lambda results: max(x.error / x.budget for x in results),
        "Program runs": lambda results: geometric_mean(x.runs for x in results),
    }
    figure = Figure(figsize=(10, 8), layout="constrained")
    speed, error, runs = axes = figure.subplots(len(panels), sharex=True)
    methods = [method for method in METHODS if any(x.method == method for group in groups.values() for x in group)]
    width, centres = 0.8 / len(methods), np.arange(len(groups))
    for panel, (label, summarise) in zip(axes, panels.items(), strict=True):
        for index, method in enumerate(methods):
            heights = [summarise([x for x in group if x.method == method]) for group in groups.values()]
            panel.bar(centres - 0.4 + (index + 0.5) * width, heights, width, color=COLOURS[method], label=method)
        panel.set_ylabel(label)
        panel.spines[["top", "right"]].set_visible(False)
    speed.axhline(paper_speedup, color="black", linestyle="--", label=f"the paper, on a GPU: {paper_speedup}×")
    error.axhline(1, color="#D55E00", linewidth=1)
    error.set_yscale("log")
    runs.set(yscale="log", ylim=(0.7, None), xticks=centres, xticklabels=list(groups))
    figure.legend(*speed.get_legend_handles_labels(), loc="outside lower center", ncols=len(methods) + 1, frameon=False)
    figure.suptitle(title)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
