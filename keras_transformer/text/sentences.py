"""Where sentences and clauses end: RE2 patterns that both engines share, and their use in Python.

A first pass puts `SHIELD` after each full stop that ends no sentence, and at the start of each line that
continues one. A second puts `END` after each sentence. A rule is the patterns before and after the new mark.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import regex

from keras_transformer.languages.tags import primary
from keras_transformer.text.patterns import (
    BREAK,
    BULLET,
    CLOSING,
    END,
    MARGIN,
    OPENING,
    SHIELD,
    SPACE,
    UNSPACED,
    compiled,
    matches,
)
from keras_transformer.text.wrapping import continued

BREAK_OR_TAB = rf"\t{BREAK}"  # These end a sentence, and are put back after its translation.
NEEDS_NO_SPACE = r"(?s)|.*[。！？｡，、；][\p{Pe}\p{Pf}]*"  # The next translation follows such a one directly.

# These apply to any model. `abbreviations` adds the published list for a model's source language.
_TITLES = (
    "Mr|Mrs|Ms|Messrs|Dr|Prof|St|Sr|Sra|Jr|Mt|Ft|Gen|Gov|Sen|Rep|Rev|Hon|Pres|Col|Capt|Lt|Sgt|Cpl|Maj|Adm|"
    "Hr|Fr|Dipl|Ing|Mme|Mlle|Dra|Sig|Dott|vs|cf|viz|bzw|ca|vgl|ggf|evtl|inkl|sog|geb|Mio|Mrd|Abs|Str|ул|проф|"
    "MR|MRS|DR|PROF"
)
# These may end a sentence, so they are shielded only before a number or a small letter.
_SHORTENED = (
    "No|Nos|Nr|Fig|Figs|Eq|Vol|Art|Ch|Sec|Tel|Inc|Ltd|Corp|Co|Bros|Dept|Univ|Ave|Blvd|Rd|Jan|Feb|Mar|Apr|Jun|"
    "Jul|Aug|Sep|Sept|Oct|Okt|Nov|Dec|Dez|Mon|Tue|Wed|Thu|Fri|Calif|Mass|Fla|no|fig|vol|pp|al|etc|approx|est|"
    "incl|dept|misc|min|max|sec|hrs|lbs|oz|ft|usw|env|ex|para|paras|Para|pg|pgs|ch|chap|eq|ref|ed|eds"
)
_MONTHS = "Januar|Februar|März|April|Mai|Juni|Juli|August|September|Oktober|November|Dezember|Jahrhundert"
_EDGE = r"(?:^|[^\p{L}\p{N}'’])"
_GOES_ON = rf"[{SPACE}]+(?:\(?\p{{N}}|\p{{Ll}})"
SHIELDED = (
    (rf"{_EDGE}(?:{_TITLES})\.", ""),
    (rf"{_EDGE}(?:{_SHORTENED})\.", _GOES_ON),
    (r"(?:^|[^\p{L}\p{N}'’°-])[\p{Lu}\p{Ll}]\.", ""),  # an initial, or a letter of U.S. or z. B.
    (r"(?m:^)[ \t]*\d{1,3}\.", ""),  # a list item
    (r"(?i:\b(?:am|im|de[rmns]|die|das|zu[mr]|vom|beim)) \d{1,3}\.", ""),  # German ordinals
    (r"\b\d{1,2}\.", rf" (?:{_MONTHS})"),
    # An initial's pattern takes up the character before it, which in U.S. is the last one's full stop.
    (rf"{SHIELD}[\p{{Lu}}\p{{Ll}}]\.", ""),
)
ENDS = (
    (rf"[.!?…؟।۔։።]{CLOSING}*[{SPACE}]+", rf"{OPENING}*[\p{{Lu}}\p{{Lt}}\p{{Lo}}\p{{N}}]"),
    (rf"\p{{L}}\p{{Ll}}[.!?][{SPACE}]+", r"\p{Ll}"),  # for those who write without capitals
    (rf"(?:[。！？｡]|[{UNSPACED}][!?])[{SPACE}]*", rf"[^{SPACE}。！？!?｡\p{{Pe}}\p{{Pf}}{END}]"),
    # After a closing quote, but not in 「…。」と言った.
    (rf"[。！？｡][\p{{Pe}}\p{{Pf}}]+[{SPACE}]*", rf"[^{SPACE}とっ、，。\p{{Pe}}\p{{Pf}}{END}]"),
    (rf"[{BREAK_OR_TAB}][{SPACE}]*", rf"[^{SPACE}{END}{SHIELD}]"),
)
_ANY_END = "|".join(f"(?:{before})(?:{after})" for before, after in ENDS)

# A line's margin, a list's bullets and a text's indentation are parts of their own, which are copied.
LEADS = (
    (rf"(?:^|\n[ \t]*{END})(?: *{MARGIN})+", rf"[^{SPACE}>]"),
    (rf"(?:^|{END}) *{BULLET} +|^ +", rf"[^{SPACE}]"),
)
LEAD = rf"[{SPACE}]*(?:(?:{MARGIN})+|{BULLET} +)?"


class Cut(NamedTuple):
    """A place where a sentence may be cut in two."""

    before: str
    after: str
    penalty: int  # This is added to its distance from the middle, which is 100 at the sentence's ends.


_JOINING = (
    "(?:and|but|or|so|which|who|whereas|while|because|although|unless|provided|including|if|when|where|"
    "und|aber|oder|dass|weil|wenn|et|mais|ou|qui|dont|y|pero|que) "
)
_OPENERS = "(?:The|A|An|This|That|There|It|He|She|We|They|I|You|But|And|In|If|Do|Please) "
_TEXT = rf"[^{SPACE}]"
DOUBTFUL_ENDS = (
    Cut(r"\p{Ll}\p{Ll}[.!?]", r"\p{Lu}[\p{Ll} ]", 0),  # The writer left the space out.
    Cut(rf"(?:\.\p{{Ll}}|\p{{Ll}} \p{{Lu}})\.[{SPACE}]+", r"\p{Lu}", 60),  # As in "at 6 a.m. Be there."
    Cut(rf"\.\p{{Lu}}\.[{SPACE}]+", _OPENERS, 60),  # As in "the U.S. It is", but not in "the U.S. Senate".
)
CLAUSES = (
    *DOUBTFUL_ENDS,
    Cut(rf"[;:][{SPACE}]+|[；：]", _TEXT, 10),
    Cut(rf",[{SPACE}]+", _JOINING, 25),
    Cut(rf"(?:,| [-–—])[{SPACE}]+|[，、]", _TEXT, 45),
)
CUTS = (
    *CLAUSES,
    Cut(rf"[{SPACE}]", _JOINING, 90),
    Cut(rf"[{SPACE}]", _TEXT, 125),
)

# The translation takes over these signs from a sentence that has them, since models write them in one way.
SIGNS = (
    (r"(?s)[^.]*(?:\.\.?[^.]+)*….*", r"\.\.\.", "…"),
    (r"(?s)[^…]*\.\.\.[^…]*", "…", "..."),
    *((rf"(?s).*{sign}[{SPACE}]*", r"(\pL{4})\.$", rf"\1{sign}") for sign in ",;:"),
)


@cache
def abbreviations(language: str | None) -> tuple[tuple[str, str], ...]:
    """Rules to apply before `SHIELDED`, made from Moses's abbreviations for `language`, if it has any."""
    if not language:
        return ()
    from sacremoses.corpus import NonbreakingPrefixes  # slow to import; a lone sentence never needs it

    lists, code = NonbreakingPrefixes(), primary(language)
    titles: list[str] = []
    shortened: list[str] = []
    for entry in lists.words(code) if code in lists.available_langs else ():
        name, *numeric_only = entry.split()
        if len(name) > 1 and not name.isdecimal() and name not in _SHORTENED.split("|"):
            # Moses never splits after any of these, but "art." or "XIV." may well end a sentence.
            is_title = not numeric_only and not name.islower() and not name.isupper()
            (titles if is_title else shortened).append(re.escape(name))
    published = (titles, ""), (shortened, _GOES_ON)
    return tuple((rf"{_EDGE}(?:{'|'.join(names)})\.", after) for names, after in published if names)


def whole_sentences(text: str, language: str | None = None) -> list[str]:
    """The sentences of `text`. They add up to it, each with the space that follows it."""
    return _with_ends(text, language).split(END)


def split_sentences(text: str, too_long: Callable[[str], bool], language: str | None = None) -> list[str]:
    """The leads and sentences of `text`. One that is `too_long` is halved until its parts are not."""

    def short(part: str) -> list[str]:
        if len(part) > 1 and too_long(part):
            return [finer for half in halves(part) for finer in short(half)]
        return [part]

    parts = _mark(_with_ends(text, language), LEADS, END).split(END)
    return [finer for part in parts for finer in short(part)]


def continued_lines(lines: list[str], language: str | None) -> list[bool]:
    """For each line, whether its sentence goes on in the next."""
    return continued(_with_shields("\n".join(lines), language).split("\n")) if len(lines) > 1 else [False]


def _with_shields(text: str, language: str | None) -> str:
    return _mark(text, (*abbreviations(language), *SHIELDED), SHIELD)


def _with_ends(text: str, language: str | None) -> str:
    if not compiled(_ANY_END).search(text):
        return text.replace(SHIELD, "")
    lines = _with_shields(text, language).split("\n")
    for index, goes_on in enumerate(continued(lines) if len(lines) > 1 else (), 1):
        if goes_on:
            lines[index] = compiled(f"^[{SPACE}]*").sub(lambda space: space[0] + SHIELD, lines[index], 1)
    return _mark("\n".join(lines), ENDS, END).replace(SHIELD, "")


def clauses(sentence: str) -> list[str]:
    """The sentence in parts that end wherever a clause may."""
    return _mark(sentence, [cut[:2] for cut in CLAUSES], END).split(END)


def halves(sentence: str, cuts: Sequence[Cut] = CUTS) -> list[str]:
    """The sentence in two, at the best of `cuts` near its middle, or at the very middle if there is none."""
    size, costs = len(sentence), []
    for before, after, penalty in cuts:
        places = accumulate(map(len, _mark(sentence, [(before, after)], END).split(END)[:-1]))
        costs += [(100 * abs(2 * place - size) + penalty * size, place) for place in places]
    _, place = min(costs, default=(0, size // 2))
    return [sentence[:place], sentence[place:]]


def _mark(text: str, rules: Sequence[tuple[str, str]], mark: str) -> str:
    for before, after in rules:
        text = compiled(f"({before})({after})").sub(lambda found: found[1] + mark + found[2], text)
    return text


def with_signs(sentence: str, translation: str) -> str:
    if "…" in sentence or "..." in sentence or sentence.rstrip().endswith((",", ";", ":")):
        for has_sign, pattern, replacement in SIGNS:
            if matches(has_sign, sentence):
                # RE2's Python module would garble a replacement that is not ASCII.
                translation = regex.sub(pattern, replacement, translation)
    return translation


def gap(sentence: str, translation: str, keep_breaks: bool, last: bool) -> str:
    """What follows a sentence's translation: the sentence's line breaks and tabs, or else a space."""
    if keep_breaks and not sentence.isprintable():
        space = compiled(rf"(?s)^.*[^{SPACE}]").sub("", sentence)
        if compiled(f"[{BREAK_OR_TAB}]").search(space):
            return space
    return "" if last or matches(NEEDS_NO_SPACE, translation) else " "
