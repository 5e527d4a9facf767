"""Asking a translation memory before an engine: what it has approved, and which examples guide the rest."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from rapidfuzz.distance import Levenshtein

from keras_transformer.inference.options import MAX_TEXT_BYTES, SearchOptions
from keras_transformer.inference.requests import Request
from keras_transformer.inference.results import Hypothesis, Translation, Word
from keras_transformer.inference.warnings import with_warnings
from keras_transformer.languages.directions import Direction
from keras_transformer.text.patterns import END, SHIELD, compiled, word_spans
from keras_transformer.text.sentences import LEAD, whole_sentences

if TYPE_CHECKING:
    from keras_transformer.memory.memory import TranslationMemory

_MOST_EXAMPLES = 64  # for one request; a text with more goes in parts
_NEARLY = 0.99
_LETTER = re.compile(r"[^\W\d_]")


class Recalled(NamedTuple):
    """A text, or some of its sentences, as a request with examples in place of its memory."""

    request: Request
    approved: str | None = None
    match: float | None = None  # The best similarity; of several sentences, its mean by their lengths.

    @property
    def needs_search(self) -> bool:
        """Approved text comes first, and any further alternatives are the model's."""
        return self.approved is None or self.request.options.n_best > 1


def recall(request: Request) -> list[Recalled]:
    """The request in parts that add up to it. It is cut only around sentences that are approved."""
    if request.memory is None:
        return [Recalled(request)]
    request.memory.warn_if_lacking(request.direction.languages)
    text = request.text
    whole = _recalled(request, text)
    if whole.approved is not None or not request.options.split or request.target_prefix:
        return [whole]
    sentences = memory_units(text.replace(END, " ").replace(SHIELD, " "), request.direction, request.memory)
    if len(sentences) < 2:
        return [whole]
    parts, start = [], request.start
    runs = list(_runs([_recalled(request, sentence) for sentence in sentences], whole))
    for run in runs:
        own = "".join(one.request.text for one in run) if len(runs) > 1 else text
        if run[0].approved is not None:
            parts.append(run[0]._replace(request=run[0].request._replace(start=start)))
        else:
            examples = chain(*(one.request.examples for one in run), whole.request.examples)
            part = whole.request._replace(text=own, start=start, examples=tuple(dict.fromkeys(examples)))
            parts.append(Recalled(part, None, max(mean_match(run) or 0, whole.match or 0) or None))
        start += len(own)
    return parts


def memory_units(text: str, direction: Direction, memory: "TranslationMemory | None") -> list[str]:
    """The text's sentences, except that a paragraph stays whole if it is approved as a whole."""
    sentences = whole_sentences(text, direction.source)
    if memory is None:
        return sentences
    units, first = [], 0
    for stop, sentence in enumerate(sentences, 1):
        if stop == len(sentences) or "\n" in sentence[len(sentence.rstrip()) :]:
            own, first = sentences[first:stop], stop
            is_approved = len(own) > 1 and memory.exact("".join(own), direction.languages)
            units += ["".join(own)] if is_approved else own
    return units


def mean_match(parts: list[Recalled]) -> float | None:
    """1.0 only if all is approved. Parts without words do not count."""
    parts = [part for part in parts if part.match or _LETTER.search(part.request.text)]
    if not any(part.match for part in parts):
        return None
    if all(part.match == 1 for part in parts):
        return 1.0
    return min(
        fmean([part.match or 0 for part in parts], [len(part.request.text) for part in parts]), _NEARLY
    )


def _recalled(request: Request, text: str) -> Recalled:
    memory, languages = request.memory, request.direction.languages
    assert memory is not None
    request = request._replace(text=text, memory=None)
    approved = memory.exact(text, languages)
    if approved is None and (lead := compiled(LEAD).match(text)[0]).strip():  # A bullet is copied.
        approved = memory.exact(text.removeprefix(lead), languages)
        approved = approved and lead + approved
    if approved is not None and approved.lstrip().startswith(request.target_prefix.strip()):
        return Recalled(request, approved, 1.0)
    found = memory.examples(text, languages) if len(text) <= MAX_TEXT_BYTES else []
    examples = dict.fromkeys([*request.examples, *((one.source, one.target) for one in found)])
    return Recalled(request._replace(examples=tuple(examples)), None, found[0].similarity if found else None)


def _runs(sentences: list[Recalled], whole: Recalled) -> Iterator[list[Recalled]]:
    """Each approved sentence by itself, and the others together as far as their examples fit a request."""
    run: list[Recalled] = []
    for sentence in sentences:
        longer = [*run, sentence]
        if run and (run[0].approved or sentence.approved or _is_crowded(sentence, [*longer, whole])):
            yield run
            run = []
        run.append(sentence)
    yield run


def _is_crowded(last: Recalled, parts: list[Recalled]) -> bool:
    if not last.request.examples:
        return False
    examples = [example for part in parts for example in part.request.examples]
    size = sum(len(side.encode()) for example in examples for side in example)
    return len(examples) > _MOST_EXAMPLES or size > MAX_TEXT_BYTES // 2


def aligning(part: Recalled) -> Request:
    """A request that has the model read the approved text, so that its attention tells the words' origins."""
    options = SearchOptions(beam_size=1, split=False, align=True, protect=part.request.options.protect)
    return Request(part.request.text, part.request.direction, options, start=part.request.start)._replace(
        target_prefix=(part.approved or "").strip()
    )


def as_translation(part: Recalled, others: Translation | None, aligned: Translation | None) -> Translation:
    """The result for an approved part. `others` gives the alternatives, and `aligned` answers `aligning`."""
    request, text = part.request, part.approved or ""
    guesses = [one for one in (others.alternatives if others else ()) if one.text.strip() != text.strip()]
    alternatives = (Hypothesis(text, 0.0), *guesses)[: request.options.n_best]
    words = words_of(text, request, aligned) if aligned else ()
    found = Translation(text, 0.0, False, alternatives, words, match=1.0)
    if not request.glossary:
        return found
    # A person has approved it, so only a disagreement with the glossary is worth a warning.
    checked = with_warnings(found, request._replace(glossary=request.glossary.for_text(request.text)), None)
    return replace(found, warnings=tuple(code for code in checked.warnings if code == "term"))


def words_of(text: str, request: Request, aligned: Translation) -> tuple[Word, ...]:
    """The words of `text`. One that the model could not spell comes from the source as a whole."""
    spans = word_spans(text)
    own, read = (
        [text[start:end] for start, end in spans],
        [aligned.text[w.start : w.end] for w in aligned.words],
    )
    origins = [(request.start, request.start + len(request.text))] * len(spans)
    for step in Levenshtein.opcodes(own, read):
        if step.tag in ("equal", "replace"):
            for index, word in zip(
                range(step.src_start, step.src_end), aligned.words[step.dest_start :], strict=False
            ):
                origins[index] = word.source_start, word.source_end
    return tuple(Word(*span, *origin, 1.0) for span, origin in zip(spans, origins, strict=True))
