"""Reading a document, translating its text and writing it back in the same format."""

import codecs
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from keras_transformer.errors import UserError
from keras_transformer.formats.files import decode, line_batches, line_end, preview
from keras_transformer.formats.gettext import PoDocument, declared_charset, looks_like_catalogue
from keras_transformer.formats.markup import Segment, Translate, translate_marked
from keras_transformer.formats.subtitles import TIMING, Subtitles

MAX_DOCUMENT = 100_000_000  # characters; a document is held in memory, unlike plain text
MAX_SEGMENT = 100_000

_KINDS = {".srt": "SRT", ".vtt": "WebVTT", ".po": "PO", ".pot": "PO"}
_NOT_TRANSLATED = (".tmx", ".xlf", ".xliff", ".xlsx", ".docx", ".odt", ".ass", ".ssa")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@dataclass(frozen=True)
class TranslatedDocument:
    """The new text, how many segments were translated, and those that were left as they were."""

    text: str
    translated: int
    untranslated: list[Segment]
    inputs: list[tuple[int, str]]  # each text that the model translated, and the line it is from


class Document:
    """A file of the `kind` that `document_kind` gave, held in memory and written back as it was saved.

    Its `content` lists the `segments` to translate, says whether a translation `fits` the format, and can
    `render` the lines from each segment's translations, or from None to leave one as it is.
    """

    def __init__(self, kind: str, chunks: Iterable[bytes], name: object, encoding: str | None = None) -> None:
        chunks = iter(chunks)
        head = next(chunks, b"")
        declared = declared_charset(head) if kind == "PO" else None
        pieces, size = [], 0
        for piece in decode(itertools.chain([head], chunks), name, encoding, declared):
            pieces.append(piece)
            size += len(piece)
            if size > MAX_DOCUMENT:
                raise UserError(f"{name} is longer than the limit of {MAX_DOCUMENT:,} characters. Split it.")
        lines = list(itertools.chain.from_iterable(line_batches(pieces, name)))
        self.content = PoDocument(lines, name) if kind == "PO" else Subtitles(lines, name, kind == "WebVTT")
        for segment in self.content.segments:
            if max(map(len, segment.texts)) > MAX_SEGMENT:
                raise UserError(
                    f"{name}, line {segment.line}: this text is longer than the limit of {MAX_SEGMENT:,} "
                    "characters. Split or remove it."
                )
        # Some players need the byte-order mark to see UTF-8, while gettext refuses it.
        self._mark = "\ufeff" if head.startswith(_BYTE_ORDER_MARKS) and kind != "PO" else ""
        self._line_end = line_end(pieces[0]) if pieces else "\n"
        self._last_line_end = self._line_end if pieces and pieces[-1].endswith(("\n", "\r")) else ""

    def translate(self, translate: Translate) -> TranslatedDocument:
        """Translate every segment whose markup survives. `translate` maps texts to their translations."""
        segments = self.content.segments
        texts = [text for segment in segments for text in segment.texts]
        renderings = iter(translate_marked(texts, translate))
        results: list[list[str] | None] = []
        untranslated, inputs = [], []
        for index, segment in enumerate(segments):
            own = [rendering for rendering in itertools.islice(renderings, len(segment.texts)) if rendering]
            translations = [rendering.text for rendering in own]
            if len(own) == len(segment.texts) and self.content.fits(index, translations):
                results.append(translations)
                inputs += [(segment.line, text) for rendering in own for text in rendering.inputs]
            else:
                results.append(None)
                untranslated.append(segment)
        text = self._mark + self._line_end.join(self.content.render(results)) + self._last_line_end
        return TranslatedDocument(text, len(segments) - len(untranslated), untranslated, inputs)


def document_kind(name: object, suffix: str, head: bytes) -> str | None:
    """SRT, WebVTT or PO, by the file's suffix or else its first bytes. None for plain text."""
    if suffix in _NOT_TRANSLATED:
        raise UserError(f"{name} cannot be translated as it is. Save it as plain text, SRT, WebVTT or PO.")
    text = preview(head).lstrip()
    lines = re.split(r"\r\n?|\n", text, maxsplit=2)
    if text.startswith("WEBVTT") and (suffix in _KINDS or "-->" in text):
        return "WebVTT"
    if suffix in _KINDS:
        return _KINDS[suffix]
    if len(lines) > 2 and lines[0].strip().isdecimal() and TIMING.match(lines[1]):
        return "SRT"
    return "PO" if looks_like_catalogue(text) else None


def check_output_kind(kind: str, name: object, suffix: str) -> None:
    """A player would refuse subtitles whose name promises another format."""
    if (named := _KINDS.get(suffix.lower(), kind)) != kind:
        raise UserError(f"{name} is named as {named}, but the output is {kind}, like the input. Rename it.")
