"""What each segment gets: the text that the memory has approved for it, or else the model's translation."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from statistics import fmean
from typing import NamedTuple

from babel import Locale, localedata

from keras_transformer.documents.markup.translating import MarkedTranslation, translate_marked
from keras_transformer.documents.report import Origin
from keras_transformer.documents.segments import (
    OBJECT,
    Close,
    Document,
    Inline,
    Marked,
    Open,
    Segment,
    joined,
    respaced,
    visible,
    worded_tags,
)
from keras_transformer.inference.requests import Request
from keras_transformer.inference.results import Translation, warning_codes
from keras_transformer.languages.tags import primary
from keras_transformer.text.sentences import whole_sentences

_TAG = re.compile(r"(</?\d+/?>)")

Translate = Callable[[list[Request]], list[Translation]]


class Outcome(NamedTuple):
    """A segment's translation, or else None and the `problem`."""

    content: Marked | None
    match: float | None = None
    score: float | None = None
    warnings: tuple[str, ...] = ()
    problem: str = ""

    @property
    def origin(self) -> Origin:
        if self.content is None:
            return Origin.SOURCE
        return Origin.MEMORY if self.match == 1 else Origin.MODEL


def translate_segments(segments: Sequence[Segment], like: Request, translate: Translate) -> list[Outcome]:
    """`like` gives the direction, the options, the glossary and the memory."""

    def search(texts: list[str], align: bool) -> list[Translation]:
        options = like.options
        if not options.sampling:  # Placeholders rely on protection, whatever the model's own setting is.
            options = replace(options, align=align, protect=options.protect is not False)
        return translate([like._replace(text=text, options=options) for text in texts])

    approved = [_approved(segment, like) for segment in segments]
    rest = [segment for segment, content in zip(segments, approved, strict=True) if content is None]
    found = map(_outcome, rest, translate_marked(rest, search))
    return [next(found) if content is None else Outcome(content, 1.0, 0.0) for content in approved]


def _approved(segment: Segment, like: Request) -> Marked | None:
    """The memory's translation with the marks where its translator put them, if it has them all."""
    marks = {_tag(part): part for part in segment.content if not isinstance(part, str)}
    if like.memory is None or not marks or _TAG.search(visible(segment.content)):
        return None
    if segment.samples and _has_several_plurals(like.direction.target):  # An entry does not say which it is.
        return None
    target = like.memory.exact(tagged(segment.content), like.direction.languages)
    content = joined(marks.get(piece, piece) for piece in _TAG.split(target or ""))
    is_whole = _nesting(content) == _nesting(segment.content) and not _TAG.search(visible(content))
    return content if is_whole else None


def _has_several_plurals(language: str | None) -> bool:
    """French has the form "many" only for millions."""
    code = primary(language or "")
    return not localedata.exists(code) or bool(Locale(code).plural_form.tags - {"one", "many"})


def _nesting(content: Marked) -> Counter[tuple[Inline, ...]]:
    """Each mark, after the tags that are open around it."""
    found, opened = Counter[tuple[Inline, ...]](), list[Inline]()
    for mark in (part for part in content if not isinstance(part, str)):
        found[*opened, mark] += 1
        opened = (
            [*opened, mark] if isinstance(mark, Open) else opened[:-1] if isinstance(mark, Close) else opened
        )
    return found


def approvals(segment: Segment, like: Request) -> list[str]:
    """All that the memory has approved for a segment, whole or for its sentences."""
    if like.memory is None:
        return []
    numbers = count(1)
    plain = re.sub(OBJECT, lambda _: f"X{next(numbers)}", visible(segment.content))
    texts = dict.fromkeys([tagged(segment.content), plain, *whole_sentences(plain, like.direction.source)])
    return [*filter(None, (like.memory.exact(text, like.direction.languages) for text in texts))]


def _outcome(segment: Segment, found: MarkedTranslation) -> Outcome:
    if found.content is None:
        return Outcome(None, problem=found.problem)
    emptied = worded_tags(segment.content) - worded_tags(found.content)
    matches = [result.match for result in found.results]
    return Outcome(
        respaced(segment.content, found.content),
        min(match or 0.0 for match in matches) if any(matches) else None,
        fmean(result.score for result in found.results) if found.results else None,
        warning_codes(found.results, ["tag"] if emptied else []),
    )


def fitted(document: Document, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The outcome of each of the document's segments, without the translations that it cannot hold."""
    outcomes = [
        outcome
        if outcome.content is None or document.fits(index, outcome.content)
        else Outcome(None, problem="its translation would not be valid in this format")
        for index, outcome in enumerate(outcomes)
    ]
    for index in document.misfits([outcome.content for outcome in outcomes]):
        outcomes[index] = Outcome(None, problem="it would change the file's structure")
    return outcomes


def tagged(content: Marked) -> str:
    """As a translation tool shows it: `Press <1>Save</1> or <2/>.`"""
    return "".join(map(_tag, content))


def _tag(part: Inline) -> str:
    if isinstance(part, str):
        return part
    number = part.id + 1
    return (
        f"<{number}>"
        if isinstance(part, Open)
        else f"</{number}>"
        if isinstance(part, Close)
        else f"<{number}/>"
    )
