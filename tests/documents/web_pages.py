"""For the tests of HTML, Markdown and JSON: a hostile translator, and a page as html5lib reads it."""

import re

import html5lib

from tests.documents import rewordings

HOSTILE_WORDS = r"""
    <b> </p> <!-- --> <script> &amp; &#60; & < > " ' '' \ * ** _ __ ~ ~~ ` ``` [ ] [a](b) [ref] [^1]
    ! # ## - + 1. 2) = === --- | $ $x$ : ( ) {{ }} {% { } . , Wort Wort Wort Größe 東京 😀
"""
HOSTILE = [*HOSTILE_WORDS.split(), *[" "] * 20, "\n", "\n\n", "\t", "    ", "\xa0"]


def scrambled(content, rng):
    return rewordings.scrambled(content, rng, HOSTILE)


def shown(document):
    return [rewordings.shown(one.content) for one in document.segments]


def shouted(document):
    return rewordings.rendered(document, rewordings.shouted)


def body(html):
    return html5lib.parse(f"<!DOCTYPE html><body>{html}", namespaceHTMLElements=False).find("body")


def structure(element):
    """The tree without its prose. Siblings are sorted, since a translation may swap them."""
    name = element.tag if isinstance(element.tag, str) else "comment"
    attributes = sorted((key, "" if key in ("alt", "title") else value) for key, value in element.items())
    is_kept = name in ("code", "script", "comment") or element.get("translate") == "no"
    text = " ".join("".join(element.itertext()).split()) if is_kept else ""
    return name, attributes, text, sorted(map(structure, element))


def characters(texts):
    """What a reader sees of `texts`, in no order and without space."""
    return sorted(re.sub(r"\s", "", "".join(texts)))


def prose(contents):
    return [part for content in contents for part in content if isinstance(part, str)]


def visible(element):
    """The texts of a page, with those of its `alt` and `title` attributes."""
    yield from (element.get(name, "") for name in ("alt", "title"))
    yield element.text or ""
    for child in element:
        yield from visible(child)
        yield child.tail or ""
