"""Which of a catalogue's strings are prose. The others are values that a program reads, and are copied."""

import pickle
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from babel import localedata

from keras_transformer.documents.markup.placeholders import COPIED
from keras_transformer.documents.markup.word_alignment import UNSPACED
from keras_transformer.languages.tags import Languages, primary

_MANY = 8  # sentences and labels, in a file that is evidently one of messages
_MOSTLY = 0.7

# These are values even in a catalogue, where a programmer has marked every string for translation.
_FORMAL = re.compile(
    r"""
      \#[0-9a-fA-F]{3,8} | (?:rgb|hsl)a?\([^()]*\) | [a-z]{2,3}-[A-Z]{2} | ltr | rtl
    | translator[-_]credits                                                            # GNOME hides this one
    | (?:(?:[yY]{2,4}|M{1,4}|[dD]{1,4}|E{3,4}|[Hh]{1,2}|mm|ss|a)(?:[ ,./:-]+|\Z)){2,}    # a date's format
    | (?:[\w '"-]+,\s*)+(?:sans-serif|serif|monospace|cursive|system-ui)               # a list of fonts
    """,
    re.VERBOSE | re.ASCII,
)
# A word is letters, perhaps joined to other words or to a number, with punctuation only around them.
_PART = r"(?:[^\W\d_]|[\u0300-\u036f\u0590-\u0fff\u200c\u200d])++"
_WORD = re.compile(
    rf"[^\w/\\#@$.-]*+(?:\d+-)?{_PART}(?:(?:[-'’/&]|''|\(|\.(?=.\.)){_PART})*+(?:-?\d+)?[^\w/\\=]*+"
)
_UNSPACED_LETTER = re.compile(f"[{UNSPACED}]")
_CAMEL_CASE = re.compile(r"[a-z]+[A-Z]\w*")
_MARKUP = re.compile(rf"{COPIED.pattern}|<[^<>]*>|\]\([^()]*\)|\[/?\w+(?:=[^\[\]]*)?\]|\||§.|\\[nrt]|&#?\w+;")
_ACCESS_KEY = re.compile(r"~(?=\w)|\b_(?=[A-Z][a-z])|(?<=\b[A-Z])_(?=[a-z])")
_KEY_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
# What the last word of a key says about its value.
_TEXTS = {"text", "label", "title", "message", "caption", "description", "hint", "placeholder", "tooltip"}
_TEXTS |= {"button", "heading", "summary", "alt", "zero", "one", "two", "few", "many", "other", "plural"}
_SETTINGS = {
    "align",
    "class",
    "classes",
    "color",
    "icon",
    "id",
    "type",
    "variant",
    "slug",
    "direction",
    "dir",
}
_SETTINGS |= {"font", "family", "style", "key", "path", "url", "href", "src", "route", "command", "locale"}


class Values:
    """Judges the strings of one file, given all its `texts`."""

    def __init__(self, texts: Sequence[str], languages: Languages | None) -> None:
        self._source = primary(languages[0]) if languages else "en"
        names = _own_names(self._source)
        # A menu of languages names each in itself. Only there does "English" stay as it is.
        self._lists_languages = len({names.get(_folded(text)) for text in texts} - {None, self._source}) > 0
        worded = [text for text in texts if any(map(str.isalpha, text))]
        evident = sum(_has_words(text) and not _is_bare(text) for text in worded)
        self._are_messages = evident >= max(_MANY, _MOSTLY * len(worded))

    def is_fixed(self, text: str) -> bool:
        """Whether a string is the same in every language, although it was marked for translation."""
        language = _own_names(self._source).get(_folded(text))
        if language and (language != self._source or self._lists_languages):
            return True
        return len(text) < 200 and bool(_FORMAL.fullmatch(text))

    def is_prose(self, text: str, key: str) -> bool:
        """Whether a string is recognisably for people, where nothing but its `key` says what it is for."""
        if self.is_fixed(text) or not _has_words(text):
            return False
        in_key = [word.lower() for word in _KEY_WORD.findall(key)]
        last = in_key[-2 if in_key[-1:] == ["name"] and len(in_key) > 1 else -1] if in_key else ""
        if last in _SETTINGS and last not in text.lower():
            if text.islower() and not text.endswith((".", "!", "?", ":")) and not _MARKUP.search(text):
                return self._are_messages and " " in text and not re.search(r"\w[-:_]\w", text)
            return self._are_messages or last not in ("font", "family")
        if not _is_bare(text):
            return True
        # One word in small letters may be a label or a keyword, so something else must speak for it.
        if text in ("true", "false", "null"):
            return False
        if last in _TEXTS or not key or _stems(text.split("/")) <= _stems(in_key):
            return True
        return self._are_messages and ("-" not in text or _stems(text.split("-")) <= _stems(in_key))


def _has_words(text: str) -> bool:
    """Whether it has words, and not only names, paths or measures. A command line has few, and no capital."""
    tokens = [
        token for token in _MARKUP.sub(" ", _ACCESS_KEY.sub("", text)).split() if any(map(str.isalpha, token))
    ]
    words = sum(
        bool(_UNSPACED_LETTER.search(token) or (_WORD.fullmatch(token) and not _CAMEL_CASE.fullmatch(token)))
        for token in tokens
    )
    return words > 0 and (2 * words > len(tokens) or not text.islower())


def _is_bare(text: str) -> bool:
    return bool(re.fullmatch(r"[a-z][a-z\d/-]*", text))


def _stems(words: Iterable[str]) -> set[str]:
    return {word.removesuffix("s") for word in words}


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip()).lower()


@cache
def _own_names(source: str) -> dict[str, str]:
    """Each language by its name for itself. A name that the source language uses too counts as its own."""
    own, usual = {}, set()
    for code in localedata.locale_identifiers():
        if len(code) == 2:
            # Babel's loader would keep all these locales, which takes 100 MB.
            data = pickle.loads(Path(localedata.resolve_locale_filename(code)).read_bytes())
            own[_folded(data.get("languages", {}).get(code, ""))] = code
            if code == source:
                usual = {
                    _folded(name) for kind in ("languages", "territories") for name in data[kind].values()
                }
    return {name: source if name in usual else code for name, code in own.items() if name}
