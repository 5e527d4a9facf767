"""HTML pages and fragments. turbohtml reads them as the WHATWG standard tells browsers to."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from html import escape, unescape
from itertools import pairwise

import turbohtml
from babel.core import Locale, UnknownLocaleError
from turbohtml import Element, Text, Token, TokenType

from keras_transformer.documents.formats import source_ranges
from keras_transformer.documents.formats.source_ranges import SPACE, Slot, SourceRange, one_line
from keras_transformer.documents.segments import (
    DeclaredLanguages,
    Inline,
    Marked,
    Verbatim,
    has_letters,
    joined,
)
from keras_transformer.languages.tags import Languages, primary


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Any other element is inline, as in a browser.
_BLOCKS = _names(
    """address article aside audio base blockquote body button canvas caption center col colgroup datalist dd
    details dialog dir div dl dt fieldset figcaption figure footer form frame frameset h1 h2 h3 h4 h5 h6 head
    header hgroup hr html iframe legend li link listing main menu meta nav noembed noframes noscript object ol
    optgroup option p plaintext pre rp rt script search section select style summary table tbody td template
    textarea tfoot th thead title tr ul video xmp"""
)
_VOID = _names("area embed img input param source track wbr")
_CODE = _names("code kbd listing pre samp tt var")
_NEVER_TRANSLATED = _names("iframe math noembed noframes plaintext script style svg textarea xmp")
_PROSE_ATTRIBUTES = _names(
    """alt aria-description aria-label aria-placeholder aria-roledescription aria-valuetext placeholder
    title"""
)
_PROSE_ATTRIBUTE_OF = {"optgroup": "label", "option": "label", "track": "label", "th": "abbr"}
_PROSE_META = re.compile(r"(?:(?:og|twitter):)?(?:description|title|keywords|image:alt)")
# In an icon font, a word is the name of a picture.
_UNTRANSLATED_CLASS = re.compile(r"notranslate|material-(?:icons|symbols)(?:-[\w-]+)?")

# PHP, ERB, EJS, JSP, Template Toolkit, and the brackets that Vue and Polymer use beside another engine.
_SERVER_STATEMENTS = [
    r"<\?php\b(?! +echo\b).*?(?:\?>|\Z)",
    source_ranges.delimited("<%(?![=-])", "%>", "<%"),
    source_ranges.delimited(r"\[%(?=-? *[A-Z]{2})", r"%\]", r"\[%"),
]
_SERVER_VALUES = [
    r"<\?(?:=|php\b).*?(?:\?>|\Z)",
    source_ranges.delimited("<%", "%>", "<%"),
    source_ranges.delimited(r"\[%", r"%\]"),
    r"\[\[ ?[\w.$]+ ?\]\]",
]
_TEMPLATES = source_ranges.template_pattern(_SERVER_STATEMENTS, _SERVER_VALUES)
_TAG_NAME = re.compile(f"<[^{SPACE}/>]+")
_ATTRIBUTE = re.compile(
    f"""([^{SPACE}/>][^{SPACE}/>=]*)(?:[{SPACE}]*=[{SPACE}]*("[^"]*"|'[^']*'|[^{SPACE}>]*))?"""
)
_CHARSET = re.compile(r"""(?:charset|encoding)\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE)
# The codes und, mul and zxx mean undetermined, several and no language.
_LANGUAGE = re.compile(r"(?!und$|mul$|zxx$)[a-z]{2,}(?:[-_][a-z\d]+)*", re.IGNORECASE)
_NUMBERED_TEXT = re.compile("\ue000([0-9]+)\ue001")


class HtmlDocument(source_ranges.SourceRangeDocument):
    """A page or a fragment, of which only the prose and the declared language and charset change."""

    def __init__(self, text: str, name: object, languages: Languages | None) -> None:
        super().__init__(text, name)
        self.languages = languages
        self.hidden: list[SourceRange] = []
        self._start_tags: list[tuple[SourceRange, Token, str]] = []
        spans = list(self.ranges())
        self._mark_prose(spans)
        for span, token, tag in self._start_tags:
            self._read_attributes(span, token, tag)
        self._start_tags = []
        _end_segments_at_breaks(spans)
        self.find_segments(spans)

    @classmethod
    def stated(cls, content: str, name: object) -> DeclaredLanguages:
        """The language of <body>, or else of <html>."""
        language = ""
        for token in turbohtml.tokenize(source_ranges.hide_templates(content, _TEMPLATES)[0]):
            if token.type == TokenType.START_TAG and token.tag in ("html", "body"):
                language = (token.attr("lang") or token.attr("xml:lang") or language).strip()
                if token.tag == "body":
                    break
        return DeclaredLanguages(language if _LANGUAGE.fullmatch(language) else None)

    def ranges(self) -> Iterable[SourceRange]:
        """The whole text as ranges, in order. A format that contains HTML overrides this."""
        view, self.hidden = source_ranges.hide_templates(self.text, _TEMPLATES)
        if view.startswith("<?xml"):
            self._declare_utf8(0, view.find(">"))
        return self.html_ranges(view, 0)

    def html_ranges(self, view: str, offset: int) -> Iterator[SourceRange]:
        """The ranges in `view`, which is the source from `offset` on with its templates hidden."""
        spans: list[SourceRange] = []
        drawings: list[int] = []  # where each open <svg> or <math> is in `spans`
        for token, start, end in _tokens(view.replace("\r", " "), offset):
            span = SourceRange("anchor", start, end, token.tag or "")
            if token.type == TokenType.TEXT:
                span.kind = "text"
            elif token.type == TokenType.DOCTYPE:
                span.kind, span.tag = "barrier", token.source or ""
            elif token.type in (TokenType.START_TAG, TokenType.END_TAG):
                span.kind, span.tag = _kind(token), token.source or ""
            if token.type == TokenType.START_TAG and (token.attrs or span.name == "html"):
                self._start_tags.append((span, token, span.tag))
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
        for span in source_ranges.reveal(spans, self.hidden, self.text):
            if span.kind != "text":
                yield span
                continue
            # Outer space gets its own ranges, since in Markdown it may stand for the `>` of a quote.
            source = view[span.start - offset : span.end - offset]
            start = span.end - len(source.lstrip(SPACE))
            bounds = [span.start, start, start + len(source.strip(SPACE)), span.end]
            for start, end in pairwise(dict.fromkeys(bounds)):
                yield SourceRange("text", start, end, text=unescape(view[start - offset : end - offset]))

    def write(self, slot: Slot, translation: Marked) -> str | None:
        return "".join(
            _escape(one_line(part)) if isinstance(part, str) else self.source(slot, part)
            for part in translation
        )

    def add_value(
        self, start: int, view: str, decode: Callable[[str], str], write: source_ranges.Writer
    ) -> None:
        """Add a slot for text whose only markup can be templates, such as an attribute's value."""
        slot = Slot(start, start + len(view), (), write)
        parts: list[Inline] = []
        for span in source_ranges.reveal([SourceRange("text", start, slot.end)], self.hidden, self.text):
            if span.kind == "text":
                parts.append(decode(one_line(view[span.start - start : span.end - start])))
            else:
                parts.append(Verbatim(len(slot.marks)))
                slot.marks.append(span)
        slot.content = joined(parts)
        self.add_slot(slot)

    def escape_value(self, prose: str, quote: str) -> str:
        prose = _escape(prose).replace("\n", "&#10;")
        return prose.replace("'", "&#39;") if quote == "'" else prose.replace('"', "&quot;")

    def _write_value(self, quote: str, slot: Slot, translation: Marked) -> str:
        value = "".join(
            self.escape_value(p, quote) if isinstance(p, str) else self.source(slot, p) for p in translation
        )
        return value if quote else f'"{value}"'

    def _mark_prose(self, spans: list[SourceRange]) -> None:
        """Set `translate` and `translate_attributes` of each range.

        Only the standard's tree builder knows where an element ends, but its texts have no positions. So it
        is given the tags, with the index of each text in place of that text.
        """
        parts, tags, position = [], {}, 0
        for number, span in enumerate(spans):
            is_text = span.kind == "text" and span.text.strip(SPACE)
            parts.append(f"\ue000{number}\ue001" if is_text else span.tag)
            if span.tag:
                tags[position] = span
            position += len(parts[-1])
        is_page = any(span.name in ("html", "head", "body") for span in spans)
        # A fragment is parsed inside <template>, the only element that may hold anything, even a table row.
        parse = turbohtml.parse if is_page else partial(turbohtml.parse_fragment, context="template")
        stack: list[tuple[turbohtml.Node, bool, bool]] = [
            (parse("".join(parts), source_locations=True), True, False)
        ]
        while stack:
            node, translate, never = stack.pop()
            if isinstance(node, Text):
                for found in _NUMBERED_TEXT.findall(node.data):
                    spans[int(found)].translate = translate
            elif isinstance(node, Element):
                location = node.source_location
                tag = tags.get(location.start_tag.start_offset) if location else None
                asked = self._asks_to_translate(node, tag if translate else None)
                attributes = not never and (translate if asked is None else asked)
                never = never or node.tag in _NEVER_TRANSLATED
                translate = attributes and not never and (node.tag not in _CODE or bool(asked))
                if tag:
                    tag.translate, tag.translate_attributes = translate, attributes
            stack += [(child, translate, never) for child in node.children]
        self.skipped.sort()

    def _asks_to_translate(self, element: Element, tag: SourceRange | None) -> bool | None:
        """Whether the element asks to be translated, or None if it does not say."""
        asked = element.attr("translate")
        if asked is not None and asked.lower() in ("", "yes", "no"):
            return asked.lower() != "no"
        if any(map(_UNTRANSLATED_CLASS.fullmatch, (element.attr("class") or "").split())):
            return False
        language = element.attr("lang") or ""
        if self.languages and element.tag not in ("html", "body") and has_letters(language[:1]):
            if primary(language) == primary(self.languages[0]):
                return None
            if tag and element.tag not in _CODE:
                self.skipped.append((self.line(tag.start), f'it is marked as lang="{language}"'))
            return False
        return None

    def _read_attributes(self, span: SourceRange, token: Token, tag: str) -> None:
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
            if _is_prose(token, name):
                view = tag[start - span.start : end - span.start]
                self.add_value(start, view, _decode_value, partial(self._write_value, quote))
        if self.languages and span.translate:
            self._declare_language(self.languages[1], span, token, values, span.start + name_end)

    def _declare_language(
        self, language: str, span: SourceRange, token: Token, values: dict[str, tuple[int, int, str]], at: int
    ) -> None:
        settings: dict[str, str] = {name: language for name in ("lang", "xml:lang") if name in values}
        if span.name == "html":
            settings["lang"] = language
            if (direction := _text_direction(language)) != (token.attr("dir") or "ltr").lower():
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
    tokens = list(turbohtml.tokenize(view, capture_source=True))
    starts = [lines[token.line] + token.col for token in tokens]
    holds_markup = False
    for token, start, end in zip(tokens, starts, [*starts[1:], len(view)], strict=False):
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


def _kind(token: Token) -> source_ranges.RangeKind:
    if token.tag in _BLOCKS:
        return "barrier"
    if token.tag == "br":
        return "break"
    if token.tag in _VOID or (token.self_closing and token.tag in ("svg", "math")):
        return "anchor"
    return "open" if token.type == TokenType.START_TAG else "close"


def _end_segments_at_breaks(spans: list[SourceRange]) -> None:
    """A line break ends a segment, as in an address, unless the next word is in lower case."""
    continues = False
    for span in reversed(spans):
        if span.kind == "break" and not continues:
            span.kind = "barrier"
        if span.kind in ("break", "barrier", "verbatim") or (span.kind == "text" and span.text.strip()):
            continues = span.text.lstrip()[:1].islower()


def _is_prose(token: Token, attribute: str) -> bool:
    if token.tag == "meta":
        name = token.attr("name") or token.attr("property") or ""
        return attribute == "content" and bool(_PROSE_META.fullmatch(name.lower()))
    if token.tag == "input" and attribute == "value":
        return (token.attr("type") or "").lower() in ("button", "reset", "submit")
    if token.tag in ("link", "style"):  # their title is the name of a style sheet
        return False
    return attribute in _PROSE_ATTRIBUTES or attribute == _PROSE_ATTRIBUTE_OF.get(token.tag or "")


def _decode_value(source: str) -> str:
    # An attribute has its own rules for entities, under which `?a=1&copy=2` stays as it is.
    quoted = source.replace('"', "&quot;")
    return next(turbohtml.tokenize(f'<a b="{quoted}">')).attr("b") or ""


def _text_direction(language: str) -> str:
    try:
        return Locale.parse(primary(language)).text_direction
    except (UnknownLocaleError, ValueError):
        return "ltr"


def _escape(prose: str) -> str:
    prose = escape(prose, quote=False).replace("\xa0", "&nbsp;")
    return source_ranges.escape_templates(re.sub("[\0\r]", " ", prose))
