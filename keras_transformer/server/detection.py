"""Which of some languages a text is in, by py3langid."""

import re
import threading
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from py3langid.langid import MODEL_FILE, LanguageIdentifier

from keras_transformer.documents.file import DocumentFile
from keras_transformer.pretrained.languages import UNKNOWN_SOURCE
from keras_transformer.server.offer import Tag

_SAMPLE = 2000  # characters of a text; more do not change the answer
_NO_PROSE = re.compile(r"(?<!\S)(?:https?://|www\.|[@#])\S+")
_NO_LANGUAGE = "zxx"

# A text is clearly in a language that has over half of the probability, and this many times any candidate's.
_CLEAR_ODDS = 100
# A text that says little is so much likelier in its list's language. Any text is so much less likely in the
# target, or in a language that is not on offer.
_PRIOR_ODDS = 10
# py3langid can be sure of the wrong one of these, and a model for one makes sense of the others.
_CLOSE = [
    {"zh", "yue", "wuu"},
    {"ar", "ary", "arz"},
    {"bs", "hr", "sr"},
    {"id", "ms"},
    {"no", "nn"},
    {"en", "pcm"},
]

_loading = threading.Lock()


class Detected(NamedTuple):
    """A text's language."""

    language: str
    confidence: float  # from 0 to 1
    foreign: bool = False  # it is neither a source nor the target
    doubtful: bool = False  # the text may well be in another


def html_prose(html: str, name: str) -> str:
    """What would be translated of it, so no tags, code or scripts."""
    segments = DocumentFile.from_text("HTML", html, name).open().segments
    return " ".join("".join(part for part in one.content if isinstance(part, str)) for one in segments)


def assume(texts: Sequence[str], source: str, target: str) -> list[Detected]:
    """Each text is in `source`, unless it is clearly in `target`. If clearly in a third, it is doubtful."""
    own, found = Tag.of(source).language, []
    for text in texts:
        chances = _chances(text)
        other = _clearly_other(chances, [own])
        if other == Tag.of(target).language:
            found.append(Detected(target, chances[other]))
        elif own in chances and chances[own] < _rival(chances, [own]):
            found.append(Detected(source, chances[own], doubtful=True))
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
    if len(texts) > 1:  # a word or two say little, but most lists are in one language
        together = _chances(" ".join(text[: max(20, _SAMPLE // len(texts))] for text in texts))
        priors[max(priors, key=lambda one: priors[one] * together.get(one, 0))] *= _PRIOR_ODDS

    found = []
    for text in texts:
        chances = _chances(text)
        unknown = [code for language, code in codes.items() if language not in chances and code != target]
        speaks_for_itself = max(chances, key=chances.__getitem__) in codes
        weights = {one: chances.get(one, 0) * (alone if speaks_for_itself else priors)[one] for one in codes}
        best = max(weights, key=weights.__getitem__)
        sure = chances.get(best, 0) > 0.5
        if len(unknown) == len(sources) == 1 and not sure:
            found.append(Detected(unknown[0], 1.0))  # the detector takes it for some other language
        elif other := _clearly_other(chances, list(codes)):
            catch_all = UNKNOWN_SOURCE in sources
            found.append(Detected(UNKNOWN_SOURCE if catch_all else other, chances[other], not catch_all))
        else:
            share = weights[best] / (sum(weights.values()) + _rival(chances, list(codes)) or 1)
            found.append(Detected(codes[best], share, doubtful=share < 0.5 or (bool(unknown) and not sure)))
    return found


def _clearly_other(chances: dict[str, float], languages: Sequence[str]) -> str | None:
    best = _likeliest_other(chances, languages)
    theirs = max(chances.get(language, 0) for language in languages)
    return best if chances[best] > max(0.5, _CLEAR_ODDS * theirs) else None


def _rival(chances: dict[str, float], languages: Sequence[str]) -> float:
    """The weight of the doubt that a text is in any of `languages`."""
    return chances[_likeliest_other(chances, languages)] / _PRIOR_ODDS


def _likeliest_other(chances: dict[str, float], languages: Sequence[str]) -> str:
    ours = {_NO_LANGUAGE, *languages}.union(*(group for group in _CLOSE if not group.isdisjoint(languages)))
    return max((one for one in chances if one not in ours), key=chances.__getitem__, default=_NO_LANGUAGE)


def _chances(text: str) -> dict[str, float]:
    """For every language that the detector knows. Its own `set_languages` would affect other threads."""
    with _loading:
        identifier, languages = _identifier()
    ranked = identifier.rank(_NO_PROSE.sub("", text[:_SAMPLE]))
    return {languages[label]: chance for label, chance in ranked}


@cache
def _identifier() -> tuple[LanguageIdentifier, dict[str, str]]:
    """It takes 100 MB, which a server that is never asked for `auto` is spared."""
    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    return identifier, {label: Tag.of(label).language for label in identifier.labels}
