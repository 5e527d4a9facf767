"""Corpora in tables: TSV and CSV, Excel workbooks and JSON Lines. columns.py picks the two columns."""

import csv
import datetime
import itertools
import json
import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from defusedxml import EntitiesForbidden

from keras_transformer.data.readers import columns
from keras_transformer.data.readers.columns import Record, TableLayout, take_sample, usual_width
from keras_transformer.data.readers.report import Pair, RawPair, ReadOptions, Report
from keras_transformer.errors import UserError, either, listing
from keras_transformer.files.reading import (
    MAX_DEPTH,
    MAX_LINE,
    InputFile,
    check_expansion,
    read_lines,
    too_long,
)
from keras_transformer.languages.tags import SeveralLanguages, only_languages, whole_tags

TABLE_SUFFIXES = (".csv", ".tsv")

_STRAY_CR = "\ud800"  # stands in for a CR inside a line, which `csv` would take for the end of a row
_EXCEL_ROWS = 1 << 20
_WORKBOOK_IN_MEMORY = 32 << 20  # bytes
# Numbers stay as they were written. Raw tabs and CRs in strings are not valid JSON, but are unambiguous.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]')
_DEPTH_CHANGE = {"[": 1, "{": 1, "]": -1, "}": -1}
_SURROGATE = re.compile("[\ud800-\udfff]")

_MAX_ROW_CELLS = 16_384  # as in Excel
# A reader makes an object of every XML element. Real sheets have about one for each byte that they take in
# the file, and the limit on expansion alone would allow sixty.
_MAX_TAGS_PER_BYTE = 20
_TAGS_ALWAYS_ALLOWED = 100_000
_CHUNK = 1 << 20  # bytes

# The error values of formulas. A CSV has them in the language of the program that saved it.
_ERROR_NAMES = (
    "NULL|DIV/0|VALUE|REF|NAME|NUM|SPILL|CALC|FIELD|BLOCKED|CONNECT|BUSY|UNKNOWN|PYTHON|ERROR|"
    "WERT|BEZUG|ZAHL|ÜBERLAUF|NUL|VALEUR|NOM|NOMBRE|NULO|VALOR|NOME|NÚM|NULLO|VALORE|RIF|"
    "LEEG|DEEL/0|DELING.DOOR.0|WAARDE|VERW|NAAM|GETAL|ZERO|DZIEL/0|ARG|ADR|NAZWA|LICZBA|"
    "ПУСТО|ДЕЛ/0|ЗНАЧ|ССЫЛКА|ИМЯ|ЧИСЛО"
)
_ERROR = re.compile(rf"\s*(?:#[¡¿]?(?:{_ERROR_NAMES})[!?]|#(?:N/[ABD]!?|NV|Н/Д|GETTING_DATA)|Err:5\d\d)\s*")


class DelimitedText:
    """TSV, and CSV with commas or semicolons."""

    kind = "delimited text"

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        self._file, self._encoding = file, options.encoding
        separator = find_separator(file, options)
        if separator is None:
            raise UserError(
                f"{file} is not a corpus in one file: its lines have no tabs, commas or semicolons in step. "
                "Give a TSV, CSV, XLSX, JSON Lines, TMX, XLIFF or PO file or, if it is half of a parallel "
                f"corpus, pass both halves {either('to from_files', 'as --source F --target F')}."
            )
        self._separator = separator
        self._quoted = separator != "\t" or _tabs_are_quoted(file, options.encoding)
        layout = columns.find_layout(str(file), columns.first_rows(self._records()), options)
        self._layout = columns.with_row_languages(str(file), layout, self._records)
        self.languages, self.by_row = layout.languages, self._layout.by_row

    def rows(self, report: Report) -> Iterator[RawPair]:
        rows = columns.table_rows(self._records(), self._layout, report, delimited=True)
        return _without_errors(rows, report)

    def _records(self) -> Iterator[Record]:
        lines = read_lines(self._file, self._encoding)
        if self._quoted:
            return _csv_records(lines, self._separator, self._file)
        return ((number, line.split("\t")) for number, line in enumerate(lines, 1))


def find_separator(file: InputFile, options: ReadOptions) -> str | None:
    """The first separator with which `csv` reads a header, or rows of one width. None for running text.

    `csv.Sniffer` and CleverCSV are misled by the commas and apostrophes of sentences.
    """
    lines = take_sample(filter(str.strip, read_lines(file, options.encoding)), len)
    samples = {one: columns.first_rows(enumerate(_csv_reader(lines, one), 1)) for one in "\t;,"}
    for separator, sample in samples.items():
        if columns.find_header(sample, options) is not None:
            return separator
    # Sentences have no tabs, so the rows of a TSV need not have the same width.
    if lines and 2 * sum("\t" in line for line in lines) >= len(lines):
        return "\t"
    # A space follows punctuation, so ", " is a separator only in a file that is named as a table.
    for spaced in (False, True) if file.suffix in TABLE_SUFFIXES else (False,):
        for separator in ";,":
            if _share_in_step(samples[separator], spaced) > (0.9 if spaced else 0.5):
                return separator
    return None


def _share_in_step(sample: list[Record], spaced: bool) -> float:
    """The share of rows that have the usual width. Their second cell may start with a space if `spaced`."""
    width = usual_width(sample)
    body = list(itertools.dropwhile(lambda record: len(record[1]) < 2, sample[:5])) + sample[5:]  # no titles
    in_step = (len(cells) == width and (spaced or not cells[1].startswith(" ")) for _, cells in body)
    return sum(in_step) / max(len(body), 1)


def _csv_reader(lines: Iterable[str], separator: str, **dialect: Any) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    return csv.reader(
        (line.replace("\r", _STRAY_CR) + "\n" for line in lines), delimiter=separator, **dialect
    )


def _csv_records(lines: Iterable[str], separator: str, file: InputFile) -> Iterator[Record]:
    reader = _csv_reader(lines, separator, strict=True, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            yield line, [cell.replace(_STRAY_CR, "\r") for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(file, line, "quoted field") from None
        raise UserError(
            f"{file}, line {line}: a quote opens a field here but does not close it at the field's end. "
            'Put quotes around the whole field and double those inside it: "She said ""no""."'
        ) from None


def _tabs_are_quoted(file: InputFile, encoding: str | None) -> bool:
    """Whether a TSV has quotes, and all of them are CSV's. In most corpora they are part of the text."""
    if not any('"' in line for line in read_lines(file, encoding)):
        return False
    first = take_sample(read_lines(file, encoding), len)
    tabs = usual_width(list(enumerate(line.split("\t") for line in first))) - 1
    lines, copies = itertools.tee(read_lines(file, encoding))
    reader, done = _csv_reader(lines, "\t", strict=True), 0
    try:
        for cells in reader:
            row, done = list(itertools.islice(copies, reader.line_num - done)), reader.line_num
            if len(row) > 1 and min(row[0].count("\t"), row[-1].count("\t")) >= tabs:
                return False  # these are whole rows, which two lone quotes would join
            written = "\n".join(row).replace("\r", _STRAY_CR)
            if any(cell.replace('"', '""') not in written for cell in cells):
                return False  # a quote inside a cell is not doubled
    except csv.Error:
        return False
    return True


def _without_errors(rows: Iterable[RawPair], report: Report) -> Iterator[RawPair]:
    """The rows in which no formula has failed. Excel takes text that starts with - or = for one."""
    for row in rows:
        if _ERROR.fullmatch(row[0]) or _ERROR.fullmatch(row[1]):
            report.skip("a spreadsheet's error value", Pair(*row))
        else:
            yield row


class Workbook:
    """An Excel workbook: every visible sheet that has a header, or else the only sheet that has a table."""

    kind = "XLSX"

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        self._file = file
        with self._open() as book:
            self._titles = [sheet.title for sheet in book.worksheets]
            samples = {
                sheet.title: columns.first_rows(_sheet_records(sheet))
                for sheet in book.worksheets
                if sheet.sheet_state == "visible"
            }
            self._layouts = {
                title: columns.with_row_languages(str(file), layout, partial(_sheet_records, book[title]))
                for title, layout in self._choose_sheets(samples, options).items()
            }
        first = next(iter(self._layouts.values()))
        self.languages, self.by_row = first.languages, first.by_row

    def rows(self, report: Report) -> Iterator[RawPair]:
        if unread := [title for title in self._titles if title not in self._layouts]:
            report.note(f"Sheets read: {listing(self._layouts)}. Not read: {listing(unread)}.")
        with self._open() as book:
            for title, layout in self._layouts.items():
                rows = columns.table_rows(_sheet_records(book[title]), layout, report, delimited=False)
                yield from _without_errors(rows, report)

    def _choose_sheets(
        self, samples: dict[str, list[Record]], options: ReadOptions
    ) -> dict[str, TableLayout]:
        titles = [
            title for title, sample in samples.items() if columns.find_header(sample, options) is not None
        ]
        if not titles:
            titles = [title for title, sample in samples.items() if _is_table(sample)]
            if len(titles) > 1:
                raise UserError(
                    f"{self._file} has several sheets and no header on any: {listing(titles)}. "
                    "Put a header such as `source` and `target` on the sheets to read."
                )
        if not titles:
            raise UserError(
                f"{self._file} has no visible sheet with two columns of text. "
                "Put the source in one column and the target in the next."
            )
        layouts: dict[str, TableLayout] = {}
        refusals = []
        given, chosen = options, bool(options.languages)
        for title in titles:
            try:
                layouts[title] = columns.find_layout(
                    f"{self._file}, sheet {title!r}", samples[title], options
                )
            except UserError as refusal:
                if not chosen:
                    self._refuse_several({title: samples[title] for title in titles}, given)
                    raise
                refusals.append(refusal)  # this sheet is for other languages
            else:  # the first sheet sets the direction
                options = replace(options, languages=layouts[title].languages)
        if not layouts:
            raise refusals[0]
        return layouts

    def _refuse_several(self, samples: dict[str, list[Record]], options: ReadOptions) -> None:
        """Raise `SeveralLanguages` if the sheets have more than two languages among them."""
        units: list[Sequence[str]] = []
        for title, sample in samples.items():
            try:
                languages = columns.find_layout(f"{self._file}, sheet {title!r}", sample, options).languages
            except SeveralLanguages as several:
                units.append(several.tags)
                continue
            if not languages:  # a sheet with no languages would be read for every direction
                return
            units.append(whole_tags(languages))
        if len({tag for unit in units for tag in unit}) > 2:
            only_languages(self._file, units, units[0][0])

    @contextmanager
    def _open(self) -> Iterator[Any]:
        import openpyxl

        # openpyxl's warnings are about styles and other things that we do not read.
        warnings.filterwarnings("ignore", category=UserWarning, module=r"openpyxl\.")
        with ExitStack() as stack:
            # zipfile must seek, so make a copy: the workbook may itself be compressed or in a zip.
            stream = stack.enter_context(tempfile.SpooledTemporaryFile(_WORKBOOK_IN_MEMORY))
            for chunk in self._file.chunks():
                stream.write(chunk)
            try:
                archive = stack.enter_context(zipfile.ZipFile(stream))
                entries = archive.infolist()
                check_expansion(self._file, stream.seek(0, 2), sum(entry.file_size for entry in entries))
                _check_cells(self._file, archive)
                # With defusedxml installed, openpyxl refuses XML entities, which can expand without bound.
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
                stack.callback(book.close)
                yield book
            except UserError:
                raise
            except Exception as error:  # openpyxl has no error of its own: a bad file can raise anything
                cause = error.__cause__ or error
                if isinstance(cause, EntitiesForbidden):
                    problem = f"it declares the XML entity {cause.name!r:.40}"
                else:
                    problem = f"{cause!s:.100}"
                raise UserError(
                    f"{self._file} is not a readable workbook ({problem}). "
                    "Open it in a spreadsheet program and save it again as .xlsx."
                ) from None


def _check_cells(name: object, workbook: zipfile.ZipFile) -> None:
    """Refuse a workbook with far more cells or other elements than its size suggests, before it is parsed."""
    remedy = "Copy the two columns into a new workbook, or save them as CSV."
    allowance = _TAGS_ALWAYS_ALLOWED
    for entry in workbook.infolist():
        tags = cells = 0  # in this part, and in its current row
        with workbook.open(entry) as part:
            while chunk := part.read(_CHUNK):
                for index, row in enumerate(chunk.split(b"</row>")):
                    cells = (0 if index else cells) + sum(map(row.count, (b"<c ", b"<c>", b"<c/")))
                    if cells > _MAX_ROW_CELLS and "worksheets/" in entry.filename:
                        raise UserError(
                            f"{name} has a row of more than the limit of {_MAX_ROW_CELLS:,} cells. {remedy}"
                        )
                tags += chunk.count(b"<")
        allowance -= max(tags - _MAX_TAGS_PER_BYTE * entry.compress_size, 0)
        if allowance < 0:
            raise UserError(
                f"{name} has {tags:,} XML tags in {entry.compress_size:,} bytes, more than the limit of "
                f"{_MAX_TAGS_PER_BYTE} a byte. {remedy}"
            )


def _is_table(sample: list[Record]) -> bool:
    wide = sum(columns.is_wide(cells) for _, cells in sample)
    return wide > 0 and 2 * wide >= len(sample)


def _sheet_records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # many programs record a wrong size, which would cut the sheet short
    for number, row in enumerate(itertools.islice(sheet.iter_rows(), _EXCEL_ROWS), 1):
        # A formatted but empty cell far to the right does not widen the table.
        yield number, [_cell_text(cell) for cell in row[: columns.MAX_COLUMNS]]


def _cell_text(cell: Any) -> str:
    """The text of a cell, much as Excel shows it."""
    match cell.value:
        case None:
            return ""
        case str(text):
            return text.replace("_x000D_", "\r").replace("\r\n", "\n")
        case bool(truth):
            return str(truth).upper()
        case int() | float() as number:
            pattern = re.fullmatch(r"(0+(?:\.(0+))?)(%?)", cell.number_format)  # 000, 0.00 or 0%
            if not pattern:
                return f"{number:.15g}"
            digits, decimals, percent = pattern.groups("")
            return f"{number * 100 if percent else number:0{len(digits)}.{len(decimals)}f}{percent}"
        case datetime.datetime() as moment:
            return str(moment).removesuffix(" 00:00:00")
        case other:
            return str(other)


class JsonLines:
    """Flat records, or Hugging Face's {"translation": {"en": ..., "de": ...}}. The keys are the header."""

    kind = "JSON Lines"

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        self._file, self._encoding = file, options.encoding
        sample = take_sample((record for _, record in self._records()), lambda record: len(str(record)))
        # The order of the keys can set the direction, so take it from a record that has them all.
        fullest_first = sorted(sample, key=len, reverse=True)
        keys = list(dict.fromkeys(key for record in fullest_first for key in record))
        self._keys, layout = keys, columns.find_key_layout(str(file), keys, sample, options)
        self._layout = columns.with_row_languages(str(file), layout, self._cells, keys)
        self.languages, self.by_row = layout.languages, self._layout.by_row

    def rows(self, report: Report) -> Iterator[RawPair]:
        if self._layout.note:
            report.note(self._layout.note)
        for line, cells in self._cells():
            source, target = cells[self._layout.source], cells[self._layout.target]
            if not (source.strip() and target.strip()):
                report.skip("source or target missing", Pair(source, target, line))
            elif _SURROGATE.search(source) or _SURROGATE.search(target):
                report.skip("half a character, in a \\u escape", Pair(source, target, line))
            elif pair := columns.in_direction(self._layout, cells, line, report):
                yield pair

    def _cells(self) -> Iterator[Record]:
        return ((line, [record.get(key, "") for key in self._keys]) for line, record in self._records())

    def _records(self) -> Iterator[tuple[int, dict[str, str]]]:
        """The text fields of each line, under keys in lower case."""
        for number, line in enumerate(read_lines(self._file, self._encoding), 1):
            if not line.strip():
                continue
            record = self._decode(line, number)
            if isinstance(record, list) and all(isinstance(item, str) for item in record):
                record = {str(place): item for place, item in enumerate(record, 1)}
            if not isinstance(record, dict):
                raise self._malformed(number, "not one object")
            if isinstance(record.get("translation"), dict):
                record = record["translation"]
            yield number, {key.lower(): value for key, value in record.items() if isinstance(value, str)}

    def _decode(self, line: str, number: int) -> object:
        if line.count("{") + line.count("[") > MAX_DEPTH:
            steps = (_DEPTH_CHANGE.get(token, 0) for token in _STRING_OR_BRACKET.findall(line))
            if any(depth > MAX_DEPTH for depth in itertools.accumulate(steps)):
                raise self._malformed(number, f"nested deeper than the limit of {MAX_DEPTH} levels")
        try:
            return _DECODER.decode(line)
        except json.JSONDecodeError as error:
            raise self._malformed(number, f"not valid JSON ({error.msg}, column {error.colno})") from None

    def _malformed(self, number: int, problem: str) -> UserError:
        return UserError(
            f"{self._file}, line {number}: {problem}. JSON Lines has one whole object on each line, with "
            "nothing between them; `jq -c '.[]'` converts a JSON array."
        )
