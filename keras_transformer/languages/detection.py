"""Telling a text's language, with py3langid.

That takes most of a second and 100 MB to load. So a sentence is first compared with lists of each language's
commonest words, and only one that looks foreign by those is shown to the detector.
"""

import re
import threading
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from functools import cache
from typing import Any

import stopwordsiso

from keras_transformer.languages.tags import primary

_SAMPLE = 2000  # The detector reads this many characters of a text. More do not change its answer.
_NO_PROSE = re.compile(r"(?<!\S)(?:https?://|www\.|[@#])\S+")
_WORD = re.compile(r"[^\W\d_]+")
_NO_LANGUAGE = "zxx"
# py3langid confuses the languages in each of these groups, and a model for one can read the others.
_CLOSE = [
    {"zh", "yue", "wuu"},
    {"ar", "ary", "arz"},
    {"bs", "hr", "sr"},
    {"id", "ms"},
    {"no", "nb", "nn", "da"},
    {"en", "pcm"},
]
# Leaving a sentence untranslated is a loss too, so the detector must give another language this probability.
_CERTAIN = 0.9
_LEAST_WORDS = 10

_loading = threading.Lock()


def foreign_language(sentence: str, languages: Collection[str]) -> str | None:
    """The language that the sentence is clearly in, if that is none of `languages`."""
    own = {primary(language) for language in languages}
    if not own <= stopwordsiso.langs() or not _looks_foreign(sentence, own):
        return None
    found = probabilities(sentence)
    other = likeliest_other(found, own)
    return other if found[other] > _CERTAIN else None


def clear_language(text: str) -> str | None:
    """The language of a longer text, unless there is any doubt."""
    if len(_WORD.findall(text[:_SAMPLE])) < _LEAST_WORDS:
        return None
    found = probabilities(text)
    best = max(found, key=found.__getitem__)
    return best if best != _NO_LANGUAGE and found[best] > _CERTAIN else None


def _looks_foreign(sentence: str, own: set[str]) -> bool:
    words, languages_of = _WORD.findall(sentence[:_SAMPLE].lower()), _languages_of_words()
    counts = Counter(language for word in words for language in languages_of.get(word, ()))
    ours = max(counts[language] for language in own)
    if any(count > max(ours, 1) for count in counts.values()):
        return True
    if sentence.isascii():
        return False
    scripts = set().union(*map(_scripts, own))
    return 2 * sum(len(word) for word in words if _script(word) not in scripts) > sum(map(len, words))


@cache
def _languages_of_words() -> dict[str, list[str]]:
    found = defaultdict(list)
    for language in stopwordsiso.langs():
        for word in stopwordsiso.stopwords(language):
            found[word].append(language)
    return dict(found)


@cache
def _scripts(language: str) -> set[str]:
    """Those of its commonest words. Japanese has several."""
    return set(map(_script, stopwordsiso.stopwords(language)))


def _script(word: str) -> str:
    return unicodedata.name(word[:1] or " ", "").partition(" ")[0]


def likeliest_other(found: dict[str, float], languages: Collection[str]) -> str:
    """The likeliest language that is neither one of `languages` nor close to one."""
    ours = {_NO_LANGUAGE, *languages}.union(*(group for group in _CLOSE if not group.isdisjoint(languages)))
    return max((one for one in found if one not in ours), key=found.__getitem__, default=_NO_LANGUAGE)


def probabilities(text: str) -> dict[str, float]:
    """The probability of every known language. py3langid's `set_languages` would affect other threads."""
    with _loading:
        identifier = _identifier()
    return dict(identifier.rank(" ".join(_NO_PROSE.sub("", text[:_SAMPLE]).split())))


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
