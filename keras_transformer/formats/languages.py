"""Language tags and names, however they are spelled: en, EN, en-US, en_US, eng, English."""

import re
from functools import cache, lru_cache

_TAG = re.compile(r"([a-z]{2,3})(-[a-z]{4})?(-[a-z]{2}|-\d{3})?")
_NAMED_IN = ("en", "de", "fr", "es", "it", "pt", "nl", "pl", "ru", "ko", "ja", "zh")


@lru_cache(maxsize=1024)
def normal_tag(tag: str) -> str:
    """`tag` in lower case with hyphens, and with the two-letter code if its language has one."""
    language, *rest = tag.strip().lower().replace("_", "-").split("-")
    if len(language) == 3:
        language = _two_letter_codes().get(language, language)
    elif len(language) > 3:
        language = _names().get(language, language)
    return "-".join([language, *rest])


def primary(tag: str) -> str:
    return normal_tag(tag).partition("-")[0]


def short_tags(source: str, target: str) -> tuple[str, str]:
    """The two tags without their regions, unless only those tell them apart."""
    if primary(source) == primary(target):
        return normal_tag(source), normal_tag(target)
    return primary(source), primary(target)


@lru_cache(maxsize=1024)
def compatible(first: str, second: str) -> bool:
    """True for en and en-US; false for zh-CN and zh-TW."""
    (one, *ones), (other, *others) = normal_tag(first).split("-"), normal_tag(second).split("-")
    return one == other and (set(ones) <= set(others) or set(others) <= set(ones))


def known_tag(text: str) -> str | None:
    """The normal tag if `text` is the code of a language that has a two-letter code."""
    match = _TAG.fullmatch(text.strip().lower().replace("_", "-"))
    return normal_tag(text) if match and primary(match[1]) in _codes() else None


def named_language(text: str) -> str | None:
    """The code of the language that `text` names, as in English, Deutsch or 한국어."""
    return _names().get(text.strip().lower())


@cache
def _codes() -> frozenset[str]:
    from babel import Locale

    return frozenset(code for code in map(str, Locale("en").languages) if len(code) == 2)


@cache
def _two_letter_codes() -> dict[str, str]:
    from babel.core import get_global

    return {old: new for old, new in get_global("language_aliases").items() if len(new) == 2}


@cache
def _names() -> dict[str, str]:
    from babel import Locale

    return {
        name.lower(): code
        for locale in reversed(_NAMED_IN)
        for code, name in Locale(locale).languages.items()
        if len(code) == 2
    }
