"""Finding a glossary's terms in a sentence. engines/tensorflow/text.py does the same inside a graph."""

import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from keras_transformer.text.protection import CLOSE, OPEN
from keras_transformer.text.sentences import INVISIBLE, TERM_BOUNDARIES
from keras_transformer.text.splitting import compiled, one_line, word_spans

MAX_TERM_WORDS = 12  # of a source term

Glossary = dict[str, str]  # from a source term's words, joined by spaces, to its translation


class Occurrence(NamedTuple):
    """Where a source term stands, and its translation."""

    start: int
    end: int
    target: str


def parse_glossary(lines: str) -> Glossary:
    """From a line for each term, with a tab before its translation. Of repeated terms the first counts."""
    glossary: Glossary = {}
    for line in lines.split("\n"):
        source, target, *_ = *line.split("\t"), ""
        if source and (target := one_line(target)):
            source = unicodedata.normalize("NFC", source)
            glossary.setdefault(" ".join(_words(source, word_spans(source, TERM_BOUNDARIES))), target)
    return glossary


def find_terms(marked: str, glossary: Glossary) -> Iterator[Occurrence]:
    """The terms in a sentence in NFC, but not those that are only part of a span to copy, such as a URL.

    A source term matches whole words, and if it has no capitals, in any case. Of overlapping terms the one
    that starts first wins, and then the longest. An occurrence includes the marks of its spans.
    """
    spans = word_spans(marked, TERM_BOUNDARIES) if glossary else []
    words, covered = _words(marked, spans), 0
    for first in range(len(words)):
        for stop in range(min(first + MAX_TERM_WORDS, len(words)), first, -1):
            run = " ".join(words[first:stop])
            if target := glossary.get(run) or glossary.get(run.lower()):
                start, end = spans[first][0], spans[stop - 1][1]
                start, end = start - marked.endswith(OPEN, 0, start), end + marked.startswith(CLOSE, end)
                if first >= covered and not (_inside(marked, start) or _inside(marked, end)):
                    yield Occurrence(start, end, target)
                covered = max(covered, stop)
                break


def _inside(marked: str, place: int) -> bool:
    return marked.rfind(OPEN, 0, place) > marked.rfind(CLOSE, 0, place)


def _words(text: str, spans: list[tuple[int, int]]) -> list[str]:
    words = [text[start:end].replace("’", "'") for start, end in spans]
    return words if text.isprintable() else [compiled(f"[{INVISIBLE}]").sub("", word) for word in words]
