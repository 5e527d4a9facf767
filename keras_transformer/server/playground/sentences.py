"""The two things that the page asks of a model: a text's sentences, then their translations, a few at a time.

The rules for sentences, terms and warnings are the library's, so the page has no copy of them.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from keras_transformer.errors import UserError
from keras_transformer.inference.options import MAX_TEXT_BYTES
from keras_transformer.inference.recalling import memory_units
from keras_transformer.inference.requests import Request
from keras_transformer.inference.results import WARNINGS, Translation, Word
from keras_transformer.inference.signatures import INPUT_TYPES, SIGNATURES, UNSET
from keras_transformer.inference.translating import in_parts
from keras_transformer.inference.warnings import with_warnings
from keras_transformer.languages.choosing import for_text
from keras_transformer.languages.directions import Direction, Directions, LanguageRequest, split_tag
from keras_transformer.memory.memory import TranslationMemory
from keras_transformer.server.core.translating import ServedTranslator, with_terms
from keras_transformer.text.glossary import Glossary, Term
from keras_transformer.text.patterns import Span, word_spans
from keras_transformer.text.protection import CLOSE, FOR_ANY_MODEL, OPEN
from keras_transformer.text.sentences import gap
from keras_transformer.text.stand_ins import mark
from keras_transformer.text.terms import places_of

# A word's probability is the product of its subwords', and synonyms share it, so most right words are far
# from certain: nine lines in ten have a word under 0.5.
DOUBTFUL = 0.02
_SENTENCE_BYTES = 1000  # text without full stops must also come in short requests
_UNKNOWN = Directions().default
_ARROW = r"[-=]+>|[→⇒]"
# The least ambiguous separator is tried first, so that a term may hold another, as in `a=b => c`.
_SEPARATORS = (rf"(?<!\S)(?:{_ARROW})(?!\S)", r"\t", r"(?<!\S)=(?!\S)", _ARROW, r"=")
_LIST_COMMA = re.compile(r"[,;，、；]$")
_ENTITY = re.compile(r"&#?\w+;$")


def read_typed_glossary(typed: str) -> tuple[Glossary, list[str]]:
    """The terms of a glossary that is being typed, and a note for each line that may just be unfinished."""
    terms: dict[tuple[str, ...], Term] = {}
    notes = []
    for number, line in enumerate(map(str.strip, typed.split("\n")), 1):
        if term := _read_term(line):
            if terms.setdefault(term.words, term) is not term:
                notes.append(f"Line {number} is left out: an earlier line has its term.")
        elif line:
            notes.append(
                f"Line {number} is left out until it has one term and one translation, as in: dog = Hund"
            )
    return Glossary(terms.values()), notes


def _terms_in(sentence: str, glossary: Glossary, direction: Direction) -> list[Term]:
    found = glossary.find(mark(sentence, FOR_ANY_MODEL), direction.source) if glossary else []
    return list(dict.fromkeys(one.term for one in found))


def _places(terms: list[Term], translation: str, language: str | None) -> list[Span]:
    """Find the terms' translations in any form, ignoring case and spaces, and preferring whole words."""
    edges = {edge for span in word_spans(translation) for edge in span}
    spans: list[Span] = []
    for term in terms:
        pattern = r"\s*".join(map(re.escape, "".join(term.target.split())))
        found = [match.span() for match in re.finditer(pattern, translation, re.IGNORECASE)]
        whole = [span for span in found if edges.issuperset(span)] + places_of(term, translation, language)
        spans += whole or found
    return spans


def _read_term(line: str) -> Term | None:
    for separator in _SEPARATORS:
        if re.search(separator, line):
            sides = [" ".join(side.split()) for side in re.split(separator, line) if side.strip()]
            if len(sides) <= 2:
                return _without_list_comma(*sides) if len(sides) == 2 else None
    return None


def _without_list_comma(source: str, target: str) -> Term | None:
    """People end the lines of a list with commas. One belongs to the term only if the source has one too."""
    if not _LIST_COMMA.search(source):
        while _LIST_COMMA.search(target) and not _ENTITY.search(target):
            target = target[:-1].rstrip()
    return Term(source, target) if target else None


@dataclass(frozen=True)
class Settings:
    """The page's controls."""

    languages: LanguageRequest
    beam_size: int | None
    glossary: Glossary
    notes: list[str]  # Why some lines of the typed glossary are left out.


def plan(served: ServedTranslator, text: str, settings: Settings) -> dict[str, Any]:
    """The text's direction and sentences, its unused terms, and the `:predict` call for all of it."""
    directions, glossary = served.engine.directions, settings.glossary
    direction, text = _directed(directions, text, settings.languages)
    memory, sentences = served.wording(direction).memory, []
    for unit in memory_units(text, direction, memory):
        is_approved = memory and memory.exact(unit, direction.languages)
        reserved = 0 if is_approved else MAX_TEXT_BYTES - _SENTENCE_BYTES
        sentences += in_parts(unit, False, direction.source, reserved)
    if len(sentences) > 1 and not served.search.split:
        sentences = in_parts(text, True, direction.source)
    used = {term for sentence in sentences for term in _terms_in(sentence, glossary, direction)}
    tag = directions.tag(direction)
    rows = [tag + part for part in in_parts(text, False, direction.source, len(tag))]
    return {
        "source": direction.source,
        "target": direction.target,
        "sentences": sentences,
        "terms": glossary.terms,
        "notes": settings.notes,
        "edition": served.files.edition,
        "unmatched": [term.source for term in glossary.terms if term not in used],
        "request": {"signature_name": "beam_search", "instances": [_instance(row, settings) for row in rows]},
    }


def translate(served: ServedTranslator, sentences: list[str], settings: Settings) -> list[dict[str, Any]]:
    found = served.translate(
        sentences,
        settings.languages,
        settings.glossary,
        n_best=(beam_size := settings.beam_size or served.search.beam_size),
        beam_size=beam_size,
        align=True,
    )
    direction = served.engine.directions.choose(settings.languages)
    memory, glossary = served.wording(direction)
    described = []
    for sentence, one in zip(sentences, found, strict=True):
        terms = _terms_in(sentence, with_terms(settings.glossary, glossary, sentence), direction)
        match = _match(sentence, one, memory, direction)
        described.append(describe(sentence, one, terms, direction) | {"match": match})
    return described


def _match(
    sentence: str, found: Translation, memory: TranslationMemory | None, direction: Direction
) -> dict[str, Any] | None:
    """How like the sentence its best match is and, unless that is the translation itself, the match."""
    if not (memory and found.match):
        return None
    nearest = memory.examples(sentence, direction.languages)[:1] if found.match < 1 else []
    return {"similarity": found.match, "entries": [[one.source, one.target] for one in nearest]}


def describe(
    sentence: str, found: Translation, terms: list[Term], direction: Direction = _UNKNOWN
) -> dict[str, Any]:
    """One translation, for the page. Words go as strings, since JavaScript counts characters differently."""
    text, words, done = found.text.rstrip(), [], 0
    forced = _places(terms, text, direction.target)
    names = _names(sentence)
    for word, span in _with_spans_whole(sentence, text, found.words):
        written = text[word.start : word.end]
        is_term = any(start < word.end and word.start < end for start, end in forced)
        attended = written if written in names else sentence[word.source_start : word.source_end]
        words.append(
            {
                "before": text[done : word.start],
                "text": written,
                "source": span or attended,
                "probability": word.confidence,
                "term": is_term,
                "copied": bool(span),
                "doubtful": word.confidence < DOUBTFUL and written[:1].isalnum() and not (is_term or span),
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
            {"code": code, "message": _message(code, sentence, found, terms, direction)}
            for code in found.warnings
        ],
    }


def _with_spans_whole(sentence: str, translation: str, words: Sequence[Word]) -> Iterator[tuple[Word, str]]:
    """The words, with those of a copied span joined into one. Each comes with its span, or else with ""."""
    spans = re.findall(f"{OPEN}([^{CLOSE}]+){CLOSE}", mark(sentence, FOR_ANY_MODEL))
    longest_first = "|".join(map(re.escape, sorted(spans, key=len, reverse=True)))
    places = list(re.finditer(longest_first, translation)) if spans else []

    def place_of(word: Word) -> re.Match[str] | None:
        return next((one for one in places if one.start() < word.end and word.start < one.end()), None)

    for place, group in groupby(words, place_of):
        run = list(group)
        if place:
            yield replace(run[0], end=run[-1].end), place[0]
        else:
            yield from ((word, "") for word in run)


def _names(sentence: str) -> set[str]:
    """The words that are their own source if the translation has them too: names, numbers and signs.

    Attention often points beside a copied word. A plain word is left out, since the two languages may spell
    different words alike, as with "die". At the start of a sentence, a capital does not make it a name.
    """
    words = [sentence[start:end] for start, end in word_spans(sentence)]
    return {
        word
        for place, word in enumerate(words)
        if not (word.isascii() and word.isalpha() and (word.islower() or (place == 0 and word.istitle())))
    }


def _message(code: str, sentence: str, found: Translation, terms: list[Term], direction: Direction) -> str:
    message = f"{WARNINGS[code][0].upper()}{WARNINGS[code][1:]}."
    if code != "term":
        return message
    bare = Translation(found.text, found.score, False, ())
    unused = [
        " → ".join(term)
        for term in terms
        if "term"
        in with_warnings(bare, Request(sentence, direction, glossary=Glossary([term])), None).warnings
    ]
    return f"{message} Unused: {'; '.join(unused)}" if unused else message


def _directed(directions: Directions, text: str, menus: LanguageRequest) -> tuple[Direction, str]:
    """The direction, and the text without its tag. The menus count only as far as they fit a typed tag."""
    try:
        return for_text(directions, text, menus if directions.has_choice else LanguageRequest())
    except UserError:
        if not any(split_tag(text)[0]):
            raise
        return for_text(directions, text, LanguageRequest())


def _instance(text: str, settings: Settings) -> dict[str, Any]:
    unset = {**UNSET, "string": ""}
    return {name: unset[INPUT_TYPES[name]] for name in SIGNATURES["beam_search"]} | {
        "text": text,
        "beam_size": settings.beam_size or -1,
        "split": True,
        "glossary": "\n".join(map("\t".join, settings.glossary.terms)),
    }
