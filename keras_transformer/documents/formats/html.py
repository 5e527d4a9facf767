"""HTML pages and fragments. turbohtml reads them as the WHATWG standard tells browsers to."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from html import escape, unescape
from itertools import pairwise

import turbohtml
from babel.core import Locale, UnknownLocaleError
from turbohtml import Element, Text, Token, TokenType

from keras_transformer.documents.formats import templates
from keras_transformer.documents.formats.source_ranges import (
    SPACE,
    Kind,
    Piece,
    Slot,
    SplicedDocument,
    Writer,
    has_letters,
    one_line,
)
from keras_transformer.documents.segments import DeclaredLanguages, Inline, Marked, Verbatim, joined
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
_NEVER = _names("iframe math noembed noframes plaintext script style svg textarea xmp")
_PROSE_ATTRIBUTES = _names(
    """alt aria-description aria-label aria-placeholder aria-roledescription aria-valuetext placeholder
    title"""
)
_PROSE_ATTRIBUTE_OF = {"optgroup": "label", "option": "label", "track": "label", "th": "abbr"}
_PROSE_META = re.compile(r"(?:(?:og|twitter):)?(?:description|title|keywords|image:alt)")
# In an icon font, a word is the name of a picture.
_UNTRANSLATED_CLASS = re.compile(r"notranslate|material-(?:icons|symbols)(?:-[\w-]+)?")

_TEMPLATES = templates.syntax(
    f"{templates.STATEMENT}|{templates.SERVER_STATEMENT}", f"{templates.VALUE}|{templates.SERVER_VALUE}"
)
_TAG_NAME = re.compile(f"<[^{SPACE}/>]+")
_ATTRIBUTE = re.compile(
    f"""([^{SPACE}/>][^{SPACE}/>=]*)(?:[{SPACE}]*=[{SPACE}]*("[^"]*"|'[^']*'|[^{SPACE}>]*))?"""
)
_CHARSET = re.compile(r"""(?:charset|encoding)\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE)
_LANGUAGE = re.compile(r"(?!und$|mul$|zxx$)[a-z]{2,}(?:[-_][a-z\d]+)*", re.IGNORECASE)  # those three are none
_NUMBERED_TEXT = re.compile("\ue000([0-9]+)\ue001")


class HtmlDocument(SplicedDocument):
    """A page or a fragment, of which only the prose and the declared language and charset change."""

    def __init__(self, text: str, name: object, languages: Languages | None) -> None:
        super().__init__(text, name)
        self.languages = languages
        self.hidden: list[Piece] = []
        self._start_tags: list[tuple[Piece, Token, str]] = []
        pieces = list(self.pieces())
        self._mark_prose(pieces)
        for piece, token, tag in self._start_tags:
            self._read_attributes(piece, token, tag)
        self._start_tags = []
        _settle_breaks(pieces)
        self.read(pieces)

    @staticmethod
    def stated(text: str, _name: object) -> DeclaredLanguages:
        """The language of <body>, or else of <html>."""
        language = ""
        for token in turbohtml.tokenize(templates.hide(text, _TEMPLATES)[0]):
            if token.type == TokenType.START_TAG and token.tag in ("html", "body"):
                language = (token.attr("lang") or token.attr("xml:lang") or language).strip()
                if token.tag == "body":
                    break
        return DeclaredLanguages(language if _LANGUAGE.fullmatch(language) else None)

    def pieces(self) -> Iterable[Piece]:
        view, self.hidden = templates.hide(self.text, _TEMPLATES)
        if view.startswith("<?xml"):
            self._declare_utf8(0, view.find(">"))
        return self.html_pieces(view, 0)

    def html_pieces(self, view: str, offset: int) -> Iterator[Piece]:
        """The pieces of `view`, which stands for the source from `offset` on, with templates hidden."""
        pieces: list[Piece] = []
        drawings: list[int] = []  # where each open <svg> or <math> is in `pieces`
        for token, start, end in _tokens(view.replace("\r", " "), offset):
            piece = Piece("point", start, end, token.tag or "")
            if token.type == TokenType.TEXT:
                piece.kind = "text"
            elif token.type == TokenType.DOCTYPE:
                piece.kind, piece.tag = "edge", token.source or ""
            elif token.type in (TokenType.START_TAG, TokenType.END_TAG):
                piece.kind, piece.tag = _kind(token), token.source or ""
            if token.type == TokenType.START_TAG and (token.attrs or piece.name == "html"):
                self._start_tags.append((piece, token, piece.tag))
            if piece.name in ("svg", "math") and piece.kind == "open":
                drawings.append(len(pieces))
            elif drawings and piece.kind == "close" and piece.name == pieces[drawings[-1]].name:
                piece, *inside = pieces[drawings[-1] :]
                del pieces[drawings.pop() :]
                piece.kind, piece.end = "word" if piece.name == "math" else "point", end
                piece.tag += f"</{piece.name}>"
                for part in inside:
                    part.translate_attributes = False
            pieces.append(piece)
        for piece in templates.reveal(pieces, self.hidden, self.text):
            if piece.kind != "text":
                yield piece
                continue
            # Outer space comes apart, since in Markdown it may stand for the `>` of a quote.
            source = view[piece.start - offset : piece.end - offset]
            start = piece.end - len(source.lstrip(SPACE))
            bounds = [piece.start, start, start + len(source.strip(SPACE)), piece.end]
            for start, end in pairwise(dict.fromkeys(bounds)):
                yield Piece("text", start, end, text=unescape(view[start - offset : end - offset]))

    def write(self, slot: Slot, translation: Marked) -> str | None:
        return "".join(
            _escape(one_line(part)) if isinstance(part, str) else self.source(slot, part)
            for part in translation
        )

    def add_value(self, start: int, view: str, decode: Callable[[str], str], write: Writer) -> None:
        """Offers a stretch that can hold no markup but a template's, such as an attribute's value."""
        slot = Slot(start, start + len(view), (), write)
        parts: list[Inline] = []
        for piece in templates.reveal([Piece("text", start, slot.end)], self.hidden, self.text):
            if piece.kind == "text":
                parts.append(decode(one_line(view[piece.start - start : piece.end - start])))
            else:
                parts.append(Verbatim(len(slot.marks)))
                slot.marks.append(piece)
        slot.content = joined(parts)
        self.add(slot)

    def escape_value(self, prose: str, quote: str) -> str:
        prose = _escape(prose).replace("\n", "&#10;")
        return prose.replace("'", "&#39;") if quote == "'" else prose.replace('"', "&quot;")

    def _write_value(self, quote: str, slot: Slot, translation: Marked) -> str:
        value = "".join(
            self.escape_value(p, quote) if isinstance(p, str) else self.source(slot, p) for p in translation
        )
        return value if quote else f'"{value}"'

    def _mark_prose(self, pieces: list[Piece]) -> None:
        """Says of each piece whether it is prose.

        Where an element ends is up to the standard's tree builder, whose texts have no positions. So it gets
        the tags with a number in place of each text.
        """
        parts, tags, position = [], {}, 0
        for number, piece in enumerate(pieces):
            is_text = piece.kind == "text" and piece.text.strip(SPACE)
            parts.append(f"\ue000{number}\ue001" if is_text else piece.tag)
            if piece.tag:
                tags[position] = piece
            position += len(parts[-1])
        is_page = any(piece.name in ("html", "head", "body") for piece in pieces)
        # Only a template may hold anything, even a table's row.
        parse = turbohtml.parse if is_page else partial(turbohtml.parse_fragment, context="template")
        stack: list[tuple[turbohtml.Node, bool, bool]] = [
            (parse("".join(parts), source_locations=True), True, False)
        ]
        while stack:
            node, translate, never = stack.pop()
            if isinstance(node, Text):
                for found in _NUMBERED_TEXT.findall(node.data):
                    pieces[int(found)].translate = translate
            elif isinstance(node, Element):
                location = node.source_location
                tag = tags.get(location.start_tag.start_offset) if location else None
                choice = self._choice(node, tag if translate else None)
                attributes = not never and (translate if choice is None else choice)
                never = never or node.tag in _NEVER
                translate = attributes and not never and (node.tag not in _CODE or bool(choice))
                if tag:
                    tag.translate, tag.translate_attributes = translate, attributes
            stack += [(child, translate, never) for child in node.children]
        self.skipped.sort()

    def _choice(self, element: Element, tag: Piece | None) -> bool | None:
        """Whether the element asks to be translated, or None if it does not say."""
        choice = element.attr("translate")
        if choice is not None and choice.lower() in ("", "yes", "no"):
            return choice.lower() != "no"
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

    def _read_attributes(self, piece: Piece, token: Token, tag: str) -> None:
        name_end = match.end() if (match := _TAG_NAME.match(tag)) else 0
        values: dict[str, tuple[int, int, str]] = {}
        for match in _ATTRIBUTE.finditer(tag, name_end):
            if match[2]:
                quote = match[2][0] if match[2][0] in "\"'" else ""
                start, end = match.start(2) + len(quote), match.end(2) - len(quote)
                values.setdefault(match[1].lower(), (piece.start + start, piece.start + end, quote))
        if piece.name == "meta" and (token.attr("charset") or token.attr("http-equiv")):
            self._declare_utf8(piece.start, piece.end)
        if not piece.translate_attributes:
            return
        for name, (start, end, quote) in values.items():
            if _is_prose(token, name):
                view = tag[start - piece.start : end - piece.start]
                self.add_value(start, view, _decode_value, partial(self._write_value, quote))
        if self.languages and piece.translate:
            self._declare_language(self.languages[1], piece, token, values, piece.start + name_end)

    def _declare_language(
        self, language: str, piece: Piece, token: Token, values: dict[str, tuple[int, int, str]], at: int
    ) -> None:
        settings: dict[str, str] = {name: language for name in ("lang", "xml:lang") if name in values}
        if piece.name == "html":
            settings["lang"] = language
            if (direction := _direction(language)) != (token.attr("dir") or "ltr").lower():
                settings["dir"] = direction
        added = "".join(f' {name}="{value}"' for name, value in settings.items() if token.attr(name) is None)
        if added:
            self.replace(at, at, added)
        for name in settings.keys() & values.keys():
            if "{" not in (token.attr(name) or ""):  # a template fills it in
                self.replace(*values[name][:2], settings[name])

    def _declare_utf8(self, start: int, end: int) -> None:
        match = _CHARSET.search(self.text, start, end)
        if match and match[1].lower() not in ("utf-8", "utf8"):
            self.replace(*match.span(1), "utf-8")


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
        # Without a tree, the tokenizer takes what follows these for plain text. The second occurs in SVG.
        holds_markup = token.type == TokenType.START_TAG and (
            token.tag == "noscript" or (token.self_closing and token.tag in ("title", "style"))
        )


def _kind(token: Token) -> Kind:
    if token.tag in _BLOCKS:
        return "edge"
    if token.tag == "br":
        return "break"
    if token.tag in _VOID or (token.self_closing and token.tag in ("svg", "math")):
        return "point"
    return "open" if token.type == TokenType.START_TAG else "close"


def _settle_breaks(pieces: list[Piece]) -> None:
    """A line break ends a segment, as in an address, unless the next word is in lower case."""
    goes_on = False
    for piece in reversed(pieces):
        if piece.kind == "break" and not goes_on:
            piece.kind = "edge"
        if piece.kind in ("break", "edge", "word") or (piece.kind == "text" and piece.text.strip()):
            goes_on = piece.text.lstrip()[:1].islower()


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
    # The rules for entities differ from those in text: `?a=1&copy=2` stays.
    quoted = source.replace('"', "&quot;")
    return next(turbohtml.tokenize(f'<a b="{quoted}">')).attr("b") or ""


def _direction(language: str) -> str:
    try:
        return Locale.parse(primary(language)).text_direction
    except (UnknownLocaleError, ValueError):
        return "ltr"


def _escape(prose: str) -> str:
    prose = escape(prose, quote=False).replace("\xa0", "&nbsp;")
    return templates.escape(re.sub("[\0\r]", " ", prose))
