"""Translating a whole input in batches, lines as they arrive or a document, with progress and warnings."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from statistics import fmean
from typing import NamedTuple

from keras_transformer.documents.choosing import open_document
from keras_transformer.documents.file import DocumentFile
from keras_transformer.documents.markup.translating import translate_marked
from keras_transformer.documents.segments import Document, Marked, respaced, worded_tags
from keras_transformer.errors import Adapted, UserError, excerpt
from keras_transformer.files.reading import MAX_LINE
from keras_transformer.inference.results import WARNINGS, Hypothesis, Translation
from keras_transformer.inference.rows import Wish
from keras_transformer.languages.directions import Direction, Directions
from keras_transformer.progress import Progress, logger

Search = Callable[..., list[Translation]]  # takes the texts and, for a document, `align=`

_FORMATS = {"html": "HTML", "markdown": "Markdown"}
_DECLARES_LANGUAGE = re.compile(r"<\w[^<>]*\slang\s*=", re.IGNORECASE)
_BATCH_LINES = 512
_BATCH_CHARACTERS = 200_000
_TITLE = "Translating"


class _Outcome(NamedTuple):
    """What became of a segment."""

    source: Marked
    content: Marked | None  # None if it is left as it is
    problem: str  # and then why
    results: list[Translation]  # the model's, for its lines

    @property
    def codes(self) -> tuple[str, ...]:
        """The warnings about it."""
        if self.content is None:
            return ("untranslated",)
        emptied = worded_tags(self.source) - worded_tags(self.content)
        return warning_codes(self.results, ["tag"] if emptied else [])


def translate_lines(
    arriving: Iterable[list[str]], name: str, search: Search, total: int | None = None
) -> Iterator[list[Translation]]:
    """The results for each list of lines, before waiting for the next. With a `total`, show progress."""
    done = 0
    with Progress(_TITLE, total) if total else nullcontext() as progress:
        for batch in (batch for lines in arriving for batch in _batches(lines)):
            results = search(batch)
            for line, result in zip(batch, results, strict=True):
                done += 1
                if len(line) >= MAX_LINE:
                    logger.warning(f"{name}, line {done}: only its first {MAX_LINE:,} characters are read")
                for code in warning_codes([result]):
                    logger.warning(f"{name}, line {done}: {WARNINGS[code]}")
            yield results
            if progress:
                progress.update(done, log=done == total)


def translate_document(saved: DocumentFile, document: Document, search: Search) -> bytes:
    """The translated file. What is doubtful or left untranslated is reported, with its line."""
    done = total = 0

    def with_progress(texts: list[str], align: bool) -> list[Translation]:
        nonlocal done, total
        total += len(texts)
        results: list[Translation] = []
        for batch in _batches(texts):
            results += search(batch, align=align)
            done += len(batch)
            progress.update(done, total=total)
        return results

    with Progress(_TITLE) as progress:
        [outcomes] = _translate([document], with_progress)
    problems = [(line, f"left untranslated: {reason}") for line, reason in _skipped(document)]
    left, translated = len(problems), 0
    for (line, content), outcome in zip(document.segments, outcomes, strict=True):
        if outcome.content is None:
            left += 1
            prose = "".join(part for part in content if isinstance(part, str))
            problems.append((line, f"left untranslated, as {outcome.problem}: {excerpt(prose)}"))
        else:
            translated += 1
            problems += [(line, WARNINGS[code]) for code in outcome.codes]
    data = saved.render(document, [outcome.content for outcome in outcomes])
    unit = "paragraph" if saved.kind == "DOCX" else "line"
    for line, problem in sorted(dict.fromkeys(problems), key=lambda problem: problem[0]):
        logger.warning(f"{saved.name}, {unit} {line}: {problem}")
    logger.info(f"{saved.name}: {translated:,} translated, {left:,} left untranslated")
    return data


def translate_markup(
    wishes: list[Wish], format: str, directed: Search, directions: Directions
) -> list[Translation]:
    """Translate texts that are each a document or a fragment of one, in "html" or "markdown"."""
    if format not in _FORMATS:
        raise UserError(f"format={format!r} is not known. Choose 'text', 'html' or 'markdown'.")
    files, documents, rows_by_direction = [], [], dict[Direction, list[int]]()
    for row, wish in enumerate(wishes):
        files.append(DocumentFile.from_text(_FORMATS[format], wish.text, f"texts[{row}]"))
        direction, document = open_document(files[row], directions, wish.asked, _warn)
        if not direction.languages and _DECLARES_LANGUAGE.search(wish.text):
            _warn("The languages are not known, so `lang` attributes stay as they are. Set them yourself.")
        documents.append(document)
        rows_by_direction.setdefault(direction, []).append(row)
    outcomes: dict[int, list[_Outcome]] = {}
    for direction, rows in rows_by_direction.items():
        found = _translate([documents[row] for row in rows], partial(directed, direction=direction))
        outcomes.update(zip(rows, found, strict=True))
    return [_as_one(files[row], documents[row], outcomes[row]) for row in range(len(wishes))]


def _warn(message: str) -> None:
    warnings.warn(message, Adapted, stacklevel=2)


def _as_one(saved: DocumentFile, document: Document, outcomes: list[_Outcome]) -> Translation:
    text = saved.render(document, [outcome.content for outcome in outcomes]).decode()
    results = [result for one in outcomes if one.content is not None for result in one.results]
    found = {code for outcome in outcomes for code in outcome.codes}
    if _skipped(document):
        found.add("untranslated")
    score = fmean(result.score for result in results) if results else 0.0
    truncated = any(result.truncated for result in results)
    return Translation(text, score, truncated, (Hypothesis(text, score),), (), warning_codes([], found))


def warning_codes(results: Iterable[Translation], more: Iterable[str] = ()) -> tuple[str, ...]:
    """The warnings of all the `results`, each once and in the order of `WARNINGS`."""
    codes = set(more)
    for result in results:
        codes.update(result.warnings, ["cut"] if result.truncated else [])
    return tuple(code for code in WARNINGS if code in codes)


def _translate(documents: Sequence[Document], search: Search) -> list[list[_Outcome]]:
    """The outcome for each segment of each document. They all share the model's batches."""
    results: dict[str, Translation] = {}

    def translate(texts: list[str], align: bool) -> list[Translation]:
        found = search(texts, align=align)
        results.update(zip(texts, found, strict=True))
        return found

    contents = [segment.content for document in documents for segment in document.segments]
    renderings = iter(translate_marked(contents, translate))
    outcomes: list[list[_Outcome]] = []
    for document in documents:
        outcomes.append([])
        fits = getattr(document, "fits", None)
        for index, segment in enumerate(document.segments):
            content, inputs, problem = next(renderings)
            content = content and respaced(segment.content, content)
            if content is not None and fits and not fits(index, content):
                content, problem = None, "its translation would not be valid in this format"
            own = [results[text] for text in inputs]
            outcomes[-1].append(_Outcome(segment.content, content, problem, own))
    return outcomes


def _skipped(document: Document) -> list[tuple[int, str]]:
    return getattr(document, "skipped", [])


def _batches(lines: list[str]) -> Iterator[list[str]]:
    start = size = 0
    for stop, line in enumerate(lines, 1):
        size += len(line)
        if stop - start == _BATCH_LINES or size >= _BATCH_CHARACTERS or stop == len(lines):
            yield lines[start:stop]
            start, size = stop, 0
