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
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from defusedxml import EntitiesForbidden

from keras_transformer.data.readers import columns
from keras_transformer.data.readers.columns import Record, TableLayout, take_sample, usual_width
from keras_transformer.data.readers.report import Pair, ReadOptions, Report, Row
from keras_transformer.data.readers.spreadsheets import check_cells, without_errors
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

_SEPARATORS = "\t;,"
_SAMPLE_LINES = 2000
_STRAY_CR = "\ud800"  # stands in for a CR inside a line, which `csv` would take for the end of a row
_QUOTED_CELL = re.compile(r'(?<![^\t])"((?:[^"]++|"")*+)"(?![^\t])')  # from tab to tab
_EXCEL_ROWS = 1 << 20
_WORKBOOK_IN_MEMORY = 32 << 20  # bytes
# Numbers stay as they were written. Raw tabs and CRs in strings are not valid JSON, but are unambiguous.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]')
_DEPTH_CHANGE = {"[": 1, "{": 1, "]": -1, "}": -1}
_SURROGATE = re.compile("[\ud800-\udfff]")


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
        self._layout = columns.find_layout(str(file), columns.first_rows(self._records()), options)
        self.languages = self._layout.languages

    def rows(self, report: Report) -> Iterator[Row]:
        rows = columns.table_rows(self._records(), self._layout, report, delimited=True)
        return without_errors(rows, report)

    def _records(self) -> Iterator[Record]:
        lines = read_lines(self._file, self._encoding)
        if self._quoted:
            return _csv_records(lines, self._separator, self._file)
        return ((number, line.split("\t")) for number, line in enumerate(lines, 1))


def find_separator(file: InputFile, options: ReadOptions) -> str | None:
    """The separator that gives a header, or else the most rows of one width. None for running text.

    `csv.Sniffer` gives up on a table with a title, and takes the commas of sentences for separators.
    """
    lines = take_sample(read_lines(file, options.encoding), len, _SAMPLE_LINES)
    text = "\n".join(lines)
    ranks = {}
    for separator in _SEPARATORS:
        sample = _sample(lines, separator)
        if not usual_width(sample):
            continue
        has_header = columns.find_header(sample, options) is not None
        if has_header or _is_delimited(sample, separator, file.suffix):
            share = _regular_rows(sample, separator) / len(sample)
            if separator != "\t" and 2 * text.count(f"{separator} ") > text.count(separator):
                share -= 0.2  # a space mostly follows, as it does punctuation
            ranks[separator] = has_header, round(share, 2)
    return max(ranks, key=ranks.__getitem__, default=None)


def _is_delimited(sample: list[Record], separator: str, suffix: str) -> bool:
    """Whether rows with no header are a table. Sentences have commas too, so those need two signs of one."""
    if separator == "\t":
        return 2 * _regular_rows(sample, separator) >= len(sample)
    titles = len(list(itertools.takewhile(lambda record: len(record[1]) < 2, sample[:5])))
    body = len(sample) - titles
    share = _regular_rows(sample, separator) / body
    spaced = [cells[1].startswith(" ") for _, cells in sample if len(cells) > 1]
    signs = [share >= 0.9 and body > titles, 2 * sum(spaced) < len(spaced), suffix in TABLE_SUFFIXES]
    return share >= 0.5 and sum(signs) >= 2


def _regular_rows(sample: list[Record], separator: str) -> int:
    """How many rows have the usual number of cells. In a TSV, any number from two is regular."""
    width = usual_width(sample)
    return sum(len(cells) > 1 if separator == "\t" else len(cells) == width for _, cells in sample)


def _sample(lines: list[str], separator: str) -> list[Record]:
    """The first rows if `separator` is the right one. A row that is no valid CSV is split plainly."""
    sample: list[Record] = []
    start = 0
    while start < len(lines) and len(sample) < columns.SAMPLE_ROWS:
        cells, length = lines[start].split(separator), 1
        if '"' in lines[start]:
            reader = _csv_reader(lines[start : start + 50], separator, skip_space=False)
            with suppress(csv.Error):
                cells, length = next(reader), reader.line_num
        if columns.is_filled(cells):
            sample.append((start + 1, cells))
        start += length
    return sample


def _csv_reader(lines: Iterable[str], separator: str, *, skip_space: bool) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    ended = (line.replace("\r", _STRAY_CR) + "\n" for line in lines)
    return csv.reader(ended, delimiter=separator, strict=True, skipinitialspace=skip_space)


def _csv_records(lines: Iterable[str], separator: str, file: InputFile) -> Iterator[Record]:
    reader = _csv_reader(lines, separator, skip_space=True)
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
    """Whether a TSV's quotes are a spreadsheet's, or part of the text as in most corpora.

    They are a spreadsheet's only if all of them, in the whole file, are where a spreadsheet puts them.
    """
    first = enumerate(take_sample(read_lines(file, encoding), len))
    width = usual_width([(number, line.split("\t")) for number, line in first])
    lines = read_lines(file, encoding)
    any_quote = needed = needless = bare_text = bare_comma = False
    for line in lines:
        bare = line  # the row without its quoted cells
        if '"' in line:
            any_quote = True
            record = _quoted_record(line, lines, width)
            if record is None:
                return False
            quoted, bare = record
            needed = needed or any(re.search('["\t\n\r]', cell) for cell in quoted)
            needless = needless or any("," not in cell for cell in quoted)
        bare_comma = bare_comma or "," in bare
        bare_text = bare_text or ("\t" in line and any(map(str.isalpha, bare)))
    # Where no cell needs its quotes, they must follow a program's habit: some quote every cell of text,
    # and Excel quotes exactly the cells that have a comma.
    return any_quote and (needed or not bare_text or not (needless or bare_comma))


def _quoted_record(line: str, lines: Iterator[str], width: int) -> tuple[list[str], str] | None:
    """The quoted cells of the row that starts at `line`, and the rest of it. None if badly quoted."""
    taken, size, open_quote = [line], len(line), line.count('"') % 2
    while open_quote:
        more = next(lines, None)
        if more is None or (size := size + len(more) + 1) > MAX_LINE:
            return None
        taken.append(more)
        open_quote ^= more.count('"') % 2
    if len(taken) > 1 and min(line.count("\t"), taken[-1].count("\t")) >= width - 1:
        return None  # whole rows, each with a lone quote
    text = "\n".join(taken)
    bare = _QUOTED_CELL.sub("", text)
    return None if '"' in bare else (_QUOTED_CELL.findall(text), bare)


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
        self._layouts = self._choose_sheets(samples, options)
        self.languages = next(iter(self._layouts.values())).languages

    def rows(self, report: Report) -> Iterator[Row]:
        if unread := [title for title in self._titles if title not in self._layouts]:
            report.note(f"Sheets read: {listing(self._layouts)}. Not read: {listing(unread)}.")
        with self._open() as book:
            for title, layout in self._layouts.items():
                rows = columns.table_rows(_sheet_records(book[title]), layout, report, delimited=False)
                yield from without_errors(rows, report)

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
                refusals.append(refusal)  # a sheet for other languages
            else:  # the first sheet sets the direction
                options = replace(options, languages=layouts[title].languages)
        if not layouts:
            raise refusals[0]
        return layouts

    def _refuse_several(self, samples: dict[str, list[Record]], options: ReadOptions) -> None:
        """Sheets that differ in their languages are together a file of several."""
        units: list[Sequence[str]] = []
        for title, sample in samples.items():
            try:
                languages = columns.find_layout(f"{self._file}, sheet {title!r}", sample, options).languages
            except SeveralLanguages as several:
                units.append(several.tags)
                continue
            if not languages:  # it would be read as every one of the directions
                return
            units.append(whole_tags(languages))
        if len({tag for unit in units for tag in unit}) > 2:
            only_languages(self._file, units, units[0][0])

    @contextmanager
    def _open(self) -> Iterator[Any]:
        import openpyxl

        # Its warnings are about styles and other things that we do not read.
        warnings.filterwarnings("ignore", category=UserWarning, module=r"openpyxl\.")
        with ExitStack() as stack:
            # A copy that can seek, since the workbook may itself be compressed or in a zip.
            stream = stack.enter_context(tempfile.SpooledTemporaryFile(_WORKBOOK_IN_MEMORY))
            for chunk in self._file.chunks():
                stream.write(chunk)
            try:
                archive = stack.enter_context(zipfile.ZipFile(stream))
                entries = archive.infolist()
                check_expansion(self._file, stream.seek(0, 2), sum(entry.file_size for entry in entries))
                check_cells(self._file, archive)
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


def _is_table(sample: list[Record]) -> bool:
    wide = sum(columns.is_wide(cells) for _, cells in sample)
    return wide > 0 and 2 * wide >= len(sample)


def _sheet_records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # many programs record a wrong size, which would cut the sheet short
    for number, row in enumerate(itertools.islice(sheet.iter_rows(), _EXCEL_ROWS), 1):
        # A formatted but empty cell far to the right does not widen the table.
        yield number, [_cell_text(cell) for cell in row[: columns.MAX_COLUMNS]]


def _cell_text(cell: Any) -> str:
    """A cell much as Excel shows it."""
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
        self._layout = columns.find_key_layout(str(file), keys, sample, options)
        self._keys = keys[self._layout.source], keys[self._layout.target]
        self.languages = self._layout.languages

    def rows(self, report: Report) -> Iterator[Row]:
        if self._layout.note:
            report.note(self._layout.note)
        for line, record in self._records():
            source, target = record.get(self._keys[0], ""), record.get(self._keys[1], "")
            if not (source.strip() and target.strip()):
                report.skip("source or target missing", Pair(source, target, line))
            elif _SURROGATE.search(source) or _SURROGATE.search(target):
                report.skip("half a character, in a \\u escape", Pair(source, target, line))
            else:
                yield source, target, line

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
