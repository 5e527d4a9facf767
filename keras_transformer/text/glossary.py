"""A glossary, and finding its terms in a sentence. engines/tensorflow/text.py finds them inside a graph."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from keras_transformer.errors import UserError
from keras_transformer.text.patterns import INVISIBLE, TERM_BOUNDARIES, compiled, one_line, word_spans
from keras_transformer.text.protection import CLOSE, OPEN

MAX_TERM_WORDS = 12  # A source term with more words never matches.


class Term(NamedTuple):
    """One entry of a glossary."""

    source: str
    target: str

    @property
    def words(self) -> tuple[str, ...]:
        """The source's words. Two terms with the same words match the same text."""
        source = unicodedata.normalize("NFC", self.source)
        return tuple(_words(source, word_spans(source, TERM_BOUNDARIES)))


class Occurrence(NamedTuple):
    """Where a term stands in a sentence."""

    start: int
    end: int
    term: Term


class Glossary:
    """Source terms and their translations, from any origin: a dict, a file, a form or a signature's input.

    An entry with a blank side is dropped, and of several with the same source the first counts.
    """

    def __init__(self, entries: Iterable[Sequence[str]] = ()) -> None:
        terms = (Term(source, one_line(target)) for source, target in entries)
        self.terms = tuple(filter(all, terms))

    @classmethod
    def from_mapping(cls, given: Mapping[str, str]) -> "Glossary":
        """From a user's dict. Tabs and line breaks become spaces, since a signature separates by those."""
        if not isinstance(given, Mapping):
            raise UserError("glossary takes a dict from source terms to their translations: {'dog': 'Hund'}.")
        for pair in given.items():
            if not all(isinstance(side, str) and side.strip() for side in pair):
                raise UserError(f"The glossary entry {pair!r} needs text on both sides.")
        return cls([" ".join(well_formed(side).split()) for side in pair] for pair in given.items())

    def __len__(self) -> int:
        return len(self.terms)

    def for_text(self, text: str) -> "Glossary":
        """Only the terms that could match in `text`, so that a large glossary makes small requests."""
        if not self:
            return self
        folded = _folded(text)
        return Glossary(term for source, term in self._by_folded_source if source in folded)

    def find(self, marked: str) -> Iterator[Occurrence]:
        """The terms in a sentence in NFC, but not those that are only part of a span to copy, such as a URL.

        A source term matches whole words, and if it has no capitals, in any case. Of overlapping terms the
        one that starts first wins, and then the longest. An occurrence includes the marks of its spans.
        """
        spans = word_spans(marked, TERM_BOUNDARIES) if self else []
        words, covered = _words(marked, spans), 0
        for first in range(len(words)):
            for stop in range(min(first + MAX_TERM_WORDS, len(words)), first, -1):
                run = " ".join(words[first:stop])
                if term := self._by_words.get(run) or self._by_words.get(run.lower()):
                    start, end = spans[first][0], spans[stop - 1][1]
                    start, end = start - marked.endswith(OPEN, 0, start), end + marked.startswith(CLOSE, end)
                    if first >= covered and not (_inside(marked, start) or _inside(marked, end)):
                        yield Occurrence(start, end, term)
                    covered = max(covered, stop)
                    break

    @cached_property
    def _by_words(self) -> dict[str, Term]:
        return {" ".join(term.words): term for term in reversed(self.terms)}

    @cached_property
    def _by_folded_source(self) -> list[tuple[str, Term]]:
        return [(_folded(term.source), term) for term in self.terms]


def _folded(text: str) -> str:
    """Only its letters and digits, since an engine may change the rest before it looks for terms."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text).casefold())


def _inside(marked: str, place: int) -> bool:
    return marked.rfind(OPEN, 0, place) > marked.rfind(CLOSE, 0, place)


def _words(text: str, spans: list[tuple[int, int]]) -> list[str]:
    words = [text[start:end].replace("’", "'") for start, end in spans]
    return words if text.isprintable() else [compiled(f"[{INVISIBLE}]").sub("", word) for word in words]


def well_formed(text: str) -> str:
    """With `?` for each lone surrogate, which a Python string may hold but UTF-8 cannot."""
    return text.encode(errors="replace").decode()
