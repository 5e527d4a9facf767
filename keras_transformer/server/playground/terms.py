"""A glossary as a person types it, and where its terms are in a sentence and in the translation."""

import re
from typing import NamedTuple

from keras_transformer.text.glossary import find_terms, parse_glossary
from keras_transformer.text.protection import FOR_ANY_MODEL
from keras_transformer.text.splitting import Span, word_spans
from keras_transformer.text.stand_ins import mark

_ARROW = r"[-=]+>|[→⇒]"
# The surest first, so that a term may hold a less sure one, as in `a=b => c`.
_SEPARATORS = (rf"(?<!\S)(?:{_ARROW})(?!\S)", r"\t", r"(?<!\S)=(?!\S)", _ARROW, r"=")


class Term(NamedTuple):
    """One line of the glossary."""

    source: str
    target: str

    def __str__(self) -> str:
        return f"{self.source} → {self.target}"

    @property
    def line(self) -> str:
        """As the signature takes it."""
        return f"{self.source}\t{self.target}"


class TypedGlossary:
    """A line that cannot be used is no error, since it may be half typed. `notes` tell of such lines."""

    def __init__(self, typed: str) -> None:
        lines = {number: line.strip() for number, line in enumerate(typed.split("\n"), 1) if line.strip()}
        read = {number: term for number, line in lines.items() if (term := _read(line))}
        # With a line's number as its translation, a match tells which line it is of.
        self._numbers = parse_glossary("\n".join(f"{term.source}\t{n}" for n, term in read.items()))
        self._terms = {number: read[int(number)] for number in self._numbers.values()}
        self.terms = list(self._terms.values())
        self.notes = [
            f"Line {number} is left out: an earlier line has its term."
            if number in read
            else f"Line {number} is left out until it has one term and one translation, as in: dog = Hund"
            for number in lines
            if str(number) not in self._terms
        ]

    def found_in(self, sentence: str) -> list[Term]:
        found = find_terms(mark(sentence, FOR_ANY_MODEL), self._numbers) if self.terms else ()
        return list(dict.fromkeys(self._terms[one.target] for one in found))


def places(terms: list[Term], translation: str) -> list[Span]:
    """Where their translations stand: as whole words if they do, and in any case and spacing."""
    edges = {edge for span in word_spans(translation) for edge in span}
    spans: list[Span] = []
    for term in terms:
        pattern = r"\s*".join(map(re.escape, "".join(term.target.split())))
        found = [match.span() for match in re.finditer(pattern, translation, re.IGNORECASE)]
        spans += [span for span in found if edges.issuperset(span)] or found
    return spans


def _read(line: str) -> Term | None:
    for separator in _SEPARATORS:
        if re.search(separator, line):
            sides = [" ".join(side.split()) for side in re.split(separator, line) if side.strip()]
            if len(sides) <= 2:
                return Term(*sides) if len(sides) == 2 else None
    return None
