"""Whether a translation that people approved for the same source elsewhere is valid in this catalogue."""

import re
from collections.abc import Iterable, Mapping

from keras_transformer.documents.formats import icu
from keras_transformer.documents.markup.placeholders import numbered
from keras_transformer.languages.tags import Languages

_TAG = re.compile(r"<(/?)([A-Za-z][\w:-]*|\d+)(?:[\s=][^<>]*)?>")
_UNWRITABLE = re.compile("[\0-\x06\ud800-\udfff]")


def is_valid(source: str, target: str, languages: Languages | None) -> bool:
    """Whether `target` has the source's placeholders and tags, and its language's forms of any ICU plural."""
    if not target.strip() or _UNWRITABLE.search(target):
        return False
    try:
        old, new = icu.parse(source), icu.parse(target)
    except ValueError:
        return False
    if old is None or new is None:
        return old is new and numbered(source) == numbered(target) and _tags(source) == _tags(target)
    if languages and icu.lacks_forms(new, languages[1]):
        return False
    return icu.names(old) == icu.names(new) and set(_tags(source)) == set(_tags(target))


def similarity(matches: Mapping[int, float], indices: Iterable[int]) -> float:
    """How well the memory matched a message: as well as it did the worst of its segments."""
    return min((matches.get(index, 0.0) for index in indices), default=0.0)


def percent(match: float) -> int:
    """Only an exact match is 100."""
    return 100 if match >= 1 else min(round(100 * match), 99)


def _tags(text: str) -> list[tuple[str, str]]:
    """The tags that enclose text. Others, such as <file>, are words that a translator may change."""
    tags = _TAG.findall(text)
    closed = {name for slash, name in tags if slash}
    return sorted(tag for tag in tags if tag[1] in closed)
