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


@dataclass(frozen=True)
class PairScore:
    log_probability: float  # of the target given the source, summed over its pieces and the end mark
    length: int  # how many of those there are
    truncated: bool  # a side was cut to the model's limit
