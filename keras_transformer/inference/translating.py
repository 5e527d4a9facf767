"""Running requests on an engine: a long text goes in parts, and each result is checked for losses.

A sentence that is not in the source language never reaches the engine, which would make something up.
Nor does one that a translation memory has approved, unless its alignment or alternatives are asked for.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, groupby
from statistics import fmean

from keras_transformer.checks import well_formed
from keras_transformer.inference.amending import without_copies, without_misleading
from keras_transformer.inference.options import (
    MAX_ALIGNED_WORDS,
    MAX_BEAM_SIZE,
    MAX_TEXT_BYTES,
    SearchDefaults,
)
from keras_transformer.inference.recalling import (
    aligning,
    as_translation,
    mean_match,
    recall,
)
from keras_transformer.inference.requests import Engine, Request
from keras_transformer.inference.results import Hypothesis, PairScore, Translation, Word, warning_codes
from keras_transformer.inference.warnings import with_warnings
from keras_transformer.languages.detection import foreign_language
from keras_transformer.languages.directions import Directions
from keras_transformer.languages.tags import primary
from keras_transformer.text.patterns import END, SHIELD, word_spans
from keras_transformer.text.sentences import gap, whole_sentences

Guess = Callable[[Engine, list[Request]], list[Translation]]

_ROWS_PER_CALL = 1024  # The more rows an engine can sort by length, the less it pads.
_RECALLED_CHARACTERS = 2**18  # Examples take many times the room of their texts, so no more are held at once.
_TAG_BYTES = 256  # A part leaves this much room for the tag that a signature needs before it.
_TO_LAST_CLAUSE = re.compile(r"(?s).*(?:[,;:]\s|[，、；])")
_TO_LAST_SPACE = re.compile(r"(?s).*\s")


def translate(engine: Engine, requests: Sequence[Request]) -> list[Translation]:
    """The translation of each request, with its warnings."""
    return _with_memory(engine, requests, _checked)


def translate_as_given(engine: Engine, requests: Sequence[Request]) -> list[Translation]:
    """For the rows of a signature: what their memory has not approved goes to the engine as it is."""
    return _with_memory(engine, requests, _guided)


def _with_memory(engine: Engine, requests: Sequence[Request], guess: Guess) -> list[Translation]:
    if all(request.memory is None for request in requests):
        return guess(engine, list(requests))
    if len(requests) > 1 and sum(len(request.text) for request in requests) > _RECALLED_CHARACTERS:
        halves = requests[: len(requests) // 2], requests[len(requests) // 2 :]
        return [one for half in halves for one in _with_memory(engine, half, guess)]
    by_request = [recall(request._replace(text=well_formed(request.text))) for request in requests]
    parts = [part for own in by_request for part in own]
    asked = [row for row, part in enumerate(parts) if part.needs_search]
    found = dict(zip(asked, guess(engine, [parts[row].request for row in asked]), strict=True))
    approved = [row for row, part in enumerate(parts) if part.approved is not None]
    read = [row for row in approved if parts[row].request.options.align]
    aligned = dict(zip(read, _in_calls(engine, [aligning(parts[row]) for row in read]), strict=True))
    found |= {row: as_translation(parts[row], found.get(row), aligned.get(row)) for row in approved}
    in_order = (found[row] for row in range(len(parts)))
    joined = (
        _joined([part.request.text for part in own], [next(in_order) for _ in own]) for own in by_request
    )
    return [replace(one, match=mean_match(own)) for one, own in zip(joined, by_request, strict=True)]


def _checked(engine: Engine, requests: Sequence[Request]) -> list[Translation]:
    by_request = [_as_parts(request, engine.directions) for request in requests]
    wanted = [part for own in by_request for part, language in own if not language]
    found = _guided(engine, wanted)
    narrow = [
        row
        for row, (part, one) in enumerate(zip(wanted, found, strict=True))
        if _lacks_alternatives(part, one)
    ]
    for row, one in zip(narrow, _in_calls(engine, [_widened(wanted[row]) for row in narrow]), strict=True):
        found[row] = one
    for row, sentences in without_copies(partial(_in_calls, engine), wanted, found).items():
        found[row] = _joined([text for text, _ in sentences], [one for _, one in sentences])
    checked = (with_warnings(one, part, engine.rules) for part, one in zip(wanted, found, strict=True))
    return [
        _joined(
            [part.text for part, _ in own],
            [_left_as_it_is(part, language) if language else next(checked) for part, language in own],
        )
        for own in by_request
    ]


def _guided(engine: Engine, requests: list[Request]) -> list[Translation]:
    found = _in_calls(engine, requests)
    amended = without_misleading(engine, partial(_in_calls, engine), requests, found)
    return [amended.get(row, one) for row, one in enumerate(found)]


def _in_calls(engine: Engine, requests: list[Request]) -> list[Translation]:
    starts = range(0, len(requests), _ROWS_PER_CALL)
    return [one for start in starts for one in engine.translate(requests[start : start + _ROWS_PER_CALL])]


def _lacks_alternatives(request: Request, found: Translation) -> bool:
    """Whether the model's own beam was too narrow for `n_best`. A server does not tell how wide that is."""
    count, options = len(found.alternatives), request.options
    return (
        not options.beam_size
        and count < options.n_best
        and (count == 1 or options.n_best > SearchDefaults.beam_size)
    )


def _widened(request: Request) -> Request:
    """The beam has room to spare, since different subwords may spell the same text."""
    beam_size = min(2 * request.options.n_best, MAX_BEAM_SIZE)
    return request._replace(options=replace(request.options, beam_size=beam_size))


def score(engine: Engine, requests: Sequence[Request], targets: Sequence[str]) -> list[PairScore]:
    requests = [request._replace(text=well_formed(request.text)) for request in requests]
    found: list[PairScore] = []
    for start in range(0, len(requests), _ROWS_PER_CALL):
        rows = slice(start, start + _ROWS_PER_CALL)
        found += engine.score(requests[rows], list(map(well_formed, targets[rows])))
    return found


def _as_parts(request: Request, directions: Directions) -> list[tuple[Request, str | None]]:
    """Requests that an engine takes whole, each with the language that it is in, if that is a foreign one.

    A request has only the glossary terms that could match in it.
    """
    text, prefix, options = well_formed(request.text), well_formed(request.target_prefix), request.options
    parts: list[tuple[str, str | None]] = [(text, None)]
    if options.split and not prefix:  # A target prefix belongs to the text as a whole.
        reserved = _TAG_BYTES if directions.has_choice else 0
        if request.direction.languages and options.protect is not False:
            parts = _by_language(text, directions.sources_like(request.direction))
        parts = [
            (part, language)
            for run, language in parts
            for part in in_parts(run, options.align, request.direction.source, reserved)
        ]
    starts = accumulate((len(part) for part, _ in parts), initial=request.start)
    request = request._replace(target_prefix=prefix)
    return [
        (request._replace(text=part, glossary=request.glossary.for_text(part), start=start), language)
        for (part, language), start in zip(parts, starts, strict=False)
    ]


def _by_language(text: str, sources: Collection[str]) -> list[tuple[str, str | None]]:
    """Runs of sentences, each with its language, or with None if it may be in one of `sources`."""
    sentences = whole_sentences(text.replace(END, " ").replace(SHIELD, " "))
    runs = groupby(sentences, lambda sentence: foreign_language(sentence, sources))
    return [("".join(run), language) for language, run in runs]


def _left_as_it_is(request: Request, language: str) -> Translation:
    text = request.text
    spans = word_spans(text) if request.options.align else []
    words = tuple(Word(*span, *span, 1.0).shifted(0, request.start) for span in spans)
    is_target = language == primary(request.direction.target or "")
    return Translation(
        text, 0.0, False, (Hypothesis(text, 0.0),), words, () if is_target else ("untranslated",)
    )


def in_parts(text: str, align: bool, language: str | None, reserved: int = 0) -> list[str]:
    """Parts that end where sentences do, and add up to the text. Each leaves room for `reserved` bytes."""
    # A word takes at least a byte, and a translation rarely has more words than its source has bytes.
    most = MAX_ALIGNED_WORDS if align else MAX_TEXT_BYTES - reserved
    if len(text) * 4 <= most or len(text.encode()) <= most:
        return [text]
    text = text.replace(END, " ").replace(SHIELD, " ")
    sentences = (part for whole in whole_sentences(text, language) for part in _within(whole, most))
    parts: list[list[str]] = [[]]
    size = 0
    for sentence in sentences:
        size += (own := len(sentence.encode()))
        if size > most and parts[-1]:
            parts.append([])
            size = own
        parts[-1].append(sentence)
    return ["".join(part) for part in parts]


def _within(sentence: str, most_bytes: int) -> Iterator[str]:
    """The sentence in parts that fit, cut at a clause, else at a space, else anywhere.

    The engine cuts it further, so these cuts need not be the best.
    """
    encoded, start = sentence.encode(), 0
    while len(encoded) - start > most_bytes:
        window = encoded[start : start + most_bytes].decode(errors="ignore")  # This drops a cut character.
        match = _TO_LAST_CLAUSE.match(window) or _TO_LAST_SPACE.match(window)
        yield (part := match[0] if match else window)
        start += len(part.encode())
    yield encoded[start:].decode()


def _joined(parts: list[str], found: list[Translation]) -> Translation:
    """Alternative k joins each part's k-th, or its last. Its score is their mean, weighted by length."""
    if len(found) == 1:
        return found[0]

    def with_gap(index: int, text: str) -> str:
        # A part's final line breaks come back with it, but not a final space.
        return text if text[-1:].isspace() else text + gap(parts[index], text, False, index == len(parts) - 1)

    alternatives, lengths = [], list(map(len, parts))
    for k in range(max(len(one.alternatives) for one in found)):
        own = [one.alternatives[: k + 1][-1] for one in found]
        mean = fmean([one.score for one in own], lengths)
        alternatives.append(Hypothesis("".join(with_gap(i, one.text) for i, one in enumerate(own)), mean))

    words: list[Word] = []
    offset = 0
    for index, one in enumerate(found):
        words += (word.shifted(offset, 0) for word in one.words)
        offset += len(with_gap(index, one.text))
    best, truncated = alternatives[0], any(one.truncated for one in found)
    return Translation(
        best.text, best.score, truncated, tuple(alternatives), tuple(words), warning_codes(found)
    )
