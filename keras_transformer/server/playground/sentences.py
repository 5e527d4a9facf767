"""The two things that the page asks of a model: a text's sentences, then their translations, a few at a time.

The rules for sentences, terms and warnings are the library's, so the page has no copy of them.
"""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras_transformer.inference.long_texts import in_parts
from keras_transformer.inference.options import INPUT_TYPES, MAX_BEAM_SIZE, MAX_TEXT_BYTES, SIGNATURES, UNSET
from keras_transformer.inference.results import WARNINGS, Translation
from keras_transformer.inference.rows import Prose
from keras_transformer.inference.warnings import review
from keras_transformer.languages.directions import Direction, Directions, LanguageRequest, split_tag
from keras_transformer.server.core.service import ServedTranslator
from keras_transformer.text.glossary import find_terms, parse_glossary
from keras_transformer.text.protection import FOR_ANY_MODEL
from keras_transformer.text.splitting import Span, gap, whole_sentences, word_spans
from keras_transformer.text.stand_ins import mark

# A word's probability is the product of its subwords', and synonyms share it, so most right words are far
# from certain: nine lines in ten have a word under 0.5.
DOUBTFUL = 0.02
_SENTENCE_BYTES = 1000  # text without full stops must also come in short requests
_ARROW = r"[-=]+>|[→⇒]"
# The least ambiguous separator is tried first, so that a term may hold another, as in `a=b => c`.
_SEPARATORS = (rf"(?<!\S)(?:{_ARROW})(?!\S)", r"\t", r"(?<!\S)=(?!\S)", _ARROW, r"=")


class Term(NamedTuple):
    """One line of the glossary."""

    source: str
    target: str

    def __str__(self) -> str:
        return f"{self.source} → {self.target}"

    @property
    def line(self) -> str:
        """The term as the signature's `glossary` input takes it."""
        return f"{self.source}\t{self.target}"


class TypedGlossary:
    """A glossary as it is being typed. An unusable line may be unfinished, so it only gets a note."""

    def __init__(self, typed: str) -> None:
        lines = {number: line.strip() for number, line in enumerate(typed.split("\n"), 1) if line.strip()}
        read = {number: term for number, line in lines.items() if (term := _read_term(line))}
        # Each line's number stands in for its translation, so that a match tells its line.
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


def _places(terms: list[Term], translation: str) -> list[Span]:
    """Find the terms' translations, ignoring case and spaces, and preferring whole words."""
    edges = {edge for span in word_spans(translation) for edge in span}
    spans: list[Span] = []
    for term in terms:
        pattern = r"\s*".join(map(re.escape, "".join(term.target.split())))
        found = [match.span() for match in re.finditer(pattern, translation, re.IGNORECASE)]
        spans += [span for span in found if edges.issuperset(span)] or found
    return spans


def _read_term(line: str) -> Term | None:
    for separator in _SEPARATORS:
        if re.search(separator, line):
            sides = [" ".join(side.split()) for side in re.split(separator, line) if side.strip()]
            if len(sides) <= 2:
                return Term(*sides) if len(sides) == 2 else None
    return None


@dataclass(frozen=True)
class Settings:
    """The page's controls."""

    languages: LanguageRequest
    glossary: TypedGlossary
    beam_size: int | None


def plan(served: ServedTranslator, text: str, settings: Settings) -> dict[str, Any]:
    """The text's direction and sentences, its unused terms, and the `:predict` call for all of it."""
    directions, glossary = served.directions, settings.glossary
    direction, text = _directed(directions, text, settings.languages)
    sentences = [
        part
        for sentence in whole_sentences(text, direction.source)
        for part in in_parts(sentence, False, direction.source, reserved=MAX_TEXT_BYTES - _SENTENCE_BYTES)
    ]
    if len(sentences) > 1 and not served.search.splits(bool(directions.groups), direction.languages):
        sentences = in_parts(text, True, direction.source)
    used = {term for sentence in sentences for term in glossary.found_in(sentence)}
    tag = directions.tag(direction) if direction.languages or split_tag(text)[1] != text else ""
    rows = [tag + part for part in in_parts(text, False, direction.source, len(tag))]
    return {
        "source": direction.source,
        "target": direction.target,
        "sentences": sentences,
        "terms": glossary.terms,
        "notes": glossary.notes,
        "unmatched": [term.source for term in glossary.terms if term not in used],
        "request": {"signature_name": "beam_search", "instances": [_instance(row, settings) for row in rows]},
    }


def translate(served: ServedTranslator, sentences: list[str], settings: Settings) -> list[dict[str, Any]]:
    found = served.translator().search(
        map(Prose, sentences),
        n_best=settings.beam_size or MAX_BEAM_SIZE,
        beam_size=settings.beam_size,
        glossary={term.source: term.target for term in settings.glossary.terms},
        align=True,
        source_language=settings.languages.source,
        target_language=settings.languages.target,
    )
    return [
        describe(sentence, one, settings.glossary.found_in(sentence))
        for sentence, one in zip(sentences, found, strict=True)
    ]


def describe(sentence: str, found: Translation, terms: list[Term]) -> dict[str, Any]:
    """One translation, for the page. Words go as strings, since JavaScript counts characters differently."""
    text, words, done = found.text.rstrip(), [], 0
    forced = _places(terms, text)
    for word in found.words:
        written = text[word.start : word.end]
        is_term = any(start < word.end and word.start < end for start, end in forced)
        words.append(
            {
                "before": text[done : word.start],
                "text": written,
                "source": sentence[word.source_start : word.source_end],
                "probability": word.confidence,
                "term": is_term,
                "doubtful": word.confidence < DOUBTFUL and written[:1].isalnum() and not is_term,
            }
        )
        done = word.end
    return {
        "text": text,
        "words": words,
        "after": text[done:],
        "gap": gap(sentence, text, keep_breaks=True, last=False),
        "alternatives": [{"text": one.text.strip(), "score": one.score} for one in found.alternatives],
        "warnings": [
            {"code": code, "message": _message(code, sentence, found, terms)} for code in found.warnings
        ],
    }


def _message(code: str, sentence: str, found: Translation, terms: list[Term]) -> str:
    message = f"{WARNINGS[code][0].upper()}{WARNINGS[code][1:]}."
    if code != "term":
        return message
    bare = Translation(found.text, found.score, False, ())
    unused = [str(term) for term in terms if "term" in review(sentence, bare, term.line, None).warnings]
    return f"{message} Unused: {'; '.join(unused)}" if unused else message


def _directed(directions: Directions, text: str, chosen: LanguageRequest) -> tuple[Direction, str]:
    """The direction and the text without its tag. A T5 prefix overrides a tag, and a tag the menus."""
    if not directions.groups:
        return directions.default, text
    tagged, text = split_tag(text)
    if any(tagged):  # the menus fill in what the tag leaves out, if the model has that direction
        chosen = tagged.over(chosen) if directions.find(tagged.over(chosen)) else tagged
    direction = directions.choose(chosen)
    prefixed, rest = directions.read(directions.tag(direction) + text)
    return (prefixed, rest) if prefixed else (direction, text)


def _instance(text: str, settings: Settings) -> dict[str, Any]:
    unset = {**UNSET, "string": ""}
    return {name: unset[INPUT_TYPES[name]] for name in SIGNATURES["beam_search"]} | {
        "text": text,
        "beam_size": settings.beam_size or -1,
        "split": True,
        "glossary": "\n".join(term.line for term in settings.glossary.terms),
    }
