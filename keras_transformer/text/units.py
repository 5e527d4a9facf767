"""Keeping a measurement's unit. Human translators convert 40 feet, so models learn to write 40 metres.

A translation has *swapped* a unit if it lacks one of its source's, and has another of the same quantity that
the source lacks. The sentence is then translated again, with the target language's name for the unit already
in it, which a model copies. The names are CLDR's. engines/tensorflow/units.py does the same inside a graph.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from babel import Locale, UnknownLocaleError
from babel.units import format_unit

from keras_transformer.languages.tags import primary
from keras_transformer.text.patterns import compiled

UNITS = tuple(
    f"{quantity}-{unit}"
    for quantity, units in {
        "length": "inch foot yard mile millimeter centimeter meter kilometer",
        "area": "square-foot acre square-mile square-meter hectare square-kilometer",
        "mass": "ounce pound gram kilogram",
        "volume": "pint gallon milliliter liter",
        "temperature": "fahrenheit celsius",
    }.items()
    for unit in units.split()
)
QUANTITIES = tuple(unit.partition("-")[0] for unit in UNITS)

# Only a sentence with a number is looked at, so that others never wait for the names to load.
NUMBER = (
    r"\d|\b(?i:one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]+teen|"
    r"(?:twen|thir|for|fif|six|seven|eigh|nine)ty|dozens?|hundreds?|thousands?|millions?)\b"
)
LETTERS = r"[\pL\pM]+"
_AMBIGUOUS = {"in", "ac", "pt", "ha", "mi", "grad", "pied"}  # These are also ordinary words.


class Name(NamedTuple):
    """What a word or two stand for."""

    unit: int  # Its index in `UNITS`.
    plural: bool


@cache
def written_names(language: str | None) -> dict[Name, str]:
    """How to write each unit. It is empty for a language that CLDR lacks."""
    names = [Name(unit, plural) for unit in range(len(UNITS)) for plural in (False, True)]
    found = {name: _name(name.unit, 100 if name.plural else 1, "long", language) for name in names}
    return {name: text for name, text in found.items() if text}


@cache
def known_names(language: str | None) -> dict[str, Name]:
    """What each name, in small letters, stands for."""
    known: dict[str, Name] = {}
    for unit in range(len(UNITS)):
        for count, length in (100, "long"), (2, "long"), (1, "long"), (100, "short"):
            name = _name(unit, count, length, language).lower()
            # CLDR has neither cases, as in "Metern", nor all spellings, as in "metres".
            forms = [name, name + "n", re.sub(r"ter(s?)$", r"tre\1", name)] if length == "long" else [name]
            for form in forms:
                if len(name) > 1 and form not in _AMBIGUOUS and re.fullmatch(r"[^\W\d]+(?: \w+)?", form):
                    known.setdefault(form, Name(unit, count > 1))
    return known


@cache
def _first_words(language: str | None) -> set[str]:
    return {word for name in known_names(language) for word in re.findall(r"[^\W\d_]+", name)[:1]}


def _name(unit: int, count: int, length: str, language: str | None) -> str:
    try:
        locale = Locale.parse(primary(language or ""))
    except (ValueError, UnknownLocaleError):
        return ""
    text = format_unit(count, UNITS[unit], length, locale=locale)  # type: ignore[arg-type]
    return "" if UNITS[unit] in text else " ".join(text.replace(str(count), "").split())


def _found(text: str, language: str | None) -> Iterator[tuple[int, int, Name]]:
    """Each name's start and end. One of two words, such as "square miles", comes before either word's own."""
    known, spans, done = known_names(language), [one.span() for one in compiled(LETTERS).finditer(text)], 0
    for index, (start, _) in enumerate(spans):
        for _, end in reversed(spans[index : index + 2]):
            if start >= done and (name := known.get(text[start:end].lower())):
                yield start, (done := end), name


def with_kept_units(sentence: str, translation: str, source: str | None, target: str | None) -> str:
    """The sentence with the target language's name for each unit that the translation has swapped."""
    # Python's own matcher starts far faster than RE2, and most sentences have no unit's word.
    if _first_words(source).isdisjoint(re.findall(r"[^\W\d_]+", sentence.lower())):
        return sentence
    if not compiled(NUMBER).search(sentence) or not (found := list(_found(sentence, source))):
        return sentence
    ours, theirs = ({name.unit for *_, name in each} for each in (found, _found(translation, target)))
    new = {QUANTITIES[unit] for unit in theirs - ours}
    for start, end, name in reversed(found):
        if name.unit not in theirs and QUANTITIES[name.unit] in new and name in written_names(target):
            sentence = sentence[:start] + written_names(target)[name] + sentence[end:]
    return sentence
