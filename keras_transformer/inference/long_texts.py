"""A text of any length as parts that a signature takes whole, and their translations as one."""

import re
from collections.abc import Iterator
from dataclasses import replace

from keras_transformer.inference.options import MAX_ALIGNED_WORDS, MAX_TEXT_BYTES
from keras_transformer.inference.results import WARNINGS, Hypothesis, Translation, Word
from keras_transformer.text.sentences import END, SHIELD
from keras_transformer.text.splitting import gap, whole_sentences

_TO_LAST_CLAUSE = re.compile(r"(?s).*(?:[,;:]\s|[，、；])")
_TO_LAST_SPACE = re.compile(r"(?s).*\s")


def in_parts(text: str, align: bool, language: str | None, reserved: int = 0) -> list[str]:
    """They end where sentences do, and add up to the text. Each leaves room for `reserved` bytes."""
    # A word takes at least a byte, and a translation rarely has more words than its source has bytes.
    most = MAX_ALIGNED_WORDS if align else MAX_TEXT_BYTES - reserved
    if len(text) * 4 <= most or len(encoded := text.encode(errors="replace")) <= most:
        return [text]
    text = encoded.decode().replace(END, " ").replace(SHIELD, " ")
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
        window = encoded[start : start + most_bytes].decode(errors="ignore")  # drops a cut character
        match = _TO_LAST_CLAUSE.match(window) or _TO_LAST_SPACE.match(window)
        yield (part := match[0] if match else window)
        start += len(part.encode())
    yield encoded[start:].decode()


def join_parts(parts: list[str], found: list[Translation]) -> Translation:
    """Alternative k joins each part's k-th, or its last. Its score is their mean, weighted by length."""
    if len(found) == 1:
        return found[0]

    def with_gap(index: int, text: str) -> str:
        # A part's final line breaks come back with it, but not a final space.
        return text if text[-1:].isspace() else text + gap(parts[index], text, False, index == len(parts) - 1)

    alternatives = []
    for k in range(max(len(one.alternatives) for one in found)):
        own = [one.alternatives[: k + 1][-1] for one in found]
        score = sum(one.score * len(part) for one, part in zip(own, parts, strict=True)) / sum(
            map(len, parts)
        )
        alternatives.append(Hypothesis("".join(with_gap(i, one.text) for i, one in enumerate(own)), score))

    words: list[Word] = []
    at = source_at = 0
    for index, one in enumerate(found):
        words += (
            Word(w.start + at, w.end + at, w.source_start + source_at, w.source_end + source_at, w.confidence)
            for w in one.words
        )
        at, source_at = at + len(with_gap(index, one.text)), source_at + len(parts[index])
    return replace(
        found[0],
        text=alternatives[0].text,
        score=alternatives[0].score,
        truncated=any(one.truncated for one in found),
        alternatives=tuple(alternatives),
        words=tuple(words),
        warnings=tuple(code for code in WARNINGS if any(code in one.warnings for one in found)),
    )
