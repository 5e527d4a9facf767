"""Language tags in any spelling (en, EN, en_US, eng, English), and the choice of two among a file's.

Runs and exported graphs store what `normal_tag` and `spellings` return, so a result may be added but never
changed. That rules out langcodes, which merges NLLB's prs into fa and gives acm and pbt the Latin script.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache, lru_cache

from babel import localedata
from babel.core import Locale, get_global

from keras_transformer.errors import UserError, argument, listing

Languages = tuple[str, str]  # the source's tag and the target's

_TAG = re.compile(r"([a-z]{2,3})(-[a-z]{4})?(-[a-z]{2}|-\d{3})?")
_NAMED_DIRECTION = re.compile(r"(?:^|[._-])([a-z]{2}(?:[-_][A-Z]{2})?)[-_2]([a-z]{2}(?:[-_][A-Z]{2})?)(?=\.)")
# A language may be named in any of these, so Deutsch and allemand are both de.
_NAMED_IN = ("en", "de", "fr", "es", "it", "pt", "nl", "pl", "ru", "ko", "ja", "zh")
# Codes that mean the same as a more usual tag, although CLDR keeps them apart. Either finds the other in a
# model that has only one. MADLAD-400 has fil, NLLB has fuv, pbt and quy, and OPUS-MT has pob.
_USUAL_TAGS = {"nb": "no", "fil": "tl", "fuv": "ff", "pbt": "ps", "quy": "qu", "pob": "pt-br"}
# The living scripts that run from right to left. Babel gives a direction only for languages with a locale.
_RIGHT_TO_LEFT = (
    "adlm",
    "arab",
    "aran",
    "hebr",
    "mand",
    "mend",
    "nkoo",
    "rohg",
    "samr",
    "syrc",
    "thaa",
    "yezi",
)


@lru_cache(maxsize=1024)
def normal_tag(tag: str) -> str:
    """`tag` in lower case with hyphens, and with the two-letter code if its language has one."""
    language, *rest = tag.strip().lower().replace("_", "-").split("-")
    if len(language) == 3:
        language = _two_letter_codes().get(language, language)
    elif len(language) > 3:
        language = _names().get(language, language)
    return "-".join([language, *rest])


def usual_tag(tag: str) -> str:
    """The normal tag, with one code for a language that has two: fil is tl, and pob is pt-br."""
    code, *rest = normal_tag(tag).split("-")
    return "-".join([_USUAL_TAGS.get(code, code), *rest])


def primary(tag: str) -> str:
    """The language without its script or region."""
    return normal_tag(tag).partition("-")[0]


class ShortTags(tuple):
    """Two tags without their regions. `whole` keeps those, in case another corpus differs only in region."""

    whole: Languages


def short_tags(source: str, target: str) -> tuple[str, str]:
    """The two tags without their regions, unless only those tell them apart."""
    whole = normal_tag(source), normal_tag(target)
    short = ShortTags(whole if primary(source) == primary(target) else map(primary, whole))
    short.whole = whole
    return short


def whole_tags(languages: Languages) -> Languages:
    """The normal tags, with any regions that `short_tags` left out."""
    return getattr(languages, "whole", None) or (normal_tag(languages[0]), normal_tag(languages[1]))


def reversed_tags(languages: Languages) -> Languages:
    return short_tags(*languages.whole[::-1]) if isinstance(languages, ShortTags) else languages[::-1]


def distinct_tags(directions: Sequence[Languages]) -> dict[str, str]:
    """A model's name for each normal tag. A name keeps its region only to tell pt-br from pt-pt, say."""
    targets = {target for _, target in directions}
    rivals = [*directions, *((one, other) for one in targets for other in targets)]
    told_apart = {
        primary(one)
        for one, other in rivals
        if primary(one) == primary(other) and one != other
        if (one, other) in directions or not compatible(one, other)
    }
    tags = (tag for direction in directions for tag in direction)
    return {tag: tag if primary(tag) in told_apart else primary(tag) for tag in tags}


@lru_cache(maxsize=1024)
def compatible(first: str, second: str) -> bool:
    """True for en and en-US, and for fil and tl; false for zh-CN and zh-TW."""
    (one, *ones), (other, *others) = usual_tag(first).split("-"), usual_tag(second).split("-")
    return one == other and (set(ones) <= set(others) or set(others) <= set(ones))


@lru_cache(maxsize=16)
def spellings(languages: tuple[str, ...]) -> dict[str, str]:
    """The ways to write each of `languages`, in lower case with hyphens. `de-*` stands for any region.

    A graph cannot run `normal_tag`, so it looks these up. A spelling that two languages share is left out.
    """
    synonyms = [(other, language) for language in languages for other in _synonyms(language)]
    own_names = {language.lower().replace("_", "-"): language for language in languages}
    return _spellings(synonyms) | _spellings([(normal_tag(one), one) for one in languages]) | own_names


def _synonyms(language: str) -> list[str]:
    """The other normal tags that mean the same as this one."""
    own, usual = normal_tag(language), usual_tag(language)
    others = [
        code + usual.removeprefix(tag)
        for code, tag in _USUAL_TAGS.items()
        if f"{usual}-".startswith(f"{tag}-")
    ]
    return [tag for tag in (usual, *others) if tag != own]


def _spellings(tagged: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The spellings of each normal tag, mapped to the language that comes with it."""
    # A spelling goes to the language that it names exactly, or else by its usual script, or else loosely.
    exact, usual, loose = ranks = [defaultdict[str, set[str]](set) for _ in range(3)]
    for tag, language in tagged:
        code, *rest = tag.split("-")
        script = next((part for part in rest if len(part) == 4), None)
        scripts = _likely_scripts().get(code, {})
        if not rest:
            loose.update({name: {language} for name, named in _names().items() if named == code})
        for name in (code, *_other_names().get(code, ())):
            exact["-".join([name, *rest])].add(language)
            loose[name].add(language)
            if rest in ([], [script]):
                own = script or scripts.get("")
                usual[f"{name}-{own}"].add(language)
                usual[f"{name}-{own}-*"].add(language)
                for region in (one for one, likely in scripts.items() if script and likely == script):
                    usual[f"{name}-{region}".rstrip("-")].add(language)  # zh-TW is written in zh-Hant
                if not script or len(set(scripts.values())) == 1:
                    usual[f"{name}-*"].add(language)
    found = {name: own for rank in reversed(ranks) for name, own in rank.items()}
    return {name: min(own) for name, own in found.items() if len(own) == 1}


def usual_script(tag: str) -> str | None:
    """The script in which that language is usually written, in lower case."""
    return _likely_scripts().get(primary(tag), {}).get("")


def is_right_to_left(tag: str) -> bool:
    """Whether the tag's script runs from right to left. With none, its region or its language implies one."""
    code, *rest = re.split("[-@]", usual_tag(tag))
    scripts = _likely_scripts()
    # CLDR lists some languages, such as NLLB's acm and prs, only under the language that they are a form of.
    alias = get_global("language_aliases").get(code, code).partition("_")[0]
    likely = scripts.get(code) or scripts.get(alias, {})
    named = [part[:4] for part in rest if part.isalpha() and len(part) >= 4]  # gettext has sr@latin
    regional = [likely[part] for part in rest if part in likely]
    return [*named, *regional, likely.get("")][0] in _RIGHT_TO_LEFT


def in_another_script(tag: str, language: str) -> bool:
    """Whether the region of `tag` uses another script than `language` usually does, as zh-TW and zh do."""
    scripts, region = _likely_scripts().get(language, {}), normal_tag(tag).rpartition("-")[2]
    return scripts.get(region, scripts.get("")) != scripts.get("")


def known_tag(text: str) -> str | None:
    """The normal tag if `text` is the code of a language that has a two-letter code."""
    match = _TAG.fullmatch(text.strip().lower().replace("_", "-"))
    return normal_tag(text) if match and primary(match[1]) in _codes() else None


def named_language(text: str) -> str | None:
    """The code of the language that `text` names, as in English, Deutsch or 한국어."""
    return _names().get(text.strip().lower())


def english_name(tag: str) -> str:
    """A name such as German, or Portuguese (BR). A language with no name keeps its code."""
    code, *rest = normal_tag(tag).split("-")
    name = Locale("en").languages.get(code, code)
    return f"{name} ({' '.join(rest).upper()})" if rest else name


def named_direction(file_name: str) -> Languages | None:
    """The two languages in a name such as en-de.tsv, news.en_fr.csv.gz or en-pt_BR.tsv."""
    for source, target in _NAMED_DIRECTION.findall(file_name):
        if known_tag(source) and known_tag(target) and source != target:
            return short_tags(source, target)
    return None


def ending_language(name: str) -> str | None:
    """The language that a name ends with, as `de`, `app_de` and `messages.pt-BR` do."""
    match = re.search(r"(?:\A|[._-])(([a-z]{2})(?:[_-](?:[A-Z]{2}|[A-Z][a-z]{3}))?)\Z", name)
    return match[1] if match and localedata.exists(match[2]) else None


def only_languages(name: object, units: Sequence[Collection[str]], source: str | None = None) -> Languages:
    """The two languages among the tags of a file's `units`. A declared `source` comes first."""
    # The order of the tags can set the direction, so take it from a unit that has them all.
    fullest_first = sorted(units, key=len, reverse=True)
    tags = list(dict.fromkeys(normal_tag(tag) for unit in fullest_first for tag in unit))
    # en-US here and en-GB there are one language. zh-CN beside zh-TW in one unit are two.
    side_by_side = any(len(set(map(primary, unit))) < len(set(map(normal_tag, unit))) for unit in units)
    found = tags if side_by_side else list(dict.fromkeys(map(primary, tags)))
    if len(found) < 2:
        raise UserError(f"{name} has no translations: its languages are {listing(found) or 'not marked'}.")
    if len(found) > 2:
        raise SeveralLanguages(name, found, fullest_first, source)
    if source and matching(found, source) == [1]:
        found.reverse()
    variants = ([tag for tag in tags if primary(tag) == one] for one in found)
    return short_tags(*(own[0] if len(own) == 1 else one for one, own in zip(found, variants, strict=True)))


class SeveralLanguages(UserError):
    """A file has more than two languages, and none were chosen."""

    def __init__(
        self, name: object, found: list[str], units: Sequence[Collection[str]], source: str | None
    ) -> None:
        super().__init__(
            f"{name} has {len(found)} languages: {listing(found)}. "
            f"Choose two, such as {argument('languages', *found[:2])}."
        )
        self._units, self._source = [list(map(normal_tag, unit)) for unit in units], source
        self.tags = list(dict.fromkeys(tag for unit in self._units for tag in unit))

    def __reduce__(self) -> tuple[type, tuple]:
        return UserError, self.args

    def has(self, language: str) -> bool:
        return bool(matching(self.tags, language))

    def directions(self, source: str | None = None) -> list[Languages]:
        """The directions from `source` to each other language. The default is the declared or first one."""
        places = matching(self.tags, source or self._source or "") or [0]
        first = self.tags[places[0]]
        # Other regions of the source language are not targets, unless a unit has two of them side by side.
        beside = {tag for unit in self._units if first in unit for tag in unit}
        others = [tag for tag in self.tags if primary(tag) != primary(first) or tag in beside]
        names = distinct_tags([(first, tag) for tag in others if tag != first])
        return list(dict.fromkeys((names[first], names[tag]) for tag in others if tag != first))


def matching(tags: Sequence[str | None], wanted: str, other: str | None = None) -> list[int]:
    """The indices of the tags that equal `wanted`, or else of the compatible ones, except for `other`."""
    exact = [index for index, tag in enumerate(tags) if tag and normal_tag(tag) == normal_tag(wanted)]
    return exact or [
        index
        for index, tag in enumerate(tags)
        if tag and compatible(tag, wanted) and not (other and normal_tag(tag) == normal_tag(other))
    ]


def missing_languages(name: object, wanted: Languages, found: Iterable[str]) -> UserError:
    return UserError(
        f"{name} has no pairs from {wanted[0]} to {wanted[1]}. Its languages are {listing(found)}: "
        f"choose two with {argument('languages', 'SRC', 'TGT')}."
    )


def describe_direction(languages: Languages | None) -> str:
    """The end of a message, such as `, en to de`. Empty if the languages are not known."""
    return f", {languages[0]} to {languages[1]}" if languages else ""


@cache
def _codes() -> frozenset[str]:
    return frozenset(code for code in map(str, Locale("en").languages) if len(code) == 2)


@cache
def _two_letter_codes() -> dict[str, str]:
    aliases = {old: new for old, new in get_global("language_aliases").items() if len(new) == 2}
    del aliases["tw"]
    return aliases | {"tgl": "tl", "twi": "tw"}  # CLDR maps these to Filipino and Akan


@cache
def _other_names() -> dict[str, list[str]]:
    """For each two-letter code, its longer codes and its English name."""
    names = defaultdict(list)
    english = ((name.lower(), code) for code, name in Locale("en").languages.items() if len(code) == 2)
    for name, code in (*_two_letter_codes().items(), *english):
        if name.isascii() and name.isalpha():
            names[code].append(name)
    return dict(names)


@cache
def _likely_scripts() -> dict[str, dict[str, str]]:
    """For each language, its usual script under "", and under any region where that may differ."""
    scripts: dict[str, dict[str, str]] = defaultdict(dict)
    for tag, likely in get_global("likely_subtags").items():
        (code, _, region), (_, script, usual_region) = tag.lower().partition("_"), likely.lower().split("_")
        if len(region) < 4:
            scripts[code] |= {region: script, usual_region: script}
    scripts["ko"] = dict.fromkeys(scripts["ko"], "hang")  # as models write it; CLDR has Kore
    return dict(scripts)


@cache
def _names() -> dict[str, str]:
    return {
        name.lower(): code
        for locale in reversed(_NAMED_IN)
        for code, name in Locale(locale).languages.items()
        if len(code) == 2
    }
