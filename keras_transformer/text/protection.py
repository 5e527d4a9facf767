"""What must be copied into a translation unchanged, such as URLs and placeholders, as RE2 patterns.

An engine takes these steps for each sentence. stand_ins.py has them in Python, and the graph as ops.

1. Clean it, and put `OPEN` and `CLOSE` around each span that is to be copied.
2. Give the model a stand-in for each span: "Mr. X1 flew to X2."
3. Search as usual. If the result lacks a stand-in, search again with the stand-ins as required terms.
4. Put the spans back in place of their stand-ins.
"""

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby

import numpy as np
import regex

from keras_transformer.languages.tags import primary
from keras_transformer.text.patterns import INVISIBLE, SHIELD, SPACE, TERM_BOUNDARIES
from keras_transformer.text.tokenizer import LANGUAGE_TOKEN, Tokenizer

OPEN, CLOSE = "\x02", "\x03"

# A letter and a digit is what models copy most reliably. No stand-in is a prefix of another.
STAND_INS = tuple(f"{letter}{digit}" for letter in "XYZ" for digit in range(1, 10))
STAND_IN = r"\b[XYZ][1-9]\b"
LIKE_A_STAND_IN = r"\b[XYZ]\d{1,3}\b"  # copied too, so that a source's own "X1" is not mistaken for one

_FORMAT = r"%(?:\(\w+\)|\d+\$)?[-+#0']*(?:\d+|\*)?(?:\.(?:\d+|\*))?"
_CONVERSION = r"(?:hh|ll|[hlLqjzt])?[a-zA-Z]"
# A placeholder marks where a program will put a value.
PLACEHOLDER = "|".join(
    [
        r"%%",
        r"%[A-Z][A-Z\d_]+%|\B%[A-Z][A-Z\d_]{2,}\b",  # a variable, as Windows and LibreOffice write it
        rf"%<\w+>[-+#0]*\d*(?:\.\d+)?[a-zA-Z]\b|{_FORMAT}(?:<PRI\w+>|@|{_CONVERSION}\b)",
        rf"\B{_FORMAT}{_CONVERSION}",  # as in "%dpx", but not in "50%off"
        r"%L?\d+\b",  # Qt
        r"\{\{[^{}]*\}\}",
        r"[$%]?\{[\w.\[\]]*(?:![rsa])?(?:[:,][^{}]*)?\}",
        r"\$[A-Za-z_]\w*",
    ]
)

_NAME = r"\w\x{C0}-\x{D6}\x{D8}-\x{F6}\x{F8}-\x{24F}\x{370}-\x{52F}"  # far smaller than \p{L}, so faster
# An address runs up to a space, a quote, a bracket that it did not open, or text in a script without spaces.
_IN_ADDRESS = rf"(?:[{_NAME}!#$%&'*+,./:;=?@\\^{{|}}~-]|\([{_NAME}.,-]*\)|\[\w*\]|[/=\\][{TERM_BOUNDARIES}]+)"
_REST = rf"{_IN_ADDRESS}*(?:[{_NAME}#%&*+/=\\}}~-]|\([{_NAME}.,-]*\)|[/=\\][{TERM_BOUNDARIES}]+)"
_SUFFIXES = (
    "com|org|net|edu|gov|info|io|eu|de|fr|uk|ch|pdf|txt|csv|tsv|json|xml|html?|ya?ml|toml|ini|cfg|conf|log|md|"
    "docx?|xlsx?|pptx?|png|jpe?g|gif|svg|mp[34]|zip|tar|gz|exe|dll|py|js|css|sh"
)
_REST_OF_WORD = rf"[{_NAME}]*"  # A span that stopped inside a word would leave the model a fragment.
_FIELD = r"\[[A-Za-z_]\w*\]"
_LITERAL = "|".join(
    [
        rf"\b(?i:[a-z][a-z\d+]*://|www\.|mailto:){_REST}",
        rf"[{_NAME}][{_NAME}.%+-]*@[{_NAME}-]+(?:\.[{_NAME}-]+)+",
        rf"(?:\b[A-Za-z]:|[{_NAME}%.~-]*)\\{_REST}",  # a Windows path
        rf"[{_NAME}][{_NAME}./-]*\.(?:{_SUFFIXES})\b(?:[/?]{_REST})?",  # a site or a file
        rf"\b(?:src|lib|bin|docs|tests|dist)/[{_NAME}.-]*/{_REST}",  # a relative path, unlike "he/she/they"
        r"`[^`]+`|\b[A-Za-z_][\w.]*\(\)",  # code
        r"<<\w+(?: \w+){0,2}>>",  # a field of a mail merge
        r"</?[A-Za-z][\w:-]*(?: [^<>]*=[^<>]*)? ?/?>|&(?:[a-z]\w{1,30}|#\d+|#x[\da-fA-F]+);",
        rf"[{_NAME}.-]+/[{_NAME}.-]+#\d+",  # an issue of a repository
        rf"(?:{PLACEHOLDER}){_REST_OF_WORD}",
        rf"\B{_FIELD}",
        rf"[{_NAME}]*[^\W_]_[{_NAME}]+",  # an identifier
        LIKE_A_STAND_IN,
    ]
)
# These count only at the start of a word: a Unix path, a command's option, a handle or a hashtag.
_OPENING = rf"(?:(?:~|\.\.?)?/[{_NAME}.]|~[A-Za-z_]){_REST}|--[a-z][\w-]*"
_OPENING += rf"|[@#][A-Za-z_][{_NAME}]+(?:[-./@][{_NAME}]+)*"
MARKED = rf"\1{OPEN}\2\3{CLOSE}"  # what a match of `Rules.copied` becomes
# A word in brackets that is no part of a sentence, as "[laughs]" in subtitles, is text after all.
ASIDE = rf"^(\PL*){OPEN}({_FIELD}){CLOSE}(\PL*$| +\p{{Lu}})", r"\1\2\3"

_SPAN = rf"{OPEN}[^{CLOSE}]*{CLOSE}"
# The next patterns apply to a sentence whose spans are between OPEN and CLOSE.
WORDLESS = rf"(?s)(?:[^\p{{L}}{OPEN}]|{_SPAN})*"
_NOT_SMALL = rf"(?:[^\p{{Ll}}\p{{Lo}}{OPEN}]|ß|{_SPAN})*"
# A sentence in capitals. A lone word of up to three capitals is left out, as it is probably an acronym.
CAPITALS = (
    rf"{_NOT_SMALL}\p{{Lu}}(?:\p{{Lu}}{{3}}|\p{{Lu}}?,?[ '’]\p{{Lu}}{{2}}|\p{{Lu}} \p{{Lu}}){_NOT_SMALL}"
)
ENGLISH_I = r"( )i([ ',!?]|\.?$)"
SETTING_APART = (  # A stand-in must be a word of its own.
    (rf"([\p{{L}}\p{{N}}\p{{M}}_{SHIELD}{CLOSE}]){OPEN}", rf"\1 {OPEN}"),
    (rf"{CLOSE}([\p{{L}}\p{{N}}_{SHIELD}])", rf"{CLOSE} \1"),
)
TIDYING = ((rf"{CLOSE}([ /·.:-]?){OPEN}", r"\1"), *SETTING_APART)  # Neighbours share a stand-in.
PLACE_MARKS = tuple(chr(0xFDD0 + number) for number in range(len(STAND_INS)))  # No text has these characters.
CLOSING_UP = rf"({STAND_IN}) ([.,](?: |$))", r"\1\2"  # web text teaches a space after an address
# "X1-Seite" is good German for a name, but would change an address.
ADDRESS = r"(?s).*(?:[/@\\]|\w\.[A-Za-z]).*"

# How an engine spells the unknown piece. Before a letter, at the start of a word or among capitals, it may be
# a capital that the vocabulary lacks.
UNKNOWN = "\ue003"
_ALPHABETS = {"de": "äöü", "fr": "àâçèéêîôœ", "ro": "ăâîșț"}  # T5's languages; fewer letters are fewer to try
_MOST_LETTERS = 40  # each costs a pass of the model; a vocabulary that lacks more lacks only rare capitals
# These match a translation with an unknown piece, and one where that piece cannot be a capital letter.
HAS_UNKNOWN = rf"(?s).*{UNKNOWN}.*"
HAS_UNKNOWN_SIGN = rf"(?s).*(?:\p{{Ll}}{UNKNOWN}.*|{UNKNOWN}(?:\P{{L}}.*)?)"

# For word alignment, this character replaces each word of a span after the first.
FILLER = "\ufffc"

# Typography that a model has hardly seen is made plain. Each entry has usual characters, rare ones, and their
# plain form. If a usual character must change, the whole group does, so that quotes still pair.
_PLAINER = (
    ("’", "‘‚‛ʼ", "'"),
    ("“”", "„‟", '"'),
    ("«»", "", '"'),
    ("", "‐‑‒–—―", "-"),
    ("", "…", "..."),
    *(("", ligature, unicodedata.normalize("NFKC", ligature)) for ligature in "ﬀﬁﬂﬃﬄ"),
)
_EMOJI = r"\x{2600}-\x{27BF}\x{2B00}-\x{2BFF}\x{1F000}-\x{1FAFF}"
_IN_UNITS = "µ°²³‰"  # a measurement is copied whole: 5 µg/m³
_LARGE_SCRIPTS = ("Han", "Hangul")
_CHANGES_MEANING = ("<super>", "<sub>", "<fraction>", "<circle>", "<square>", "<font>")


@dataclass(frozen=True)
class Rules:
    """The patterns that depend on a model."""

    cleaning: tuple[tuple[str, str], ...]  # patterns and their replacements
    copied: str  # see `MARKED`
    copied_in_capitals: str  # like `copied`, but a capital is readable if its small letter is
    writable: str = "(?s).*"  # a glossary term that the model can spell
    lead: str = ""  # a language token, which stays at the start of the sentence as it is

    @cached_property
    def anything(self) -> str:
        """A sentence with no match of this, and with a small letter, needs no protection."""
        return "|".join([self.copied, *(pattern for pattern, _ in self.cleaning)])


_CLEANING = ((rf"[{INVISIBLE}]", ""), (rf"[\x{{A0}}\x{{2007}}\x{{202F}}{OPEN}{CLOSE}]", " "))


def _copied(unreadable: str) -> str:
    return rf"(^|[{SPACE}(\[\"'“„])({_OPENING})|({_LITERAL}|{unreadable})"


FOR_ANY_MODEL = Rules(_CLEANING, copied=_copied(f"[{_EMOJI}]"), copied_in_capitals=_copied(f"[{_EMOJI}]"))


@lru_cache(maxsize=8)
def rules_for(source: Tokenizer, target: Tokenizer) -> Rules:
    """The rules for a model with these tokenizers. They also copy whatever its vocabulary cannot read."""

    characters = _readable(source)
    capitals = {one.upper() for one in characters if len(one.upper()) == 1}
    return Rules(
        cleaning=(*_CLEANING, *_plainer(source, characters)),
        copied=_copied(_unreadable(characters, source.spells_in_bytes)),
        copied_in_capitals=_copied(_unreadable(characters | capitals, source.spells_in_bytes)),
        writable=r"\P{Cc}*" if target.spells_in_bytes else f"[ {_as_class(target.characters)}]*",
        lead=LANGUAGE_TOKEN if getattr(source, "language_tokens", None) else "",
    )


def is_english(language: str | None) -> bool:
    """English needs a rule of its own when a sentence is put in lower case: "I" keeps its capital."""
    return primary(language or "") == "en"


def small_letters(target: Tokenizer, language: str | None) -> str:
    """The small letters whose capitals the model can write only as its unknown piece."""
    return _without_capitals(target, _ALPHABETS.get(primary(language or "")))


@lru_cache(maxsize=32)
def _without_capitals(target: Tokenizer, alphabet: str | None) -> str:
    letters = "" if target.spells_in_bytes else alphabet or target.characters
    small = (one for one in letters if one in target.characters and len(one.upper()) == 1)
    found = "".join(sorted(one for one in small if one.upper() not in target.characters))
    return found if len(found) <= _MOST_LETTERS else ""


def _plainer(tokenizer: Tokenizer, characters: set[str]) -> Iterator[tuple[str, str]]:
    for usual, rare, plain in _PLAINER:
        strange = {one for one in usual + rare if one not in characters or tokenizer.is_rarer(one, plain[0])}
        changed = {*usual, *rare} if strange & set(usual) else strange
        if changed and set(plain) <= characters:
            yield f"[{_as_class(changed)}]", plain


def _unreadable(characters: set[str], spells_in_bytes: bool) -> str:
    """A pattern for what is not in `characters`, together with its word, number or measurement."""
    readable = _as_class(characters)
    if spells_in_bytes:  # a large script never fits in a vocabulary, so the model has learnt its bytes
        scripts = (rf"\p{{{name}}}" for name in _LARGE_SCRIPTS)
        readable += "".join(one for one in scripts if len(regex.findall(one, "".join(characters))) >= 20)
    # Scripts without spaces have no words to go by, so their letters count as signs.
    in_word = rf"(?:[^\P{{L}}{TERM_BOUNDARIES}]|[\p{{N}}\p{{M}}\x{{200C}}\x{{200D}}])"
    letter = rf"[^\P{{L}}{TERM_BOUNDARIES}{readable}]|[^\P{{N}}{readable}]|[^\P{{M}}{readable}]"
    sign = rf"(?:[^{SPACE}{readable}]|[{_EMOJI}])[\x{{200D}}\x{{FE0F}}]*"
    number = r"\d+(?:[.,]\d+)*"
    patterns = [
        rf"(?:[^\P{{Sm}}{readable}]|[^\P{{Sc}}{readable}]) ?{number}\b",
        rf"{in_word}*(?:{letter}){in_word}*",
        rf"(?:\b{number})?{sign}(?:{number}\b)?",
    ]
    if in_units := _as_class(set(_IN_UNITS) - characters):
        patterns.insert(0, rf"(?:\b{number} ?)?(?:\b[A-Za-z/]{{1,4}})?[{in_units}][A-Za-z/{_IN_UNITS}]*")
    return "|".join(patterns)


def stand_in_ids(tokenizer: Tokenizer) -> list[list[int]]:
    """The pieces of each stand-in, or none if the model cannot write it."""
    return [[] if tokenizer.unknown_id in ids else ids for ids in tokenizer.encode_words(STAND_INS)]


def suffix_ids(tokenizer: Tokenizer) -> np.ndarray:
    """The pieces that would make a longer word of a stand-in before them."""
    return np.flatnonzero([piece[:1].isalnum() or piece[:1] in (b"-", b"_") for piece in tokenizer.pieces])


def _readable(tokenizer: Tokenizer) -> set[str]:
    """The vocabulary's characters, and those that its normaliser turns into them with the same meaning."""
    known = set(tokenizer.characters)
    if tokenizer.spells_in_bytes:
        known |= set(".,;:!?'\"()-")  # a sentence reads better with these unknown than with stand-ins
    for one in map(chr, [*range(0xA0, 0x3400), *range(0xF900, 0xFFF0)]):
        kind = unicodedata.decomposition(one)
        if one in "\u200c\u200d" or (kind.startswith("<") and not kind.startswith(_CHANGES_MEANING)):
            known |= {one} if set(tokenizer.normalize(one)) <= known | {" "} else set()
    return known


def _as_class(characters: Iterable[str]) -> str:
    """The inside of a character class, as ranges."""
    codes = sorted(map(ord, characters))
    runs = ([code for _, code in run] for _, run in groupby(enumerate(codes), lambda pair: pair[1] - pair[0]))
    return "".join(rf"\x{{{run[0]:X}}}-\x{{{run[-1]:X}}}" for run in runs)
