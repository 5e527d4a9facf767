"""Translating a whole input in batches, lines as they arrive or a document, with progress and warnings."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext

from keras_transformer.formats.documents import MAX_SEGMENT, Document
from keras_transformer.formats.report import excerpt
from keras_transformer.inference.results import Translation
from keras_transformer.progress import Progress, say

Search = Callable[[list[str]], list[Translation]]

_BATCH_LINES = 512
_BATCH_CHARACTERS = 200_000
_TITLE = "Translating"
_CUT_SHORT = "the text, its translation or a glossary term is cut short at a limit"


def translate_lines(
    arriving: Iterable[list[str]], name: str, search: Search, total: int | None = None
) -> Iterator[list[Translation]]:
    """The results for each list of lines, before waiting for the next. With a `total`, show progress."""
    done = 0
    with Progress(_TITLE, total) if total else nullcontext() as progress:
        for batch in (batch for lines in arriving for batch in _batches(lines)):
            results = search([line[:MAX_SEGMENT] for line in batch])
            for line, result in zip(batch, results, strict=True):
                done += 1
                if result.truncated or len(line) > MAX_SEGMENT:
                    _warn(name, done, _CUT_SHORT)
            yield results
            if progress:
                progress.update(done, log=done == total)


def translate_document(document: Document, name: str, search: Search) -> str:
    """The text of the translated document. What was cut short or left untranslated is reported."""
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
    for line in sorted({line for line, text in outcome.inputs if text in truncated}):
        _warn(name, line, _CUT_SHORT)
    for line, texts in outcome.untranslated:
        _warn(
            name, line, f"left untranslated, as its placeholders or tags did not survive: {excerpt(texts[0])}"
        )
    left = len(outcome.untranslated)
    say(f"{name}: {outcome.translated:,} translated, {left:,} left untranslated")
    return outcome.text


def _batches(lines: list[str]) -> Iterator[list[str]]:
    start = size = 0
    for stop, line in enumerate(lines, 1):
        size += len(line)
        if stop - start == _BATCH_LINES or size >= _BATCH_CHARACTERS or stop == len(lines):
            yield lines[start:stop]
            start, size = stop, 0


def _warn(name: str, line: int, problem: str) -> None:
    say(f"warning: {name}, line {line}: {problem}")
