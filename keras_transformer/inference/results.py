"""What a translator returns."""

from dataclasses import dataclass, field

import numpy as np

WARNINGS = {
    "cut": "something is cut short at a limit, such as 512 subwords for a text that is not split, "
    "or max_length for a sentence's translation",
    "characters": "some characters that the model cannot read or copy are missing from the translation",
    "term": "a glossary term is not used: the limits are 16 a sentence, 12 words and 32 subwords",
    "number": "a number in the text is missing from the translation",
    "untranslated": "a sentence is not translated",
    "tag": "a tag that was around words, such as a link, is around none in the translation",
}


@dataclass(frozen=True)
class Hypothesis:
    """One of a text's alternative translations."""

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
    """The result for one text."""

    text: str
    score: float
    truncated: bool  # an input was cut at a limit, or the output was
    alternatives: tuple[Hypothesis, ...]  # the n best, best first: the first is `text`
    words: tuple[Word, ...] = ()  # of `text`, if asked for
    warnings: tuple[str, ...] = ()  # what is lost or doubtful, as keys of `WARNINGS`


@dataclass(frozen=True)
class PairScore:
    """How likely the model finds a given translation."""

    log_probability: float  # of the target given the source, summed over its pieces and the end mark
    length: int  # how many of those there are
    truncated: bool  # a side was cut to the model's limit


@dataclass(frozen=True, eq=False)
class Attention:
    """Every head's weights for one sentence. `[layer, head, i, j]` is what position i gives to position j.

    The decoder's position i reads `decoder_input[i]` and predicts `target[i]`.
    """

    text: str
    translation: str
    truncated: bool  # the search stopped at its length limit
    source: tuple[str, ...]  # S pieces: the prefix's, the text's and the end mark
    target: tuple[str, ...]  # T pieces: the translation's and the end mark
    decoder_input: tuple[str, ...]  # T pieces: the start mark and the translation's
    encoder: np.ndarray = field(repr=False)  # [layers, H, S, S]
    decoder: np.ndarray = field(repr=False)  # [layers, H, T, T]
    cross: np.ndarray = field(repr=False)  # [layers, H, T, S]
