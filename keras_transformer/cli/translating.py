"""What `translate` does with its input: lines as they arrive, or a whole document."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import TextIO

from keras_transformer.cli.output import json_line
from keras_transformer.cli.streams import Input
from keras_transformer.formats.documents import MAX_SEGMENT, Document
from keras_transformer.formats.files import decode, line_batches
from keras_transformer.formats.report import excerpt
from keras_transformer.inference.results import Translation
from keras_transformer.progress import Progress, say

Search = Callable[[list[str]], list[Translation]]

_BATCH_LINES = 512
_BATCH_CHARACTERS = 200_000
_TITLE = "Translating"
_CUT_SHORT = "the text, its translation or a glossary term is cut short at a limit"


def count_lines(source: Input, encoding: str | None) -> int:
    return sum(map(len, _lines(source, encoding)))


def translate_lines(
    source: Input,
    encoding: str | None,
    search: Search,
    show: Callable[[Translation], str],
    stream: TextIO,
    total: int | None,
) -> None:
    """With a `total`, progress is shown."""
    done = 0
    with Progress(_TITLE, total) if total else nullcontext() as progress:
        for batch in (batch for lines in _lines(source, encoding) for batch in _batches(lines)):
            for line, result in zip(batch, search([line[:MAX_SEGMENT] for line in batch]), strict=True):
                done += 1
                if result.truncated or len(line) > MAX_SEGMENT:
                    _warn(source.name, done, _CUT_SHORT)
                stream.write(show(result))
            stream.flush()
            if progress:
                progress.update(done, log=done == total)


def translate_document(document: Document, name: str, search: Search, stream: TextIO) -> None:
    truncated: set[str] = set()

    def translate_all(texts: list[str]) -> list[str]:
        results: list[Translation] = []
        with Progress(_TITLE, len(texts)) as progress:
            for batch in _batches(texts):
                results += search(batch)
                progress.update(len(results))
        truncated.update(text for text, result in zip(texts, results, strict=True) if result.truncated)
        return [result.text for result in results]

    outcome = document.translate(translate_all)
    stream.write(outcome.text)
    for line in sorted({line for line, text in outcome.inputs if text in truncated}):
        _warn(name, line, _CUT_SHORT)
    for line, texts in outcome.untranslated:
        _warn(
            name, line, f"left untranslated, as its placeholders or tags did not survive: {excerpt(texts[0])}"
        )
    left = len(outcome.untranslated)
    say(f"{name}: {outcome.translated:,} translated, {left:,} left untranslated")


def _lines(source: Input, encoding: str | None) -> Iterator[list[str]]:
    return line_batches(decode(source.chunks(), source.name, encoding), source.name, cut=True)


def _batches(lines: list[str]) -> Iterator[list[str]]:
    start = size = 0
    for stop, line in enumerate(lines, 1):
        size += len(line)
        if stop - start == _BATCH_LINES or size >= _BATCH_CHARACTERS or stop == len(lines):
            yield lines[start:stop]
            start, size = stop, 0


def plain_result(alternatives: bool, result: Translation) -> str:
    if not alternatives:
        return result.text + "\n"
    return "\t".join(hypothesis.text.replace("\t", " ") for hypothesis in result.alternatives) + "\n"


def json_result(alternatives: bool, words: bool, result: Translation) -> str:
    record = {"translation": result.text, "score": result.score, "truncated": result.truncated}
    if alternatives:
        record["alternatives"] = [
            {"translation": one.text, "score": one.score} for one in result.alternatives
        ]
    if words:
        record["words"] = list(map(dataclasses.asdict, result.words))
    return json_line(record)


def _warn(name: str, line: int, problem: str) -> None:
    say(f"warning: {name}, line {line}: {problem}")
