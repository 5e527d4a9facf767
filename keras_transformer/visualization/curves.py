"""The learning-curve picture."""

import io
from typing import Any

from matplotlib.figure import Figure


def learning_curves(rows: list[dict[str, Any]]) -> bytes:
    """A PNG of the loss and the validation BLEU in the rows of `metrics.jsonl`."""
    panels: dict[str, dict[str, list[tuple[int, float]]]] = {"loss": {}, "bleu": {}}
    for row in rows:
        if "loss" in row:
            panels["loss"].setdefault("training", []).append((row["step"], row["loss"]))
        if "averaged" in row:  # the scores of averaged checkpoints are no point of the curve
            continue
        for name, scores in row.get("validation", {}).items():
            for measure in scores.keys() & panels.keys():
                panels[measure].setdefault(name, []).append((row["step"], scores[measure]))

    drawn = [(measure, lines) for measure, lines in panels.items() if lines or measure == "loss"]
    figure = Figure(figsize=(5.5 * len(drawn), 4), layout="constrained")
    colours = {name: f"C{index}" for index, name in enumerate({**panels["loss"], **panels["bleu"]})}
    for index, (measure, lines) in enumerate(drawn, 1):
        axes = figure.add_subplot(1, len(drawn), index, xlabel="step")
        axes.set_title({"loss": "Loss per token, label-smoothed", "bleu": "Validation BLEU"}[measure])
        axes.grid(alpha=0.3)
        for name, points in lines.items():
            marker = "o" if name != "training" or len(points) == 1 else ""
            axes.plot(*zip(*points, strict=True), marker=marker, color=colours[name])
        if lines:
            for text in axes.legend(axes.lines, list(lines)).get_texts():
                text.set_parse_math(False)  # a file's name may hold dollar signs
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()
