"""What a search returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hypothesis:
    text: str
    score: float  # the length-penalised log-probability that the search ranked by


@dataclass(frozen=True)
class Word:
    """`translation.text[start:end]`, which comes from `text[source_start:source_end]`."""

    start: int
    end: int
    source_start: int
    source_end: int
    confidence: float  # the model's probability of its pieces


@dataclass(frozen=True)
class Translation:
    text: str
    score: float
    truncated: bool  # an input was cut at a limit, or the output was
    alternatives: tuple[Hypothesis, ...]  # the n best, best first: the first is `text`
    words: tuple[Word, ...] = ()  # of `text`, if asked for


@dataclass(frozen=True)
class PairScore:
    log_probability: float  # of the target given the source, summed over its pieces and the end mark
    length: int  # how many of those there are
    truncated: bool  # a side was cut to the model's limit
