"""A glossary, and finding its terms in a sentence. engines/tensorflow/terms.py finds them inside a graph."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from keras_transformer.checks import well_formed
from keras_transformer.errors import UserError
from keras_transformer.text.inflection import INFINITIVE, dictionary_forms, forms_in_any_language
from keras_transformer.text.patterns import (
    INVISIBLE,
    TERM_BOUNDARIES,
    compiled,
    matches,
    one_line,
    word_spans,
)
from keras_transformer.text.protection import CLOSE, OPEN, PLACEHOLDER

MAX_TERM_WORDS = 12  # A source term with more words never matches.

_ACCESS_KEY = re.compile(r"\([_&~]\w\)|[_&~](?=\w)")
_MESSAGE_SIGN = re.compile(r"[_&~%{$]")
_WORD = re.compile(r"[^\W_]+")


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
    is_inflected: bool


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
        """Only the terms that could match in `text`, so that a large glossary makes small requests.

        A document's text comes with stand-ins and without access keys, so terms are given in that form too.
        """
        if not self:
            return self
        folded, forms = _folded(text), set[str]().union(*map(_folded_forms, set(_plain_words(text))))
        found = [
            term
            for own, term in self._by_folded_words
            if (own[0] in folded or own[0] in forms) and all(word in folded or word in forms for word in own)
        ]
        in_documents = (
            one for run, term in self._messages if run in folded for one in _as_in_document(term, text)
        )
        return Glossary(dict.fromkeys([*found, *in_documents]))

    def find(self, marked: str, language: str | None = None) -> Iterator[Occurrence]:
        """The terms in a sentence in NFC, but not those that are only part of a span to copy, such as a URL.

        A source term matches whole words, in any form that they have in `language`, and if it has no
        capitals, in any case. Of overlapping terms the one that starts first wins, and then the longest. An
        occurrence includes the marks of its spans.
        """
        spans = word_spans(marked, TERM_BOUNDARIES) if self else []
        words, covered = _words(marked, spans), 0
        plain = [self._dictionary_form(word, language) for word in words]
        for first in range(len(words)):
            for stop in range(min(first + MAX_TERM_WORDS, len(words)), first, -1):
                as_written = self._with_words(words[first:stop])
                if term := as_written or self._with_words(plain[first:stop]):
                    start, end = spans[first][0], spans[stop - 1][1]
                    start, end = start - marked.endswith(OPEN, 0, start), end + marked.startswith(CLOSE, end)
                    if first >= covered and not (_inside(marked, start) or _inside(marked, end)):
                        yield Occurrence(start, end, term, not as_written)
                    covered = max(covered, stop)
                    break

    def _with_words(self, words: list[str]) -> Term | None:
        run = " ".join(words)
        return self._by_words.get(run) or self._by_words.get(run.lower())

    def _dictionary_form(self, word: str, language: str | None) -> str:
        """The first that some term has, or else the word itself."""
        forms = dictionary_forms(word, language)
        return next((text for text, needs_verb in forms if (text.lower(), needs_verb) in self._known), word)

    @cached_property
    def _known(self) -> set[tuple[str, bool]]:
        """The terms' words in small letters, and again with True for those whose translation is a verb."""
        return {
            (word.lower(), is_verb)
            for term in self.terms
            for is_verb in (False, matches(INFINITIVE, term.target))
            for word in term.words
        }

    @cached_property
    def _by_words(self) -> dict[str, Term]:
        return {" ".join(term.words): term for term in reversed(self.terms)}

    @cached_property
    def _by_folded_words(self) -> list[tuple[list[str], Term]]:
        """A term's longest word is first, since it rules the term out soonest."""
        split = ((_plain_words(term.source) or [""], term) for term in self.terms)
        return [(sorted(map(_folded, words), key=len, reverse=True), term) for words, term in split]

    @cached_property
    def _messages(self) -> list[tuple[str, Term]]:
        """The terms that have a placeholder or an access key, each with its longest run of other text."""
        split = (
            (_placeholders(term.source), term) for term in self.terms if _MESSAGE_SIGN.search(term.source)
        )
        return [
            (max((_folded(_ACCESS_KEY.sub("", one)) for one in parts[::2]), key=len), term)
            for parts, term in split
        ]


def _as_in_document(term: Term, text: str) -> Iterator[Term]:
    """The term with the stand-ins that it has in `text`, and if it is all of that, without its access key."""
    parts, translated = map(_placeholders, term)
    for has_key in (True, False):
        if not has_key:
            for side in (parts, translated):
                side[::2] = [_ACCESS_KEY.sub("", part) for part in side[::2]]
        pattern = r"\s*(X\d+)\s*".join(re.escape(part.strip()) for part in parts[::2])
        found = re.search(pattern, text) if has_key else re.fullmatch(pattern, text.strip())
        if found and sorted(parts[1::2]) == sorted(translated[1::2]):
            left, target = list(zip(parts[1::2], found.groups(), strict=True)), list(translated)
            for place in range(1, len(target), 2):
                target[place] = left.pop([name for name, _ in left].index(target[place]))[1]
            yield Term(found[0], "".join(target))


def _placeholders(text: str) -> list[str]:
    """Text, placeholder, text, ..., text."""
    return compiled(PLACEHOLDER).sub(lambda found: OPEN + found[0] + OPEN, text).split(OPEN)


def _plain_words(text: str) -> list[str]:
    """Its runs of letters and digits. This is far quicker than `word_spans`."""
    text = unicodedata.normalize("NFC", text)
    return _WORD.findall(text if text.isprintable() else compiled(f"[{INVISIBLE}]").sub("", text))


@lru_cache(maxsize=4096)
def _folded_forms(word: str) -> frozenset[str]:
    return frozenset(map(_folded, forms_in_any_language(word)))


def _folded(text: str) -> str:
    """Only its letters and digits, since an engine may change the rest before it looks for terms."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text).casefold())


def _inside(marked: str, place: int) -> bool:
    return marked.rfind(OPEN, 0, place) > marked.rfind(CLOSE, 0, place)


def _words(text: str, spans: list[tuple[int, int]]) -> list[str]:
    words = [text[start:end].replace("’", "'") for start, end in spans]
    return words if text.isprintable() else [compiled(f"[{INVISIBLE}]").sub("", word) for word in words]
