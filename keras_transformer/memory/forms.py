"""A text as a memory compares it: its wording, apart from its tags, values and access key.

A value is a number, or a slot: a placeholder, a stand-in, or something else that a translator copies.
"""

import html
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from keras_transformer.text.protection import PLACEHOLDER

# These take a value's place in the wording.
SLOT, NUMBER = "\ufffc", "\ue000"

_MOST_LABEL = 80  # characters; only a short message has an access key that might be something else
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff"

_ENTITY = r"&(?:[A-Za-z]\w{1,30}|#\d{1,7}|#[xX][\da-fA-F]{1,6});"
_TAG = r"<(?P<closes>/?)(?P<name>[A-Za-z][\w:.-]*+|\d++)(?:\s[^<>]{0,500}+)?/?>"
_CODE = "|".join(
    [
        r"<(?P<code>code|kbd|samp|tt|var)>[^<>]{1,200}+</(?P=code)>",
        r"%<[^%\n]{0,200}+%>",  # GCC's quotes
        r"`[^`'\n]{1,200}+[`']",
        r"\b[a-z]++://[^\s<>\"]*[\w/]",
        # The lookahead keeps the matcher from backtracking over a long run of zeros.
        rf"(?![%][-+#0']{{9}})(?a:{PLACEHOLDER})",
    ]
)
_NAMES = "|".join(
    [
        r"(?<![^\s(\[\"'“„‘»«|>])--?[A-Za-z][\w-]*+",  # a command's option
        r"(?a:\bX\d{1,3}\b)",  # a stand-in
        r"\b[^\W_]*+_++[^\W_]\w*+",  # an identifier
    ]
)
_NUMBER = r"(?<![A-Za-z\d_])(?<!\d[.,:])\d++(?:[.,:]\d++)*+(?![A-Za-z_])"
_PART = re.compile(rf"(?P<slot>{_CODE}|{_NAMES})|{_TAG}|{_ENTITY}|(?P<number>{_NUMBER})")
_MAY_HAVE_PARTS = re.compile(r"[<%{$`\d_]|://|\B-")
_NO_PROSE = re.compile(f"{_CODE}|{_TAG}|{_ENTITY}")
_KEYED_WORD = re.compile(
    r"(?<![^\s(\[\"'“„«»>/-])([^\W_]*+)([_&~])([^\W\d_][^\W_]*+)(?![\w&~\\@=]|\.\w|\(\))"
)
_KEY_IN_BRACKETS = re.compile(r" ?\(([_&~])([A-Za-z\d])\)")  # as in 文件(_F)
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|\S")
ENTITY = re.compile(_ENTITY)
NUMBERED_TAG = re.compile(r"</?\d+/?>")  # This stands for markup that is kept elsewhere.


class Span(NamedTuple):
    """A value or a tag, and where it is in a form's text."""

    start: int
    end: int
    text: str
    is_number: bool = False


class TagPair(NamedTuple):
    """Two tags around words. `place` counts the wording's characters before each, without spaces."""

    opening: Span
    closing: Span
    place: tuple[int, int]


class AccessKey(NamedTuple):
    """The marker of the letter that chooses a label from the keyboard: _File, E&xit, ~Open."""

    marker: str
    letter: str
    start: int
    end: int  # A key in brackets is a part of its own, of which these are the bounds.
    is_certain: bool = True  # set_up may be a word with a key, or an identifier.


class Form:
    """A text taken apart. Its `text` is without the marker of the access `key`, and spans count in that."""

    def __init__(self, whole: str, key: AccessKey | None) -> None:
        self.whole, self.key = whole, key
        self.text = whole[: key.start] + whole[key.end :] if key else whole
        self.values: list[Span] = []
        self.tags: list[TagPair] = []
        wording = self._take_apart() if _MAY_HAVE_PARTS.search(self.text) else _unescaped(self.text)
        self.wording = " ".join(wording.split())

    @classmethod
    def readings(cls, text: str) -> list["Form"]:
        """The ways to read a text that has no translation to go by, the likeliest first."""
        key = _source_key(text)
        return [cls(text, key)] if not key or key.is_certain else [cls(text, None), cls(text, key)]

    @classmethod
    def of_source(cls, source: str, target: str) -> "Form":
        """An entry's source. A doubtful key is one unless the translator has copied its word."""
        key = _source_key(source)
        if key and not key.is_certain and next(_keyed_words(source))[0] in target:
            key = None
        return cls(source, key)

    @classmethod
    def of_target(cls, target: str, source: "Form") -> "Form":
        """An entry's target, which has a key only if its source has one."""
        if not source.key:
            return cls(target, None)
        return cls(target, _target_key(target, source.key.marker, {value.text for value in source.values}))

    @cached_property
    def words(self) -> list[str]:
        """The words and signs in lower case. In scripts without spaces, each character counts as a word."""
        return _WORD.findall(self.wording.lower())

    @property
    def has_prose(self) -> bool:
        return any(map(str.isalpha, self.wording))

    @property
    def size(self) -> int:
        """The `place` of its end."""
        return len(self.wording) - self.wording.count(" ")

    def _take_apart(self) -> str:
        parts = [part for part in _PART.finditer(self.text) if part["slot"] or part["name"] or part["number"]]
        partners = _partners(parts)
        opened: dict[int, tuple[Span, int]] = {}
        wording, done, place = [], 0, 0
        for index, part in enumerate(parts):
            wording.append(_unescaped(self.text[done : part.start()]))
            place, done = place + len("".join(wording[-1].split())), part.end()
            span = Span(*part.span(), part[0], bool(part["number"]))
            if index not in partners:  # A tag with no partner, such as <br> or <file>, is a slot.
                self.values.append(span)
                wording.append(NUMBER if span.is_number else SLOT)
                place += 1
            elif part["closes"]:
                opening, start = opened.pop(partners[index])
                self.tags.append(TagPair(opening, span, (start, place)))
            else:
                opened[index] = span, place
        self.tags.sort()
        return "".join(wording) + _unescaped(self.text[done:])


def _unescaped(prose: str) -> str:
    return ENTITY.sub(lambda entity: html.unescape(entity[0]), prose) if "&" in prose else prose


def _partners(parts: Sequence[re.Match[str]]) -> dict[int, int]:
    """For each tag that has one, its partner's index."""
    partners: dict[int, int] = {}
    waiting: dict[str, list[int]] = {}
    for index, part in enumerate(parts):
        if not part["name"] or part[0].endswith("/>"):
            continue
        own = waiting.setdefault(part["name"].lower(), [])
        if not part["closes"]:
            own.append(index)
        elif own:
            partners[index] = own.pop()
            partners[partners[index]] = index
    return partners


def only_prose(text: str) -> str:
    """With `>` for each character of a tag, an entity, a placeholder or code, so that places stay."""
    return _NO_PROSE.sub(lambda part: ">" * len(part[0]), text)


def _keyed_words(text: str) -> Iterator[re.Match[str]]:
    return _KEYED_WORD.finditer(only_prose(text))


def _source_key(text: str) -> AccessKey | None:
    if "_" not in text and "&" not in text and "~" not in text:
        return None
    if bracketed := _KEY_IN_BRACKETS.search(text):
        return AccessKey(bracketed[1], bracketed[2], *bracketed.span())
    found = list(_keyed_words(text))
    if len(found) != 1:
        return None
    before, marker, after = found[0].groups()
    is_label = len(text) <= _MOST_LABEL and next(filter(str.isalpha, found[0].string)).isupper()
    if before:
        is_certain = after.islower() and (marker != "_" or (is_label and before[0].isupper()))
    else:
        is_certain = after[0].isupper() or is_label
    return AccessKey(marker, after[0], *found[0].span(2), is_certain)


def _target_key(target: str, marker: str, copied: Collection[str]) -> AccessKey | None:
    for bracketed in _KEY_IN_BRACKETS.finditer(target):
        if bracketed[1] == marker:
            return AccessKey(marker, bracketed[2], *bracketed.span())
    for word in re.finditer(rf"(?<!\w)[^\W_]*+({marker})([^\W_])\w*+", only_prose(target)):
        if word[0] not in copied:
            return AccessKey(marker, word[2], *word.span(1))
    return None
