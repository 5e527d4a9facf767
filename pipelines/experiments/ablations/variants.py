"""What is varied, and what the paper found for the like change to its base model."""

from dataclasses import dataclass, field
from typing import Any

Settings = dict[str, Any]

SEEDS = 4  # of the baseline. With three, the band of no difference would be 1.4 times as wide
STEPS = 800
PAPER_BASE = {"perplexity": 4.92, "bleu": 25.8}

_TINY = {"num_layers": 3, "d_model": 128, "d_ff": 512, "num_heads": 4, "norm": "pre", "dropout": 0.1}
_TOY = {"num_layers": 1, "d_model": 16, "d_ff": 32, "num_heads": 2}


@dataclass(frozen=True)
class Paper:
    """A row of Table 3."""

    row: str
    perplexity: float
    bleu: float


@dataclass(frozen=True)
class Variant:
    label: str
    model: Settings = field(default_factory=dict)  # fields of `TransformerConfig`
    training: Settings = field(default_factory=dict)
    paper: Paper | None = None
    against: str = "baseline"  # the variant that differs from it in one thing


# A size changes by the same factor as in the paper's row: its 6 layers and 8 heads are 3 and 4 here.
VARIANTS = {
    "baseline": Variant("Baseline"),
    "heads-1": Variant("1 head", {"num_heads": 1}, paper=Paper("(A) 1 head", 5.29, 24.9)),
    "heads-16": Variant("16 heads", {"num_heads": 16}, paper=Paper("(A) 32 heads", 5.01, 25.4)),
    "d_k-8": Variant("d_k 8", {"d_k": 8}, paper=Paper("(B) d_k 16", 5.16, 25.1)),
    "layers-1": Variant("1 layer", {"num_layers": 1}, paper=Paper("(C) 2 layers", 6.11, 23.7)),
    "layers-4": Variant("4 layers", {"num_layers": 4}, paper=Paper("(C) 8 layers", 4.88, 25.5)),
    "no-dropout": Variant("No dropout", {"dropout": 0.0}, paper=Paper("(D) no dropout", 5.77, 24.6)),
    "no-smoothing": Variant(
        "No label smoothing", {"label_smoothing": 0.0}, paper=Paper("(D) no smoothing", 4.67, 25.3)
    ),
    "learned-positions": Variant(
        "Learned positions",
        {"positions": "learned", "max_positions": 128},
        paper=Paper("(E) learned", 4.92, 25.7),
    ),
    "no-positions": Variant("No positions", {"positions": "absent"}),
    "no-scale": Variant("No 1/sqrt(d_k)", training={"scale": False}),
    "no-norm": Variant("No normalisation", {"norm": "absent"}),
    "no-warmup": Variant("No warm-up", training={"warmup_steps": 1}),
    "post-norm": Variant("Normalisation after", {"norm": "post"}),
    "post-norm-no-warmup": Variant(
        "Normalisation after, no warm-up", {"norm": "post"}, {"warmup_steps": 1}, against="post-norm"
    ),
}


def plan(steps: int, quick: bool) -> dict[str, Settings]:
    """Each run's name, such as `baseline/0`, and everything that decides its result but the data."""
    shared = {
        "dataset": "toy" if quick else "multi30k/en-de",
        "vocab_size": 300 if quick else 4000,
        "steps": steps,
        "tokens": 256 if quick else 2048,
        "peak_rate": 0.005,
        "warmup_steps": max(1, min(200, steps // 4)),
        "scale": True,
        "beam_size": 5,
        "length_penalty": 1.0,
    }
    sizes = {**_TINY, **(_TOY if quick else {})}
    return {
        f"{name}/{seed}": {"model": {**sizes, **variant.model}, **shared, **variant.training, "seed": seed}
        for name, variant in VARIANTS.items()
        if not quick or name in ("baseline", "no-scale")
        for seed in range(SEEDS if name == "baseline" and not quick else 1)
    }
