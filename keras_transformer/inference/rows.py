"""Each text's direction, from its tag and the caller's arguments."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from keras_transformer.checks import as_texts
from keras_transformer.errors import UserError
from keras_transformer.languages.directions import Directions, LanguageRequest, split_tag
from keras_transformer.languages.tags import Languages

Language = str | Sequence[str | None] | None  # one for all texts, or one each
Lookup = Callable[[], Directions]  # called only where a text makes a choice, since it may ask a server


class Prose(str):
    """A text from inside a document. Whatever it begins with, that is no tag."""

    __slots__ = ()


class Wish(NamedTuple):
    """A text without its tag, and the languages that are asked for it."""

    text: str
    asked: LanguageRequest
    start: int  # where `text` starts in what the user gave


class Row(NamedTuple):
    """A text whose direction is settled. A signature gets `tag + text`."""

    text: str
    tag: str
    languages: Languages | None
    start: int = 0


def wishes_of(texts: Iterable[str], source: Language, target: Language, lookup: Lookup) -> list[Wish]:
    texts = as_texts(texts)
    given = map(
        LanguageRequest, _one_each("source", source, len(texts)), _one_each("target", target, len(texts))
    )
    wishes = []
    for text, asked in zip(texts, given, strict=True):
        tagged, rest = split_tag(text)
        if rest != text and not isinstance(text, Prose) and lookup().groups:
            wishes.append(Wish(rest, tagged.over(asked), len(text) - len(rest)))
        else:
            wishes.append(Wish(text, asked, 0))
    return wishes


def directed(wishes: list[Wish], lookup: Lookup, default: Languages | None) -> list[Row]:
    """It is an error if the model lacks a direction."""

    @cache
    def settle(asked: LanguageRequest) -> tuple[str, Languages | None]:
        direction = lookup().choose(asked)
        return lookup().tag(direction), direction.languages

    rows = []
    for text, asked, start in wishes:
        # Such a text, or one of the parts that a long one is sent in, could begin as a tag does.
        needs_tag = start or any(asked) or (">>" in text and "<<" in text)
        rows.append(Row(text, *settle(asked), start) if needs_tag else Row(text, "", default))
    return rows


def _one_each(side: str, language: Language, count: int) -> list[str | None]:
    languages = list(language) if isinstance(language, list | tuple) else [language] * count
    if len(languages) != count:
        raise UserError(
            f"There are {count} texts and {len(languages)} {side} languages; give one, or one each."
        )
    for one in languages:
        if not (one is None or (isinstance(one, str) and one.strip())):
            raise UserError(f"{side}_language is {one!r}. Give a code, such as 'de'.")
    return languages  # type: ignore[return-value]
