"""The two things that the page asks of a model: a text's sentences, then their translations, a few at a time.

The rules for sentences, terms and warnings are the library's, so the page has no copy of them.
"""

from dataclasses import dataclass
from typing import Any

from keras_transformer.inference.base import BaseTranslator, directions_of
from keras_transformer.inference.long_texts import in_parts
from keras_transformer.inference.options import INPUT_TYPES, MAX_BEAM_SIZE, MAX_TEXT_BYTES, SIGNATURES, UNSET
from keras_transformer.inference.results import WARNINGS, Translation
from keras_transformer.inference.rows import Prose
from keras_transformer.inference.warnings import review
from keras_transformer.languages.directions import Direction, Directions, LanguageRequest, split_tag
from keras_transformer.server.playground.terms import Term, TypedGlossary, places
from keras_transformer.text.splitting import gap, whole_sentences

# A word's probability is the product of its subwords', and synonyms share it, so most right words are far
# from certain: nine lines in ten have a word under 0.5.
DOUBTFUL = 0.02
_SENTENCE_BYTES = 1000  # text without full stops must also come in short requests


@dataclass(frozen=True)
class Settings:
    """The page's controls."""

    languages: LanguageRequest
    glossary: TypedGlossary
    beam_size: int | None


def plan(translator: BaseTranslator, text: str, settings: Settings) -> dict[str, Any]:
    """The text's direction and sentences, its unused terms, and the `:predict` call for all of it."""
    directions, glossary = directions_of(translator), settings.glossary
    direction, text = _directed(directions, text, settings.languages)
    sentences = [
        part
        for sentence in whole_sentences(text, direction.source)
        for part in in_parts(sentence, False, direction.source, reserved=MAX_TEXT_BYTES - _SENTENCE_BYTES)
    ]
    if len(sentences) > 1 and not _splits(translator, direction):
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


def translate(translator: BaseTranslator, sentences: list[str], settings: Settings) -> list[dict[str, Any]]:
    found = translator.search(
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
    """Words come as strings, since JavaScript counts characters differently. `terms` are the sentence's."""
    text, words, done = found.text.rstrip(), [], 0
    forced = places(terms, text)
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
    """A typed tag comes before the menus, and one of T5's own prefixes before both."""
    if not directions.groups:
        return directions.default, text
    tagged, text = split_tag(text)
    if any(tagged):  # what it leaves out is the menus', if the model has that direction
        chosen = tagged.over(chosen) if directions.find(tagged.over(chosen)) else tagged
    direction = directions.choose(chosen)
    prefixed, rest = directions.read(directions.tag(direction) + text)
    return (prefixed, rest) if prefixed else (direction, text)


def _splits(translator: BaseTranslator, direction: Direction) -> bool:
    """Whether the model translates sentence by sentence. No signature tells, but only then are lines kept."""
    [found] = translator.search(
        ["1\n2"],
        beam_size=1,
        max_length=1,
        source_language=direction.source,
        target_language=direction.target,
    )
    return "\n" in found.text


def _instance(text: str, settings: Settings) -> dict[str, Any]:
    unset = {**UNSET, "string": ""}
    return {name: unset[INPUT_TYPES[name]] for name in SIGNATURES["beam_search"]} | {
        "text": text,
        "beam_size": settings.beam_size or -1,
        "split": True,
        "glossary": "\n".join(term.line for term in settings.glossary.terms),
    }
