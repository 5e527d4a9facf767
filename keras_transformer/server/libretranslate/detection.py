"""Detecting a text's language among those that are served, for `source=auto`."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from keras_transformer.documents.file import DocumentFile
from keras_transformer.languages import detection
from keras_transformer.languages.detection import likeliest_other
from keras_transformer.pretrained.languages import UNKNOWN_SOURCE
from keras_transformer.server.libretranslate.language_index import Tag

_SAMPLE = 2000  # This many characters of a list's texts tell its language.

# A text is clearly in a language that has over half of the probability, and this many times any candidate's.
_CLEAR_ODDS = 100
# The prior odds that a short text is in the language of the rest of its list. They are also the odds against
# any text being in the target, or in a language that no model translates.
_PRIOR_ODDS = 10


class Detected(NamedTuple):
    """A text's language."""

    language: str
    confidence: float  # The range is 0 to 1.
    foreign: bool = False  # it is neither a source nor the target
    doubtful: bool = False  # the text may well be in another


def html_prose(html: str, name: str) -> str:
    """The text of a page that would be translated, without its tags, code and scripts."""
    segments = DocumentFile.from_text("HTML", html, name).open().segments
    return " ".join("".join(part for part in one.content if isinstance(part, str)) for one in segments)


def assume(texts: Sequence[str], source: str, target: str) -> list[Detected]:
    """Take each text to be in `source`, unless it is clearly in `target`. A third language is a doubt."""
    own, found = Tag.of(source).language, []
    for text in texts:
        probabilities = _probabilities(text)
        other = _clearly_other(probabilities, [own])
        if other == Tag.of(target).language:
            found.append(Detected(target, probabilities[other]))
        elif own in probabilities and probabilities[own] < _rival(probabilities, [own]):
            found.append(Detected(source, probabilities[own], doubtful=True))
        else:
            found.append(Detected(source, 1.0))
    return found


def detect(texts: Sequence[str], sources: Sequence[str], target: str) -> list[Detected]:
    """The likeliest of `sources` and `target` for each text, or the language that it is clearly in."""
    # Scripts and regions are not told apart, so the plainest code stands for its language.
    codes: dict[str, str] = {}
    for code in sorted(sources, key=lambda code: "-" in code):
        codes.setdefault(Tag.of(code).language, code)
    alone = dict.fromkeys(codes, 1.0)
    alone.setdefault(into := Tag.of(target).language, 1 / _PRIOR_ODDS)
    codes.setdefault(into, target)
    priors = dict(alone)
    if len(texts) > 1:  # short texts are hard to detect, but most lists are in one language
        together = _probabilities(" ".join(text[: max(20, _SAMPLE // len(texts))] for text in texts))
        priors[max(priors, key=lambda one: priors[one] * together.get(one, 0))] *= _PRIOR_ODDS

    found = []
    for text in texts:
        probabilities = _probabilities(text)
        unknown = [
            code for language, code in codes.items() if language not in probabilities and code != target
        ]
        is_evident = max(probabilities, key=probabilities.__getitem__) in codes
        weights = {one: probabilities.get(one, 0) * (alone if is_evident else priors)[one] for one in codes}
        best = max(weights, key=weights.__getitem__)
        sure = probabilities.get(best, 0) > 0.5
        if len(unknown) == len(sources) == 1 and not sure:
            found.append(Detected(unknown[0], 1.0))  # the detector takes it for some other language
        elif other := _clearly_other(probabilities, list(codes)):
            catch_all = UNKNOWN_SOURCE in sources
            found.append(
                Detected(UNKNOWN_SOURCE if catch_all else other, probabilities[other], not catch_all)
            )
        else:
            share = weights[best] / (sum(weights.values()) + _rival(probabilities, list(codes)) or 1)
            found.append(Detected(codes[best], share, doubtful=share < 0.5 or (bool(unknown) and not sure)))
    return found


def _clearly_other(probabilities: dict[str, float], languages: Sequence[str]) -> str | None:
    best = likeliest_other(probabilities, languages)
    theirs = max(probabilities.get(language, 0) for language in languages)
    return best if probabilities[best] > max(0.5, _CLEAR_ODDS * theirs) else None


def _rival(probabilities: dict[str, float], languages: Sequence[str]) -> float:
    """The probability of the likeliest language outside `languages`, weighted by its prior."""
    return probabilities[likeliest_other(probabilities, languages)] / _PRIOR_ODDS


def _probabilities(text: str) -> dict[str, float]:
    return {_language_of(label): one for label, one in detection.probabilities(text).items()}


@cache
def _language_of(label: str) -> str:
    return Tag.of(label).language
