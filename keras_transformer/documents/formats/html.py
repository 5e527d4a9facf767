"""HTML pages and fragments. turbohtml reads them as the WHATWG standard tells browsers to."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from html import escape, unescape
from itertools import chain, pairwise

import turbohtml
from turbohtml import Element, Text, Token, TokenType

from keras_transformer.documents.formats import html_elements as elements
from keras_transformer.documents.formats import outlines, templates
from keras_transformer.documents.formats.slots import Slot, SourceRangeDocument
from keras_transformer.documents.formats.source_ranges import SPACE, SourceRange, decoded, one_line
from keras_transformer.documents.formats.templates import delimited
from keras_transformer.documents.segments import DeclaredLanguages, Marked, has_letters
from keras_transformer.languages.tags import Languages, is_right_to_left, primary

_ICU_MESSAGE = r"\{\s*[\w.]+\s*,\s*(?:plural|select|selectordinal)\s*,"
_BRANCHES = r"(?:[^{}]|\{" * 6 + "[^{}]*+" + r"\})*+" * 6
# PHP, ERB, EJS, JSP, Template Toolkit, Angular, and the brackets of Vue and Polymer beside another engine.
_STATEMENTS = [
    *templates.STATEMENTS,
    r"<\?php\b(?! +echo\b).*?(?:\?>|\Z)",
    delimited("<%(?![=-])", "%>", "<%"),
    delimited(r"\[%(?=-? *[A-Z]{2})", r"%\]", r"\[%"),
    r"(?<![\w.])@(?:else if|[a-z]+)\s*(?:\((?:(?!</)[^{}@]){0,500}\)\s*)?\{",
]
_VALUES = [
    *templates.VALUES,
    r"<\?(?:=|php\b).*?(?:\?>|\Z)",
    delimited("<%", "%>", "<%"),
    delimited(r"\[%", r"%\]"),
    r"\[\[ ?[\w.$]+ ?\]\]",
    rf"{_ICU_MESSAGE}{_BRANCHES}\}}",
]
_TEMPLATES = re.compile(
    rf"(?=[{{<\[@$])(?:(?P<statement>{'|'.join(_STATEMENTS)})|{'|'.join(_VALUES)})", re.DOTALL | re.MULTILINE
)
_ENTITY = re.compile(r"&#?\w+;?")
_ENTITY_IN_VALUE = re.compile(r"&#?\w+(?:;|\b(?!=))")  # so `?a=1&copy=2` stays as it is
_TAG_NAME = re.compile(f"<[^{SPACE}/>]+")
_ATTRIBUTE = re.compile(
    f"""([^{SPACE}/>][^{SPACE}/>=]*)(?:[{SPACE}]*=[{SPACE}]*("[^"]*"|'[^']*'|[^{SPACE}>]*))?"""
)
_CHARSET = re.compile(r"""(?:charset|encoding)\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE)
# The codes und, mul and zxx mean undetermined, several and no language.
_LANGUAGE = re.compile(r"(?!und$|mul$|zxx$)[a-z]{2,}(?:[-_][a-z\d]+)*", re.IGNORECASE)
_NUMBERED_TEXT = re.compile("\ue000([0-9]+)\ue001")


class HtmlDocument(SourceRangeDocument):
    """A page or a fragment, of which only the prose and the declared language and charset change."""

    def __init__(self, text: str, name: object, languages: Languages | None) -> None:
        self.languages = languages
        self._begin(text, name)
        spans = list(self.ranges())
        self._outline = outlines.Outline(spans, text)
        self._mark_prose(spans, elements.keep_language_names(spans, text))
        while self._start_tags:
            self._read_attributes(*self._start_tags.pop())
        _end_segments_at_breaks(spans)
        self.find_segments(self.only_prose(spans))
        self.skipped.sort()

    def _begin(self, text: str, name: object) -> None:
        super().__init__(text, name)
        self.hidden: list[SourceRange] = []
        self._start_tags: list[tuple[SourceRange, str]] = []

    def misfits(self, translations: Sequence[Marked | None]) -> set[int]:
        changes = self.changes(translations)
        return outlines.misfits(self, changes, self._outline, lambda text: copy(self).outline_of(text))

    def outline_of(self, text: str) -> outlines.Outline:
        """Read another text by the same rules. That replaces this document's own, so call it on a copy."""
        self._begin(text, self.name)
        return outlines.Outline(self.ranges(), text)

    @classmethod
    def stated(cls, content: str, name: object) -> DeclaredLanguages:
        """The language of <body>, or else of <html>."""
        language = ""
        for token in turbohtml.tokenize(templates.hide(content, _TEMPLATES)[0]):
            if token.type == TokenType.START_TAG and token.tag in ("html", "body"):
                language = (token.attr("lang") or token.attr("xml:lang") or language).strip()
                if token.tag == "body":
                    break
        return DeclaredLanguages(language if _LANGUAGE.fullmatch(language) else None)

    def ranges(self) -> Iterable[SourceRange]:
        """The whole text as ranges, in order. A format that contains HTML overrides this."""
        view, self.hidden = templates.hide(self.text, _TEMPLATES)
        if view.startswith("<?xml"):
            self._declare_utf8(0, view.find(">"))
        return self.html_ranges(view, 0)

    def html_ranges(self, view: str, offset: int) -> Iterator[SourceRange]:
        """The ranges in `view`, which is the source from `offset` on with its templates hidden."""
        for span in templates.reveal(self._token_ranges(view, offset), self.hidden, self.text):
            if span.kind != "text":
                if span.name == "template" and re.compile(_ICU_MESSAGE).match(self.text, span.start):
                    self.skipped.append((self.line(span.start), "a plural or select in ICU's syntax"))
                yield span
                continue
            # Outer space gets its own ranges, since in Markdown it may stand for the `>` of a quote.
            source = view[span.start - offset : span.end - offset]
            start = span.end - len(source.lstrip(SPACE))
            bounds = [span.start, start, start + len(source.strip(SPACE)), span.end]
            for start, end in pairwise(dict.fromkeys(bounds)):
                yield from decoded(start, view[start - offset : end - offset], _ENTITY, unescape)

    def _token_ranges(self, view: str, offset: int) -> Iterator[SourceRange]:
        spans: list[SourceRange] = []  # those in a drawing, which becomes one range once it is closed
        drawings: list[int] = []  # where each open <svg> or <math> is in `spans`
        for token, start, end in _tokens(view.replace("\r", " "), offset):
            span = SourceRange("anchor", start, end, sys.intern(token.tag or ""))
            if token.type == TokenType.TEXT:
                span.kind = "text"
            elif token.type == TokenType.DOCTYPE:
                span.kind, span.tag = "barrier", token.source or ""
            elif token.type in (TokenType.START_TAG, TokenType.END_TAG):
                span.kind, span.tag = elements.kind(token), sys.intern(token.source or "")
            if token.type == TokenType.START_TAG and (token.attrs or span.name == "html"):
                self._start_tags.append((span, span.tag))
            if span.name in ("svg", "math") and span.kind == "open":
                drawings.append(len(spans))
            elif drawings and span.kind == "close" and span.name == spans[drawings[-1]].name:
                span, *inside = spans[drawings[-1] :]
                del spans[drawings.pop() :]
                span.kind, span.end = "verbatim" if span.name == "math" else "anchor", end
                span.tag += f"</{span.name}>"
                for part in inside:
                    part.translate_attributes = False
            spans.append(span)
            if not drawings:
                yield spans.pop()
        yield from spans

    def write(self, slot: Slot, translation: Marked) -> str | None:
        return "".join(
            _escape(one_line(part), slot.escapes) if isinstance(part, str) else self.source(slot, part)
            for part in translation
        )

    def value_ranges(
        self, start: int, view: str, escapes: re.Pattern[str], decode: Callable[[str], str]
    ) -> Iterator[SourceRange]:
        """The ranges of text whose only markup can be templates, such as an attribute's value."""
        for span in templates.reveal([SourceRange("text", start, start + len(view))], self.hidden, self.text):
            if span.kind == "text":
                yield from decoded(span.start, view[span.start - start : span.end - start], escapes, decode)
            else:
                yield span

    def escape_value(self, escaped: str, quote: str) -> str:
        """Prose that is escaped as text already, escaped for an attribute too."""
        escaped = escaped.replace("\n", "&#10;")
        return escaped.replace("'", "&#39;") if quote == "'" else escaped.replace('"', "&quot;")

    def _write_value(self, quote: str, slot: Slot, translation: Marked) -> str:
        value = "".join(
            self.escape_value(_escape(part, slot.escapes), quote)
            if isinstance(part, str)
            else self.source(slot, part)
            for part in translation
        )
        return value if quote else f'"{value}"'

    def _mark_prose(self, spans: list[SourceRange], language_links: set[int]) -> None:
        """Set `translate` and `translate_attributes` of each range.

        Only the standard's tree builder knows where an element ends, but its texts have no positions. So it
        is given the tags, with the index of each text in place of that text.
        """
        parts, tags, position = [], {}, 0
        for number, span in enumerate(spans):
            is_text = span.kind == "text" and span.text.strip(SPACE)
            parts.append(f"\ue000{number}\ue001" if is_text else span.tag)
            if span.tag and span.tag[1] != "/":
                tags[position] = number
            position += len(parts[-1])
        skeleton = "".join(parts)
        del parts
        is_page = any(span.name in ("html", "head", "body") for span in spans)
        # A fragment is parsed inside <template>, the only element that may hold anything, even a table row.
        parse = turbohtml.parse if is_page else partial(turbohtml.parse_fragment, context="template")
        stack: list[tuple[Iterator[turbohtml.Node], bool, bool]] = [
            (iter([parse(skeleton, source_locations=True)]), True, False)
        ]
        while stack:
            siblings, translate, never = stack[-1]
            if (node := next(siblings, None)) is None:
                stack.pop()
                continue
            if isinstance(node, Text):
                for found in _NUMBERED_TEXT.findall(node.data):
                    spans[int(found)].translate = translate
                continue
            if isinstance(node, Element):
                location = node.source_location
                number = tags.get(location.start_tag.start_offset, -1) if location else -1
                tag = spans[number] if number >= 0 else None
                is_reported = translate and number not in language_links
                asked = self._asks_to_translate(node, tag if is_reported else None)
                attributes = not never and (translate if asked is None else asked)
                never = never or node.tag in elements.NEVER_TRANSLATED
                translate = attributes and not never and (node.tag not in elements.CODE or bool(asked))
                if tag and tag.kind == "open" and elements.is_icon(node, spans[number + 1 : number + 5]):
                    translate = False
                if tag:
                    tag.translate = translate and number not in language_links
                    tag.translate_attributes = attributes
            stack.append((iter(node.children), translate, never))

    def _asks_to_translate(self, element: Element, tag: SourceRange | None) -> bool | None:
        """Whether the element asks to be translated, or None if it does not say."""
        asked = element.attr("translate")
        if asked is not None and asked.lower() in ("", "yes", "no"):
            return asked.lower() != "no"
        if "notranslate" in (element.attr("class") or "").split():
            return False
        language = element.attr("lang") or ""
        if self.languages and element.tag not in ("html", "body") and has_letters(language[:1]):
            if primary(language) == primary(self.languages[0]):
                return None
            if tag and element.tag not in elements.CODE:
                self.skipped.append((self.line(tag.start), f'it is marked as lang="{language}"'))
            return False
        return None

    def _read_attributes(self, span: SourceRange, tag: str) -> None:
        token = next(turbohtml.tokenize(tag))
        name_end = match.end() if (match := _TAG_NAME.match(tag)) else 0
        values: dict[str, tuple[int, int, str]] = {}
        for match in _ATTRIBUTE.finditer(tag, name_end):
            if match[2]:
                quote = match[2][0] if match[2][0] in "\"'" else ""
                start, end = match.start(2) + len(quote), match.end(2) - len(quote)
                values.setdefault(match[1].lower(), (span.start + start, span.start + end, quote))
        if span.name == "meta" and (token.attr("charset") or token.attr("http-equiv")):
            self._declare_utf8(span.start, span.end)
        if not span.translate_attributes:
            return
        for name, (start, end, quote) in values.items():
            if elements.is_prose(token, name) or (
                span.name[:1].isupper() and name in elements.PROSE_PROPERTIES
            ):
                view = tag[start - span.start : end - span.start]
                spans = self.value_ranges(start, view, _ENTITY_IN_VALUE, _decode_value)
                self.add_value(spans, partial(self._write_value, quote))
        if self.languages and span.translate:
            self._declare_language(self.languages[1], span, token, values, span.start + name_end)

    def _declare_language(
        self, language: str, span: SourceRange, token: Token, values: dict[str, tuple[int, int, str]], at: int
    ) -> None:
        settings: dict[str, str] = {name: language for name in ("lang", "xml:lang") if name in values}
        if span.name == "html":
            settings["lang"] = language
            direction = "rtl" if is_right_to_left(language) else "ltr"
            if direction != (token.attr("dir") or "ltr").lower():
                settings["dir"] = direction
        added = "".join(f' {name}="{value}"' for name, value in settings.items() if token.attr(name) is None)
        if added:
            self.replacements.append((at, at, added))
        for name in settings.keys() & values.keys():
            if "{" not in (token.attr(name) or ""):  # a template fills it in
                self.replacements.append((*values[name][:2], settings[name]))

    def _declare_utf8(self, start: int, end: int) -> None:
        match = _CHARSET.search(self.text, start, end)
        if match and match[1].lower() not in ("utf-8", "utf8"):
            self.replacements.append((*match.span(1), "utf-8"))


def _tokens(view: str, offset: int, depth: int = 0) -> Iterator[tuple[Token, int, int]]:
    """Each token, with its start and end."""
    lines = [0, 0, *(match.end() for match in re.finditer("\n", view))]
    placed = (
        (token, lines[token.line] + token.col) for token in turbohtml.tokenize(view, capture_source=True)
    )
    holds_markup = False
    for (token, start), (_, end) in pairwise(chain(placed, [(None, len(view))])):
        assert token
        if token.type != TokenType.TEXT:
            yield token, offset + start, offset + start + len(token.source or "")
        elif holds_markup and depth < 10:
            yield from _tokens(view[start:end], offset + start, depth + 1)
        else:
            yield token, offset + start, offset + end
        # Without a tree, the tokenizer reads what follows <noscript>, or SVG's <title/>, as plain text.
        holds_markup = token.type == TokenType.START_TAG and (
            token.tag == "noscript" or (token.self_closing and token.tag in ("title", "style"))
        )


def _end_segments_at_breaks(spans: list[SourceRange]) -> None:
    """A line break ends a segment, as in an address, unless the next word is in lower case."""
    continues = False
    for span in reversed(spans):
        if span.kind == "break" and not continues:
            span.kind = "barrier"
        if span.kind in ("break", "barrier", "verbatim") or (span.kind == "text" and span.text.strip()):
            continues = span.kind == "text" and span.text.lstrip()[:1].islower()


def _decode_value(entity: str) -> str:
    # An attribute has its own rules for an entity that lacks its semicolon.
    return next(turbohtml.tokenize(f'<a b="{entity}">')).attr("b") or ""


def _escape(prose: str, escapes: Mapping[str, str] | None) -> str:
    """A brace could open a template's tag, and one from the source is never prose, so each is escaped."""
    table = {"\0": " ", "\r": " ", "\xa0": "&nbsp;", "{": "&#123;", "}": "&#125;", **(escapes or {})}
    return prose.translate(str.maketrans(table | {sign: escape(sign) for sign in "&<>"}))
