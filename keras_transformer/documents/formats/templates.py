"""The tags of template engines. They are hidden from the parsers, then revealed as ranges of their own."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from keras_transformer.documents.formats.source_ranges import SourceRange


def delimited(start: str, end: str, never: str = r"`|</|\n\s*\n") -> str:
    """A pattern from `start` to `end`. It fails at the next `start`, so unclosed ones take linear time.

    Outside a quoted string, it also fails at `never`.
    """
    strings = "|".join(rf"{quote}(?:(?!{start}|{end})[^{quote}\n])*+{quote}" for quote in "\"'")
    return rf"{start}(?>{strings}|(?!{start}|{never})(?s:.))*?{end}"


# Jinja, Liquid, Handlebars, Go and their like. A value is copied as a word of the sentence. No word may cross
# a statement, such as `{% else %}`.
STATEMENTS = [
    delimited(r"\{%-? *(?:comment|highlight)\b", r"\{%-? *end(?:comment|highlight) *-?%\}", "```"),
    delimited(r"\{%", r"%\}", r"`|\n\s*\n"),
    delimited(r"\{#(?=\s)", r"#\}"),
    delimited(r"\{\{(?=[-~ ]*(?:[#/^!>%<]|(?:if|else|end|range|with|define|block)\b))", r"\}\}", "`"),
]
VALUES = [delimited(r"\{\{(?!\{)", r"\}\}"), r"\{\{\{[^{}`\n]*\}\}\}", r"\$\{[^{}`\n]*\}"]


def mask(length: int) -> str:
    """Text that every parser takes for a plain word with punctuation around it."""
    return "{" + "x" * (length - 2) + "}" if length > 1 else "." * length


def hide(text: str, pattern: re.Pattern[str]) -> tuple[str, list[SourceRange]]:
    """Mask each match of `pattern`. Returns that text, and the matches' ranges."""
    hidden = []

    def masked(match: re.Match[str]) -> str:
        hidden.append(SourceRange("barrier" if match["statement"] else "verbatim", *match.span(), "template"))
        return mask(len(match[0]))

    return pattern.sub(masked, text), hidden


def reveal(spans: Iterable[SourceRange], hidden: Sequence[SourceRange], view: str) -> Iterator[SourceRange]:
    """Split the texts among `spans` around the `hidden` ranges. The parts take their prose from `view`."""
    done = 0
    for span in spans:
        index = bisect_right(hidden, span.start, key=lambda found: found.end)
        if span.kind != "text" or index == len(hidden) or hidden[index].start >= span.end:
            yield span
            continue
        at = max(span.start, done)
        while index < len(hidden) and (found := hidden[index]).start < span.end:
            if found.start >= done:
                if at < found.start:
                    yield replace(span, start=at, end=found.start, text=view[at : found.start])
                yield found
                at = done = found.end
            index += 1
        if at < span.end:
            yield replace(span, start=at, text=view[at : span.end])
