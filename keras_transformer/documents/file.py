"""Recognises a document's format, opens it, and writes it back with the same line ends."""

import codecs
import itertools
import re
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any

from keras_transformer.documents.formats.subtitles import TIMING
from keras_transformer.documents.limits import check_markup, within_length
from keras_transformer.documents.segments import DeclaredLanguages, Document, Marked
from keras_transformer.errors import UserError
from keras_transformer.files.gettext import declared_charset, looks_like_catalogue
from keras_transformer.files.reading import BYTE_ORDER_MARKS, decode, line_batches, line_end, preview
from keras_transformer.languages.tags import Languages

KINDS = {
    **dict.fromkeys([".html", ".htm", ".xhtml"], "HTML"),
    **dict.fromkeys([".md", ".markdown", ".mdx"], "Markdown"),
    **dict.fromkeys([".json", ".arb"], "JSON"),
    **dict.fromkeys([".xlf", ".xliff"], "XLIFF"),
    ".docx": "DOCX",
    ".srt": "SRT",
    ".vtt": "WebVTT",
    **dict.fromkeys([".po", ".pot"], "PO"),
}
PLAIN = (".txt", ".text")
STATE_NO_LANGUAGE = ("SRT", "WebVTT", "Markdown")
# Each module is imported on first use, with its library, to keep the start quick.
_CLASSES = {
    "HTML": ("html", "HtmlDocument"),
    "Markdown": ("markdown", "MarkdownDocument"),
    "JSON": ("messages", "JsonDocument"),
    "XLIFF": ("xliff", "XliffDocument"),
    "DOCX": ("docx", "DocxDocument"),
    "PO": ("gettext", "PoDocument"),
    "SRT": ("subtitles", "SrtDocument"),
    "WebVTT": ("subtitles", "WebVttDocument"),
}
_READ_AS_BYTES = ("XLIFF", "DOCX")

# For each suffix that is refused, what the file is and what to do with it. Suffixes that are also common
# language codes (.cs, .pl, .sh) are left out, because corpora are named that way.
_CONVERT = "Convert it to XLIFF, PO or JSON"
_REFUSED_TEXT = {
    "xml svg resx resw plist dita ditamap xsl xslt rss sgm sgml ttml dfxp": ("XML", _CONVERT),
    "tmx tbx": ("a translation memory or term base", "It is for training or for --glossary"),
    "sdlxliff mqxliff mxliff": ("a translation tool's own XLIFF", "Export it as standard XLIFF"),
    "yaml yml toml ini cfg conf properties strings stringsdict xcstrings ftl rc": (
        "a file of keys and values",
        _CONVERT,
    ),
    "jsonl ndjson json5 jsonc ipynb": ("not plain JSON", _CONVERT),
    "csv tsv": ("a table", "Save the column to translate as a text file"),
    "tex ltx bib rst adoc asciidoc org textile rmd qmd rtf": (
        "in a markup language that is not supported",
        "Convert it to Markdown, HTML or DOCX",
    ),
    "ass ssa sub sbv smi lrc": ("in a subtitle format that is not supported", "Convert it to SRT or WebVTT"),
    "eml mht mhtml": ("a mail or web archive", "Save it as HTML"),
    "py js mjs cjs jsx ts tsx vue svelte java kt c h cc cpp hpp go rs rb php swift lua sql css scss bat ps1 "
    "bash jsp aspx erb hbs j2 jinja twig": ("source code", "Extract its messages to PO, XLIFF or JSON"),
}
_REFUSED_BINARY = {
    "doc dot docm dotx odt ott fodt pages epub pdf": ("in a format that is not supported", "Save it as DOCX"),
    "xlsx xlsm xls ods numbers": ("a spreadsheet", "Save the column to translate as a text file"),
    "pptx ppt odp": ("a presentation", "Save its text as DOCX or plain text"),
    "zip": ("an archive", "Unpack it, and name the folder"),
}
_AS_TEXT = ", or rename it to end in .txt to translate each line as plain text"
_REFUSED = {
    f".{suffix}": f"{what}. {remedy}{ending}"
    for table, ending in ((_REFUSED_TEXT, _AS_TEXT), (_REFUSED_BINARY, ""))
    for suffixes, (what, remedy) in table.items()
    for suffix in suffixes.split()
}
_PROLOGUE = r"(?:<\?xml[^>]*>\s*)?(?:<!--.*?-->\s*|<!DOCTYPE\s+(?!html)[^>]*>\s*)*+"
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
# If a file's name says nothing, its beginning is matched against these to find the suffix it should have.
_BEGINNINGS = {
    rf"{_PROLOGUE}<(?:\w+:)?xliff[\s>]": ".xlf",
    rf"{_PROLOGUE}<(?:!DOCTYPE\s+html|html[\s>]|(head|body|div|p|h[1-6]|[ou]l|table)[\s>].*</\1>)": ".html",
    rf"\{{\s*{_STRING}\s*:|\[\s*(?:\{{\s*{_STRING}\s*:|{_STRING}\s*,\s*\")": ".json",
    rf"{_PROLOGUE}<tmx[\s>]": ".tmx",
    r"<\?xml\s|<(?:svg|resources)[\s>]": ".xml",
    r"%PDF-\d": ".pdf",
    r"\{\\rtf\d|\\documentclass\b": ".tex",
    r"%YAML\s": ".yaml",
    r"\[Script Info\]": ".ass",
    r"#! ?/|<\?php|using System[\w.]*;": ".py",
}


class DocumentFile:
    """A document's content, with its line ends and byte-order mark for writing it back."""

    def __init__(
        self, kind: str, content: str | bytes, name: object, mark: str = "", end: str = "\n"
    ) -> None:
        self.kind, self.name = kind, name
        self.content, self._mark, self._line_end = content, mark, end

    @classmethod
    def read(
        cls, kind: str, chunks: Iterable[bytes], name: object, encoding: str | None = None
    ) -> "DocumentFile":
        """Read a file of the `kind` that `document_kind` returned."""
        if kind in _READ_AS_BYTES:
            return cls(kind, b"".join(within_length(kind, chunks, name)), name)
        chunks = iter(chunks)
        head = next(chunks, b"")
        declared = declared_charset(head) if kind == "PO" else None
        decoded = decode(itertools.chain([head], chunks), name, encoding, declared)
        pieces = within_length(kind, decoded, name)
        lines = list(itertools.chain.from_iterable(line_batches(pieces, name)))
        if pieces and pieces[-1].endswith(("\n", "\r")):
            lines.append("")
        # Players and browsers may need the mark to see UTF-8. gettext refuses it, and JSON must not gain it.
        marks = {"PO": (), "JSON": (codecs.BOM_UTF8,)}.get(kind, BYTE_ORDER_MARKS)
        mark = "\ufeff" if head.startswith(marks) else ""
        return cls(kind, "\n".join(lines), name, mark, line_end("".join(pieces[:2])))

    @classmethod
    def from_text(cls, kind: str, text: str, name: object) -> "DocumentFile":
        within_length(kind, [text], name)
        mark = "\ufeff" if text.startswith("\ufeff") else ""
        return cls(kind, re.sub("\r\n?", "\n", text.removeprefix(mark)), name, mark, line_end(text))

    def with_content(self, content: str | bytes, name: object) -> "DocumentFile":
        """Another document, which is written as this one is."""
        return DocumentFile(self.kind, content, name, self._mark, self._line_end)

    def open(self, languages: Languages | None = None) -> Document:
        """Parse the document for a model with these `languages`. A damaged document is refused."""
        return self._format()(self.content, self.name, languages)

    def stated(self) -> DeclaredLanguages:
        return self._format().stated(self.content, self.name)

    def _format(self) -> Any:
        """The class that parses the content, once that is known to fit in memory."""
        check_markup(self.kind, self.content, self.name)
        module, name = _CLASSES[self.kind]
        return getattr(import_module(f"keras_transformer.documents.formats.{module}"), name)

    def render(self, document: Document, translations: Sequence[Marked | None]) -> bytes:
        """The translated file. Text is in UTF-8."""
        result = document.render(translations)
        if isinstance(result, bytes):
            return result
        return (self._mark + result.replace("\n", self._line_end)).encode(errors="replace")


def check_supported(name: object, suffix: str) -> None:
    """Refuse a structured file that is not supported. Translated as plain text, it would be destroyed."""
    if suffix in _REFUSED:
        raise UserError(f"{name} cannot be translated: it is {_REFUSED[suffix]}.")


def document_kind(name: object, suffix: str, head: bytes) -> str | None:
    """One of `KINDS`, by the file's suffix or else its first bytes. None for plain text."""
    check_supported(name, suffix)
    text = preview(head).lstrip()
    named = KINDS.get(suffix)
    if text.startswith("WEBVTT") and (named in ("SRT", "WebVTT") or (not named and "-->" in text)):
        return "WebVTT"
    if named:
        return named
    lines = re.split(r"\r\n?|\n", text, maxsplit=2)
    if len(lines) > 2 and lines[0].strip().isdecimal() and TIMING.match(lines[1]):
        return "SRT"
    if looks_like_catalogue(text):
        return "PO"
    if suffix in PLAIN:
        return None
    if head.startswith(b"PK\x03\x04"):
        suffix = ".docx" if b"word/" in head else ".xlsx" if b"xl/" in head else ".zip"
    else:
        suffix = next((own for start, own in _BEGINNINGS.items() if re.match(start, text, re.I | re.S)), "")
    check_supported(name, suffix)
    return KINDS.get(suffix)


def check_output_kind(kind: str | None, name: object, suffix: str) -> None:
    """Refuse an output whose name promises another format. A `kind` of None is plain text."""
    named = KINDS.get(suffix.lower(), kind)
    if named != kind and (kind, named) != (None, "JSON"):  # --json turns plain text into JSON Lines
        raise UserError(
            f"{name} is named as {named}, but the output is {kind or 'plain text'}, like the input. "
            "Rename it."
        )
