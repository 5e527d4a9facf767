"""Translating a whole document in batches, with progress and warnings."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from keras_transformer.documents.file import DocumentFile
from keras_transformer.documents.markup.translating import MarkedTranslation, translate_marked
from keras_transformer.documents.segments import Document, Marked, respaced, worded_tags
from keras_transformer.documents.targets import for_model, is_latin_serbian, target_tag
from keras_transformer.errors import Adapted, excerpt
from keras_transformer.inference import translating
from keras_transformer.inference.options import SearchOptions
from keras_transformer.inference.requests import Engine, Request
from keras_transformer.inference.results import WARNINGS, Hypothesis, Translation, warning_codes
from keras_transformer.languages.choosing import Declaration, for_document, without_tag
from keras_transformer.languages.directions import Direction, Directions, LanguageRequest
from keras_transformer.languages.tags import Languages
from keras_transformer.progress import Progress, logger
from keras_transformer.text.glossary import Glossary

Translate = Callable[[list[Request]], list[Translation]]

_FORMATS = {"html": "HTML", "markdown": "Markdown"}
# These declarations are doubtful: Word records the keyboard's language, and `locale` may be a message.
_DECLARATIONS = dict.fromkeys(("DOCX", "JSON"), Declaration.DOUBTFUL)
_DECLARATIONS |= dict.fromkeys(("PO", "XLIFF"), Declaration.BINDING)
_DECLARES_LANGUAGE = re.compile(r"<\w[^<>]*\slang\s*=", re.IGNORECASE)
_BATCH_LINES = 512
_BATCH_CHARACTERS = 200_000
TITLE = "Translating"


def open_document(
    file: DocumentFile,
    directions: Directions,
    asked: LanguageRequest,
    warn: Callable[[str], None],
    assumed: Languages | None = None,
) -> tuple[Direction, Document]:
    """Choose a file's direction and parse the file. `assumed` is used if the model names no languages."""
    declared, trust = LanguageRequest(*file.stated()), _DECLARATIONS.get(file.kind, Declaration.LIKELY)
    if directions.languages:
        usual_source = "en" if file.kind == "PO" else None  # gettext assumes English sources.
        wanted, stated = for_model(asked, directions), for_model(declared, directions)
        direction = for_document(directions, wanted, file.name, stated, trust, warn, usual_source)
    else:
        direction = directions.choose(asked)
    languages, target = direction.languages or assumed, declared.target
    if languages:
        # The document keeps its own spelling: zh_TW, where the model says zh-hant.
        target = target or target_tag(asked.target, languages[1])
        languages = (languages[0], target if direction.languages or not declared.target else languages[1])
    document = file.open(languages)
    if target:
        document.declare(target)
    if is_latin_serbian(target):
        document.segments = [segment._replace(romanized=True) for segment in document.segments]
    return direction, document


def translate_document(file: DocumentFile, document: Document, like: Request, translate: Translate) -> bytes:
    """The translated file. `like` gives the direction and options. Problems are logged with their lines."""
    done = total = 0

    def with_progress(requests: list[Request]) -> list[Translation]:
        nonlocal done, total
        total += len(requests)
        results: list[Translation] = []
        for batch in batches(requests):
            results += translate(batch)
            done += len(batch)
            progress.update(done, total=total)
        return results

    with Progress(TITLE) as progress:
        [outcomes] = _translate([document], like, with_progress)
    problems = [(line, f"left untranslated: {reason}") for line, reason in document.skipped]
    left, translated = len(problems), 0
    for (line, content, *_), outcome in zip(document.segments, outcomes, strict=True):
        if outcome.content is None:
            left += 1
            prose = "".join(part for part in content if isinstance(part, str))
            problems.append((line, f"left untranslated, as {outcome.problem}: {excerpt(prose)}"))
        else:
            translated += 1
            problems += [(line, WARNINGS[code]) for code in _codes(content, outcome)]
    data = file.render(document, [outcome.content for outcome in outcomes])
    unit = "paragraph" if file.kind == "DOCX" else "line"
    for line, problem in sorted(dict.fromkeys(problems), key=lambda problem: problem[0]):
        logger.warning(f"{file.name}, {unit} {line}: {problem}")
    logger.info(f"{file.name}: {translated:,} translated, {left:,} left untranslated")
    return data


def translate_markup(
    engine: Engine,
    texts: list[str],
    asked: list[LanguageRequest],
    format: str,
    options: SearchOptions,
    glossary: Glossary,
) -> list[Translation]:
    """Translate texts that are each a document or a fragment of one, in "html" or "markdown"."""
    directions = engine.directions
    files, documents, rows_by_direction = [], [], dict[Direction, list[int]]()
    for row, given in enumerate(texts):
        wanted, text = without_tag(directions, given, asked[row])
        files.append(DocumentFile.from_text(_FORMATS[format], text, f"texts[{row}]"))
        direction, document = open_document(files[row], directions, wanted, _warn)
        if not direction.languages and _DECLARES_LANGUAGE.search(text):
            _warn("The languages are not known, so `lang` attributes stay as they are. Set them yourself.")
        documents.append(document)
        rows_by_direction.setdefault(direction, []).append(row)
    outcomes: dict[int, list[MarkedTranslation]] = {}
    for direction, rows in rows_by_direction.items():
        like, own = Request("", direction, options, glossary), [documents[row] for row in rows]
        outcomes.update(zip(rows, _translate(own, like, partial(translating.translate, engine)), strict=True))
    return [_as_one(files[row], documents[row], outcomes[row]) for row in range(len(texts))]


def _warn(message: str) -> None:
    warnings.warn(message, Adapted, stacklevel=2)


def _as_one(file: DocumentFile, document: Document, outcomes: list[MarkedTranslation]) -> Translation:
    text = file.render(document, [outcome.content for outcome in outcomes]).decode()
    results = [result for one in outcomes if one.content is not None for result in one.results]
    pairs = zip(document.segments, outcomes, strict=True)
    found = {code for segment, outcome in pairs for code in _codes(segment.content, outcome)}
    if document.skipped:
        found.add("untranslated")
    score = fmean(result.score for result in results) if results else 0.0
    truncated = any(result.truncated for result in results)
    return Translation(text, score, truncated, (Hypothesis(text, score),), (), warning_codes([], found))


def _codes(source: Marked, outcome: MarkedTranslation) -> tuple[str, ...]:
    """The warnings about a segment's translation."""
    if outcome.content is None:
        return ("untranslated",)
    emptied = worded_tags(source) - worded_tags(outcome.content)
    return warning_codes(outcome.results, ["tag"] if emptied else [])


def _translate(
    documents: Sequence[Document], like: Request, translate: Translate
) -> list[list[MarkedTranslation]]:
    """The outcome for each segment of each document. They all share the model's batches."""

    def search(texts: list[str], align: bool) -> list[Translation]:
        options = like.options
        if not options.sampling:  # Placeholders rely on protection, whatever the model's own setting is.
            options = replace(options, align=align, protect=options.protect is not False)
        return translate([like._replace(text=text, options=options) for text in texts])

    segments = [segment for document in documents for segment in document.segments]
    outcomes = iter(translate_marked(segments, search))
    return [_all_fitted(document, [next(outcomes) for _ in document.segments]) for document in documents]


def _all_fitted(document: Document, outcomes: list[MarkedTranslation]) -> list[MarkedTranslation]:
    outcomes = [_fitted(document, index, outcome) for index, outcome in enumerate(outcomes)]
    for index in document.misfits([outcome.content for outcome in outcomes]):
        outcomes[index] = outcomes[index]._replace(
            content=None, problem="it would change the file's structure"
        )
    return outcomes


def _fitted(document: Document, index: int, outcome: MarkedTranslation) -> MarkedTranslation:
    """`outcome`, without its translation if the format cannot hold that."""
    content = outcome.content and respaced(document.segments[index].content, outcome.content)
    if content is not None and not document.fits(index, content):
        return outcome._replace(content=None, problem="its translation would not be valid in this format")
    return outcome._replace(content=content)


def batches(lines: list[Request]) -> Iterator[list[Request]]:
    start = size = 0
    for stop, line in enumerate(lines, 1):
        size += len(line.text)
        if stop - start == _BATCH_LINES or size >= _BATCH_CHARACTERS or stop == len(lines):
            yield lines[start:stop]
            start, size = stop, 0
