"""What spreadsheets leave in a table that is no text: error values, and cells without number."""

import re
import zipfile
from collections.abc import Iterable, Iterator

from keras_transformer.data.readers.report import Pair, Report, Row
from keras_transformer.errors import UserError

MAX_ROW_CELLS = 16_384  # as in Excel
# A reader makes an object of every XML element. Real sheets have about one for each byte that they take in
# the file, and the limit on expansion alone would allow sixty.
_MAX_TAGS_PER_BYTE = 20
_TAGS_ALWAYS_ALLOWED = 100_000
_CHUNK = 1 << 20  # bytes

# A CSV has them in the language of the program that saved it.
_ERROR_NAMES = (
    "NULL|DIV/0|VALUE|REF|NAME|NUM|SPILL|CALC|FIELD|BLOCKED|CONNECT|BUSY|UNKNOWN|PYTHON|ERROR|"
    "WERT|BEZUG|ZAHL|ÜBERLAUF|NUL|VALEUR|NOM|NOMBRE|NULO|VALOR|NOME|NÚM|NULLO|VALORE|RIF|"
    "LEEG|DEEL/0|DELING.DOOR.0|WAARDE|VERW|NAAM|GETAL|ZERO|DZIEL/0|ARG|ADR|NAZWA|LICZBA|"
    "ПУСТО|ДЕЛ/0|ЗНАЧ|ССЫЛКА|ИМЯ|ЧИСЛО"
)
_ERROR = re.compile(rf"\s*(?:#[¡¿]?(?:{_ERROR_NAMES})[!?]|#(?:N/[ABD]!?|NV|Н/Д|GETTING_DATA)|Err:5\d\d)\s*")


def without_errors(rows: Iterable[Row], report: Report) -> Iterator[Row]:
    """The rows in which no formula has failed. Text that starts with - or = is easily taken for one."""
    for row in rows:
        if _ERROR.fullmatch(row[0]) or _ERROR.fullmatch(row[1]):
            report.skip("a spreadsheet's error value", Pair(*row))
        else:
            yield row


def check_cells(name: object, workbook: zipfile.ZipFile) -> None:
    """Refuse a workbook with far more cells or other elements than its size suggests, before it is parsed."""
    remedy = "Copy the two columns into a new workbook, or save them as CSV."
    allowance = _TAGS_ALWAYS_ALLOWED
    for entry in workbook.infolist():
        tags = cells = 0  # in this part, and in its current row
        with workbook.open(entry) as part:
            while chunk := part.read(_CHUNK):
                for index, row in enumerate(chunk.split(b"</row>")):
                    cells = (0 if index else cells) + sum(map(row.count, (b"<c ", b"<c>", b"<c/")))
                    if cells > MAX_ROW_CELLS and "worksheets/" in entry.filename:
                        raise UserError(
                            f"{name} has a row of more than the limit of {MAX_ROW_CELLS:,} cells. {remedy}"
                        )
                tags += chunk.count(b"<")
        allowance -= max(tags - _MAX_TAGS_PER_BYTE * entry.compress_size, 0)
        if allowance < 0:
            raise UserError(
                f"{name} has {tags:,} XML tags in {entry.compress_size:,} bytes, more than the limit of "
                f"{_MAX_TAGS_PER_BYTE} a byte. {remedy}"
            )
