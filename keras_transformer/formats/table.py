"""Pairs from rows of cells, whatever held them: finding the header, then reading two columns."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from keras_transformer.errors import UserError
from keras_transformer.formats.base import Options, Row
from keras_transformer.formats.files import MAX_LINE
from keras_transformer.formats.headings import (
    Columns,
    ambiguous_columns,
    choose_columns,
    find_column,
    holds_prose,
    names_two_sides,
    read_headings,
)
from keras_transformer.formats.languages import primary
from keras_transformer.formats.report import Pair, Report, excerpt

_T = TypeVar("_T")
Record = tuple[int, list[str]]  # the line on which a row starts, and its cells

SAMPLE_ROWS = 200
MAX_COLUMNS = 1000
_UNMISTAKABLE = {None, "en", "fr", "ko", "ru", "zh"}
_MAX_TITLE_ROWS = 20
_MAX_WIDE_TITLE_ROWS = 8


@dataclass(frozen=True)
class Layout:
    columns: Columns
    width: int
    header: Record | None
    note: str | None = None


def first_few(items: Iterable[_T], size: Callable[[_T], int], count: int = SAMPLE_ROWS) -> list[_T]:
    """Up to `count` items, or fewer if they are huge."""
    kept, total = [], 0
    for item in itertools.islice(items, count):
        kept.append(item)
        total += size(item)
        if total > MAX_LINE:
            break
    return kept


def first_rows(records: Iterable[Record]) -> list[Record]:
    return first_few(filter(is_filled, records), lambda record: sum(len(cell) + 1 for cell in record[1]))


def check_width(where: object, width: int) -> None:
    if width > MAX_COLUMNS:
        raise UserError(
            f"{where} has more than the limit of {MAX_COLUMNS:,} columns. Remove the unused ones."
        )


def is_filled(record: Record) -> bool:
    return bool("".join(record[1]).strip())


def usual_width(sample: Sequence[Record]) -> int:
    """The commonest number of cells, among the rows that have two or more."""
    widths = Counter(len(cells) for _, cells in sample if len(cells) > 1)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def find_header(sample: Sequence[Record], options: Options) -> int | None:
    """The header's place in `sample`, the first filled rows of a table."""
    names = [column for column in options.columns or () if not column.isdecimal()]
    rows = [cells for _, cells in sample]
    wide_rows = 0
    for place, cells in enumerate(rows[:_MAX_TITLE_ROWS]):
        if names and all(find_column(cells, name) is not None for name in names):
            return place
        if not names and (named := _named_columns(rows[place:], options, first=not wide_rows)):
            below = rows[place + 1 :]
            if below and all(below[0][index : index + 1] == [cells[index]] for index in list(named)[:2]):
                return None  # a table that gives the two language codes on every row
            # "Source" and "Target", or the languages' names, can stand above their codes.
            again = _named_columns(below, options, first=False)
            upper, lower = ({primary(tag) for tag in row.values() if tag} for row in (named, again))
            return place + bool(lower and upper <= lower)
        wide_rows += sum(bool(cell.strip()) for cell in cells) > 1
        if wide_rows > _MAX_WIDE_TITLE_ROWS:
            break
    return None


def find_layout(where: str, sample: Sequence[Record], options: Options) -> Layout:
    check_width(where, usual_width(sample))
    rows = [cells for _, cells in sample]
    place = find_header(sample, options)
    if place is not None:
        headings = read_headings(rows[place], rows[place + 1 :], options.languages)
        width = max(len(rows[place]), _width_of_all(rows[place + 1 :]))
        return Layout(choose_columns(where, rows[place], headings, options), width, sample[place])
    width = usual_width(sample)
    first = next((cells for cells in rows if len(cells) == width), [])
    if options.columns:
        named = find_header(sample, Options(options.languages))
        names = first if named is None else rows[named]
        return Layout(choose_columns(where, names, read_headings(names, rows, None), options), width, None)
    filled = [index for index in range(width) if any(row[index].strip() for row in rows if index < len(row))]
    if len(filled) < 2:
        raise UserError(f"{where} has fewer than two columns of text. A corpus needs a source and a target.")
    prose = [index for index in filled if holds_prose(rows, index)]
    if len(prose) >= 2 and prose[:2] != filled[:2]:
        raise ambiguous_columns(where, first)
    note = (
        f"{where} has no header, so its first two columns are read as source and target. "
        "--columns SRC TGT picks others."
    )
    return Layout(Columns(filled[0], filled[1], options.languages), width, None, note)


def table_rows(
    records: Iterable[Record], layout: Layout, report: Report, *, delimited: bool
) -> Iterator[Row]:
    """In `delimited` text, a row with too many cells has a separator inside a sentence."""
    if layout.note:
        report.note(layout.note)
    first, second, _ = layout.columns
    header_line, header = layout.header or (0, None)
    needed = max(first, second) + 1
    for line, cells in records:
        if cells == header:  # joined files repeat it
            continue
        if line < header_line:
            if is_filled((line, cells)):
                report.skip("above the header", f"line {line}: {excerpt(' '.join(cells).strip())}")
            continue
        if len(cells) < needed:
            cells = cells + [""] * needed
        elif delimited and len(cells) > layout.width and any(cell.strip() for cell in cells[layout.width :]):
            reason = f"more than the table's {layout.width} columns; put quotes around text with a separator"
            report.skip(reason, Pair(cells[first], cells[second], line))
            continue
        source, target = cells[first], cells[second]
        if source.strip() and target.strip():
            yield source, target, line
        elif is_filled((line, cells)):
            report.skip("source or target missing", Pair(source, target, line))


def _named_columns(rows: Sequence[list[str]], options: Options, *, first: bool) -> dict[int, str | None]:
    """If the top row is a header, the place and language of each cell that names a language or a side."""
    if not rows or len(rows[0]) > MAX_COLUMNS:
        return {}
    headings = read_headings(rows[0], rows[1:], options.languages)
    named = {index: heading.language for index, heading in enumerate(headings) if any(heading)}
    # Further down a word list, "to, zu" is English and German, not Tongan and Zulu.
    likely = _UNMISTAKABLE | set(map(primary, options.languages or ()))
    convincing = first or any(len(rows[0][index].strip()) > 3 or named[index] in likely for index in named)
    return named if convincing and names_two_sides(headings) else {}


def _width_of_all(rows: Sequence[list[str]]) -> int:
    """The width that every row has, which exceeds the header's if a column has no heading."""
    return min(map(len, rows)) if len(rows) > 2 else 0
