"""Excel workbooks."""

import datetime
import itertools
import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import IO, Any
from xml.parsers import expat

from keras_transformer.errors import UserError
from keras_transformer.formats.base import Options, Row
from keras_transformer.formats.choices import listing
from keras_transformer.formats.files import InputFile, check_expansion
from keras_transformer.formats.report import Report
from keras_transformer.formats.table import (
    MAX_COLUMNS,
    Layout,
    Record,
    find_header,
    find_layout,
    first_rows,
    table_rows,
)

_EXCEL_ROWS = 1 << 20


class Workbook:
    """Every visible sheet that has a header, or else the only sheet that has a table."""

    kind = "XLSX"

    def __init__(self, file: InputFile, options: Options) -> None:
        self._file = file
        with self._open() as book:
            self._titles = [sheet.title for sheet in book.worksheets]
            samples = {
                sheet.title: first_rows(_records(sheet))
                for sheet in book.worksheets
                if sheet.sheet_state == "visible"
            }
        self._layouts = self._choose_sheets(samples, options)
        self.languages = next(iter(self._layouts.values())).columns.languages

    def rows(self, report: Report) -> Iterator[Row]:
        if unread := [title for title in self._titles if title not in self._layouts]:
            report.note(f"Sheets read: {listing(self._layouts)}. Not read: {listing(unread)}.")
        with self._open() as book:
            for title, layout in self._layouts.items():
                yield from table_rows(_records(book[title]), layout, report, delimited=False)

    def _choose_sheets(self, samples: dict[str, list[Record]], options: Options) -> dict[str, Layout]:
        titles = [title for title, sample in samples.items() if find_header(sample, options) is not None]
        if not titles:
            titles = [title for title, sample in samples.items() if _is_table(sample)]
            if len(titles) > 1:
                raise UserError(
                    f"{self._file} has several sheets and no header on any: {listing(titles)}. "
                    "Put a header such as `source` and `target` on the sheets to read."
                )
        layouts: dict[str, Layout] = {}
        refusals = []
        chosen = bool(options.languages)
        for title in titles:
            try:
                layouts[title] = find_layout(f"{self._file}, sheet {title!r}", samples[title], options)
            except UserError as refusal:
                if not chosen:
                    raise
                refusals.append(refusal)  # a sheet for other languages
            else:
                options = replace(options, languages=layouts[title].columns.languages)
        if not layouts:
            if refusals:
                raise refusals[0]
            raise UserError(
                f"{self._file} has no visible sheet with two columns of text. "
                "Put the source in one column and the target in the next."
            )
        return layouts

    @contextmanager
    def _open(self) -> Iterator[Any]:
        import openpyxl

        # Its warnings are about styles and other things that we do not read.
        warnings.filterwarnings("ignore", category=UserWarning, module=r"openpyxl\.")
        with ExitStack() as stack:
            stream = stack.enter_context(self._seekable())
            try:
                archive = stack.enter_context(zipfile.ZipFile(stream))
                entries = archive.infolist()
                check_expansion(self._file, stream.seek(0, 2), sum(entry.file_size for entry in entries))
                for entry in entries:
                    with archive.open(entry) as part:
                        _refuse_entities(part)
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
                stack.callback(book.close)
                yield book
            except UserError:
                raise
            except Exception as error:  # openpyxl has no error of its own: a bad file can raise anything
                raise UserError(
                    f"{self._file} is not a readable workbook ({error!s:.100}). "
                    "Open it in a spreadsheet program and save it again as .xlsx."
                ) from None

    @contextmanager
    def _seekable(self) -> Iterator[IO[bytes]]:
        with self._file.path.open("rb") as stream:
            if not self._file.member and stream.read(2) == b"PK":
                yield stream
                return
        with tempfile.TemporaryFile() as copy:
            copy.writelines(self._file.chunks())
            yield copy


def _refuse_entities(part: IO[bytes]) -> None:
    """openpyxl expands them, unless defusedxml happens to be installed. No spreadsheet program writes any."""

    def refuse(name: str, *_: object) -> None:
        raise ValueError(f"it declares the XML entity {name!r}")

    elements: list[str] = []
    parser = expat.ParserCreate()
    parser.EntityDeclHandler = refuse
    parser.StartElementHandler = lambda name, _: elements.append(name)
    with suppress(expat.ExpatError):  # a picture, say
        while not elements and (data := part.read(1 << 14)):  # declarations precede the first element
            parser.Parse(data)


def _is_table(sample: list[Record]) -> bool:
    wide = sum(sum(bool(cell.strip()) for cell in cells) > 1 for _, cells in sample)
    return wide > 0 and 2 * wide >= len(sample)


def _records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # many programs record a wrong size, which would cut the sheet short
    for number, row in enumerate(itertools.islice(sheet.iter_rows(), _EXCEL_ROWS), 1):
        # A formatted but empty cell far to the right does not widen the table.
        yield number, [_text(cell) for cell in row[:MAX_COLUMNS]]


def _text(cell: Any) -> str:
    """A cell much as Excel shows it."""
    match cell.value:
        case None:
            return ""
        case str(text):
            return text.replace("_x000D_", "\r").replace("\r\n", "\n")
        case bool(truth):
            return str(truth).upper()
        case int() | float() as number:
            shown = re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format)
            if not shown:
                return f"{number:.15g}"
            digits, decimals, percent = (len(part or "") for part in shown.groups())
            width = digits + decimals + bool(decimals)
            return f"{number * 100**percent:0{width}.{decimals}f}{shown[3]}"
        case datetime.datetime() as moment:
            return str(moment).removesuffix(" 00:00:00")
        case other:
            return str(other)
