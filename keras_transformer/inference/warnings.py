"""Comparing a translation with its source, for what is lost or doubtful.

The signatures can gain no output, so this needs only the two texts, and works on any server's answer too.
"""

import re
import unicodedata
from collections import Counter
from dataclasses import replace

import regex
from rapidfuzz.distance import Levenshtein

from keras_transformer.inference.options import MAX_TEXT_BYTES
from keras_transformer.inference.requests import Request
from keras_transformer.inference.results import WARNINGS, Translation
from keras_transformer.languages.tags import Languages, primary
from keras_transformer.text.copying import is_copy
from keras_transformer.text.glossary import MAX_TERM_WORDS, Glossary, Term
from keras_transformer.text.negation import LANGUAGES, negations
from keras_transformer.text.protection import CLOSE, FOR_ANY_MODEL, OPEN, Rules
from keras_transformer.text.sentences import whole_sentences
from keras_transformer.text.stand_ins import clean, is_plain, mark
from keras_transformer.text.terms import IN_COMPOUND, places_of
from keras_transformer.text.units import with_kept_units

_CLOSE_MATCH = 0.6  # An example with this share of a text's words may have been copied whole.
_SPAN = re.compile(f"{OPEN}([^{CLOSE}]*){CLOSE}")
_DIGITS = re.compile(r"\d+")
_NUMBER = re.compile(r"\d+(?:[.,:'’]\d+|\s\d{3}\b)*")
_TIME = re.compile(r"(?i)(?:(?<=\d)| )[ap]\.?m\b")
_CLOCK = re.compile(r"\d\d?:\d\d")
_WORD = re.compile(r"[^\W\d_]+")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_HYPHENED_NAME = re.compile(r"[a-z\d]+(?:-[a-z\d]+)+")  # oh-my-zsh
_NAME = regex.compile(
    r"\p{Lu}[\w.'’-]*(?: (?:\p{Ll}{2,3} ){0,2}\p{Lu}[\w'’-]{2,}){1,3}"
)  # Ursula von der Leyen


def with_warnings(found: Translation, request: Request, rules: Rules | None) -> Translation:
    """`found`, which answers `request`, with its warnings. `rules` are the model's, if known."""
    text, glossary, direction = request.text[:MAX_TEXT_BYTES], request.glossary, request.direction
    patterns = rules or FOR_ANY_MODEL
    marked, output = text, found.text
    if not is_plain(text, patterns):
        # Capitals that the model cannot read are no loss in text that is translated in small letters.
        marked, output = mark(text, patterns, in_capitals=True), clean(output, patterns)
    terms, marked = _take_terms(marked, glossary, direction.source)
    unused = any(_uses(term, output, direction.target) < count for term, count in terms.items())
    found_wrong = {
        "cut": found.truncated,
        "characters": any(span not in output for span in _SPAN.findall(marked))
        or (rules is None and _lacks_letters(marked, output)),
        "term": unused or _has_overlong_term(text, glossary),
        "number": _lacks_a_number(_SPAN.sub(" ", marked), output)
        or with_kept_units(text, output, direction.source, direction.target) != text,
        "match": _follows_a_different_text(text, found.text, request),
        "untranslated": _is_unchanged(text, found.text, direction.languages),
    }
    codes = tuple(code for code in WARNINGS if found_wrong.get(code))
    return replace(found, warnings=codes) if codes else found


def _take_terms(marked: str, glossary: Glossary, language: str | None) -> tuple[Counter[Term], str]:
    """The terms that the glossary calls for, and the text without their sources."""
    terms: Counter[Term] = Counter()
    rest, done = [], 0
    for start, end, term, _ in glossary.find(marked, language):
        terms[term] += 1
        rest.append(marked[done:start])
        done = end
    return terms, " ".join([*rest, marked[done:]])


def _uses(term: Term, output: str, language: str | None) -> int:
    """How often the output has the term's translation: in any form and case, or inside a compound."""
    part, small = _squeezed(regex.sub(*IN_COMPOUND, term.target)), output.lower()
    places = places_of(term._replace(target=term.target.lower()), small, language)
    return _squeezed(output).count(part) + sum(part not in _squeezed(small[slice(*span)]) for span in places)


def _has_overlong_term(text: str, glossary: Glossary) -> bool:
    """Whether the text holds a source term that has too many words ever to match."""
    sources = ("".join(term.words) for term in glossary.terms if len(term.words) > MAX_TERM_WORDS)
    return any(_squeezed(source) in _squeezed(text) for source in sources)


def _squeezed(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _follows_a_different_text(text: str, output: str, request: Request) -> bool:
    """Whether the output has a close example's words, negations or names, though the text differs."""
    if not request.examples:
        return False
    words, written = _WORD.findall(text), _WORD.findall(output)
    similarity, source, target = max(
        (Levenshtein.normalized_similarity(words, _WORD.findall(pair[0])), *pair) for pair in request.examples
    )
    if similarity < _CLOSE_MATCH:
        return False
    if written == _WORD.findall(target) and _has_another_word(words, _WORD.findall(source)):
        return True
    knows_negations = primary(request.direction.target or "") in LANGUAGES
    is_alike = negations(output) == negations(target) if knows_negations else written == _WORD.findall(target)
    if is_alike and negations(text) != negations(source):
        return True
    others = _WORD.findall(source)
    has_stale = any(
        one[0].isupper() and one not in words and one in target and one in written for one in others
    )
    return has_stale and any(
        one[0].isupper() and one not in others and one not in output for one in words[1:]
    )


def _has_another_word(words: list[str], others: list[str]) -> bool:
    """Whether a word stands in place of another. A plural, a short word or a new spelling does not count."""
    own, theirs = (
        {word.lower().removesuffix("s") for word in side if len(word) > 3} for side in (words, others)
    )
    new, gone = own - theirs, theirs - own
    return bool(gone) and any(all(Levenshtein.distance(word, old) > 1 for old in gone) for word in new)


def _lacks_letters(text: str, output: str) -> bool:
    """Whether a word came back without its letters from beyond ASCII, as Dvořák does as Dvoák."""
    if text.isascii():
        return False
    written = set(_WORD.findall(output))
    outlines = {_NOT_ASCII.sub("", word): word for word in written - set(_WORD.findall(text))}
    for word in set(_WORD.findall(text)) - written:
        if len(outline := _NOT_ASCII.sub("", word)) > 2 and len(outlines.get(outline, word)) < len(word):
            return True
    return False


def _lacks_a_number(text: str, output: str) -> bool:
    """Languages group digits in different ways: 1,000.50 is there if its digits are, together or in parts."""
    written = {_digits(number) for pattern in (_NUMBER, _DIGITS) for number in pattern.findall(output)}
    # An hour may have gained or lost 12.
    hours = {
        str(int(number) + shift) for number in written if len(number) <= 2 for shift in (-12, 12) if number
    }
    in_a_time = written | hours | {""}  # Its minutes may be left out if they are 00.
    for number in _NUMBER.finditer(text):
        is_time = _TIME.match(text, number.end()) or _CLOCK.fullmatch(number[0]) or _TIME.search(output)
        known = in_a_time if is_time else written
        if _digits(number[0]) not in known and not all(
            _digits(part) in known for part in _DIGITS.findall(number[0])
        ):
            return True
    return False


def _digits(number: str) -> str:
    return "".join(str(int(one)) for one in number if one.isdecimal()).lstrip("0")


def _is_unchanged(text: str, output: str, languages: Languages | None) -> bool:
    """Whether a sentence is in the output as it was. A word or a name may well be its own translation."""
    text, output = (unicodedata.normalize("NFKC", one) for one in (text, output))
    unspaced = "".join(output.split())
    for sentence in map(str.strip, whole_sentences(text)):
        if is_copy(sentence, output, languages):
            return True
        if sentence and "".join(sentence.split()) in unspaced:
            words = _WORD.findall(_SPAN.sub(" ", mark(sentence, FOR_ANY_MODEL)))
            is_name = _NAME.fullmatch(sentence) or _HYPHENED_NAME.fullmatch(sentence)
            if len(words) > 1 and not is_name:
                return True
            if any(len(word) > 5 and word.lower() == word.upper() for word in words):
                return True  # A script without case or spaces writes several words as one.
    return False
