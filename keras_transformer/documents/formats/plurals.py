"""Which plural forms a language has, and from which text and with which number each is translated.

A model writes the form that goes with the number that it reads. Polish has "1 plik", "2 pliki" and
"5 plików", so "%d files" is translated once with 2 and once with 5.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from functools import cache
from typing import NamedTuple

from babel.core import Locale, UnknownLocaleError
from babel.messages.plurals import PLURALS
from babel.plural import PluralRule, to_gettext

from keras_transformer.documents.segments import Sample, Verbatim, is_count
from keras_transformer.languages.tags import Languages, primary

CATEGORIES = ("zero", "one", "two", "few", "many", "other")
EVERYDAY = (*map(str, range(1, 200)), "0")
# Some forms have no everyday number: Polish has one for fractions, and French one for millions.
_RARE = ("1.5", "2.5", "3.5", "1000000", "2000000", "3000000", "1000", "2000")
_MOST_SAMPLES = 4

Numbers = tuple[str, ...]


@cache
def _rule(language: str, ordinal: bool) -> PluralRule | None:
    try:
        locale = Locale.parse(primary(language))
    except (UnknownLocaleError, ValueError):
        return None
    return locale.ordinal_form if ordinal else locale.plural_form


@cache
def _forms(language: str, ordinal: bool) -> dict[str, Numbers]:
    """The language's CLDR categories, each with its numbers. Empty if the language is not known."""
    if (rule := _rule(language, ordinal)) is None:
        return {}
    everyday: dict[str, list[str]] = defaultdict(list)
    rare: dict[str, list[str]] = defaultdict(list)
    for number in (*EVERYDAY, *_RARE):
        (rare if number in _RARE else everyday)[rule(Decimal(number))].append(number)
    found = rare | everyday
    return {category: tuple(found[category]) for category in CATEGORIES if category in found}


def everyday_forms(language: str) -> list[str]:
    """The categories that counts of things fall into."""
    return [category for category, numbers in _forms(language, False).items() if numbers[0] not in _RARE]


def gettext_rule(locale: str) -> str | None:
    """The value of `Plural-Forms`: the one that translators use, or else CLDR's."""
    if usual := PLURALS.get(locale) or PLURALS.get(primary(locale.partition("@")[0])):
        return "nplurals={}; plural={};".format(*usual)
    rule = _rule(locale, False)
    return None if rule is None else to_gettext(rule)


def planned_forms(
    has_count: Mapping[str, bool], languages: Languages, ordinal: bool = False, taken: Collection[str] = ()
) -> dict[str, tuple[str, Numbers]]:
    """For each of the target's categories, the source's category to translate and the numbers to do it with.

    `has_count` says, for each category that the message has, whether its text shows the number. The `taken`
    numbers have texts of their own. The result is empty if the target language is not known.
    """
    rule, own_forms = _rule(languages[0], ordinal), _forms(languages[0], ordinal)
    plan = {}
    for category, numbers in _forms(languages[1], ordinal).items():
        if not (numbers := tuple(number for number in numbers if number not in taken)):
            continue

        def source_of(number: str, category: str = category) -> str:
            if category in has_count and category not in own_forms:
                return category  # The author wrote this form for other languages, or for zero.
            found = rule(Decimal(number)) if rule else category
            return found if found in has_count else "other"

        plan[category] = source_for(numbers, source_of, has_count)
    return plan


def source_for(
    numbers: Numbers, source_of: Callable[[str], str], has_count: Mapping[str, bool]
) -> tuple[str, Numbers]:
    """The source's category for the form that has these `numbers`, and the ones that suit its text."""
    sources = [source_of(number) for number in numbers]
    chosen = sources[0] if sources else "other"
    serves_all = "1" in numbers and "2" in numbers
    # Russian has one form for 1, 21 and 31, so "One file" will not do for it.
    hides_count = has_count["other"] and not has_count[chosen] and not set(numbers) <= {"0", "1"}
    if (serves_all and "other" in sources) or hides_count:
        chosen = "other"
    suited = [number for number, source in zip(numbers, sources, strict=True) if source == chosen]
    return chosen, tuple(suited or numbers)[:_MOST_SAMPLES]


class Placeholder(NamedTuple):
    """A placeholder of a gettext message."""

    spelling: str
    in_content: str | Verbatim
    following: list[str]  # the next two words


def gettext_samples(
    singular: Sequence[Placeholder], plural: Sequence[Placeholder], numbers: Numbers, for_plural: bool
) -> tuple[Sample, ...]:
    """The sample for one of an entry's two texts. gettext does not say which placeholder is the count.

    It is the one that the singular lacks, or else the one before the word that changes.
    """
    in_singular, in_plural = _by_place(singular), _by_place(plural)
    ranks = {}
    for place, own in in_plural.items():
        other = in_singular.get(place)
        changes = (other is None or other.following[:count] != own.following[:count] for count in (1, 2))
        ranks[place] = (other is None, *changes, is_count(own.spelling))
    best = max(ranks, key=ranks.__getitem__, default=None)
    if best is None or not any(ranks[best]) or not numbers:
        return ()
    if (count := (in_plural if for_plural else in_singular).get(best)) is None:
        return ()
    return (Sample(count.in_content, best[1] if isinstance(count.in_content, str) else 0, numbers),)


def _by_place(placeholders: Sequence[Placeholder]) -> dict[tuple[str, int], Placeholder]:
    """Each placeholder by its spelling and its occurrence."""
    seen, found = Counter[str](), {}
    for placeholder in placeholders:
        found[placeholder.spelling, seen[placeholder.spelling]] = placeholder
        seen[placeholder.spelling] += 1
    return found
