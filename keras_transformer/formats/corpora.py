"""Telling a corpus file's format, by its content first and its name second."""

import re
from collections.abc import Callable

from keras_transformer.errors import UserError
from keras_transformer.formats.base import Options, Reader
from keras_transformer.formats.delimited import DelimitedText, find_separator
from keras_transformer.formats.files import InputFile, sniff
from keras_transformer.formats.gettext import looks_like_catalogue
from keras_transformer.formats.jsonl import JsonLines
from keras_transformer.formats.po import Catalogue
from keras_transformer.formats.translation_memory import Tmx, Xliff
from keras_transformer.formats.xlsx import Workbook
from keras_transformer.formats.zipped import ZippedText

_Format = Callable[[InputFile, Options], Reader]
_BY_SUFFIX: dict[str, _Format] = {
    ".tmx": Tmx,
    ".xlf": Xliff,
    ".xliff": Xliff,
    ".po": Catalogue,
    ".pot": Catalogue,
    ".json": JsonLines,
    ".jsonl": JsonLines,
    ".ndjson": JsonLines,
}
_ROOT = re.compile(r"<(?:\w+:)?(tmx|xliff)[\s>]")


def open_file(file: InputFile, options: Options) -> Reader:
    file, reader = _identify(file)
    if reader is None:
        raise UserError(f"{file} is empty. Check that it was saved or exported in full.")
    return reader(file, options)


def is_plain_text(file: InputFile, encoding: str | None) -> bool:
    """Whether `file` is running text in one language, not a corpus."""
    file, reader = _identify(file)
    if reader is not DelimitedText:
        return reader is None
    separator = find_separator(file, Options(encoding=encoding))
    return separator is None or (separator != "\t" and file.suffix not in (".csv", ".tsv"))


def _identify(file: InputFile) -> tuple[InputFile, _Format | None]:
    if file.is_zip():
        if file.suffix in (".xlsx", ".xlsm"):
            return file, Workbook
        if file.member:
            raise UserError(f"{file} is a zip inside a zip. Unpack the outer one.")
        members = file.members()
        names = {member.member for member in members}
        if "xl/workbook.xml" in names:
            return file, Workbook
        if names & {"content.xml", "word/document.xml"}:
            raise UserError(f"{file} is an OpenDocument or Word file. Save its table as .xlsx or .csv.")
        return _identify(members[0]) if len(members) == 1 else (file, ZippedText)
    if not any(sniff(chunk).strip() for chunk in file.chunks()):
        return file, None
    text = sniff(file.head()).lstrip()
    if text.startswith("<") and (root := _ROOT.search(text)):
        return file, Tmx if root[1] == "tmx" else Xliff
    if text.lower().startswith(("<?xml", "<!doctype", "<html")):
        raise UserError(f"{file} is XML or HTML, but neither TMX nor XLIFF. Export it as one of those.")
    if file.suffix in _BY_SUFFIX:
        return file, _BY_SUFFIX[file.suffix]
    if re.match(r'(\[\s*)?\{\s*"', text):
        return file, JsonLines
    if text.startswith(("#", "msg")) and looks_like_catalogue(text):
        return file, Catalogue
    return file, DelimitedText
