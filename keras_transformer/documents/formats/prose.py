"""What counts as prose in a page's text. Whatever these rules do not recognise is copied."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Literal

from babel.core import Locale, UnknownLocaleError

# A start and an end. A barrier opens or closes something, as a lone brace does, so no word may cross it.
Piece = tuple[int, int, Literal["verbatim", "barrier"]]

# Syntax is written in ASCII, so a token ends at a space, a typographic sign, or a letter of another script.
_PIECE = re.compile(
    r"""
      (?P<whole> `[^`]+` | \{(?:[^{}]|\{[^{}]*\})*+\} | !?\[[^\[\]]*\]\([^()]*\)
        | \[%[^\[\]]*%\] | \[\[[^\[\]]*\]\] | <[?%][^<>]*> )
    | (?P<edge> [{}] | (?<!\S)(?:==|\^\^)(?=[^\s=^]) | (?<=[^\s=^])(?:==|\^\^)(?=[.,;:!?)]*(?:\s|\Z)) )
    | (?:(?!(?<=[^\s=^])(?:==|\^\^)[.,;:!?)]*(?:\s|\Z))[!-z|~À-ÖØ-öø-ɏ])+
    """,
    re.VERBOSE,
)
_PLAIN_TEXT = re.compile(
    r"(?:[A-Z]*+[a-z\d]*+[.,:;!?]?(?:\s+|\Z))*+"
)  # most text, which needs no closer look
_OPENING, _CLOSING = "([\"'*", ".,;:!?)]\"'*"
_WORDS = re.compile(r"""(?:[^\W_]|[-'/&,;!?"()%+#$.:*]|\[\d+\]?)+""")
# `#12` and `!12` are no numbers, but links to an issue and a merge request.
_NUMBER = re.compile(r"(?![#!])[~<>=]{0,2}[^A-Za-z^_\\|]*")
# These have only the signs of words, but are names.
_NAME = re.compile(
    r"""(?<!\.\.)\.[A-Za-z]{2} | :[A-Za-z:/] | \w\#\d      # example.org, std::sort, tools#4
    | \A(?:\.*/|--|[\#$]|\+\+)[A-Za-z] | \w/\Z            # /usr, --all, #id, ++esc++, docs/
    | \w\((?:\)|\w{4}) | \A[a-z]+[A-Z]                   # run(), water(tree), onClick
    """,
    re.VERBOSE,
)
_CODE_LINE = re.compile(
    r"[;{}]\s*\Z|\s[:+]?=>?\s|\A[\s-]*[a-z_][\w.-]*:(?:\s|\Z)|\w\([^s]|\s--?[a-z]|\A\s*\$ "
)
_LANGUAGE_CODE = re.compile(r"(?<![A-Za-z])[a-z]{2}(?![A-Za-z])")


def not_prose(text: str) -> list[Piece]:
    """The pieces of `text` that are no word, number or punctuation. Neighbours make one piece."""
    pieces: list[Piece] = []
    for start, end, kind in () if _PLAIN_TEXT.fullmatch(text) else _pieces(text):
        if pieces and pieces[-1][2] == kind == "verbatim" and text[pieces[-1][1] : start] == " ":
            start = pieces.pop()[0]
        pieces.append((start, end, kind))
    return pieces


def _pieces(text: str) -> Iterator[Piece]:
    for match in _PIECE.finditer(text):
        if match.lastgroup:
            yield match.start(), match.end(), "verbatim" if match["whole"] else "barrier"
        elif not match[0].isalpha() or _NAME.search(match[0]):
            start, end = _without_punctuation(match[0])
            if not _is_prose(match[0][start:end]):
                yield match.start() + start, match.start() + end, "verbatim"


def _without_punctuation(token: str) -> tuple[int, int]:
    """The start and end of a token without the sentence's punctuation. Brackets that it opens are its own."""
    start = len(token) - len(token.lstrip(_OPENING))
    end = max(start, len(token.rstrip(_CLOSING).removesuffix("'s")))
    core = token[start:end]
    owed = {")": core.count("(") - core.count(")"), "]": core.count("[") - core.count("]")}
    owed |= {'"': core.count('"') % 2, ":": core.startswith(":")}
    while owed.get(token[end : end + 1], 0) > 0:
        owed[token[end]] -= 1
        end += 1
    if token[end : end + 2] == "()":
        end += 2
    elif start and token[start - 1] == "[" and (core[:1] == "^" or core.count("]") > core.count("[")):
        start, end = start - 1, end + (token[end : end + 1] == "]")
    return start, end


def _is_prose(token: str) -> bool:
    if not any(map(str.isalpha, token)):
        has_digits = any(map(str.isdigit, token))
        return len(token) < 2 or bool((_NUMBER if has_digits else _WORDS).fullmatch(token))
    return bool(_WORDS.fullmatch(token)) and not _NAME.search(token)


def looks_like_code(text: str) -> bool:
    """Whether some lines of unknown meaning, such as a shortcode's content, are a program or its settings."""
    lines = [line for line in text.splitlines() if line.strip()]
    if 2 * sum(bool(_CODE_LINE.search(line)) for line in lines) >= max(len(lines), 1):
        return True
    # A command, such as `npm install`, has neither a capital nor a full stop.
    return "\n" in text and all(line.lstrip()[0].islower() and not line.endswith(".") for line in lines)


def names_its_language(label: str, markup: str) -> bool:
    """Whether `label` is a language's name for itself, and `markup` has its code, as in `hreflang="fr"`."""
    label = label.partition("(")[0].strip().casefold()
    codes: Iterable[str] = _LANGUAGE_CODE.findall(markup) if 1 < len(label) < 25 else ()
    # A word before the name is allowed where it names a script or a region, as in 简体中文.
    return any(
        label in (code, name) or (label.endswith(name) and not name.isascii() and " " not in label)
        for code in codes
        if (name := _own_name(code))
    )


@lru_cache(maxsize=1024)
def _own_name(code: str) -> str:
    try:
        return str(Locale(code).languages.get(code, "")).casefold()
    except UnknownLocaleError:
        return ""
