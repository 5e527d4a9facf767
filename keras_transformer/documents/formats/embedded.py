"""HTML and ICU messages that an XLIFF unit holds as plain text, as web frameworks export them."""

import html
import re
from collections.abc import Iterator

from keras_transformer.documents.formats.inline_codes import Code, Role, Text, Token
from keras_transformer.documents.segments import is_count

_TAG = r"<(?P<closing>/?)(?P<name>[A-Za-z\d][\w:-]*+)(?:\s[^<>]*+)?/?>|<!--[^<>]*+>"
_CHOICE = r"\{\s*+[\w.]++\s*+,\s*+(?:plural|select|selectordinal)\s*+,"
_BRANCH = r"\s*+[=\w-]++\s*+\{"
_ICU = (
    rf"(?P<syntax>{_CHOICE}(?:\s*+offset:\s*+\d++)?{_BRANCH}|\}}{_BRANCH}|\}}\s*+\}})"
    r"|(?P<argument>#|\{\s*+[\w.]++\s*+(?:,[^{}]*+)?\})"
)
_TAGS, _TAGS_AND_ICU = re.compile(_TAG), re.compile(f"{_TAG}|{_ICU}")
_ENTITY = re.compile(r"&(?:[A-Za-z]\w{1,30}|#\d{1,7}|#[xX][\dA-Fa-f]{1,6});")
_BLOCK = re.compile(r"p|div|[uod]l|li|d[dt]|h[1-6r]|table|t[dhr]|t(head|body)|blockquote|section|figure")
_INLINE = {"a", "b", "i", "u", "em", "strong", "span"}
_LITERAL = {"code", "kbd", "pre", "samp", "script", "style"}


class Embedded:
    """The markup in one source's text, which is given to `tokens` piece by piece."""

    def __init__(self, whole: str) -> None:
        self._pattern = _TAGS_AND_ICU if re.search(_CHOICE, whole) else _TAGS
        self._closed = {tag["name"].lower() for tag in _TAGS.finditer(whole) if tag["closing"]}
        self._has_entities = any(html.unescape(entity) != entity for entity in _ENTITY.findall(whole))
        self._literal: str | None = None  # the open element whose text is not prose
        # What a program that shows the text would take for markup.
        self.reserved = re.compile(r"<[/!?A-Za-z]\w*" + ("|[{}#]" if self._pattern is _TAGS_AND_ICU else ""))

    def tokens(self, text: str) -> Iterator[Token]:
        """A code's only item is its text."""
        done = 0
        for match in self._pattern.finditer(text):
            name = (match["name"] or "").lower()
            if role := self._role(match, name):
                yield from self._between(text[done : match.start()])
                yield Code(role, [match[0]], name, is_count(match[0]))
                done = match.end()
                if name == self._literal and match["closing"]:
                    self._literal = None
                elif name in _LITERAL and name in self._closed and not match["closing"]:
                    self._literal = self._literal or name
        yield from self._between(text[done:])

    def escaped(self, prose: str) -> str:
        return html.escape(prose, quote=False) if self._has_entities else prose

    def _between(self, text: str) -> Iterator[Token]:
        if text and self._literal:
            yield Code(Role.VERBATIM, [text])
        elif text:
            yield Text(_ENTITY.sub(lambda entity: html.unescape(entity[0]), text))

    def _role(self, match: re.Match[str], name: str) -> Role | None:
        """None for what only looks like a tag, as in "Press <Enter>"."""
        if self._literal or match.lastgroup == "argument":
            return Role.VERBATIM
        if match.lastgroup == "syntax" or _BLOCK.fullmatch(name):
            return Role.BARRIER
        if not name:
            return Role.ANCHOR
        if name == "br":
            return Role.BREAK
        if name == "img" or match[0].endswith("/>") or (name in _LITERAL and name in self._closed):
            return Role.VERBATIM
        if name in self._closed or name in _INLINE:
            return Role.END if match["closing"] else Role.START
        return None
