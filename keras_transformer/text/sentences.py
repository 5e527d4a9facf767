"""Where words and sentences end: RE2 patterns that both engines share, and their use in Python.

RE2 cannot look ahead or behind. So a first pass puts `SHIELD` after each full stop that ends no sentence, and
a second puts `END` after each sentence. Each rule is a pair: the patterns before and after the new mark.
"""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import re2

from keras_transformer.languages.tags import primary

Span = tuple[int, int]

BREAK = r"\n\r\v\f\x{85}\x{2028}\x{2029}"
BREAK_OR_TAB = rf"\t{BREAK}"  # ends a sentence, and is put back after its translation
SPACE = rf"\s\p{{Z}}{BREAK}"
# Soft hyphens, zero-width spaces and marks of direction, but not joiners, which shape letters.
INVISIBLE = r"\x{AD}\x{200B}\x{200E}\x{200F}\x{202A}-\x{202E}\x{2060}\x{2066}-\x{2069}\x{FEFF}"
# Scripts that are written without spaces between words.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"

# Korean writes particles onto its nouns, so a glossary term may also end after any syllable.
TERM_BOUNDARIES = UNSPACED + r"\p{Hangul}"
OUTER_SPACE = rf"^[{SPACE}\x{{FEFF}}]+|[{SPACE}]+$"
NEEDS_NO_SPACE = r"(?s)|.*[。！？｡，、；][\p{Pe}\p{Pf}]*"  # a translation that the next one follows directly

END, SHIELD = "\x1e", "\x1f"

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
_CLOSE = rf"[\p{{Pe}}\p{{Pf}}\p{{Pi}}\"'{INVISIBLE}]"
_OPEN = rf"(?:[\p{{Ps}}\p{{Pi}}\p{{Pf}}\"'¿¡{INVISIBLE}]|[\p{{Sc}}\p{{Pd}}#•] ?)"
ENDS = (
    (rf"[.!?…؟।۔։።]{_CLOSE}*[{SPACE}]+", rf"{_OPEN}*[\p{{Lu}}\p{{Lt}}\p{{Lo}}\p{{N}}]"),
    (rf"\p{{L}}\p{{Ll}}[.!?][{SPACE}]+", r"\p{Ll}"),  # for those who write without capitals
    (rf"(?:[。！？｡]|[{UNSPACED}][!?])[{SPACE}]*", rf"[^{SPACE}。！？!?｡\p{{Pe}}\p{{Pf}}{END}]"),
    # After a closing quote, but not in 「…。」と言った.
    (rf"[。！？｡][\p{{Pe}}\p{{Pf}}]+[{SPACE}]*", rf"[^{SPACE}とっ、，。\p{{Pe}}\p{{Pf}}{END}]"),
    (rf"[{BREAK_OR_TAB}][{SPACE}]*", rf"[^{SPACE}{END}]"),
)
_ANY_END = "|".join(f"(?:{before})(?:{after})" for before, after in ENDS)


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


def word(single: str = UNSPACED) -> str:
    """The pattern of a word or a sign. In the scripts `single`, each character counts as a word."""
    run = rf"(?:[^\P{{L}}{single}]|[\p{{N}}\p{{M}}])+"
    return rf"{run}(?:[{INVISIBLE}]+{run})*|\.{{3}}|[^{SPACE}\p{{C}}]\p{{M}}*"


def cuts(most_bytes: int) -> list[str]:
    """Patterns for the parts of an over-long sentence, which end at a clause, else at a space, else anywhere.

    A pattern counts characters, which take one to four bytes. The first assumes one, and the second four.
    """
    patterns = []
    for most in (most_bytes, max(most_bytes // 4, 1)):
        at_clause = rf".{{{most // 3},{most}}}[,;:，、；][{SPACE}]*"
        patterns.append(rf"(?s:.{{1,{most}}}$|{at_clause}|.{{1,{most}}}[{SPACE}]+|.{{{most}}})")
    return patterns


@lru_cache(maxsize=256)
def compiled(pattern: str) -> Any:
    return re2.compile(pattern)


def matches(pattern: str, text: str) -> bool:
    return compiled(pattern).fullmatch(text) is not None


def one_line(text: str) -> str:
    """`text` without its outer space, and with a space in place of each run of line breaks."""
    if text.isprintable():  # then its only white space is the plain space
        return text.strip(" ")
    return compiled(OUTER_SPACE).sub("", compiled(f"[{BREAK}]+").sub(" ", text))


def word_spans(text: str, single: str = UNSPACED) -> list[Span]:
    return [word.span() for word in compiled(word(single)).finditer(text)]


def whole_sentences(text: str, language: str | None = None) -> list[str]:
    """The sentences of `text`. They add up to it, each with the space that follows it."""
    if compiled(_ANY_END).search(text):
        for before, after in (*abbreviations(language), *SHIELDED):
            text = _mark(text, before, after, SHIELD)
        for before, after in ENDS:
            text = _mark(text, before, after, END)
    return text.replace(SHIELD, "").split(END)


def split_sentences(
    text: str, too_long: Callable[[str], bool], most_bytes: int, language: str | None = None
) -> list[str]:
    """The sentences of `text`. One that is `too_long` is cut at clauses, or else at `most_bytes` bytes."""
    parts = whole_sentences(text, language)
    if any(len(part.encode()) > most_bytes for part in parts):
        for cut in map(compiled, cuts(most_bytes)):
            parts = [finer for part in parts for finer in (cut.findall(part) if too_long(part) else [part])]
    return parts


def _mark(text: str, before: str, after: str, mark: str) -> str:
    return compiled(f"({before})({after})").sub(lambda found: found[1] + mark + found[2], text)


def gap(sentence: str, translation: str, keep_breaks: bool, last: bool) -> str:
    """What follows a sentence's translation: the sentence's line breaks and tabs, or else a space."""
    if keep_breaks and not sentence.isprintable():
        space = compiled(rf"(?s)^.*[^{SPACE}]").sub("", sentence)
        if compiled(f"[{BREAK_OR_TAB}]").search(space):
            return space
    return "" if last or matches(NEEDS_NO_SPACE, translation) else " "
