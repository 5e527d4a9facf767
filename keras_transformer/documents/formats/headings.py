"""Keeps links to headings alive. A builder makes a heading's id from its words, which a translation changes.

So each heading is given the id that it had in the source, in the syntax that its builder reads.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from html import escape
from itertools import pairwise

import regex

from keras_transformer.documents.formats.sites import Site
from keras_transformer.documents.formats.source_ranges import SourceRange

_OWN_ID = re.compile(r"""(?:\{:?|\{/\*|<!--|\s)\s*(?:#|id=["']?)([^\s"'}]+)""")
_CLOSING_SIGNS = re.compile(r"[ \t]+#+")
_DIRECTIVE = re.compile(r"(?<!:):[^\W_](?:[\w-]*[^\W_])?+(?!:)")
_LOOSE_UNDERSCORE = re.compile(r"(?<![^\W_])_|_(?![^\W_])")


@dataclass(frozen=True)
class Heading:
    """A heading of the source, or the title of a tab."""

    level: int  # 0 for a tab
    start: int
    end: int  # where its id goes: after its words, or before the closing brace of its attributes
    words: str
    own_id: str = ""
    has_attributes: bool = False


def read_heading(level: int, spans: Sequence[SourceRange], text: str, site: Site) -> Heading:
    """The heading whose content is `spans`, which are ranges of `text`."""
    *inner, last = spans
    heading = Heading(level, spans[0].start, last.end, "")
    source = text[last.start : last.end]
    is_comment = site.builder == "docusaurus" and source.startswith(("{/*", "<!--"))
    if (last.name == "attributes" or is_comment) and (match := _OWN_ID.search(source)):
        return replace(heading, own_id=match[1].replace("\\", ""))
    if last.name == "attributes" and text[last.start - 1] == " " and site.has_attributes:
        return replace(
            heading, end=last.end - 1, words=_words(inner, text, site).strip(), has_attributes=True
        )
    if site.builder == "hugo" and site.has_attributes and (signs := _CLOSING_SIGNS.match(text, last.end)):
        heading = replace(heading, end=signs.end())
    return replace(heading, words=_words(spans, text, site))


def read_tabs(spans: Sequence[SourceRange], text: str, site: Site) -> Iterator[Heading]:
    """The title in each line such as `=== "Title"`, which lies between two barriers."""
    barriers = [index for index, span in enumerate(spans) if span.kind == "barrier"]
    for first, last in pairwise(barriers):
        if (
            first + 1 < last
            and spans[first].name == "template"
            and text.startswith("===", spans[first].start)
        ):
            yield read_heading(0, spans[first + 1 : last], text, site)


def _words(spans: Sequence[SourceRange], text: str, site: Site) -> str:
    """The text from which the builder makes the id."""
    parts: list[str] = []
    opened: list[list[SourceRange]] = []  # each open Markdown element, and then its children so far
    for span in spans:
        if span.markdown and span.kind == "close" and opened:
            opened.pop()
            continue
        if opened and not (span.kind == opened[-1][-1].kind == "text"):
            opened[-1].append(span)
        in_picture = site.builder in ("", "mkdocs") and any(element[0].name == "img" for element in opened)
        past_first_child = site.builder == "hugo" and any(len(element) > 2 for element in opened)
        if span.markdown and span.kind == "open":
            opened.append([span])
        elif not (in_picture or past_first_child):
            parts.append(_shown(span, text, site))
    words = "".join(parts)
    return words.strip() if site.builder in ("hugo", "mkdocs") else words


def _shown(span: SourceRange, text: str, site: Site) -> str:
    source = text[span.start : span.end]
    if span.kind == "text":
        words = re.sub("---?", "–", span.text) if site.has_dashes else span.text
        return _DIRECTIVE.sub("", words) if site.builder == "docusaurus" else words
    if span.name == "Code":
        return span.text
    if span.name == "FootnoteReference" or (span.name == "icon" and site.has_icons):
        return ""
    if span.name in ("Autolink", "address"):
        return "" if site.builder == "hugo" else source
    return source if span.name in ("template", "icon", "InlineMath") else ""


def _slug(words: str, site: Site) -> str:
    if site.slugs in ("python", "github-ascii"):
        words = unicodedata.normalize("NFKD", words).encode("ascii", "ignore").decode()
    words = words if site.keeps_case else words.lower()
    if site.slugs == "blackfriday":
        return "-".join(re.findall(r"[^\W_]+", words))
    if site.slugs in ("python", "unicode"):
        gap = rf"[{re.escape(site.separator)}\s]+"
        return re.sub(gap, lambda _: site.separator, re.sub(r"[^\w\s-]", "", words).strip())
    if site.slugs == "pymdownx":
        return re.sub(r"[^\w -]", "", unicodedata.normalize("NFC", words)).replace(" ", site.separator)
    others = r"[^\p{L}\p{Nd}_ -]" if site.builder == "hugo" else r"[^\p{Alphabetic}\p{M}\p{Nd}\p{Pc} -]"
    return str(regex.sub(others, "", words)).replace(" ", "-")


def _ids(headings: Sequence[Heading], site: Site) -> Iterator[tuple[str, bool]]:
    """Each heading's id, and whether it competes for that with another, so that one of them is numbered."""
    slugs = [heading.own_id or _slug(heading.words, site) for heading in headings]
    counts, numbers = Counter(slugs), Counter[str]()
    is_python = site.builder == "mkdocs"
    # Python-Markdown reserves the given ids first, Hugo as it meets them, and Docusaurus not at all.
    used = {"", *(heading.own_id for heading in headings)} if is_python else set()
    for heading, slug in zip(headings, slugs, strict=True):
        found = base = slug or ("heading" if site.builder == "hugo" else "")
        while found in used and not heading.own_id:
            numbers[base] += 1
            found = f"{base}{'_' if is_python else '-'}{numbers[base]}"
        if not (heading.own_id and site.builder == "docusaurus"):
            used.add(found)
        yield found, counts[slug] > 1 or found != slug


def anchors(headings: Sequence[Heading], site: Site) -> Iterator[tuple[Heading, list[str], bool]]:
    """The headings that have no id of their own, each with its ids and whether it competes for them."""
    # With no known builder, a page must also work in MkDocs, whose rule sometimes gives another id.
    rules = [site] if site.builder or site.is_mdx else [site, Site("mkdocs", slugs="python")]
    proper = [heading for heading in headings if heading.level]
    ids: dict[Heading, str] = {}
    for heading, *found in zip(proper, *(_ids(proper, rule) for rule in rules), strict=True):
        ids[heading], competes = found[0]
        # Docusaurus gives a title no id, and would show the braces in the browser's tab. A heading with no
        # words is filled in by a plug-in, which may bring an id.
        if heading.words and not heading.own_id and (site.builder, heading.level) != ("docusaurus", 1):
            others = [name for name, _ in found[1:] if heading.words.isascii()]
            yield heading, [name for name in dict.fromkeys([ids[heading], *others]) if name], competes
    used, numbers, above = set(ids.values()), Counter[str](), ""
    for heading in sorted(headings, key=lambda heading: heading.start):
        if heading.level:
            above = f"{ids[heading]}-" if site.tab_ids == "heading and title" else ""
            continue
        name = slug = above + _slug(heading.words, Site("mkdocs", slugs="pymdownx"))
        while name in used:
            numbers[slug] += 1
            name = f"{slug}_{numbers[slug]}"
        used.add(name)
        yield heading, [name], False


def written(heading: Heading, name: str, site: Site) -> str:
    """What gives `heading` this id, at its `end`."""
    if not (site.has_attributes and heading.level):
        return f'<a id="{escape(name)}"></a>'
    if site.builder != "hugo":  # The others look for emphasis before they read the id.
        name = _LOOSE_UNDERSCORE.sub(r"\\_", name)
    # MkDocs's magiclink would take `#2021` for an issue.
    attribute = f"id={name}" if site.builder == "mkdocs" and name[0].isdigit() else f"#{name}"
    if heading.has_attributes:
        return f" {attribute} "
    # MDX would run what is in bare braces, and for MkDocs's macros `{#` would begin a comment.
    opening, closing = {"docusaurus": ("\\{", "}"), "mkdocs": ("{ ", " }")}.get(site.builder, ("{", "}"))
    return f" {opening}{attribute}{closing}"
