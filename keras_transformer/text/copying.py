"""Telling that a model has copied a sentence and not translated it, though a word or two may differ."""

import re
from functools import cache

import stopwordsiso

from keras_transformer.languages.tags import Languages, primary

# Names and code stay in any translation, so only plain words in small letters count.
_WORD = re.compile(r"(?<![^\s(\"“])[^\W\d_]{2,}(?=[.,:;!?)\"”]*(?:\s|\Z))")
_ANY_WORD = re.compile(r"[^\W\d_]+")
_FEWEST_WORDS = 3
_COPIED = 0.7  # A translation that keeps this share of them is a copy.
_TRANSLATED = 0.4  # One that keeps no more than this is none.
_SHORTEST = 0.7  # of the source's length, or else it may have left out what it did not copy


def is_copy(sentence: str, output: str, languages: Languages | None) -> bool:
    """One of the words that stay must be a common one of the source language, so lorem ipsum is no copy."""
    words, kept = _words(sentence, output)
    is_kept = len(words) >= _FEWEST_WORDS and len(kept) >= _COPIED * len(words)
    return bool(is_kept and languages and _telling_words(*languages).intersection(kept))


def is_translation(sentence: str, output: str) -> bool:
    words, kept = _words(sentence, output)
    return len(kept) <= _TRANSLATED * len(words) and len(output) >= _SHORTEST * len(sentence)


def _words(sentence: str, output: str) -> tuple[list[str], list[str]]:
    words, written = list(filter(str.islower, _WORD.findall(sentence))), set(_ANY_WORD.findall(output))
    return words, [word for word in words if word in written]


@cache
def _telling_words(source: str, target: str) -> frozenset[str]:
    """The shortest are left out, since they are words of many languages."""
    own = stopwordsiso.stopwords(primary(source)) - stopwordsiso.stopwords(primary(target))
    return frozenset(word for word in own if len(word) > 2)
