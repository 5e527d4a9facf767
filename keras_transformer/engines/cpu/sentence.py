"""A sentence on its way through the engine, and putting the finished ones together."""

from dataclasses import dataclass, field

import numpy as np

from keras_transformer.engines.cpu.guidance import Example
from keras_transformer.engines.cpu.search import SentenceSearch
from keras_transformer.inference.requests import Request
from keras_transformer.inference.results import Hypothesis, Translation, Word
from keras_transformer.text import coverage
from keras_transformer.text.patterns import matches, one_line
from keras_transformer.text.sentences import (
    LEAD,
    gap,
    with_signs,
)
from keras_transformer.text.stand_ins import Protected
from keras_transformer.text.units import with_kept_units
from keras_transformer.text.wrapping import blank_margins, unwrapped, wrapped_like


@dataclass
class Sentence:
    """One sentence of a request, on its way through the engine."""

    text: str
    request: Request  # Its `split` is whether the text was split, which the model too must allow.
    examples: list[Example]  # They are all of its request's, of which the search has the nearest.
    protected: Protected
    given: str  # What the model gets: the protected text, with any terms shown or other rewording.
    search: SentenceSearch
    lost: bool  # Whether some of its input had to be left out.
    drafts: list[Hypothesis] = field(default_factory=list)  # The model's own texts, with stand-ins.
    ids: list[int] = field(default_factory=list)  # The best draft's subwords.
    incomplete: bool = False  # Whether that draft was cut at a limit, or leaves something uncovered.
    parts: list["Sentence"] = field(default_factory=list)  # If it was cut in two, these take its place.
    alternatives: list[Hypothesis] = field(default_factory=list)  # Each text has the gap that follows it.
    words: list[Word] = field(default_factory=list)

    def final_parts(self) -> list["Sentence"]:
        return [one for part in self.parts for one in part.final_parts()] or [self]

    def better_parts(self) -> list["Sentence"]:
        """Its parts, unless they are no remedy. A model that fails on them too only invents more."""
        parts = self.final_parts()
        uncovered = sum(len(part.text) for part in parts if part.incomplete)
        return [self] if uncovered > coverage.MOST_UNCOVERED * len(self.text) else parts

    def with_kept_units(self, text: str) -> str:
        direction = self.request.direction
        return with_kept_units(text, self.drafts[0].text, direction.source, direction.target)


def is_lead(text: str, request: Request) -> bool:
    return request.options.split and not text[:1].isalnum() and matches(LEAD, text)


def without_margins(sentence: Sentence) -> tuple[str, str]:
    """The sentence and its best translation, with only those words that the model read or wrote."""
    texts = sentence.text, sentence.alternatives[0].text
    return (blank_margins(texts[0]), blank_margins(texts[1])) if sentence.request.options.split else texts


def finished(sentence: Sentence, draft: str, is_last: bool) -> str:
    """A draft as the user gets it, with the gap that follows it."""
    source, split = sentence.text, sentence.request.options.split
    if is_lead(source, sentence.request):
        return source
    if sentence.protected.copied and not sentence.protected.originals:
        text = one_line(unwrapped(source) if split else source)
    else:
        # An ellipsis that the source lacks comes from an example, and is written as it is there.
        has_sign = "..." not in source and any("…" in target for _, target in sentence.request.examples)
        signs = "…" + source if has_sign else source
        text = sentence.protected.restore(with_signs(signs, draft) if split else draft)
        text = with_signs(source, text) if sentence.protected.copied and split else text
    text = wrapped_like(source, text) if split else text
    return text + gap(source, text, split, is_last)


def joined(given: Request, sentences: list[Sentence]) -> Translation:
    """Alternative k joins each sentence's k-th, or its last, and its score is their mean."""
    searched = sum(bool(sentence.search.source) for sentence in sentences)
    alternatives = []
    for k in range(max(len(sentence.alternatives) for sentence in sentences)):
        parts = [sentence.alternatives[: k + 1][-1] for sentence in sentences]
        # Rounding to float32 gives the very score that a client of this engine gets.
        score = float(np.float32(sum(part.score for part in parts) / max(searched, 1)))
        alternatives.append(Hypothesis("".join(part.text for part in parts), score))

    words: list[Word] = []
    offset, source_offset = 0, sentences[0].request.start
    for sentence in sentences:
        words += (word.shifted(offset, source_offset) for word in sentence.words)
        offset += len(sentence.alternatives[0].text)
        source_offset += len(sentence.text)

    read = sentences[0].request
    truncated = (read.text, read.target_prefix) != (given.text, given.target_prefix)
    truncated |= any(sentence.lost or sentence.incomplete for sentence in sentences)
    return Translation(
        alternatives[0].text, alternatives[0].score, truncated, tuple(alternatives), tuple(words)
    )
