"""Picking the source and target language among those that a file offers."""

from collections.abc import Collection, Iterable, Sequence

from keras_transformer.errors import UserError
from keras_transformer.formats.base import Languages
from keras_transformer.formats.languages import compatible, normal_tag, primary, short_tags

_MAX_LISTED = 30


def listing(choices: Iterable[object]) -> str:
    names = [f"{choice!s:.80}" for choice in choices]
    return ", ".join(names[:_MAX_LISTED]) + (", ..." if len(names) > _MAX_LISTED else "")


def only_languages(name: object, units: Sequence[Collection[str]], source: str | None = None) -> Languages:
    """The two languages among the tags of a file's `units`. A declared `source` comes first."""
    # Their order can set the direction, so a unit that lacks one must not decide it.
    fullest_first = sorted(units, key=len, reverse=True)
    tags = list(dict.fromkeys(normal_tag(tag) for unit in fullest_first for tag in unit))
    # en-US here and en-GB there are one language. zh-CN beside zh-TW in one unit are two.
    side_by_side = any(len(set(map(primary, unit))) < len(set(map(normal_tag, unit))) for unit in units)
    found = tags if side_by_side else list(dict.fromkeys(map(primary, tags)))
    if len(found) < 2:
        raise UserError(f"{name} has no translations: its languages are {listing(found) or 'not marked'}.")
    if len(found) > 2:
        raise UserError(
            f"{name} has {len(found)} languages: {listing(found)}. "
            f"Choose two, such as --languages {found[0]} {found[1]}."
        )
    if source and matching(found, source) == [1]:
        found.reverse()
    return short_tags(*found)


def matching(tags: Sequence[str | None], wanted: str, other: str | None = None) -> list[int]:
    """The places of the tags that best match `wanted`. The `other` side's own tag never does."""
    exact = [index for index, tag in enumerate(tags) if tag and normal_tag(tag) == normal_tag(wanted)]
    return exact or [
        index
        for index, tag in enumerate(tags)
        if tag and compatible(tag, wanted) and not (other and normal_tag(tag) == normal_tag(other))
    ]


def missing_languages(name: object, wanted: Languages, found: Iterable[str]) -> UserError:
    return UserError(
        f"{name} has no pairs from {wanted[0]} to {wanted[1]}. Its languages are {listing(found)}: "
        "choose two with --languages SRC TGT."
    )
