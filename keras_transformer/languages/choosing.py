"""The one place where a text, a document or a corpus gets its direction.

A text's own tag counts first, and the user's arguments fill in what that leaves out. A document's declared
languages count first if they stay in the output, and otherwise the user may overrule them.
"""

import enum
from collections.abc import Callable, Sequence
from contextlib import suppress

from keras_transformer.errors import UserError, either
from keras_transformer.languages.directions import (
    NO_PROMPT,
    Direction,
    Directions,
    LanguageRequest,
    groups_of,
    split_tag,
)
from keras_transformer.languages.tags import Languages, compatible, whole_tags


class Prose(str):
    """A text that came with its languages, such as a web form's. Whatever it begins with, that is no tag."""

    __slots__ = ()


class Declaration(enum.Enum):
    """How far the languages that a document declares can be trusted."""

    BINDING = enum.auto()  # They stay in the output, so no argument may contradict them.
    LIKELY = (
        enum.auto()
    )  # The user may overrule them, since templates leave their own language in many pages.
    DOUBTFUL = enum.auto()  # They count only if the model has such a direction.


def for_text(directions: Directions, text: str, asked: LanguageRequest) -> tuple[Direction, str]:
    """The text's direction, and the text without its tag. It is an error if the model lacks the direction."""
    asked, text = without_tag(directions, text, asked)
    return directions.choose(asked), text


def without_tag(directions: Directions, text: str, asked: LanguageRequest) -> tuple[LanguageRequest, str]:
    """What the text's tag and the user together ask for, and the rest of the text."""
    if not directions.has_choice or isinstance(text, Prose):
        return asked, text
    tagged, rest = split_tag(text)
    return tagged.over(asked), rest


def for_document(
    directions: Directions,
    asked: LanguageRequest,
    name: object,
    declared: LanguageRequest,
    trust: Declaration,
    warn: Callable[[str], None],
    usual_source: str | None = None,
) -> Direction:
    """Among several directions. `usual_source` is what the format assumes where no one names a source."""
    if trust is Declaration.BINDING:
        wanted = declared.over(asked)
        usual = usual_source and wanted.target and not wanted.source
        direction = _offered(directions, LanguageRequest(usual_source, wanted.target)) if usual else None
        direction = direction or _chosen(directions, wanted, name, declared)
        for side, own, given in zip(LanguageRequest._fields, declared, asked, strict=True):
            if own and given and not _is_side(directions, direction, side, given):
                raise UserError(
                    f"{name} states {own:.40} as its {side} language, but {_option(side)} is {given:.40}. "
                    "Drop that, or correct the file."
                )
        return direction

    source = declared.source
    if source and not asked.source:
        wanted = LanguageRequest(source, asked.target)
        if found := _offered(directions, wanted):
            return found
        if trust is Declaration.LIKELY:
            is_source = any(directions.find(LanguageRequest(source, to)) for to in directions.targets)
            remedy = f" If it is in another language, give that as {_option('source')}."
            remedy = "" if is_source and not asked.target else remedy
            return _chosen(directions, wanted, name, LanguageRequest(source), remedy)
    direction = _chosen(directions, asked, name, LanguageRequest())
    if source and direction.source and not _is_side(directions, direction, "source", source):
        warn(f"{name} states {source:.40} as its language, but is translated from {direction.source}.")
    return direction


def for_command(
    directions: Directions, asked: LanguageRequest, languages: Languages | None, has_glossary: bool
) -> LanguageRequest:
    """--from and --to, with --languages counted. What no tag or document could complete is refused now."""
    if languages and directions.has_choice:
        named, asked = directions.choose(LanguageRequest(*languages)), asked.over(LanguageRequest(*languages))
        if directions.choose(asked) != named:
            raise UserError("--languages names another direction than --from and --to. Drop it.")
    elif languages and not directions.languages:
        Directions(languages).choose(asked)  # The flag stands in for the languages that the model lacks.
        return LanguageRequest()
    elif languages and not has_glossary and not all(map(compatible, directions.languages or (), languages)):
        raise UserError(f"The model translates {directions} only. Drop --languages.")
    # Where only one side is named, a tag or a document may yet name the other.
    names = (*directions.sources, *directions.targets)
    if not any(directions.find(asked.over(LanguageRequest(name, name))) for name in names):
        directions.choose(asked)
    return asked


def find_direction(languages: Languages, directions: Directions) -> Direction | None:
    """The direction closest to a corpus's: zh-TW finds the model's zh-hant, or else its zh."""
    exact = directions.find(LanguageRequest(*whole_tags(languages)))
    return exact or directions.find(LanguageRequest(*languages))


def offering(pairs: Sequence[Languages]) -> Directions:
    """`Directions` with no prompts, in which to look a corpus's languages up. The first is the default."""
    return Directions(pairs[0], groups=groups_of(dict.fromkeys(pairs, NO_PROMPT)))


def _chosen(
    directions: Directions, wanted: LanguageRequest, name: object, declared: LanguageRequest, remedy: str = ""
) -> Direction:
    """`directions.choose`, with an error that says what the document declares."""
    try:
        return directions.choose(wanted)
    except UserError as error:
        sides = [f"{own:.40} as its {side} language" for side, own in declared._asdict().items() if own]
        states = f" states {' and '.join(sides)}." if sides else ":"
        raise UserError(f"{name}{states} {error}{remedy}") from None


def _offered(directions: Directions, asked: LanguageRequest) -> Direction | None:
    with suppress(UserError):
        return directions.choose(asked)
    return None


def _is_side(directions: Directions, direction: Direction, side: str, name: str) -> bool:
    """Whether `name` is a way to write that side's language."""
    own = LanguageRequest(*direction.languages or ())
    found = _offered(directions, own._replace(**{side: name}))
    return found == direction if found else compatible(name, getattr(own, side))


def _option(side: str) -> str:
    return either(f"{side}_language", "--from" if side == "source" else "--to")
