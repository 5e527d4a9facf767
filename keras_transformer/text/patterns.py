"""Classes of characters and the pattern of a word, in RE2's syntax, which both engines share."""

from functools import lru_cache
from typing import Any

import re2

Span = tuple[int, int]

BREAK = r"\n\r\v\f\x{85}\x{2028}\x{2029}"
SPACE = rf"\s\p{{Z}}{BREAK}"
# Soft hyphens, zero-width spaces and marks of direction, but not joiners, which shape letters.
INVISIBLE = r"\x{AD}\x{200B}\x{200E}\x{200F}\x{202A}-\x{202E}\x{2060}\x{2066}-\x{2069}\x{FEFF}"
# Scripts that are written without spaces between words.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# Korean writes particles onto its nouns, so a glossary term may also end after any syllable.
TERM_BOUNDARIES = UNSPACED + r"\p{Hangul}"

OUTER_SPACE = rf"^[{SPACE}\x{{FEFF}}]+|[{SPACE}]+$"
BULLET = "[-*+•‣◦]"
MARGIN = r"(?:>+|#+|//+)[ \t]+"  # This begins each line of a quotation in a mail, or of a comment.
# What may stand after a sentence's last sign, and before its first letter.
CLOSING = rf"[\p{{Pe}}\p{{Pf}}\p{{Pi}}\"'{INVISIBLE}]"
OPENING = rf"(?:[\p{{Ps}}\p{{Pi}}\p{{Pf}}\"'¿¡{INVISIBLE}]|[\p{{Sc}}\p{{Pd}}#•] ?)"

# RE2 cannot look ahead or behind, so rules leave these marks in a text for later rules to see.
END, SHIELD = "\x1e", "\x1f"


@lru_cache(maxsize=256)
def compiled(pattern: str) -> Any:
    return re2.compile(pattern)


def matches(pattern: str, text: str) -> bool:
    return compiled(pattern).fullmatch(text) is not None


def one_line(text: str) -> str:
    """`text` without its outer space, and with a space in place of each run of line breaks."""
    if text.isprintable():  # Then its only white space is the plain space.
        return text.strip(" ")
    return compiled(OUTER_SPACE).sub("", compiled(f"[{BREAK}]+").sub(" ", text))


def word(single: str = UNSPACED) -> str:
    """The pattern of a word or a sign. In the scripts `single`, each character counts as a word."""
    run = rf"(?:[^\P{{L}}{single}]|[\p{{N}}\p{{M}}])+"
    return rf"{run}(?:[{INVISIBLE}]+{run})*|\.{{3}}|[^{SPACE}\p{{C}}]\p{{M}}*"


def word_spans(text: str, single: str = UNSPACED) -> list[Span]:
    return [word.span() for word in compiled(word(single)).finditer(text)]
