"""What a translator returns."""

import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from keras_transformer.errors import Adapted

WARNINGS = {
    "cut": "the model has left out or made up some of it, or it is cut short at a limit on length",
    "characters": "some characters that the model cannot read or copy are missing from the translation",
    "term": "a glossary term is not used: its source has more than 12 words, or an approved translation "
    "lacks it",
    "number": "a number in the text, or its unit, is missing from the translation",
    "match": "the translation follows a near match of the memory where the text differs from it",
    "untranslated": "a sentence is not translated: the model copied it, or it is in another language",
    "tag": "a tag that was around words, such as a link, is around none in the translation",
}
_NAMED_ROWS = 5


@dataclass(frozen=True)
class Hypothesis:
    """One of a text's alternative translations."""

    text: str
    score: float  # The length-penalised log-probability that the search ranked by.


@dataclass(frozen=True)
class Word:
    """`translation.text[start:end]`, which comes from `text[source_start:source_end]`."""

    start: int
    end: int
    source_start: int
    source_end: int
    confidence: float  # The model's probability of its subwords.

    def shifted(self, by: int, in_source: int) -> "Word":
        return Word(
            self.start + by,
            self.end + by,
            self.source_start + in_source,
            self.source_end + in_source,
            self.confidence,
        )


@dataclass(frozen=True)
class Translation:
    """The result for one text."""

    text: str
    score: float
    truncated: bool  # Whether part of the text is left out, by the model or at a limit.
    alternatives: tuple[Hypothesis, ...]  # The n best, best first. The first is `text`.
    words: tuple[Word, ...] = ()  # The words of `text`, if they were asked for.
    warnings: tuple[str, ...] = ()  # What is lost or doubtful, as keys of `WARNINGS`.
    match: float | None = None  # The similarity of the memory's best match. At 1.0, all is approved text.


@dataclass(frozen=True)
class PairScore:
    """How likely the model finds a given translation."""

    log_probability: float  # The sum over the target's subwords and end mark, given the source.
    length: int  # How many of those there are.
    truncated: bool  # Whether a side was cut to the model's limit.


@dataclass(frozen=True, eq=False)
class Attention:
    """Every head's weights for one sentence. `[layer, head, i, j]` is what position i gives to position j.

    The decoder's position i reads `decoder_input[i]` and predicts `target[i]`.
    """

    text: str
    translation: str
    truncated: bool  # Whether the search stopped at its length limit.
    source: tuple[str, ...]  # S pieces: the prefix's, the text's and the end mark
    target: tuple[str, ...]  # T pieces: the translation's and the end mark
    decoder_input: tuple[str, ...]  # T pieces: the start mark and the translation's
    encoder: np.ndarray = field(repr=False)  # [layers, H, S, S]
    decoder: np.ndarray = field(repr=False)  # [layers, H, T, T]
    cross: np.ndarray = field(repr=False)  # [layers, H, T, S]


def match_kind(found: Translation) -> str:
    """How much a translation owes to the memory: "exact", "near" or "none"."""
    return "none" if found.match is None else "exact" if found.match == 1 else "near"


def warning_codes(results: Iterable[Translation], more: Iterable[str] = ()) -> tuple[str, ...]:
    """The warnings of all the `results` and `more`, each once and in the order of `WARNINGS`."""
    codes = set(more)
    for result in results:
        codes.update(result.warnings, ["cut"] if result.truncated else [])
    return tuple(code for code in WARNINGS if code in codes)


def warn_of_losses(found: list[Translation]) -> None:
    """Raise a Python warning for each code, which names the first rows and points at the user's call."""
    for code, count in Counter(code for one in found for code in one.warnings).items():
        rows = [f"texts[{row}]" for row, one in enumerate(found) if code in one.warnings][:_NAMED_ROWS]
        more = f" and {count - len(rows):,} more" if count > len(rows) else ""
        warnings.warn(f"In {', '.join(rows)}{more}, {WARNINGS[code]} ({code}).", Adapted, stacklevel=3)
