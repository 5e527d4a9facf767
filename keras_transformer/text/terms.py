"""Making a glossary's term the translation of its own word, with as little force as it takes.

A sentence is first translated as it is. A term is *used* if the translation has it in some form, and that
word is aligned to the term's source. For each term that is not, the sentence is translated again:

1. `SHOWN`: the source has the term in its word's place. A model copies it, and fits it into the sentence.
2. `FORCED`: the search must place the term's subwords too.
3. `COPIED`: the term gets a stand-in, and so comes out exactly as it is given.

If the source word is inflected, those attempts take the form of the term that the model finds the likeliest
translation of that word: "Einträge" for "items".

engines/tensorflow/terms.py does the same inside a graph.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import regex

from keras_transformer.text import inflection
from keras_transformer.text.glossary import Glossary, Term
from keras_transformer.text.patterns import Span, matches, word_spans
from keras_transformer.text.protection import OPEN

PLAIN, SHOWN, FORCED, COPIED = range(4)
MOST_TRIED = 16  # A sentence's further terms are copied at once.

# A word comes from a term if that gets this share of the attention that any other source word gets.
OWN_SHARE = 0.5
# A longer word that holds the term is a compound if another source word gets this share of the term's
# attention. "Handelsabkommen" uses "Handel" for "trade agreement", but "Benutzer" is not "Nutzer".
OTHER_SHARE, LEAST_OTHER_PART = 0.25, 3  # The second is in characters.
IN_COMPOUND = r"(...)en?$", r"\1"  # "Schule" is in "Schulbus".

NO_WORDS = rf"[^\pL\pN{OPEN}]*"
STARTS_BIG, STARTS_SMALL = r"(?s)\p{Lu}.*", r"(?s)\p{Ll}[^\p{Lu} ]*(?: .*)?"  # "iPhone" does neither.
HAS_SMALL_LETTER = r"(?s).*\p{Ll}.*"


class Attempt(NamedTuple):
    """How a term is tried."""

    force: int = PLAIN
    form: str = ""  # If it is not empty, the inflected translation.


Attempts = Mapping[int, Attempt]  # By a term's number.


class Wanted(NamedTuple):
    """A term that the model is to write."""

    number: int  # It counts the sentence's terms, with those that are copied.
    attempt: Attempt
    span: Span  # Where its source is in the sentence that has stand-ins.
    term: Term
    is_inflected: bool
    written: str  # Its translation, in the case that suits its place.


def in_its_case(term: Term, source: str, is_first: bool, in_capitals: bool) -> str:
    """The term's translation, for where the text spells it as `source`."""
    if in_capitals and matches(HAS_SMALL_LETTER, term.source):
        return term.target.upper()
    if is_first and matches(STARTS_BIG, source) and matches(STARTS_SMALL, term.target):
        return term.target[0].upper() + term.target[1:]
    return term.target


def with_terms_shown(text: str, terms: Sequence[Wanted]) -> str:
    for one in reversed(terms):
        if one.attempt.force > PLAIN:
            text = text[: one.span[0]] + one.written + text[one.span[1] :]
    return text


def places_of(term: Term, translation: str, language: str | None) -> list[Span]:
    """Where the term's translation stands as whole words, in any of its forms."""
    spellings = [term.target]
    if inflection.is_german(language) and matches(inflection.HAS_LONE_PARTICLE, translation):
        spellings.append(regex.sub(*inflection.PARTICLE, term.target))
    backwards = Glossary((spelling, term.source) for spelling in spellings)
    return [(one.start, one.end) for one in backwards.find(translation, language)]


def compounds_with(target: str, words: Sequence[str], language: str | None) -> list[bool]:
    """Whether each word holds `target` and more. Where no endings are known, the rest may be one."""
    part = regex.sub(*IN_COMPOUND, target).lower()
    least = len(target) + (LEAST_OTHER_PART if inflection.endings(language) else 1)
    return [len(word) >= least and part in word.lower() for word in words]


def unused(
    terms: Sequence[Wanted], source: str, translation: str, language: str | None, links: np.ndarray
) -> list[Wanted]:
    """The terms that the translation lacks. `links` is `[its words, the source's words]`."""
    sources, spans = word_spans(source), word_spans(translation)
    words = [translation[start:end] for start, end in spans]
    needed, missing = Counter(one.term.target for one in terms), []
    for one in terms:
        is_inside, places = _overlaps(sources, [one.span]), places_of(one.term, translation, language)
        own, other = links @ is_inside, (links * ~is_inside).max(axis=1, initial=0)
        is_whole = _overlaps(spans, places)
        is_compound = ~is_whole & np.array(compounds_with(one.term.target, words, language), bool)
        is_compound &= one.attempt.force != FORCED  # The model would only be making up the rest.
        count = len(places) + is_compound.sum()
        if inflection.endings(language):
            is_compound &= other >= OTHER_SHARE * own
        # A term that is shown has left the model no other word to translate in its place.
        is_own = (own >= OWN_SHARE * other) | (one.attempt.force > PLAIN)
        if count < needed[one.term.target] or not np.any((is_whole | is_compound) & is_own):
            missing.append(one)
    return missing


def _overlaps(spans: list[Span], others: list[Span]) -> np.ndarray:
    return np.array(
        [any(start < last and first < end for first, last in others) for start, end in spans], bool
    )
