"""Tables in which each row names its own two languages, as DeepL's glossaries do: `rake,Harke,en,de`."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from keras_transformer.data.readers.report import NoPairs
from keras_transformer.languages.tags import (
    Languages,
    compatible,
    known_tag,
    missing_languages,
    named_language,
    only_languages,
)

_LANGUAGE = "[ _-]?(?:lang|language|locale)(?:[ _-]?code)?"
_HEADINGS = re.compile(f"(?:source|src|from){_LANGUAGE}"), re.compile(f"(?:target|tgt|trg|to){_LANGUAGE}")


class RowLanguages(NamedTuple):
    """Which rows of such a table to read."""

    columns: tuple[int, int]
    stated: Languages  # the direction that is read
    turned: dict[tuple[str, ...], bool]  # for the languages of each row to read, whether it is the other way

    def is_turned(self, cells: Sequence[str]) -> bool | None:
        """None if the row is for other languages. One that names none is for all."""
        named = _named(cells, self.columns)
        return self.turned.get(named) if any(named) else False


def holds_codes(rows: Sequence[Sequence[str]], index: int) -> bool:
    """Most will do, or one rare or mistyped code would let all languages' rows mix."""
    cells = [row[index] for row in rows if index < len(row) and row[index].strip()]
    return 2 * sum(bool(known_tag(cell)) for cell in cells) > len(cells)


def language_columns(
    names: Sequence[str] | None, rows: Sequence[Sequence[str]], texts: tuple[int, int]
) -> tuple[int, int] | None:
    """The columns of the source's and the target's language: by their `names`, or else by their content."""
    if names is None:
        width = max(map(len, rows), default=0)
        found = [index for index in range(width) if index not in texts and holds_codes(rows, index)]
        found.sort(reverse=texts[0] > texts[1])
    else:
        found = [
            i for side in _HEADINGS for i, name in enumerate(names) if side.fullmatch(name.strip().lower())
        ]
    return (found[0], found[1]) if len(found) == 2 else None


def choose_rows(
    where: object, rows: Iterable[Sequence[str]], columns: tuple[int, int], wanted: Languages | None
) -> RowLanguages | None:
    """The rows in the `wanted` direction or, if there are none, in its reverse. None if no row names any."""
    named = dict.fromkeys(_named(cells, columns) for cells in rows)
    tags = {pair: [known_tag(one) or named_language(one) or one for one in pair] for pair in named}
    tags = {
        pair: own for pair, own in tags.items() if all(own) and not _HEADINGS[0].fullmatch(own[0].lower())
    }
    if not any(known_tag(own[0]) and own[0] != own[1] for own in tags.values()):
        return None
    wanted = wanted or only_languages(where, list(tags.values()), next(iter(tags.values()))[0])
    for turned in (False, True):
        languages = wanted[::-1] if turned else wanted
        if fitting := [pair for pair, own in tags.items() if all(map(compatible, own, languages))]:
            return RowLanguages(columns, wanted, dict.fromkeys(fitting, turned))
    raise NoPairs(
        *missing_languages(where, wanted, sorted({tag for own in tags.values() for tag in own})).args
    )


def _named(cells: Sequence[str], columns: tuple[int, int]) -> tuple[str, ...]:
    return tuple(cells[index].strip() if index < len(cells) else "" for index in columns)
