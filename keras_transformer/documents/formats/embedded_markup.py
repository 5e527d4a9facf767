"""The HTML that an XLIFF source holds as plain text, as web frameworks export it."""

import html
import re
from collections.abc import Iterator

from keras_transformer.documents.formats.inline_codes import InlineCode, Role, Text, TextOrCode
from keras_transformer.documents.formats.message_markup import BLOCK, ICON
from keras_transformer.documents.segments import decode_entities

_TAG = re.compile(r"<(?P<closing>/?)(?P<name>[A-Za-z\d][\w:-]*+)(?:[\s=][^<>]*+)?/?>|<!--[^<>]*+>")
_INLINE = {"a", "b", "i", "u", "em", "strong", "span"}
_LITERAL = {"code", "kbd", "pre", "samp", "script", "style"}
_ICON_FONT = re.compile(r"class=[^<>]*\bmaterial-(?:icons|symbols)")


def holds_no_prose(name: str, tag: str) -> Role | None:
    """The role of a whole element whose text is code, or the name of an icon. `tag` is its start tag."""
    if ICON.fullmatch(name) or _ICON_FONT.search(tag):
        return Role.ANCHOR
    return Role.VERBATIM if name in _LITERAL else None


class EmbeddedMarkup:
    """The constructor takes the source's whole text, and `tokens` takes that text again piece by piece."""

    def __init__(self, whole: str) -> None:
        self._closed = {tag["name"].lower() for tag in _TAG.finditer(whole) if tag["closing"]}
        self._has_entities = decode_entities(whole) != whole
        self._literal: tuple[str, Role] | None = None  # the open element whose text is not prose

    def tokens(self, text: str) -> Iterator[TextOrCode]:
        """The next piece as text and codes. Each code's only item is its source text."""
        done = 0
        for match in _TAG.finditer(text):
            name = (match["name"] or "").lower()
            opens = not self._literal and name in self._closed and not match["closing"]
            literal = holds_no_prose(name, match[0]) if opens else None
            if role := literal or self._role(match, name):
                yield from self._between(text[done : match.start()])
                yield InlineCode(role, [match[0]], name)
                done = match.end()
                if literal:
                    self._literal = name, literal
                elif self._literal and name == self._literal[0] and match["closing"]:
                    self._literal = None
        yield from self._between(text[done:])

    def escaped(self, prose: str) -> str:
        return html.escape(prose, quote=False) if self._has_entities else prose

    def _between(self, text: str) -> Iterator[TextOrCode]:
        if text and self._literal:
            yield InlineCode(self._literal[1], [text])
        elif text:
            yield Text(decode_entities(text))

    def _role(self, match: re.Match[str], name: str) -> Role | None:
        """The role of a match, or None if it only looks like a tag, as in "Press <Enter>"."""
        if self._literal:
            return self._literal[1]
        if BLOCK.fullmatch(name):
            return Role.BARRIER
        if not name:
            return Role.ANCHOR
        if name == "br":
            return Role.BREAK
        if name == "img" or match[0].endswith("/>"):
            return Role.VERBATIM
        if name in self._closed or name in _INLINE:
            return Role.END if match["closing"] else Role.START
        return None
