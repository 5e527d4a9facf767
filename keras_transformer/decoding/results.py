"""What a search returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hypothesis:
    text: str
    score: float  # the length-penalised log-probability that the search ranked by


@dataclass(frozen=True)
class Translation:
    text: str
    score: float
    truncated: bool  # the input was cut to the model's limit, or the output at the length limit
    alternatives: tuple[Hypothesis, ...]  # the n best, best first: the first is `text`
