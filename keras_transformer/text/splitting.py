"""Lines, words and sentences in Python, by the patterns of sentences.py and with the graph's RE2."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import re2

from keras_transformer.text import sentences as rules
from keras_transformer.text.sentences import BREAK, BREAK_OR_TAB, END, SHIELD, SPACE

Span = tuple[int, int]

_ANY_END = "|".join(f"(?:{before})(?:{after})" for before, after in rules.ENDS)


@lru_cache(maxsize=256)
def compiled(pattern: str) -> Any:
    return re2.compile(pattern)


def matches(pattern: str, text: str) -> bool:
    return compiled(pattern).fullmatch(text) is not None


def one_line(text: str) -> str:
    if text.isprintable():  # so that its only blank is the plain space
        return text.strip(" ")
    return compiled(rules.OUTER_SPACE).sub("", compiled(f"[{BREAK}]+").sub(" ", text))


def word_spans(text: str, single: str = rules.UNSPACED) -> list[Span]:
    return [word.span() for word in compiled(rules.word(single)).finditer(text)]


def whole_sentences(text: str, language: str | None = None) -> list[str]:
    """The sentences of `text`. They add up to it, each with the space that follows it."""
    if compiled(_ANY_END).search(text):
        for before, after in (*rules.abbreviations(language), *rules.SHIELDED):
            text = _mark(text, before, after, SHIELD)
        for before, after in rules.ENDS:
            text = _mark(text, before, after, END)
    return text.replace(SHIELD, "").split(END)


def split_sentences(
    text: str, too_long: Callable[[str], bool], most_bytes: int, language: str | None = None
) -> list[str]:
    """A sentence that is `too_long` is cut at clauses, and if need be into parts of `most_bytes` bytes."""
    parts = whole_sentences(text, language)
    if any(len(part.encode()) > most_bytes for part in parts):
        for cut in map(compiled, rules.cuts(most_bytes)):
            parts = [finer for part in parts for finer in (cut.findall(part) if too_long(part) else [part])]
    return parts


def _mark(text: str, before: str, after: str, mark: str) -> str:
    return compiled(f"({before})({after})").sub(lambda found: found[1] + mark + found[2], text)


def gap(sentence: str, translation: str, keep_breaks: bool, last: bool) -> str:
    """What follows a sentence's translation: the sentence's line breaks and tabs, or else a space."""
    if keep_breaks and not sentence.isprintable():
        space = compiled(rf"(?s)^.*[^{SPACE}]").sub("", sentence)
        if compiled(f"[{BREAK_OR_TAB}]").search(space):
            return space
    return "" if last or matches(rules.NEEDS_NO_SPACE, translation) else " "
