"""Cutting a pair of paragraphs into pairs of sentences, since a model is given one sentence at a time."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_transformer.languages.tags import Languages
from keras_transformer.text.sentences import whole_sentences

TextPair = tuple[str, str]

_MAY_END = re.compile(r"[.!?…؟।۔։።][\"'”’“»«)\]]*\s+\S|[。！？｡].")
_ENDS = re.compile(r"[^\W\d]{3}[.!?…؟।۔։።][\"'”’“»«)\]]*\s+[^\s\da-z]|[。！？｡][^」』）]")
_LANDMARK = re.compile(r"(?a:\bX\d{1,3}\b)|\d+")
_SHARE_OF_PARAGRAPHS = 0.2  # News, which is aligned by sentence, has a tenth of this.
# Gale and Church (1993) give the variance of a translation's length, for each character.
_VARIANCE = 6.8
_MOST_DEVIATIONS = 1.5


def are_paragraphs(pairs: Sequence[Sequence]) -> bool:
    """Whether a corpus was aligned by paragraph, going by these of its pairs."""
    several = sum(bool(_ENDS.search(pair[0]) and _ENDS.search(pair[1])) for pair in pairs)
    return several > 1 and several >= _SHARE_OF_PARAGRAPHS * len(pairs)


def sentence_pairs(source: str, target: str, languages: Languages | None) -> list[TextPair]:
    """The pairs of sentences, or the whole pair if it is not certain which sentence translates which."""
    if not (_MAY_END.search(source) and _MAY_END.search(target)):
        return [(source, target)]
    sources, targets = (
        [sentence.strip() for sentence in whole_sentences(text, language)]
        for text, language in zip((source, target), languages or (None, None), strict=True)
    )
    return list(zip(sources, targets, strict=True)) if correspond(sources, targets) else [(source, target)]


def count_sentences(text: str) -> int:
    return len(whole_sentences(text)) if _MAY_END.search(text) else 1


def correspond(sources: Sequence[str], targets: Sequence[str]) -> bool:
    """Whether the parts of a text and of its translation go together one by one.

    There must be as many, in the same proportions, and no number or stand-in may have gone to another part.
    """
    if len(sources) != len(targets) or not all([*sources, *targets]):
        return False
    ratio = sum(map(len, targets)) / sum(map(len, sources))
    ours, theirs = ([set(_LANDMARK.findall(part)) for part in side] for side in (sources, targets))
    shared = set().union(*ours) & set().union(*theirs)
    return all(one & shared == other & shared for one, other in zip(ours, theirs, strict=True)) and all(
        deviation(len(source), len(target), ratio) <= _MOST_DEVIATIONS
        for source, target in zip(sources, targets, strict=True)
    )


def deviation(source: Any, target: Any, ratio: float) -> Any:
    """How far two lengths are from the usual `ratio` of a target's to a source's, in standard deviations."""
    # Lengths are compared in the script with more characters, to which the variance applies.
    first, second = source * max(ratio, 1), target / min(ratio, 1)
    return abs(first - second) / np.sqrt(_VARIANCE * (first + second + 1) / 2)
