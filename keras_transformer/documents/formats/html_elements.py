"""Which of HTML's elements are blocks, and which elements and attributes hold prose."""

import re

from turbohtml import Element, Token, TokenType

from keras_transformer.documents.formats.prose import names_its_language
from keras_transformer.documents.formats.source_ranges import SPACE, RangeKind, SourceRange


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
CODE = _names("code kbd listing pre samp tt var")
NEVER_TRANSLATED = _names("iframe math noembed noframes plaintext script style svg textarea xmp")
_PROSE_ATTRIBUTES = _names(
    """alt aria-description aria-label aria-placeholder aria-roledescription aria-valuetext placeholder
    title"""
)
_PROSE_ATTRIBUTE_OF = {"optgroup": "label", "option": "label", "track": "label", "th": "abbr"}
_PROSE_META = re.compile(r"(?:(?:og|twitter):)?(?:description|title|keywords|image:alt)")
PROSE_PROPERTIES = _names("caption description label subtitle summary")  # of a component in MDX
# In an icon font, a word is the name of a picture.
_ICON = re.compile(r"(?:[\w-]+-)?icons?|material-(?:icons|symbols)-[\w-]+")
_ICON_NAME = re.compile(r"[a-z\d_-]+")


def kind(token: Token) -> RangeKind:
    if token.tag in _BLOCKS:
        return "barrier"
    if token.tag == "br":
        return "break"
    if token.tag in _VOID or (token.self_closing and token.tag in ("svg", "math")):
        return "anchor"
    return "open" if token.type == TokenType.START_TAG else "close"


def is_icon(element: Element, following: list[SourceRange]) -> bool:
    """Whether the element shows a picture for the name in it. If so, that name becomes an anchor."""
    names = [element.tag, *(element.attr("class") or "").split()]
    if not any(map(_ICON.fullmatch, names)):
        return False
    words = [span for span in following if span.kind != "text" or span.text.strip(SPACE)]
    if len(words) > 1 and _ICON_NAME.fullmatch(words[0].text) and words[1].kind == "close":
        for span in following[: following.index(words[1])]:
            span.kind = "anchor"
        return True
    return any(name.startswith("material-") for name in names)


def keep_language_names(spans: list[SourceRange], text: str) -> set[int]:
    """Copy the names in a choice of languages, as each is for its readers. Returns their tags' indices."""
    links: dict[int, SourceRange] = {}
    doubtful: dict[int, SourceRange] = {}
    for number, tag in enumerate(spans):
        if tag.name not in ("a", "option") or tag.kind == "close" or tag.tag.startswith("</"):
            continue
        inside = [span for span in spans[number + 1 : number + 5] if span.kind != "text" or span.text.strip()]
        if len(inside) > 1 and inside[0].kind == "text" != inside[1].kind:
            label, markup = inside[0], text[tag.start : tag.end] + text[inside[1].start : inside[1].end]
            if "/" in label.text and " " not in label.text and label.text in markup:
                label.kind = "verbatim"  # It is a part of its address, as `owner/repository` is.
            elif names_its_language(label.text, markup):
                links[number] = label
            elif label.text == "English":  # The original's address often has no code.
                doubtful[number] = label
    links |= doubtful if links else {}
    for label in links.values():
        label.kind = "verbatim"
    return set(links)


def is_prose(token: Token, attribute: str) -> bool:
    if token.tag == "meta":
        name = token.attr("name") or token.attr("property") or ""
        return attribute == "content" and bool(_PROSE_META.fullmatch(name.lower()))
    if token.tag == "input" and attribute == "value":
        return (token.attr("type") or "").lower() in ("button", "reset", "submit")
    if token.tag in ("link", "style"):  # their title is the name of a style sheet
        return False
    return attribute in _PROSE_ATTRIBUTES or attribute == _PROSE_ATTRIBUTE_OF.get(token.tag or "")
