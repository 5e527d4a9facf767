"""Which two columns of a table hold the source and the target, whatever kind of file the table is in.

A header is a row that names two languages or the two sides. Without one, the first two columns are read.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar
from unicodedata import normalize

from keras_transformer.data.readers.report import Pair, RawPair, ReadOptions, Report
from keras_transformer.data.readers.row_languages import (
    RowLanguages,
    choose_rows,
    holds_codes,
    language_columns,
)
from keras_transformer.errors import UserError, argument, excerpt, listing
from keras_transformer.files.reading import MAX_LINE
from keras_transformer.languages.tags import (
    Languages,
    compatible,
    known_tag,
    matching,
    missing_languages,
    named_language,
    only_languages,
    primary,
    short_tags,
)

_T = TypeVar("_T")
Record = tuple[int, list[str]]  # the line on which a row starts, and its cells

_SAMPLE_ROWS = 200
MAX_COLUMNS = 1000
_MAX_TITLE_ROWS = 20  # above the header
_MAX_WIDE_TITLE_ROWS = 8  # of those, how many may have several cells
_UNMISTAKABLE = {None, "en", "fr", "ko", "ru", "zh"}  # unlike "it" or "to", these are not also words


# Headings that name a side, each mapped to "source" or "target".
_ROLES = {
    word: role
    for role, words in {
        "source": "source src original input msgid quelle quelltext ausgangstext origen originale "
        "оригинал 원문 原文",
        "target": "target tgt trg translation translated output msgstr ziel zieltext übersetzung cible "
        "traduction traducción destino traduzione tradução перевод 번역 번역문 訳文 翻訳 译文 翻译",
    }.items()
    for word in words.split()
}
# These headings name a side only if no other heading does.
_WEAK_ROLES = {"text": "source", "sentence": "source", "reference": "target"}
# Words that a heading can have beside a language or a role, as in "English text".
_FILLERS = {"text", "texte", "texto", "sentence", "sentences", "segment", "string", "term", "phrase", "words"}
# These are language codes, but more often they head a column of keys or time stamps.
_KEY_HEADINGS = {"id", "no", "nr", "ts", "cat"}
_ID_HEADINGS = {*_KEY_HEADINGS, "key", "name", "context"}
# A cell is not prose if it has no letters, or is a licence notice or an identifier such as menu_open.
_NOT_PROSE = re.compile(r"[\W\d_]*|CC[- ]BY.*|(?=[!-~]+$)(.*[\d_].*|.*\w[./]\w.*)")


class Heading(NamedTuple):
    """What a column's name says of it. The role is "source" or "target"."""

    language: str | None = None
    role: str | None = None


class TableLayout(NamedTuple):
    """How to read one table: the indices of its two columns, and their languages if known."""

    source: int
    target: int
    languages: Languages | None
    width: int = 0
    header: Record | None = None
    note: str | None = None  # shown to the user if the columns were guessed
    by_row: RowLanguages | None = None


def find_header(sample: Sequence[Record], options: ReadOptions) -> int | None:
    """The header's index in `sample`, the first filled rows of a table."""
    names = [column for column in options.columns or () if not column.isdecimal()]
    rows = [cells for _, cells in sample]
    wide_rows = 0
    for place, cells in enumerate(rows[:_MAX_TITLE_ROWS]):
        if names and all(_find_column(cells, name) is not None for name in names):
            return place
        if not names and (named := _named_columns(rows[place:], options, first=not wide_rows)):
            below = rows[place + 1 :]
            two = list(named)[:2]
            repeated = below and all(below[0][index : index + 1] == [cells[index]] for index in two)
            is_lone_row = (
                not below and len(cells) == 4 and two == [2, 3] and _folded(cells[0]) not in _ID_HEADINGS
            )
            if (
                repeated
                or is_lone_row
                or (len(cells) > 3 and all(holds_codes(below, index) for index in two))
            ):
                return None  # it is not a header: every row has the two language codes
            # "Source" and "Target", or the languages' names, can stand above their codes.
            named_below = _named_columns(below, options, first=False)
            upper, lower = ({primary(tag) for tag in row.values() if tag} for row in (named, named_below))
            is_above = lower and upper <= lower and not named.keys().isdisjoint(named_below)
            return place + 1 if is_above else place
        if is_wide(cells):
            wide_rows += 1
        if wide_rows > _MAX_WIDE_TITLE_ROWS:
            break
    return None


def find_layout(where: str, sample: Sequence[Record], options: ReadOptions) -> TableLayout:
    """The layout of the table that starts with `sample`. `where` names it in messages."""
    _check_width(where, usual_width(sample))
    rows = [cells for _, cells in sample]
    place = find_header(sample, options)
    if place is not None:
        body = rows[place + 1 :]
        headings = _read_headings(rows[place], body, options.languages)
        # If every row is wider than the header, a column has no heading.
        width = max(len(rows[place]), min(map(len, body)) if len(body) > 2 else 0)
        return TableLayout(*_choose_columns(where, rows[place], headings, options), width, sample[place])
    width = usual_width(sample)
    first = next((cells for cells in rows if len(cells) == width), [])
    if options.columns:
        named = find_header(sample, ReadOptions(options.languages))
        names = first if named is None else rows[named]
        return TableLayout(*_choose_columns(where, names, _read_headings(names, rows, None), options), width)
    filled = [index for index in range(width) if any(row[index].strip() for row in rows if index < len(row))]
    if len(filled) < 2:
        raise UserError(f"{where} has fewer than two columns of text. A corpus needs a source and a target.")
    prose = [index for index in filled if _holds_prose(rows, index)]
    if len(prose) >= 2 and prose[:2] != filled[:2]:
        raise _ambiguous_columns(where, first)
    note = (
        f"{where} has no header, so its first two columns are read as source and target. "
        f"{argument('columns', 'SRC', 'TGT')} picks others."
    )
    return TableLayout(filled[0], filled[1], options.languages, width, None, note)


def find_key_layout(
    where: str, keys: list[str], sample: list[dict[str, str]], options: ReadOptions
) -> TableLayout:
    """The layout of JSON records. Their `keys` are a header even if they name no language or side."""
    _check_width(where, len(keys))
    rows = [[record.get(key, "") for key in keys] for record in sample]
    headings = _read_headings(keys, rows, options.languages)
    if options.columns or _names_two_sides(headings):
        return TableLayout(*_choose_columns(where, keys, headings, options))
    if len(keys) < 2:
        raise UserError(f'{where} has no pairs. Each line should be like {{"en": "Yes", "de": "Ja"}}.')
    texts = [index for index in range(len(keys)) if len(keys) == 2 or _holds_prose(rows, index)]
    if len(texts) != 2:
        raise _ambiguous_columns(where, keys)
    note = (
        f"In {where}, {keys[texts[0]]!r} is read as the source and {keys[texts[1]]!r} as the target. "
        f"{argument('columns', 'SRC', 'TGT')} picks others."
    )
    return TableLayout(texts[0], texts[1], options.languages, note=note)


def with_row_languages(
    where: str,
    layout: TableLayout,
    records: Callable[[], Iterable[Record]],
    names: Sequence[str] | None = None,
) -> TableLayout:
    """If each row names its languages, `layout` with the rows to read. That takes a pass over the table."""
    names = names or (layout.header[1] if layout.header else None)
    sample = [] if names or layout.width < 4 else [cells for _, cells in first_rows(records())]
    found = language_columns(names, sample, (layout.source, layout.target))
    rows = (cells for _, cells in records()) if found else ()
    return layout._replace(by_row=found and choose_rows(where, rows, found, layout.languages))


def in_direction(layout: TableLayout, cells: Sequence[str], line: int, report: Report) -> RawPair | None:
    """A row's source and target, or None if the row says that it is for other languages."""
    source, target = cells[layout.source], cells[layout.target]
    turned = layout.by_row.is_turned(cells) if layout.by_row else False
    if turned is None:
        report.skip("for other languages", Pair(source, target, line))
        return None
    return (target, source, line) if turned else (source, target, line)


def table_rows(
    records: Iterable[Record], layout: TableLayout, report: Report, *, delimited: bool
) -> Iterator[RawPair]:
    """The two chosen cells of each row below the header.

    In `delimited` text a row with too many cells is skipped: a separator in a sentence has shifted them.
    """
    if layout.note:
        report.note(layout.note)
    first, second = layout.source, layout.target
    header_line, header = layout.header or (0, None)
    needed = max(first, second) + 1
    for line, cells in records:
        if cells == header:  # concatenated files repeat the header
            continue
        if line < header_line:
            if is_filled(cells):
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
            if pair := in_direction(layout, cells, line, report):
                yield pair
        elif is_filled(cells):
            report.skip("source or target missing", Pair(source, target, line))


def take_sample(items: Iterable[_T], size: Callable[[_T], int]) -> list[_T]:
    """The first `_SAMPLE_ROWS` items, or fewer if they are huge."""
    kept, total = [], 0
    for item in itertools.islice(items, _SAMPLE_ROWS):
        kept.append(item)
        total += size(item)
        if total > MAX_LINE:
            break
    return kept


def first_rows(records: Iterable[Record]) -> list[Record]:
    """The first rows that have text. A table's layout is found from these."""
    filled = (record for record in records if is_filled(record[1]))
    return take_sample(filled, lambda record: sum(len(cell) + 1 for cell in record[1]))


def _check_width(where: object, width: int) -> None:
    if width > MAX_COLUMNS:
        raise UserError(
            f"{where} has more than the limit of {MAX_COLUMNS:,} columns. Remove the unused ones."
        )


def is_filled(cells: Sequence[str]) -> bool:
    return bool("".join(cells).strip())


def is_wide(cells: Sequence[str]) -> bool:
    """Whether a row has text in two cells or more, unlike a title."""
    return sum(bool(cell.strip()) for cell in cells) > 1


def usual_width(sample: Sequence[Record]) -> int:
    """The commonest number of cells, among the rows that have two or more."""
    widths = Counter(len(cells) for _, cells in sample if len(cells) > 1)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _named_columns(rows: Sequence[list[str]], options: ReadOptions, *, first: bool) -> dict[int, str | None]:
    """If the top row is a header, the index and language of each cell that names a language or a side.

    `first` says that only titles stand above that row. A later row could be data, so it needs more evidence.
    """
    if not rows or len(rows[0]) > MAX_COLUMNS:
        return {}
    headings = _read_headings(rows[0], rows[1:], options.languages)
    named = {index: heading.language for index, heading in enumerate(headings) if any(heading)}
    # Further down a word list, "to, zu" is English and German, not Tongan and Zulu.
    likely = _UNMISTAKABLE | set(map(primary, options.languages or ()))
    convincing = first or any(len(rows[0][index].strip()) > 3 or named[index] in likely for index in named)
    return named if convincing and _names_two_sides(headings) else {}


def _read_headings(
    names: Sequence[str], rows: Sequence[Sequence[str]], wanted: Languages | None
) -> list[Heading]:
    """What each of `names` says of its column. `rows` are a sample of the table's body."""
    headings = [_heading(name, wanted) for name in names]
    for index, name in enumerate(names):
        # "id" is Indonesian only if its column holds sentences, or holds words and no other side is named.
        if _folded(name) in _KEY_HEADINGS and not any(compatible(name, tag) for tag in wanted or ()):
            needed = not _names_two_sides(headings[:index] + headings[index + 1 :])
            sentences = any(" " in row[index].strip() for row in rows if index < len(row))
            if not (_holds_prose(rows, index) and (needed or sentences)):
                headings[index] = Heading()
    roles = {heading.role for heading in headings}
    for index, name in enumerate(names):
        if (role := _WEAK_ROLES.get(name.strip().lower())) and role not in roles:
            headings[index] = Heading(role=role)
    return headings


def _names_two_sides(headings: Sequence[Heading]) -> bool:
    """Whether two headings name different languages or roles."""
    return len(set(headings) - {Heading()}) >= 2


def _holds_prose(rows: Sequence[Sequence[str]], index: int) -> bool:
    """False for a column of numbers, identifiers, language codes or licence notices."""
    values = [row[index].strip()[:200] for row in rows if index < len(row) and row[index].strip()]
    if len(values) > 1 and len(set(values)) == 1 and not values[0].istitle() and known_tag(values[0]):
        return False
    return 2 * sum(not _NOT_PROSE.fullmatch(value) for value in values) >= max(len(values), 1)


def _choose_columns(
    where: str, names: Sequence[str], headings: Sequence[Heading], options: ReadOptions
) -> tuple[int, int, Languages | None]:
    """The columns that the user named, or else those that the headings' languages or roles point to."""
    tags = [heading.language for heading in headings]
    found = list(filter(None, tags))
    wanted = options.languages
    if options.columns:
        source, target = (_given_column(where, names, column) for column in options.columns)
        if source == target:
            raise UserError(
                f"{argument('columns')} names one column twice. {where} has: {_describe_columns(names)}."
            )
        first, second = tags[source], tags[target]
        return source, target, wanted or (short_tags(first, second) if first and second else None)
    sources, targets = (
        [i for i, h in enumerate(headings) if h.role == role] for role in ("source", "target")
    )
    if len(found) >= 2:
        declared = next((tags[index] for index in sources if tags[index]), None)
        if wanted is None and len(set(found)) > 1:
            wanted = only_languages(where, [found], declared)
        if wanted:
            sources, targets = matching(tags, *wanted), matching(tags, *reversed(wanted))
            if not sources or not targets:
                raise missing_languages(where, wanted, found)
    elif found:  # one heading is a language and the other a role, as in "English, Translation"
        named = [tags.index(found[0])]
        sources, targets = sources or named, targets or named
        if wanted and matching(tags, wanted[0]) == targets:
            sources, targets = targets, sources
    if len(sources) != 1 or len(targets) != 1 or sources == targets:
        raise _ambiguous_columns(where, names)
    return sources[0], targets[0], wanted


def _find_column(names: Sequence[str], column: str) -> int | None:
    """The index of the column that the user named."""
    folded = [_folded(name) for name in names]
    return folded.index(_folded(column)) if _folded(column) in folded else None


def _ambiguous_columns(where: str, names: Sequence[str]) -> UserError:
    return UserError(
        f"{where}: cannot tell which columns are the source and the target among {_describe_columns(names)}. "
        f"Choose two by name or number with {argument('columns', 'SRC', 'TGT')}."
    )


def _describe_columns(names: Sequence[str]) -> str:
    return listing(f"{number} {name.strip()[:40]!r}" for number, name in enumerate(names, 1) if name.strip())


def _given_column(where: str, names: Sequence[str], column: str) -> int:
    if column.isdecimal() and len(column) < 6 and 1 <= int(column) <= len(names):
        return int(column) - 1
    index = _find_column(names, column)
    if index is None:
        remedy = f"Give {argument('columns')} two of: {_describe_columns(names)}"
        raise UserError(f"{where} has no column {column!r}. {remedy}.")
    return index


def _folded(name: str) -> str:
    return normalize("NFKC", name).strip().lower()


def _heading(name: str, wanted: Languages | None) -> Heading:
    """The language and role in a name such as en-US, `Source (EN)`, `text_de` or `English (Canada)`."""
    if len(name) > 60:
        return Heading()
    text = _folded(name).removesuffix(":")
    if text in _ROLES:
        return Heading(role=_ROLES[text])
    if language := _language(text, wanted):
        return Heading(language)
    if re.search(r"[.!?,]", text):
        return Heading()
    words = [word for word in re.split(r"[\s_()\[\]:-]+", text) if word and word not in _FILLERS]
    role = next((_ROLES[word] for word in words if word in _ROLES), None)
    rest = [word for word in words if word not in _ROLES]
    if not rest:
        return Heading(role=role)
    if rest[-1] in _KEY_HEADINGS:  # as in source_id
        return Heading()
    # Without a role word, filler or bracket, two short words are a sentence: "to be", "it is".
    marked = re.search(r"[(\[_]", text) or len(text.split()) > len(rest)
    language = _language("-".join(rest), wanted) if marked else None
    outside, bracket, inside = text.rstrip(")]").replace("[", "(").partition("(")
    if bracket and not language:
        language = known_tag(inside) if named_language(outside) else None
        language = language or _language(outside.strip(), wanted)
    return Heading(language, role) if language else Heading()


def _language(text: str, wanted: Languages | None) -> str | None:
    if language := known_tag(text) or named_language(text):
        return language
    # A language with no two-letter code is recognised once the user names it.
    plausible = wanted and re.fullmatch(r"[a-z]{3}([-_]\w+)?", text)
    return text if plausible and any(compatible(text, tag) for tag in wanted or ()) else None
