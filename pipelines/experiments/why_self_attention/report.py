"""The tables and the picture, from the stored results alone."""

import math
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pipelines.experiments import files
from pipelines.experiments.why_self_attention.kinds import CONTROL, KINDS, path_length

Results = dict[str, dict[str, Any]]

_FITTED = 3  # the largest sizes: at small ones, fixed costs hide the growth
_AXES = {"length": "n", "width": "d"}
_MARKERS = "os^D"
_LEARNERS = [*KINDS, CONTROL]


def exponent(points: list[dict[str, float]], axis: str, measure: str) -> float:
    """The slope of the least-squares line through the logarithms."""
    sizes, values = ([math.log(point[key]) for point in points[-_FITTED:]] for key in (axis, measure))
    return round(float(np.polyfit(sizes, values, 1)[0]), 2) + 0.0  # never -0.0


def cost_table(results: Results) -> str:
    def combine_masks(result: dict[str, Any], measure: str) -> str:
        if not result["length"][0][measure]:
            return ""
        return " ".join(f"{_AXES[axis]}^{exponent(result[axis], axis, measure):.2f}" for axis in _AXES)

    header = ["Layer", "The paper", "Operations", "Without projections", "Time"]
    rows = [
        [
            name,
            kind.complexity,
            *(combine_masks(results[name], measure) for measure in ("operations", "mixing", "seconds")),
            f"n^{exponent(results[name]['length'], 'length', 'sequential'):.2f} ({kind.sequential})",
        ]
        for name, kind in KINDS.items()
    ]
    return files.markdown([*header, "Sequential products (the paper)"], rows)


def best_steps(recall: dict[str, Any]) -> list[float]:
    """Each seed's steps, in order, at the rate with the best median. Not learning counts as infinite."""
    by_rate = (sorted(steps or math.inf for steps in seeds) for seeds in recall["steps"].values())
    return min(by_rate, key=lambda seeds: (statistics.median(seeds), seeds))


def recall_table(results: Results) -> str:
    def cell(kind: str, recall: dict[str, Any]) -> str:
        seeds = (f">{recall['most_steps']}" if n == math.inf else str(n) for n in best_steps(recall))
        return f"{', '.join(seeds)} (path {path_length(kind, recall['distance'])})"

    distances = [f"Distance {recall['distance']}" for recall in results["Recurrent"]["recall"]]
    rows = [[kind, *(cell(kind, recall) for recall in results[kind]["recall"])] for kind in _LEARNERS]
    return files.markdown(["Steps to learn, best seed first", *distances], rows)


def picture(results: Results) -> Figure:
    figure = Figure(figsize=(13, 7.5), layout="constrained")
    top, bottom = figure.subplots(2, 3)
    for panels, axis in (top, "length"), (bottom, "width"):
        _cost_panel(panels[0], results, axis, "operations", "Multiply-adds")
        _cost_panel(panels[1], results, axis, "seconds", "Seconds")
    _cost_panel(top[2], results, "length", "sequential", "Products in sequence")
    _recall_panel(bottom[2], results)
    figure.legend(bottom[2].lines, _LEARNERS, loc="outside upper center", ncols=5, frameon=False)
    return figure


def _cost_panel(axes: Axes, results: Results, axis: str, measure: str, title: str) -> None:
    for kind, marker in zip(KINDS, _MARKERS, strict=True):
        points = results[kind][axis]
        sizes, label = [point[axis] for point in points], f"{exponent(points, axis, measure):.2f}"
        axes.plot(sizes, [point[measure] for point in points], marker=marker, fillstyle="none", label=label)
    (other,) = _AXES.keys() - {axis}
    _frame(axes, f"{title}, at {_AXES[other]} = {points[0][other]}", f"{axis} {_AXES[axis]}", sizes)
    axes.legend(title="exponent", fontsize=9)


def _recall_panel(axes: Axes, results: Results) -> None:
    first = results["Recurrent"]["recall"]
    distances, never = [recall["distance"] for recall in first], 1.5 * first[0]["most_steps"]
    for index, (kind, marker) in enumerate(zip(_LEARNERS, _MARKERS + "x", strict=True)):
        steps = np.minimum([best_steps(recall) for recall in results[kind]["recall"]], never)
        places = np.array(distances) * 1.04 ** (index - 2)  # side by side, so that none hides another
        axes.plot(places, np.median(steps, axis=1), marker=marker, fillstyle="none")
        axes.vlines(places, steps[:, 0], steps[:, -1], color=f"C{index}", alpha=0.5)
    _frame(axes, "Steps to learn recall: median and range", "distance", distances)
    ticks = [tick for tick in (20, 50, 100, 200, 500, 1000) if tick <= first[0]["most_steps"]]
    axes.set_yticks([*ticks, never], [*map(str, ticks), "not learned"])


def _frame(axes: Axes, title: str, label: str, sizes: list[int]) -> None:
    axes.set(title=title, xlabel=label, xscale="log", yscale="log")
    axes.set_xticks(sizes, map(str, sizes))
    axes.minorticks_off()
    axes.grid(alpha=0.3)


def write(path: Path) -> str:
    """Writes the tables and the picture beside the results, and returns the tables."""
    results = files.read(path)
    measured = all(results.get(kind, {}).keys() >= {*_AXES, "recall"} for kind in KINDS)
    if not (measured and "recall" in results.get(CONTROL, {})):
        raise SystemExit(f"{path} is missing or incomplete. Run this without --redraw.")
    path.with_suffix(".md").write_text(text := f"{cost_table(results)}\n{recall_table(results)}", "utf-8")
    picture(results).savefig(path.with_suffix(".png"), dpi=90)
    return text
