"""The table and the picture, from the stored results alone."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pipelines.experiments import files
from pipelines.experiments.ablations.variants import PAPER_BASE, VARIANTS

Results = dict[str, dict[str, Any]]

MEASURES = {"perplexity": "Perplexity", "bleu": "BLEU"}
SAME = "no difference"

_KEYS = {*MEASURES, "parameters", "data", "settings"}
_T_95 = {3: 4.303, 4: 3.182}  # Student's t, two-sided, by the number of seeds
_PAPER_SAME = {"perplexity": 0.005, "bleu": 0.15}  # the paper calls 0.1 BLEU "nearly identical"
_COLOURS = {"better": "tab:blue", "worse": "tab:red"}


def read(path: Path) -> Results:
    results = files.read(path)
    for name, result in results.items():
        if name.split("/")[0] not in VARIANTS or not result.keys() >= _KEYS:
            raise SystemExit(f"{path} has an entry {name!r} that is no run of ours. Remove that line.")
    return results


def scores(results: Results, variant: str, measure: str) -> list[float]:
    """The scores of the variant's runs that did not diverge."""
    found = (result[measure] for name, result in results.items() if name.split("/")[0] == variant)
    return [score for score in found if score is not None]


def margin(results: Results, measure: str, against: str = "baseline") -> float | None:
    """How far from `against`'s mean one more of its runs would fall, 19 times in 20.

    The seeds' own range would not do: a fifth seed falls outside that of four 2 times in 5.
    """
    seeds, runs = scores(results, "baseline", measure), len(scores(results, against, measure))
    if len(seeds) not in _T_95 or not runs:
        return None
    return _T_95[len(seeds)] * statistics.stdev(seeds) * math.sqrt(1 + 1 / runs)


def direction(measure: str, change: float, noise: float) -> str:
    if abs(change) <= noise:
        return SAME
    return "better" if (change > 0) == (measure == "bleu") else "worse"


@dataclass(frozen=True)
class Finding:
    score: float | None  # None if the run diverged
    change: float | None = None
    verdict: str | None = None  # None until there are seeds enough

    def __str__(self) -> str:
        if self.score is None:
            return "diverged"
        notes = [f"{self.change:+.2f}" if self.change is not None else None, self.verdict]
        return f"{self.score:.2f}" + (f" ({', '.join(filter(None, notes))})" if any(notes) else "")


def ours(results: Results, variant: str, measure: str) -> Finding:
    against = VARIANTS[variant].against
    own, others = scores(results, variant, measure), scores(results, against, measure)
    if not own:
        return Finding(None, verdict="worse" if others else None)
    score, noise = statistics.mean(own), margin(results, measure, against)
    if variant == against or not others:
        return Finding(score)
    change = score - statistics.mean(others)
    return Finding(score, change, None if noise is None else direction(measure, change, noise))


def theirs(variant: str, measure: str) -> Finding:
    score = getattr(VARIANTS[variant].paper, measure)
    change = score - PAPER_BASE[measure]
    return Finding(score, change, direction(measure, change, _PAPER_SAME[measure]))


def agreement(results: Results, variant: str, measure: str) -> str:
    we, they = ours(results, variant, measure).verdict, theirs(variant, measure).verdict
    return "yes" if we == they else "cannot tell" if we in (None, SAME) else "**no**"


def table(results: Results) -> str:
    header = ["Variant", "Parameters", *MEASURES.values(), "Paper's row", "Its perplexity", "Its BLEU"]
    rows = [_row(results, variant) for variant in _finished(results)]
    lines = [_spread(results, measure) for measure in MEASURES]
    if waiting := [name for name in VARIANTS if name not in _finished(results)]:
        lines.append(f"Not run: {', '.join(waiting)}.")
    settings = next(iter(results.values()))["settings"]
    lines.append("Trained on {dataset} for {steps:,} steps of {tokens:,} tokens.".format(**settings))
    notes = "".join(f"- {line}\n" for line in lines)
    return files.markdown([*header, "Agree (perplexity, BLEU)"], rows) + "\n" + notes


def _finished(results: Results) -> dict[str, int]:
    """Each variant that has a run, and its number of parameters."""
    sizes = {name.split("/")[0]: result["parameters"] for name, result in results.items()}
    return {variant: sizes[variant] for variant in VARIANTS if variant in sizes}


def _row(results: Results, name: str) -> list[str]:
    variant, paper = VARIANTS[name], [""] * 4
    if name == "baseline":
        paper = ["base", *(f"{score:.2f}" for score in PAPER_BASE.values()), ""]
    elif variant.paper:
        agreed = ", ".join(agreement(results, name, measure) for measure in MEASURES)
        paper = [variant.paper.row, *(str(theirs(name, measure)) for measure in MEASURES), agreed]
    label = variant.label
    if variant.against != "baseline":
        label += f' (against "{VARIANTS[variant.against].label}")'
    found = (str(ours(results, name, measure)) for measure in MEASURES)
    return [label, f"{_finished(results)[name]:,}", *found, *paper]


def _spread(results: Results, measure: str) -> str:
    seeds = ", ".join(f"{score:.2f}" for score in scores(results, "baseline", measure)) or "none yet"
    noise = margin(results, measure)
    rule = "Too few to judge a change by" if noise is None else f"A change within {noise:.2f} is {SAME}"
    return f"{MEASURES[measure]} of the baseline's seeds: {seeds}. {rule}."


def picture(results: Results) -> Figure:
    variants = list(_finished(results))
    figure = Figure(figsize=(11, 2 + 0.32 * len(variants)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, measure in zip(panels, MEASURES, strict=True):
        _panel(axes, results, variants, measure)
    panels[0].set_yticks(range(len(variants)), [VARIANTS[variant].label for variant in variants])
    panels[0].set_ylim(len(variants) - 0.4, -0.6)
    figure.supxlabel(
        "Grey band: where another seed of the baseline falls, 19 times in 20. Blue is better, red is worse.\n"
        "Hollow diamond: the baseline, moved by the same percentage as the paper's row in its Table 3.",
        fontsize=9,
    )
    return figure


def _panel(axes: Axes, results: Results, variants: list[str], measure: str) -> None:
    axes.set_title(f"Validation {'BLEU, higher' if measure == 'bleu' else 'perplexity, lower'} is better")
    axes.grid(axis="y", alpha=0.3)
    seeds = scores(results, "baseline", measure)
    centre = statistics.mean(seeds) if seeds else None
    if noise := margin(results, measure):
        axes.axvspan(centre - noise, centre + noise, color="0.88")
    for row, variant in enumerate(variants):
        finding, points = ours(results, variant, measure), scores(results, variant, measure)
        colour = _COLOURS.get(finding.verdict, "0.3")
        # One collapsed run would squeeze all the others into a line.
        if not points or (centre and variant != "baseline" and not 0.6 < finding.score / centre < 1.6):
            right = (measure == "perplexity") if not points else finding.score > centre
            text = f"{finding.score:.1f}" if points else "diverged"
            place = {"transform": axes.get_yaxis_transform(), "va": "center", "color": colour}
            x, side, text = (0.99, "right", f"{text} →") if right else (0.01, "left", f"← {text}")
            axes.text(x, row, text, ha=side, **place)
        else:
            axes.plot(points, [row] * len(points), "o", color=colour)
        if centre and VARIANTS[variant].paper:
            moved = centre * theirs(variant, measure).score / PAPER_BASE[measure]
            axes.plot(moved, row, "D", color="black", fillstyle="none")


def write(path: Path) -> str:
    """Writes the table and the picture beside the results, and returns the table."""
    results = read(path)
    path.with_suffix(".md").write_text(text := table(results), encoding="utf-8")
    picture(results).savefig(path.with_suffix(".png"), dpi=100)
    return text
