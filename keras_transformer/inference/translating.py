"""Running requests on an engine: a long text goes in parts, and each result is checked for losses."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from statistics import fmean

from keras_transformer.inference.options import MAX_ALIGNED_WORDS, MAX_TEXT_BYTES
from keras_transformer.inference.requests import Engine, Request
from keras_transformer.inference.results import Hypothesis, PairScore, Translation, Word, warning_codes
from keras_transformer.inference.warnings import with_warnings
from keras_transformer.text.glossary import well_formed
from keras_transformer.text.sentences import END, SHIELD, gap, whole_sentences

_ROWS_PER_CALL = 1024  # The more rows an engine can sort by length, the less it pads.
_TAG_BYTES = 256  # A part leaves this much room for the tag that a signature needs before it.
_TO_LAST_CLAUSE = re.compile(r"(?s).*(?:[,;:]\s|[，、；])")
_TO_LAST_SPACE = re.compile(r"(?s).*\s")


def translate(engine: Engine, requests: Sequence[Request]) -> list[Translation]:
    """The translation of each request, with its warnings."""
    reserved = _TAG_BYTES if engine.directions.has_choice else 0
    by_request = [_as_parts(request, reserved) for request in requests]
    parts = [part for own in by_request for part in own]
    found: list[Translation] = []
    for start in range(0, len(parts), _ROWS_PER_CALL):
        found += engine.translate(parts[start : start + _ROWS_PER_CALL])
    rules = engine.rules
    checked = (
        with_warnings(one, part.text, part.glossary, rules) for part, one in zip(parts, found, strict=True)
    )
    return [_joined([part.text for part in own], [next(checked) for _ in own]) for own in by_request]


def score(engine: Engine, requests: Sequence[Request], targets: Sequence[str]) -> list[PairScore]:
    requests = [request._replace(text=well_formed(request.text)) for request in requests]
    found: list[PairScore] = []
    for start in range(0, len(requests), _ROWS_PER_CALL):
        rows = slice(start, start + _ROWS_PER_CALL)
        found += engine.score(requests[rows], list(map(well_formed, targets[rows])))
    return found


def _as_parts(request: Request, reserved: int) -> list[Request]:
    """Requests that an engine takes whole, each with only the glossary terms that could match in it."""
    text, prefix = well_formed(request.text), well_formed(request.target_prefix)
    # A target prefix belongs to the text as a whole.
    splits = request.options.split and not prefix
    texts = in_parts(text, request.options.align, request.direction.source, reserved) if splits else [text]
    starts = accumulate(map(len, texts), initial=request.start)
    return [
        Request(part, request.direction, request.options, request.glossary.for_text(part), prefix, start)
        for part, start in zip(texts, starts, strict=False)
    ]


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

    The patterns of `sentences.cuts` do the same, but RE2 is far too slow with them for parts this long.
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
