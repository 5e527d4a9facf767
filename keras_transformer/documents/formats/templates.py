"""The syntax of template engines, which is hidden before a parser of HTML or Markdown sees the text."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import replace

from keras_transformer.documents.formats.source_ranges import Piece


def _between(start: str, end: str, never: str = r"`|</|\n\s*\n") -> str:
    """A match gives up at the next `start`, so that many unclosed ones take linear time."""
    return rf"{start}(?:(?!{start}|{never}).)*?{end}"


# Jinja, Liquid, Handlebars, Go and their like. Words must not cross a statement, such as `{% else %}`.
STATEMENT = "|".join(
    [
        _between(r"\{%-? *(?:comment|highlight)\b", r"\{%-? *end(?:comment|highlight) *-?%\}", "```"),
        _between(r"\{%", r"%\}", r"`|\n\s*\n"),
        _between(r"\{#(?=\s)", r"#\}"),
        _between(r"\{\{(?=[-~ ]*(?:[#/^!>%<]|(?:if|else|end|range|with|define|block)\b))", r"\}\}", "`"),
    ]
)
VALUE = "|".join([_between(r"\{\{(?!\{)", r"\}\}"), r"\{\{\{[^{}`\n]*\}\}\}", r"\$\{[^{}`\n]*\}"])
# PHP, ERB, EJS, JSP, Template Toolkit, and the brackets that Vue and Polymer use beside another engine
SERVER_STATEMENT = "|".join(
    [
        r"<\?php\b(?! +echo\b).*?(?:\?>|\Z)",
        _between("<%(?![=-])", "%>", "<%"),
        _between(r"\[%(?=-? *[A-Z]{2})", r"%\]", r"\[%"),
    ]
)
SERVER_VALUE = "|".join(
    [
        r"<\?(?:=|php\b).*?(?:\?>|\Z)",
        _between("<%", "%>", "<%"),
        _between(r"\[%", r"%\]"),
        r"\[\[ ?[\w.$]+ ?\]\]",
    ]
)

_OPENING = re.compile(r"\{(?=[{%#:.]|\Z)|(?<=\$)\{")


def syntax(statement: str, value: str) -> re.Pattern[str]:
    return re.compile(f"(?P<statement>{statement})|{value}", re.DOTALL | re.MULTILINE)


def hide(text: str, pattern: re.Pattern[str]) -> tuple[str, list[Piece]]:
    """A text of the same length in which each match means nothing, and the matches."""
    hidden = []

    def mask(match: re.Match[str]) -> str:
        hidden.append(Piece("edge" if match["statement"] else "word", *match.span(), "template"))
        return "{" + "x" * (len(match[0]) - 2) + "}"

    return pattern.sub(mask, text), hidden


def reveal(pieces: Iterable[Piece], hidden: list[Piece], view: str) -> Iterator[Piece]:
    """`pieces`, with what was hidden cut out of the texts. A text that is cut has its source as its prose."""
    done = 0
    for piece in pieces:
        index = bisect_right(hidden, piece.start, key=lambda found: found.end)
        if piece.kind != "text" or index == len(hidden) or hidden[index].start >= piece.end:
            yield piece
            continue
        at = max(piece.start, done)
        while index < len(hidden) and (found := hidden[index]).start < piece.end:
            if found.start >= done:
                if at < found.start:
                    yield replace(piece, start=at, end=found.start, text=view[at : found.start])
                yield found
                at = done = found.end
            index += 1
        if at < piece.end:
            yield replace(piece, start=at, text=view[at : piece.end])


def escape(prose: str) -> str:
    """`prose`, which can no longer open a template's tag."""
    return _OPENING.sub("&#123;", prose)
