"""Lines, words, sentences and glossary terms in Python, by the graph's patterns and with its RE2."""

import unicodedata
from collections.abc import Callable
from functools import cache
from typing import Any

import re2

from keras_transformer.inference.options import MAX_TERM_WORDS, MAX_TEXT_BYTES
from keras_transformer.text import sentences as rules
from keras_transformer.text.sentences import BREAK, END, SHIELD, SPACE

Span = tuple[int, int]
Glossary = dict[str, str]  # from a source term's words, joined by spaces, to its translation

_ANY_END = "|".join(f"(?:{before})(?:{after})" for before, after in rules.ENDS)


@cache
def _compiled(pattern: str) -> Any:
    return re2.compile(pattern)


def matches(pattern: str, text: str) -> bool:
    return _compiled(pattern).fullmatch(text) is not None


def bounded(text: bytes) -> str:
    """A signature's string, within its limit. Bytes that are no UTF-8 become U+FFFD."""
    return text[:MAX_TEXT_BYTES].decode(errors="replace")


def one_line(text: str) -> str:
    if text.isprintable():  # so that its only blank is the plain space
        return text.strip(" ")
    return _compiled(rules.OUTER_SPACE).sub("", _compiled(f"[{BREAK}]+").sub(" ", text))


def word_spans(text: str, single: str = rules.UNSPACED) -> list[Span]:
    return [word.span() for word in _compiled(rules.word(single)).finditer(text)]


def split_sentences(text: str, too_long: Callable[[str], bool], most_bytes: int) -> list[str]:
    """They add up to the text, each with the space that follows it.

    A sentence that is `too_long` is cut at clauses, and if need be into parts of at most `most_bytes` bytes.
    """
    if _compiled(_ANY_END).search(text):
        for before, after in rules.SHIELDED:
            text = _mark(text, before, after, SHIELD)
        for before, after in rules.ENDS:
            text = _mark(text, before, after, END)
    parts = text.replace(SHIELD, "").split(END)
    if any(len(part.encode()) > most_bytes for part in parts):
        for cut in map(_compiled, rules.cuts(most_bytes)):
            parts = [finer for part in parts for finer in (cut.findall(part) if too_long(part) else [part])]
    return parts


def _mark(text: str, before: str, after: str, mark: str) -> str:
    return _compiled(f"({before})({after})").sub(lambda found: found[1] + mark + found[2], text)


def gap(sentence: str, translation: str, keep_breaks: bool, last: bool) -> str:
    """What follows a sentence's translation: the sentence's line breaks, or else a space."""
    if keep_breaks and not sentence.isprintable():
        space = _compiled(rf"(?s)^.*[^{SPACE}]").sub("", sentence)
        if _compiled(f"[{BREAK}]").search(space):
            return space
    return "" if last or matches(rules.NEEDS_NO_SPACE, translation) else " "


def parse_glossary(lines: str) -> Glossary:
    """From a line for each term, with a tab before its translation. Of repeated terms the first counts."""
    glossary: Glossary = {}
    for line in lines.split("\n"):
        source, target, *_ = *line.split("\t"), ""
        if target := one_line(target):
            glossary.setdefault(" ".join(_words(source)), target)
    return glossary


def match_glossary(sentence: str, glossary: Glossary) -> list[str]:
    """The target terms that a sentence calls for.

    A source term matches whole words, and if it has no capitals, in any case. Of overlapping terms the one
    that starts first wins, and then the longest.
    """
    words, terms, covered = _words(sentence), [], 0
    for start in range(len(words)):
        for end in range(min(start + MAX_TERM_WORDS, len(words)), start, -1):
            run = " ".join(words[start:end])
            if term := glossary.get(run) or glossary.get(run.lower()):
                if start >= covered:
                    terms.append(term)
                covered = max(covered, end)
                break
    return terms


def _words(text: str) -> list[str]:
    text = unicodedata.normalize("NFC", text).replace("’", "'")
    return [text[start:end] for start, end in word_spans(text, rules.TERM_BOUNDARIES)]
